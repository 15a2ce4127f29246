"""Large tensors need little memory, and a run that compared nothing is not ok."""

import pytest
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import vkpass
from tests.rewriting import kinds, randn, rewritten
from vkpass.numeric.comparing import blocks, metrics, paired_run


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(paired_run, "_LARGE", 1 << 12)
    for module in (blocks, metrics):
        monkeypatch.setattr(module, "CHUNK", 1 << 14)


def peak_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        function()
    events = recorded.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def test_a_comparison_needs_a_small_multiple_of_its_input(small_is_large):
    x = randn(512, 512)

    def check():
        vkpass.compare(lambda x: x * 3, lambda x: x / (1 / 3), (x,), hard_inputs=False).assert_ok()

    assert 4 * x.nbytes < peak_bytes(check) < 18 * x.nbytes


@pytest.mark.parametrize("shape", [(700, 50), (35000,)], ids=str)
def test_a_fault_in_the_last_block_is_found(shape, small_is_large):
    def wrong(x):
        result = x / (1 / 3)
        result.view(-1)[-1] *= 1.1
        return result

    report = vkpass.compare(lambda x: x * 3, wrong, (randn(*shape),))
    assert kinds(report) == ["value"]
    assert report.steps[0].findings[0].counterexample.index == [size - 1 for size in shape]


def exhaust_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


@torch.library.custom_op("resources::triple", mutates_args=())
def triple(x: Tensor, fails_in_bytes: int) -> Tensor:
    if x.element_size() == fails_in_bytes:
        exhaust_memory()
    return x / (1 / 3)


triple.register_fake(lambda x, fails_in_bytes: torch.empty_like(x))


@pytest.mark.parametrize("width", [4, 8], ids=["natively", "in float64"])
def test_running_out_of_memory_is_unknown(width):
    report = rewritten(lambda x: x * 3, lambda x: triple(x, width), (randn(8, 64),))
    assert report.verdict == "unknown" and set(kinds(report)) == {"not-checked"}
    rewritten(lambda x: x * 3, lambda x: triple(x, 0), (randn(8, 64),)).assert_ok()


def test_empty_results_clear_nothing():
    pair = (lambda x, w: (x @ w).sin(), lambda x, w: (x @ w).cos())
    report = rewritten(*pair, (randn(0, 8), randn(8, 8)))
    assert report.verdict == "unknown" and "not-checked" in kinds(report.steps[0])


def test_an_empty_input_beside_real_results_is_fine():
    pair = (lambda past, x: torch.cat([past, x]) * 2, lambda past, x: x + x)
    rewritten(*pair, (randn(0, 8), randn(8, 8))).assert_ok()
