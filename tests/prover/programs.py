"""Random programs of views and writes, mutants of them, and a real run to judge proofs by.

The tests take a quick slice of these, and tools/prover_mutants.py takes many.
"""

import functools
import itertools
import operator
import random
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from vkpass.compat import require
from vkpass.compat.core import CLONED_ARGUMENTS_KEY, storage_id
from vkpass.prover import prove

aten = torch.ops.aten
library = torch.library.Library("prover_programs", "FRAGMENT")


def define(schema, kernel, fake=None):
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    if fake:
        torch.library.register_fake(f"prover_programs::{name}", fake, lib=library)
    return getattr(torch.ops.prover_programs, name).default


def _layout_number(tensor):
    """The ops below show in their results what a careless kernel would depend on."""
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return (sum(i * step for i, step in enumerate(steps, 1)) + tensor.storage_offset()) % 7


def _bump(x):
    x.add_(1 + _layout_number(x))


def _rotate(out, rows):
    for i in range(len(rows)):
        out[i] = rows[i - 1].clone() + 1


def _exchange(a, b):
    a.add_(b.sum())
    b.sub_(a.amax())


def _fill_first(out, x):
    out[0] = x[0].clone()


bump = define("bump(Tensor(a!) x) -> ()", _bump)
rotate = define("rotate(Tensor(a!) out, Tensor rows) -> ()", _rotate)
exchange = define("exchange(Tensor(a!) a, Tensor(b!) b) -> ()", _exchange)
fill_first = define("fill_first(Tensor(a!) out, Tensor x) -> ()", _fill_first)
peek = define(
    "peek(Tensor x) -> Tensor",
    lambda x: (x + _layout_number(x)).contiguous(),
    lambda x: x.new_empty(x.shape),
)

# Each input is a view of a buffer of 64 elements: (buffer, shape, strides, offset).
LAYOUTS = [
    ((4, 6), (6, 1), 0),
    ((4, 6), (6, 1), 0),
    ((4, 4), (4, 1), 0),
    ((4, 6), (1, 4), 0),
    ((4, 6), (8, 1), 2),
    ((2, 3, 4), (12, 4, 1), 0),
    ((12,), (1,), 0),
    ((6,), (2,), 4),
]


def make_inputs(layouts, seed):
    generator = torch.Generator().manual_seed(seed)
    buffers = [torch.randint(-40, 40, (64,), generator=generator).float() for _ in layouts]
    return buffers, [buffers[buffer].as_strided(*view) for buffer, *view in layouts]


