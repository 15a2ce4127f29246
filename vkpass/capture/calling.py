"""Calling a user's pass in whichever convention it follows. A pass is never copied."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Transformer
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
from vkpass.ops.framework import FRAMEWORK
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
_PROGRAM_PARAMETERS = ("exported_program", "edge_program", "program", "ep")


class Takes(Enum):
    GRAPH = auto()
    MODULE = auto()
    PROGRAM = auto()


_TYPES = {
    "Graph": Takes.GRAPH,
    "GraphModule": Takes.MODULE,
    "Module": Takes.MODULE,
    "ExportedProgram": Takes.PROGRAM,
}
_NAMES = {
    **dict.fromkeys(("graph", "g"), Takes.GRAPH),
    **dict.fromkeys(("graph_module", "gm", "module"), Takes.MODULE),
    **dict.fromkeys(_PROGRAM_PARAMETERS, Takes.PROGRAM),
}


@dataclass(frozen=True)
class NamedPass:
    name: str
    given: Any
    """As the user wrote it: an object, a class or a shipped name."""
    function: Callable[..., Any]
    stated: frozenset[Takes]
    """What it takes, by its class or the annotation of its first parameter. Empty if unstated."""
    first_parameter: str
    wants_inference_flag: bool

    def run(self, module: GraphModule, is_inference: bool) -> GraphModule:
        """Apply the pass. Returns `module`, or the one that the pass made to replace it."""
        takes = next((each for each in Takes if each in self.stated), Takes.GRAPH)
        made = _module_in(self.call(takes, module, None, is_inference), module)
        if not isinstance(made, GraphModule):
            name = type(made).__name__
            raise Undecidable(f"the pass returned a {name}, which has no graph to judge")
        return made

    def takes_when_given(self, has_program: bool) -> Takes:
        """At the stage `given`, a pass that does not say what it takes gets the model itself."""
        possible = [Takes.PROGRAM] * has_program + [Takes.MODULE, Takes.GRAPH]
        wanted = self.stated or {_NAMES.get(self.first_parameter)}
        default = Takes.PROGRAM if self.stated else possible[0]
        return next((each for each in possible if each in wanted), default)

    def run_given(
        self, module: GraphModule, program: ExportedProgram | None, is_inference: bool
    ) -> torch.nn.Module | ExportedProgram:
        """Like `run`, but the pass may also take or return a program, or return any module."""
        takes = self.takes_when_given(program is not None)
        result = self.call(takes, module, program, is_inference)
        if made := _program_in(result):
            return made
        made_module = _module_in(result, module)
        return (
            program if program and takes is Takes.PROGRAM and made_module is module else made_module
        )

    def call(
        self, takes: Takes, module: GraphModule, program: ExportedProgram | None, is_inference: bool
    ) -> Any:
        if takes is Takes.PROGRAM and program is None:
            raise Undecidable(
                'the pass takes an ExportedProgram; give one as the model, at stage="given"'
            )
        flag = {"is_inference": is_inference} if self.wants_inference_flag else {}
        if takes is not Takes.GRAPH:
            generate_code(module)  # the pass may wrap `forward`
        subjects = {Takes.GRAPH: module.graph, Takes.MODULE: module, Takes.PROGRAM: program}
        result = self.function(subjects[takes], **flag)
        return None if isinstance(self.function, _EDIT_IN_PLACE) else result


def _program_in(result: Any) -> ExportedProgram | None:
    """The program that a pass returned: alone, in a tuple, or held as ExecuTorch's results do."""
    for part in result if isinstance(result, tuple) else (result,):
        held = getattr(part, "exported_program", part)
        held = held() if inspect.ismethod(held) and held is not part else held
        if isinstance(held, ExportedProgram):
            return held
    return None


def _module_in(result: Any, module: GraphModule) -> torch.nn.Module:
    made = _new_graph_in(result, module)
    return _module_for(made, module) if isinstance(made, Graph) else made


def unwrap_result(result: Any) -> Any:
    """The module in a `PassResult` or in any object like it, or else `result` itself."""
    if inspect.ismethod(result):  # a Dynamo backend returns `module.forward`
        return result.__self__ if isinstance(result.__self__, GraphModule) else result
    inner = None if isinstance(result, torch.nn.Module) else getattr(result, "graph_module", None)
    return inner if isinstance(inner, Graph | torch.nn.Module) else result


def _new_graph_in(result: Any, module: GraphModule) -> Graph | torch.nn.Module:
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
    function = _built_when_called(function) or function
    if inspect.isclass(function):
        try:
            function = function(*FRAMEWORK.arguments_for(function))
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
    first = parameters[0].name if parameters else ""
    return NamedPass(name, given, function, _stated(function, parameters), first, flagged)


@dataclass(frozen=True)
class _Transforming:
    """FX builds a `Transformer` around one module."""

    function: Any
    """Its class, or an instance that was built around another module."""

    def __call__(self, module: GraphModule) -> GraphModule:
        if not isinstance(given := self.function, Transformer):
            return self.function(module).transform()
        state = dict(vars(given))
        try:
            Transformer.__init__(given, module)
            return given.transform()
        finally:
            given.__dict__ = state


@dataclass(frozen=True)
class _BuiltAround:
    """ExecuTorch builds a pass that needs the weights around the program, then gives the graph."""

    function: Any

    def __call__(self, program: ExportedProgram) -> Any:
        member = _resolve(self.function(program))
        return member.call(member.takes_when_given(True), program.graph_module, program, True)


def _built_when_called(given: Any) -> Callable[..., Any] | None:
    """The pass for a class, or a `partial` of one, whose constructor takes what it rewrites."""
    kind = given.func if isinstance(given, functools.partial) else given
    if isinstance(given, Transformer) or (inspect.isclass(kind) and issubclass(kind, Transformer)):
        return _Transforming(given)
    first = _parameters(given)[:1] if inspect.isclass(kind) else []
    if any(p.name in _PROGRAM_PARAMETERS or Takes.PROGRAM in _annotated(p) for p in first):
        return _BuiltAround(given)
    return None


def name_of(function: Any) -> str:
    """What to call a pass or a model in a report."""
    if isinstance(function, OnModule | _Transforming | _BuiltAround):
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


def _stated(function: Any, parameters: list[inspect.Parameter]) -> frozenset[Takes]:
    annotated = _annotated(parameters[0]) if parameters else frozenset()
    if annotated == {Takes.PROGRAM}:  # ExecuTorch's manager of programs is an FX manager too.
        return annotated
    if isinstance(function, _MODULE_PASSES):
        return frozenset({Takes.MODULE})
    return frozenset({Takes.GRAPH}) if isinstance(function, CustomGraphPass) else annotated


def _annotated(parameter: inspect.Parameter) -> frozenset[Takes]:
    # The annotation may be a string that cannot be evaluated here, so read its text.
    words = re.findall(r"\w+", str(parameter.annotation))
    return frozenset(_TYPES[word] for word in words if word in _TYPES)
