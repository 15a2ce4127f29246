"""Tensors that a Dynamo graph holds as attributes, such as the state of a compiled optimizer.

They are compared like further inputs. Compiled code reaches them by identity, so for a check they
borrow the memory of a copy.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.fx import GraphModule

from vkpass.compat.tracing import lazy_module, tensor_untouched
from vkpass.values.snapshot import attribute, attribute_paths, copy_graph, snapshot
from vkpass.values.tensors import is_real


def held_by(module: GraphModule) -> dict[str, Tensor]:
    values = {path: attribute(module, path) for path in attribute_paths(module.graph)}
    return {path: value for path, value in values.items() if is_real(value)}


def as_inputs(module: GraphModule, held: Mapping[str, Tensor]) -> GraphModule:
    """A snapshot that takes these attributes after its own inputs."""
    graph = copy_graph(module.graph, sort=True)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):  # An exported graph reads its weights first.
        first.prepend(node)
    with graph.inserting_before(first):
        inputs = {path: graph.placeholder(f"held_{i}") for i, path in enumerate(held)}
    for node in graph.find_nodes(op="get_attr"):
        if twin := inputs.get(str(node.target)):
            twin.meta.update(node.meta)
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
    lifted = lazy_module({path: attribute(module, path) for path in attribute_paths(graph)}, graph)
    lifted.meta.update(module.meta)
    return snapshot(lifted)


@contextmanager
def backed_by(held: Sequence[Tensor], copies: Sequence[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor, copy in zip(held, copies, strict=True):
            stack.enter_context(tensor_untouched(tensor))
            tensor.data = copy.data
        yield