class Builder:
    """Grows a graph while running it, so that every step is known to be valid."""

    def __init__(self, rng, layouts):
        self.rng, self.graph, self.values = rng, Graph(), {}
        for i, tensor in enumerate(make_inputs(layouts, 0)[1]):
            node = self.graph.placeholder(f"x{i}")
            self.values[node] = tensor

    def emit(self, op, *args, **kwargs):
        value = op(*map_arg(args, self.values.get), **kwargs)
        node = self.graph.call_function(op, args, kwargs)
        if value is not None:
            self.values[node] = value
        return node

    def pick(self, shape=None):
        """A tensor node, more often a recent one."""
        nodes = [
            node
            for node, value in self.values.items()
            if isinstance(value, torch.Tensor) and shape in (None, value.shape)
        ]
        return self.rng.choices(nodes, range(2, len(nodes) + 2))[0]

    def view(self, x):
        rng, value = self.rng, self.values[x]
        dim = rng.randrange(value.dim())
        size = value.shape[dim]
        start = rng.randrange(size)
        cut = (aten.slice.Tensor, dim, start, rng.randint(start + 1, size), rng.choice([1, 1, 2]))
        factor = rng.choice([2, 3, 4])
        options = [
            cut,
            cut,
            cut,
            (aten.transpose.int, dim, rng.randrange(value.dim())),
            (aten.permute.default, rng.sample(range(value.dim()), value.dim())),
            (aten.view.default, [-1]),
            (aten.view.default, [factor, -1]),
            (aten.unsqueeze.default, dim),
            (aten.alias.default,),
            (aten.split.Tensor, 2, dim),
        ]
        if value.dim() > 1:
            options += [(aten.select.int, dim, start), (aten.diagonal.default, 0, 0, 1)]
        op, *args = rng.choice(options)
        node = self.emit(op, x, *args)
        if op is aten.split.Tensor:
            return self.emit(operator.getitem, node, rng.randrange(len(self.values[node])))
        return node

    def compute(self, x):
        rng, value = self.rng, self.values[x]
        other = self.pick(value.shape)
        op, *args = rng.choice(
            [
                (aten.add.Tensor, other),
                (aten.sub.Tensor, other),
                (aten.mul.Tensor, rng.choice([1, 2, 3])),
                (aten.neg.default,),
                (aten.clone.default,),
                (aten.clone.default,),
                (aten.flip.default, [0]),
                (aten.cumsum.default, 0),
                (aten.zeros_like.default,),
                (aten.rand_like.default,),
                (peek,),
            ]
        )
        node = self.emit(op, x, *args)
        if op is aten.rand_like.default:  # whole numbers keep every sum exact
            scaled = self.emit(aten.mul.Tensor, node, 64)
            del self.values[node]
            self.emit(aten.floor.default, scaled)
            del self.values[scaled]

    def rearrange(self, x):
        """Copies and views that only the last step of a chain may write to."""
        value, kind = self.values[x], self.rng.randrange(4)
        if kind == 0:
            self.emit(aten.clone.default, x, memory_format=torch.contiguous_format)
        elif kind == 1:
            wide = self.emit(aten.expand.default, x, [2, *value.shape])
            self.emit(aten.add.Tensor, wide, 1)
            del self.values[wide]
        elif kind == 2:
            bits = self.emit(aten.view.dtype, x, torch.int32)
            self.emit(aten.view.dtype, bits, torch.float32)
            del self.values[bits]
        else:
            out = self.emit(aten.empty_like.default, x)
            self.emit(aten.copy_.default, out, x)

    def write(self, x):
        rng, value = self.rng, self.values[x]
        if rng.random() < 0.5:
            x = self.view(x)
            value = self.values[x]
        other = self.pick(value.shape)
        if storage_id(self.values[other]) == storage_id(value):
            # What an op does with overlapping operands is its own affair. Mutants get there.
            other = self.emit(aten.clone.default, other)
        op, *args = rng.choice(
            [
                (aten.add_.Tensor, other),
                (aten.add_.Tensor, 1),
                (aten.mul_.Tensor, 2),
                (aten.neg_.default,),
                (aten.fill_.Scalar, rng.randrange(3)),
                (aten.copy_.default, other),
                (aten.copy_.default, other),
                (bump,),
                (rotate, other),
                (exchange, other),
                (fill_first, other),
            ]
        )
        self.emit(op, x, *args)


def generate(rng):
    """A graph with writes, and the layouts of its inputs. Some inputs share a buffer."""
    layouts = [(i, *rng.choice(LAYOUTS)) for i in range(rng.randint(1, 3))]
    builder = Builder(rng, layouts)
    steps = [builder.view, builder.compute, builder.rearrange, builder.write]
    for step in rng.choices(steps, (3, 3, 1, 4), k=rng.randint(3, 12)):
        try:
            step(builder.pick())
        except RuntimeError:  # a view that these strides do not allow
            continue
    builder.graph.output(tuple(builder.pick() for _ in range(rng.randint(1, 3))))
    return builder.graph, layouts


_DENSE = {
    require(f"torch._higher_order_ops.auto_functionalize:{name}"): require(
        f"torch._higher_order_ops.auto_functionalize:{name}_dense"
    )
    for name in ("auto_functionalized", "auto_functionalized_v2")
}


def execute(graph, inputs, poison=None):
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if any(values[operand] is None for operand in node.all_input_nodes):
            raise TypeError("None in place of a tensor, which some kernels would crash on")
        if node.op == "output":
            return args[0]
        if node.target in _DENSE:
            cloned = node.meta.get(CLONED_ARGUMENTS_KEY)
            values[node] = _DENSE[node.target](*args, cloned, **kwargs)
        elif node.op == "call_function":
            values[node] = node.target(*args, **kwargs)
            if poison is not None and node.target is aten.empty_like.default:
                values[node].fill_(poison)


