"""Each Triton kernel against its PyTorch implementation, and those against plain formulas."""

import itertools

import pytest
import torch
from torch.nn import functional

from vkpass.models import ops
from vkpass.models.layers import Parts
from vkpass.models.torch_kernels import FP8

TOKENS, WIDTH = 19, 40  # two programs, and a tile with unused columns


def arguments(name, dtype, device, *flags):
    parts = Parts(dtype, "torch", device, seed=0)
    # The float64 method runs every op with all its float tensors promoted.
    fp8, wide = (FP8, torch.float32) if dtype.itemsize == 2 else (dtype, dtype)

    def rows(width=WIDTH, count=TOKENS, dtype=None):
        """Neither dimension is contiguous."""
        return parts.normal(2 * width, count + 3, dtype=dtype).t()[2:-1, ::2]

    def vector(length=WIDTH, dtype=None):
        return rows(1, length, dtype)[:, 0]

    scale = torch.tensor([0.005], dtype=wide, device=device)  # large values are clamped
    slots = parts.indices(TOKENS, 12)  # with repeats
    makers = {
        "add_and_amax": lambda: [rows(), rows()],
        "fused_add_rms_norm": lambda: [rows(), rows(), vector(), 0.1],
        "fused_add_rms_norm_quant": lambda: [rows(dtype=fp8), rows(), rows(), vector(), scale, 0.1],
        "gated_layer_norm": lambda mean=True, bias=True, gate=True, first=True: [
            *(rows(), vector(TOKENS, wide) if mean else None, vector(TOKENS, wide), rows()),
            *(vector(), vector() if bias else None, rows() if gate else None, 0.1, first),
        ],
        "rms_norm": lambda: [rows(), rows(), vector(), 0.1],
        "rms_norm_quant": lambda: [rows(dtype=fp8), rows(), vector(), scale, 0.1],
        "rotary_embedding": lambda neox=True: [slots, rows(), rows(20), rows(10, 12), 10, neox],
        "scaled_mm": lambda: [
            rows(),
            rows(150, dtype=fp8),
            rows(count=150, dtype=fp8),
            scale * 50,
            scale * 70,
        ],
        "silu_and_mul": lambda: [rows(), rows(2 * WIDTH)],
        "silu_and_mul_quant": lambda: [rows(dtype=fp8), rows(2 * WIDTH), scale],
        "static_fp8_quant": lambda: [rows(dtype=fp8), rows(), scale],
        "store_kv": lambda: [rows(), rows(), rows(count=12), rows(count=12), slots],
    }
    return makers[name](*flags)


def outcome(name, kernels, args):
    """What the op returns, and its arguments afterwards."""
    result = ops.op(name, kernels)(*args)
    return [x for x in (result, *args) if isinstance(x, torch.Tensor)]


def assert_kernels_agree(name, make_args):
    pytest.importorskip("triton")
    pairs = zip(*(outcome(name, kind, make_args()) for kind in ("triton", "torch")), strict=True)
    for actual, expected in pairs:
        # One step of a narrow dtype. Triton takes a float argument as float32.
        step = max(torch.finfo(actual.dtype).eps, 2e-5) if actual.is_floating_point() else 0
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=step, atol=1e-5, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ops.SCHEMAS)
def test_the_kernels_agree(name, dtype, device):
    assert_kernels_agree(name, lambda: arguments(name, dtype, device))


@pytest.mark.parametrize("name", ops.SCHEMAS)
def test_the_kernels_agree_on_nan_and_infinity(name, device):
    def spoiled():
        args = arguments(name, torch.float16, device)
        for x in args:
            if isinstance(x, torch.Tensor) and x.dim() == 2 and x.dtype == torch.float16:
                x[1, 3], x[2, 4], x[3] = torch.nan, torch.inf, 0
        return args

    assert_kernels_agree(name, spoiled)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("rotary_embedding", (False,)),
        *(("gated_layer_norm", flags) for flags in itertools.product([False, True], repeat=4)),
    ],
)
def test_the_kernels_agree_under_each_flag(name, flags, device):
    assert_kernels_agree(name, lambda: arguments(name, torch.float16, device, *flags))


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["silu_and_mul", "rms_norm", "fused_add_rms_norm"])
def test_a_fused_op_gives_the_bits_of_the_pair(name, dtype, kernels, device):
    if kernels == "triton":
        pytest.importorskip("triton")
    fused = arguments(f"{name}_quant", dtype, device)
    ops.op(f"{name}_quant", kernels)(*fused)

    result, *args = arguments(f"{name}_quant", dtype, device)
    scale = args.pop(-1 if name == "silu_and_mul" else -2)
    if name != "fused_add_rms_norm":
        args.insert(0, torch.empty_like(result, dtype=dtype))
    ops.op(name, kernels)(*args)
    ops.op("static_fp8_quant", kernels)(result, args[0], scale)
    assert torch.equal(result.float(), fused[0].float())


def test_the_norms_and_the_activation_are_the_usual_ones():
    def run(name, *flags):
        args = arguments(name, torch.float64, "cpu", *flags)
        ops.op(name, "torch")(*args)
        return args

    result, x, weight, eps = run("rms_norm")
    torch.testing.assert_close(result, functional.rms_norm(x, [WIDTH], weight, eps))
    result, x = run("silu_and_mul")
    torch.testing.assert_close(result, functional.silu(x[:, :WIDTH]) * x[:, WIDTH:])
    result, mean, _, x, weight, bias, gate, eps, _ = run("gated_layer_norm")
    normed = functional.layer_norm(x, [WIDTH], weight, bias, eps)
    torch.testing.assert_close((result, mean), (normed * functional.silu(gate), x.mean(-1)))


@pytest.mark.parametrize(("neox", "expected"), [(True, [-3, -4, 1, 2]), (False, [-2, 1, -4, 3])])
def test_a_quarter_turn_shows_the_pairing(neox, expected):
    query, key = torch.tensor([[[1.0, 2, 3, 4]]] * 2)
    quarter_turn = torch.tensor([[0.0, 0, 1, 1]])
    ops.op("rotary_embedding", "torch")(torch.tensor([0]), query, key, quarter_turn, 4, neox)
    assert query.tolist() == key.tolist() == [expected]


def test_a_launcher_refuses_a_tensor_of_the_wrong_shape():
    pytest.importorskip("triton")
    x, residual, weight, eps = arguments("fused_add_rms_norm", torch.float16, "cpu")
    with pytest.raises(ValueError, match=r"shape \(19, 40\), not \(19, 20\)"):
        ops.op("fused_add_rms_norm", "triton")(x, residual[:, :20], weight, eps)
