"""Inductor's pattern matcher: intercepting it, and reading its patterns."""

import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch.fx import Graph, Node

from vkpass.compat import around, optional, require
from vkpass.compat.core import OpOverload
from vkpass.compat.import_hooks import once_imported
from vkpass.compat.inductor import PATTERN_MATCHER

_FX_PASSES = "torch._inductor.fx_passes."
_STAGE_MODULES = ("pre_grad", "joint_graph", "post_grad")
_GENERIC_NAMES = ("_", "fn", "pattern", "_pattern", "<lambda>", "<locals>", "search_fn", "wrapper")
_GLOBAL_MATCHERS = (f"{_FX_PASSES}joint_graph:early_patterns",)


# The matcher says why it failed only in a message. These are the known ones, by their first words.
_EXPLANATIONS = {
    "function_mismatch": "it has another number of arguments than the pattern",
    "args_structure": "its arguments are laid out differently from the pattern's",
    "canonical_dims": "it works along other dimensions than the pattern",
    "undeclared_kwarg": "it has a keyword argument that the pattern does not name",
    "expected_meta": "its result has another shape, dtype or device than the pattern's",
    "kwarg mismatch": "the pattern uses one input twice, and the graph has two values there",
    "repeated pattern differs": "the pattern uses one value twice, and the graph has two there",
    "exclusive arg appears twice": "the pattern needs two different inputs, and the graph has one",
}


@dataclass(frozen=True)
class PatternCall:
    """One call in a pattern."""

    targets: tuple[Any, ...]
    wrapped: Any
    """Its first argument if that is an operator, as it is for `auto_functionalized`."""
    users: int | None
    """How many users it must have, or None for any number."""


class Mismatch(enum.Enum):
    OP = enum.auto()
    USERS = enum.auto()
    CONSTANT = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Failure:
    """The place where a pattern does not match a graph."""

    expected: PatternCall | None = None
    found: Any = None
    """The node or the constant that the graph has there."""
    kind: Mismatch | None = None
    """None if the matcher only passes on the failure of an item of a list."""
    constants: tuple[Any, Any] | None = None
    """For a `CONSTANT`, the one in the graph and the one in the pattern."""
    explanation: str = ""
    """For any `OTHER` mismatch, a sentence for the user."""


class Listener(Protocol):
    """Each method must run `call` exactly once and return its result."""

    def matcher(self, matcher: Any, subject: Any, call: Callable[[], Any]) -> Any:
        """A `PatternMatcherPass` is applied to a graph or a module."""

    def pattern(self, entry: Any, match: Any, node: Node, call: Callable[[], Any]) -> Any:
        """One of its entries has matched at `node`."""


@functools.cache
def matching() -> Any:
    """Inductor's `pattern_matcher` module. It is slow to import, so it is loaded on first use."""
    return require(PATTERN_MATCHER)


@contextmanager
def matches_routed(listener: Listener) -> Iterator[None]:
    def on_matcher(call: Callable[[], Any], self: Any, gm: Any) -> Any:
        return listener.matcher(self, gm, call)

    def on_entry(call: Callable[[], Any], self: Any, match: Any, graph: Graph, node: Node) -> Any:
        return listener.pattern(self, match, node, call)

    def patch(module: Any) -> None:
        stack.enter_context(around(module.PatternMatcherPass, "apply", on_matcher))
        for kind in ("Graph", "Lowering", "Replacement"):
            stack.enter_context(around(getattr(module, f"{kind}PatternEntry"), "apply", on_entry))

    # Most passes never import the matcher, which takes a second. Some import it as they run.
    with ExitStack() as stack, once_imported(PATTERN_MATCHER, patch):
        yield


def matcher_name(matcher: Any) -> str:
    known = (path.partition(":")[2] for path in _GLOBAL_MATCHERS if optional(path) is matcher)
    return matcher.pass_name or next(known, type(matcher).__name__)


def registered_with(entry: Any) -> dict[str, Any]:
    """The arguments that `register_replacement` was called with for this entry, by name."""
    check = entry.extra_check
    is_replacement = isinstance(entry, matching().ReplacementPatternEntry)
    return dict(inspect.getclosurevars(check).nonlocals) if is_replacement else {}


