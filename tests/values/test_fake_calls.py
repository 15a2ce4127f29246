import pytest
import torch

from vkpass.compat.core import storage_id
from vkpass.compat.fakes import faking, static_fake_mode
from vkpass.values.fake_calls import FakeCalls


def facts(tensors):
    storages = [storage_id(t) for t in tensors]
    return [
        (t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, storages.index(storage_id(t)))
        for t in tensors
    ]


@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (lambda x, y: [x.t() + 1, y.double()], 1),
        (lambda x, y: [x[1:].t(), y.add_(1)], 1),
        (lambda x, y: list((x * y).chunk(2)), 1),
        (lambda x, y: [x.t_()], 2),
    ],
    ids=["new", "views", "shared", "changes its operand's layout"],
)
def test_a_remembered_result_is_like_a_computed_one(function, runs):
    calls, found, ran = FakeCalls(mode := static_fake_mode()), [], []
    with faking(mode):
        for _ in range(2):
            both = torch.empty(4, 6), torch.empty(4, 6)
            result = calls.result("f", both, lambda b=both: ran.append(1) or function(*b))
            found.append([*both, *result])
    assert len(ran) == runs and facts(found[0]) == facts(found[1])
    assert {*map(storage_id, found[0])}.isdisjoint(map(storage_id, found[1]))
