import pytest
import torch

import vkpass
from vkpass import absent, count, present

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def scale_kernel(out, x, FACTOR: tl.constexpr):
    offsets = tl.arange(0, 8)
    tl.store(out + offsets, tl.load(x + offsets) * FACTOR)


@triton.jit
def unused_kernel(out):
    tl.store(out, 0.0)


def launching(factor=2, stage="aten"):
    def model(x):
        out = torch.empty_like(x)
        scale_kernel[(1,)](out, x, FACTOR=factor)
        return out

    return vkpass.trace(model, (torch.ones(8),), stage=stage)


def test_the_three_forms_of_a_launch_have_three_labels():
    (step,) = vkpass.verify(launching(), (torch.ones(8),), ["wrap-triton"]).steps
    assert step.diff.delta == {
        "raw_triton_launch(scale_kernel)": -1,
        "triton_kernel_wrapper_mutation(scale_kernel)": 1,
    }
    result = vkpass.diff(step.after, launching(stage="functional"))
    assert result.after["triton_kernel_wrapper_functional(scale_kernel)"] == 1
    assert (result.copies_before, result.copies_after) == (0, 1)


def test_launches_differ_by_their_constants_and_not_by_their_table_indices():
    assert not vkpass.diff(launching(2), launching(2))
    assert vkpass.diff(launching(2), launching(3))


@pytest.mark.parametrize("kernel", [scale_kernel, "scale_kernel"], ids=["object", "name"])
def test_a_kernel_is_counted_in_every_form(kernel):
    graphs = [launching()], [launching(stage="functional")]
    assert count(kernel, before=1, after=1).check(*graphs).met
    assert count(kernel, before=0, after=1, wrapped=True).check(*graphs).met
    assert count("raw_triton_launch", before=1, after=0).check(*graphs).met


def test_a_kernel_that_is_never_launched_is_absent_but_a_typo_is_an_error():
    graphs = [launching()], [launching()]
    assert absent(unused_kernel).check(*graphs).met
    assert not present("unused_kernel").check(*graphs).met
    with pytest.raises(vkpass.UsageError, match="did you mean scale_kernel"):
        absent("scale_kernal").check(*graphs)
