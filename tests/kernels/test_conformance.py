"""The interpreter against a real GPU, and against itself however the programs are batched."""

import inspect
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import vkpass
from tests.kernels.conformance import CASES

if "have been removed" in inspect.getsource(tl.make_block_ptr):
    del CASES["block_pointer_padding"]


def differences(expected, actual, case):
    """The elements that differ by more than the case allows, as (position, expected, actual)."""
    if not expected.is_floating_point():
        same = expected == actual
    else:
        a, b = expected.double(), actual.double()
        size = a.nan_to_num(0, 0, 0).abs()
        bound = case.ulps * torch.finfo(expected.dtype).eps * (size.max() if case.summed else size)
        same = (a == b) & (a.signbit() == b.signbit()) | a.isnan() & b.isnan()
        same |= ((a - b).abs() <= bound) & bool(case.ulps)
    return [(i, expected[i].item(), actual[i].item()) for i in (~same).nonzero().ravel().tolist()]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.differs])
def test_the_interpreter_agrees_with_a_gpu(name):
    case = CASES[name]
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    with vkpass.cpu_triton():
        assert differences(case.run("cuda"), case.run("cpu"), case) == []


@triton.jit
def each_with_its_own(F: tl.constexpr, pointers, sizes):
    p = tl.program_id(0)
    out, first = pointers[0] + p * sizes[0], pointers[1] + p * sizes[1]
    if len(pointers) == 2:
        F(out, first)
    elif len(pointers) == 3:
        F(out, first, pointers[2] + p * sizes[2])
    else:
        F(out, first, pointers[2] + p * sizes[2], pointers[3] + p * sizes[3])


def takes_only_tensors(case):
    return case.grid == (1,) and case.args and all(map(torch.is_tensor, case.args))


@pytest.mark.parametrize("name", [name for name in CASES if takes_only_tensors(CASES[name])])
def test_a_batch_gives_the_bits_of_separate_launches(name):
    case = CASES[name]
    bits = [arg.flatten().view(torch.uint8) for arg in case.args]
    inputs = [
        [b.roll(n * arg.itemsize).view(arg.dtype) for b, arg in zip(bits, case.args, strict=True)]
        for n in range(3)
    ]
    stacked = [torch.stack(column) for column in ([case.out] * 3, *zip(*inputs, strict=True))]
    with vkpass.cpu_triton():
        separate = torch.stack([replace(case, args=args).run("cpu") for args in inputs])
        each_with_its_own[(3,)](case.kernel, tuple(stacked), tuple(t.shape[1] for t in stacked))
    assert torch.equal(stacked[0].view(torch.uint8), separate.view(torch.uint8))
