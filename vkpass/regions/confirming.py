"""Decide whether a region that fails alone refutes the pass.

It must fail in its context too, and change the whole graph's results if the graph can be run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.numeric.comparing.criteria import BITS, Tolerance
from vkpass.numeric.comparing.structure import observed
from vkpass.numeric.elements import as_real
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.inputs.inventing import invent_example
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.settings import Settings
from vkpass.ops.observing import traced_value
from vkpass.ops.origin import source_line
from vkpass.regions.contexts import RegionContext, RegionContexts
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.linear_layers import LinearLayer
from vkpass.regions.partition import Partition, start_of
from vkpass.regions.runner import RegionRunner, undecided
from vkpass.regions.values import largest_tensor, stored_elements
from vkpass.results import Finding, Kind, Place, Undecidable, Verdict, of_new_kinds
from vkpass.results.progress import announce
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided

MOST_CONTEXTS = 6
# Much tighter than the whole graph's own tolerance, yet well above a sound rewrite's error.
_FLOAT64_NOISE = 1e-10
_LARGEST_WHOLE_GRAPH = 1 << 24


class RegionEvidence(Evidence):
    def add_clean(self, evidence: Evidence, alike: Sequence[RegionInterface]) -> None:
        """Add a clean run of one region, which stands for all that are `alike`."""
        more = f" and {len(alike) - 1} like it" if alike[1:] else ""
        self.runs += [f"{alike[0].name}{more}: {run}" for run in evidence.runs]
        self.notes += [note for note in evidence.notes if note not in self.notes]
        self.inherited += evidence.inherited
        self.findings += of_new_kinds(evidence.findings, self.findings)
        if evidence.device != "cpu":
            self.device = evidence.device

    def add_unknown(self, message: str) -> None:
        """Only the first reason is kept."""
        if self.clean:
            self.findings += undecided(message).findings


class Suspect(NamedTuple):
    interface: RegionInterface
    alone: Evidence
    """What the region showed without its context. Equal regions share this object."""


@dataclass
class Confirmer:
    runner: RegionRunner
    layers: dict[int, LinearLayer]
    evidence: RegionEvidence

    def confirm(self, suspects: list[Suspect]) -> None:
        """Stop at the first refutation, or after `MOST_CONTEXTS` distinct contexts."""
        runner, failing = self.runner, []
        for interface, alone in sorted(suspects, key=lambda s: start_of(s.interface.region, 0)):
            if alone.refuted or interface.doubt:
                failing.append(Suspect(interface, alone))
            else:
                self.evidence.add_unknown(f"{interface.name} was not run: {_reason(alone)}")
        if not failing:
            return
        narrow = RegionContexts(runner.partition, self.layers, runner.whole.donated)
        wide = narrow.through_layers_between([interface.region for interface, _ in failing])
        # Try one of each distinct region before any repeat.
        firsts = {id(alone): interface for interface, alone in reversed(failing)}
        failing.sort(key=lambda suspect: firsts[id(suspect.alone)] is not suspect.interface)
        runs_left = MOST_CONTEXTS
        for number, suspect in enumerate(failing):
            announce("confirming a failure", number, len(failing))
            interface = suspect.interface
            why: str | None = "too many other regions differ too"
            try:
                context = narrow.around(interface.region)
                runs_left -= not runner.has_run(context.subgraphs)
                if runs_left >= 0:
                    if runner.run(context.subgraphs).refuted:
                        context = wide.around(interface.region)
                    why = self._judge(suspect, context)
            except Undecidable as reason:
                why = str(reason)
            if why:
                self.evidence.suspected |= suspect.alone.refuted
                how = interface.doubt or _reason(suspect.alone)
                self.evidence.add_unknown(
                    f"{interface.name} differs alone ({how}), but that is not confirmed: {why}"
                )
            if self.evidence.refuted or runs_left < 0:
                return

    def _judge(self, suspect: Suspect, context: RegionContext) -> str | None:
        """Record what a context shows. If that decides nothing, returns the reason."""
        runner, total = self.runner, self.evidence
        evidence = runner.run(context.subgraphs)
        if evidence.clean:
            total.add_clean(evidence, [suspect.interface])
            return None if context.complete else "the nodes around it showed no difference"
        if not evidence.refuted:
            return _reason(evidence)
        finding = next(f for f in evidence.findings if f.verdict == Verdict.REFUTED)
        if context.layers and finding.kind != Kind.GRADIENT:
            whole = runnable_example(runner.partition.modules, runner.whole, runner.settings)
            start = start_of(suspect.interface.region, 0)
            if whole and not _shows_in_whole_graph(context, start, finding, whole, runner):
                return "the whole graph's results do not change"
        total.findings, total.device = [_located(finding, suspect, context)], evidence.device
        total.notes += [note for note in evidence.notes if note not in total.notes]
        return None


def _located(finding: Finding, suspect: Suspect, context: RegionContext) -> Finding:
    """The finding, pointed at the node of the region that most likely causes it."""
    partition, region = suspect.interface.partition, suspect.interface.region
    olds, news = (
        [side.entries[position] for position in nodes]
        for side, nodes in zip(partition.sides, region.nodes, strict=True)
    )
    place = partition.place(region)
    # The run without context names the most exact node, unless it ran an equal region instead.
    blamed = [each.node_name for each in (*suspect.alone.findings, finding)]
    candidates = [entry for name in blamed for entry in news if entry.name == name]
    candidates += sorted([*news, *olds], key=lambda entry: not entry.computes)
    node = next(iter(candidates), None)
    lines = (source_line(entry.node) for entry in candidates)
    detail = None
    if context.layers:
        ops = {partition.sides[0].entries[layer.node[0]].op for layer in context.layers}
        detail = (
            f"shown on the nodes around the change, up to {', '.join(sorted(ops))}; "
            "each is taken for a linear layer, whose weight can give any result"
        )
    located = replace(
        finding,
        message=f"in {place}, {finding.message}",
        source=next(filter(None, lines), finding.source),
        detail=finding.detail or detail,
    )
    located.point_at(Place(node.name, place) if node and node.name != place else Place(place))
    return located


def _reason(evidence: Evidence) -> str:
    return next(finding.message for finding in evidence.findings if finding.verdict)


def runnable_example(
    modules: tuple[GraphModule, GraphModule], example: Example, settings: Settings
) -> Example | None:
    """`example` with invented values if it has none. None if the graphs are too large for that."""
    if example.has_data:
        return example
    at = example.sizes.traced if example.sizes else None
    peak = largest_tensor([traced_value(node) for node in modules[0].graph.nodes], at)
    if stored_elements(example.values) + peak > min(
        _LARGEST_WHOLE_GRAPH, settings.budget.region_elements
    ):
        return None
    try:
        invented = invent_example(modules, example, settings.seed, settings.declarations)
    except Undecidable:
        return None
    for value, original in zip(invented.values, example.values, strict=True):
        if getattr(original, "requires_grad", False):
            value.requires_grad_()
    return invented


def _shows_in_whole_graph(
    context: RegionContext, start: int, finding: Finding, example: Example, runner: RegionRunner
) -> bool:
    """Run both graphs, forcing the counterexample's values on the layers before node `start`."""
    partition, settings = runner.partition, runner.settings
    drawn = finding.counterexample.inputs if finding.counterexample else ()
    values = list(example.values)
    for (old, _), value in zip(context.subgraphs.inputs, drawn, strict=False):
        number = partition.input_numbers.get(old)
        if number is not None and _fits(value, values[number]):
            values[number] = value
    forced = [*zip(context.sources, drawn, strict=False), *((w, None) for w in context.zeroed)]
    forced = [(layer, value) for layer, value in forced if layer.node[0] < start]
    native, wide = [], []
    for which, module in enumerate(partition.modules):
        subject = GraphSubject(module, settings.declarations)
        observer, conditions = _forcing(partition, which, forced), Conditions(settings.seed)
        native.append(subject.run(values, conditions, observer))
        if finding.kind in (Kind.VALUE, Kind.MUTATION):
            widened = replace(conditions, widened_from=native[-1])
            wide.append(subject.run(values, widened, observer))
    if native[0].error or native[1].error:
        return native[0].error is None
    if wide and not any(outcome.error for outcome in wide):
        return any(_far_apart(*pair) for pair in _results(wide, example))
    return any(a.dtype != b.dtype or BITS.fault(a, b) for a, b in _results(native, example))


