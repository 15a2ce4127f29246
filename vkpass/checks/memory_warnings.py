"""What `check_memory` warns of: signs of a fault that sound kernels show too."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.tensors import is_plain
from vkpass.checks.memory_runs import Subject, first_difference, unequal_bits
from vkpass.compat.core import has_internal_overlap, no_dispatch_modes
from vkpass.numeric.conditions import POISONS
from vkpass.numeric.guarded import GuardedRun, uniform
from vkpass.numeric.structure import AFTER_THE_CALL
from vkpass.results import Finding, Kind

# Each argument takes a run of its own, and a model may update a buffer in every layer.
_MOST_ARGUMENTS = 8


@contextmanager
def lanes_filled(byte_for: Callable[[str], int]) -> Iterator[None]:
    """Choose, by its source line, what a load without `other=` gives in masked-off lanes."""

    @contextmanager
    def watch(call: kernels.KernelCall) -> Iterator[None]:
        call.undefined_lanes = byte_for
        yield

    with kernels.around_launches(watch):
        yield


def undefined_lanes(subject: Subject, base: GuardedRun, loads: Collection[str]) -> Finding | None:
    """The first of `loads` whose masked-off lanes reach a result.

    That refutes nothing: NVIDIA's backend zeroes them, so no run on a GPU would differ.
    """

    def effect(chosen: Collection[str], poison: int) -> str | None:
        with lanes_filled(lambda line: poison if line in chosen else 0):
            difference = first_difference(base, subject.run(uniform(0)))
        return f"{difference.label} {difference.text}" if difference else None

    for poison in POISONS if loads else ():
        if together := effect(loads, poison):
            alone = ((line, effect([line], poison)) for line in loads)
            line, text = next((pair for pair in alone if pair[1]), (None, together))
            message = (
                f"{text} when the masked-off lanes of a load are not zero; Triton leaves them "
                "undefined, so give it other= (padding_option= for a block pointer)"
            )
            return Finding(Kind.UNINITIALISED, message, verdict=None, source=line)
    return None


def partly_written(subject: Subject, base: GuardedRun) -> Iterator[Finding]:
    """Arguments that are never read and are written only in part, as a cache may rightly be."""
    changed = [
        position
        for position, (name, given) in enumerate(zip(subject.names, subject.tensors, strict=True))
        # Other values in an integer tensor could be wild indices.
        if is_plain(given) and given.is_floating_point() and not has_internal_overlap(given)
        if _is_changed(given, base.results[name + AFTER_THE_CALL])
    ]
    for position in changed[:_MOST_ARGUMENTS]:
        kept = _kept_elements(subject, base, position)
        if kept is not None and kept.any():
            name, given = subject.names[position], subject.tensors[position]
            index = kept.nonzero()[0].tolist()
            offset = sum(i * step for i, step in zip(index, given.stride(), strict=True))
            message = (
                f"{name} is never read, and {int(kept.sum())} of its {kept.numel()} elements are "
                f"left unwritten, the first at byte offset {offset * given.element_size()}; if all "
                f"should be written, pass out_arguments=[{name!r}], and otherwise out_arguments=[]"
            )
            yield Finding(Kind.UNINITIALISED, message, verdict=None)


def _is_changed(given: Tensor, after: Tensor) -> bool:
    alike = (given.shape, given.dtype) == (after.shape, after.dtype)
    return alike and bool(unequal_bits(given.detach(), after.detach()).any())


def _kept_elements(subject: Subject, base: GuardedRun, position: int) -> Tensor | None:
    """Run with other values in one argument. Where they stay, or None if they affect anything."""
    given, label = subject.tensors[position].detach(), subject.names[position] + AFTER_THE_CALL
    other = torch.where(given.float() == 0.75, 0.25, 0.75).to(given.dtype)

    def call(tensors: Sequence[Tensor]) -> Mapping[str, Any]:
        with no_dispatch_modes():
            tensors[position].detach().copy_(other)
        return subject.invocation.call(tensors)

    def unequal(left: Tensor, right: Tensor) -> Tensor:
        """The argument may be returned too, so its kept elements are excused under any label."""
        wrong = unequal_bits(left, right)
        if (left.shape, left.dtype, left.device) != (given.shape, given.dtype, given.device):
            return wrong
        return wrong & (unequal_bits(left, given) | unequal_bits(right, other))

    run = subject.run(uniform(0), call)
    if first_difference(base, run, unequal):
        return None
    return unequal_bits(base.results[label].detach(), run.results[label].detach())
