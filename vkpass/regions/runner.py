"""Run a pair of subgraphs against each other. Equal pairs share one run."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from vkpass.compat.core import storage_id
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.inventing import invent_example
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.screening import screen
from vkpass.numeric.settings import Settings
from vkpass.prover import prove
from vkpass.regions.partition import Partition
from vkpass.regions.subgraph_pairs import SubgraphPair, extract, signature
from vkpass.regions.tokens import FEW_TOKENS, with_fewer_tokens
from vkpass.regions.values import largest_tensor, stored_elements
from vkpass.results import Kind, Label, Role, Undecidable, not_checked
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.tensors import by_storage, is_strided

LARGEST_SUBGRAPH = 80_000_000
"""The elements of its inputs and its largest value. Float64 runs take about 50 bytes for each."""

_LARGEST_OPTIONAL_SUBGRAPH = 8_000_000  # when the whole graph has been run already
_WORTH_SHRINKING = 1 << 21
_WORTH_SCREENING = 1 << 24
_LARGEST_SCREENED_SUBGRAPH = 1 << 29


def undecided(reason: object) -> Evidence:
    return Evidence([not_checked(str(reason))])


def subjects_for(
    modules: Sequence[GraphModule], settings: Settings, output_names: Sequence[str] = ()
) -> tuple[GraphSubject, GraphSubject]:
    gradients = settings.contract.gradients
    before, after = (
        GraphSubject(m, settings.declarations, differentiate=gradients, output_names=output_names)
        for m in modules
    )
    return before, after


class RegionRunner:
    def __init__(self, partition: Partition, whole: Example, settings: Settings) -> None:
        self.partition, self.whole = partition, whole
        self._at = whole.sizes.traced if whole.sizes else None
        # A region may have empty results, unless all the results of the graph are empty too.
        returned = partition.sides[0].entries[partition.output[0]].operands
        results = [partition.values[0][position] for position in returned]
        is_empty = any(map(is_strided, results)) and not largest_tensor(results, self._at)
        self.settings = settings if is_empty else settings.with_contract(may_be_empty=True)
        self._largest = int(min(LARGEST_SUBGRAPH, settings.budget.region_elements))
        self._results: dict[Hashable, Evidence] = {}
        self._weights = self._derived_from_weights()

    def key(self, subgraphs: SubgraphPair) -> Hashable:
        numbers = [self.partition.input_numbers.get(old, -1) for old, _ in subgraphs.inputs]
        domains = tuple(self.whole.domains.get(number) for number in numbers)
        return signature(self.partition, subgraphs), domains

    def has_run(self, subgraphs: SubgraphPair) -> bool:
        return self.key(subgraphs) in self._results

    def run(self, subgraphs: SubgraphPair) -> Evidence:
        key = self.key(subgraphs)
        if key not in self._results:
            try:
                self._results[key] = self._run(subgraphs)
            except Undecidable as reason:
                self._results[key] = undecided(reason)
        return self._results[key]

    def proves(self, subgraphs: SubgraphPair) -> bool:
        modules = extract(self.partition, subgraphs)
        donated, declarations = frozenset(subgraphs.donated), self.settings.declarations
        return prove(*modules, donated=donated, declarations=declarations).proved

    def _run(self, subgraphs: SubgraphPair) -> Evidence:
        modules = extract(self.partition, subgraphs)
        meta, tokens = self._meta_example(subgraphs, modules[0]), 0
        replaced = [{pair[which] for pair in subgraphs.stand_ins} for which in (0, 1)]
        peak = largest_tensor(
            [self.partition.values[w][p] for w in (0, 1) for p in subgraphs.nodes[w] - replaced[w]],
            self._at,
        )
        full_size = stored_elements(meta.values) + peak
        if full_size > _WORTH_SHRINKING:
            meta, tokens = with_fewer_tokens(modules, meta)
        size = stored_elements(meta.values) + (peak * FEW_TOKENS // tokens if tokens else peak)
        limit = _LARGEST_OPTIONAL_SUBGRAPH if self.whole.has_data else self._largest
        if size > limit:
            raise Undecidable(f"it needs {size:,} elements at once, and the limit is {limit:,}")
        settings = self.settings.with_contract(internal_outputs=self._internal_outputs(subgraphs))
        ignored = [Kind.STALE_METADATA] if tokens else []
        example = self._example(subgraphs, modules, meta)
        subjects = subjects_for(modules, settings, self._output_names(subgraphs))
        evidence = examine(*subjects, example, settings.ignoring(*ignored))
        if tokens:
            note = f"regions ran their hard inputs on {FEW_TOKENS} tokens in the place of {tokens}"
            evidence.notes.append(note)
        if tokens and evidence.clean:
            full = self._run_on_all_tokens(subgraphs, settings, tokens, full_size)
            evidence.findings += full.findings
            evidence.inherited += full.inherited
            evidence.runs += [f"all {tokens} tokens" for _ in full.runs]
        return evidence

    def _run_on_all_tokens(
        self, subgraphs: SubgraphPair, settings: Settings, tokens: int, size: int
    ) -> Evidence:
        """A kernel can be right on a few tokens, and yet skip the last block of many."""
        needs = f"its {tokens} tokens need {size:,} elements at once"
        advice = "check the pass on fewer tokens or on a narrower model"
        if size > (limit := _LARGEST_SCREENED_SUBGRAPH * self._largest // LARGEST_SUBGRAPH):
            return undecided(f"{needs}, and the limit is {limit:,}; {advice}")
        modules = extract(self.partition, subgraphs)
        example = self._example(subgraphs, modules, self._meta_example(subgraphs, modules[0]))
        subjects = subjects_for(modules, settings, self._output_names(subgraphs))
        if size > min(_WORTH_SCREENING, self._largest):
            seen = screen(*subjects, example, settings, Conditions(settings.seed, audit=True))
            ignored = settings.contract.ignore
            if seen and seen.values_agree and all(m.kind in ignored for m in seen.layouts):
                return Evidence(runs=[TrialKind.GIVEN.value])
        if size > self._largest:
            return undecided(f"the two sides differ, but to confirm that, {needs}; {advice}")
        return examine(*subjects, example, settings.with_trials([TrialKind.GIVEN]))

    def _example(
        self, subgraphs: SubgraphPair, modules: tuple[GraphModule, GraphModule], meta: Example
    ) -> Example:
        settings, known = self.settings, self._users_tensors(subgraphs, meta)
        example = invent_example(modules, meta, settings.seed, settings.declarations, known)
        if settings.contract.gradients:
            self._require_gradients(subgraphs, example)
        return example

    def _derived_from_weights(self) -> set[int]:
        """The nodes that depend on parameters and buffers alone."""
        found = {old for old, n in self.partition.input_numbers.items() if n in self.whole.weights}
        for position, entry in enumerate(self.partition.sides[0].entries):
            if entry.operands and found.issuperset(entry.operands):
                found.add(position)
        return found

    def _meta_example(self, subgraphs: SubgraphPair, module: GraphModule) -> Example:
        numbers = [self.partition.input_numbers.get(old, -1) for old, _ in subgraphs.inputs]
        sizes, whole = DynamicSizes.of(module), self.whole
        if sizes and whole.sizes:  # use the constraints from before the pass added any
            sizes = replace(sizes, conditions=whole.sizes.conditions, replaced=whole.sizes.replaced)
            sizes = replace(sizes, traced={**sizes.traced, **whole.sizes.traced})
            sizes = replace(sizes, guards_are_checked=whole.sizes.guards_are_checked)
        meta = Example.without_data(module, self._at)
        if not all(is_strided(v) or isinstance(v, int | float | None) for v in meta.values):
            raise Undecidable("it takes a value that is neither a plain tensor nor a size")
        pairs = zip(numbers, meta.names, strict=True)
        return replace(
            meta,
            names=[whole.names[number] if number >= 0 else name for number, name in pairs],
            weights=frozenset(
                i for i, (old, _) in enumerate(subgraphs.inputs) if old in self._weights
            ),
            donated=frozenset(subgraphs.donated),
            domains={i: whole.domains[n] for i, n in enumerate(numbers) if n in whole.domains},
            sizes=sizes,
        )

    def _users_tensors(self, subgraphs: SubgraphPair, meta: Example) -> dict[int, Any]:
        """The user's own tensor for each input that is also an input of the whole graph."""
        groups, known = by_storage(meta.values), {}
        for position, ((old, _), twin) in enumerate(
            zip(subgraphs.inputs, meta.values, strict=True)
        ):
            number = self.partition.input_numbers.get(old)
            value: Any = None if number is None else self.whole.values[number]
            fits = is_strided(value) and not value.is_meta and value.shape == twin.shape
            if fits and len(groups[storage_id(twin)]) == 1:
                known[position] = value.detach()
        return known

    def _require_gradients(self, subgraphs: SubgraphPair, example: Example) -> None:
        side = self.partition.sides[0]
        for (old, _), value in zip(subgraphs.inputs, example.values, strict=True):
            floats = is_strided(value) and value.is_floating_point() and value.element_size() > 1
            if floats and side.buffers[old] not in side.writers:
                value.requires_grad_()

    def _internal_outputs(self, subgraphs: SubgraphPair) -> list[Label]:
        """The outputs that the whole graph passes only to its backward graph."""
        side, internal = self.partition.sides[0], self.settings.contract.internal_outputs
        if not internal:
            return []
        results = side.entries[self.partition.output[0]].node.args[0]
        saved = {node for i, node in enumerate(results) if Label.output(i) in internal}
        saved -= {node for i, node in enumerate(results) if Label.output(i) not in internal}
        named = enumerate(zip(self._output_names(subgraphs), subgraphs.outputs, strict=True))
        return [
            Label(Role.NODE, name, i)
            for i, (name, output) in named
            if side.entries[output.values[0]].node in saved
        ]

    def _output_names(self, subgraphs: SubgraphPair) -> list[str]:
        return [
            self.partition.sides[1].entries[output.values[1]].name for output in subgraphs.outputs
        ]
