"""Ops and Python calls that are made of basic collectives, traced down to those.

Each meaning is ordinary code for one rank. So is a user's meaning, from `references`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat import distributed, vllm_groups
from vkpass.compat.core import WITH_EFFECTS, HigherOrderOperator, pytree, schema_of
from vkpass.compat.dispatch import call_kernel, dense_kernel, is_written_in_python
from vkpass.compat.inductor import generalized_scatters
from vkpass.compat.tracing import trace_in_place
from vkpass.compat.triton_nodes import is_launch
from vkpass.judging.effects import operators
from vkpass.ops import wrappers
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import bind, is_collective, is_custom, is_operator
from vkpass.ops.functions import ARITHMETIC
from vkpass.ops.ordering import may_communicate
from vkpass.ranks.builder import shape_of
from vkpass.ranks.calls import qualified
from vkpass.ranks.simulation import Rank
from vkpass.results import Undecidable, brief

c10d = torch.ops._c10d_functional

_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _size(group: Any) -> int:
    return (distributed.group_named(group) if isinstance(group, str) else group).size()


def _all_reduce(tensor: Tensor, reduction: str, group: str) -> Tensor:
    return c10d.wait_tensor(c10d.all_reduce(tensor, reduction, group))


def _all_gather(tensor: Tensor, dim: int, group: str) -> Tensor:
    parts = c10d.wait_tensor(c10d.all_gather_into_tensor(tensor[None], _size(group), group))
    return torch.cat(parts.unbind(), dim)


def _reduce_scatter(tensor: Tensor, dim: int, group: str, reduction: str = "sum") -> Tensor:
    started = c10d.reduce_scatter_tensor(tensor.movedim(dim, 0), reduction, _size(group), group)
    return c10d.wait_tensor(started).movedim(0, dim).contiguous()


def _shard_dim_alltoall(tensor: Tensor, gather_dim: int, shard_dim: int, group: Any) -> Tensor:
    rank = (distributed.group_named(group) if isinstance(group, str) else group).rank()
    whole, dim = _all_gather(tensor, gather_dim, group), shard_dim % tensor.dim()
    return whole.unflatten(dim, (_size(group), -1)).select(dim, rank).contiguous()


def _vllm(name: str, world_size: int | None = None) -> str:
    """The group in torch behind one of vLLM's names. With no vLLM set up, "tp" is all ranks."""
    world: Any = dist.group.WORLD
    default = world.group_name if name.partition(":")[0] == "tp" else name
    group = vllm_groups.torch_name(name) or default
    if world_size not in (None, _size(group)):
        raise ValueError(f"world_size is {world_size}, but the group has {_size(group)} ranks")
    return group


def _reduce_into(tensor: Tensor, reduction: str, group: str, out: Tensor | None = None) -> Tensor:
    return (tensor if out is None else out).copy_(_all_reduce(tensor, reduction, group))


def _reduce_through(buffer: Tensor, tensor: Tensor, reduction: str, group: str) -> Tensor:
    return _all_reduce(buffer.copy_(tensor), reduction, group)


_PRODUCTS = """
    fused_all_gather_matmul fused_all_gather_scaled_matmul
    fused_matmul_reduce_scatter fused_scaled_matmul_reduce_scatter
"""

COMPOSITES: dict[str | None, Callable[..., Any]] = {
    "_dtensor::shard_dim_alltoall": _shard_dim_alltoall,
    "vllm::all_reduce": lambda x, group: _all_reduce(x, "sum", _vllm(group)),
    "vllm::all_gather": lambda x, dim, size, group: _all_gather(x, dim, _vllm(group, size)),
    "vllm::reduce_scatter": lambda x, dim, size, group: _reduce_scatter(x, dim, _vllm(group, size)),
    "vllm::patched_fused_scaled_matmul_reduce_scatter": distributed.symmetric_fallback(
        "fused_scaled_matmul_reduce_scatter"
    ),
    **{f"symm_mem::{name}": distributed.symmetric_fallback(name) for name in _PRODUCTS.split()},
    "symm_mem::one_shot_all_reduce": _all_reduce,
    "symm_mem::one_shot_all_reduce_out": _reduce_into,
    "symm_mem::one_shot_all_reduce_copy": _reduce_through,
    "symm_mem::one_shot_all_reduce_copy_out": lambda *a: a[-1].copy_(_reduce_through(*a[:-1])),
    "symm_mem::two_shot_all_reduce_": _reduce_into,
    "symm_mem::multimem_all_reduce_": _reduce_into,
    "symm_mem::multimem_one_shot_all_reduce": _all_reduce,
    "symm_mem::multimem_one_shot_all_reduce_out": _reduce_into,
    "symm_mem::multimem_all_gather_out": lambda x, group, out: out.copy_(
        _all_gather(x, 0, group).view_as(out)
    ),
    "symm_mem::_low_contention_all_gather": lambda x, group: _all_gather(x, 0, group),
    "symm_mem::_low_contention_reduce_scatter": lambda x, how, g: _reduce_scatter(x, 0, g, how),
}
"""Each takes the arguments of its op by position."""


@dataclass
class Expansion:
    module: GraphModule
    inputs: list[Any]
    structure: Any
    """The structure of the result, whose leaves `module` returns."""
    fused: str | None = None
    """The op, if it has a protocol of its own, so that it can meet only the same op."""


