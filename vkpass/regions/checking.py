"""Test each distinct changed region alone, and prove the rest of the graph.

A region is tested on arbitrary values, so a clean test is enough. A failure is not: the region's
producers may never give such values, and later nodes may mask the difference. `confirming` decides
whether a failure refutes the pass.
"""

from collections.abc import Callable, Hashable

from torch.fx import GraphModule

from vkpass import kernels
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.settings import Settings
from vkpass.regions.confirming import (
    MOST_CONTEXTS,
    Confirmer,
    RegionEvidence,
    Suspect,
    runnable_example,
)
from vkpass.regions.interfaces import RegionInterface
from vkpass.regions.linear_layers import find_linear_layers
from vkpass.regions.partition import Partition
from vkpass.regions.remainder import why_rest_is_unproved
from vkpass.regions.runner import RegionRunner, subjects_for, undecided
from vkpass.regions.subgraph_pairs import SubgraphPair
from vkpass.results import Undecidable, Verdict
from vkpass.results.progress import announce
from vkpass.values.example import Example
from vkpass.values.seeds import random_state_kept

_FEWEST_NODES, _FEWEST_LAYERS = 32, 3  # in a shallower graph, rounding hides no fault
_MOST_OPTIONAL_REGIONS = 24
_PRODUCER_DEPTH = 3


def check_regions(
    before: GraphModule, after: GraphModule, example: Example, settings: Settings
) -> Evidence:
    """Check a step region by region.

    With real tensors, the whole graphs have already agreed, and this can only add a refutation.
    With meta tensors, clean evidence means that every change was run or proved.
    """
    if example.has_data and (settings.exact or len(before.graph.nodes) < _FEWEST_NODES):
        return Evidence()
    modules = before, after
    with random_state_kept(), kernels.cpu_triton():
        try:
            partition = Partition(before, after, settings.declarations)
            if example.has_data:
                return _faults_hidden_by_rounding(partition, example, settings)
            evidence: Evidence = _RegionCheck(partition, example, settings).run()
        except Undecidable as reason:
            if example.has_data:
                return Evidence()
            evidence = undecided(f"not proved, and not cut into regions: {reason}")
        is_decided = evidence.refuted or evidence.clean
        if not is_decided and (whole := runnable_example(modules, example, settings)):
            evidence = examine(*subjects_for(modules, settings), whole, settings)
            evidence.notes.append("the whole graph is small, and ran on drawn weights")
        return evidence


def _faults_hidden_by_rounding(
    partition: Partition, example: Example, settings: Settings
) -> Evidence:
    skipped = TrialKind.SPECIALS, TrialKind.SIZES
    settings = settings.with_trials([k for k in settings.budget.trials if k not in skipped])
    check = _RegionCheck(partition, example, settings.with_contract(gradients=False))
    if len(check.layers) < _FEWEST_LAYERS:
        return Evidence()
    evidence = check.run()
    faults = [f for f in evidence.findings if f.verdict == Verdict.REFUTED or f.waived]
    return Evidence(faults, evidence.runs, device=evidence.device)


class _RegionCheck:
    def __init__(self, partition: Partition, example: Example, settings: Settings) -> None:
        self._partition, self._example, self._settings = partition, example, settings
        self._runner = RegionRunner(partition, example, settings)
        self._evidence = RegionEvidence()
        # A plain function has no parameters, so any of its arguments may be a weight.
        weights = example.weights or frozenset(range(len(example.values)))
        self.layers = find_linear_layers(partition, weights - example.domains.keys())
        self._layer_results = {layer.result[0] for layer in self.layers.values()}

    def run(self) -> Evidence:
        partition, example, runner = self._partition, self._example, self._runner
        interfaces = [RegionInterface(partition, r, example.donated) for r in partition.regions]
        if not example.has_data:
            interfaces = self._prove_rest(interfaces)
        distinct = _grouped(interfaces, lambda each: (runner.key(each.subgraphs()), each.doubt))
        if example.has_data:
            unproved = [alike for alike in distinct if not runner.proves(alike[0].subgraphs())]
            distinct = sorted(unproved, key=len)[:_MOST_OPTIONAL_REGIONS]
        suspects = []
        for done, alike in enumerate(distinct):
            announce("testing regions", done, len(distinct))
            suspects += self._test(alike)
        Confirmer(runner, self.layers, self._evidence).confirm(suspects)
        if self._evidence.clean:
            counts = f"{len(interfaces)} changed, {len(distinct)} distinct"
            self._evidence.notes.insert(0, f"regions: {counts}; the rest of the graph is proved")
        return self._evidence

    def _prove_rest(self, interfaces: list[RegionInterface]) -> list[RegionInterface]:
        """Returns the regions that still need a test. The proof may cover those that only copy."""
        partition, given = self._partition, (self._example, self._settings)
        computing = [each for each in interfaces if not partition.only_moves_memory(each.region)]
        is_mixed = 0 < len(computing) < len(interfaces) and not self._settings.contract.gradients
        if is_mixed and why_rest_is_unproved(partition, computing, *given) is None:
            return computing
        if why := why_rest_is_unproved(partition, interfaces, *given):
            self._evidence.add_unknown(f"the graph outside the regions is not proved: {why}")
        return interfaces

    def _test(self, alike: list[RegionInterface]) -> list[Suspect]:
        """Run one of some equal regions. Returns those that the run does not clear."""
        runner, doubt = self._runner, alike[0].doubt
        alone = runner.run(alike[0].subgraphs())
        if alone.clean and not doubt:
            self._evidence.add_clean(alone, alike)
            return []
        if not doubt and not alone.refuted and self._example.has_data:
            return []
        # A sound rewrite may rely on its producers, as abs(relu(x)) -> relu(x) does.
        groups = _grouped(alike, lambda each: runner.key(self._with_producers(each)))
        suspects = []
        for number, group in enumerate(groups):
            may_run = number < MOST_CONTEXTS and not doubt
            if may_run and (evidence := runner.run(self._with_producers(group[0]))).clean:
                self._evidence.add_clean(evidence, group)
            else:
                suspects += [Suspect(interface, alone) for interface in group]
        return suspects

    def _with_producers(self, interface: RegionInterface) -> SubgraphPair:
        return interface.subgraphs(_PRODUCER_DEPTH, self._layer_results)


def _grouped(
    interfaces: list[RegionInterface], key: Callable[[RegionInterface], Hashable]
) -> list[list[RegionInterface]]:
    groups: dict[Hashable, list[RegionInterface]] = {}
    for interface in interfaces:
        groups.setdefault(key(interface), []).append(interface)
    return list(groups.values())
