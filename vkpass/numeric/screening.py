"""Screening: compare one run of each side, when the results are too large for float64 runs.

Each result is reduced to a sketch of weighted sums, to which every element contributes. A
difference tells the caller that a full comparison is worth its memory. Only a gross one is a fault
by itself.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from vkpass import kernels
from vkpass.compat.core import no_dispatch_modes
from vkpass.numeric.comparing import structure
from vkpass.numeric.comparing.blocks import POOLED_WIDTH
from vkpass.numeric.comparing.criteria import Criterion
from vkpass.numeric.elements import as_real
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.noise import NOISY_RUNS, OtherRounding
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.settings import Settings
from vkpass.results import Kind, Label, Results, Role
from vkpass.values.example import Example
from vkpass.values.seeds import random_state_kept
from vkpass.values.tensors import is_packed, is_strided, whole_storage

LAYOUT = (Kind.STRIDES, Kind.ALIASING)

_PLAIN = (Kind.SHAPE, Kind.DTYPE, Kind.STRUCTURE)
_CHUNK = 1 << 20
_LONGEST_ROW = 1024
_GROSS, _GROSS_NOISE_FACTOR = 0.1, 16
_FAR_IN_FLOAT64, _ZERO_IN_FLOAT64 = 1e-3, 1e-9


@dataclass
class Screen:
    """How a candidate's run differs from that of the reference."""

    values_agree: bool
    layouts: list[structure.Mismatch]
    """The strides and aliases that differ, of the outputs that the caller sees."""
    gross: structure.Mismatch | None = None
    """A difference that neither rounding nor a tie explains, such as most rows being far off."""
    identical: bool = False
    """Not even a rounding differs."""


@dataclass(eq=False)
class _Sketch:
    """A float tensor with each row folded into a few random sums, which keep the row's norm."""

    shape: torch.Size
    dtype: torch.dtype
    rows: list[Tensor]
    """In chunks, with zeros for NaN and infinity."""
    specials: dict[int, Tensor]
    """For each chunk that has NaN or infinity, the same sums of a code for those."""


def screen(
    reference: Subject,
    candidate: Subject,
    example: Example,
    settings: Settings,
    conditions: Conditions,
    unkept: Collection[Node] = (),
) -> Screen | None:
    """Return None if a side raises. Results of `unkept` nodes are sketched and freed at once."""
    seen = None
    with random_state_kept(), kernels.cpu_triton(), kernels.each_config() as configs:
        for _ in configs.rounds("autotune configs"):
            known = len(_written_state(reference, candidate))
            seen = _screen_once(reference, candidate, example, settings, conditions, unkept)
            if len(_written_state(reference, candidate)) > known:  # The run found new state.
                seen = _screen_once(reference, candidate, example, settings, conditions, unkept)
            if not (seen and seen.values_agree):
                break
    return seen


def difference_in_float64(
    sides: Sequence[Subject],
    example: Example,
    conditions: Conditions,
    unkept: Collection[Node] = (),
) -> structure.Mismatch | None:
    """Find a result with most rows off in float64, which many 16-bit layers would hide.

    Each op widens its own operands, so no weight is copied.
    """
    compared, runs = replace(example, donated=example.donated | conditions.shared), []
    with random_state_kept(), kernels.cpu_triton():
        for side in sides:
            native = side.run(example.values, conditions, _Sketching(unkept, [], None))
            native, observer = replace(native, inputs=[], outputs={}), _Sketching(unkept, [], None)
            wide = side.run(example.values, replace(conditions, widened_from=native), observer)
            if native.error or wide.error:
                return None
            seen = {k: sketch_of(v) for k, v in structure.observed(wide, compared).items()}
            runs.append((seen | observer.final_state, wide.narrowed))
    (old, old_narrowed), (new, new_narrowed) = runs
    if old_narrowed != new_narrowed:  # then the two sides still round differently
        return None
    for label in (label for label in old if _alike(old[label], new.get(label))):
        for expected, actual in zip(old[label].rows, new[label].rows, strict=True):
            allowed = (_FAR_IN_FLOAT64 * expected.norm(dim=1)).clamp(min=_ZERO_IN_FLOAT64)
            if 2 * ((actual - expected).norm(dim=1) > allowed).sum() > len(expected):
                return _gross_mismatch(label, "differs in most of its rows, in float64 too")
    return None


