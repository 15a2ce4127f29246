"""The user's compile goes on as if nobody watched it."""

import threading

import pytest
import torch
from torch._inductor import codecache, compile_fx, config, pattern_matcher
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.fx.passes.infra.pass_manager import PassManager

import vkpass
from tests.watching.compiling import (
    POST,
    aten,
    commute,
    named,
    no_code_generation,
    sin_to_cos,
    step_named,
    watched,
    wave,
    waves,
)
from vkpass.capture import recording
from vkpass.watching import compilation, steps


def test_results_and_the_random_stream_are_those_of_an_unwatched_compile(device):
    def program(x):
        x.add_(1)
        return torch.nn.functional.dropout(x, 0.5) + torch.randn_like(x)

    def run():
        torch.manual_seed(0)
        x, compiled = torch.ones(4, 8, device=device), torch.compile(program)
        return [compiled(x), compiled(x), x, torch.rand(3, device=device)]

    expected = run()
    with vkpass.watch() as watcher:
        actual = run()
    assert all(map(torch.equal, expected, actual))
    # The second compile was a hit in Dynamo's cache and in Inductor's.
    assert step_named(watcher.report, "replace_random_passes").verdict in ("proved", "tested")
    assert watcher.report.ok, watcher.report


CALLS = []


@torch.library.custom_op("watch_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x + len(CALLS)


counted.register_fake(torch.empty_like)


def test_an_op_with_state_sees_only_the_users_calls_inside_the_block():
    CALLS.clear()
    compiled = torch.compile(lambda x, y: counted(x * y))
    with no_code_generation(), config.patch({POST: commute}), vkpass.watch() as watcher:
        compiled(*waves())
        compiled(*waves())
        assert len(CALLS) == 2
    assert step_named(watcher.report, "commute").verdict != "refuted"


def test_an_op_that_is_declared_stateful_never_runs_for_a_check():
    CALLS.clear()
    report = watched(lambda x, y: counted(wave(x, y)), waves(), {POST: commute}, stateful=[counted])
    assert len(CALLS) == 1
    assert step_named(report, "commute").verdict.clean


@pytest.mark.parametrize(
    ("owner", "name"),
    [(recording, "snapshot"), (recording, "finish_edit"), (steps, "Judge")],
    ids=["snapshot", "finish_edit", "Judge"],
)
def test_a_fault_inside_vkpass_is_unknown_and_the_compile_goes_on(monkeypatch, owner, name):
    def fault(*args, **kwargs):
        raise RuntimeError("planted")

    monkeypatch.setattr(owner, name, fault)
    with no_code_generation(), config.patch({POST: commute}), vkpass.watch() as watcher:
        assert torch.allclose(torch.compile(wave)(*waves()), wave(*waves()))
    step = step_named(watcher.report, "commute")
    assert (step.verdict, step.findings[0].kind) == ("unknown", "internal-error")


def test_every_patch_is_undone_also_after_an_exception():
    owners = [compile_fx, pre_grad, joint_graph, post_grad, GraphTransformObserver, PassManager]
    owners += [codecache.GuardedCache, pattern_matcher.PatternMatcherPass]

    def callables():
        return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]

    watched(wave, waves())
    before, settings = callables(), config.get_config_copy()
    with pytest.raises(KeyError), no_code_generation(), vkpass.watch() as watcher:
        result = torch.compile(wave)(*waves(grad=True))
        raise KeyError
    assert (callables(), config.get_config_copy()) == (before, settings)
    steps = len(watcher.report.steps)
    with no_code_generation():
        result.sum().backward()
    assert len(watcher.report.steps) == steps
    assert "backward graphs that were not compiled" in watcher.report.notes[0]


def test_watches_nest_and_leave_verify_alone():
    with vkpass.watch() as outer:
        assert not vkpass.verify(wave, waves(), [sin_to_cos], stage="post_grad").ok
        assert not outer.report.steps
        inner = watched(wave, waves(), {POST: sin_to_cos})
    assert named(outer.report, "refuted") == named(inner, "refuted") != []


def test_a_compile_on_another_thread_is_watched():
    def work():
        with config.patch({POST: sin_to_cos}), no_code_generation():
            torch.compile(wave)(*waves())

    with vkpass.watch() as watcher:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert watcher.report.verdict == "refuted"


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_checks(mode):
    with mode():
        report = watched(lambda x, y: wave(x, y) @ y.T, waves(), {POST: commute})
    assert report.ok and step_named(report, "commute").runs


@pytest.mark.gpu
def test_cuda_graphs_are_left_alone():
    model, x = torch.nn.Linear(8, 8).cuda(), waves()[0].cuda()
    compiled = torch.compile(lambda x: model(x).sin() * x, mode="reduce-overhead")
    with config.patch({POST: commute}), vkpass.watch() as watcher, torch.no_grad():
        results = [compiled(x).clone() for _ in range(3)]
    assert all(torch.allclose(result, model(x).sin() * x, atol=1e-5) for result in results)
    assert watcher.report.ok, watcher.report


def test_an_op_with_an_effect_runs_once(capfd):
    def program(x, y):
        aten._print("only once")
        return wave(x, y)

    assert watched(program, waves(), {POST: commute}).ok
    assert capfd.readouterr().out.count("only once") == 1


@pytest.mark.parametrize("name", ["name_of", "members_recorded"])
def test_a_fault_while_listening_neither_stops_the_compile_nor_hides_a_change(monkeypatch, name):
    monkeypatch.setattr(compilation, name, None)
    report = watched(wave, waves(), {POST: sin_to_cos})
    assert report.verdict == "refuted"
    assert report.findings[0].kind == "internal-error"
