"""Compare two runs in all but tensor values: shapes, dtypes, strides, aliasing and effects."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import storage_id
from vkpass.numeric.running.conditions import Outcome
from vkpass.results import Kind, Label, Results, Role
from vkpass.values.example import Example, describe
from vkpass.values.layouts import sharing_pairs, significant_strides
from vkpass.values.tensors import by_storage, is_strided, whole_storage


@dataclass(frozen=True)
class Mismatch:
    kind: Kind
    message: str
    label: Label | None = None


def observed(outcome: Outcome, example: Example) -> Results:
    """Everything that a caller could look at after the run, by label."""
    seen = dict(outcome.outputs)
    kept = {i: v for i, v in enumerate(outcome.inputs) if i not in example.donated}
    donated = by_storage(outcome.inputs[i] for i in example.donated)
    groups = by_storage(kept.values())
    for position, value in kept.items():
        name = example.names[position]
        if isinstance(value, Tensor):
            seen.setdefault(Label(Role.UPDATED, name), value.detach())
        # A stray write can land in a part of the storage that no input covers.
        if (
            is_strided(value)
            and storage_id(value) not in donated
            and groups.pop(storage_id(value), [])
        ):
            whole = whole_storage(value, value.dtype)
            if whole.numel() > value.numel():
                seen[Label(Role.STORAGE, name)] = whole
    seen.update({Label(Role.STORED, path): v for path, v in outcome.stored.items()})
    for path, constant in outcome.constants.items():
        if path in outcome.written_constants:
            seen[Label(Role.CONSTANT, path)] = constant
    return {
        label: outcome.restore_addresses(_dense(value)) if isinstance(value, Tensor) else value
        for label, value in seen.items()
    }


def _dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def align(reference: Results, candidate: Results, constants: Sequence[Any]) -> None:
    """Fill in what one side leaves out: a gradient of zeros, or a constant that it never wrote."""
    for has, lacks, own in (
        (reference, candidate, constants[1]),
        (candidate, reference, constants[0]),
    ):
        # The candidate may keep a cache of its own.
        optional = (Role.STORAGE, Role.STORED) if has is candidate else (Role.STORAGE,)
        for label in [label for label in has if label not in lacks]:
            if label.role is Role.GRADIENT:
                lacks[label] = torch.zeros_like(has[label])
            elif label.role is Role.CONSTANT and label.path in own:
                lacks[label] = own[label.path]
            elif label.role in optional:
                del has[label]


def layout_mismatches(
    reference: Results, candidate: Results, *, may_pad: bool = False
) -> Iterator[Mismatch]:
    for label in {**reference, **candidate}:
        if label not in candidate or label not in reference:
            written = label.is_side_effect
            state = "is missing" if label in reference else "is new"
            yield Mismatch(Kind.MUTATION if written else Kind.STRUCTURE, f"{label} {state}", label)
            continue
        expected, actual = reference[label], candidate[label]
        if kind := _layout_difference(expected, actual):
            if kind != Kind.STRIDES:
                yield Mismatch(
                    kind, f"{label} is {describe(actual)}, not {describe(expected)}", label
                )
            elif label.role is not Role.GRADIENT and not (may_pad and _pads(expected, actual)):
                strides = f"{list(actual.stride())}, not {list(expected.stride())}"
                yield Mismatch(kind, f"{label} has strides {strides}", label)


def _pads(expected: Tensor, actual: Tensor) -> bool:
    """True if the dimensions keep their order in memory, and only the gaps between rows grow."""
    dimensions = zip(expected.shape, expected.stride(), actual.stride(), strict=True)
    strides = sorted((old, new) for size, old, new in dimensions if size > 1)
    in_order = all(inner[1] < outer[1] for inner, outer in pairwise(strides))
    return in_order and all(0 < old <= new for old, new in strides)


def _layout_difference(expected: Any, actual: Any) -> Kind | None:
    if isinstance(expected, Tensor) != isinstance(actual, Tensor):
        return Kind.STRUCTURE
    if not isinstance(expected, Tensor):
        both_floats = isinstance(expected, float) and isinstance(actual, float)
        return None if both_floats or expected == actual else Kind.VALUE
    if expected.shape != actual.shape:
        return Kind.SHAPE
    if (expected.dtype, expected.device) != (actual.dtype, actual.device):
        return Kind.DTYPE
    return Kind.STRIDES if significant_strides(expected) != significant_strides(actual) else None


def aliasing_mismatches(
    reference: Outcome, candidate: Outcome, example: Example, internal: Collection[Label]
) -> Iterator[Mismatch]:
    """Outputs in `internal` do not count, because only a backward graph reads them."""
    expected, actual = (_sharing(outcome, example, internal) for outcome in (reference, candidate))
    for first, second in _in_order(actual - expected):
        yield Mismatch(Kind.ALIASING, f"{first} now shares memory with {second}", first)
    for first, second in _in_order(expected - actual):
        yield Mismatch(Kind.ALIASING, f"{first} no longer shares memory with {second}", first)


def _in_order(pairs: set[tuple[Label, Any]]) -> list[tuple[Label, Any]]:
    return sorted(pairs, key=lambda pair: tuple(map(str, pair)))


def _sharing(
    outcome: Outcome, example: Example, internal: Collection[Label]
) -> set[tuple[Label, Any]]:
    outputs = {
        label: value
        for label, value in outcome.outputs.items()
        if label not in internal and label.role is not Role.GRADIENT
    }
    inputs = enumerate(zip(example.names, outcome.inputs, strict=True))
    named = {
        Label(Role.INPUT, name): value for i, (name, value) in inputs if i not in example.donated
    }
    constants = {Label(Role.CONSTANT, path): value for path, value in outcome.constants.items()}
    pairs = sharing_pairs({**outputs, **named, **constants})
    return {(a, "a constant" if b in constants else b) for a, b in pairs if a not in constants}


def effect_mismatches(reference: Outcome, candidate: Outcome) -> Iterator[Mismatch]:
    states = zip(reference.random_state, candidate.random_state, strict=False)
    same = all(torch.equal(expected, actual) for expected, actual in states)
    if not same or reference.generator_states != candidate.generator_states:
        message = "the random generator ends in another state, so the next call draws other numbers"
        yield Mismatch(Kind.RANDOM_STREAM, message)
    if not same_stateful_ops(reference, candidate):
        return
    ops = [[op for op, _ in outcome.stateful_calls] for outcome in (reference, candidate)]
    for number, (expected, actual) in enumerate(zip_longest(*ops, fillvalue="nothing"), start=1):
        if expected is not actual:
            yield Mismatch(Kind.MUTATION, f"stateful call {number} is {actual}, not {expected}")
            return


def same_stateful_ops(reference: Outcome, candidate: Outcome) -> bool:
    """False if the candidate calls a new stateful op. Then only the state can be compared."""
    return {op for op, _ in candidate.stateful_calls} <= {op for op, _ in reference.stateful_calls}


def stateful_arguments(outcome: Outcome) -> Results:
    return {
        Label(Role.STATEFUL_ARGUMENT, f"{number} ({op})", position): value
        for number, (op, arguments) in enumerate(outcome.stateful_calls, start=1)
        for position, value in enumerate(arguments)
        if isinstance(value, Tensor)
    }
