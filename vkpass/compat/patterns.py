"""Inductor's pattern matcher: intercepting it, and reading its patterns."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch.fx import Graph, Node

from vkpass.compat import around, optional, require
from vkpass.compat.inductor import PATTERN_MATCHER

_FX_PASSES = "torch._inductor.fx_passes."
_STAGE_MODULES = ("pre_grad", "joint_graph", "post_grad")
_GENERIC_NAMES = ("_", "fn", "pattern", "_pattern", "<lambda>", "<locals>", "search_fn", "wrapper")
_GLOBAL_MATCHERS = (f"{_FX_PASSES}joint_graph:early_patterns",)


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

    with ExitStack() as stack:
        stack.enter_context(around(matching().PatternMatcherPass, "apply", on_matcher))
        for kind in ("Graph", "Lowering", "Replacement"):
            stack.enter_context(
                around(getattr(matching(), f"{kind}PatternEntry"), "apply", on_entry)
            )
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
    *outer, last = getattr(function, "__qualname__", "_").split(".")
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
