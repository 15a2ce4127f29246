"""The private parts of `torch.export`, and of the libraries that build on it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.fx import GraphModule, Node

from vkpass.compat import require
from vkpass.compat.core import OpOverload, OpOverloadPacket, pytree
from vkpass.compat.module_code import added_code

_GUARDS = "_guards_fn"
_UNLIFT = "torch.export._unlift"


def copy_program(
    program: ExportedProgram, module: GraphModule, copy_member: Callable[[Any], Any]
) -> ExportedProgram:
    """A program that shares nothing that a pass may edit. `module` is a copy of its graph."""
    result = copy.copy(program)
    result._graph_module = module
    result._graph_signature = copy.deepcopy(program.graph_signature)
    calls = [entry.signature for entry in program.module_call_graph if entry.signature]
    specs = {id(spec): spec for call in calls for spec in (call.in_spec, call.out_spec)}
    result._module_call_graph = copy.deepcopy(program.module_call_graph, specs)  # Specs are frozen.
    result._range_constraints = dict(program.range_constraints)
    result._verifiers = list(program.verifiers)
    result._state_dict = {name: copy_member(value) for name, value in program.state_dict.items()}
    result._constants = {name: copy_member(value) for name, value in program.constants.items()}
    return result


def with_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """The program with another graph. As in export's own pass runner, positions keep their roles.

    Raises `ValueError` if the graph has more or fewer inputs or outputs than the signature.
    """
    signature = program.graph_signature
    inputs: Any = module.graph.find_nodes(op="placeholder")
    outputs: Any = module.graph.output_node().args[0]
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]

    def renamed(specs: Sequence[Any], nodes: Sequence[Any], role: str) -> list[Any]:
        if len(specs) != len(nodes):
            raise ValueError(f"it has {len(nodes)} {role}, and its signature lists {len(specs)}")
        return [
            replace(spec, arg=replace(spec.arg, name=node.name))
            if isinstance(node, Node) and not isinstance(spec.arg, ConstantArgument)
            else replace(spec)
            for spec, node in zip(specs, nodes, strict=True)
        ]

    taken = renamed(signature.input_specs, inputs, "inputs")
    returned = renamed(signature.output_specs, outputs, "outputs")
    names = {
        old.arg.name: new.arg.name for old, new in zip(signature.input_specs, taken, strict=True)
    }
    for spec in returned:
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            spec.target = names.get(spec.target, spec.target)
    result = copy.copy(program)
    result._graph_module, result._graph_signature = module, ExportGraphSignature(taken, returned)
    return result


def check_inputs(program: ExportedProgram, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise if the program was exported for other sizes or another structure of arguments."""
    program._graph_module_flat_inputs(tuple(args), kwargs)


def run_input_checks(
    module: GraphModule, args: Sequence[Any], kwargs: dict[str, Any], inputs: Sequence[Any]
) -> None:
    """Raise as an exported module does before its graph runs. `inputs` are its placeholders'."""
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "__module__", "") == _UNLIFT:
            hook(module, tuple(args), kwargs)
    if any(map(checks_inputs, module.graph.find_nodes(op="call_module"))):
        getattr(module, _GUARDS)(*inputs)


def checks_inputs(node: Node) -> bool:
    """True for the call with which `ExportedProgram.module()` checks the sizes of its inputs."""
    return node.op == "call_module" and node.target == _GUARDS and not node.users


def users_code(module: GraphModule) -> list[Any]:
    """`added_code`, without what export and FX add to check, unpack and pack the arguments."""
    found = added_code(module)
    guards = vars(getattr(module, _GUARDS, module)).get("forward")
    own = [guards] if hasattr(module, _GUARDS) else []
    own += [type(module.graph._codegen)] if packing(module) else []
    for code in own:
        if code in found:
            found.remove(code)
    return [code for code in found if getattr(code, "__module__", "") != _UNLIFT]


def packing(module: GraphModule) -> Any:
    """The names and tree specs with which a module unpacks its arguments, if it does."""
    codegen: Any = module.graph._codegen
    is_plain = type(codegen) is require("torch.fx.graph:_PyTreeCodeGen")
    return codegen.pytree_info if is_plain else None


def result_fields(module: GraphModule) -> list[Any] | None:
    """The fields of each named tuple that a module packs its results in. None if it packs none."""
    if (spec := getattr(packing(module), "out_spec", None)) is None:
        return None
    found = []

    def look(value: Any) -> bool:
        found.append(getattr(value, "_fields", None))
        return False

    pytree.tree_leaves(pytree.tree_unflatten([0] * spec.num_leaves, spec), look)
    return list(filter(None, found))


def unpacked(module: GraphModule, values: list[Any]) -> list[Any]:
    """The values of the placeholders, from those of `forward`'s parameters, as its code does it."""
    spec = packing(module).in_spec
    parts = spec.children() if hasattr(spec, "children") else spec.children_specs
    tree: Any = values
    if spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
        count = parts[0].num_children
        tree = values[:count], dict(zip(parts[1].context, values[count:], strict=True))
    return require("torch.fx._pytree:tree_flatten_spec")(tree, spec)


def operator_behind(target: Any) -> Any:
    """The operator that one of ExecuTorch's edge or backend ops calls, or else None."""
    is_edge = type(target).__module__.startswith("executorch.exir.dialects.")
    held = vars(target) if is_edge else {}
    inner = held.get("_parent_overload_packet", held.get("_op"))
    return inner if isinstance(inner, OpOverload | OpOverloadPacket) else None


def delegate_calls(module: GraphModule) -> int:
    """The number of calls of ExecuTorch's delegates, which run their original ops in Python."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    targets = (node.target for graph in graphs for node in graph.nodes)
    return sum(getattr(target, "__name__", "") == "executorch_call_delegate" for target in targets)


def is_observer(module: torch.nn.Module, *, or_fake_quantiser: bool = False) -> bool:
    """True for a module that gathers statistics for quantisation, and is removed afterwards."""
    # `torch.ao` and torchao each have their own classes with these names.
    names = ["ObserverBase"] + ["FakeQuantizeBase"] * or_fake_quantiser
    classes = type(module).__mro__
    return any(c.__name__ in names and c.__module__.startswith("torch") for c in classes)
