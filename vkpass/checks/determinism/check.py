"""`check_determinism`: outputs and gradients must repeat bit for bit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.checks.calls import NOTHING_COMPARED, device_label, raised_at
from vkpass.checks.checked_function import CheckedFunction
from vkpass.checks.determinism.log import (
    Entry,
    checksums,
    first_variation,
    logging_inductor,
    logging_ops,
)
from vkpass.checks.determinism.mode import deterministic, unfilled_memory
from vkpass.checks.determinism.recomputation import RecomputedDraws, ReorderedSums
from vkpass.checks.determinism.runs import ALERT, RepeatedCall
from vkpass.checks.differences import Difference, first_difference
from vkpass.compat.determinism import without_recomputation
from vkpass.compat.inductor import private_compile, root_cause
from vkpass.numeric.comparing.criteria import BITS
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.poison import HUGE
from vkpass.results import (
    Finding,
    KernelFault,
    Kind,
    Report,
    Results,
    Role,
    Step,
    Undecidable,
    UsageError,
    Verdict,
    brief,
    not_checked,
    progress,
)
from vkpass.values.seeds import random_state_kept

__all__ = ["check_determinism", "deterministic"]

_FULL_CONFIGS = 4  # with more autotune configs than this, each gets fewer runs
_FEWEST_RUNS = 3

LoggedRun = Callable[[int], tuple[list[Entry], Results]]
Logging = Callable[[], AbstractContextManager[LoggedRun]]


@progress.shown()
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
    too. They must also equal those of a run in which no checkpoint recomputes anything. See
    docs/how-to/determinism.md.
    """
    if type(runs) is not int or runs < 2:
        raise UsageError(f"runs should be an integer of at least 2, not {runs!r}")
    checked = CheckedFunction("check_determinism", fn, args, kwargs, seed, backward)
    report = checked.report
    with (
        random_state_kept(),
        deterministic(),
        kernels.cpu_triton(),
        kernels.each_config() as configs,
    ):
        check = _Check(checked, RepeatedCall(checked), runs, configs)
        with torch.compiler.set_stance("force_eager"):  # `fn` may be compiled already
            check.uncompiled()
            if report.ok:
                check.other_configs()
            if checked.backward and report.ok:
                check.recomputation()
        if not inductor:
            report.notes.append("inductor=False, so nothing was compiled")
        elif report.ok:
            check.compiled()
    return report


