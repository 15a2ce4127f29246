"""Changes of strides and aliasing, which count only if the rest of the compile keeps them."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from torch.fx.node import map_arg

from vkpass.capture.invocation import label_outputs
from vkpass.compat.core import storage_id
from vkpass.judging.budgeting import screen_step, within_budget
from vkpass.judging.methods import Judgement
from vkpass.numeric.comparing.counterexample import counterexample
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.screening import LAYOUT
from vkpass.numeric.settings import Settings
from vkpass.regions.partition import Partition
from vkpass.regions.values import layout_key
from vkpass.results import Finding, Kind, Label, Step, Undecidable, Verdict, not_checked
from vkpass.values.tensors import is_strided

_NOT_RUN = (
    "the pass changes the strides or aliasing of an output, and the graph cannot be run to see "
    "whether that lasts; give `references` for the ops that keep it from running"
)

IsRestored = Callable[[Kind, Label | None], bool]


def despite_restored_layouts(judgement: Judgement) -> Step:
    """Decide a step, and decide it again without each kind of change that the compile undoes."""
    settings, notes = judgement.settings, []
    contract, undoes = settings.contract, settings.contract.is_restored
    if undoes is None:
        return within_budget(judgement)

    def is_restored(kind: Kind, label: Label | None) -> bool:
        return label in contract.internal_outputs or undoes(kind, label)

    while True:
        step = within_budget(replace(judgement, settings=settings))
        finding = next((f for f in step.findings if f.verdict == Verdict.REFUTED), None)
        if (
            finding is None
            or finding.kind not in LAYOUT
            or finding.kind in settings.contract.ignore
        ):
            break
        if not is_restored(finding.kind, finding.label):
            break
        notes.append(f"{finding.message}, but the compiled result is as before")
        settings = settings.ignoring(finding.kind)
    lasting = _lasting(judgement, is_restored) if notes and finding is None else []
    step.add(*lasting)
    step.notes += [] if lasting else notes
    return step


def _lasting(judgement: Judgement, is_restored: IsRestored) -> list[Finding]:
    """Look at every output, since the change that was undone may have been one of several."""
    example, settings, seen = judgement.example, judgement.settings, screen_step(judgement)
    if seen is None:
        return [] if _restored_as_traced(judgement, is_restored) else [not_checked(_NOT_RUN)]
    findings: dict[Kind, Finding] = {}
    for mismatch in (m for m in seen.layouts if not is_restored(m.kind, m.label)):
        shown = counterexample(TrialKind.GIVEN.value, settings.seed, example.names, example.values)
        shown.point_at(mismatch.label)
        finding = Finding(mismatch.kind, mismatch.message, counterexample=shown)
        findings.setdefault(mismatch.kind, settings.declarations.waived(finding))
    return list(findings.values())


def _restored_as_traced(judgement: Judgement, is_restored: IsRestored) -> bool:
    """For a graph that must not run, as with a collective, its fake tensors tell what changed."""
    try:
        partition = Partition(*judgement.graphs, judgement.settings.declarations)
    except Undecidable:
        return False
    old, new = (_traced_layouts(partition, which, judgement.settings) for which in (0, 1))
    return all(is_restored(*key) for key in old | new if old.get(key) != new.get(key))


def _traced_layouts(
    partition: Partition, which: int, settings: Settings
) -> dict[tuple[Kind, Label], Hashable]:
    """The layout of each output that the caller sees, and what shares its storage."""
    side, values = partition.sides[which], partition.values[which]
    known = {entry.node: value for entry, value in zip(side.entries, values, strict=True)}
    results = map_arg(side.entries[partition.output[which]].node.args[0], known.__getitem__)
    outputs = {
        label: value
        for label, value in label_outputs(results).items()
        if is_strided(value) and label not in settings.contract.internal_outputs
    }
    seen = [*(values[position] for position in side.find("placeholder")), *outputs.values()]
    storages = [storage_id(value) if is_strided(value) else None for value in seen]
    layouts: dict[tuple[Kind, Label], Hashable] = {}
    for label, value in outputs.items():
        layouts[Kind.STRIDES, label] = layout_key(value)
        layouts[Kind.ALIASING, label] = storages.index(storage_id(value))
    return layouts
