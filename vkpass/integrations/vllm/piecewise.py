"""The stage at which vLLM runs its pass manager: after autograd, on each piece of a split graph."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import SymInt, Tensor
from torch.fx import GraphModule, Node, map_arg
from vllm.compilation.backends import split_graph

from vkpass.capture.capturing import Capture, CapturedGraph
from vkpass.capture.dynamo import PostGrad
from vkpass.capture.editing import History
from vkpass.compat.core import pytree
from vkpass.ops.observing import traced_value
from vkpass.values.snapshot import CALLERS_OUTPUTS, placeholders, snapshot


def splitting_ops(config: Any) -> list[str]:
    compilation = config.compilation_config
    return [] if compilation.use_inductor_graph_partition else compilation.splitting_ops or []


@dataclass(frozen=True)
class Piecewise(PostGrad):
    """A piece takes activations as inputs and may overwrite them, which a whole graph hides."""

    splitting_ops: Sequence[str]

    def compiling(self, capture: Capture, backend: Any) -> AbstractContextManager[Any]:
        def by_pieces(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            whole, pieces = split_graph(module, list(self.splitting_ops))
            compiled: dict[Hashable, Callable[..., Any]] = {}
            eager = {piece.submod_name for piece in pieces if piece.is_splitting_graph}
            calls = {node.target: node for node in whole.graph.nodes if node.op == "call_module"}
            for piece in pieces:
                free = _read_only_by(eager, calls[piece.submod_name], piece.graph)
                if (key := (_structure(piece.graph), free)) not in compiled:  # vLLM reuses compiles
                    fakes = [traced_value(node) for node in placeholders(piece.graph)]
                    compile_ = (
                        partial(_left_as_it_is, capture) if piece.is_splitting_graph else backend
                    )
                    compiled[key] = compile_(piece.graph, fakes)
                    _mark_internal(capture.graphs[-1].history, free)
                vars(whole)[piece.submod_name] = compiled[key]
            return whole

        return super().compiling(capture, by_pieces)


def _read_only_by(eager: Collection[str], call: Node, piece: GraphModule) -> tuple[bool, ...]:
    """For each output of a piece, whether only ops that vLLM calls eagerly read it.

    Those get the strides that a tensor has. A compiled piece assumes the traced ones.
    """
    outputs = piece.graph.output_node().args[0]
    if not isinstance(outputs, tuple | list):
        return (all(user.target in eager for user in call.users),)
    readers = [(item.args[1], user.target) for item in call.users for user in item.users]
    return tuple(all(t in eager for at, t in readers if at == i) for i in range(len(outputs)))


def _mark_internal(history: History, free: Sequence[bool]) -> None:
    for edit in history.edits:
        output = edit.before.graph.output_node()
        if len(pytree.tree_leaves(output.args)) == len(free):  # or AOTAutograd has added outputs
            visible = output.meta.get(CALLERS_OUTPUTS)
            positions = range(len(free)) if visible is None else visible
            output.meta[CALLERS_OUTPUTS] = [i for i in positions if not free[i]]


def _left_as_it_is(capture: Capture, module: GraphModule, _: Any) -> Callable[..., Any]:
    """No pass gets this piece. It is still run as a graph, so that its state is compared."""
    copy = snapshot(module)
    capture.graphs.append(graph := CapturedGraph(History("between pieces", copy, copy, [], {})))
    return lambda *inputs: capture.run_graph(graph, inputs)


def _structure(module: GraphModule) -> str:
    """Equal for two pieces that differ only in names."""
    number = {node: i for i, node in enumerate(module.graph.nodes)}

    def described(node: Node) -> Any:
        if node.op != "placeholder":
            return node.target, map_arg((node.args, node.kwargs), lambda used: [number[used]])
        value = traced_value(node)
        if isinstance(value, Tensor):
            return value.dtype, value.shape, value.stride()
        return value if isinstance(value, SymInt) else type(value)

    return repr(list(map(described, number)))