def functionalized(graph, layouts, v2):
    """The graph after torch's own functionalization, with its writes to inputs at the end."""
    functional = require("torch._subclasses.functional_tensor")
    real = make_inputs(layouts, 0)[1]
    examples = execute(graph, real)

    def run(*inputs):
        with functional.FunctionalTensorMode():
            wrapped = [functional.FunctionalTensor.to_functional(x) for x in inputs]
            outputs = [x.from_functional() for x in execute(graph, wrapped)]
            finals = [x.from_functional() for x in wrapped]
        for x, final in zip(inputs, finals, strict=True):
            if final is not x:
                x.copy_(final)
        # As AOTAutograd does, an output that views an input is made again from that input.
        owners = {storage_id(example): x for example, x in zip(real, inputs, strict=True)}
        return tuple(
            output
            if storage_id(example) not in owners
            else owners[storage_id(example)].as_strided(
                example.shape, example.stride(), example.storage_offset()
            )
            for output, example in zip(outputs, examples, strict=True)
        )

    with require("torch._inductor.config").patch(enable_auto_functionalized_v2=v2):
        return make_fx(run)(*make_inputs(layouts, 0)[1]).graph


def behaviour(graph, layouts, seed, poison):
    """What a caller sees of a real run, or None if it raises."""
    buffers, inputs = make_inputs(layouts, seed)
    torch.default_generator.manual_seed(seed)
    try:
        outputs = execute(graph, inputs, poison)
    except Exception:
        return None
    homes = {storage_id(buffer): (i, 0) for i, buffer in enumerate(buffers)}
    seen = []
    for i, output in enumerate(outputs):
        if not isinstance(output, torch.Tensor):
            return None
        home, start = homes.setdefault(storage_id(output), (-1 - i, output.storage_offset()))
        steps = [s for n, s in zip(output.shape, output.stride(), strict=True) if n > 1]
        place = (home, output.storage_offset() - start, steps) if output.numel() else None
        seen.append((output.shape, output.dtype, place, repr(output.tolist())))
    return seen, repr([buffer.tolist() for buffer in buffers]), torch.rand(1).item()


expected_behaviour = functools.lru_cache(16)(behaviour)


def _calls(graph):
    return [node for node in graph.nodes if node.op == "call_function"]


def _earlier(graph, node):
    return list(itertools.takewhile(lambda other: other is not node, graph.nodes))


def bypass(rng, graph):
    """Replace a node by one of its operands, as the removal of a no-op does."""
    node = rng.choice(_calls(graph))
    node.replace_all_uses_with(rng.choice(node.all_input_nodes))
    graph.erase_node(node)


def drop(rng, graph):
    graph.erase_node(rng.choice([node for node in _calls(graph) if not node.users]))


def move(rng, graph):
    node = rng.choice(_calls(graph))
    earlier = _earlier(graph, node)
    first = 1 + max(i for i, n in enumerate(earlier) if n in node.all_input_nodes or not n.args)
    rng.choice(earlier[first:]).prepend(node)


def rewire(rng, graph):
    node = rng.choice([*_calls(graph), graph.output_node()])
    node.replace_input_with(rng.choice(node.all_input_nodes), rng.choice(_earlier(graph, node)))


def merge(rng, graph):
    """Use an earlier call of the same op, as a careless search for common subexpressions does."""
    pairs = [(a, b) for a, b in itertools.combinations(_calls(graph), 2) if a.target is b.target]
    first, second = rng.choice(pairs)
    second.replace_all_uses_with(first)
    graph.erase_node(second)


def nudge(rng, graph):
    """Change one integer argument by a little."""
    node = rng.choice(_calls(graph))
    leaves, spec = require("torch.utils._pytree:tree_flatten")((node.args, node.kwargs))
    leaves[rng.choice([i for i, x in enumerate(leaves) if type(x) is int])] += rng.choice([-1, 1])
    node.args, node.kwargs = spec.unflatten(leaves)


