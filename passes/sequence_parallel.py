"""Sequence parallelism: each rank adds the residual and takes the norm for its own tokens."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, Node

from vkpass.compat.distributed import group_named
from vkpass.passes.support import effects, layouts
from vkpass.passes.support.base import Pass
from vkpass.passes.support.builder import Builder
from vkpass.passes.support.effects import storages_of, value
from vkpass.passes.support.wrappers import Wrapped

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


@dataclass(frozen=True)
class SequenceParallel(Pass):
    """Rewrite norm(all_reduce(x), residual) as all_gather(norm(reduce_scatter(x), own rows)).

    The residual stays sharded from one such norm to the next. The pass assumes that the residual
    and the norm's weight are equal on all ranks, as they are in a tensor-parallel model.
    """

    def __call__(self, graph: Graph) -> None:
        norms = {node: norm for node in graph.nodes if (norm := _Norm.after_all_reduce(node))}
        if norms:
            rewriter = _Rewriter(Builder(graph), norms)
            for norm in norms.values():
                rewriter.shard(norm)
            rewriter.build.refresh()


@dataclass
class _Norm:
    """A call of `fused_add_rms_norm`, in place or functional, whose input is an all-reduce."""

    node: Node
    wait: Node
    all_reduce: Node

    @classmethod
    def after_all_reduce(cls, node: Node) -> "_Norm | None":
        op = effects.op_of(node)
        if op is None or str(op.overloadpacket) != "vkpass.fused_add_rms_norm":
            return None
        if node.target is not op and not ((call := Wrapped.read(node)) and call.is_plain()):
            return None
        wait, residual, weight = (_arguments(node)[n] for n in ("input", "residual", "weight"))
        if wait.target is not c10d.wait_tensor.default or wait in (residual, weight):
            return None
        reduce, x = wait.args[0], value(wait)
        is_private = len(reduce.users) == 1 and min(wait.users) is node
        is_private &= node.target is op or len(wait.users) == 1
        is_rowwise = x.dim() == 2 and value(weight).dim() == 1
        fits = is_rowwise and layouts.same_strides(x, value(residual))
        # A reduce-scatter may read its input as late as the wait, where an all-reduce copies it.
        is_summed = reduce.target is c10d.all_reduce.default and _waits_in_time(reduce, wait)
        return cls(node, wait, reduce) if is_summed and is_private and fits else None

    @property
    def group(self) -> Any:
        return self.all_reduce.args[2]

    def reads_as_residual(self, node: Node) -> bool:
        roles = [name for name, given in _arguments(self.node).items() if given is node]
        return roles == ["residual"]

    def holders(self, name: str) -> list[Node]:
        """The nodes that hold the new value of a written argument."""
        if call := Wrapped.read(self.node):
            return call.results().get(call.mutable[name].path, [])
        return [_arguments(self.node)[name]]


def _arguments(node: Node) -> dict[str, Any]:
    if call := Wrapped.read(node):
        return call.arguments(lambda argument: call.operands[argument.path])
    return effects.named_arguments(node)


def _waits_in_time(start: Node, wait: Node) -> bool:
    node = start.next
    while node is not wait and effects.is_understood(node) and not effects.written(node):
        node = node.next
    return node is wait


class _Rewriter:
    def __init__(self, build: Builder, norms: dict[Node, _Norm]) -> None:
        self.build, self.norms = build, norms
        self.shards: dict[Node, Node] = {}
        """The rank's own rows of each residual that stays sharded."""

    def shard(self, norm: _Norm) -> None:
        build, group = self.build, group_named(norm.group)
        size, residual = group.size(), _arguments(norm.node)["residual"]
        holders = {name: norm.holders(name) for name in ("input", "residual")}
        readers = {n: [u for u in n.users if norm.node < u] for ns in holders.values() for n in ns}
        stays = {node for node in holders["residual"] if self._may_stay_sharded(norm, node)}
        with build.before(norm.all_reduce):
            partial, reduction = norm.all_reduce.all_input_nodes[0], norm.all_reduce.args[1]
            tokens = build.sizes(partial)[0]
            rows = build.arithmetic(operator.add, tokens, size - 1)
            rows = build.arithmetic(operator.floordiv, rows, size)
            padding = build.arithmetic(operator.mul, rows, size)
            padding = build.arithmetic(operator.sub, padding, tokens)
            scatter = self._padded(partial, padding), reduction, size, norm.group
            started = build.call(c10d.reduce_scatter_tensor.default, *scatter)
        with build.before(norm.wait):
            x = build.call(c10d.wait_tensor.default, started)
        with build.before(norm.node):
            if (own := self.shards.pop(residual, None)) is None:
                first = build.arithmetic(operator.mul, rows, dist.get_rank(group))
                own = build.call(
                    aten.narrow.default, self._padded(residual, padding), 0, first, rows
                )
                own = build.call(aten.clone.default, own)
        norm.node.replace_input_with(norm.wait, x)
        norm.node.replace_input_with(residual, own)
        for node in (norm.node, *norm.node.users):
            node.meta["val"] = build.infer(node.target, *node.args, **node.kwargs)
        for name, operand in ("input", x), ("residual", own):
            for holder in holders[name]:
                is_in_place = holder < norm.node
                shard = operand if is_in_place else holder
                if holder in stays:
                    self.shards[holder] = shard
                    continue
                with build.before(max(holder, norm.node).next, like=norm.node):
                    whole = self._gathered(shard, norm.group, padding)
                    if holder is residual:  # The caller or a view may see this write.
                        build.call(aten.copy_.default, residual, whole)
                        continue
                for reader in readers[holder]:
                    reader.replace_input_with(holder, whole)
        build.graph.erase_node(norm.wait)
        build.graph.erase_node(norm.all_reduce)

    def _may_stay_sharded(self, norm: _Norm, residual: Node) -> bool:
        """True if only later norms of the same group read it, and nothing shares its memory."""
        later = [self.norms.get(user) for user in residual.users if norm.node < user]
        if not all(n and n.group == norm.group and n.reads_as_residual(residual) for n in later):
            return False
        if norm.node < residual:
            return len(later) <= 1
        if residual in self.shards:
            return True
        is_new = residual.op == "call_function" and effects.is_understood(residual)
        others = [*residual.all_input_nodes, *residual.users]
        return is_new and storages_of([residual]).isdisjoint(storages_of(others))

    def _padded(self, tensor: Node, rows: Any) -> Node:
        """The tokens may not divide among the ranks. A negative number of rows is cut off."""
        if rows != 0:
            tensor = self.build.call(aten.constant_pad_nd.default, tensor, [0, 0, 0, rows])
        is_dense = layouts.equal(value(tensor).stride(), (value(tensor).shape[1], 1))
        contiguous = {"memory_format": torch.contiguous_format}
        return tensor if is_dense else self.build.call(aten.clone.default, tensor, **contiguous)

    def _gathered(self, shard: Node, group: str, padding: Any) -> Node:
        size, call = group_named(group).size(), self.build.call
        whole = call(c10d.all_gather_into_tensor.default, shard, size, group)
        whole = call(c10d.wait_tensor.default, whole)
        return self._padded(whole, self.build.arithmetic(operator.sub, 0, padding))
