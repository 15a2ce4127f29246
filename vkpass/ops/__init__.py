"""What an op or a node does, and what users declare about it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "written_inputs":
        raise AttributeError(name)
    return import_module("vkpass.ops.nodes").written_inputs
