"""What Triton's compiler makes of a launch. None of it needs a GPU."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from vkpass.compat import private
from vkpass.compat.triton_launches import KernelCall


@cache
def backend_for(target: Any) -> Any:
    return private("triton.compiler.compiler:make_backend")(target)


@cache
def _option_names(target: Any) -> frozenset[str]:
    return frozenset(vars(backend_for(target).parse_options({})))


@lru_cache(maxsize=512)
def _binder(kernel: Any, target: Any) -> Any:
    create = private("triton.runtime.jit:create_function_from_signature")
    return create(kernel.signature, kernel.params, backend_for(target))


@dataclass
class Specialised:
    kinds: list[Any]
    """The type of each argument, such as "*bf16", "i32" or "constexpr"."""
    full: list[Any]
    """Each type with its alignment or constant value."""


def specialise(call: KernelCall, target: Any) -> Specialised:
    for name in call.options.keys() - _option_names(target):
        raise TypeError(f"kernel {call.name} got an unexpected keyword argument {name!r}")
    full = _binder(call.kernel, target)(**call.arguments)[1]
    return Specialised([entry[0] for entry in full], full)
