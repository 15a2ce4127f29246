"""The pass merges duplicate splits of one tensor so that later patterns see a single node.
It identifies a split by its source and section sizes and forgets the dimension, so a
column split is replaced by a row split. Splits along different dimensions must stay apart."""

import torch

SOURCE = "https://github.com/vllm-project/vllm/pull/57299"
KIND = "value"
CONFIG = {}
DYNAMIC = False

aten = torch.ops.aten


def _program(second_dim):
    def model(x):
        a, b = x.split([4, 4], dim=0)
        c, d = x.split([4, 4], dim=second_dim)
        return a + b, c * d

    torch.manual_seed(0)
    return model, (torch.randn(8, 8),)


def build():
    return _program(second_dim=1)


def build_benign():
    return _program(second_dim=0)


def _merge(graph, identity):
    first = {}
    for node in graph.find_nodes(op="call_function", target=aten.split_with_sizes.default):
        keeper = first.setdefault(identity(node), node)
        if keeper is not node:
            node.replace_all_uses_with(keeper)
            graph.erase_node(node)


def faulty(graph):
    _merge(graph, lambda node: (node.args[0], tuple(node.args[1])))


def sound(graph):
    def identity(node):
        source, sizes, *rest = node.args
        dim = rest[0] if rest else node.kwargs.get("dim", 0)
        return source, tuple(sizes), dim % source.meta["val"].dim()

    _merge(graph, identity)


def witness():
    return build()
