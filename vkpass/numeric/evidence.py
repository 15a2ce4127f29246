"""What the runs of a reference and a candidate have shown."""

from dataclasses import dataclass, field
from typing import Any

from vkpass.results import Finding, Step, Verdict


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
    error: float | None = None
    """Under `max_error`, the largest relative error of a result."""
    error_by_layer: dict[str, float] = field(default_factory=dict)
    suspected: bool = False
    """A region differs when it runs alone, and its context neither confirms nor clears that."""
    empty: bool = False
    """Every result was an empty tensor."""

    def report_error(self, into: "Step | Evidence") -> None:
        """Give `into` the error that these runs reached, unless it has seen a larger one."""
        if self.error is not None and (into.error is None or self.error > into.error):
            into.error, into.error_by_layer = self.error, self.error_by_layer or into.error_by_layer

    @property
    def refuted(self) -> bool:
        return any(finding.verdict == Verdict.REFUTED for finding in self.findings)

    @property
    def clean(self) -> bool:
        """True if there is nothing but warnings."""
        return not any(finding.verdict for finding in self.findings)
