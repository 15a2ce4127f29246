"""The references that `vllm_on_cpu` has registered, by overload. Imports no torch."""

from collections.abc import Callable
from typing import Any

REFERENCES: dict[Any, Callable[..., Any]] = {}
