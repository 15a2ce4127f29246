"""Arguments that a function overwrites only in part. That is wrong for an output, but not a cache.

Without `out_arguments`, the shapes decide which one an argument is. An output takes its size from
the inputs. A cache has its own capacity, and the inputs say which slots are written, or how many.
"""

import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from vkpass.checks.differences import first_difference
from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.compat.core import has_internal_overlap, no_dispatch_modes, pytree
from vkpass.numeric.elements import unequal_bits
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import poisoned_with
from vkpass.results import Finding, Kind, Label, Results, Role, Verdict
from vkpass.values.tensors import is_packed, is_strided


class _Role(enum.Enum):
    OUTPUT = enum.auto()
    CACHE = enum.auto()
    UNCLEAR = enum.auto()


# The key is the role, and whether the old contents affect another result. None means a warning.
_VERDICTS = {
    (_Role.OUTPUT, True): Verdict.REFUTED,
    (_Role.OUTPUT, False): Verdict.UNKNOWN,
    (_Role.UNCLEAR, True): Verdict.UNKNOWN,
    (_Role.UNCLEAR, False): None,
}


def partly_written(checked: GuardedFunction, base: GuardedRun, trial: str) -> Iterator[Finding]:
    """A finding for each argument that is overwritten in part, unless it is a cache."""
    given = {
        n: t.detach() for n, t in zip(checked.names, checked.tensors, strict=True) if is_strided(t)
    }
    changes = {n: _changes(t, base.results[Label(Role.UPDATED, n)]) for n, t in given.items()}
    targets = [n for n in given if changes[n].any() or _is_result_of_empty_grid(base, n)]
    weights = {checked.names[position] for position in checked.invocation.weights}
    sources = [tensor for name, tensor in given.items() if name not in (*targets, *weights)]
    leaves = pytree.tree_leaves((checked.invocation.args, checked.invocation.kwargs))
    numbers = [leaf for leaf in leaves if type(leaf) is int]
    counters = [base.results[Label(Role.UPDATED, n)] for n in targets if _holds_integers(given[n])]
    lengths = [int(counter) for counter in counters if counter.numel() == 1]
    for name in targets:
        if changes[name].all() or not _may_vary(given[name]):
            continue
        other = _run_with_other_contents(checked, name)
        label = Label(Role.UPDATED, name)
        if other.error or (kept := _kept(given[name], base, other, label)) is None:
            continue
        after = base.results[label].detach()
        role = _Writes(~kept, after, sources, numbers, lengths).role()
        if role is not _Role.CACHE:
            old, new = ({**run.results, label: None} for run in (base, other))
            shows = first_difference(old, new, strides=False) is not None
            finding = checked.refutation(Kind.UNINITIALISED, _message(name, after, kept), trial)
            finding.verdict = _VERDICTS[role, shows]
            yield finding


def _message(name: str, tensor: Tensor, kept: Tensor) -> str:
    index = torch.unravel_index(kept.flatten().to(torch.uint8).argmax(), kept.shape)
    offset = sum(int(i) * step for i, step in zip(index, tensor.stride(), strict=True))
    return (
        f"{name} is overwritten only in part: {int(kept.sum())} of its {kept.numel()} elements are "
        f"left unwritten, the first at byte offset {offset * tensor.element_size()}. If all should "
        f"be written, pass out_arguments=[{name!r}]. If it is a cache, pass out_arguments=[]"
    )


def _unequal(left: Tensor, right: Tensor) -> Tensor:
    """One flag for each element, also if it is complex."""
    return unequal_bits(left, right).any(-1) if left.is_complex() else unequal_bits(left, right)


def _changes(given: Tensor, after: Tensor) -> Tensor:
    alike = (given.shape, given.dtype) == (after.shape, after.dtype)
    return _unequal(given, after.detach()) if alike else torch.tensor(True)


def _is_result_of_empty_grid(run: GuardedRun, name: str) -> bool:
    """True for a returned argument of a launch with an empty grid, as `n // BLOCK` can give."""
    label = Label(Role.UPDATED, name)
    idle = [t for call in run.launches if 0 in call.grid for t in call.tensors.values()]
    returned = [value for other, value in run.results.items() if other != label]
    guard = run.guard_of(run.results[label])
    return bool(guard) and all(
        any(run.guard_of(value) is guard for value in values) for values in (idle, returned)
    )


def _holds_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _may_vary(tensor: Tensor) -> bool:
    """False for wide integers on a GPU. They may be indices, and a bad one kills the context."""
    is_data = not _holds_integers(tensor) or tensor.element_size() == 1
    return (is_data or tensor.is_cpu) and not has_internal_overlap(tensor)


def _other_contents(tensor: Tensor) -> Tensor:
    """Values that differ from the given ones everywhere, and are harmless as scales or indices."""
    if is_packed(tensor.dtype):
        return _other_contents(tensor.view(torch.uint8)).view(tensor.dtype)
    first, second = (0.75, 0.25) if tensor.is_floating_point() else (0, 1)
    return torch.where(tensor == first, second, first).to(tensor.dtype)


