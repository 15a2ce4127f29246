"""Tracing two functions and proving one against the other."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from vkpass.prover import prove


def traced(function, *args, dynamic=False):
    return make_fx(function, tracing_mode="symbolic" if dynamic else "fake")(*args)


def attempt(before, after, *args, dynamic=False, **options):
    old, new = (traced(function, *args, dynamic=dynamic) for function in (before, after))
    return prove(old, new, inputs=args, **options)


def assert_proved(before, after, *args, **options):
    proof = attempt(before, after, *args, **options)
    assert proof.proved, proof.reason
    return proof


def assert_refused(before, after, *args, because, **options):
    proof = attempt(before, after, *args, **options)
    assert not proof.proved
    assert because in proof.reason
    return proof


def edited(module, edit):
    """A copy of `module` that `edit` has changed."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    edit(graph)
    return torch.fx.GraphModule(module, graph)


def calls(graph, target):
    return graph.find_nodes(op="call_function", target=target)


def bypassing(target):
    """The edit that replaces each call of `target` by its first argument."""

    def edit(graph):
        for node in calls(graph, target):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    return edit


def assumes(proof, *words):
    return any(all(word in line for word in words) for line in proof.assumptions)


def matrix(rows=4, columns=6, dtype=torch.float32):
    return torch.arange(rows * columns).reshape(rows, columns).to(dtype).clone()