def _fits(value: Any, original: Any) -> bool:
    return is_strided(value) and is_strided(original) and value.shape == original.shape


def _forcing(partition: Partition, which: int, forced: list[tuple[LinearLayer, Any]]) -> Observer:
    entries = partition.sides[which].entries
    table = {
        entries[layer.ready_at[which]].node: (entries[layer.result[which]].node, value)
        for layer, value in forced
    }

    def observe(node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        result = evaluate()
        if node in table:
            home, value = table[node]
            target = result if home is node else values[home]
            if value is None:
                target.zero_()
            elif _fits(value, target):
                target.copy_(value)
        return result

    return observe


def _results(outcomes: Sequence[Outcome], example: Example) -> list[tuple[Tensor, Tensor]]:
    expected, actual = (observed(outcome, example) for outcome in outcomes)
    pairs = ((value, actual.get(label)) for label, value in expected.items())
    return [(a, b) for a, b in pairs if isinstance(b, Tensor) and _fits(a, b) and a.numel()]


def _far_apart(expected: Tensor, actual: Tensor) -> bool:
    noise = _FLOAT64_NOISE * float(as_real(expected).double().nan_to_num(0, 0, 0).abs().max())
    return Tolerance(rtol=0, atol=noise).fault(expected, actual) is not None
