"""Call the prover over the reals on two functions, with no tracing and no trials."""

import random

import torch
from torch.fx import Graph

from vkpass.compat.tracing import lazy_module
from vkpass.ops.declarations import Declarations
from vkpass.reals.machine import Allowance
from vkpass.reals.pairs import Inputs, prove_pair


def graph_of(function, count):
    graph = Graph()
    inputs = tuple(graph.placeholder(f"x{n}") for n in range(count))
    graph.output(graph.call_function(_named(function), inputs))
    return lazy_module({}, graph)


def _named(function):
    def call(*args):
        return function(*args)

    return call


def prove(before, after, args, seed=0):
    graphs = [graph_of(side, len(args)) for side in (before, after)]
    return prove_pair(graphs, Inputs(args), Declarations(), Allowance(1 << 22), seed)


NAMES = "x", "y", "z", "m", "i"


def inputs(seed=0, ties=False):
    """Three matrices of floats, a mask and one of int8. With `ties`, floats are small integers."""
    generator = torch.Generator().manual_seed(seed)
    x, y, z, m, i = torch.randn(5, 4, 4, generator=generator, dtype=torch.float64)
    floats = ((t * 1.5).round() if ties else t.clone() for t in (x, y, z))
    return *floats, m > -0.6, (i * 60).clamp(-128, 127).to(torch.int8)


def function(expression):
    """An expression in `NAMES`, which may call torch's functions by their bare names."""
    return eval(f"lambda {', '.join(NAMES)}: {expression}", _SCOPE)


_SCOPE = {**vars(torch), "F": torch.nn.functional, "aten": torch.ops.aten, "torch": torch}
_SCOPE["random"] = random
del _SCOPE["__builtins__"]
