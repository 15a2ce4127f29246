"""A region is cleared only by a run at the user's own sizes, with the strides of real kernels."""

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.regions.region_models import aten, blocked_silu, replacing, stack
from vkpass.regions import runner as regions_runner


def verified(tokens, skips, dynamic=False, **sizes):
    case = stack(F.silu, tokens=tokens, dtype=torch.bfloat16, **sizes)
    fuse = replacing(aten.silu.default, lambda call, x: call(blocked_silu, x, skips), only=1)
    (step,) = vkpass.verify(*case, [fuse], dynamic=dynamic).steps
    return step


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(regions_runner, "_WORTH_SHRINKING", 1 << 12)


@pytest.fixture
def screened(small_limits, monkeypatch):
    monkeypatch.setattr(regions_runner, "_WORTH_SCREENING", 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_kernel_that_skips_its_last_block_is_refuted(small_limits, dynamic):
    sound = verified(257, skips=False, dynamic=dynamic)
    assert sound.verdict == "tested" and any("all 257 tokens" in run for run in sound.runs)
    assert verified(257, skips=True, dynamic=dynamic).verdict == "refuted"


def test_it_is_refuted_with_real_weights_too():
    sizes = {"device": "cpu", "width": 32, "layers": 3}
    assert verified(257, skips=False, **sizes).verdict == "tested"
    assert verified(257, skips=True, **sizes).verdict == "refuted"


def test_a_region_too_large_for_float64_is_screened(screened, monkeypatch):
    monkeypatch.setattr(regions_runner, "LARGEST_SUBGRAPH", 500_000)
    assert verified(257, skips=False).verdict == "tested"
    assert verified(257, skips=True).verdict == "unknown"


def test_a_region_that_cannot_run_on_all_its_tokens_is_unknown():
    assert verified(1 << 20, skips=False).verdict == "unknown"


@torch.library.custom_op("regions_test::flat_relu", mutates_args=())
def flat_relu(x: torch.Tensor) -> torch.Tensor:
    """Takes its operand to be contiguous."""
    flat = x.as_strided([x.numel()], [1]).relu()
    return torch.empty_like(x).copy_(flat.view(x.shape))


flat_relu.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("layout", "verdict"), [(torch.contiguous_format, "tested"), (torch.channels_last, "refuted")]
)
def test_a_region_gets_the_strides_of_a_real_convolution(layout, verdict):
    x = torch.empty(2, 4, 8, 8, device="meta").contiguous(memory_format=layout)
    weight = torch.empty(6, 4, 3, 3, device="meta")
    fuse = replacing(
        aten.relu.default, lambda call, x: call(torch.ops.regions_test.flat_relu.default, x)
    )
    report = vkpass.verify(lambda x, weight: F.conv2d(x, weight).relu(), (x, weight), [fuse])
    assert report.verdict == verdict
