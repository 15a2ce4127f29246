import pytest
from torch.fx.passes import pass_manager
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.infra.pass_manager import PassManager, this_before_that_pass_constraint

import vkpass
from tests.watching.compiling import commute, sin_to_cos, wave, waves
from vkpass.values.snapshot import snapshot


def sound(module):
    commute(module.graph)
    return PassResult(module, True)


def faulty(module):
    copy = snapshot(module)
    sin_to_cos(copy.graph)
    return PassResult(copy, True)


def idle(module):
    return PassResult(module, False)


def broken(module):
    raise KeyError("planted")


def outcomes(*passes):
    report = vkpass.verify(wave, waves(), passes)
    return [(step.name, step.verdict.clean or step.verdict) for step in report.steps]


def test_each_member_is_a_step_in_the_order_that_the_manager_chose():
    order = this_before_that_pass_constraint(sound, faulty)
    assert outcomes(PassManager([faulty, sound], [order])) == [
        ("PassManager: sound", True),
        ("PassManager: faulty", "refuted"),
    ]


def test_a_manager_has_fired_if_any_member_has():
    assert vkpass.verify(wave, waves(), [PassManager([idle, sound])]).ok
    assert not vkpass.verify(wave, waves(), [PassManager([idle])]).ok


def test_a_member_that_raises_is_charged_alone_and_the_next_pass_runs():
    assert outcomes(PassManager([sound, broken]), sin_to_cos) == [
        ("PassManager: sound", True),
        ("PassManager: broken", "crashed"),
        ("sin_to_cos", "refuted"),
    ]


@pytest.mark.parametrize("member", [commute, sin_to_cos])
def test_the_older_manager_is_split_too(member):
    def on_module(module):
        member(module.graph)
        return module

    ((name, outcome),) = outcomes(pass_manager.PassManager([on_module]))
    assert (name, outcome) == ("PassManager: on_module", member is commute or "refuted")
