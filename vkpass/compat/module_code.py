"""Finds and copies the code that a `GraphModule` runs besides its graph, such as hooks."""

import copy
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.fx import Graph, GraphModule
from torch.fx.graph import CodeGen
from torch.nn import Module

from vkpass.compat import patched, require
from vkpass.compat.core import FakeTensor, LazyGraphModule
from vkpass.compat.tracing import MODULE_TABLES

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ENTRY_POINTS = ("__call__", "_call_impl", "_wrapped_call_impl")
_GENERATED_FILES = ("<eval_with_key>", "fx_generated_")


def added_code(root: GraphModule) -> list[Any]:
    """Each hook, code transformer and overriding method of `root` and of its submodules."""
    found: list[Any] = []
    for module in root.modules():
        found += [hook for table in _HOOKS for hook in vars(module)[table].values()]
        found += [vars(module).get(name) for name in ("forward", *_ENTRY_POINTS)]
        if isinstance(module, GraphModule):
            codegen = module.graph._codegen
            found += [codegen._body_transformer, _replaced_forward(module)]
            found += [type(codegen)] if type(codegen) is not CodeGen else []
            # The first class is the one that FX makes for each module, to hold its code.
            classes = type(module).__mro__
            subclasses = classes[1 : classes.index(GraphModule)]
            found += [vars(each).get(name) for each in subclasses for name in _ENTRY_POINTS]
    return [code for code in found if code is not None]


def _replaced_forward(module: GraphModule) -> Any:
    forward = vars(type(module)).get("forward")
    file = forward.__code__.co_filename if inspect.isfunction(forward) else ""
    generated = file.startswith(_GENERATED_FILES) or forward is LazyGraphModule._lazy_forward
    return None if generated else forward


def generate_code(module: GraphModule) -> None:
    """Generate a lazy module's code now. Otherwise its first call would run its hooks twice."""
    LazyGraphModule.force_recompile(module)


def copy_with_code(
    module: Any, copy_graph: Callable[[Graph], Graph], copy_member: Callable[[Any], Any]
) -> Any:
    """Copy a module with its class, attributes and hooks, which `deepcopy` drops from FX's."""
    kind: Any = type(module)
    result = kind.__new__(kind)

    def copied(value: Any) -> Any:
        if isinstance(value, Module):
            return copy_with_code(value, copy_graph, copy_member)
        if isinstance(value, MethodType) and value.__self__ is module:
            return MethodType(value.__func__, result)
        return copy.copy(value) if isinstance(value, dict | list | set) else copy_member(value)

    vars(result).update({name: copied(value) for name, value in vars(module).items()})
    for table in MODULE_TABLES:
        vars(result)[table] = {name: copied(value) for name, value in vars(module)[table].items()}
    if isinstance(module, GraphModule):
        graph = copy_graph(module.graph)
        graph.set_codegen(copy.copy(module.graph._codegen))
        result.graph = graph
        generate_code(result)
        if forward := _replaced_forward(module):
            type(result).forward = forward
    return result


def copy_layer(layer: Module) -> Module:
    """A deep copy. A layer may keep the graph that it came from, whose fakes cannot be copied."""
    with patched(FakeTensor, "__deepcopy__", lambda fake, _memo: fake):
        return copy.deepcopy(layer)


def has_hooks(module: Any) -> bool:
    """True if calling the module runs a hook, its own or a global one."""
    shared = require("torch.nn.modules.module")
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)
