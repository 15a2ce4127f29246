"""Changes of strides and aliasing, which count only if the rest of the compile keeps them."""

from collections.abc import Callable
from dataclasses import replace

from vkpass.capture.example import Example
from vkpass.numeric.counterexample import counterexample
from vkpass.numeric.harness import Settings
from vkpass.numeric.recipes import GIVEN
from vkpass.numeric.screening import LAYOUT, Screen
from vkpass.results import Finding, Kind, Step, Verdict

IsRestored = Callable[[Kind, str | None], bool]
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
        where = finding.counterexample.where if finding.counterexample else None
        if not is_restored(finding.kind, where):
            break
        notes.append(f"{finding.message}, but the compiled result is as before")
        settings = replace(settings, ignore=(*settings.ignore, finding.kind))
    lasting = []
    if notes and finding is None:
        lasting = _lasting(screen(), is_restored, example, settings)
    step.add(*lasting)
    step.notes += [] if lasting else notes
    return step


def _lasting(
    seen: Screen | None, is_restored: IsRestored, example: Example, settings: Settings
) -> list[Finding]:
    """What was excused may be one output of several, or the result of a region."""
    if seen is None:
        message = (
            "the pass changes strides or aliasing, and the graph cannot be run to see whether "
            "that lasts; give `references` for the ops that keep it from running"
        )
        return [Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN)]
    findings: dict[Kind, Finding] = {}
    for mismatch in (m for m in seen.layouts if not is_restored(m.kind, m.where)):
        shown = counterexample(GIVEN, settings.seed, example.names, example.values)
        shown.where = mismatch.where
        finding = Finding(mismatch.kind, mismatch.message, counterexample=shown)
        findings.setdefault(mismatch.kind, settings.declarations.waived(finding))
    return list(findings.values())