def _written_state(*subjects: Subject) -> list[Tensor]:
    """The tensors outside the arguments that a run has been seen to write."""
    found = {
        storage: touched.tensor(storage)
        for subject in subjects
        for storage, touched in list(subject.footprint.storages.items())
        if touched.written
    }
    return list(found.values())


def _screen_once(
    reference: Subject,
    candidate: Subject,
    example: Example,
    settings: Settings,
    conditions: Conditions,
    unkept: Collection[Node],
) -> Screen | None:
    compared = replace(example, donated=example.donated | conditions.shared)
    internal = settings.contract.internal_outputs
    state = _written_state(reference, candidate)

    def run(subject: Subject, noise: Observer | None = None) -> tuple[Outcome, Results]:
        observer = _Sketching(unkept, state, noise)
        outcome = subject.run(example.values, conditions, observer)
        return outcome, observer.final_state

    def sketches(outcome: Outcome, final_state: Results) -> Results:
        seen = structure.observed(outcome, compared) if outcome.error is None else {}
        return {label: sketch_of(value) for label, value in seen.items()} | final_state

    @cache
    def noisy_runs() -> list[Results]:
        return [sketches(*run(reference, OtherRounding(seed))) for seed in range(NOISY_RUNS)]

    def noisy(label: Label) -> list[Any]:
        return [seen.get(label) for seen in noisy_runs()]

    (actual, new_state), (expected, old_state) = run(candidate), run(reference)
    if expected.error or actual.error:
        return None
    outputs = [
        {k: v for k, v in outcome.outputs.items() if k not in internal and type(v) is not _Sketch}
        for outcome in (expected, actual)
    ]
    mismatches = [
        *structure.layout_mismatches(*outputs, may_pad=settings.contract.may_pad),
        *structure.aliasing_mismatches(expected, actual, example, internal),
        *structure.effect_mismatches(expected, actual),
    ]
    layouts = [mismatch for mismatch in mismatches if mismatch.kind in LAYOUT]
    kinds = {mismatch.kind for mismatch in mismatches if mismatch not in layouts}
    kinds |= {finding.kind for key, finding in actual.audit.items() if key not in expected.audit}
    if kinds.difference(settings.contract.ignore):
        plain = (
            m for m in mismatches if m.kind in _PLAIN and m.kind not in settings.contract.ignore
        )
        return Screen(False, layouts, next(plain, None))
    old, new = sketches(expected, old_state), sketches(actual, new_state)
    del expected, actual, outputs  # The noisy runs need the memory.

    def all_agree(criterion: Criterion | None) -> bool:
        return old.keys() == new.keys() and all(
            _agree(old[label], new[label], criterion, partial(noisy, label)) for label in old
        )

    identical = all_agree(None)
    agree = identical or all_agree(settings.criterion)
    differing = () if agree else (label for label in old if label in new)
    gross = (each for each in differing if _is_gross(old[each], new[each], partial(noisy, each)))
    return Screen(agree, layouts, next(map(_gross_mismatch, gross), None), identical)


class _Sketching:
    """An observer that replaces the values of some nodes by their sketches."""

    def __init__(
        self, unkept: Collection[Node], state: list[Tensor], noise: Observer | None
    ) -> None:
        self._unkept, self._state, self._noise = unkept, state, noise
        self.final_state: Results = {}
        """The sketched outputs, and the state before the end of the run restores it."""

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        value = self._noise(node, evaluate, values) if self._noise else evaluate()
        for number, tensor in enumerate(self._state if node.op == "output" else ()):
            whole = whole_storage(tensor, tensor.dtype)
            is_summed = whole.is_floating_point() and not is_packed(whole.dtype)
            self.final_state[Label(Role.STATE, str(number))] = sketch_of(
                whole if is_summed else whole.clone()
            )
        if node.op == "output" and self._unkept:
            sketches = {i: v for i, v in enumerate(value) if isinstance(v, _Sketch)}
            self.final_state.update((Label.output(i), sketch) for i, sketch in sketches.items())
            return [None if i in sketches else each for i, each in enumerate(value)]
        return sketch_of(value) if node in self._unkept else value


