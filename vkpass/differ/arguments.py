"""Prints a node's arguments as one canonical string, with a marker in place of each operand."""

import hashlib
import re
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import (
    CLONED_ARGUMENTS_KEY,
    FakeTensor,
    OpOverload,
    no_dispatch_modes,
    schema_of,
)
from vkpass.compat.triton_nodes import is_launch, jit_function, read_launch
from vkpass.differ.labels import target_label, value_label
from vkpass.ops.wrappers import wrapped_op
from vkpass.values.snapshot import runs_python

HOLE = "§"
"""Marks an operand. Constants are printed in ASCII, so none can contain it."""

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_LAUNCH_TABLE_KEYS = ("kernel_idx", "constant_args_idx", "kwargs")


def spell_arguments(node: Node) -> tuple[str, list[Node]]:
    """The text and its operands. Keyword order and explicit defaults do not change the text."""
    operands: list[Node] = []
    args, kwargs = node.args, node.kwargs
    if isinstance(node.target, OpOverload):
        return _spell_by_schema(node, operands), operands
    if is_launch(node.target):
        launch = read_launch(kwargs)
        options = {k: v for k, v in kwargs.items() if v and k not in _LAUNCH_TABLE_KEYS}
        kwargs = {**launch.constants, **launch.arguments, **options}
    elif (inner := wrapped_op(node)) is not None:
        args = tuple(arg for arg in args if arg is not inner)
        if (cloned := node.meta.get(CLONED_ARGUMENTS_KEY)) is not None:
            kwargs = {**kwargs, CLONED_ARGUMENTS_KEY: sorted(cloned)}
    typed = runs_python(node) and not is_launch(node.target)
    parts = [_spell(arg, operands, typed) for arg in args]
    parts += [f"{name}={_spell(kwargs[name], operands, typed)}" for name in sorted(kwargs)]
    return ", ".join(parts), operands


@cache
def _parameters(op: Any) -> tuple[tuple[str, str | None, str], ...]:
    """The name of each parameter, its default as text, and the prefix that it is written with."""
    return tuple(
        (
            a.name,
            _spell(a.default_value, []) if a.has_default_value() else None,
            f"{a.name}=" if a.has_default_value() or a.kwarg_only else "",
        )
        for a in schema_of(op).arguments
    )


def _spell_by_schema(node: Node, operands: list[Node]) -> str:
    args, kwargs, parameters = node.args, node.kwargs, _parameters(node.target)
    parts = []
    for position, (name, default, prefix) in enumerate(parameters):
        if position < len(args) or name in kwargs:
            text = _spell(args[position] if position < len(args) else kwargs[name], operands)
            if text != default:
                parts.append(prefix + text)
    # A faulty pass may leave arguments that the schema lacks.
    parts += [_spell(arg, operands) for arg in args[len(parameters) :]]
    if kwargs:
        strays = sorted(kwargs.keys() - {name for name, _, _ in parameters})
        parts += [f"{name}={_spell(kwargs[name], operands)}" for name in strays]
    return ", ".join(parts)


def _spell(value: Any, operands: list[Node], typed: bool = False) -> str:
    """Print one argument. Unless `typed` is set, a tuple prints like a list."""
    if isinstance(value, Node):
        operands.append(value)
        return HOLE
    if value is None or isinstance(value, int | float | str):
        return ascii(value)
    if isinstance(value, list | tuple):
        items = ", ".join([_spell(item, operands, typed) for item in value])
        if typed and isinstance(value, tuple):
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"[{items}]"
    if isinstance(value, dict):
        pairs = sorted(value.items(), key=lambda pair: str(pair[0]))
        return "{" + ", ".join(f"{k!a}: {_spell(v, operands, typed)}" for k, v in pairs) + "}"
    if isinstance(value, slice):
        return f"slice({_spell([value.start, value.stop, value.step], operands)[1:-1]})"
    if isinstance(value, torch.Tensor):
        return f"{value_label(value)}#{tensor_digest(value)}"
    if callable(value):
        return target_label(value)
    return _ADDRESS.sub("", ascii(value))


def digest(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def tensor_digest(tensor: torch.Tensor) -> str:
    """Equal for tensors with equal bits. Empty for one that has no plain data."""
    opaque = tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided
    if opaque or isinstance(tensor, FakeTensor) or not tensor.numel():
        return ""
    with no_dispatch_modes():
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten().clone()
        return digest(flat.view(torch.uint8).numpy())


def code_digest(node: Node) -> str:
    """A digest that distinguishes two Python functions or two kernels with the same name."""
    if is_launch(node.target):
        kernel = read_launch(node.kwargs).kernel
        configs = [str(config) for config in getattr(kernel, "configs", ())]
        return digest(ascii((jit_function(kernel).src, configs)).encode())
    code = getattr(node.target, "__code__", None)
    if code is None or "." in target_label(node.target):
        return ""
    constants = [c for c in code.co_consts if isinstance(c, int | float | str)]
    return digest(code.co_code + ascii((constants, code.co_names)).encode())
