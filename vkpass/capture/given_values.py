"""Fake values for a graph that was given, whose own `meta` may be missing or about other inputs."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from vkpass.compat.core import FakeTensor, pytree
from vkpass.compat.fakes import detect_fake_mode, fake_mode_for, faking
from vkpass.compat.module_code import copy_with_code
from vkpass.compat.shapes import PrivateShapes, expression_of, shape_env_of, traced_values
from vkpass.compat.tracing import fake_inputs
from vkpass.ops.observing import traced_value
from vkpass.results import UsageError
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import is_strided


def declared_sizes(values: Sequence[Any]) -> list[torch.SymInt]:
    """The symbolic sizes among some traced values."""
    sizes = (size for value in values for size in _sizes(value))
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def _sizes(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, Tensor) else [value]


def input_fakes(
    inputs: Sequence[Any], traced: Mapping[int, Any], varying: Sequence[bool]
) -> tuple[Any, list[Any]]:
    """A fake mode and a fake of each input. `traced` has what the graph records about them.

    Sizes that the graph declares dynamic keep their symbols and ranges, in a copy of its ShapeEnv.
    """
    if declared := declared_sizes(list(traced.values())):
        shapes = PrivateShapes(declared[0], _hints(inputs, traced, declared[0]))
        mode = fake_mode_for(shapes)
        return mode, [_fake(v, traced.get(i), shapes, mode) for i, v in enumerate(inputs)]
    if any(varying) and any(isinstance(value, Tensor) for value in traced.values()):
        raise UsageError(
            "dynamic=True cannot apply to a graph that was traced with fixed sizes; "
            "export it with dynamic_shapes, and vkpass uses those"
        )
    tensors = {i: value for i, value in enumerate(inputs) if isinstance(value, Tensor)}
    mode, fakes = fake_inputs(list(tensors.values()), [varying[i] for i in tensors])
    by_position = dict(zip(tensors, fakes, strict=True))
    return mode, [by_position.get(i, value) for i, value in enumerate(inputs)]


def _hints(inputs: Sequence[Any], traced: Mapping[int, Any], size: torch.SymInt) -> dict[Any, int]:
    """The value that the inputs give each symbol. To torch a symbol is at least 2."""
    known = traced_values(shape_env_of(size))
    hints: dict[Any, int] = {}
    for position, value in traced.items():
        for symbolic, real in zip(_sizes(value), _sizes(inputs[position]), strict=False):
            free = expression_of(symbolic).free_symbols if declared_sizes([symbolic]) else set()
            if len(free) == 1 and free <= known.keys() and isinstance(real, int):
                (symbol,) = free
                with suppress(NotImplementedError):
                    roots = sympy.solve(expression_of(symbolic) - real, symbol)
                    hints.update((symbol, int(r)) for r in roots if r.is_Integer and r >= 2)
    return hints


def _fake(value: Any, traced: Any, shapes: PrivateShapes, mode: Any) -> Any:
    def own(size: Any) -> Any:
        return shapes.scalar(expression_of(size)) if isinstance(size, torch.SymInt) else size

    if not declared_sizes([traced]):
        return mode.from_tensor(value, static_shapes=True) if isinstance(value, Tensor) else value
    if not is_strided(value):
        return own(traced)
    order = sorted(range(value.dim()), key=lambda dim: -value.stride(dim))
    order = sorted(order) if value.is_contiguous() else order
    with faking(mode):
        sizes = list(map(own, traced.shape))
        fake = torch.empty_permuted(sizes, order, dtype=value.dtype, device=value.device)
    return fake.requires_grad_(value.requires_grad)


def record_values(module: GraphModule, mode: Any, *, add_guards: bool = False) -> None:
    """Compute each node's `meta["val"]` from those of the placeholders, where that is possible."""
    with faking(mode, add_guards=add_guards):
        _Propagation(module).run(*map(traced_value, placeholders(module)))


_UNKNOWN = object()


class _Propagation(Interpreter):
    def run_node(self, node: Node) -> Any:
        if node.op == "placeholder":
            value = super().run_node(node)
        else:
            node.meta.pop("example_value", None)
            node.meta.pop("val", None)
            if any(self.env[operand] is _UNKNOWN for operand in node.all_input_nodes):
                return _UNKNOWN
            try:
                value = super().run_node(node)
            except Exception:  # A real run says whether the graph is at fault.
                return _UNKNOWN
        if not isinstance(value, torch.nn.Module):
            node.meta["val"] = value = pytree.tree_map_only(Tensor, _as_fake, value)
        return value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A layer may store what it computes, so it has to be a copy."""
        layer = self.fetch_attr(target)
        if isinstance(layer, GraphModule) and not kwargs:
            return _Propagation(layer).run(*args)
        return copy_with_code(layer, copy.deepcopy, _as_fake)(*args, **kwargs)


def _as_fake(value: Any) -> Any:
    is_real = isinstance(value, Tensor) and not isinstance(value, FakeTensor)
    return detect_fake_mode().from_tensor(value, static_shapes=True) if is_real else value