def sketch_of(value: Any) -> Any:
    """Sketch a float or a float tensor. Any other value stays as it is."""
    if isinstance(value, float):
        value = torch.tensor(value, dtype=torch.float64)
    if not is_strided(value) or is_packed(value.dtype):
        return value
    if not (value.is_floating_point() or value.is_complex()):
        return value
    sketch = _Sketch(value.shape, value.dtype, [], {})
    for number, rows in enumerate(_rows(value.detach())):
        if not rows.sum().isfinite():
            codes = rows.isnan() + 2 * rows.isposinf() + 4 * rows.isneginf()
            sketch.specials[number] = _folded(codes.double())
            rows = rows.nan_to_num(0, 0, 0)
        sketch.rows.append(_folded(rows))
    return sketch


def _rows(tensor: Tensor) -> Iterator[Tensor]:
    """Chunks of rows in float64. Short rows are joined. Long ones are cut, or they hide errors."""
    last = max(tensor.shape[-1], 1) if tensor.dim() else 1
    width = last * -(-POOLED_WIDTH // last) if last < 2 * _LONGEST_ROW else _LONGEST_ROW
    for chunk in tensor.reshape(-1).split(_CHUNK // width * width) if tensor.numel() else ():
        flat = as_real(chunk).flatten()
        yield pad(flat, (0, -len(flat) % width)).view(-1, width)


def _folded(rows: Tensor) -> Tensor:
    groups = pad(rows, (0, -rows.shape[1] % POOLED_WIDTH)).view(len(rows), -1, POOLED_WIDTH)
    return (groups * _weights(groups.shape[1], rows.device)).sum(1)


@cache
def _weights(groups: int, device: torch.device) -> Tensor:
    """No weight is near zero, and no two are alike, so a wrong element cannot drop out."""
    generator = torch.Generator().manual_seed(0)
    with no_dispatch_modes():
        noise = torch.rand(groups, POOLED_WIDTH, generator=generator, device="cpu") - 0.5
        return (noise + 0.75 * noise.sign()).to(device)


def _alike(expected: Any, actual: Any) -> bool:
    """True for sketches that can differ only in their finite values."""
    if not (isinstance(expected, _Sketch) and isinstance(actual, _Sketch)):
        return False
    ours, theirs = expected.specials, actual.specials
    same_type = (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
    return (
        same_type and ours.keys() == theirs.keys() and all(ours[n].equal(theirs[n]) for n in ours)
    )


def _is_gross(expected: Any, actual: Any, noisy: Callable[[], list[Any]]) -> bool:
    if not _alike(expected, actual) or not all(_alike(expected, other) for other in noisy()):
        return False
    for number, rows in enumerate(expected.rows):
        gap, *noise = ((other.rows[number] - rows).norm(dim=1) for other in (actual, *noisy()))
        least = _GROSS_NOISE_FACTOR * torch.stack(noise).amax(0)
        if 2 * (gap > torch.maximum(least, _GROSS * rows.norm(dim=1))).sum() > len(rows):
            return True
    return False


def _gross_mismatch(
    label: Label, how: str = "differs far beyond rounding, in most of its rows"
) -> structure.Mismatch:
    kind = Kind.MUTATION if label.is_side_effect else Kind.VALUE
    message = f"{label} {how}"
    return structure.Mismatch(
        Kind.GRADIENT if label.role is Role.GRADIENT else kind, message, label
    )


def _agree(
    expected: Any, actual: Any, criterion: Criterion | None, noisy: Callable[[], list[Any]]
) -> bool:
    """`noisy` gives the reference's value again, under other roundings."""

    def chunk_agrees(number: int) -> bool:
        def noisy_rows() -> list[Tensor]:
            return [sketch.rows[number] for sketch in noisy() if _alike(expected, sketch)]

        old, new = expected.rows[number], actual.rows[number]
        if criterion is None:  # only equal sums will do
            return old.equal(new)
        return old.equal(new) or not criterion.for_sums(expected.dtype, noisy_rows).fault(old, new)

    if isinstance(expected, _Sketch) or isinstance(actual, _Sketch):
        return _alike(expected, actual) and all(map(chunk_agrees, range(len(expected.rows))))
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        return expected.dtype == actual.dtype and torch.equal(as_real(expected), as_real(actual))
    return type(expected) is type(actual) and bool(expected == actual)
