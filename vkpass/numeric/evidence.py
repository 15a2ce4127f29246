"""What the runs of a reference and a candidate have shown."""

from dataclasses import dataclass, field
from typing import Any

from vkpass.results import Finding, Verdict


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)
    """Faults of the candidate. One with the verdict `unknown` says why nothing was decided."""
    runs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inherited: list[Finding] = field(default_factory=list)
    """Faults of the reference itself."""
    device: str = "cpu"
    stateful: set[Any] = field(default_factory=set)
    """The custom ops that were seen to touch state which some run wrote."""
    empty: bool = False
    """Every result was an empty tensor."""

    @property
    def refuted(self) -> bool:
        return any(finding.verdict == Verdict.REFUTED for finding in self.findings)

    @property
    def clean(self) -> bool:
        """True if there is nothing but warnings."""
        return not any(finding.verdict for finding in self.findings)
