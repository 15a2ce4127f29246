"""The pass lowers attention to a kernel whose fake implementation says the result has the
query's strides, while the real kernel always allocates a packed result. With a transposed
query the recorded layout is false and code generated from it addresses the wrong elements
or fails its stride check. The fake must describe the packed layout."""

import torch

SOURCE = "https://github.com/vllm-project/vllm/pull/58182"
KIND = "metadata"
CONFIG = {}
DYNAMIC = False

Tensor = torch.Tensor


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All tensors are (tokens, heads, features)."""
    weights = torch.einsum("qhd,khd->hqk", q, k).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).contiguous()


reference = torch.library.custom_op("fake_strides::reference", _attention, mutates_args=())
like_query = torch.library.custom_op("fake_strides::like_query", _attention, mutates_args=())
packed = torch.library.custom_op("fake_strides::packed", _attention, mutates_args=())
reference.register_fake(lambda q, k, v: q.new_empty(q.shape))
like_query.register_fake(lambda q, k, v: torch.empty_like(q))
packed.register_fake(lambda q, k, v: q.new_empty(q.shape))
ops = torch.ops.fake_strides


def build():
    def model(q, k, v):
        return reference(q.transpose(0, 1), k, v)

    torch.manual_seed(0)
    return model, (torch.randn(4, 8, 16), torch.randn(8, 4, 16), torch.randn(8, 4, 16))


def build_benign():
    def model(q, k, v):
        return reference(q, k, v)

    torch.manual_seed(0)
    return model, (torch.randn(8, 4, 16), torch.randn(8, 4, 16), torch.randn(8, 4, 16))


def _lower(graph, kernel):
    for node in graph.find_nodes(op="call_function", target=ops.reference.default):
        with graph.inserting_before(node):
            lowered = graph.call_function(kernel, node.args)
        with node.meta["val"].fake_mode:
            lowered.meta["val"] = kernel(*(arg.meta["val"] for arg in node.args))
        node.replace_all_uses_with(lowered)
        graph.erase_node(node)


def faulty(graph):
    _lower(graph, ops.like_query.default)


def sound(graph):
    _lower(graph, ops.packed.default)


def witness():
    return build()
