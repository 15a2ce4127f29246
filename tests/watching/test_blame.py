"""Which step is charged with a fault, and whether the fault reaches the compiled result."""

import copy

import pytest
import torch
from torch._inductor import compile_fx, config, pattern_matcher
from torch._inductor.fx_passes import post_grad
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import vkpass
from tests.cases import load_cases
from tests.watching.compiling import (
    POST,
    aten,
    commute,
    named,
    sin_to_cos,
    step_named,
    swap,
    watched,
    wave,
    waves,
)

CASES = load_cases("inductor")


def miscompiles(case):
    """Other releases of torch have other faults."""
    function, args = case.build()
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        expected, actual = function(*ours), torch.compile(function)(*theirs)
    return actual is theirs[0] or not torch.allclose(expected, actual, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_a_miscompile_of_inductors_is_blamed_on_its_pass(name):
    case = CASES[name]
    faulty = miscompiles(case)
    function, args = case.build()
    with vkpass.watch() as watcher, torch.no_grad():
        torch.compile(function, fullgraph=True)(*args)
    if not faulty:
        assert not named(watcher.report, "refuted")
        return
    guilty = next(step for step in watcher.report.steps if step.verdict == "refuted")
    assert case.GUILTY in guilty.name
    assert any("also shows in the compiled result" in note for note in guilty.notes)
    if name == "attention_key_permuted":
        assert "_sfdp_pattern_" in guilty.name
    if name == "cloned_slice_loses_offset":
        assert any("root cause: remove_noop_ops" in note for note in guilty.notes)
        cause = next(step for step in watcher.report.steps if step.name == "remove_noop_ops")
        assert cause.verdict.clean and guilty.name in cause.notes[-1]


@pytest.mark.parametrize("hook", ["joint_custom_pre_pass", "post_grad_custom_pre_pass", POST])
def test_a_users_hook_is_judged_under_its_own_name(hook):
    report = watched(wave, waves(), {hook: sin_to_cos})
    assert named(report, "refuted") == [f"{hook}: sin_to_cos"]
    assert step_named(watched(wave, waves(), {hook: commute}), "commute").verdict.clean


def test_a_faulty_partitioner_is_refuted(monkeypatch):
    partition = compile_fx.min_cut_rematerialization_partition

    def faulty(*args, **kwargs):
        forward, backward = partition(*args, **kwargs)
        swap(aten.cos.default, aten.sin.default)(backward.graph)
        return forward, backward

    monkeypatch.setattr(compile_fx, "min_cut_rematerialization_partition", faulty)
    assert named(watched(wave, waves(grad=True)), "refuted") == ["partitioner"]


def test_a_change_outside_every_known_pass_is_judged_too(monkeypatch):
    monkeypatch.setattr(post_grad, "FakeTensorUpdater", planted(post_grad.FakeTensorUpdater))
    (name,) = named(watched(wave, waves()), "refuted")
    assert name.startswith("post_grad_passes (before ")


def planted(updater):
    def make(subject):
        sin_to_cos(getattr(subject, "graph", subject))
        return updater(subject)

    return make


def test_a_lowering_pattern_is_judged_by_its_generated_code():
    def run(handler):
        matcher = pattern_matcher.PatternMatcherPass()
        pattern = pattern_matcher.CallFunction(aten.sin.default, pattern_matcher.Arg())
        pattern_matcher.register_lowering_pattern(pattern, pass_dict=matcher)(handler)
        with config.patch({POST: lambda graph: matcher.apply(graph)}), vkpass.watch() as watcher:
            torch.compile(wave)(*waves())
        return step_named(watcher.report, handler.__name__).verdict

    def lower_right(match, x):
        return torch._inductor.lowering.lowerings[aten.sin.default](x)

    def lower_wrong(match, x):
        return x

    assert (run(lower_right), run(lower_wrong)) == ("tested", "refuted")


def test_the_members_of_a_hidden_pass_manager_are_steps():
    def sound(module):
        commute(module.graph)
        return PassResult(module, True)

    def faulty(module):
        sin_to_cos(module.graph)
        return PassResult(module, True)

    manager = PassManager([sound, faulty])
    report = watched(wave, waves(), {POST: lambda graph: manager(graph.owning_module)})
    assert named(report, "refuted") == [f"{POST}: <lambda>: faulty"]
    assert step_named(report, "sound").verdict.clean
    assert manager.passes == [sound, faulty]


def test_a_pass_that_raises_fails_the_compile_as_usual_and_is_crashed():
    def broken(graph):
        raise KeyError("planted")

    with config.patch({POST: broken}), vkpass.watch() as watcher:  # noqa: SIM117
        with pytest.raises(Exception, match="planted"):
            torch.compile(wave)(*waves())
    assert named(watcher.report, "crashed") == [f"{POST}: broken"]


def test_a_wrong_gradient_in_the_joint_graph_is_confirmed_by_the_backward_code():
    hook = {"joint_custom_post_pass": swap(aten.cos.default, aten.sin.default)}
    with config.patch(hook), vkpass.watch() as watcher:
        result = torch.compile(wave)(*waves(grad=True))
        step = step_named(watcher.report, "swap_ops")
        assert step.verdict == "refuted" and "was not compiled" in step.notes[0]
        result.sum().backward()
    assert "also shows in the compiled result" in step.notes[0]


def test_a_fault_that_a_later_pass_undoes_does_not_show():
    undo = swap(aten.cos.default, aten.sin.default)
    hooks = {"post_grad_custom_pre_pass": sin_to_cos, POST: undo}
    with config.patch(hooks), vkpass.watch() as watcher:
        torch.compile(wave)(*waves())
    assert "does not show in the compiled" in step_named(watcher.report, "sin_to_cos").notes[0]
