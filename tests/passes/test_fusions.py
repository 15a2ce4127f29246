import random

import pytest
import torch

from tests.passes import programs as p
from vkpass.models.torch_kernels import FP8
from vkpass.passes.defunctionalize import Defunctionalize
from vkpass.passes.functionalize import Functionalize
from vkpass.passes.fuse_act_quant import FuseActQuant
from vkpass.passes.fuse_norm_quant import FuseNormQuant

ops = torch.ops.vkpass

both_versions = pytest.mark.parametrize("version", [1, 2])


def arguments(dtype=torch.float16, weight_dtype=None):
    x = (p.grid(4, 8).sin() * 3).to(dtype)
    return x, x.flip(0), (x[0] + 1).to(weight_dtype or dtype), torch.tensor([0.03])


def quantised(x, scale):
    result = torch.empty_like(x, dtype=FP8)
    ops.static_fp8_quant(result, x, scale)
    return result


def activation(x, residual, weight):
    result = x.new_empty(x.shape[0], x.shape[1] // 2)
    ops.silu_and_mul(result, x)
    return result


def norm(x, residual, weight):
    result = torch.empty_like(x)
    ops.rms_norm(result, x, weight, 0.25)
    return result


def add_and_norm(x, residual, weight):
    x = x * 2
    ops.fused_add_rms_norm(x, residual, weight, 0.5)
    return x


def fused_calls(program, args, version, mode="fake"):
    passes = Functionalize(version), FuseActQuant(), FuseNormQuant(), Defunctionalize()
    return p.calls(p.after(program, args, *passes, mode=mode))


PRODUCERS = {
    activation: "silu_and_mul_quant",
    norm: "rms_norm_quant",
    add_and_norm: "fused_add_rms_norm_quant",
}
each_producer = pytest.mark.parametrize("producer", PRODUCERS)


@each_producer
@both_versions
@pytest.mark.parametrize(
    ("dtype", "mode"),
    [(torch.float16, "fake"), (torch.bfloat16, "symbolic"), (torch.float32, "fake")],
)
def test_the_pair_fuses_and_gives_the_same_bits(producer, version, dtype, mode):
    def program(x, residual, weight, scale):
        return quantised(producer(x, residual, weight), scale)

    names = fused_calls(program, arguments(dtype), version, mode)
    assert [n for n in names if "quant" in n or "norm" in n or "silu" in n] == [PRODUCERS[producer]]
    assert not {"clone", "copy_"} & set(names)


@both_versions
def test_a_residual_that_is_read_before_the_quantisation(version):
    def program(x, residual, weight, scale):
        hidden = add_and_norm(x, residual, weight)
        return residual * 2, quantised(hidden, scale)

    assert "fused_add_rms_norm_quant" in fused_calls(program, arguments(), version)


@both_versions
def test_a_scale_that_depends_on_the_residual_is_refused(version):
    def program(x, residual, weight, scale):
        return quantised(add_and_norm(x, residual, weight), scale * residual.max())

    assert "static_fp8_quant" in fused_calls(program, arguments(), version)


@each_producer
@both_versions
@pytest.mark.parametrize(
    "use",
    [
        lambda y, scale: (quantised(y, scale), y),
        lambda y, scale: (y.sum(), quantised(y, scale)),
        lambda y, scale: (quantised(y, scale), quantised(y, scale * 2)),
        lambda y, scale: quantised(y[:2], scale),
        lambda y, scale: quantised(y.mul_(2), scale),
        lambda y, scale: quantised(y, y),
    ],
    ids=["returned", "read", "quantised twice", "sliced", "changed", "its own scale"],
)
def test_an_intermediate_with_another_use_is_refused(producer, version, use):
    def program(x, residual, weight, scale):
        return use(producer(x, residual, weight), scale)

    assert PRODUCERS[producer] not in fused_calls(program, arguments(), version)


@both_versions
@pytest.mark.parametrize("producer", [norm, add_and_norm])
def test_a_weight_of_another_dtype_is_refused(producer, version):
    def program(x, residual, weight, scale):
        return quantised(producer(x, residual, weight), scale)

    names = fused_calls(program, arguments(weight_dtype=torch.float32), version)
    assert "static_fp8_quant" in names


@both_versions
def test_an_intermediate_of_another_dtype_is_refused(version):
    def program(x, residual, weight, scale):
        result = torch.empty(4, 4, dtype=torch.bfloat16)
        ops.silu_and_mul(result, x)
        return quantised(result, scale)

    assert "static_fp8_quant" in fused_calls(program, arguments(), version)


@pytest.mark.parametrize("wrap", [p.v1, p.v2])
def test_a_write_between_the_two_is_refused(wrap):
    def program(x, scale):
        _, y = wrap(ops.silu_and_mul.default, result=x.new_empty(4, 4), input=x)
        p.bump(x)
        result = torch.empty(4, 4, dtype=FP8)
        return wrap(ops.static_fp8_quant.default, result=result, input=y, scale=scale)[1]

    x, _, _, scale = arguments()
    assert p.leaves_alone(FuseActQuant(), program, x, scale)


def near_miss(seed):
    """A producer and its quantisation, with odd layouts, shared tensors and stray uses."""
    rng = random.Random(seed)
    layouts = [lambda x: x, lambda x: x, lambda x: x + 1, lambda x: x.t().contiguous().t()]
    layouts += [lambda x: x.repeat(2, 2)[1:5, 3:11], lambda x: x[:1].expand(4, 8), torch.rand_like]
    strays = [lambda x: None] * 6 + [lambda x: x, lambda x: x * 2, lambda x: x[0], p.bump]
    producer, is_shared = rng.choice(list(PRODUCERS)), rng.random() < 0.2
    first, second = rng.choices(layouts, k=2)
    early, middle, late = ((rng.choice(strays), rng.randrange(4)) for _ in range(3))

    def program(x, residual, weight, scale):
        x = first(x)
        residual = x if is_shared else second(residual)
        seen = [early[0]((x, residual, weight, scale)[early[1]])]
        y = producer(x, residual, weight)
        seen.append(middle[0]((x, residual, y, scale)[middle[1]]))
        result = quantised(y, scale)
        return result, *seen, late[0]((x, residual, y, weight)[late[1]])

    return program


def test_near_misses_keep_their_behaviour():
    fused = 0
    for seed in range(80):
        program = near_miss(seed)
        try:
            program(*arguments())
        except RuntimeError:  # a write to an expanded tensor
            continue
        fused += "static_fp8_quant" not in fused_calls(program, arguments(), 1 + seed % 2)
    assert fused > 30
