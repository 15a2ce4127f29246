"""A search spends little on large programs whose kernels have to be interpreted."""

import pytest
import torch

import vkpass
from tests.fuzzing.subjects import failures
from tests.rewriting import randn
from vkpass.fuzzing import corpus
from vkpass.programs.editing import resized

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _negate(source, target, last):
    at = tl.program_id(0)
    tl.store(target + at, -tl.load(source + tl.minimum(at, last)))


@torch.library.custom_op("fuzz_kernels::negate", mutates_args=())
def negate(x: torch.Tensor, last: int) -> torch.Tensor:
    result = torch.empty_like(x)
    _negate[(len(x),)](x, result, last)
    return result


negate.register_fake(lambda x, last: torch.empty_like(x))


def search_with(size, last, monkeypatch):
    """Search from 2 elements to `size`. The kernel is wrong past the element `last`."""

    def use_kernel(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default):
            node.target, node.args = torch.ops.fuzz_kernels.negate.default, (*node.args, last)

    monkeypatch.setattr(corpus, "systematic", lambda p, _: iter([resized(p, {2: size}, "grown")]))
    monkeypatch.setattr(corpus, "at_random", lambda *_: None)
    return vkpass.fuzz(torch.neg, [randn(2)], [use_kernel], programs=2)


@pytest.mark.parametrize(("size", "shortened"), [(10, False), (130, True)])
def test_only_a_large_grid_gets_fewer_trials(size, shortened, monkeypatch):
    report = search_with(size, 1000, monkeypatch)
    assert report.verdict == "tested" and report.figures["fired"] == 2
    assert any("slow to interpret" in note for note in report.notes) == shortened


def test_a_fault_that_needs_a_large_grid_is_still_found(monkeypatch):
    [step] = failures(search_with(130, 128, monkeypatch))
    assert step.verdict == "refuted" and step.findings[0].kind == "value"
