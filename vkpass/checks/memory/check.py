"""Check that a function stays inside its tensors, and writes all of its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from vkpass import kernels
from vkpass.checks.calls import NOTHING_COMPARED
from vkpass.checks.guarded_runs import (
    Difference,
    Subject,
    Unequal,
    first_difference,
    not_checked,
    unequal_bits,
    unequal_nans,
)
from vkpass.checks.memory.lanes import lanes_filled, undefined_lanes
from vkpass.checks.memory.outputs import partly_written
from vkpass.numeric.inputs.recipes import GIVEN
from vkpass.numeric.running.conditions import POISONS
from vkpass.numeric.running.guarded import Guard, GuardedRun, Poisoning, uniform
from vkpass.ops.declarations import Declarations, InputName
from vkpass.results import (
    Finding,
    Kind,
    OutOfBounds,
    Report,
    Role,
    Step,
    Undecidable,
    UsageError,
    Verdict,
    progress,
)

# Both poisons can end as the same NaN. Zero cannot, and as an index it does no harm.
_FILLS = (0, *POISONS)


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
    a Triton kernel is also stopped at any access outside the argument that it came from.

    `out_arguments` names, or gives the positions of, arguments that `fn` must write whole.
    Without it, an argument that is overwritten in part is judged by its shape. The backward pass
    is checked too if an argument requires a gradient, or with `backward=True`.
    """
    subject = Subject("check_memory", fn, args, kwargs, seed, backward)
    if out_arguments is not None:
        _declare(subject, out_arguments)
    with subject.checking():
        step = subject.step("memory")
        if finding := subject.escaping_table():
            step.add(finding)
        else:
            _examine_each_config(subject, step, guess_outputs=out_arguments is None)
    return subject.report


def _declare(subject: Subject, names: Any) -> None:
    if not isinstance(names, list | tuple) or not all(type(name) in (str, int) for name in names):
        raise UsageError(f"out_arguments should be a list of names or positions, not {names!r}")
    # Names are resolved as those of any declaration are.
    subject.out_arguments = sorted(
        subject.invocation.example(Declarations.checked(donated=names)).donated
    )
    subject.report.options["out_arguments"] = repr(list(names))


def _examine_each_config(subject: Subject, step: Step, *, guess_outputs: bool) -> None:
    loads: dict[str, int] = {}
    with kernels.each_config() as configs:
        for _ in configs.rounds("check_memory"):
            loads.clear()
            with lanes_filled(lambda line: loads.setdefault(line, 0)):
                base = subject.run(uniform(0))
            trial = configs.label(GIVEN)
            if finding := _examine(subject, step, base, trial):
                found = [finding]
            else:
                found = [*partly_written(subject, base, trial)] if guess_outputs else []
                found += filter(None, [undefined_lanes(subject, base, loads)])
                found += filter(None, [_with_expanded_gradients(subject, step, base, trial)])
            # Configs tend to repeat a finding, and after an `unknown` another may yet be refuted.
            known = {(finding.kind, finding.verdict) for finding in step.findings}
            step.add(*(f for f in found if (f.kind, f.verdict) not in known))
            if not (step.verdict.clean or step.verdict == Verdict.UNKNOWN):
                return


def _with_expanded_gradients(
    subject: Subject, step: Step, base: GuardedRun, trial: str
) -> Finding | None:
    """A backward kernel that takes its gradient to be contiguous reads far outside this one."""
    dense = subject.backward
    if dense is None or not any(label.role is Role.GRADIENT for label in base.results):
        return None
    subject.backward = replace(dense, expanded=True)
    try:
        run = subject.run(uniform(0))
        finding = _examine(subject, step, run, f"{trial}, the gradient of output.sum()")
    finally:
        subject.backward = dense
    # An op may refuse such a gradient with an error, which harms no memory.
    return finding if finding and finding.verdict == Verdict.REFUTED else None


def _examine(subject: Subject, step: Step, base: GuardedRun, inputs: str) -> Finding | None:
    trials = {fill: f"{inputs}, poison {fill:#04x}" for fill in _FILLS}
    runs: dict[int, GuardedRun] = {}
    for fill in _FILLS:
        run = runs[fill] = subject.run(uniform(fill)) if fill else base
        step.runs.append(trials[fill])
        stopped = isinstance(run.error, OutOfBounds | Undecidable)
        if run.error and (stopped or "CUDA error" in str(run.error)):
            return subject.failure(run.error, trials[fill])
    pairs = list(combinations(_FILLS, 2))
    if not any(first_difference(runs[a], runs[b]) for a, b in pairs):
        if base.error:
            return subject.failure(base.error, trials[0])
        is_idle = not base.guards and all(value is None for value in base.results.values())
        return not_checked(NOTHING_COMPARED) if is_idle else None
    # Sums that vary by themselves, as with atomics, still never turn to NaN by themselves.
    varying = first_difference(runs[0], subject.run(uniform(0)))
    unequal = unequal_nans if varying else unequal_bits
    for a, b in pairs:
        if difference := first_difference(runs[a], runs[b], unequal):
            culprit = _culprit(subject, runs[a], uniform(a), uniform(b), unequal)
            return _dependence(subject, runs[b], difference, culprit, trials[b])
    assert varying is not None
    return not_checked(
        f"{varying.label} {varying.text} between two runs with the same poison, so the poison's "
        "effect cannot be told; there was no stray write, and no NaN came through"
    )


def _culprit(
    subject: Subject, base: GuardedRun, old: Poisoning, new: Poisoning, unequal: Unequal
) -> tuple[Guard, int] | None:
    """A poisoned byte that a result depends on. Switch from one poison to the other by halves."""

    def matters(buffers: int, count: int = 0) -> bool:
        """Whether results change with the new poison in so many buffers and bytes of the next."""

        def poisoning(number: int, length: int) -> Any:
            if number != buffers or not count:
                return (new if number < buffers else old)(number, length)
            # Start from the tensor itself, and reach the band before it last.
            switched = (torch.arange(length, device="cpu") - base.guards[number].band) % length
            return torch.where(switched < count, new(number, length), old(number, length))

        progress.announce("check_memory: finding the byte")
        return first_difference(base, subject.run(poisoning), unequal) is not None

    if not base.guards or not matters(len(base.guards)):
        return None
    number = _first(len(base.guards), lambda n: matters(n + 1))
    guard = base.guards[number]
    byte = _first(len(guard.buffer), lambda n: matters(number, n + 1))
    return guard, (byte + guard.band) % len(guard.buffer)


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """A number below `count` at which `holds` turns true. It holds for the last."""
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low


def _dependence(
    subject: Subject,
    run: GuardedRun,
    difference: Difference,
    culprit: tuple[Guard, int] | None,
    trial: str,
) -> Finding:
    effect = f"{difference.label} {difference.text} when the poison changes"
    if culprit is None:
        return subject.refutation(Kind.UNINITIALISED, effect, trial, difference)
    guard, position = culprit
    place = f"byte offset {guard.offset(position)} of {guard}"
    holder = run.guard_of(run.results.get(difference.label))
    if guard.guarded[position]:
        kind, cause = Kind.OUT_OF_BOUNDS, f"the function reads outside a tensor, at {place}"
    elif holder is not None and holder.name == guard.name:
        kind, cause = Kind.UNINITIALISED, f"{difference.label} is left unwritten at {place}"
    else:
        kind, cause = Kind.UNINITIALISED, f"the function reads unwritten memory at {place}"
    return subject.refutation(kind, f"{cause}; {effect}", trial, difference)
