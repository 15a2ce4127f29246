"""Small graphs, and edits of them, for the differ's tests."""

import random

import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten


@torch.library.custom_op("differ_test::scale_into", mutates_args=["out"])
def scale_into(out: torch.Tensor, x: torch.Tensor, factor: float = 2.0) -> None:
    out.copy_(x * factor)


def traced(fn, *args, functional=False):
    args = args or [torch.ones(4, 4) for _ in range(fn.__code__.co_argcount)]
    if functional:
        from torch._subclasses.functional_tensor import dispatch_functionalize

        fn = dispatch_functionalize(fn)
    return make_fx(fn, tracing_mode="fake")(*args)


def shuffled(module, seed):
    """The same pure graph under other names, in another order."""
    rng, graph, copies = random.Random(seed), Graph(), {}
    nodes = list(module.graph.nodes)
    waiting = [node for node in nodes if node.op not in ("placeholder", "output")]
    order = [node for node in nodes if node.op == "placeholder"]
    while waiting:
        done = set(order)
        order.append(rng.choice([n for n in waiting if done.issuperset(n.all_input_nodes)]))
        waiting.remove(order[-1])
    for number, node in enumerate([*order, nodes[-1]]):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.get)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"n{number}")
    return GraphModule(module, graph)


def random_program(seed, size=25):
    """Few kinds of op, so that it is full of twins, and of dead code."""
    rng, graph = random.Random(seed), Graph()
    values = [graph.placeholder("x"), graph.placeholder("y")]
    for _ in range(size):
        op, operands = rng.choice(
            [(aten.neg.default, 1), (aten.sub.Tensor, 2), (aten.sin.default, 1), (None, 0)]
        )
        args = tuple(rng.choice(values) for _ in range(operands))
        values.append(graph.call_function(op or aten.ones.default, args or ([4],)))
    graph.output(tuple(rng.sample(values, 2)))
    return GraphModule({}, graph)
