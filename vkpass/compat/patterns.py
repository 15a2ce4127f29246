"""Inductor's pattern matcher: which matchers ran, and which of their patterns fired."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch.fx import Graph, Node

from vkpass.compat import around, optional, require

_INDUCTORS = "torch._inductor.fx_passes."
_STAGE_MODULES = ("pre_grad", "joint_graph", "post_grad")
_SAYS_NOTHING = ("_", "fn", "pattern", "_pattern", "<lambda>", "<locals>", "search_fn", "wrapper")
_GLOBAL_MATCHERS = (f"{_INDUCTORS}joint_graph:early_patterns",)


class Listener(Protocol):
    """Each method makes the call that it is handed, once, and returns its result."""

    def matcher(self, matcher: Any, subject: Any, call: Callable[[], Any]) -> Any:
        """A `PatternMatcherPass` is applied to a graph or a module."""

    def pattern(self, entry: Any, match: Any, node: Node, call: Callable[[], Any]) -> Any:
        """One of its entries has matched at `node`."""


@functools.cache
def matching() -> Any:
    """Slow to import, and only needed once there is a pass."""
    return require("torch._inductor.pattern_matcher")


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
    """The arguments of `register_replacement` that an entry has kept, by name."""
    check = entry.extra_check
    is_replacement = isinstance(entry, matching().ReplacementPatternEntry)
    return dict(inspect.getclosurevars(check).nonlocals) if is_replacement else {}


def pattern_name(entry: Any) -> str | None:
    """Such as "fuse_attention._sfdp_pattern_11_inference". None if it has no telling name."""
    function = getattr(entry, "handler", None) or registered_with(entry).get("search_fn")
    while isinstance(function, functools.partial):
        function = function.func
    *outer, last = getattr(function, "__qualname__", "_").split(".")
    module = getattr(function, "__module__", None) or ""
    name = getattr(entry, "pattern_name", None) or (None if last in _SAYS_NOTHING else last)
    if not module.startswith(_INDUCTORS):
        return name or next((part for part in outer if part not in _SAYS_NOTHING), None)
    module = module.removeprefix(_INDUCTORS)
    if module in _STAGE_MODULES:
        return name
    return f"{module}.{name}" if name else module


def is_lowering(target: Any) -> bool:
    """True for a node that a pattern left for code generation to finish. Nothing can run it."""
    return isinstance(target, functools.partial) and hasattr(target, "_inductor_lowering_function")


def makes_lowering(entry: Any) -> bool:
    return isinstance(entry, matching().LoweringPatternEntry)


def is_erased(node: Node) -> bool:
    return node._erased


def call_pattern(target: Any, *args: Any, users: Any, **kwargs: Any) -> Any:
    """A `CallFunction` that allows keywords besides `kwargs`, which newer matchers do not."""
    matcher = matching()

    class WithAnyKeywords(matcher.CallFunction):  # type: ignore[name-defined]
        def _match(self, node: Any, context: Any) -> Any:
            if not self._match_fns(node) or not kwargs.keys() <= node.kwargs.keys():
                return matcher.FailedMatch("another call")
            others = {name: matcher.Ignored() for name in node.kwargs}
            exact = matcher.CallFunction(target, *args, _users=users, **others | kwargs)
            return exact._match(node, context)

    return WithAnyKeywords(target, *args, _users=users, **kwargs)
