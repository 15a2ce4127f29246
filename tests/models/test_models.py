import subprocess
import sys

import pytest
import torch

import vkpass
from vkpass.models import (
    decoder,
    fused_add_rms_norm,
    gated_layer_norm,
    mutate_and_return,
    rotary_embedding,
    rotary_slice_scatter,
    silu_mul,
)

MODULES = [
    decoder,
    fused_add_rms_norm,
    gated_layer_norm,
    mutate_and_return,
    rotary_embedding,
    rotary_slice_scatter,
    silu_mul,
]
each_model = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)


def run(module, **options):
    model, args = module.build(**options)
    with vkpass.cpu_triton():
        return model(*args)


@each_model
def test_both_kinds_of_kernel_give_one_model(module, device):
    pytest.importorskip("triton")
    results = [run(module, kernels=kind, device=device) for kind in ("torch", "triton")]
    # A value that rounds the other way in fp8 moves by a sixteenth, and later layers spread that.
    tolerance = 0.3 if module is decoder else 0.05
    torch.testing.assert_close(*results, rtol=0, atol=tolerance)


@each_model
def test_a_model_repeats_and_leaves_the_random_state_alone(module):
    state = torch.get_rng_state()
    first, second = (run(module, kernels="torch", dtype=d) for d in ("bfloat16", torch.bfloat16))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_decoding_through_the_cache_equals_one_pass():
    (whole, (ids, positions)), (stepwise, _) = (decoder.build(dtype="float64") for _ in range(2))
    steps = [stepwise(ids[i : i + 1], positions[i : i + 1]) for i in range(len(ids))]
    torch.testing.assert_close(torch.cat(steps), whole(ids, positions))


def test_each_layer_has_its_own_epsilon():
    model, args = decoder.build()
    before = model(*args)
    model.layers[1].eps = 0.5
    assert not torch.equal(model(*args), before)


@pytest.mark.parametrize(
    ("build", "billions"), [(decoder.llama_70b, 70), (decoder.llama_405b, 405)]
)
def test_the_large_decoders_have_their_size_and_no_weights(build, billions):
    model, args = build()
    assert sum(weight.numel() for weight in model.parameters()) // 10**9 == billions
    assert all(tensor.is_meta for tensor in (*model.state_dict().values(), *args))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"kernels": "cuda"}, "kernels must be"),
        ({"layers": 0}, "layers must be a positive integer"),
        ({"heads": 5}, "multiple of heads"),
        ({"width": 12}, "head size must be even"),
        ({"tokens": 99}, "tokens must be from 1"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(vkpass.UsageError, match=message):
        decoder.build(**options)


def test_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import vkpass.passes.fuse_act_quant, vkpass.passes.wrap_triton
from vkpass.models import decoder
model, args = decoder.build()
print(tuple(model(*args).shape))
decoder.build(kernels="triton")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "(7, 96)\n"
    assert "needs Triton, which is not installed" in done.stderr
