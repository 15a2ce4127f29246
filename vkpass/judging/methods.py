"""The methods that decide a step, in the order in which they are tried."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import GraphModule

from vkpass.capture.edit import Edit
from vkpass.judging.guarded_writes import dropped_check, unguarded_write
from vkpass.judging.offsets import check_offsets
from vkpass.numeric.evidence import Evidence
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.recipes import ALL_TRIALS, FEW_TRIALS, TrialKind
from vkpass.numeric.running.subjects import GraphSubject, Subject
from vkpass.numeric.settings import Settings
from vkpass.ops.framework import FRAMEWORK
from vkpass.ops.origin import nearest_source_line
from vkpass.prover import Proof, prove
from vkpass.reals.steps import prove_over_reals
from vkpass.regions.checking import check_regions
from vkpass.regions.tokens import FEW_TOKENS
from vkpass.results import Finding, Step, Verdict, new_findings, not_checked
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import OWN_CODE


@dataclass
class Judgement:
    """One attempt to decide a step. `dataclasses.replace` starts another, with an empty step."""

    edit: Edit
    example: Example
    settings: Settings
    inherited: list[Finding]
    """Collects the faults that the graph had before the step."""
    candidate: Subject | None = None
    """What runs in place of `edit.after`."""
    step: Step = field(init=False)
    proof: Proof = field(init=False)
    stateful: set[Any] = field(init=False, default_factory=set)
    """The ops that the runs have shown to keep state."""
    suspected: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.step, self.proof = Step(self.edit.name, Verdict.TESTED), Proof(False)

    @property
    def graphs(self) -> tuple[GraphModule, GraphModule]:
        assert self.edit.after is not None
        return self.edit.before, self.edit.after

    @property
    def only_graphs(self) -> bool:
        """True if the two graphs are all that runs. Proofs and regions see nothing else."""
        return self.candidate is None and not any(OWN_CODE in side.meta for side in self.graphs)

    def subjects(self, *, gradients: bool) -> tuple[Subject, Subject]:
        declared = self.settings.declarations
        old, new = (GraphSubject(side, declared, differentiate=gradients) for side in self.graphs)
        return old, self.candidate or new


def decide(judgement: Judgement) -> Step:
    for method in METHODS:
        method(judgement)
    return judgement.step


def _prove(judgement: Judgement) -> None:
    edit, example, settings = judgement.edit, judgement.example, judgement.settings
    contract, step = settings.contract, judgement.step
    # Equal values can have different gradients, as `detach` shows.
    if not (settings.budget.proofs and judgement.only_graphs) or contract.gradients:
        return
    # The prover reads sizes from the ShapeEnv, so it would rely on any guard added since.
    now = DynamicSizes.of(edit.before)
    known = set(edit.sizes.conditions) if edit.sizes else set()
    added = [c for c in now.conditions if c not in known] if now else []
    if added and not contract.guards_are_checked:
        return
    judgement.proof = proof = prove(
        *judgement.graphs,
        inputs=example.values,
        donated=example.donated,
        declarations=settings.declarations,
        exact=settings.exact,
        guards_are_checked=contract.guards_are_checked,
    )
    if proof.proved:
        step.verdict = Verdict.PROVED
        step.assumptions = [*proof.assumptions, *(f"the guard {guard} holds" for guard in added)]
        for places in example.sizes.shared(example.names) if example.sizes else ():
            step.assumptions.append(f"these sizes stay equal: {', '.join(places)}")


def _run_whole(judgement: Judgement) -> None:
    """Run the trials. After a proof only a few run, to find an op that breaks its schema."""
    example, settings = judgement.example, judgement.settings
    if not example.has_data:
        return
    subjects = judgement.subjects(gradients=settings.contract.gradients)
    proved = judgement.step.verdict == Verdict.PROVED
    trials = [trial for trial in settings.budget.trials if not proved or trial in FEW_TRIALS]
    evidence = examine(*subjects, example, settings.with_trials(trials))
    if proved and not _proof_survives(judgement, evidence):
        judgement.step.verdict = Verdict.TESTED
        evidence = evidence if evidence.refuted else examine(*subjects, example, settings)
    _record(judgement, evidence)


def _proof_survives(judgement: Judgement, evidence: Evidence) -> bool:
    """Prove again if the runs have shown that an op which the proof took as pure has state."""
    settings, declared = judgement.settings, judgement.settings.declarations
    found = [op for op in evidence.stateful if not declared.is_stateful(op)]
    if not found:
        return True
    options = settings.options.declaring(stateful=(*declared.stateful, *found))
    informed = replace(judgement, settings=replace(settings, options=options))
    _prove(informed)
    judgement.step.assumptions = informed.step.assumptions
    return informed.proof.proved


def _run_regions(judgement: Judgement) -> None:
    if judgement.settings.lossy:  # The bound is on the outputs, and says nothing about a region.
        return
    if judgement.only_graphs and judgement.step.verdict == Verdict.TESTED:
        example, settings = judgement.example, judgement.settings
        _record(judgement, check_regions(*judgement.graphs, example, settings))


def _check_offsets(judgement: Judgement) -> None:
    """No trial is large enough for a 32-bit offset to wrap."""
    step, settings = judgement.step, judgement.settings
    is_wanted = TrialKind.FAR_SIZES in settings.budget.trials and not judgement.edit.by_inductor
    if is_wanted and judgement.only_graphs and step.verdict == Verdict.TESTED:
        check_offsets(*judgement.graphs, judgement.example, settings, step)


def _require_runs(judgement: Judgement) -> None:
    """A step is `tested` only if something ran that could have refuted it."""
    step, proof = judgement.step, judgement.proof
    if step.verdict != Verdict.TESTED:
        return
    # Regions are cut from the trace, so they share whatever the trace gets wrong.
    if proof.holds_as_traced and not (judgement.example.has_data or judgement.edit.by_inductor):
        step.add(not_checked(f"{proof.reason}; only real tensors can settle that"))
    elif judgement.settings.lossy and not judgement.example.has_data:
        step.add(not_checked("max_error needs the real weights and inputs"))
    elif not step.runs:
        step.add(not_checked("not proved, and nothing ran"))


def _add_doubts(judgement: Judgement) -> None:
    judgement.step.add(*doubts(judgement))


def doubts(judgement: Judgement) -> list[Finding]:
    """The changes that no successful run can show."""
    edit = judgement.edit
    is_tested = judgement.step.verdict == Verdict.TESTED and not any(d.verdict for d in edit.doubts)
    if not is_tested or edit.by_inductor:
        return edit.doubts
    early = unguarded_write(*judgement.graphs, judgement.example.donated)
    others = dropped_check(*judgement.graphs), FRAMEWORK.doubt(*judgement.graphs)
    found = filter(None, (early, *others))
    return [*edit.doubts, *map(judgement.settings.declarations.waived, found)]


def _prove_over_reals(judgement: Judgement) -> None:
    """This comes last and changes no verdict, since it says nothing about floats or memory."""
    step, settings = judgement.step, judgement.settings
    # A search or a watched compile has many steps, and only their verdicts matter.
    is_thorough = set(settings.budget.trials) == set(ALL_TRIALS) and not judgement.edit.by_inductor
    is_wanted = settings.options.require_proof or (is_thorough and settings.budget.proofs)
    if step.verdict != Verdict.TESTED or not is_wanted:
        return
    if why := _beyond_real_proofs(judgement):
        step.obstacle = not_checked(why)
        return
    stateful = (*settings.declarations.stateful, *judgement.stateful)
    settings = replace(settings, options=settings.options.declaring(stateful=stateful))
    proof = prove_over_reals(judgement.graphs, judgement.example, settings)
    if proof.obstacle is None:
        step.equal_over_reals, step.assumptions = True, proof.assumptions
        return
    if proof.holds_on_fewer_tokens:
        step.notes.append(
            f"it is equal over the reals at reduced sizes ({FEW_TOKENS} tokens), which proves "
            f"nothing about the real ones; there, {proof.obstacle}"
        )
    step.obstacle = not_checked(proof.obstacle)
    if proof.node:
        step.obstacle.message = f"at {proof.node.name}, {proof.obstacle}"
        step.obstacle.node, step.obstacle.source = proof.node.name, nearest_source_line(proof.node)


def _beyond_real_proofs(judgement: Judgement) -> str | None:
    sizes = judgement.example.sizes
    if not judgement.only_graphs:
        return "code runs besides the graph"
    if judgement.settings.contract.gradients:
        return "equal values can have different gradients; backward=False leaves gradients out"
    if sizes and sizes.symbols:
        return "some sizes are dynamic, and a proof over the reals holds only at fixed sizes"
    return None


def require_proof(step: Step, settings: Settings) -> None:
    """With the option of this name, a step that is only tested becomes `unknown`."""
    is_unproved = step.verdict == Verdict.TESTED and not step.equal_over_reals
    if settings.options.require_proof and is_unproved:
        why = step.obstacle or not_checked("the two sides were only run")
        step.add(replace(why, message=f"a proof is required, and there is none: {why.message}"))


METHODS: tuple[Callable[[Judgement], None], ...] = (
    _prove,
    _run_whole,
    _run_regions,
    _check_offsets,
    _require_runs,
    _add_doubts,
    _prove_over_reals,
)
"""Each one reads the verdict so far, and adds to the step if it applies."""


def _record(judgement: Judgement, evidence: Evidence) -> None:
    step = judgement.step
    judgement.stateful |= evidence.stateful
    judgement.suspected |= evidence.suspected
    step.runs += evidence.runs
    evidence.report_error(step)
    step.notes += [note for note in evidence.notes if note not in step.notes]
    step.device = evidence.device if evidence.runs else step.device
    for finding in evidence.findings:
        if step.verdict == Verdict.PROVED and finding.verdict == Verdict.UNKNOWN:
            step.notes.append(f"the proof stands alone, as {finding.message}")
        else:
            step.add(finding)
    judgement.inherited += new_findings(evidence.inherited, judgement.inherited)
