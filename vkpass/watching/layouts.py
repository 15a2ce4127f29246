"""Changes of strides and aliasing, which count only if the rest of the compile keeps them."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from torch.fx.node import map_arg

from vkpass.capture.invocation import label_outputs
from vkpass.compat.core import storage_id
from vkpass.numeric.comparing.counterexample import counterexample
from vkpass.numeric.harness import Settings
from vkpass.numeric.inputs.recipes import GIVEN
from vkpass.numeric.screening import LAYOUT, Screen
from vkpass.regions.partition import Partition
from vkpass.regions.values import layout_key
from vkpass.results import (
    Finding,
    Kind,
    Label,
    Step,
    Undecidable,
    Verdict,
)
from vkpass.values.example import Example
from vkpass.values.tensors import is_strided

_NOT_RUN = (
    "the pass changes the strides or aliasing of an output, and the graph cannot be run to see "
    "whether that lasts; give `references` for the ops that keep it from running"
)

IsRestored = Callable[[Kind, Label | None], bool]
"""Whether the compiled result undoes a change of this kind to this output."""


def despite_restored_layouts(
    judge: Callable[[Settings], Step],
    screen: Callable[[], Screen | None],
    is_restored: IsRestored,
    example: Example,
    settings: Settings,
) -> Step:
    """Judge a step, and again without each kind of layout change that turns out not to last."""
    notes: list[str] = []
    while True:
        step = judge(settings)
        finding = next((f for f in step.findings if f.verdict == Verdict.REFUTED), None)
        if finding is None or finding.kind in settings.ignore or finding.kind not in LAYOUT:
            break
        if not is_restored(finding.kind, finding.label):
            break
        notes.append(f"{finding.message}, but the compiled result is as before")
        settings = replace(settings, ignore=(*settings.ignore, finding.kind))
    lasting = []
    if notes and finding is None:
        if seen := screen():
            lasting = _lasting(seen, is_restored, example, settings)
        elif not _all_traced_changes_are_restored(step, is_restored, settings):
            lasting = [Finding(Kind.NOT_CHECKED, _NOT_RUN, Verdict.UNKNOWN)]
    step.add(*lasting)
    step.notes += [] if lasting else notes
    return step


def _lasting(
    seen: Screen, is_restored: IsRestored, example: Example, settings: Settings
) -> list[Finding]:
    """What was excused may be one output of several, or the result of a region."""
    findings: dict[Kind, Finding] = {}
    for mismatch in (m for m in seen.layouts if not is_restored(m.kind, m.label)):
        shown = counterexample(GIVEN, settings.seed, example.names, example.values)
        shown.point_at(mismatch.label)
        finding = Finding(mismatch.kind, mismatch.message, counterexample=shown)
        findings.setdefault(mismatch.kind, settings.declarations.waived(finding))
    return list(findings.values())


def _all_traced_changes_are_restored(
    step: Step, is_restored: IsRestored, settings: Settings
) -> bool:
    """For a graph that must not run, as with a collective, its fake tensors tell what changed."""
    try:
        partition = Partition(step.before, step.after, settings.declarations)
    except Undecidable:
        return False
    old, new = (_traced_layouts(partition, which, settings) for which in (0, 1))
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
        if is_strided(value) and label not in settings.internal_outputs
    }
    seen = [*(values[position] for position in side.find("placeholder")), *outputs.values()]
    storages = [storage_id(value) if is_strided(value) else None for value in seen]
    layouts: dict[tuple[Kind, Label], Hashable] = {}
    for label, value in outputs.items():
        layouts[Kind.STRIDES, label] = layout_key(value)
        layouts[Kind.ALIASING, label] = storages.index(storage_id(value))
    return layouts
