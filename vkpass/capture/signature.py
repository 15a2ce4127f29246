"""Making a flat graph callable as the model that it was traced from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vkpass.capture.invocation import Invocation
from vkpass.compat.core import pytree
from vkpass.compat.tracing import keep_structure
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import copy_values


def with_models_signature(
    module: GraphModule, invocation: Invocation, tensors: Sequence[torch.Tensor]
) -> GraphModule:
    """The model's arguments stay placeholders. Each other input is copied into an attribute."""
    graph = module.graph
    lifted = dict(zip(map(id, tensors), placeholders(module), strict=True))
    copies = dict(zip(lifted, copy_values(tensors), strict=True))
    arguments = (*invocation.args, *invocation.kwargs.values())
    names = [*invocation.argument_names, *invocation.kwargs]
    leaves, argument_spec = pytree.tree_flatten(arguments)
    body = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(body):
        for leaf in leaves:
            # A number is baked into the trace, and a tensor that was given twice is read once.
            node = lifted.pop(id(leaf), None) or graph.placeholder("unused")
            node.target = node.name
            body.prepend(node)
        for key, node in lifted.items():
            _make_attribute(module, node, copies[key])
    output = graph.output_node()
    results: Any = output.args[0]
    result_spec = invocation.result_spec
    if result_spec.num_leaves != len(results):  # not a pytree, so return a flat tuple
        result_spec = pytree.tree_structure(tuple(range(len(results))))
    if all(pytree.tree_is_leaf(argument) for argument in arguments) and _is_flat(result_spec):
        output.args = (pytree.tree_unflatten(results, result_spec),)
    else:
        names = [name if name.isidentifier() else f"arg{i}" for i, name in enumerate(names)]
        keep_structure(graph, names, argument_spec, result_spec)
    return GraphModule(module, graph)


def _is_flat(spec: Any) -> bool:
    return spec.is_leaf() or (spec.type in (tuple, list) and spec.num_nodes == spec.num_leaves + 1)


def _make_attribute(module: GraphModule, placeholder: Node, value: torch.Tensor) -> None:
    name = placeholder.name
    while hasattr(module, name):
        name += "_"
    if isinstance(value, torch.nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, value)
    node = module.graph.get_attr(name)
    node.meta = placeholder.meta
    placeholder.replace_all_uses_with(node)
    module.graph.erase_node(placeholder)
