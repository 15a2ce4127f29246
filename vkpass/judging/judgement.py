"""One attempt to decide a step: what is compared, and what has been found so far."""

from dataclasses import dataclass, field

from torch.fx import GraphModule

from vkpass.capture.edit import Edit
from vkpass.numeric.running.subjects import GraphSubject, Subject
from vkpass.numeric.settings import Settings
from vkpass.prover import Proof
from vkpass.results import Finding, Kind, Step, Verdict
from vkpass.values.example import Example
from vkpass.values.snapshot import OWN_CODE


@dataclass
class Judgement:
    """`dataclasses.replace` starts a new attempt, with an empty step."""

    edit: Edit
    example: Example
    settings: Settings
    inherited: list[Finding]
    """Collects the faults that the graph had before the step."""
    candidate: Subject | None = None
    """What runs in place of `edit.after`."""
    step: Step = field(init=False)
    proof: Proof = field(init=False)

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

    def subjects(self) -> tuple[Subject, Subject]:
        declared, gradients = self.settings.declarations, self.settings.contract.gradients
        old, new = (GraphSubject(side, declared, differentiate=gradients) for side in self.graphs)
        return old, self.candidate or new


def not_checked(reason: str) -> Finding:
    return Finding(Kind.NOT_CHECKED, reason, Verdict.UNKNOWN)
