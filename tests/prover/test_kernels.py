"""What the prover takes for granted of real kernels, where their fakes say something else."""

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.prover.pairs import assert_proved, attempt, bypassing
from vkpass.prover.operators import CAST_THEIR_RESULT

aten = torch.ops.aten


@pytest.mark.parametrize("name", sorted(CAST_THEIR_RESULT))
@pytest.mark.parametrize(("given", "written"), [("float32", "bfloat16"), ("float16", "float32")])
def test_these_kernels_cast_their_result(name, given, written, device):
    op = getattr(torch, name.removeprefix("aten::"))
    x, y = torch.linspace(1, 9, 64, device=device).to(getattr(torch, given)).view(2, 32)
    out = torch.empty(32, dtype=getattr(torch, written), device=device)
    assert torch.equal(op(x, y, out=out), op(x, y).to(out.dtype))


@pytest.mark.parametrize(("dtype", "proved"), [(torch.float32, True), (torch.bfloat16, False)])
def test_other_kernels_write_only_their_own_dtype(dtype, proved):
    args = torch.ones(4), torch.zeros(4, dtype=dtype)
    copied, direct = (lambda x, y: y.copy_(F.gelu(x))), (lambda x, y: aten.gelu.out(x, out=y))
    assert attempt(copied, direct, *args).proved == proved
    assert_proved(lambda x, y: y.copy_(x * x), lambda x, y: torch.mul(x, x, out=y), *args)


def ones(x, *shape):
    return torch.ones(shape, device=x.device)


LAID_OUT_BY_THE_KERNEL = {
    "convolution": lambda x: F.conv2d(x, ones(x, 6, 4, 3, 3)),
    "group norm": lambda x: F.group_norm(x, 2),
    "roll": lambda x: x.roll(1, 1),
}


@pytest.mark.parametrize("name", LAID_OUT_BY_THE_KERNEL)
@pytest.mark.parametrize("copies", ["operand", "result"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_copy_that_only_the_fake_makes_needless(name, copies, channels_last):
    op = LAID_OUT_BY_THE_KERNEL[name]

    def packed(x):
        return x.clone(memory_format=torch.contiguous_format)

    def model(x):
        return (op(packed(x)) if copies == "operand" else packed(op(x))).view(2, -1)

    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.ones(2, 4, 8, 8).contiguous(memory_format=layout)
    assert op(x).is_contiguous() != channels_last
    report = vkpass.verify(model, (x.to("meta"),), [bypassing(aten.clone.default)], shrink=False)
    assert report.ok != channels_last


def test_a_copy_that_the_host_does_not_wait_for():
    def fetch(non_blocking):
        return lambda x, host: host.copy_(x, non_blocking) + 1

    args = torch.ones(4, device="meta"), torch.ones(4)
    assert not attempt(fetch(False), fetch(True), *args).proved
    assert_proved(fetch(False), fetch(True), torch.ones(4), torch.ones(4))
