import pytest
import torch

from tests.passes import programs as p
from vkpass.passes.cleanup import Cleanup


def dead(effect):
    def program(x):
        effect(x)
        return x * 2

    return program


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: (x + 1).t().split(2),
        lambda x: p.remember(x),
        lambda x: p.v1(p.bump, x=x),
        lambda x: p.v2(p.bump, x=x),
        lambda x: torch.empty(x.shape[0] * 2),
    ],
)
def test_dead_code_goes(effect):
    assert p.calls(p.after(dead(effect), [p.grid()], Cleanup(), mode="symbolic")) == ["mul"]


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: p.bump(x[0]),
        lambda x: x.t().add_(1),
        lambda x: torch.add(x, 1, out=x),
        lambda x: p.log(x),
        lambda x: torch.rand(3),
        lambda x: torch._assert_async(x.sum() > 0),
        lambda x: torch.native_batch_norm(x[2:], None, None, x[0], x[1], True, 0.1, 1e-5)[0],
        lambda x: torch.batch_norm_update_stats(x[2:], x[0], x[1], 0.1)[0],
    ],
)
def test_an_effect_stays(effect):
    gm = p.trace(dead(effect), p.grid())
    before = p.calls(gm)
    assert p.calls(p.apply(gm, [p.grid()], Cleanup())) == before


def test_unknown_calls_stay():
    def program(x):
        x.mul_(2)
        x[0].zero_()
        torch.relu_(x)
        return x

    gm = torch.fx.symbolic_trace(program)
    before = len(gm.graph.nodes)
    assert len(p.apply(gm, [p.grid()], Cleanup()).graph.nodes) == before


@pytest.mark.parametrize("name", ["pass_tests.remember", "pass_tests::remember.default"])
def test_an_op_with_hidden_state_can_be_kept(name):
    assert p.leaves_alone(Cleanup(keep=(name,)), dead(p.remember), p.grid())