@dataclass
class Expander:
    """Traces calls as one rank would make them. Use it inside `faking`."""

    rank: Rank
    declarations: Declarations
    _may_use_a_group: dict[Any, bool] = field(default_factory=dict)
    _local: set[Any] = field(default_factory=set)
    """The calls that were found to use no process group."""

    def expand(self, node: Node, target: Any, args: Any, kwargs: Any) -> Expansion | None:
        """None if the call can stay as it is. Raises `Undecidable` if it has no meaning."""
        if is_operator(target):
            return self._operator(target, args, kwargs) if is_custom(target) else None
        op: Any = wrappers.wrapped_op(node) if isinstance(target, HigherOrderOperator) else None
        if target is WITH_EFFECTS and is_operator(op) and self._may_expand(op):
            return self._if_needed(op, lambda token, _, *a, **k: (token, op(*a, **k)), args, kwargs)
        if wrappers.is_functionalized(target) and is_operator(op) and self._may_expand(op):
            keywords = {**kwargs, **wrappers.clone_keywords(node)}
            return self._if_needed(op, dense_kernel(target), args, keywords)
        stays = isinstance(target, HigherOrderOperator) or is_launch(target)
        if stays or target in ARITHMETIC or target in generalized_scatters():
            return None
        return self.traced(target, args, kwargs)

    def traced(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Expansion:
        leaves, given = pytree.tree_flatten((args, kwargs))
        fakes = [leaf.meta["val"] if isinstance(leaf, Node) else leaf for leaf in leaves]
        positions = [i for i, fake in enumerate(fakes) if isinstance(fake, _TRACED)]
        positions = list({id(fakes[i]): i for i in positions}.values())  # a tracer follows objects
        structures = []

        def flat(*_: Any) -> list[Any]:
            args, kwargs = pytree.tree_unflatten(fakes, given)
            results, structure = pytree.tree_flatten(function(*args, **kwargs))
            structures.append(structure)
            return [None if isinstance(r, torch.ScriptObject) else r for r in results]

        with self.rank.active():
            module = trace_in_place(flat, [fakes[i] for i in positions])
        return Expansion(module, [leaves[i] for i in positions], structures[0])

    def _may_expand(self, op: Any) -> bool:
        if is_custom(op) and op not in self._may_use_a_group:
            with self.rank.active():
                has_reference = self.declarations.reference_for(op) is not None
                self._may_use_a_group[op] = has_reference or may_communicate(op)
        return self._may_use_a_group.get(op, False)

    def _operator(self, op: Any, args: Any, kwargs: Any) -> Expansion | None:
        if not self._may_expand(op):
            return None
        if self.declarations.reference_for(op) is None and qualified(op) in COMPOSITES:
            expansion = self.traced(partial(_by_position, op), args, kwargs)
            expansion.fused = str(op) if op.namespace != "vllm" else None
            return expansion
        return self._if_needed(op, op, args, kwargs)

    def _if_needed(self, op: Any, call: Any, args: Any, kwargs: Any) -> Expansion | None:
        """Trace `call`, which calls `op`, if the op uses a process group with such arguments."""
        key = op, call is op, repr(map_arg((args, kwargs), _sizes_and_dtype))
        expansion = None if key in self._local else self._if_it_uses_a_group(op, call, args, kwargs)
        if expansion is None:
            self._local.add(key)
        return expansion

    def _if_it_uses_a_group(self, op: Any, call: Any, args: Any, kwargs: Any) -> Expansion | None:
        meaning = self.declarations.reference_for(op)
        if meaning is None and is_written_in_python(op):
            meaning = partial(_kernel, op)
        known = qualified(op) in COMPOSITES or op.namespace.endswith(("c10d", "c10d_functional"))
        if call is not op and known:
            return self.traced(call, args, kwargs)
        if call is not op:  # The wrapper is traced away, and the op is then met by itself.
            bare = self.traced(call, args, kwargs)
            inner = next(n for n in bare.module.graph.nodes if n.target is op)
            return bare if self._if_needed(op, op, inner.args, inner.kwargs) else None
        advice = f"give its meaning in references={{{op}: function}}"
        uses: Sequence[None] = ()
        try:
            with distributed.group_use_noted() as noted:

                def watched(*args: Any, **kwargs: Any) -> Any:
                    nonlocal uses
                    noted.clear()
                    try:
                        return meaning(*args, **kwargs) if meaning else None
                    finally:
                        uses = noted[:]

                expansion = self.traced(watched, args, kwargs)
        except Exception as error:
            if uses or is_collective(op):
                raise Undecidable(f"{op} cannot be traced ({brief(error)}); {advice}") from None
        else:
            if meaning is None and is_collective(op):
                raise Undecidable(f"{op} is a collective that vkpass does not know; {advice}")
            if uses or any(map(is_collective, {op, *operators(expansion.module)})):
                return expansion
        return None


def _sizes_and_dtype(node: Node) -> Any:
    value = node.meta.get("val")
    return (shape_of(value), value.dtype) if isinstance(value, Tensor) else type(value)


def _by_position(op: Any, *args: Any, **kwargs: Any) -> Any:
    bound, parameters = bind(op, args, kwargs), schema_of(op).arguments
    keywords = {p.name: bound.pop(p.name) for p in parameters if p.kwarg_only}
    return COMPOSITES[qualified(op)](*bound.values(), **keywords)


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = (leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    device = next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))
    return call_kernel(op, device, args, kwargs)
