"""Names for ops and values. They go into baselines, so none holds an address or a path."""

import operator
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import HigherOrderOperator, OpOverload, OpOverloadPacket
from vkpass.compat.triton_nodes import is_launch, read_launch
from vkpass.ops.layers import layer_in
from vkpass.ops.observing import attribute
from vkpass.ops.wrappers import wrapped_op

PUBLIC_HOMES = {
    "operator": operator,
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "Tensor": torch.Tensor,
}
"""The public namespaces of functions, which private modules may define."""

_SHORT_DTYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def op_label(node: Node) -> str:
    """What a node calls: "aten.add.Tensor", or "auto_functionalized(my.op.default)"."""
    if node.op == "call_method":
        return f"Tensor.{node.target}"
    if node.op == "call_module":
        module = attribute(node.graph.owning_module, node)
        return "call_module" if module is None else f"nn.{type(layer_in(module)).__name__}"
    if node.op != "call_function":
        return node.op
    label = target_label(node.target)
    if is_launch(node.target):
        return f"{label}({read_launch(node.kwargs).name})"
    inner = wrapped_op(node)
    return label if inner is None else f"{label}({target_label(inner)})"


def target_label(target: Any) -> str:
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return target.name()
    name = getattr(target, "__name__", None)
    if not isinstance(name, str):
        return type(target).__name__
    for prefix, home in PUBLIC_HOMES.items():
        inherited = getattr(home, name, None) if home is torch.Tensor else None
        if target is vars(home).get(name) or target is inherited:
            return f"{prefix}.{name}"
    return name  # without its module, whose name depends on how the user's file was loaded


@cache
def aten_packet(label: str) -> Any:
    """The ATen op behind a label such as "torch.add" or "Tensor.add_", or None."""
    home, _, name = label.rpartition(".")
    packet = getattr(torch.ops.aten, name, None) if home in PUBLIC_HOMES else None
    return packet if isinstance(packet, OpOverloadPacket) else None


def value_label(value: Any) -> str:
    """Dtype and shape, such as "bf16[8, 64]"."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        for long, short in _SHORT_DTYPES:
            dtype = dtype.replace(long, short)
        return f"{dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(value_label(item) or 'None' for item in value)})"
    return str(value) if isinstance(value, torch.SymInt | torch.SymFloat | int | float) else ""
