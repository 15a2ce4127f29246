"""Compare the captured graphs with the uncompiled model, before any pass and after the last."""

from collections.abc import Iterator
from dataclasses import replace

from vkpass.capture.capturing import Capture
from vkpass.judging.effects import operators
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.subjects import CallSubject, CapturedSubject
from vkpass.numeric.settings import Budget, Contract, Settings
from vkpass.options import Options
from vkpass.results import Finding, Kind, Verdict, new_findings


def compare_with_model(capture: Capture, options: Options, *, final: bool) -> Iterator[Finding]:
    """With `final`, also run the graphs as the last pass left them."""
    ignore = set()
    if capture.stage.restores_strides:
        ignore.add(Kind.STRIDES)
    called = operators(*(graph.history.untouched for graph in capture.graphs))
    if any("inductor_seed" in str(op) for op in called):
        ignore.add(Kind.RANDOM_STREAM)
    contract = Contract(ignore=ignore, may_be_empty=True)
    # Decompositions round differently, so `exact` cannot hold against the model.
    settings = Settings(replace(options, exact=False), contract, Budget(trials=[TrialKind.GIVEN]))
    model = CallSubject(capture.call_model, settings.declarations)
    model.footprint = capture.footprint

    example = replace(capture.example, donated=_donated(capture))

    def against(final: bool) -> Evidence:
        subject = CapturedSubject(capture, settings.declarations, final=final)
        bound = options.max_error if final else None  # Only the passes may be lossy.
        return examine(model, subject, example, settings.with_options(max_error=bound))

    untouched = against(False)
    yield from untouched.inherited
    for finding in untouched.findings:
        if finding.verdict == Verdict.REFUTED and finding.kind not in (Kind.SCHEMA, Kind.FAKE):
            message = f"before any pass, the graph differs from the model: {finding.message}"
            yield replace(
                finding, kind=Kind.BASELINE_MISMATCH, message=message, verdict=Verdict.UNKNOWN
            )
        else:
            yield replace(finding, message=f"comparing with the model: {finding.message}")
    if final and untouched.clean:
        for finding in new_findings(against(True).findings, untouched.findings):
            message = f"after the last pass, against the uncompiled model: {finding.message}"
            yield replace(finding, message=message)


def _donated(capture: Capture) -> frozenset[int]:
    """The model's tensors that the user has donated, or that a graph donates by contract."""
    examples = [graph.example for graph in capture.graphs if graph.example]
    given = {id(each.origins.get(position)) for each in examples for position in each.donated}
    found = (i for i, value in enumerate(capture.example.values) if id(value) in given)
    return capture.example.donated.union(found)