def pattern_name(entry: Any) -> str | None:
    """A name such as "fuse_attention._sfdp_pattern_11_inference", or None if there is none."""
    function = getattr(entry, "handler", None) or registered_with(entry).get("search_fn")
    while isinstance(function, functools.partial):
        function = function.func
    *outer, _ = getattr(function, "__qualname__", "_").split(".")
    last = getattr(function, "__name__", "_")  # Inductor's wrappers copy only this.
    module = getattr(function, "__module__", None) or ""
    name = getattr(entry, "pattern_name", None) or (None if last in _GENERIC_NAMES else last)
    if not module.startswith(_FX_PASSES):
        return name or next((part for part in outer if part not in _GENERIC_NAMES), None)
    module = module.removeprefix(_FX_PASSES)
    if module in _STAGE_MODULES:
        return name
    return f"{module}.{name}" if name else module


def is_lowering(target: Any) -> bool:
    """True for a lowering pattern's target. Only code generation can handle it; it cannot run."""
    return isinstance(target, functools.partial) and hasattr(target, "_inductor_lowering_function")


def makes_lowering(entry: Any) -> bool:
    return isinstance(entry, matching().LoweringPatternEntry)


def is_erased(node: Node) -> bool:
    return node._erased


def call_pattern(target: Any, *args: Any, users: Any, **kwargs: Any) -> Any:
    """A `CallFunction` that ignores extra keywords, which newer versions of torch reject."""
    matcher = matching()

    class WithAnyKeywords(matcher.CallFunction):  # type: ignore[name-defined]
        def _match(self, node: Any, context: Any) -> Any:
            if not self._match_fns(node) or not kwargs.keys() <= node.kwargs.keys():
                return matcher.FailedMatch("another call")
            others = {name: matcher.Ignored() for name in node.kwargs}
            exact = matcher.CallFunction(target, *args, _users=users, **others | kwargs)
            return exact._match(node, context)

    return WithAnyKeywords(target, *args, _users=users, **kwargs)


def entries(matcher: Any) -> list[Any]:
    return list({id(e): e for group in matcher.patterns.values() for e in group}.values())


def roots(entry: Any) -> list[Any]:
    """The targets at which the matcher tries this entry."""
    return list(entry.pattern.fns)


def as_call(pattern: Any) -> PatternCall | None:
    """None for a part of a pattern that is not a call, such as `Arg()`."""
    if not isinstance(pattern, matching()._TargetExpr):
        return None
    first = next(iter(getattr(pattern, "args", ())), None)
    users = pattern.users if isinstance(pattern.users, int) else None
    return PatternCall(tuple(pattern.fns), first if isinstance(first, OpOverload) else None, users)


def subpatterns(pattern: Any) -> list[Any]:
    parts = [*getattr(pattern, "flat_args_kwargs", [()])[0], *getattr(pattern, "outputs", ())]
    parts += [getattr(pattern, name, None) for name in ("pattern", "inner_pattern")]
    return [part for part in parts if isinstance(part, matching().PatternExpr)]


def finds_its_op(pattern: Any, node: Any) -> bool:
    return isinstance(pattern, matching()._TargetExpr) and pattern._match_fns(node)


def comparisons_routed(route: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each comparison of a subpattern to `route(call, context, pattern, node)`."""
    return around(matching().MatchContext, "match", route)


def read_failure(pattern: Any, node: Any, context: Any, failed: Any) -> Failure | None:
    """Interpret a `FailedMatch`. None for one that says nothing about this node."""
    message, expected = failed.format_string, as_call(pattern)
    if "no anchor" in message:
        return None
    if expected and not pattern._match_fns(node):
        return Failure(expected, node, Mismatch.OP)
    if expected and not pattern._match_users(node, context):
        return Failure(expected, node, Mismatch.USERS)
    if message.startswith("constant_args"):
        constants = failed.args[1], failed.kwargs.get("pattern")
        return Failure(expected, node, Mismatch.CONSTANT, constants)
    if message.startswith("list["):
        return Failure(expected, node)
    words = message.split("{")[0].split(":")[0].strip()
    kind = Mismatch.OTHER if words else None
    return Failure(expected, node, kind, explanation=_EXPLANATIONS.get(words, words))
