"""Calling a user's pass in whichever convention it follows. A pass is never copied."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.passes import pass_manager
from torch.fx.passes.infra.pass_base import PassBase
from torch.fx.passes.infra.pass_manager import PassManager

from vkpass.capture import registry
from vkpass.compat.core import pytree
from vkpass.compat.inductor import (
    CustomGraphModulePass,
    CustomGraphPass,
    is_inference_aware,
    is_pattern_pass,
)
from vkpass.compat.module_code import added_code, generate_code
from vkpass.compat.tracing import lazy_module
from vkpass.results import Undecidable, UsageError, brief
from vkpass.values.snapshot import attribute, attribute_paths


@dataclass(frozen=True)
class OnModule:
    function: Callable[[GraphModule], Any]

    def __call__(self, module: GraphModule) -> Any:
        return self.function(module)


def on_module(fn: Callable[[GraphModule], Any]) -> OnModule:
    """Mark a pass that takes the `GraphModule`, not the `Graph`."""
    if not callable(fn):
        raise UsageError(f"on_module takes a function, not {fn!r}")
    return OnModule(fn)


_MODULE_PASSES = (OnModule, CustomGraphModulePass, PassBase, PassManager, pass_manager.PassManager)
_EDIT_IN_PLACE = (CustomGraphPass, CustomGraphModulePass)
"""Only Inductor calls these, and it ignores what they return."""


@dataclass(frozen=True)
class NamedPass:
    name: str
    given: Any
    """As the user wrote it: an object, a class or a shipped name."""
    function: Callable[..., Any]
    wants_module: bool
    wants_inference_flag: bool

    def run(self, module: GraphModule, is_inference: bool) -> GraphModule:
        """Apply the pass. Returns `module`, or the one that the pass made to replace it."""
        flag = {"is_inference": is_inference} if self.wants_inference_flag else {}
        if self.wants_module:
            generate_code(module)  # the pass may wrap `forward`
        result = self.function(module if self.wants_module else module.graph, **flag)
        if isinstance(self.function, _EDIT_IN_PLACE):
            return module
        made = _new_graph_in(result, module)
        return _module_for(made, module) if isinstance(made, Graph) else made


def unwrap_result(result: Any) -> Any:
    """The module in a `PassResult` or in any object like it, or else `result` itself."""
    if inspect.ismethod(result):  # a Dynamo backend returns `module.forward`
        return result.__self__ if isinstance(result.__self__, GraphModule) else result
    inner = None if isinstance(result, GraphModule) else getattr(result, "graph_module", None)
    return inner if isinstance(inner, Graph | torch.nn.Module) else result


def _new_graph_in(result: Any, module: GraphModule) -> Graph | GraphModule:
    """The graph that a pass returned, alone or as in `(graph, changed)`. If none, `module`."""
    result = unwrap_result(result)
    is_record = is_dataclass(result) and not callable(result)
    held = [getattr(result, each.name) for each in fields(result)] if is_record else result
    parts = [unwrap_result(part) for part in pytree.tree_leaves(held)]
    # A pass that edits in place may also return the submodules that it added.
    inner = {id(each) for each in module.modules() if each is not module}
    found = {
        id(getattr(part, "graph", part)): part
        for part in sorted(parts, key=lambda part: isinstance(part, GraphModule))
        if isinstance(part, Graph | torch.nn.Module) and (part is result or id(part) not in inner)
    }
    if len(found) > 1:
        raise Undecidable(f"the pass returned {len(found)} graphs; return only the one to judge")
    made = next(iter(found.values()), module)
    if not isinstance(made, Graph | GraphModule):
        raise Undecidable(f"the pass returned a {type(made).__name__}, which has no graph to judge")
    return module if made is module.graph else made


def _module_for(graph: Graph, original: GraphModule) -> GraphModule:
    """A module for a new graph. Unless the graph has an owner, `original` has its attributes."""
    if graph.owning_module is None and added_code(original):
        original.graph = graph  # a new module would lose the hooks and methods of this one
        return original
    owner = original if graph.owning_module is None else graph.owning_module
    module = lazy_module({path: attribute(owner, path) for path in attribute_paths(graph)}, graph)
    module.meta.update(original.meta)
    return module


def removes_dead_code(function: Any) -> bool:
    """True for a pass with the attribute `removes_dead_code = True`."""
    if getattr(function, "removes_dead_code", False) is True:
        return True
    if isinstance(function, OnModule):
        return removes_dead_code(function.function)
    if isinstance(function, functools.partial):
        return removes_dead_code(function.func)
    return inspect.ismethod(function) and removes_dead_code(function.__self__)


def resolve_passes(passes: Any) -> list[NamedPass]:
    """Check and name each pass. A second pass of the same name is called "name#2"."""
    resolved: list[NamedPass] = []
    by_name: dict[str, list[Any]] = {}
    for given in _members(passes):
        member = given if isinstance(given, NamedPass) else _resolve(given)
        namesakes = by_name.setdefault(member.name, [])
        if member.given not in namesakes:
            namesakes.append(member.given)
        number = namesakes.index(member.given) + 1
        resolved.append(replace(member, name=f"{member.name}#{number}") if number > 1 else member)
    return resolved


def _members(passes: Any) -> Iterator[Any]:
    if isinstance(passes, Sequence | Iterator) and not isinstance(passes, str):
        for member in passes:
            yield from _members(member)
    else:
        yield passes


def _resolve(given: Any) -> NamedPass:
    function = registry.load("vkpass.passes", given) if isinstance(given, str) else given
    if inspect.isclass(function):
        try:
            function = function()
        except Exception as error:
            raise UsageError(f"cannot make a {function.__name__}: {brief(error)}") from None
    if is_pattern_pass(function) and not callable(function):
        function = function.apply
    if not callable(function):
        raise UsageError(f"a pass should be a callable or a shipped name, not {given!r}")
    name = given if isinstance(given, str) else name_of(function)
    parameters = _parameters(function)
    flagged = any(p.name == "is_inference" and p.default is p.empty for p in parameters[1:])
    flagged = flagged or is_inference_aware(function)
    wants_module = isinstance(function, _MODULE_PASSES) or _asks_for_module(parameters)
    return NamedPass(name, given, function, wants_module, flagged)


def name_of(function: Any) -> str:
    """What to call a pass or a model in a report."""
    if isinstance(function, OnModule):
        return name_of(function.function)
    if isinstance(function, functools.partial):
        return name_of(function.func)
    if inspect.ismethod(function) and function.__name__ in ("apply", "__call__", "forward"):
        return name_of(function.__self__)
    name = getattr(function, "pass_name" if is_pattern_pass(function) else "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _asks_for_module(parameters: list[inspect.Parameter]) -> bool:
    # The annotation may be a string that cannot be evaluated here, so read its text.
    words = set(re.findall(r"\w+", str(parameters[0].annotation))) if parameters else set()
    return bool(words & {"GraphModule", "Module"}) and "Graph" not in words
