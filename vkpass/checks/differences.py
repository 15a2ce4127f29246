"""The first result in which two runs of one function differ."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.comparing.criteria import BITS, Elementwise
from vkpass.numeric.comparing.metrics import share
from vkpass.numeric.comparing.structure import layout_mismatches
from vkpass.numeric.elements import as_tensor
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.results import Kind, Label, Results, Role, brief
from vkpass.values.tensors import is_strided


@dataclass
class Difference:
    label: Label
    message: str
    elements: tuple[Tensor, Tensor, Tensor] | None = None
    """If the values differ: the expected ones, the actual ones, and the error of each."""

    def __str__(self) -> str:
        return self.message


def first_difference(
    expected: Results, actual: Results, criterion: Elementwise = BITS, *, strides: bool = True
) -> Difference | None:
    expected, actual = _comparable(expected, actual), _comparable(actual, expected)
    for mismatch in layout_mismatches(expected, actual):
        if mismatch.label and (strides or mismatch.kind != Kind.STRIDES):
            return Difference(mismatch.label, mismatch.message)
    for label, fault in criterion.faults(expected, actual):
        elements = as_tensor(expected[label]), as_tensor(actual[label]), fault.error
        return Difference(label, f"{label} differs in {share(fault.error)}", elements)
    return None


def run_difference(
    expected: GuardedRun, actual: GuardedRun, criterion: Elementwise = BITS
) -> Difference | None:
    """Like `first_difference`, but the exceptions must be of one type, and strides do not count."""
    if type(expected.error) is not type(actual.error):
        old, new = (brief(run.error) if run.error else "no exception" for run in (expected, actual))
        return Difference(Label(Role.CALL), f"the call ends with {new}, not {old}")
    return first_difference(expected.results, actual.results, criterion, strides=False)


def _comparable(results: Results, other: Results) -> Results:
    """Dense tensors, without the outside state that the other run has no record of."""
    known = (label for label in results if label in other or label.role is not Role.STATE)
    return {label: _dense(results[label]) for label in known}


def _dense(value: Any) -> Any:
    if isinstance(value, complex):  # as a tensor, its NaN equals itself
        return torch.tensor(value, dtype=torch.complex128)
    if not isinstance(value, Tensor):
        return value
    if value.is_quantized:
        return value.int_repr()
    tensor = value.detach()
    if is_strided(tensor):
        return tensor
    return tensor.values() if tensor.is_nested else tensor.to_dense()
