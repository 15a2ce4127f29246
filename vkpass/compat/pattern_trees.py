"""One entry of a pattern matcher as plain data, and ways to run or observe it alone."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vkpass.compat import around, optional, patched, require
from vkpass.compat.core import OpOverload, OpOverloadPacket
from vkpass.compat.inductor import PATTERN_MATCHER
from vkpass.compat.patterns import matching, registered_with

_EXAMPLES = "_vkpass_example_inputs"


@dataclass(frozen=True, eq=False)
class Hole:
    """An argument that the pattern leaves open. Holes with the same name get the same value."""

    name: str | None = None


@dataclass(frozen=True, eq=False)
class Each:
    """A list of any length, whose items all match `item`."""

    item: Any


@dataclass(frozen=True, eq=False)
class Op:
    """A call of one of `targets`. A string is the name of a method."""

    targets: Sequence[Any]
    args: Sequence[Any] | None
    """None if the call may have any arguments."""
    kwargs: Mapping[str, Any]


def tree_of(entry: Any) -> Any:
    """The entry's pattern. A part that the pattern uses twice is the same object both times."""
    kinds, seen = matching(), {}
    holes = (kinds.Arg, kinds.Ignored, kinds.KeywordArg, kinds.ExclusiveKeywordArg)

    def read(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return [read(item) for item in part]
        if not isinstance(part, kinds.PatternExpr):
            return part
        if id(part) not in seen:
            seen[id(part)] = convert(part)
        return seen[id(part)]

    def convert(part: Any) -> Any:
        if isinstance(part, holes):
            return Hole(getattr(part, "name", None))
        if isinstance(part, kinds.MultiOutputPattern):
            return read([output for output in part.outputs if output is not None])
        if isinstance(part, kinds.ListOf | kinds.RepeatedExpr):
            return Each(read(getattr(part, "pattern", None) or part.inner_pattern))
        if isinstance(part, kinds._TargetExprVarArgs):
            return Op(part.fns, None, {})
        if isinstance(part, kinds._TargetArgsExpr):
            return Op(part.fns, read(part.args), {k: read(v) for k, v in part.kwargs.items()})
        return Hole()

    return read(entry.pattern)


def matches_operators(entry: Any) -> bool:
    """False for a pattern of torch functions, methods or modules, which is for a pre-grad graph."""
    kinds = OpOverload, OpOverloadPacket, require("torch._ops:HigherOrderOperator")
    return any(isinstance(target, kinds) for target in targets_in(tree_of(entry)))


def targets_in(tree: Any) -> set[Any]:
    return {target for op in calls_in(tree) for target in op.targets}


def calls_in(tree: Any) -> set[Op]:
    seen: set[Op] = set()
    waiting = [tree]
    for part in waiting:
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, Each):
            waiting.append(part.item)
        elif isinstance(part, Op) and part not in seen:
            seen.add(part)
            waiting += [*(part.args or ()), *part.kwargs.values()]
    return seen


def alone(entry: Any) -> Any:
    """A matcher that has only this entry."""
    matcher = matching().PatternMatcherPass()
    entry.register(matcher)
    return matcher


def matches_somewhere(entry: Any, graph: Graph) -> bool:
    """True if the structure matches. The entry's own check may still refuse."""
    calls = (node for node in graph.nodes if node.op.startswith("call"))
    return any(matching().is_match(entry.pattern.match(node)) for node in calls)


@contextmanager
def firings(entry: Any) -> Iterator[list[None]]:
    """Inside the block, the list grows whenever the entry rewrites a match or its check raises."""
    seen: list[None] = []
    check, apply = entry.extra_check, entry.apply

    def checked(match: Any) -> Any:
        seen.append(None)
        accepted = check(match)
        seen.pop()
        return accepted

    def applied(*args: Any) -> Any:
        seen.append(None)
        return apply(*args)

    with patched(entry, "extra_check", checked), patched(entry, "apply", applied):
        yield seen


@contextmanager
def switched_off(entries: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for entry in entries:
            stack.enter_context(patched(entry, "extra_check", lambda match: False))
        yield


@dataclass(frozen=True)
class SearchFunction:
    """What `register_replacement` traced to make a pattern."""

    function: Callable[..., Any]
    parameters: Sequence[str]
    scalars: Mapping[str, Any]
    """The numbers of `scalar_workaround`, by parameter."""
    examples: Sequence[Any] | None
    """The other arguments. Torch does not keep them for most patterns."""
    trace_fn: Callable[..., GraphModule]

    @property
    def is_joint(self) -> bool:
        """True if the pattern holds the backward computation too."""
        return self.trace_fn is matching().joint_fwd_bwd

    def trace(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> GraphModule:
        """Trace as the pattern was traced. A joint graph takes its tangents after `tensors`."""
        fake_mode = require("torch._subclasses.fake_tensor:FakeTensorMode")
        with fake_mode(allow_non_fake_inputs=True) as mode:
            module = self.trace_fn(function, [mode.from_tensor(tensor) for tensor in tensors])
        module.graph.set_codegen(torch.fx.graph.CodeGen())
        return module


def search_function(entry: Any) -> SearchFunction | None:
    given = registered_with(entry)
    if "search_fn" not in given:
        return None
    precompiled = optional(f"{PATTERN_MATCHER}:_known_precompiled_patterns") or ()
    kept = (row[1] for row in precompiled if row[-1] is entry.pattern)
    return SearchFunction(
        given["search_fn"],
        given.get("argnames_static") or list(inspect.signature(given["search_fn"]).parameters),
        given.get("scalar_workaround") or {},
        getattr(entry, _EXAMPLES, None) or next(kept, None),
        given["trace_fn"],
    )


@contextmanager
def examples_kept() -> Iterator[None]:
    """Patterns that are registered inside the block keep their example inputs."""
    registering = matching().register_replacement.__code__

    # Callers import `register_replacement` by name, so the patch has to be on what it calls.
    def register(call: Callable[[], Any], entry: Any, *_: Any, **__: Any) -> Any:
        caller = sys._getframe(2)
        if caller.f_code is registering:
            setattr(entry, _EXAMPLES, caller.f_locals["example_inputs"])
        return call()

    with around(matching().PatternEntry, "register", register):
        yield


def annotate(node: Node, value: Any, *, pre_grad: bool) -> None:
    """Give a node the metadata that Inductor's patterns read."""
    node.meta["example_value" if pre_grad else "val"] = value
    if isinstance(value, torch.Tensor) and not pre_grad:
        describe = require("torch.fx.passes.shape_prop:_extract_tensor_metadata")
        node.meta["tensor_meta"] = describe(value)


def defining_function(entry: Any) -> Any:
    return getattr(entry, "handler", None) or registered_with(entry).get("search_fn")
