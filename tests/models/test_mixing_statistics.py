import pytest
import torch
from safetensors.torch import save_file

import vkpass
from vkpass.models import mixing_statistics as example


def plain(x, weight, scales, bias):
    x, eps = x.float(), example.EPS.value
    values = (x @ weight.T) * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    logits = values * scales.repeat_interleave(torch.tensor([4, 4, 16], device=x.device)) + bias
    mix = logits[:, 8:].view(-1, 4, 4)
    mix = (mix - mix.amax(-1, keepdim=True)).exp()
    for _ in range(20):
        mix = mix / (mix.sum(-1, keepdim=True) + eps)
        mix = mix / (mix.sum(-2, keepdim=True) + eps)
    return logits[:, :4].sigmoid() + eps, 2 * logits[:, 4:8].sigmoid(), mix


def test_the_fused_kernel_equals_split_k_bit_for_bit(device):
    report = vkpass.compare(**example.build(device=device))
    report.assert_ok()
    assert report.steps[0].device == ("cuda" if device == "cuda" else "cpu, Triton interpreted")
    assert report.figures["points compared"] == (117 if device == "cuda" else 14)


def test_the_kernels_compute_the_statistics(device):
    args = example.inputs(33, device=device)
    with vkpass.cpu_triton():
        torch.testing.assert_close(example.fused(*args), plain(*args), atol=1e-4, rtol=1e-4)


def walks_k_backwards(x, weight, scales, bias):
    return example.fused(x.flip(1), weight.flip(1), scales, bias)


def drops_a_lone_last_row(x, weight, scales, bias):
    outputs = example.fused(x, weight, scales, bias)
    if len(x) % example.ROW_TILE == 1 and len(x) > 1:
        outputs[2][-1] = 0
    return outputs


def assumes_packed_rows(x, weight, scales, bias):
    return example.fused(x.as_strided(x.shape, (x.shape[1], 1)), weight, scales, bias)


@pytest.mark.parametrize(
    ("twin", "smallest"),
    [(walks_k_backwards, 1), (assumes_packed_rows, 2), (drops_a_lone_last_row, 33)],
)
def test_faulty_twins_are_refuted_at_their_smallest_size(twin, smallest, device):
    pieces = example.build(device=device, rows=[65, 33, 32, 2, 1])
    report = vkpass.compare(**{**pieces, "candidate": twin}, hard_inputs=False)
    assert report.verdict == "refuted"
    assert report.steps[0].findings[0].message.startswith(f"at rows={smallest}:")


def test_weights_come_from_a_checkpoint_and_its_absence_is_a_skip(tmp_path):
    pieces = example.build(rows=[3], checkpoint=str(tmp_path), prefix="mix.")
    assert vkpass.compare(**pieces).skipped
    weights = {"weight": torch.randn(24, 128), "scales": torch.ones(3), "bias": torch.zeros(24)}
    save_file({f"mix.{name}": value for name, value in weights.items()}, tmp_path / "a.safetensors")
    vkpass.compare(**pieces, hard_inputs=False).assert_ok()
