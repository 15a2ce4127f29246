"""`check_determinism`: outputs and gradients must repeat bit for bit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.calling import name_of
from vkpass.capture.invocation import Invocation
from vkpass.checks.backward import Backward
from vkpass.checks.calls import NOTHING_COMPARED, device_label, raised_at
from vkpass.checks.determinism.draws import RecomputedDraws
from vkpass.checks.determinism.log import (
    Entry,
    checksums,
    first_variation,
    logging_inductor,
    logging_ops,
)
from vkpass.checks.determinism.mode import deterministic, unfilled_memory
from vkpass.checks.determinism.runs import ALERT, Runner
from vkpass.compat.determinism import without_recomputation
from vkpass.compat.inductor import private_compile, root_cause
from vkpass.numeric.comparing import structure
from vkpass.numeric.comparing.counterexample import counterexample, locate
from vkpass.numeric.comparing.metrics import as_real, bit_fault
from vkpass.numeric.inputs.recipes import GIVEN
from vkpass.numeric.running.conditions import POISONS
from vkpass.numeric.running.guarded import comparable
from vkpass.results import (
    Finding,
    Kind,
    OutOfBounds,
    Report,
    Results,
    Role,
    Step,
    Undecidable,
    UsageError,
    Verdict,
    brief,
)
from vkpass.results.progress import announce
from vkpass.values.seeds import check_seed, random_state_kept

__all__ = ["check_determinism", "deterministic"]

_FULL_CONFIGS, _FEWEST_RUNS = 4, 3
"""With more autotune configs than the first number, each gets fewer runs, down to the second."""

LoggedRun = Callable[[int], tuple[list[Entry], Results]]
Logging = Callable[[], AbstractContextManager[LoggedRun]]


def check_determinism(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool | None = None,
    seed: int = 0,
    runs: int = 8,
    inductor: bool = True,
) -> Report:
    """Run `fn` several times from one seed, in deterministic mode, uncompiled and under Inductor.

    With `backward`, which is the default if an argument requires a gradient, gradients must repeat
    too, and equal those of a run in which no checkpoint recomputes anything.
    docs/how-to/determinism.md
    describes the steps.
    """
    check_seed(seed)
    if type(runs) is not int or runs < 2:
        raise UsageError(f"runs should be an integer of at least 2, not {runs!r}")
    invocation = Invocation(fn, args, kwargs)
    if any(tensor.is_meta for tensor in invocation.tensors):
        raise UsageError("check_determinism needs values, and tensors on the meta device have none")
    options = {} if backward is None else {"backward": str(backward)}
    runner = Runner(invocation, Backward.of(backward, invocation), seed)
    runner.footprint.surround(invocation.surroundings)
    report = Report("check_determinism", name_of(fn), options=options, seed=seed)
    with (
        random_state_kept(),
        deterministic(),
        kernels.cpu_triton(),
        kernels.each_config() as configs,
    ):
        check = _Check(report, runner, runs, configs)
        with torch.compiler.set_stance("force_eager"):  # `fn` may be compiled already
            check.uncompiled()
            if report.ok:
                check.other_configs()
            if runner.backward and report.ok:
                check.recomputation()
        if not inductor:
            report.notes.append("inductor=False, so nothing was compiled")
        elif report.ok:
            check.compiled()
    for finding in (f for step in report.steps for f in step.findings if f.counterexample):
        finding.reproduce = f"check_determinism(..., backward={bool(runner.backward)}, seed={seed})"
    return report


@dataclass
class _Check:
    report: Report
    runner: Runner
    runs: int
    configs: kernels.Configs
    device: str = "cpu"
    interpreted: bool = False

    def uncompiled(self) -> None:
        with self._step("uncompiled", self.runner) as step:
            # This run has other bytes in unwritten memory. Inside torch's own ops that takes going
            # without deterministic mode's filling, before freed memory is full of it.
            with unfilled_memory():
                unfilled = self._first_run(step)
            first = self._repeat(step, self.runner, self._logged, self.runs)
            if step.verdict.clean and (finding := self._difference(first, unfilled)):
                again = self._difference(first, self.runner.run(poison=POISONS[1]))
                with unfilled_memory():
                    again = again or self._difference(first, self.runner.run())
                step.add(_unwritten(finding) if again else _first_call_only(finding))

    def _first_run(self, step: Step) -> Results:
        results: Results = {}
        with kernels.recorded_launches() as launches:
            try:
                results = self.runner.run(poison=POISONS[1])
            finally:  # a run that fails says where it ran, too
                self.interpreted = any(launch.interpreted for launch in launches)
                values = (*self.runner.invocation.tensors, *results.values())
                devices = (value.device for value in values if isinstance(value, Tensor))
                self.device = device_label(devices, interpreted=self.interpreted)
        if all(value is None for value in results.values()):
            step.add(Finding(Kind.NOT_CHECKED, NOTHING_COMPARED, Verdict.UNKNOWN))
        if self.interpreted:
            step.notes.append("the programs of each Triton launch ran in a new order each time")
        return results

    def other_configs(self) -> None:
        """One config may sum with atomics, as split-K does, though the first does not."""
        if not self.configs.is_tuned:
            return
        runs = min(self.runs, max(_FEWEST_RUNS, _FULL_CONFIGS * self.runs // self.configs.count))
        with self._step("autotune configs", self.runner) as step:
            first, varying = self.runner.run(), None
            for kind in self.configs.rounds("autotune configs"):
                if kind is kernels.Round.NEXT and step.verdict.clean:
                    results = self._repeat(step, self.runner, self._logged, runs)
                    varying = varying or self._difference(first, results)
            if varying and step.verdict.clean:
                varying.verdict = None
                varying.message = (
                    f"under another config, {varying.message}. A tuner keeps its choice within one "
                    "process, but the next process may choose differently"
                )
                step.add(varying)

    def recomputation(self) -> None:
        with self._step("nothing recomputed", self.runner) as step:
            draws = RecomputedDraws()
            with without_recomputation() as reentrant:
                plain = _gradients_in(self.runner.run(watch=lambda: draws))
            if draws.fresh:
                step.runs.append("with the random draws logged")
                step.add(self._redrawn(*draws.fresh[0]))
                return
            if not reentrant:
                self.report.steps.remove(step)  # there was no checkpoint
                return
            recomputed = _gradients_in(self.runner.run())
            step.runs += ["with every activation kept", "with the checkpoints"]
            if any(reentrant):
                recomputed = _less_rounding(recomputed, plain)
            if finding := self._difference(plain, recomputed):
                message = (
                    f"with the checkpoints, {finding.message}: what they recompute is not what the "
                    "forward pass computed (is preserve_rng_state False?)"
                )
                step.add(replace(finding, kind=Kind.GRADIENT, message=message))

    def _redrawn(self, op: str, source: str | None) -> Finding:
        message = (
            f"the backward pass recomputes {op} with other random numbers than the forward pass "
            "drew, so the gradients are those of another function; restore the generator's state"
        )
        return replace(self._finding(Kind.GRADIENT, message), node=op, source=source)

    def compiled(self) -> None:
        backend = "aot_eager" if self.interpreted else "inductor"
        with self._compiled_runner(backend) as runner, self._step(backend, runner) as step:
            if self.interpreted:
                step.notes.append("Inductor cannot compile a Triton launch for CPU tensors")
            self._repeat(step, runner, self._logged_compiled, self.runs)

    @contextmanager
    def _compiled_runner(self, backend: Any) -> Iterator[Runner]:
        with private_compile(self.runner.invocation.model, backend=backend, dynamic=False) as fn:
            yield replace(self.runner, compiled=fn, alerts=[])

    @contextmanager
    def _step(self, name: str, runner: Runner) -> Iterator[Step]:
        step = Step(name, Verdict.TESTED)
        self.report.steps.append(step)
        try:
            yield step
        except UsageError:
            raise
        except Exception as error:
            step.add(self._failure(root_cause(error), compiled=runner.compiled is not None))
        step.device = self.device
        if runner.alerts:
            alert = runner.alerts[0].strip().splitlines()[0]
            step.add(self._finding(Kind.NONDETERMINISM, f"it warns: {alert}"))

    def _repeat(self, step: Step, runner: Runner, logged: Logging, runs: int) -> Results:
        first = runner.run()
        step.runs.append(self.configs.label("run 1"))
        for number in range(1, runs):
            announce(f"{step.name} runs", number, runs)
            results = runner.run(number)
            step.runs.append(self.configs.label(f"run {number + 1}"))
            if finding := self._difference(first, results):
                finding.message = f"in run {number + 1}, {finding.message}"
                with logged() as run:
                    self._name_the_op(finding, run)
                step.add(finding)
                break
        return first

    @contextmanager
    def _logged(self) -> Iterator[LoggedRun]:
        def run(number: int) -> tuple[list[Entry], Results]:
            log: list[Entry] = []
            return log, self.runner.run(number, watch=partial(logging_ops, log))

        yield run

    @contextmanager
    def _logged_compiled(self) -> Iterator[LoggedRun]:
        log: list[Entry] = []

        def run(number: int) -> tuple[list[Entry], Results]:
            log.clear()
            results = runner.run(number)
            return list(log), results

        with self._compiled_runner(
            "aot_eager" if self.interpreted else logging_inductor(log)
        ) as runner:
            yield run

    def _name_the_op(self, finding: Finding, run: LoggedRun) -> None:
        try:
            first_log, first = run(0)
            for number in range(1, 2 * self.runs):
                log, results = run(number)
                if self._difference(first, results):
                    break
            else:
                finding.detail = "No op is named, as the runs repeated once their ops were logged."
                return
        except Exception as error:  # the refutation stands without a name
            finding.detail = f"No op is named, as logging them failed: {brief(root_cause(error))}"
            return
        if variation := first_variation(first_log, log, checksums(results)):
            entry, how = variation
            finding.node, finding.source = entry.op, entry.source
            finding.message += f"; the first op that varies is {entry.op}, which {how}"

    def _difference(self, expected: Results, actual: Results) -> Finding | None:
        expected, actual = comparable(expected, actual), comparable(actual, expected)
        for mismatch in structure.layout_mismatches(expected, actual):
            return self._finding(Kind.NONDETERMINISM, mismatch.message)
        for label, value in expected.items():
            if not isinstance(value, Tensor | float):
                continue
            wanted, found = _as_tensor(value), _as_tensor(actual[label])
            if fault := bit_fault(wanted, found, None):
                finding = self._finding(Kind.NONDETERMINISM, f"{label} {fault.message}")
                assert finding.counterexample is not None
                locate(finding.counterexample, label, wanted, found, fault.error)
                return finding
        return None

    def _finding(self, kind: Kind, message: str) -> Finding:
        invocation = self.runner.invocation
        given = counterexample(
            self.configs.label(GIVEN), self.report.seed, invocation.names, invocation.tensors
        )
        return Finding(kind, message, counterexample=given)

    def _failure(self, error: BaseException, *, compiled: bool) -> Finding:
        if isinstance(error, OutOfBounds):
            finding = self._finding(Kind.OUT_OF_BOUNDS, str(error))
        elif isinstance(error, RuntimeError) and ALERT.search(
            reason := str(error).split(", but")[0]
        ):
            finding = self._finding(Kind.NONDETERMINISM, reason.splitlines()[0])
            finding.node = reason.split()[0]
        elif isinstance(error, Undecidable):
            finding = Finding(Kind.NOT_CHECKED, str(error), Verdict.UNKNOWN)
        elif compiled:
            message = f"it cannot be compiled or run compiled here: {brief(error)}"
            finding = Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN)
        else:
            finding = Finding(Kind.EXCEPTION, f"it raises {brief(error)}", Verdict.CRASHED)
        finding.source = raised_at(error)
        return finding


def _as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _unwritten(finding: Finding) -> Finding:
    message = f"{finding.message} once memory that nobody wrote holds other bytes"
    return replace(finding, kind=Kind.UNINITIALISED, message=message)


def _first_call_only(finding: Finding) -> Finding:
    return replace(finding, message=f"after the first call, {finding.message}")


def _gradients_in(results: Results) -> Results:
    return {label: value for label, value in results.items() if label.role is Role.GRADIENT}


def _less_rounding(gradients: Results, plain: Results) -> Results:
    """Take the plain gradient where the other is within rounding of it.

    A reentrant checkpoint runs a backward pass of its own, so it adds terms in another order.
    """
    peaks = {label: _peak(gradient) for label, gradient in plain.items()}
    kept = dict(gradients)
    for label in gradients.keys() & plain.keys():
        eps = max(torch.finfo(plain[label].dtype).eps, 1e-6)
        # A gradient that should be zero is all rounding, on the scale of the others.
        allowed = eps * (8 * peaks[label] + 2 * max(peaks.values()))
        if _peak(gradients[label] - plain[label]) <= allowed:
            kept[label] = plain[label]
    return kept


def _peak(tensor: Tensor) -> float:
    return float(as_real(tensor).abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0
