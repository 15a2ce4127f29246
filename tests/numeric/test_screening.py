import pytest
import torch

from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.screening import screen
from vkpass.numeric.settings import Settings
from vkpass.options import Options
from vkpass.values.example import Example

aten = torch.ops.aten
SHAPES = [(1025, 2048), (300, 3, 200), (100_001,), (4099, 3)]


def agrees(before, after, shape, dtype=torch.bfloat16, **options):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    sides = (GraphSubject(torch.fx.symbolic_trace(side)) for side in (before, after))
    return screen(
        *sides, Example([x], ["x"]), Settings(Options(**options)), Conditions()
    ).values_agree


def silu(x):
    return aten.silu.default(x)


def expanded(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_another_rounding_agrees_and_one_wrong_element_does_not(shape, dtype):
    def wrong(x):
        result = expanded(x)
        result.view(-1)[-1:].add_(1)
        return result

    assert agrees(silu, expanded, shape, dtype)
    assert not agrees(silu, wrong, shape, dtype)


def test_a_few_percent_in_one_row_is_more_than_bfloat16_explains():
    def scaled(x):
        result = silu(x)
        result[700].mul_(1.04)
        return result

    assert not agrees(silu, scaled, SHAPES[0])


def test_exact_allows_no_other_rounding():
    assert agrees(silu, silu, SHAPES[1], exact=True)
    assert not agrees(silu, expanded, SHAPES[1], exact=True)


def test_infinities_are_compared_and_hide_nothing():
    def masked(body, fill=-torch.inf):
        return lambda x: body(x).masked_fill(x < 0, fill)

    assert agrees(masked(silu), masked(expanded), SHAPES[1])
    assert not agrees(masked(silu), masked(silu, 0.0), SHAPES[1])
    assert not agrees(masked(silu), masked(torch.relu), SHAPES[1])


def test_rounding_that_a_cancellation_magnifies_is_allowed():
    assert agrees(lambda x: x * 3.1 - x * 3.0, lambda x: x * 0.1, SHAPES[1])


SLOTS = torch.zeros(8)


@torch.library.custom_op("screening_test::store", mutates_args=())
def store(x: torch.Tensor, start: int) -> torch.Tensor:
    SLOTS.copy_(x[start:][:8])
    return x.clone()


def test_state_outside_the_arguments_is_compared():
    def storing(start):
        return lambda x: torch.ops.screening_test.store.default(x, start)

    assert agrees(storing(0), storing(-100), (100,))
    assert not agrees(storing(0), storing(1), (100,))
    assert not SLOTS.any()
