"""Runs torch's analysis of a kernel's IR on a launch node. Imports without Triton."""

import logging
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from logging.handlers import BufferingHandler
from typing import Any

import torch

from vkpass.compat import patched, require
from vkpass.compat.core import KERNEL_TABLE, KERNEL_WRAP, no_dispatch_modes
from vkpass.compat.triton_nodes import (
    frozen,
    gpu_target,
    is_rejected_config,
    jit_function,
    last_words,
    omitted_defaults,
    read_launch,
)
from vkpass.results import Undecidable

_wrap = require(KERNEL_WRAP)
_infer_writes = require(f"{KERNEL_WRAP}:get_mutated_tensors")
_generate_ir = require(f"{KERNEL_WRAP}:generate_ttir")

_TRACED_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NARROW_IR = re.compile(r"(?<![\w%@.\"])(?:\d+x)*(?:b?f16|f8E\w+)\b|tt\.dot|inline_asm")


def writes_known_to_torch(node_kwargs: Mapping[str, Any]) -> list[str]:
    """The arguments that torch infers the kernel to write. Raises `Undecidable` if it cannot.

    torch looks only at the first autotune config.
    """
    return list(_inferred_writes(_Specialisation(node_kwargs)))


def written_by(node_kwargs: Mapping[str, Any]) -> list[str]:
    """The arguments that the kernel writes under any autotune config, since any may run."""
    special = _Specialisation(node_kwargs)
    return list(dict.fromkeys([*_inferred_writes(special), *_writes_of_later_configs(special)]))


def writes_through_pointers(node_kwargs: Mapping[str, Any]) -> bool:
    """True if the kernel casts integers to pointers, and so can reach more than its arguments."""
    return any("tt.int_to_ptr" in text for text in _intermediate(_Specialisation(node_kwargs)))


def rounds_narrowly(node_kwargs: Mapping[str, Any]) -> bool:
    """True if the kernel, given float32 tensors, might still compute in less than float32."""
    try:
        texts = _intermediate(_Specialisation(node_kwargs, widened=True))
    except Undecidable:
        return True
    return any(_NARROW_IR.search(text) for text in texts)


class _Specialisation:
    """The front end's inputs for one launch. Launches that compile to the same IR are equal."""

    def __init__(self, node_kwargs: Mapping[str, Any], *, widened: bool = False) -> None:
        launch = read_launch(node_kwargs)
        self.kernel, self.name = launch.kernel, launch.name
        self.descriptors = node_kwargs.get("tma_descriptor_metadata") or {}
        parameters = {p.name: p for p in jit_function(launch.kernel).params}
        given = {**launch.arguments, **launch.constants}
        self.values = {
            name: _stand_in(value, parameters[name].is_constexpr, widened)
            for name, value in {**omitted_defaults(launch.kernel, given), **given}.items()
            if name in parameters
        }
        described = {
            name: (value.dtype,) if isinstance(value, torch.Tensor) else value
            for name, value in self.values.items()
        }
        self.key = (launch.key, frozen(described))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Specialisation) and self.key == other.key


def _stand_in(value: Any, is_constexpr: bool, widened: bool) -> Any:
    if isinstance(value, torch.fx.Node):
        value = value.meta.get("val", value.meta.get("example_value", value))
    if isinstance(value, torch.Tensor):
        widen = widened and value.dtype in (torch.float16, torch.bfloat16)
        with no_dispatch_modes():
            return torch.empty(2, dtype=torch.float32 if widen else value.dtype, device="cpu")
    if isinstance(value, torch.SymBool):
        return True
    if isinstance(value, torch.SymFloat) or (isinstance(value, float) and not is_constexpr):
        return 2.0
    small = type(value) is int and abs(value) < 2**31 and not is_constexpr
    return 2 if small or isinstance(value, _TRACED_SCALARS) else value


@lru_cache(maxsize=1024)
def _inferred_writes(special: _Specialisation) -> tuple[str, ...]:
    return _analysed_writes(special, special.kernel, special.values)


@lru_cache(maxsize=1024)
def _writes_of_later_configs(special: _Specialisation) -> tuple[str, ...]:
    function, written = jit_function(special.kernel), list[str]()
    for values in _values_by_config(special)[1:]:
        try:
            written += _analysed_writes(special, function, values)
        except Undecidable as error:
            if not _is_rejection(error.__cause__):
                raise
    return tuple(written)


def _values_by_config(special: _Specialisation) -> list[dict[str, Any]]:
    """The kernel's arguments under each config, without repeats."""
    names = jit_function(special.kernel).arg_names
    tunings = [config.all_kwargs() for config in getattr(special.kernel, "configs", ())] or [{}]
    merged = ({k: v for k, v in {**special.values, **t}.items() if k in names} for t in tunings)
    return list({frozen(values): values for values in merged}.values())


def _is_rejection(error: BaseException | None) -> bool:
    """True if a `tl.static_assert` rules the config out, so that it never runs."""
    return error is not None and (is_rejected_config(error) or _is_rejection(error.__cause__))


def _analysed_writes(
    special: _Specialisation, kernel: Any, values: Mapping[str, Any]
) -> tuple[str, ...]:
    indices = KERNEL_TABLE.add_kernel(kernel), KERNEL_TABLE.add_constant_args({})
    logger, failures = logging.Logger("analysis", logging.WARNING), BufferingHandler(sys.maxsize)
    logger.addHandler(failures)
    # When the analysis fails, torch logs a warning and says that everything is written.
    with gpu_target(), no_dispatch_modes(), patched(_wrap, "log", logger):
        written = _infer_writes(*indices, dict(values), special.descriptors)
    for failure in failures.buffer:
        if failure.exc_info:
            raise _unanalysable(special.name, failure.exc_info[1]) from failure.exc_info[1]
    return tuple(written)


@lru_cache(maxsize=256)
def _intermediate(special: _Specialisation) -> tuple[str, ...]:
    """Triton's IR for each autotune config."""
    function, texts = jit_function(special.kernel), []
    for number, values in enumerate(_values_by_config(special)):
        try:
            with gpu_target(), no_dispatch_modes():
                module = _generate_ir(function, values, special.descriptors)[0]
        except Exception as error:
            if number and _is_rejection(error):
                continue
            raise _unanalysable(special.name, error) from error
        texts.append(re.sub(r'"[^"\n]*"', "", str(module)))  # file and variable names
    return tuple(texts)


def _unanalysable(name: str, error: BaseException | None) -> Undecidable:
    return Undecidable(f"torch cannot tell what kernel {name} writes: {last_words(error)}")
