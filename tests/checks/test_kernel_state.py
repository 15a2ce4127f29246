"""The kernel checks leave the user's state as it was, and look at what a call writes there."""

import pytest
import torch
import triton
import triton.language as tl

import vkpass

WEIGHT = torch.ones(16, requires_grad=True)
GENERATOR = torch.Generator().manual_seed(1)


class State:
    total = torch.zeros(16)


@triton.jit
def total_kernel(Total, X):
    columns = tl.arange(0, 16)
    tl.atomic_add(Total + columns, tl.load(X + tl.program_id(0) * 16 + columns))


def accumulate(x):
    total_kernel[(len(x),)](State.total, x.detach())
    return x * WEIGHT


@pytest.mark.parametrize(
    "check", [vkpass.check_memory, vkpass.check_triton, vkpass.check_determinism]
)
def test_globals_and_their_gradients_are_left_alone(check):
    check(accumulate, (torch.randn(1, 16, requires_grad=True),)).assert_ok()
    assert not State.total.any() and WEIGHT.grad is None


@pytest.mark.parametrize("check", [vkpass.check_memory, vkpass.check_determinism])
def test_a_generator_is_left_alone(check):
    state = GENERATOR.get_state()
    check(lambda x: x + torch.randn(4, generator=GENERATOR), (torch.ones(4),)).assert_ok()
    assert torch.equal(state, GENERATOR.get_state())


def test_what_a_call_leaves_in_a_global_counts():
    def store_unwritten(x):
        State.total.copy_(torch.empty_like(x))

    assert vkpass.check_memory(store_unwritten, (torch.ones(16),)).verdict == "refuted"
    report = vkpass.check_determinism(accumulate, (torch.randn(24, 16),), inductor=False)
    assert report.verdict == "refuted" and not State.total.any()
