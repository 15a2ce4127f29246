"""The kernel checks run the backward pass when an argument requires a gradient."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import vkpass

check_determinism = partial(vkpass.check_determinism, inductor=False)
CHECKS = [vkpass.check_memory, vkpass.check_triton, check_determinism]


@triton.jit
def double_kernel(Out, X, n):
    i = tl.arange(0, 16)
    tl.store(Out + i, tl.load(X + i, mask=i < n, other=0) * 2, mask=i < n)


def double(x, missed=0):
    out = x.new_empty(x.shape)
    double_kernel[(1,)](out, x, len(x) - missed)
    return out


def with_backward(backward):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient)

    return lambda x: Double.apply(x)


sound = with_backward(lambda gradient: double(gradient.contiguous()))
short = with_backward(lambda gradient: double(gradient.contiguous(), missed=2))


def kinds(report):
    return {finding.kind for step in report.steps for finding in step.findings}


@pytest.fixture
def x(device):
    return torch.randn(10, device=device, requires_grad=True)


@pytest.mark.parametrize("check", CHECKS)
def test_a_gradient_that_is_left_unwritten_is_refuted_by_default(check, x):
    x.grad = earlier = torch.ones_like(x)
    check(sound, (x,)).assert_ok()
    assert kinds(check(short, (x,))) == {"uninitialised"}
    assert x.grad is earlier and bool((earlier == 1).all())


@pytest.mark.parametrize("check", CHECKS)
def test_the_option_overrides_the_default(check, x):
    assert check(short, (x,), backward=False).ok and check(short, (x.detach(),)).ok
    assert check(short, (x.detach(),), backward=True).verdict == "refuted"
    assert check(double, (x,)).ok
    for wrong in (True, "yes"):
        with pytest.raises(vkpass.UsageError, match="backward"):
            check(double, (x,), backward=wrong)


def test_a_backward_kernel_must_take_the_gradient_of_a_sum(x):
    assert kinds(vkpass.check_memory(with_backward(double), (x,))) == {"out-of-bounds"}


@pytest.mark.parametrize("check", CHECKS)
def test_a_backward_pass_that_raises_is_not_ok(check, x):
    broken = with_backward(lambda gradient: gradient.view(3))
    assert check(broken, (x,)).verdict == "unknown"
    assert check(broken, (x,), backward=True).verdict == "crashed"


@pytest.mark.parametrize("check", CHECKS)
def test_a_function_may_run_its_own_backward_pass(check, x):
    def step(x):
        loss = sound(x).square().sum()
        return loss, torch.autograd.grad(loss, x)

    check(step, (x,)).assert_ok()
