"""Masked-off lanes of a Triton load, which hold undefined values unless the load has `other=`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from vkpass import kernels
from vkpass.checks.guarded_runs import Subject, first_difference
from vkpass.numeric.running.conditions import POISONS
from vkpass.numeric.running.guarded import GuardedRun, uniform
from vkpass.results import Finding, Kind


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
