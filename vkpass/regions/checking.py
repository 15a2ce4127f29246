"""Where the proof fails: test each distinct region alone, and prove the rest.

A region is tested on any values at all, so its passing is enough, but its failing is not: its
producers may never give such values, and its readers may mask the difference. Only the window
around it can refute the pass.
"""

from collections.abc import Hashable
from dataclasses import replace

from torch.fx import GraphModule

from vkpass import kernels
from vkpass.differ.cutting import Region
from vkpass.numeric.harness import Evidence, Settings
from vkpass.numeric.inputs.recipes import SIZES, SPECIALS
from vkpass.ops.origin import source_line
from vkpass.prover import opaque_region, prove
from vkpass.regions.contexts import RegionContext, RegionContexts
from vkpass.regions.inputs import largest_tensor, stored_elements, with_data
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.linear_layers import find_walls
from vkpass.regions.partition import Partition
from vkpass.regions.remainder import remainder
from vkpass.regions.replay import shows_in_whole_graph
from vkpass.regions.runner import Runner, examine_graphs, is_clean, undecided
from vkpass.regions.subgraph_pairs import SubgraphPair
from vkpass.results import (
    Finding,
    Kind,
    Place,
    Undecidable,
    Verdict,
)
from vkpass.results.progress import announce
from vkpass.values.example import Example, meta_twin
from vkpass.values.seeds import random_state_kept
from vkpass.values.snapshot import same_graph, traced_value

_FEWEST_NODES, _FEWEST_WALLS = 32, 3  # in a shallower graph, rounding hides nothing
_MOST_OPTIONAL_REGIONS = 24
_MOST_WINDOWS = 6
_PRODUCER_RINGS = 3
_LARGEST_WHOLE_GRAPH = 1 << 24


def check_regions(
    before: GraphModule,
    after: GraphModule,
    example: Example,
    settings: Settings,
    *,
    differentiate: bool = False,
) -> Evidence:
    """With real tensors the whole graphs have already agreed, and this can only add a refutation.

    With no weights, evidence without a finding means that every change was really run.
    """
    if example.has_data and (settings.exact or len(before.graph.nodes) < _FEWEST_NODES):
        return Evidence()
    with random_state_kept(), kernels.cpu_triton():
        try:
            partition = Partition(before, after, settings.declarations)
            if example.has_data:
                return _look_closer(partition, example, settings)
            evidence = _Check(partition, example, settings, differentiate).run()
        except Undecidable as reason:
            if example.has_data:
                return Evidence()
            evidence = undecided(f"not proved, and not cut into regions: {reason}")
        if not (evidence.refuted or is_clean(evidence)):
            whole = _drawn_whole((before, after), example, settings)
            if whole is not None:
                evidence = examine_graphs((before, after), whole, settings, differentiate)
                evidence.notes.append("the whole graph is small, and ran on drawn weights")
        return evidence


def _look_closer(partition: Partition, example: Example, settings: Settings) -> Evidence:
    trials = [name for name in settings.trials if name not in (SPECIALS, SIZES)]
    check = _Check(partition, example, replace(settings, trials=trials), differentiate=False)
    if len(check.walls) < _FEWEST_WALLS:
        return Evidence()
    evidence = check.run()
    refutations = [finding for finding in evidence.findings if finding.verdict == Verdict.REFUTED]
    return Evidence(refutations, evidence.runs, device=evidence.device)


def _drawn_whole(
    modules: tuple[GraphModule, GraphModule], example: Example, settings: Settings
) -> Example | None:
    """Real values for a graph with no weights, if it is small enough to run."""
    at = example.sizes.traced if example.sizes else None
    peak = largest_tensor([traced_value(node) for node in modules[0].graph.nodes], at)
    if stored_elements(example.values) + peak > _LARGEST_WHOLE_GRAPH:
        return None
    storages: dict = {}
    blank = replace(example, values=[meta_twin(value, storages) for value in example.values])
    try:
        drawn = with_data(modules, blank, settings, {})
    except Undecidable:
        return None
    for value, original in zip(drawn.values, example.values, strict=True):
        if getattr(original, "requires_grad", False):
            value.requires_grad_()
    return drawn


