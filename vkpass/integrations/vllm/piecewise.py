"""The stage at which vLLM runs its pass manager: after autograd, on each piece of a split graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule
from vllm.compilation.backends import split_graph

from vkpass.capture.capturing import Capture
from vkpass.capture.dynamo import PostGrad
from vkpass.ops.observing import traced_value
from vkpass.values.snapshot import placeholders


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
            for piece in pieces:
                if not piece.is_splitting_graph:
                    fakes = [traced_value(node) for node in placeholders(piece.graph)]
                    vars(whole)[piece.submod_name] = backend(piece.graph, fakes)
            return whole

        return super().compiling(capture, by_pieces)
