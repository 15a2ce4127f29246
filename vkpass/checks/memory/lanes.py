"""Masked-off lanes of a Triton load, which hold undefined values unless the load has `other=`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from vkpass import kernels
from vkpass.checks.differences import run_difference
from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import POISONS, poisoned_with
from vkpass.results import Finding, Kind


@contextmanager
def lanes_filled(byte_for: Callable[[str], int]) -> Iterator[None]:
    """Fill the masked-off lanes of each load without `other=`, with a byte chosen by its line."""

    @contextmanager
    def watch(call: kernels.KernelCall) -> Iterator[None]:
        call.undefined_lanes = byte_for
        yield

    with kernels.around_launches(watch):
        yield


def undefined_lanes(
    checked: GuardedFunction, base: GuardedRun, loads: Collection[str]
) -> Finding | None:
    """A warning for the first of `loads` whose masked-off lanes affect a result.

    It is only a warning because NVIDIA's backend zeroes those lanes, so a real run is right.
    """

    def effect(chosen: Collection[str], poison: int) -> str | None:
        with lanes_filled(lambda line: poison if line in chosen else 0):
            difference = run_difference(base, checked.run(poisoned_with(0)))
        return difference.message if difference else None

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
