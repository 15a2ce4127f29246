"""Running pieces of two graphs against each other, each distinct piece once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from vkpass.compat.core import storage_id
from vkpass.numeric.harness import Evidence, Settings, examine
from vkpass.numeric.inputs.recipes import GIVEN
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.screening import screen
from vkpass.prover import prove
from vkpass.regions.inputs import largest_tensor, stored_elements, with_data
from vkpass.regions.partition import Partition
from vkpass.regions.subgraph_pairs import SubgraphPair, extract, signature
from vkpass.regions.tokens import FEW_TOKENS, with_fewer_tokens
from vkpass.results import (
    Finding,
    Kind,
    Label,
    Role,
    Undecidable,
    Verdict,
)
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.tensors import by_storage, is_strided

LARGEST_PIECE = 80_000_000
"""In elements: its inputs and its largest value. The float64 runs take some 50 bytes for each."""

_LARGEST_OPTIONAL_PIECE = 8_000_000  # when the whole graph has been run already
_WORTH_SHRINKING = 1 << 21
_WORTH_SCREENING = 1 << 24
_LARGEST_SCREENED_PIECE = 1 << 29


def undecided(reason: object) -> Evidence:
    return Evidence([Finding(Kind.NOT_CHECKED, str(reason), Verdict.UNKNOWN)])


def is_clean(evidence: Evidence) -> bool:
    return not any(finding.verdict for finding in evidence.findings)


def examine_graphs(
    modules: tuple[GraphModule, GraphModule],
    example: Example,
    settings: Settings,
    differentiate: bool,
) -> Evidence:
    return examine(*_subjects(modules, settings, differentiate), example, settings)


def _subjects(
    modules: tuple[GraphModule, GraphModule],
    settings: Settings,
    differentiate: bool,
    output_names: Sequence[str] = (),
) -> tuple[GraphSubject, GraphSubject]:
    before, after = (
        GraphSubject(
            module, settings.declarations, differentiate=differentiate, output_names=output_names
        )
        for module in modules
    )
    return before, after


class Runner:
    def __init__(
        self, partition: Partition, whole: Example, settings: Settings, differentiate: bool
    ) -> None:
        self._partition, self._whole = partition, whole
        self._at = whole.sizes.traced if whole.sizes else None
        # An empty region is no gap in the test, unless all the graph's results are empty.
        returned = partition.sides[0].entries[partition.output[0]].operands
        results = [partition.values[0][position] for position in returned]
        is_empty = any(map(is_strided, results)) and not largest_tensor(results, self._at)
        self._settings = replace(settings, may_be_empty=settings.may_be_empty or not is_empty)
        self._differentiate = differentiate
        self._results: dict[Hashable, Evidence] = {}
        self._weights = self._derived_from_weights()

    def key(self, piece: SubgraphPair) -> Hashable:
        numbers = [self._partition.input_numbers.get(old, -1) for old, _ in piece.inputs]
        domains = tuple(self._whole.domains.get(number) for number in numbers)
        return signature(self._partition, piece), domains

    def has_run(self, piece: SubgraphPair) -> bool:
        return self.key(piece) in self._results

    def run(self, piece: SubgraphPair) -> Evidence:
        key = self.key(piece)
        if key not in self._results:
            try:
                self._results[key] = self._run(piece)
            except Undecidable as reason:
                self._results[key] = undecided(reason)
        return self._results[key]

    def proves(self, piece: SubgraphPair) -> bool:
        modules = extract(self._partition, piece)
        options: dict[str, Any] = {
            "donated": frozenset(piece.donated),
            "declarations": self._settings.declarations,
        }
        return prove(*modules, **options).proved

    def _run(self, piece: SubgraphPair) -> Evidence:
        modules = extract(self._partition, piece)
        blank, tokens = self._blank(piece, modules[0]), 0
        replaced = [{pair[which] for pair in piece.stand_ins} for which in (0, 1)]
        peak = largest_tensor(
            [self._partition.values[w][p] for w in (0, 1) for p in piece.nodes[w] - replaced[w]],
            self._at,
        )
        full_size = stored_elements(blank.values) + peak
        if full_size > _WORTH_SHRINKING:
            blank, tokens = with_fewer_tokens(modules, blank)
        size = stored_elements(blank.values) + (peak * FEW_TOKENS // tokens if tokens else peak)
        limit = _LARGEST_OPTIONAL_PIECE if self._whole.has_data else LARGEST_PIECE
        if size > limit:
            raise Undecidable(f"it needs {size:,} elements at once, and the limit is {limit:,}")
        settings = replace(self._settings, internal_outputs=self._internal(piece))
        ignored = [*settings.ignore, *[Kind.STALE_METADATA] * bool(tokens)]
        example = self._example(piece, modules, blank)
        subjects = _subjects(modules, settings, self._differentiate, self._output_names(piece))
        evidence = examine(*subjects, example, replace(settings, ignore=ignored))
        if tokens:
            note = f"regions ran their hard inputs on {FEW_TOKENS} tokens in the place of {tokens}"
            evidence.notes.append(note)
        if tokens and is_clean(evidence):
            full = self._run_on_all_tokens(piece, settings, tokens, full_size)
            evidence.findings += full.findings
            evidence.inherited += full.inherited
            evidence.runs += [f"all {tokens} tokens" for _ in full.runs]
        return evidence

    def _run_on_all_tokens(
        self, piece: SubgraphPair, settings: Settings, tokens: int, size: int
    ) -> Evidence:
        """A kernel can be right on a few tokens, and yet skip the last block of many."""
        needs = f"its {tokens} tokens need {size:,} elements at once"
        advice = "check the pass on fewer tokens or on a narrower model"
        if size > _LARGEST_SCREENED_PIECE:
            return undecided(f"{needs}, and the limit is {_LARGEST_SCREENED_PIECE:,}; {advice}")
        modules = extract(self._partition, piece)
        example = self._example(piece, modules, self._blank(piece, modules[0]))
        subjects = _subjects(modules, settings, self._differentiate, self._output_names(piece))
        if size > _WORTH_SCREENING:
            seen = screen(*subjects, example, settings, Conditions(settings.seed, audit=True))
            if seen and seen.values_agree and all(m.kind in settings.ignore for m in seen.layouts):
                return Evidence(runs=[GIVEN])
        if size > LARGEST_PIECE:
            return undecided(f"the two sides differ, but to look closer {needs}; {advice}")
        return examine(*subjects, example, replace(settings, trials=[GIVEN]))

    def _example(
        self, piece: SubgraphPair, modules: tuple[GraphModule, GraphModule], blank: Example
    ) -> Example:
        example = with_data(modules, blank, self._settings, self._known(piece, blank))
        if self._differentiate:
            self._require_gradients(piece, example)
        return example

    def _derived_from_weights(self) -> set[int]:
        """The nodes that depend on parameters and buffers alone."""
        found = {
            old for old, n in self._partition.input_numbers.items() if n in self._whole.weights
        }
        for position, entry in enumerate(self._partition.sides[0].entries):
            if entry.operands and found.issuperset(entry.operands):
                found.add(position)
        return found

    def _blank(self, piece: SubgraphPair, module: GraphModule) -> Example:
        numbers = [self._partition.input_numbers.get(old, -1) for old, _ in piece.inputs]
        sizes, whole = DynamicSizes.of(module), self._whole
        if sizes and whole.sizes:  # as they were before the pass could narrow them
            sizes = replace(sizes, conditions=whole.sizes.conditions, replaced=whole.sizes.replaced)
            sizes = replace(sizes, traced={**sizes.traced, **whole.sizes.traced})
            sizes = replace(sizes, guards_are_checked=whole.sizes.guards_are_checked)
        blank = Example.without_data(module, self._at)
        if not all(is_strided(v) or isinstance(v, int | float | None) for v in blank.values):
            raise Undecidable("it takes a value that is neither a plain tensor nor a size")
        pairs = zip(numbers, blank.names, strict=True)
        return replace(
            blank,
            names=[whole.names[number] if number >= 0 else name for number, name in pairs],
            weights=frozenset(i for i, (old, _) in enumerate(piece.inputs) if old in self._weights),
            donated=frozenset(piece.donated),
            domains={i: whole.domains[n] for i, n in enumerate(numbers) if n in whole.domains},
            sizes=sizes,
        )

    def _known(self, piece: SubgraphPair, blank: Example) -> dict[int, Any]:
        """The user's own tensors, for the inputs that are inputs of the graph."""
        groups, known = by_storage(blank.values), {}
        for position, ((old, _), twin) in enumerate(zip(piece.inputs, blank.values, strict=True)):
            number = self._partition.input_numbers.get(old)
            value: Any = None if number is None else self._whole.values[number]
            fits = is_strided(value) and not value.is_meta and value.shape == twin.shape
            if fits and len(groups[storage_id(twin)]) == 1:
                known[position] = value.detach()
        return known

    def _require_gradients(self, piece: SubgraphPair, example: Example) -> None:
        side = self._partition.sides[0]
        for (old, _), value in zip(piece.inputs, example.values, strict=True):
            floats = is_strided(value) and value.is_floating_point() and value.element_size() > 1
            if floats and side.buffers[old] not in side.writers:
                value.requires_grad_()

    def _internal(self, piece: SubgraphPair) -> list[Label]:
        """The outputs of a piece that the graph hands only to its backward graph."""
        side, internal = self._partition.sides[0], self._settings.internal_outputs
        if not internal:
            return []
        results = side.entries[self._partition.output[0]].node.args[0]
        saved = {node for i, node in enumerate(results) if Label.output(i) in internal}
        saved -= {node for i, node in enumerate(results) if Label.output(i) not in internal}
        named = enumerate(zip(self._output_names(piece), piece.probes, strict=True))
        return [
            Label(Role.NODE, name, i)
            for i, (name, probe) in named
            if side.entries[probe.values[0]].node in saved
        ]

    def _output_names(self, piece: SubgraphPair) -> list[str]:
        return [self._partition.sides[1].entries[probe.values[1]].name for probe in piece.probes]