class _Check:
    def __init__(
        self, partition: Partition, example: Example, settings: Settings, differentiate: bool
    ) -> None:
        self._partition, self._example, self._settings = partition, example, settings
        self._differentiate = differentiate
        self._runner = Runner(partition, example, settings, differentiate)
        self._evidence = Evidence()
        # Without a module, nothing says which of a function's arguments are its weights.
        weights = example.weights or frozenset(range(len(example.values)))
        self.walls = find_walls(partition, weights - example.domains.keys())
        self._wall_results = {wall.result[0] for wall in self.walls.values()}

    def run(self) -> Evidence:
        partition, optional = self._partition, self._example.has_data
        borders = [
            RegionInterface(partition, region, self._example.donated)
            for region in partition.regions
        ]
        if not optional:
            borders = self._prove_rest(borders)
        groups: dict[Hashable, list[RegionInterface]] = {}
        for border in borders:
            groups.setdefault((self._runner.key(border.piece()), border.doubt), []).append(border)
        distinct = list(groups.values())
        if optional:
            unproved = [g for g in distinct if not self._runner.proves(g[0].piece())]
            distinct = sorted(unproved, key=len)[:_MOST_OPTIONAL_REGIONS]
        failing = []
        for done, group in enumerate(distinct):
            announce("testing regions", done, len(distinct))
            failing += self._test(group)
        self._confirm(failing)
        if is_clean(self._evidence):
            counts = f"{len(borders)} changed, {len(distinct)} distinct"
            self._evidence.notes.insert(0, f"regions: {counts}; the rest of the graph is proved")
        return self._evidence

    def _prove_rest(self, borders: list[RegionInterface]) -> list[RegionInterface]:
        """The regions that have to be run. The prover sees through some others, in their place."""
        computing = [b for b in borders if not self._partition.only_moves_memory(b.region)]
        some_stay = 0 < len(computing) < len(borders) and not self._differentiate
        if some_stay and self._why_unproved(computing) is None:
            return computing
        if reason := self._why_unproved(borders):
            self._unknown(f"the graph outside its changed regions is not proved: {reason}")
        return borders

    def _why_unproved(self, marked: list[RegionInterface]) -> str | None:
        partition, settings = self._partition, self._settings
        taken = {id(border.region) for border in marked}
        kept = [region for region in partition.regions if id(region) not in taken]
        try:
            before, after = (remainder(partition, w, marked, kept, opaque_region) for w in (0, 1))
        except Undecidable as reason:
            return str(reason)
        proof = prove(
            before,
            after,
            inputs=self._example.values,
            donated=self._example.donated,
            declarations=settings.declarations,
            exact=settings.exact,
        )
        # The prover may not know every op, but that is no matter where nothing else has changed.
        if proof.proved or (
            all(b.is_self_contained() for b in marked) and same_graph(before, after)
        ):
            return None
        return str(proof.reason)

    def _test(self, group: list[RegionInterface]) -> list[tuple[RegionInterface, Evidence]]:
        """Run one of some equal regions. Returns those that are left in doubt."""
        alone = self._runner.run(group[0].piece())
        if is_clean(alone) and not group[0].doubt:
            self._record(alone, group)
            return []
        if not group[0].doubt and not alone.refuted and self._example.has_data:
            return []
        # A sound rewrite may rely on its producers, as abs(relu(x)) -> relu(x) does.
        fed: dict[Hashable, list[RegionInterface]] = {}
        for border in group:
            fed.setdefault(self._runner.key(self._fed(border)), []).append(border)
        failing = []
        for number, borders in enumerate(fed.values()):
            tried = number < _MOST_WINDOWS and not group[0].doubt
            if tried and is_clean(evidence := self._runner.run(self._fed(borders[0]))):
                self._record(evidence, borders)
            else:
                failing += [(border, alone) for border in borders]
        return failing

    def _fed(self, border: RegionInterface) -> SubgraphPair:
        return border.piece(_PRODUCER_RINGS, self._wall_results)

    def _confirm(self, failing: list[tuple[RegionInterface, Evidence]]) -> None:
        """Judge each failing region in its window, the first of each kind before any second."""
        suspects = []
        for border, alone in sorted(failing, key=lambda pair: _start(pair[0].region)):
            if alone.refuted or border.doubt:
                suspects.append((border, alone))
            else:
                self._unknown(f"{self._name(border)} was not run: {_reason(alone)}")
        if not suspects:
            return
        closed = RegionContexts(self._partition, self.walls, self._example.donated)
        opened = closed.through_walls_between([border.region for border, _ in suspects])
        firsts = {id(alone): border for border, alone in reversed(suspects)}
        suspects.sort(key=lambda pair: firsts[id(pair[1])] is not pair[0])
        budget = _MOST_WINDOWS
        for number, (border, alone) in enumerate(suspects):
            announce("confirming a failure", number, len(suspects))
            try:
                window = closed.around(border.region)
                budget -= not self._runner.has_run(window.piece)
                if budget >= 0 and self._runner.run(window.piece).refuted:
                    window = opened.around(border.region)
                why = self._judge(border, alone, window) if budget >= 0 else "too many others do"
            except Undecidable as reason:
                why = str(reason)
            if why:
                self._unknown(
                    f"{self._name(border)} differs when run alone "
                    f"({border.doubt or _reason(alone)}), but that is not confirmed: {why}"
                )
            if self._evidence.refuted or budget < 0:
                return

    def _judge(self, border: RegionInterface, alone: Evidence, window: RegionContext) -> str:
        """Record what a window shows. Returns why that settles nothing, or "" if it does."""
        evidence = self._runner.run(window.piece)
        if is_clean(evidence):
            self._record(evidence, [border])
            return "" if window.complete else "the nodes around it showed no difference"
        if not evidence.refuted:
            return _reason(evidence)
        finding = next(f for f in evidence.findings if f.verdict == Verdict.REFUTED)
        whole: Example | None = self._example
        if not self._example.has_data:
            whole = _drawn_whole(self._partition.modules, self._example, self._settings)
        start = _start(border.region)
        replayed = whole is not None and window.walls and finding.kind != Kind.GRADIENT
        if whole is not None and replayed:
            arguments = self._partition, window, start, finding, whole, self._settings
            if not shows_in_whole_graph(*arguments):
                return "the whole graph's results do not change"
        self._evidence.findings = [self._located(finding, border, alone, window)]
        self._evidence.device = evidence.device
        self._evidence.notes += [n for n in evidence.notes if n not in self._evidence.notes]
        return ""

    def _located(
        self, finding: Finding, border: RegionInterface, alone: Evidence, window: RegionContext
    ) -> Finding:
        partition, region = self._partition, border.region
        olds, news = (
            [side.entries[position] for position in nodes]
            for side, nodes in zip(partition.sides, region.nodes, strict=True)
        )
        place = partition.place(region)
        # The run of the region alone points most exactly, if it was this copy of it that ran.
        blamed = [f.node_name for f in (*alone.findings, finding)]
        guilty = [entry for name in blamed for entry in news if entry.name == name]
        guilty += sorted([*news, *olds], key=lambda entry: not entry.computes)
        node = next(iter(guilty), None)
        lines = (source_line(entry.node) for entry in guilty)
        detail = None
        if window.walls:
            ops = {partition.sides[0].entries[wall.node[0]].op for wall in window.walls}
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

    def _name(self, border: RegionInterface) -> str:
        return f"the region at {self._partition.place(border.region)}"

    def _record(self, evidence: Evidence, borders: list[RegionInterface]) -> None:
        total = self._evidence
        more = f" and {len(borders) - 1} like it" if borders[1:] else ""
        total.runs += [f"{self._name(borders[0])}{more}: {run}" for run in evidence.runs]
        total.notes += [note for note in evidence.notes if note not in total.notes]
        total.inherited += evidence.inherited
        kinds = {(finding.kind, finding.verdict) for finding in total.findings}
        total.findings += [f for f in evidence.findings if (f.kind, f.verdict) not in kinds]
        if evidence.device != "cpu":
            total.device = evidence.device

    def _unknown(self, message: str) -> None:
        """The first reason is enough."""
        if is_clean(self._evidence):
            self._evidence.findings += undecided(message).findings


def _start(region: Region) -> int:
    return min([*region.nodes[0], *(reader[0] for reader, _ in region.readers)], default=0)


def _reason(evidence: Evidence) -> str:
    return next(finding.message for finding in evidence.findings if finding.verdict)
