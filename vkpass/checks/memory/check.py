"""Check that a function stays inside its tensors, and writes all of its outputs."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from vkpass import kernels
from vkpass.checks.calls import NOTHING_COMPARED
from vkpass.checks.differences import Difference, run_difference
from vkpass.checks.guarded_runs import GuardedFunction
from vkpass.checks.memory.outputs import partly_written
from vkpass.checks.memory.races import find_race
from vkpass.checks.offsets import check_offsets
from vkpass.numeric.comparing.criteria import BITS, Elementwise
from vkpass.numeric.elements import comparable
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import POISONS, Guard, Poisoning, poisoned_with
from vkpass.ops.declarations import Declarations, InputName
from vkpass.results import (
    Finding,
    KernelFault,
    Kind,
    Report,
    Role,
    Step,
    Undecidable,
    UsageError,
    Verdict,
    not_checked,
    of_new_kinds,
    progress,
)

# Both poisons can lead to the same NaN. Zero cannot, and it is harmless as an index.
_FILLS = (0, *POISONS)


class _SameNaNs(Elementwise):
    def unequal(self, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
        return comparable(expected).isnan() != comparable(actual).isnan()


@progress.shown()
def check_memory(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool | None = None,
    seed: int = 0,
    out_arguments: Sequence[InputName] | None = None,
) -> Report:
    """Run `fn` on copies of its inputs, with poison around them and in every new allocation.

    It is refuted if it writes outside a tensor, or if a result depends on the poison. On a CPU,
    a Triton kernel is also stopped at any access outside the argument that it came from, and it is
    refuted if two of its programs race.

    `out_arguments` names, or gives the positions of, arguments that `fn` must write whole.
    Without it, an argument that is overwritten in part is judged by its shape. The backward pass
    is checked too if an argument requires a gradient, or with `backward=True`.
    """
    checked = GuardedFunction("check_memory", fn, args, kwargs, seed, backward)
    if out_arguments is not None:
        _declare(checked, out_arguments)
    with checked.checking():
        step = checked.step("memory")
        if finding := checked.escaping_table():
            step.add(finding)
        else:
            _examine_each_config(checked, step, guess_outputs=out_arguments is None)
            check_offsets(checked, step)
    return checked.report


def _declare(checked: GuardedFunction, names: Any) -> None:
    if not isinstance(names, list | tuple) or not all(type(name) in (str, int) for name in names):
        raise UsageError(f"out_arguments should be a list of names or positions, not {names!r}")
    # Resolve the names and positions in the same way as for `donated=`.
    checked.out_arguments = sorted(
        checked.invocation.example(Declarations.checked(donated=names)).donated
    )
    checked.report.options["out_arguments"] = repr(list(names))


def _examine_each_config(checked: GuardedFunction, step: Step, *, guess_outputs: bool) -> None:
    loads: dict[str, int] = {}  # the source lines of the loads that have no `other=`
    with kernels.each_config() as configs:
        for _ in configs.rounds("check_memory"):
            loads.clear()
            with _lanes_filled(lambda line: loads.setdefault(line, 0)):
                base = checked.run(poisoned_with(0))
            trial = configs.label(TrialKind.GIVEN.value)
            if finding := _examine(checked, step, base, trial):
                found = [finding]
            else:
                found = [*partly_written(checked, base, trial)] if guess_outputs else []
                found += filter(None, [find_race(checked, step, base, trial)])
                found += filter(None, [_undefined_lanes(checked, base, loads)])
                found += filter(None, [_with_expanded_gradients(checked, step, base, trial)])
            # Configs tend to repeat a finding. Go on after an `unknown`, as a later one may refute.
            step.add(*of_new_kinds(found, step.findings))
            if not (step.verdict.clean or step.verdict == Verdict.UNKNOWN):
                return


def _with_expanded_gradients(
    checked: GuardedFunction, step: Step, base: GuardedRun, trial: str
) -> Finding | None:
    """Run with gradients of stride zero, which a kernel that assumes contiguity reads past."""
    dense = checked.backward
    if dense is None or not any(label.role is Role.GRADIENT for label in base.results):
        return None
    checked.backward = replace(dense, expanded=True)
    try:
        run = checked.run(poisoned_with(0))
        finding = _examine(checked, step, run, f"{trial}, the gradient of output.sum()")
    finally:
        checked.backward = dense
    # An op may refuse such a gradient with an error, which is not a memory fault.
    return finding if finding and finding.verdict == Verdict.REFUTED else None


def _examine(checked: GuardedFunction, step: Step, base: GuardedRun, inputs: str) -> Finding | None:
    trials = {fill: f"{inputs}, poison {fill:#04x}" for fill in _FILLS}
    runs: dict[int, GuardedRun] = {}
    for fill in _FILLS:
        run = runs[fill] = checked.run(poisoned_with(fill)) if fill else base
        step.runs.append(trials[fill])
        stopped = isinstance(run.error, KernelFault | Undecidable)
        if run.error and (stopped or "CUDA error" in str(run.error)):
            return checked.failure(run.error, trials[fill])
    pairs = list(combinations(_FILLS, 2))
    if not any(run_difference(runs[a], runs[b]) for a, b in pairs):
        if base.error:
            return checked.failure(base.error, trials[0])
        is_idle = not base.guards and all(value is None for value in base.results.values())
        return not_checked(NOTHING_COMPARED) if is_idle else None
    # A result may vary from run to run, as with atomics. Then only a new NaN points to the poison.
    varying = run_difference(runs[0], checked.run(poisoned_with(0)))
    criterion = _SameNaNs() if varying else BITS
    for a, b in pairs:
        if difference := run_difference(runs[a], runs[b], criterion):
            byte_found = _poisoned_byte(
                checked, runs[a], poisoned_with(a), poisoned_with(b), criterion
            )
            return _dependence(checked, runs[b], difference, byte_found, trials[b])
    assert varying is not None
    return not_checked(
        f"{varying} between two runs with the same poison, so the poison's "
        "effect is unclear; there was no stray write, and no NaN reached a result"
    )


def _poisoned_byte(
    checked: GuardedFunction,
    base: GuardedRun,
    old: Poisoning,
    new: Poisoning,
    criterion: Elementwise,
) -> tuple[Guard, int] | None:
    """A poisoned byte that a result depends on, found by bisecting between the two poisons."""

    def matters(buffers: int, count: int = 0) -> bool:
        """True if a result changes when `buffers` buffers and `count` more bytes get `new`."""

        def poisoning(number: int, length: int) -> Any:
            if number != buffers or not count:
                return (new if number < buffers else old)(number, length)
            # Count from the start of the storage, so that the band before it comes last.
            switched = (torch.arange(length, device="cpu") - base.guards[number].band) % length
            return torch.where(switched < count, new(number, length), old(number, length))

        progress.announce("check_memory: finding the byte")
        return run_difference(base, checked.run(poisoning), criterion) is not None

    if not base.guards or not matters(len(base.guards)):
        return None
    number = bisect_left(range(len(base.guards) - 1), True, key=lambda n: matters(n + 1))
    guard = base.guards[number]
    byte = bisect_left(range(len(guard.buffer) - 1), True, key=lambda n: matters(number, n + 1))
    return guard, (byte + guard.band) % len(guard.buffer)


def _dependence(
    checked: GuardedFunction,
    run: GuardedRun,
    difference: Difference,
    byte_found: tuple[Guard, int] | None,
    trial: str,
) -> Finding:
    effect = f"{difference} when the poison changes"
    if byte_found is None:
        return checked.refutation(Kind.UNINITIALISED, effect, trial, difference)
    guard, position = byte_found
    place = f"byte offset {guard.offset(position)} of {guard}"
    holder = run.guard_of(run.results.get(difference.label))
    if guard.is_out_of_bounds(position):
        kind, cause = Kind.OUT_OF_BOUNDS, f"the function reads outside a tensor, at {place}"
    elif holder is not None and holder.name == guard.name:
        kind, cause = Kind.UNINITIALISED, f"{difference.label} is left unwritten at {place}"
    else:
        kind, cause = Kind.UNINITIALISED, f"the function reads unwritten memory at {place}"
    return checked.refutation(kind, f"{cause}; {effect}", trial, difference)


@contextmanager
def _lanes_filled(byte_for: Callable[[str], int]) -> Iterator[None]:
    """Fill the masked-off lanes of each load without `other=`, with a byte chosen by its line."""

    @contextmanager
    def watch(call: kernels.KernelCall) -> Iterator[None]:
        call.undefined_lanes = byte_for
        yield

    with kernels.around_launches(watch):
        yield


def _undefined_lanes(
    checked: GuardedFunction, base: GuardedRun, loads: Collection[str]
) -> Finding | None:
    """A warning for the first of `loads` whose masked-off lanes affect a result.

    It is only a warning because NVIDIA's backend zeroes those lanes, so a real run is right.
    """

    def effect(chosen: Collection[str], poison: int) -> str | None:
        with _lanes_filled(lambda line: poison if line in chosen else 0):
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
