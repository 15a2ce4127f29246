"""Run-time checks: a pass must not move a write ahead of a check that used to prevent it."""

from collections.abc import Iterator, Mapping, Sequence

from vkpass.prover.terms import Term

Event = tuple[str, Term] | None
"""A write that the caller can see, as a name and a new value, or None for a run-time check."""


def written_too_early(
    before: Sequence[Event], after: Sequence[Event], images: Mapping[Term, Term]
) -> str | None:
    """The name of a value that is now written before a check that used to come first, if any.

    A write may move after a check, as in functionalization: a failed check then changes less.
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
