"""Finds stores through pointers that a kernel casts from integers, by walking its IR."""

from functools import lru_cache
from typing import Any

from vkpass.compat.triton_compiler import Build, ir_functions, is_parameter
from vkpass.compat.triton_launches import KernelCall

_STORES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_store")
_MADE_OF_INTEGER = -1


def writes_unseen(call: KernelCall) -> bool:
    """True if the kernel stores through a pointer cast from an integer, which torch misses."""
    return _writes_unseen(Build.of(call))


@lru_cache(maxsize=256)
def _writes_unseen(build: Build) -> bool:
    module = build.intermediate()  # if there is none, the launch will say why
    if "tt.int_to_ptr" not in str(module):
        return False
    try:
        functions = ir_functions(module)
    except RuntimeError:  # control flow that torch does not follow
        return True
    return _MADE_OF_INTEGER in _store_origins(functions, next(iter(functions)))


def _store_origins(functions: dict[str, Any], name: str) -> set[int]:
    """The parameters that a function's stores go through, and maybe `_MADE_OF_INTEGER`."""
    producers, pending, origins = functions[name], [], set()
    for op in _ops(functions, name):
        if op.name in _STORES:
            pending.append(op.args[0])
        elif op.name == "tt.call":
            inner = _store_origins(functions, op.fn_call_name)
            origins |= inner & {_MADE_OF_INTEGER}
            pending += [arg for position, arg in enumerate(op.args) if position in inner]
    seen = set(pending)
    while pending:
        value = pending.pop()
        if is_parameter(value):
            origins.add(value.idx)
        for op in producers.get(value, ()):
            if _makes_pointers(functions, op):
                origins.add(_MADE_OF_INTEGER)
            operands = op.args[: {"tt.load": 0, "tt.addptr": 1}.get(op.name)]
            pending += set(operands) - seen
            seen.update(operands)
    return origins


def _ops(functions: dict[str, Any], name: str) -> list[Any]:
    return [op for ops in functions[name].values() for op in ops]


def _makes_pointers(functions: dict[str, Any], op: Any) -> bool:
    inner = _ops(functions, op.fn_call_name) if op.name == "tt.call" else []
    return op.name == "tt.int_to_ptr" or any(_makes_pointers(functions, o) for o in inner)