def _run_with_other_contents(checked: GuardedFunction, name: str) -> GuardedRun:
    def call(tensors: Sequence[Tensor]) -> Results:
        with no_dispatch_modes():
            target = tensors[checked.names.index(name)].detach()
            target.copy_(_other_contents(target))
        return checked.call(tensors)

    return checked.run(poisoned_with(0), call)


def _kept(given: Tensor, base: GuardedRun, other: GuardedRun, label: Label) -> Tensor | None:
    """The elements that keep their old contents. None if there are none, or if those are read."""
    left, right = base.results[label].detach(), other.results[label].detach()
    kept = _unequal(left, right)
    moved = _unequal(left, given) | _unequal(right, _other_contents(given))
    return kept if kept.any() and not (kept & moved).any() else None


@dataclass
class _Writes:
    """The elements of one argument that were written, and the inputs that might explain them."""

    written: Tensor
    values: Tensor
    sources: list[Tensor]
    """The tensor arguments that the function left as they were."""
    numbers: list[int]
    lengths: list[int]
    """The new values of the counters that the function advanced."""

    def role(self) -> _Role:
        if self._is_selected() or self._starts_at_a_given_position() or self._is_masking():
            return _Role.CACHE
        if any(len(at) and int(at[-1]) + 1 in self.lengths for at in self._slots.values()):
            return _Role.CACHE
        if any(source.shape == self.written.shape for source in self.sources):
            return _Role.OUTPUT
        sizes = [self.written.shape[dim] for dim in self._slots]
        if self._are_input_sizes(sizes) or self._has_a_source_of(self.written.numel()):
            return _Role.UNCLEAR if self._has_a_source_of(int(self.written.sum())) else _Role.OUTPUT
        # A grid that is too small still writes the first slots.
        starts_late = any(len(at) and at[0] > 0 for at in self._slots.values())
        return _Role.CACHE if starts_late or self._holds_the_inputs() else _Role.UNCLEAR

    def _written_along(self, *dims: int) -> Tensor:
        """The written positions along these dimensions, flattened into one."""
        flat = self.written.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1)
        return flat.reshape(len(flat), -1).any(1).nonzero().flatten().cpu()

    @cached_property
    def _slots(self) -> dict[int, Tensor]:
        """The written positions of each dimension in which some position is never written."""
        along = {dim: self._written_along(dim) for dim in range(self.written.dim())}
        return {dim: at for dim, at in along.items() if len(at) < self.written.shape[dim]}

    @cached_property
    def _selectors(self) -> list[Tensor]:
        return [t for t in self.sources if _holds_integers(t)]

    def _is_selected(self) -> bool:
        """True if a mask or index tensor selects just the written slots. -1 is padding."""
        dims = range(self.written.dim())
        # In a paged cache, two dimensions make up a slot: the page and the offset in it.
        groups = {*combinations(dims, 1), *combinations(dims, 2), tuple(dims)}
        slots = [self._written_along(*group) for group in groups if self._selectors]
        for selector in self._selectors:
            flat = selector.flatten().cpu().long()
            if selector.dtype == torch.bool:
                named = [flat.nonzero().flatten(), (1 - flat).nonzero().flatten()]
            else:
                named = [flat[flat >= 0].unique()]
            if any(torch.equal(positions, at) for positions in named for at in slots):
                return True
        return False

    def _is_masking(self) -> bool:
        """True if scattered places get one constant, as when padding is zeroed in place."""
        values = self.values.view(torch.uint8) if is_packed(self.values.dtype) else self.values
        values = values[self.written]
        if not len(values) or _unequal(values, values[:1].expand_as(values)).any():
            return False
        # A grid that is too small leaves a block at the start, whatever the values are.
        block = self.written
        for dim, positions in self._slots.items():
            block = block.narrow(dim, 0, len(positions))
        is_leading_block = bool(block.all()) and block.numel() == len(values)
        return not is_leading_block and not self._has_a_source_of(self.written.numel())

    def _are_input_sizes(self, sizes: Sequence[int]) -> bool:
        """True if the inputs have dimensions of these sizes, apart from the fully written ones."""
        pool = Counter(size for shape in {t.shape for t in self.sources} for size in shape)
        pool -= Counter(n for dim, n in enumerate(self.written.shape) if dim not in self._slots)
        return not Counter(size for size in sizes if size != 1) - pool

    def _has_a_source_of(self, elements: float) -> bool:
        return any(source.numel() == elements for source in self.sources)

    def _holds_the_inputs(self) -> bool:
        """True if as many slots or elements are written as the inputs supply."""
        if self._are_input_sizes([len(at) for at in self._slots.values()]):
            return True
        count = int(self.written.sum())
        padded = [(t.numel(), int((t.long() >= 0).sum())) for t in self._selectors]
        counts = [count, *(count * slots / valid for slots, valid in padded if valid)]
        return any(map(self._has_a_source_of, counts))

    def _starts_at_a_given_position(self) -> bool:
        """True for `cache[start : start + n] = x`, even if an input is as long as the cache."""
        given = [*self.numbers, *(int(t) for t in self._selectors if t.numel() == 1)]
        starts = [int(at[0]) for at in self._slots.values() if len(at)]
        return bool(starts) and set(starts) <= set(given) and self._holds_the_inputs()
