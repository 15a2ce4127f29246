"""What both programs did with the given inputs. The later trials are built from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vkpass.numeric.running.conditions import Outcome
from vkpass.numeric.running.decisions import Decision
from vkpass.numeric.running.indices import IntegerRoles
from vkpass.numeric.running.thresholds import InputUses


@dataclass
class Observations:
    roles: IntegerRoles
    reference: InputUses = field(default_factory=InputUses)
    candidate: InputUses = field(default_factory=InputUses)
    unreached: list[str] = field(default_factory=list)
    """A message for each boundary that the candidate moved, and that no trial could reach."""

    def learn(self, reference: Outcome, candidate: Outcome) -> None:
        self.reference, self.candidate = reference.uses, candidate.uses
        old, new = reference.integers, candidate.integers
        # If the candidate ignores an input, or needs it to be distinct, that may be its fault.
        self.roles = IntegerRoles(
            fixed=old.fixed | old.unseen | new.fixed,
            indices=old.indices | new.indices,
            distinct=old.distinct,
            bounded=old.bounded | new.bounded,
            trusts_floats=old.trusts_floats or new.trusts_floats,
        )

    @property
    def decisions(self) -> tuple[Sequence[Decision], Sequence[Decision]]:
        return self.reference.decisions, self.candidate.decisions

    @property
    def factors(self) -> set[int]:
        return self.reference.factors | self.candidate.factors

    def thresholds(self, position: int) -> list[float]:
        """The values that an input is compared with. Those that only one side uses come first."""
        old = self.reference.thresholds.get(position, {})
        # Only the reference can show that a custom op accepts a value.
        new = {} if position in self.roles.bounded else self.candidate.thresholds.get(position, {})
        return sorted({**old, **new}, key=lambda value: value in old and value in new)
