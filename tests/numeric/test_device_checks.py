"""The host's check accepts and refuses exactly what the CPU kernel does."""

import pytest
import torch

from vkpass.numeric.running.device_checks import check_before_launch, check_operands

aten = torch.ops.aten

# Each call indexes a dimension of size 3 with the 1-D tensor `i`.
CALLS = {
    "index": lambda x, i: (aten.index.Tensor, x, [None, i]),
    "index after a mask": lambda x, i: (aten.index.Tensor, x[None], [x[None, :, 0] > -9, i[:1]]),
    "index_put_": lambda x, i: (aten.index_put_.default, x, [None, i], x[0, 0].clone()),
    "index_select": lambda x, i: (aten.index_select.default, x, -1, i),
    "index_add": lambda x, i: (aten.index_add.default, x, 1, i, x[:, :2]),
    "index_copy": lambda x, i: (aten.index_copy.default, x, 1, i, x[:, :2]),
    "index_fill": lambda x, i: (aten.index_fill.int_Scalar, x, 1, i, 0),
    "gather": lambda x, i: (aten.gather.default, x, 1, i[None]),
    "scatter": lambda x, i: (aten.scatter.value, x, 1, i[None], 0),
    "scatter_add": lambda x, i: (aten.scatter_add.default, x, 1, i[None], x),
    "take": lambda x, i: (aten.take.default, x[0], i),
    "embedding": lambda x, i: (aten.embedding.default, x.t(), i),
    "embedding_bag": lambda x, i: (aten._embedding_bag.default, x.t(), i, i[1:] * 0),
    "nll_loss": lambda x, i: (aten.nll_loss_forward.default, x[:2], i, None, 1, -4),
    "cross_entropy": lambda x, i: (aten.cross_entropy_loss.default, x[:2], i),
    "one_hot": lambda x, i: (aten.one_hot.default, i, 3),
    "multinomial": lambda x, i: (aten.multinomial.default, i.half(), 1),
    "assert_async": lambda x, i: (aten._assert_async.msg, i[0] < 3, "too high"),
}


def raises(function, *args):
    try:
        function(*args)
    except (IndexError, RuntimeError):
        return True
    return False


def call_of(name, index, device="cpu"):
    return CALLS[name](torch.randn(5, 3, device=device), torch.tensor([index, 1], device=device))


@pytest.mark.parametrize("name", CALLS)
def test_the_check_agrees_with_the_cpu_kernel(name):
    refused = []
    for index in (-4, -3, -1, 0, 2, 3):
        op, *args = call_of(name, index)
        refused.append(raises(check_operands, op, args, {}))
        assert refused[-1] == raises(op, *args), index
    assert any(refused) and not all(refused)


def test_a_rehearsal_changes_neither_its_operands_nor_the_random_state():
    x, chances = torch.zeros(8), torch.ones(8)
    state = torch.get_rng_state()
    check_operands(aten.bernoulli_.Tensor, (x, chances), {})
    assert not x.any() and torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
def test_whatever_passes_the_check_leaves_the_device_alive():
    for name in CALLS:
        for index in (-4, -3, -1, 0, 2, 3):
            op, *args = call_of(name, index, "cuda")
            if not raises(check_before_launch, op, args, {}):
                op(*args)
                torch.cuda.synchronize()
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_embedding_renorm_calls_its_table_self():
    def refused(row):
        args = torch.ones(3, 2), torch.tensor([row]), 1.0, 2.0
        return raises(check_operands, aten.embedding_renorm_.default, args, {})

    assert (refused(2), refused(3)) == (False, True)
