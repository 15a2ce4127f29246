"""Plain torch meanings of vLLM's kernels. A verdict that rests on one checks a pass, not a kernel.

Each one takes vLLM's native implementation where there is one, and refuses the arguments that its
kernel refuses. Fused and unfused kernels share their arithmetic, so only the wiring can differ.
"""

import inspect
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from vkpass.compat import optional
from vkpass.compat.core import schema_of
from vkpass.integrations.vllm.references.table import TABLE
from vkpass.integrations.vllm.registered import REFERENCES

_MODULES = "activations", "attention", "caches", "collectives", "experts", "fp8", "norms", "nvfp4"
_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.


def register() -> None:
    """Make each reference the CPU kernel of its op, if the installed vLLM has that op."""
    for module in _MODULES:
        import_module(f"{__name__}.{module}")
    for name, function in TABLE.items():
        op = optional(f"torch:ops.{name}")
        if op is not None and _fits(function, op):
            _libraries.append(torch.library.Library(op.namespace, "IMPL"))
            with warnings.catch_warnings():  # vLLM's Python ops have a CPU kernel already
                warnings.simplefilter("ignore")
                _libraries[-1].impl(op, function, "CPU", allow_override=True)
            REFERENCES[op] = function


def _fits(function: Callable[..., Any], op: Any) -> bool:
    """False if another version of vLLM has renamed or moved an argument."""
    parameters = inspect.signature(function).parameters.values()
    ours = [
        parameter.name for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL
    ]
    return all(
        mine == theirs
        for mine, theirs in zip(ours, (a.name for a in schema_of(op).arguments), strict=False)
    )
