"""Changes to a rank's calls whose harm the joined graph cannot show."""

from collections.abc import Callable, Iterator, Sequence

from vkpass.ranks.calls import Pattern, Request
from vkpass.results import Finding, not_checked

Calls = Sequence[Sequence[Request]]
"""For each rank, what it asked of the others."""

_RISKS: dict[str, Callable[[Request], int]] = {
    "drops a barrier, which may order work outside the graph": (
        lambda request: -(request.pattern is Pattern.BARRIER)
    ),
    "adds a call with async_op=True, whose wait no graph shows; use a functional collective": (
        lambda request: request.is_async
    ),
}
"""For each doubt, what a call adds to a count that must not grow."""


def doubts_about(before: Calls, after: Calls) -> Iterator[Finding]:
    for what, risk in _RISKS.items():
        for rank, (old, new) in enumerate(zip(before, after, strict=True)):
            if sum(map(risk, new)) > sum(map(risk, old)):
                yield not_checked(f"on rank {rank}, the pass {what}")
                break
