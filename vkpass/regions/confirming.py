"""Decide whether a region that fails alone refutes the pass, by running it in its context."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vkpass.numeric.evidence import Evidence
from vkpass.ops.origin import source_line
from vkpass.regions.contexts import RegionContext, RegionContexts
from vkpass.regions.evidence import RegionEvidence, is_clean
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.linear_layers import LinearLayer
from vkpass.regions.partition import start_of
from vkpass.regions.replay import runnable_example, shows_in_whole_graph
from vkpass.regions.runner import RegionRunner
from vkpass.results import Finding, Kind, Place, Undecidable, Verdict
from vkpass.results.progress import announce

MOST_CONTEXTS = 6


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
        if is_clean(evidence):
            total.add_clean(evidence, [suspect.interface])
            return None if context.complete else "the nodes around it showed no difference"
        if not evidence.refuted:
            return _reason(evidence)
        finding = next(f for f in evidence.findings if f.verdict == Verdict.REFUTED)
        partition, settings = runner.partition, runner.settings
        if context.layers and finding.kind != Kind.GRADIENT:
            whole = runnable_example(partition.modules, runner.whole, settings)
            start = start_of(suspect.interface.region, 0)
            if whole and not shows_in_whole_graph(
                partition, context, start, finding, whole, settings
            ):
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
