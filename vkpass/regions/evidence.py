"""Collect what the runs of all regions show."""

from collections.abc import Sequence

from vkpass.numeric.evidence import Evidence
from vkpass.regions.interfaces import RegionInterface
from vkpass.results import Finding, Kind, Verdict, of_new_kinds


def undecided(reason: object) -> Evidence:
    return Evidence([Finding(Kind.NOT_CHECKED, str(reason), Verdict.UNKNOWN)])


def is_clean(evidence: Evidence) -> bool:
    return not any(finding.verdict for finding in evidence.findings)


class RegionEvidence(Evidence):
    def add_clean(self, evidence: Evidence, alike: Sequence[RegionInterface]) -> None:
        """Add a clean run of one region, which stands for all that are `alike`."""
        more = f" and {len(alike) - 1} like it" if alike[1:] else ""
        self.runs += [f"{alike[0].name}{more}: {run}" for run in evidence.runs]
        self.notes += [note for note in evidence.notes if note not in self.notes]
        self.inherited += evidence.inherited
        self.findings += of_new_kinds(evidence.findings, self.findings)
        if evidence.device != "cpu":
            self.device = evidence.device

    def add_unknown(self, message: str) -> None:
        """Only the first reason is kept."""
        if is_clean(self):
            self.findings += undecided(message).findings
