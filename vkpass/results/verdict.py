"""The six verdicts and their order."""

from collections.abc import Iterable
from enum import Enum


class Word(str, Enum):
    """An enumeration whose members behave as plain strings."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(Word):
    """Worst first."""

    REFUTED = "refuted"
    CRASHED = "crashed"
    UNKNOWN = "unknown"
    TESTED = "tested"
    PROVED = "proved"
    UNCHANGED = "unchanged"

    @property
    def rank(self) -> int:
        """0 for the worst verdict."""
        return list(Verdict).index(self)

    @property
    def clean(self) -> bool:
        return self.rank >= Verdict.TESTED.rank


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: verdict.rank, default=Verdict.UNCHANGED)