@dataclass
class _Check:
    checked: CheckedFunction
    eager: RepeatedCall
    runs: int
    configs: kernels.Configs
    device: str = "cpu"
    interpreted: bool = False

    def uncompiled(self) -> None:
        with self._step("uncompiled", self.eager) as step:
            # This run must see other bytes in unwritten memory, also inside torch's own ops. So it
            # goes without deterministic mode's NaN filling, and first, while freed memory has none.
            with unfilled_memory():
                unfilled = self._first_run(step)
            first = self._repeat(step, self.eager, self._logged, self.runs)
            if not step.verdict.clean or not (found := first_difference(first, unfilled)):
                return
            again = first_difference(first, self.eager.run(poison=HUGE))
            with unfilled_memory():
                again = again or first_difference(first, self.eager.run())
            if again:
                message = f"{found} when memory that nobody wrote holds other bytes"
                step.add(self._finding(Kind.UNINITIALISED, message, found))
            else:
                message = f"after the first call, {found}"
                step.add(self._finding(Kind.NONDETERMINISM, message, found))

    def _first_run(self, step: Step) -> Results:
        results: Results = {}
        with kernels.recorded_launches() as launches:
            try:
                results = self.eager.run(poison=HUGE)
            finally:  # a run that fails says where it ran, too
                self.interpreted = any(launch.interpreted for launch in launches)
                values = (*self.checked.tensors, *results.values())
                devices = (value.device for value in values if isinstance(value, Tensor))
                self.device = device_label(devices, interpreted=self.interpreted)
        if all(value is None for value in results.values()):
            step.add(not_checked(NOTHING_COMPARED))
        if self.interpreted:
            step.notes.append("the programs of each Triton launch ran in a new order each time")
        return results

    def other_configs(self) -> None:
        """One config may sum with atomics, as split-K does, though the first does not."""
        if not self.configs.is_tuned:
            return
        runs = min(self.runs, max(_FEWEST_RUNS, _FULL_CONFIGS * self.runs // self.configs.count))
        with self._step("autotune configs", self.eager) as step:
            first, varying = self.eager.run(), None
            for kind in self.configs.rounds("autotune configs"):
                if kind is kernels.Round.NEXT and step.verdict.clean:
                    results = self._repeat(step, self.eager, self._logged, runs)
                    if not varying and (found := first_difference(first, results)):
                        message = (
                            f"under another config, {found}. A tuner keeps its choice within one "
                            "process, but the next process may choose differently"
                        )
                        varying = self._finding(Kind.NONDETERMINISM, message, found)
            if varying and step.verdict.clean:
                step.add(replace(varying, verdict=None))

    def recomputation(self) -> None:
        with self._step("nothing recomputed", self.eager) as step:
            draws = RecomputedDraws()
            with without_recomputation() as reentrant:
                plain = _gradients_in(self.eager.run(watch=lambda: draws))
            if draws.fresh:
                step.runs.append("with the random draws logged")
                step.add(self._redrawn(*draws.fresh[0]))
                return
            if not reentrant:
                self.checked.report.steps.remove(step)  # there was no checkpoint
                return
            recomputed = _gradients_in(self.eager.run())
            step.runs += ["with every activation kept", "with the checkpoints"]
            criterion = ReorderedSums(plain) if any(reentrant) else BITS
            if found := first_difference(plain, recomputed, criterion):
                message = (
                    f"with the checkpoints, {found}: what they recompute is not what the forward "
                    "pass computed (is preserve_rng_state False?)"
                )
                step.add(self._finding(Kind.GRADIENT, message, found))

    def _redrawn(self, op: str, source: str | None) -> Finding:
        message = (
            f"the backward pass recomputes {op} with other random numbers than the forward pass "
            "drew, so the gradients are those of another function; restore the generator's state"
        )
        return replace(self._finding(Kind.GRADIENT, message), node=op, source=source)

    def compiled(self) -> None:
        backend = "aot_eager" if self.interpreted else "inductor"
        with self._compiled_call(backend) as call, self._step(backend, call) as step:
            if self.interpreted:
                step.notes.append("Inductor cannot compile a Triton launch for CPU tensors")
            self._repeat(step, call, self._logged_compiled, self.runs)

    @contextmanager
    def _compiled_call(self, backend: Any) -> Iterator[RepeatedCall]:
        with private_compile(self.checked.invocation.model, backend=backend, dynamic=False) as fn:
            yield replace(self.eager, compiled=fn, alerts=[])

    @contextmanager
    def _step(self, name: str, call: RepeatedCall) -> Iterator[Step]:
        step = self.checked.step(name)
        try:
            yield step
        except UsageError:
            raise
        except Exception as error:
            step.add(self._failure(root_cause(error), compiled=call.compiled is not None))
        step.device = self.device
        if call.alerts:
            alert = call.alerts[0].strip().splitlines()[0]
            step.add(self._finding(Kind.NONDETERMINISM, f"it warns: {alert}"))

    def _repeat(self, step: Step, call: RepeatedCall, logged: Logging, runs: int) -> Results:
        first = call.run()
        step.runs.append(self.configs.label("run 1"))
        for number in range(1, runs):
            progress.announce(f"{step.name} runs", number, runs)
            results = call.run(number)
            step.runs.append(self.configs.label(f"run {number + 1}"))
            if found := first_difference(first, results):
                finding = self._finding(Kind.NONDETERMINISM, f"in run {number + 1}, {found}", found)
                with logged() as run:
                    self._name_the_op(finding, run)
                step.add(finding)
                break
        return first

    @contextmanager
    def _logged(self) -> Iterator[LoggedRun]:
        def run(number: int) -> tuple[list[Entry], Results]:
            log: list[Entry] = []
            return log, self.eager.run(number, watch=partial(logging_ops, log))

        yield run

    @contextmanager
    def _logged_compiled(self) -> Iterator[LoggedRun]:
        log: list[Entry] = []

        def run(number: int) -> tuple[list[Entry], Results]:
            log.clear()
            results = call.run(number)
            return list(log), results

        backend = "aot_eager" if self.interpreted else logging_inductor(log)
        with self._compiled_call(backend) as call:
            yield run

    def _name_the_op(self, finding: Finding, run: LoggedRun) -> None:
        try:
            first_log, first = run(0)
            for number in range(1, 2 * self.runs):
                log, results = run(number)
                if first_difference(first, results):
                    break
            else:
                finding.detail = "No op is named, as the runs agreed once their ops were logged."
                return
        except Exception as error:  # the refutation stands without a name
            finding.detail = f"No op is named, as logging them failed: {brief(root_cause(error))}"
            return
        if variation := first_variation(first_log, log, checksums(results)):
            entry, how = variation
            finding.node, finding.source = entry.op, entry.source
            finding.message += f"; the first op that varies is {entry.op}, which {how}"

    def _finding(self, kind: Kind, message: str, difference: Difference | None = None) -> Finding:
        return self.checked.refutation(
            kind, message, self.configs.label(TrialKind.GIVEN.value), difference
        )

    def _failure(self, error: BaseException, *, compiled: bool) -> Finding:
        reason = str(error).split(", but")[0]
        if isinstance(error, KernelFault):
            finding = self._finding(error.kind, str(error))
        elif isinstance(error, RuntimeError) and ALERT.search(reason):
            finding = self._finding(Kind.NONDETERMINISM, reason.splitlines()[0])
            finding.node = reason.split()[0]
        elif isinstance(error, Undecidable):
            finding = not_checked(str(error))
        elif compiled:
            finding = not_checked(f"it cannot be compiled or run compiled here: {brief(error)}")
        else:
            finding = Finding(Kind.EXCEPTION, f"it raises {brief(error)}", Verdict.CRASHED)
        finding.source = raised_at(error)
        return finding


def _gradients_in(results: Results) -> Results:
    return {label: value for label, value in results.items() if label.role is Role.GRADIENT}
