"""Running Inductor's matcher again on one node, to see how far it gets."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import Node

from vkpass.compat import require
from vkpass.compat.core import OpOverload
from vkpass.compat.inductor import hook_surroundings
from vkpass.compat.patterns import matching
from vkpass.compat.pipeline import around


@dataclass(frozen=True)
class Expected:
    """One call in a pattern."""

    targets: tuple[Any, ...]
    wrapped: Any
    """Its first argument, which for `auto_functionalized` is the op."""
    users: int | None
    """None for any number."""


@dataclass
class Attempt:
    matched: int = 0
    """How many calls of the pattern found their op."""
    match: Any = None
    """The matcher's result, if it got to the end."""
    expected: Expected | None = None
    found: Any = None
    """The node or constant at which it stopped."""
    reason: str = ""
    """One of op, users and constant, or else the matcher's own words."""
    constants: tuple[Any, Any] | None = None
    """The one in the graph, and the one in the pattern."""


_calls: "WeakKeyDictionary[Any, list[Expected]]" = WeakKeyDictionary()


def entries(matcher: Any) -> list[Any]:
    return list({id(e): e for group in matcher.patterns.values() for e in group}.values())


def roots(entry: Any) -> list[Any]:
    """The targets at which the matcher tries this entry."""
    return list(entry.pattern.fns)


def _describe(pattern: Any) -> Expected | None:
    if not isinstance(pattern, matching()._TargetExpr):
        return None
    first = next(iter(getattr(pattern, "args", ())), None)
    first = first if isinstance(first, OpOverload) else None
    users = pattern.users if isinstance(pattern.users, int) else None
    return Expected(tuple(pattern.fns), first, users)


def calls(entry: Any) -> list[Expected]:
    """Each call in an entry's pattern, from its result to its inputs."""
    if entry.pattern not in _calls:
        _calls[entry.pattern] = list(_walk(entry.pattern))
    return _calls[entry.pattern]


def _walk(pattern: Any) -> Iterator[Expected]:
    parts, seen = [pattern], set()
    for part in parts:
        if not isinstance(part, matching().PatternExpr) or id(part) in seen:
            continue
        seen.add(id(part))
        if expected := _describe(part):
            yield expected
        parts += getattr(part, "flat_args_kwargs", [()])[0]
        parts += getattr(part, "outputs", ())
        parts += [getattr(part, name, None) for name in ("pattern", "inner_pattern")]


def attempt(run: Callable[[], Any]) -> Attempt:
    """Follow `run`, which matches a pattern or checks a match, to its innermost failure."""
    result, counted = Attempt(), set()
    blamed: list[Any] = []

    def note(pattern: Any, node: Any, context: Any, failure: Any) -> None:
        if any(failure is known for known in blamed) or "no anchor" in failure.format_string:
            return
        blamed.append(failure)
        result.expected, result.found, result.constants = _describe(pattern), node, None
        if result.expected and not pattern._match_fns(node):
            result.reason = "op"
        elif result.expected and not pattern._match_users(node, context):
            result.reason = "users"
        elif failure.format_string.startswith("constant_args"):
            result.reason = "constant"
            result.constants = failure.args[1], failure.kwargs.get("pattern")
        elif not failure.format_string.startswith("list["):
            result.reason = failure.format_string.split("{")[0].split(":")[0].strip()

    def route(call: Callable[[], Any], context: Any, pattern: Any, node: Any) -> Any:
        if _describe(pattern) and pattern._match_fns(node):
            counted.add(id(pattern))
        try:
            outcome = call()
        except matching().FailedMatch as failure:
            note(pattern, node, context, failure)
            raise
        if not outcome:
            note(pattern, node, context, outcome)
        return outcome

    with around(matching().MatchContext, "match", route):
        outcome = run()
    result.matched, result.match = len(counted), outcome or None
    return result


def attempt_check(entry: Any, match: Any) -> Attempt:
    """Run an entry's condition. A traced pattern traces itself again there, at the real dtypes."""
    values = [node.meta.get("val", node.meta.get("example_value")) for node in match.nodes]
    with hook_surroundings(require("torch._guards:detect_fake_mode")(values)):
        return attempt(lambda: bool(entry.extra_check(match)))


def spans_a_mutation(nodes: list[Node]) -> bool:
    """The matcher refuses a match with an in-place op between two of its nodes."""
    first, last = min(nodes), max(nodes)
    between = (node for node in first.graph.nodes if first < node <= last)
    return any(map(matching().is_mutation_op, between))


def is_decomposed(op: Any) -> bool:
    """True if Inductor always takes this op apart before its post-grad passes."""
    rule = require("torch._inductor.decomposition:select_decomp_table")().get(op)
    code = getattr(rule and inspect.unwrap(rule), "__code__", None)
    return rule is not None and "NotImplemented" not in getattr(code, "co_names", ())
