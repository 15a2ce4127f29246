"""The calls of whole compiled functions that a watch has yet to judge, and their steps so far."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from vkpass.capture.edit import internal_fault
from vkpass.capture.invocation import differentiable
from vkpass.options import Options
from vkpass.results import Step, Verdict
from vkpass.watching.graphs import Phase, WatchedGraph
from vkpass.watching.result import Shown
from vkpass.watching.whole import CODEGEN, STAGES, StageSteps, WholeCall, WholeCompile


@dataclass
class _Record:
    """What is known about one compile."""

    number: int = 1
    passes: list[Step] = field(default_factory=list)
    skipped_a_pass: bool = False
    was_called: bool = False
    shown: list[tuple[Step, int]] = field(default_factory=list)
    """Steps whose fault seems to reach the result, each with the position of that note."""
    steps: dict[tuple[str, Phase], Step] = field(default_factory=dict)
    awaiting_gradients: WholeCall | None = None


class WholeCalls:
    def __init__(self, options: Options, wants: Callable[[str], bool]) -> None:
        self._options, self._wants = options, wants
        self._records: dict[WholeCompile, _Record] = {}
        self.waiting: list[WholeCall] = []

    def record(self, compile: WholeCompile) -> _Record:
        return self._records.setdefault(compile, _Record())

    @property
    def has_uncalled(self) -> bool:
        return not all(record.was_called for record in self._records.values())

    def add(self, call: WholeCall, awaits_backward: bool) -> None:
        """Gradients are compared once the user's own backward pass has compiled its graph."""
        record = self.record(call.compile)
        record.was_called, record.awaiting_gradients = True, call if awaits_backward else None
        has_backward = call.compile.latest(Phase.BACKWARD) is not None
        # If AOTAutograd made no backward graph, eager mode must have no gradient either.
        needs_none = not awaits_backward and call.grad_enabled and bool(differentiable(call.values))
        self.waiting.append(replace(call, differentiate=has_backward or needs_none))

    def backward_ran(self, compile: WholeCompile) -> None:
        if call := self.record(compile).awaiting_gradients:
            self.add(call, awaits_backward=False)

    def judge(self, only: Sequence[WatchedGraph] | None) -> Iterator[Step]:
        """Judge the calls that wait: all, or those that ran `only`. Yields the new steps."""
        waiting, self.waiting = self.waiting, []
        for call in waiting:
            if only is not None and set(only).isdisjoint(call.compile.graphs):
                self.waiting.append(call)
                continue
            try:
                yield from self._judge(call, self.record(call.compile))
            except Exception as error:
                yield Step(CODEGEN, Verdict.UNKNOWN, [internal_fault(error)])

    def _judge(self, call: WholeCall, record: _Record) -> Iterator[Step]:
        """A later call adds to the steps of the first call."""
        is_wanted = any(map(self._wants, STAGES))
        is_refuted = any(step.verdict == Verdict.REFUTED for step in record.steps.values())
        if is_refuted or not (is_wanted or record.shown):
            return
        verdicts = [step.verdict for step in record.passes]
        stages = StageSteps(call, self._options)
        whole = stages.whole()
        # Faults in two graphs can cancel, which neither graph shows by itself.
        may_cancel = record.skipped_a_pass or verdicts.count(Verdict.REFUTED) > 1
        if stages.agrees and may_cancel and not record.awaiting_gradients:
            while record.shown:
                step, position = record.shown.pop()
                step.notes[position] = Shown.NOT_ON_THE_CALL.value
        is_backward = call.differentiate and call.compile.latest(Phase.BACKWARD) is not None
        phase = Phase.BACKWARD if is_backward else Phase.FORWARD
        verdicts += [Verdict.UNKNOWN] * record.skipped_a_pass
        for step in stages.steps(whole, verdicts) if is_wanted else ():
            known = record.steps.get((step.name, phase))
            is_new = known is None or known.verdict != step.verdict
            if known and step.verdict.clean:
                known.runs.append("a later call")
            elif is_new and (step.name not in STAGES or self._wants(step.name)):
                step.graph = phase.value + f" {record.number}" * (record.number > 1)
                record.steps[step.name, phase] = step
                yield step
