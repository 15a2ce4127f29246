"""Values for a graph that has only the fake tensors of its trace."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from vkpass.numeric.inputs.inventing import invent_example, noise_for, with_varied_integers
from vkpass.ops.declarations import Declarations
from vkpass.values.example import Example


def lookup():
    table, rows = torch.zeros(4, 6).t(), torch.zeros(5, dtype=torch.int64)
    return make_fx(lambda t, i: t.index_select(0, i), tracing_mode="fake")(table, rows)


def invented(module, seed=0, known=None):
    return invent_example([module], Example.without_data(module), seed, Declarations(), known)


def test_values_keep_the_traced_layout_and_indices_are_valid_and_distinct():
    module = lookup()
    table, rows = invented(module).values
    assert table.stride() == (1, 6)
    assert len(module(table, rows).unique(dim=0)) == 5


def test_the_seed_decides_the_values_and_known_ones_stay():
    module, rows = lookup(), torch.arange(5)
    first, again, other = (invented(module, seed, {1: rows}).values for seed in (0, 0, 1))
    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], other[0])
    assert first[1] is rows


def test_noise_keeps_aliasing_and_passes_other_values_through():
    [fake, _] = (node.meta["val"] for node in lookup().graph.find_nodes(op="placeholder"))
    whole, row, number = noise_for([fake, fake[2], 7])
    row.zero_()
    assert (whole.any(1).tolist(), number) == ([True, True, False, True, True, True], 7)


def test_the_zero_indices_of_noise_can_be_varied():
    module = lookup()
    values = noise_for([node.meta["val"] for node in module.graph.find_nodes(op="placeholder")])
    varied = with_varied_integers(module, Example(values, ["t", "i"]), 0, Declarations())
    assert varied.values[0] is values[0]
    assert (len(values[1].unique()), len(varied.values[1].unique())) == (1, 5)
