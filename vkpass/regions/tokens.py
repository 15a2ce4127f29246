"""Run a subgraph on fewer tokens. Feature sizes stay, because rounding depends on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from vkpass.compat.core import pytree
from vkpass.compat.triton_nodes import is_launch
from vkpass.numeric.inputs.resizing import resized
from vkpass.ops.effects import bind, is_custom, is_operator
from vkpass.ops.wrappers import callee
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes, SymbolicLayout
from vkpass.values.tensors import is_strided, tensors_in

FEW_TOKENS = 16
_MANY_TOKENS = 64
_SIZE_ARGUMENTS = ("size", "shape")


def with_fewer_tokens(modules: Sequence[GraphModule], example: Example) -> tuple[Example, int]:
    """A smaller example of meta tensors, and the original token count, or 0 if nothing shrank.

    Sizes that are written into `modules` are edited in place.
    """
    if example.sizes and example.sizes.symbols:
        return _at_smaller_symbol(example, example.sizes)
    activations = [v for i, v in enumerate(example.values) if i not in example.weights]
    longest = [max(value.shape[:-1]) for value in tensors_in(activations) if value.dim() > 1]
    # A weight's gradient sums over the tokens, so another dimension may be the one to shrink.
    for tokens in sorted({size for size in longest if size >= _MANY_TOKENS}):
        if smaller := _with_fewer(tokens, modules, example):
            return smaller, tokens
    return example, 0


def _with_fewer(tokens: int, modules: Sequence[GraphModule], example: Example) -> Example | None:
    nodes = [node for module in modules for node in module.graph.nodes]
    if any(_may_depend_on(tokens, node) for node in nodes):
        return None
    symbol = sympy.Symbol("tokens")
    layouts = [
        None if position in example.weights else _in_terms_of(value, tokens, symbol)
        for position, value in enumerate(example.values)
    ]
    sizes = DynamicSizes(layouts, (symbol,), {symbol: tokens}, (), {})
    values = resized(replace(example, sizes=sizes), {symbol: FEW_TOKENS})
    shapes = _output_shapes(modules, example.values)
    saved = [(node, node.args, node.kwargs) for node in nodes]
    for node in nodes:
        _shrink_size_argument(node, tokens)
    if values and shapes and _shrank_with(tokens, shapes, _output_shapes(modules, values)):
        return replace(example, values=values)
    for node, args, kwargs in saved:
        node.args, node.kwargs = args, kwargs
    return None


def _at_smaller_symbol(example: Example, sizes: DynamicSizes) -> tuple[Example, int]:
    leading = {
        symbol
        for layout in sizes.inputs
        if isinstance(layout, SymbolicLayout)
        for size in layout.sizes[:-1]
        for symbol in size.free_symbols
    }
    widths = {s.sizes[-1] for s in sizes.inputs if isinstance(s, SymbolicLayout) and s.sizes[1:]}
    symbol = max(leading - widths, key=lambda s: (sizes.traced[s], str(s)), default=None)
    if symbol is not None and sizes.traced[symbol] >= _MANY_TOKENS:
        smaller = next(sizes.neighbours(symbol, [FEW_TOKENS]), None)
        if smaller and smaller[symbol] == FEW_TOKENS and (values := resized(example, smaller)):
            shrunk = replace(example, values=values, sizes=replace(sizes, traced=smaller))
            return shrunk, sizes.traced[symbol]
    return example, 0


def _may_depend_on(tokens: int, node: Node) -> bool:
    """True if the token count may be a constant in a call whose meaning is not known."""
    if is_launch(node.target):
        return True
    opaque = is_custom(callee(node)) or "as_strided" in str(node.target)
    numbers = pytree.tree_leaves((node.args, node.kwargs)) if opaque else ()
    return any(type(number) is int and number and number % tokens == 0 for number in numbers)


def _token_dim(sizes: Sequence[Any], tokens: int) -> int | None:
    dims = (d for d, size in enumerate(sizes) if type(size) is int and size and size % tokens == 0)
    return next(dims, None)


def _in_terms_of(value: Any, tokens: int, symbol: Any) -> SymbolicLayout | None:
    if not is_strided(value):
        return None
    indices = value.dim() == 1 and not value.is_floating_point()
    dim = _token_dim(value.shape if indices else value.shape[:-1], tokens)
    if dim is None:
        return None
    share = symbol / tokens
    span = value.shape[dim] * value.stride(dim)
    sizes = [size * (share if d == dim else sympy.S.One) for d, size in enumerate(value.shape)]
    steps = (*value.stride(), value.storage_offset())
    *strides, offset = (n * (share if span and n % span == 0 else sympy.S.One) for n in steps)
    return SymbolicLayout(tuple(sizes), tuple(strides), offset)


def _shrink_size_argument(node: Node, tokens: int) -> None:
    if not is_operator(node.target) or is_custom(node.target):
        return
    for position, (name, sizes) in enumerate(bind(node.target, node.args, node.kwargs).items()):
        if name in _SIZE_ARGUMENTS and isinstance(sizes, list | tuple):
            dim = _token_dim(sizes[:-1], tokens)
            fewer = [n // tokens * FEW_TOKENS if d == dim else n for d, n in enumerate(sizes)]
            if position < len(node.args):
                node.update_arg(position, fewer)
            else:
                node.update_kwarg(name, fewer)


def _output_shapes(modules: Sequence[GraphModule], values: Sequence[Any]) -> list[torch.Size]:
    """Empty if the graphs do not run at these sizes."""
    try:
        with torch.no_grad():
            results = [torch.fx.Interpreter(module).run(*values) for module in modules]
    except Exception:
        return []
    return [tensor.shape for tensor in tensors_in(results)]


def _shrank_with(tokens: int, shapes: list[torch.Size], smaller: list[torch.Size]) -> bool:
    """False if a result does not have one row for each token, as a sum over them does not."""
    return len(shapes) == len(smaller) and all(
        old[-1:] == new[-1:] and old.numel() * FEW_TOKENS == new.numel() * tokens
        for old, new in zip(shapes, smaller, strict=True)
    )