_SWAPS = [
    (aten.add.Tensor, aten.add_.Tensor),
    (aten.sub.Tensor, aten.sub_.Tensor),
    (aten.mul.Tensor, aten.mul_.Tensor),
    (aten.neg.default, aten.neg_.default),
    (aten.cumsum.default, aten.cumsum_.default),
    (aten.copy.default, aten.copy_.default),
    (aten.fill.Scalar, aten.fill_.Scalar),
    (aten.clone.default, aten.alias.default),
    (aten.view.default, aten.reshape.default),
    (aten.zeros_like.default, aten.empty_like.default),
    (aten.transpose.int, aten.transpose_.default),
    (aten.unsqueeze.default, aten.unsqueeze_.default),
    (aten.slice.Tensor, aten.slice_copy.Tensor),
]
_SWAPPED = dict(_SWAPS) | {new: old for old, new in _SWAPS}


def swap(rng, graph):
    """Make an op in-place, or the reverse, or a copy a view."""
    node = rng.choice([node for node in _calls(graph) if node.target in _SWAPPED])
    node.target = _SWAPPED[node.target]


def reinplace(rng, graph):
    node = rng.choice([node for node in _calls(graph) if node.target in _DENSE])
    names = range(2) if "_all_bases" in node.kwargs else ("x", "out", "a", "b")
    node.meta[CLONED_ARGUMENTS_KEY] = [name for name in names if rng.random() < 0.3]


def interpose(rng, graph):
    """Give one user a copy of its operand."""
    node = rng.choice([*_calls(graph), graph.output_node()])
    operand = rng.choice(node.all_input_nodes)
    kwargs = rng.choice([{}, {"memory_format": torch.contiguous_format}])
    with graph.inserting_before(node):
        node.replace_input_with(
            operand, graph.call_function(aten.clone.default, (operand,), kwargs)
        )


MUTATIONS = [bypass, drop, move, move, rewire, merge, nudge, swap, swap, reinplace, interpose]


def mutant_of(rng, source, mutations=MUTATIONS):
    """The mutant, and the names of the mutations that made it."""
    graph = Graph()
    graph.output(graph.graph_copy(source, {}))
    wanted, made = rng.choice([1, 1, 1, 2, 3]), []
    for mutation in rng.choices(mutations, k=50):
        try:
            mutation(rng, graph)
        except IndexError:  # nothing in this graph to apply it to
            continue
        made.append(mutation.__name__)
        if len(made) == wanted:
            break
    return graph, made


_OUTCOMES = {True: "equal", False: "different", None: "undefined"}


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    false_proofs: list = field(default_factory=list)
    unproved: list = field(default_factory=list)

    def count(self, kind, proved, equal, description):
        self.counts[kind, "proved" if proved else "not proved", _OUTCOMES[equal]] += 1
        if proved and equal is False:
            self.false_proofs.append(description)


def is_equal(before, after, layouts):
    """Whether real runs agree. None if `before` raises or reads uninitialised memory."""
    for seed in (1, 2):
        expected = expected_behaviour(before, tuple(layouts), seed, 1000)
        if expected is None:
            return None
        if behaviour(after, layouts, seed, -2000) != expected:
            return False if expected == behaviour(before, layouts, seed, -2000) else None
    return True


def judge(tally, kind, seed, before, after, layouts):
    equal = is_equal(before, after, layouts)
    proof = prove(before, after, inputs=make_inputs(layouts, 0)[1])
    tally.count(kind, proof.proved, equal, (seed, layouts, str(before), str(after)))
    if kind == "functionalized" and not proof.proved:
        tally.unproved.append((seed, _OUTCOMES[equal], proof.reason))


def try_program(seed, mutants, tally):
    """Judge one program against its functionalized form, and mutants against either form."""
    rng = random.Random(seed)
    graph, layouts = generate(rng)
    try:
        functional = functionalized(graph, layouts, v2=seed % 2 == 0)
    except (RuntimeError, IndexError):  # torch takes some views of offset tensors for slices
        tally.counts["functionalized", "not traced", "undefined"] += 1
        return
    for node in functional.find_nodes(op="placeholder"):
        node.meta.clear()
    judge(tally, "functionalized", seed, graph, functional, layouts)
    for _ in range(mutants):
        before, source = rng.choice([(graph, graph), (graph, functional), (functional, functional)])
        shared = [(0, *view) for _, *view in layouts] if rng.random() < 0.15 else layouts
        judge(tally, "mutant", seed, before, mutant_of(rng, source)[0], shared)
