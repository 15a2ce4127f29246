"""What a caller finds after a run-time check has failed: the writes that came before it."""

from collections.abc import Iterator, Mapping, Sequence

from vkpass.prover.terms import Term

Event = tuple[str, Term] | None
"""The name and the new value of something that the caller can reach, or None for a check."""


def written_too_early(
    before: Sequence[Event], after: Sequence[Event], images: Mapping[Term, Term]
) -> str | None:
    """The name of something that a check finds in a state that it had not reached before the pass.

    A write may move behind a check, as functionalization moves it, since that only saves damage.
    """
    reached: set[tuple[str, Term]] = set()
    for old, new in zip(_between_checks(before), _between_checks(after), strict=False):
        reached.update((name, images.get(term, term)) for name, term in old)
        for name, term in dict(new).items():
            if (name, term) not in reached:
                return name
    return None


def _between_checks(events: Sequence[Event]) -> Iterator[list[tuple[str, Term]]]:
    """The writes that lead up to each check."""
    writes: list[tuple[str, Term]] = []
    for event in events:
        if event is None:
            yield writes
            writes = []
        else:
            writes.append(event)
