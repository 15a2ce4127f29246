"""Runs Inductor's matcher again on one node, to see how far a pattern gets."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import Node

from vkpass.compat import patterns
from vkpass.compat.fakes import detect_fake_mode
from vkpass.compat.inductor import decompositions, hook_surroundings
from vkpass.compat.patterns import Failure, PatternCall, matching
from vkpass.ops.observing import traced_value


@dataclass(frozen=True)
class Attempt(Failure):
    """One run of the matcher, with its innermost failure, if any."""

    matched: int = 0
    """How many calls of the pattern found their op."""
    match: Any = None
    """The matcher's result, if the whole pattern matched."""


_calls: "WeakKeyDictionary[Any, list[PatternCall]]" = WeakKeyDictionary()


def calls(entry: Any) -> list[PatternCall]:
    """Each call in an entry's pattern, from its result to its inputs."""
    if entry.pattern not in _calls:
        parts, seen = [entry.pattern], {id(entry.pattern)}
        for part in parts:  # The list grows.
            new = {id(sub): sub for sub in patterns.subpatterns(part) if id(sub) not in seen}
            seen.update(new)
            parts += new.values()
        _calls[entry.pattern] = list(filter(None, map(patterns.as_call, parts)))
    return _calls[entry.pattern]


def attempt(run: Callable[[], Any]) -> Attempt:
    """Follow `run`, which matches a pattern or checks a match, to its innermost failure."""
    failure, counted = Failure(), set()
    seen: list[Any] = []  # A failure passes through each enclosing comparison too.

    def note(pattern: Any, node: Any, context: Any, failed: Any) -> None:
        nonlocal failure
        if any(failed is known for known in seen):
            return
        if new := patterns.read_failure(pattern, node, context, failed):
            seen.append(failed)
            inherited = replace(new, kind=failure.kind, explanation=failure.explanation)
            failure = new if new.kind else inherited

    def compare(call: Callable[[], Any], context: Any, pattern: Any, node: Any) -> Any:
        if patterns.finds_its_op(pattern, node):
            counted.add(id(pattern))
        try:
            result = call()
        except matching().FailedMatch as failed:
            note(pattern, node, context, failed)
            raise
        if not result:
            note(pattern, node, context, result)
        return result

    with patterns.comparisons_routed(compare):
        match = run()
    return Attempt(**vars(failure), matched=len(counted), match=match or None)


def attempt_check(entry: Any, match: Any) -> Attempt:
    """Run an entry's `extra_check`, in which a traced pattern is matched again at real dtypes."""
    with hook_surroundings(detect_fake_mode(list(map(traced_value, match.nodes)))):
        return attempt(lambda: bool(entry.extra_check(match)))


def spans_a_mutation(nodes: list[Node]) -> bool:
    """True if an in-place op lies between these nodes. The matcher rejects such a match."""
    first, last = min(nodes), max(nodes)
    between = (node for node in first.graph.nodes if first < node <= last)
    return any(map(matching().is_mutation_op, between))


def is_decomposed(op: Any) -> bool:
    """True if Inductor always decomposes this op before its post-grad passes."""
    rule = decompositions().get(op)
    code = getattr(rule and inspect.unwrap(rule), "__code__", None)
    return rule is not None and "NotImplemented" not in getattr(code, "co_names", ())
