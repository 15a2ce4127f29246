"""Faults that show only at a dynamic size on the other side of a bound."""

from dataclasses import replace

import pytest
import torch

import vkpass
from tests.rewriting import aten, randn, rewritten, verify
from vkpass.numeric.inputs.observations import Observations
from vkpass.numeric.inputs.other_sizes import SizeChooser
from vkpass.numeric.running.indices import IntegerRoles
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes


def window(x, decide):
    positions = torch.arange(x.shape[0])
    return decide(positions[:, None] - positions).to(x.dtype) @ x


# The original, a wrong rewrite, a sound one, and the number of rows.
CASES = {
    "an end": (lambda x: x[:16].sin(), torch.sin, lambda x: x.sin()[:16].clone(), 8),
    "a start": (lambda x: x[-16:].sin(), torch.sin, lambda x: x.sin()[-16:].clone(), 8),
    "a bound at the traced size": (lambda x: x[:8].sin(), torch.sin, lambda x: x.sin()[:8] * 1, 8),
    "a bound that only the rewrite has": (
        lambda x: x.sum(0),
        lambda x: x[:200].sum(0),
        lambda x: x[:200].sum(0) + x[200:].sum(0),
        8,
    ),
    "a size below the bound": (
        lambda x: x[:16].mean(0),
        lambda x: x[:16].sum(0) / 16,
        lambda x: x[:16].flip(0).mean(0),
        32,
    ),
    "a window over arange": (
        lambda x: window(x, lambda distance: distance > 256),
        lambda x: window(x, lambda distance: distance >= 256),
        lambda x: window(x, lambda distance: distance >= 257),
        8,
    ),
    "a block number from arange": (
        lambda x: x * (torch.arange(x.shape[0])[:, None] // 4 > 40),
        lambda x: x * (torch.arange(x.shape[0])[:, None] // 4 >= 40),
        lambda x: x * (torch.arange(x.shape[0])[:, None] >= 164),
        8,
    ),
    "the size itself": (
        lambda x: x * (torch.full((), x.shape[0]) - 100 > 0),
        lambda x: x * (torch.full((), x.shape[0]) - 100 >= 0),
        lambda x: x * (torch.full((), x.shape[0]) > 100),
        8,
    ),
    "a diagonal": (
        lambda x: (x @ x.T).triu(-200),
        lambda x: (x @ x.T).triu(-201),
        lambda x: (x @ x.T).T.tril(200).T.contiguous(),
        8,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_across_a_bound_is_refuted_and_its_twin_passes(name):
    original, wrong, sound, rows = CASES[name]
    args = (randn(rows, 4),)
    assert rewritten(original, wrong, args, dynamic=True).verdict == "refuted"
    rewritten(original, sound, args, dynamic=True).assert_ok()


def test_a_moved_bound_that_is_too_large_to_run_is_unknown():
    sides = lambda x: window(x, lambda d: d > 65536), lambda x: window(x, lambda d: d >= 65536)
    assert rewritten(*sides, (randn(8, 4),), dynamic=True).verdict == "unknown"
    rewritten(*sides, (randn(8, 4),)).assert_ok()


@pytest.mark.parametrize(("most", "verdict"), [(100, "tested"), (2**30, "unknown")])
def test_a_new_guard_passes_only_if_a_size_beyond_it_ran(most, verdict):
    def doubling_as_a_sum(graph):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            if node.meta["val"].shape[0] < most:
                node.target, node.args = aten.add.Tensor, (node.args[0], node.args[0])

    report = verify(lambda x: x * 2, (randn(8, 4),), [doubling_as_a_sum], dynamic=True)
    assert report.verdict == verdict


def test_off_the_cpu_the_indices_of_a_kernel_stay_valid():
    args = randn(8, 4), torch.tensor([7, 0, 3])
    sizes = DynamicSizes.of(vkpass.trace(lambda x, rows: x[rows], args, dynamic=True))
    on_cpu = Example(args, ["x", "rows"], sizes=sizes)
    elsewhere = replace(on_cpu, values=[value.to("meta") for value in args])

    def changes(example):
        chosen = SizeChooser(example, sizes, Observations(IntegerRoles(fixed={1}))).nearby(())
        return {(sizes.name(s, example.names), new[s] > sizes.traced[s]) for s, new in chosen}

    assert changes(on_cpu) > {("x.shape[0]", False), ("rows.shape[0]", True)}
    assert changes(elsewhere) == {("x.shape[0]", True), ("x.shape[1]", True)}
