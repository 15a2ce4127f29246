"""Random programs as models have them: windows, convolutions, Python indexing and guarded writes.

Each is proved with real, meta or dynamic inputs. It is then called as a module on real tensors, at
several sizes if it is dynamic, and with a check that passes and one that fails.
"""

import operator
import random

import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from tests.prover import programs
from vkpass.prover import prove

aten = torch.ops.aten

ROWS, OTHER_ROWS = 5, (2, 3, 9, 20)


def make_inputs(channels_last, dtype, rows=ROWS, passes=True):
    """Whole numbers keep a convolution exact in either memory format."""
    generator = torch.Generator().manual_seed(rows)
    x, weight = (
        torch.randint(-3, 4, shape, generator=generator).float()
        for shape in ((rows, 4, 3, 3), (4, 4, 1, 1))
    )
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    return [x, weight, torch.zeros(x.shape, dtype=dtype), torch.tensor(passes)]


def window(rng, call, x, weight):
    bound = rng.choice([3, 8, 16])
    kind = rng.randrange(4)
    if kind == 0:
        return call(operator.getitem, call(aten.split.Tensor, x, bound), 0)
    return call(
        aten.slice.Tensor, x, 0, *[(-bound, None), (None, bound), (-bound, bound)][kind - 1]
    )


def convolve(rng, call, x, weight):
    return call(aten.convolution.default, x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)


def pack(rng, call, x, weight):
    return call(aten.clone.default, x, memory_format=torch.contiguous_format)


def compute(rng, call, x, weight):
    return call(rng.choice([aten.gelu.default, aten.neg.default, aten.relu.default]), x)


def generate(rng, python_indexing):
    graph = Graph()
    x, weight, cache, passes = map(graph.placeholder, ("x", "weight", "cache", "passes"))

    def call(target, *args, **kwargs):
        return graph.call_function(target, args, kwargs)

    if rng.random() < 0.4:
        call(aten._assert_async.default, passes)
        call(aten.copy_.default, cache, compute(rng, call, x, weight))
    for step in rng.choices([window, convolve, pack, compute], (2, 2, 2, 1), k=rng.randint(1, 3)):
        x = step(rng, call, x, weight)
    if python_indexing:
        x = call(operator.getitem, x, rng.choice([list, tuple])([0, rng.randrange(2)]))
    elif rng.random() < 0.5:
        x = call(aten.view.default, x, [-1])
    graph.output((call(aten.clone.default, x, memory_format=torch.contiguous_format),))
    return GraphModule({}, graph)


def take_whole(rng, graph):
    """Replace the first piece of a split by the tensor that was split."""
    pieces = graph.find_nodes(op="call_function", target=operator.getitem)
    piece = rng.choice([node for node in pieces if node.args[0].target is aten.split.Tensor])
    piece.replace_all_uses_with(piece.args[0].args[0])


def retype(rng, graph):
    """Turn a list into a tuple, or the reverse."""
    node, position = rng.choice(
        [
            (node, position)
            for node in graph.nodes
            for position, argument in enumerate(node.args)
            if node.op == "call_function" and isinstance(argument, list | tuple)
        ]
    )
    old = node.args[position]
    node.update_arg(position, tuple(old) if isinstance(old, list) else list(old))


def write_straight_out(rng, graph):
    copy = rng.choice(graph.find_nodes(op="call_function", target=aten.copy_.default))
    buffer, source = copy.args
    out = getattr(getattr(source.target, "overloadpacket", None), "out", None)
    if out is not None:
        copy.target, copy.args, copy.kwargs = out, source.args, {"out": buffer}


def sink_check(rng, graph):
    checks = graph.find_nodes(op="call_function", target=aten._assert_async.default)
    graph.output_node().prepend(rng.choice(checks))


def edit_code(rng, graph):
    name = graph.find_nodes(op="placeholder")[0].name
    graph.on_generate_code(lambda _: lambda body: [f"{name} = {name} + 1\n", *body])


MUTATIONS = [
    *[programs.bypass] * 3,
    programs.move,
    take_whole,
    retype,
    write_straight_out,
    sink_check,
    edit_code,
]


def behaviour(module, inputs):
    """The result, or None if the call raises, and the cache after the call."""
    try:
        (result,) = module.forward(*inputs)  # `__call__` would print each error
    except Exception:
        result = None
    return result, inputs[2]


def _close(left, right):
    return left.shape == right.shape and torch.allclose(left, right, rtol=1e-4, atol=1e-4)


def is_equal(before, after, layout, sizes):
    """Whether real runs agree wherever `before` runs. None if it does not run at its own size."""
    for rows in sizes:
        (old, old_cache), (new, new_cache) = (
            behaviour(module, make_inputs(*layout, rows)) for module in (before, after)
        )
        if old is None and rows == ROWS:
            return None
        if old is not None and not (
            isinstance(new, torch.Tensor) and _close(old, new) and _close(old_cache, new_cache)
        ):
            return False
    old_cache, new_cache = (
        behaviour(module, make_inputs(*layout, passes=False))[1] for module in (before, after)
    )
    return _close(old_cache, new_cache) or not new_cache.any()


def try_program(seed, mutants, tally):
    rng = random.Random(seed)
    mode = ("real", "meta", "dynamic")[seed % 3]
    layout = rng.random() < 0.6, rng.choice([torch.float32, torch.bfloat16])
    before, inputs = generate(rng, mode == "real"), make_inputs(*layout)
    if behaviour(before, make_inputs(*layout))[0] is None:
        return
    if mode == "dynamic":
        before = make_fx(before, tracing_mode="symbolic")(*inputs)
    elif mode == "meta":
        inputs = [torch.empty_like(tensor, device="meta") for tensor in inputs]
    sizes = (ROWS, *OTHER_ROWS) if mode == "dynamic" else (ROWS,)
    for _ in range(mutants):
        graph, edits = programs.mutant_of(rng, before.graph, MUTATIONS)
        after = GraphModule({}, graph)
        equal = is_equal(before, after, layout, sizes)
        proved = prove(before, after, inputs=inputs).proved
        tally.count("mutant", proved, equal, (seed, mode, edits, before.code, after.code))
