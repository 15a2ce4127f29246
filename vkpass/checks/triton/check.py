"""Check that Triton kernels behave alike however they are launched, and that they compile."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.checks.differences import run_difference
from vkpass.checks.guarded_runs import Function, GuardedFunction
from vkpass.checks.offsets import check_offsets
from vkpass.checks.triton import tracing
from vkpass.checks.triton.rounding import ConfigRounding
from vkpass.checks.triton.writes import WriteAudit
from vkpass.compat import triton_compiler, triton_launches
from vkpass.compat.triton_nodes import is_rejected_config, last_words
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.guarded import GuardedRun
from vkpass.numeric.running.poison import NAN, poisoned_with
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.results import (
    Finding,
    Kind,
    Label,
    Report,
    Results,
    Step,
    Undecidable,
    Verdict,
    brief,
    not_checked,
    progress,
)
from vkpass.values.seeds import seed_generators

DIRECT = "direct launch"
WRAPPED = "wrap_triton launch"
TRACED = "make_fx graph"
FUNCTIONAL = "functionalized graph"
WRITES = "inferred writes"
TUNING = "autotuning"
COMPILE = "GPU compilation"

# This poison is the same in every buffer, as the launch paths allocate in different orders.
_NAN = poisoned_with(NAN)


@progress.shown()
def check_triton(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool | None = None,
    seed: int = 0,
) -> Report:
    """Compare the kernels that `fn` launches across every path that a launch can take.

    A direct launch, `wrap_triton`, the `make_fx` graph and its functional form must agree bit for
    bit, under every autotune config. torch must see each write, and each kernel must compile.
    The backward pass counts too if an argument requires a gradient, or with `backward=True`.
    """
    checked = GuardedFunction("check_triton", fn, args, kwargs, seed, backward)
    with checked.checking():
        if finding := checked.escaping_table():
            checked.step(DIRECT).add(finding)
        else:
            with kernels.each_config(lambda *skipped: check.also_compile(*skipped)) as configs:
                check = _Check(checked, configs)
                check.run()
            check_offsets(checked, check.steps[DIRECT])
    return checked.report


class _Check:
    def __init__(self, checked: GuardedFunction, configs: kernels.Configs) -> None:
        self.checked, self.configs, self.audit = checked, configs, WriteAudit(checked)
        self.steps: dict[str, Step] = {}
        self.builds: dict[Any, str] = {}
        self.first: tuple[GuardedRun, str] | None = None
        """The direct run under the first config."""

    def run(self) -> None:
        for kind in self.configs.rounds("check_triton"):
            self._paths(only_direct=kind is kernels.Round.MIXED)
        if self.audit.findings or self.audit.inferred:
            step = self._step(WRITES)
            step.runs, step.notes = list(self.steps[DIRECT].runs), self.audit.notes()
            step.add(*self.audit.findings.values())
        for done, (build, trial) in enumerate(self.builds.items()):
            progress.announce("check_triton: compiling", done, len(self.builds))
            self._compile(build, trial)

    def also_compile(self, call: kernels.KernelCall, config: str) -> None:
        """Configs with the same IR run once, but warps and stages make them compile differently."""
        if _has_valid_options(call):
            trial = f"{TrialKind.GIVEN.value}, config {config}"
            self.builds.setdefault(triton_compiler.Build.of(call), trial)

    @property
    def _trial(self) -> str:
        return self.configs.label(TrialKind.GIVEN.value)

    def _step(self, name: str) -> Step:
        if name not in self.steps:
            self.steps[name] = self.checked.step(name)
        return self.steps[name]

    def _record(self, name: str, finding: Finding | None, trial: str | None = None) -> None:
        """Record a run. Configs tend to repeat a finding, so keep only the first of each kind."""
        step = self._step(name)
        step.runs.append(trial or self._trial)
        if finding and all(finding.kind != known.kind for known in step.findings):
            step.add(finding)

    def _direct(self) -> GuardedRun:
        with triton_launches.launches_unwrapped():
            return self.checked.run(_NAN)

    def _paths(self, *, only_direct: bool) -> None:
        direct = self._direct()
        trial = self.audit.trial = self._trial
        calls = [call for call in direct.launches if _has_valid_options(call)]
        for call in calls:
            self.builds.setdefault(triton_compiler.Build.of(call), trial)
        finding = self.checked.failure(direct.error, trial) if direct.error else None
        if not finding and not direct.launches:
            finding = not_checked("the function launched no Triton kernel")
        elif not finding and not any(math.prod(call.grid) for call in direct.launches):
            finding = not_checked("every launch has an empty grid, so no kernel ran")
        finding = finding or self._unwritten(direct)
        self._record(DIRECT, finding)
        # A graph would hold the addresses of the tensors that it was traced with.
        if self.audit.check_stored_addresses(calls) or finding:
            return
        if not only_direct:
            with triton_launches.launches_wrapped(self.audit.launch):
                wrapped = self.checked.run(_NAN)
            self._record(WRAPPED, self._disagreement(direct, wrapped, "through wrap_triton"))
            self._graphs(direct)
        if self.configs.is_tuned:
            self._tuning(direct, trial)

    def _unwritten(self, direct: GuardedRun) -> Finding | None:
        """Catch a result that holds poison. All paths use the same poison, so they would agree."""
        with triton_launches.launches_unwrapped():
            difference = run_difference(direct, self.checked.run(poisoned_with(0)))
        if difference is None or run_difference(direct, self._direct()):
            return None
        message = (
            f"{difference} when memory that nobody wrote holds other "
            "bytes; check_memory finds the place"
        )
        return self.checked.refutation(Kind.UNINITIALISED, message, self._trial, difference)

    def _graphs(self, direct: GuardedRun) -> None:
        checked, labels = self.checked, list[Label]()

        def flat(*tensors: Tensor) -> tuple[Any, ...]:
            results = checked.call(tensors)
            labels.extend(results)
            return tuple(results.values())

        def run(graph: Callable[..., Any]) -> GuardedRun:
            return checked.run(_NAN, _labelled(graph, labels))

        name = TRACED
        try:
            seed_generators(checked.report.seed)
            inputs = fresh_copies(checked.tensors)  # the graph may hold their addresses
            with checked.footprint.kept():
                graph = tracing.traced(flat, inputs)
            traced = run(graph)
            finding = self._missing_launch(direct, traced)
            self._record(name, finding or self._disagreement(direct, traced, "in the graph"))
            name = FUNCTIONAL
            if not finding:
                functional = run(tracing.functionalized(graph, [t.detach() for t in inputs]))
                self._record(name, self._disagreement(direct, functional, "once functionalized"))
        except Exception as error:
            reason = str(error) if isinstance(error, Undecidable) else brief(error)
            self._record(name, not_checked(f"cannot make the {name}: {reason}"))

    def _missing_launch(self, direct: GuardedRun, traced: GuardedRun) -> Finding | None:
        made, replayed = (Counter(call.name for call in run.launches) for run in (direct, traced))
        for name in () if traced.error else made - replayed:
            message = f"the graph has {replayed[name]} of the {made[name]} launches of {name}"
            return self.checked.refutation(Kind.LAUNCH_PATH, message, self._trial)
        return None

    def _disagreement(
        self, direct: GuardedRun, other: GuardedRun, how: str, advice: str = ""
    ) -> Finding | None:
        if isinstance(other.error, Undecidable):
            return not_checked(str(other.error))
        if (difference := run_difference(direct, other)) is None:
            return None
        if varying := run_difference(direct, self._direct()):
            return not_checked(
                f"{varying} between two direct launches, so paths cannot be "
                "compared bit for bit; see check_determinism"
            )
        message = f"{how}, {difference} from a direct launch{advice}"
        if other.error:
            message = f"{how}, the function raises {brief(other.error)}"
        finding = self.checked.refutation(Kind.LAUNCH_PATH, message, self._trial, difference)
        finding.source = getattr(other.error, "source", None)
        return finding

    def _tuning(self, direct: GuardedRun, trial: str) -> None:
        if self.first is None:
            self.first = direct, trial
            with kernels.tuning_rehearsed():
                rehearsed = self._direct()
            advice = "; name what the kernel updates in restore_value or reset_to_zero"
            finding = self._disagreement(direct, rehearsed, "after the autotuner's trial", advice)
            self._record(TUNING, finding, f"{trial}, after a trial run")
            return
        first, first_trial = self.first
        finding = None
        if difference := run_difference(first, direct, ConfigRounding(first.results)):
            message = f"{difference} by more than rounding from its value for {first_trial}"
            finding = self.checked.refutation(Kind.VALUE, message, trial, difference)
        self._record(TUNING, finding)

    def _compile(self, build: triton_compiler.Build, trial: str) -> None:
        name, finding = build.kernel.__name__, None
        target = f"{build.target.backend} {build.target.arch}"
        try:
            build.compile()
        except Exception as error:
            if is_rejected_config(error) and self.configs.is_tuned:
                self._step(COMPILE).notes.append(f"{name} rejects a config: {last_words(error)}")
                return
            message = f"kernel {name} does not compile for {target}: {last_words(error)}"
            finding = self.checked.refutation(Kind.KERNEL_COMPILE, message, trial)
            finding.source = triton_compiler.error_source(build.kernel, error)
            # The machine has no compiler, or no cache.
            if isinstance(error, OSError) or "Cannot find" in str(error):
                finding.kind, finding.verdict = Kind.NOT_CHECKED, Verdict.UNKNOWN
        self._record(COMPILE, finding, f"{name} for {target}, {trial}")


def _has_valid_options(call: kernels.KernelCall) -> bool:
    try:
        triton_compiler.Build.of(call)
    except (TypeError, KeyError, AssertionError, ValueError):  # the direct launch reports this
        return False
    return True


def _labelled(graph: Callable[..., Any], labels: Sequence[Label]) -> Function:
    def function(tensors: Sequence[Tensor]) -> Results:
        with torch.no_grad():
            return dict(zip(labels, graph(*(t.detach() for t in tensors)) or (), strict=True))

    return function
