import os
import random

import pytest
import torch

import vkpass
from tests.fuzzing import subjects as s
from tests.fuzzing.subjects import failures, fuzz_centre, program_of, statements
from tests.rewriting import randn, retarget
from vkpass.programs.probing import harmless_pass
from vkpass.results import progress

aten = torch.ops.aten


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_forgotten_keyword_is_found_and_shrunk(stage, device):
    args = [tensor.to(device) for tensor in s.centre_args()]
    report = vkpass.fuzz(s.centre, args, [s.add_to_sub_dropping_alpha], stage=stage)
    [step] = failures(report)
    assert report.steps[0].verdict.clean and report.exit_code == 1
    assert statements(step) == [
        "neg = aten.neg.default(mean)",
        "add = aten.add.Tensor(x, neg, alpha=0.5)",
        "return add",
    ]
    assert [tensor.item() for tensor in step.findings[0].counterexample.inputs] == [1, 1]


def test_the_mended_pass_is_tested_on_the_whole_budget_and_leaves_everything_alone():
    args = s.centre_args()
    states = torch.get_rng_state(), random.getstate()
    report = vkpass.fuzz(s.centre, args, [s.add_to_sub], programs=60)
    assert report.ok and report.verdict == "tested" and not report.findings
    assert report.figures["tried"] >= report.figures["valid"] == 60 > report.figures["fired"] > 20
    assert len(report.steps[-1].runs) + report.figures["undecided"] == report.figures["fired"]
    assert all(map(torch.equal, args, s.centre_args())) and not args[0].is_shared()
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_a_seed_repeats_for_any_number_of_workers(monkeypatch):
    monkeypatch.setattr("vkpass.fuzzing.corpus._SINGLES_FIRST", 0)
    monkeypatch.setattr("vkpass.fuzzing.corpus._SINGLES_LATER", 0.3)
    settings = [(1, 1), (1, 3), (2, 1)]
    one, three, other = (
        fuzz_centre(s.add_to_sub, programs=60, seed=n, jobs=j) for n, j in settings
    )
    assert one.to_json() == three.to_json()
    assert one.steps[-1].runs != other.steps[-1].runs
    assert max(run.count("; ") for run in one.steps[-1].runs) in (1, 2)


def test_a_search_in_which_the_pass_never_fires_is_not_ok():
    idle = retarget(aten.erf.default, aten.erfc.default)
    assert fuzz_centre(idle, programs=5).exit_code == 5
    assert fuzz_centre(idle, programs=5, allow_unchanged=True).ok


def test_a_pass_that_fires_on_no_near_miss_has_not_been_searched():
    class OnlyOnTheModel:
        def __call__(self, graph):
            if any("in centre" in (node.stack_trace or "") for node in graph.nodes):
                harmless_pass(graph)

    report = fuzz_centre(OnlyOnTheModel(), programs=25)
    assert report.steps[0].verdict == "proved" and report.exit_code == 5


def test_a_crash_is_reported_apart_and_hides_no_miscompile():
    report = fuzz_centre(s.raises_on_half)
    assert {(step.verdict, step.findings[0].kind) for step in failures(report)} == {
        ("crashed", "pass-raised"),
        ("refuted", "value"),
    }


def test_a_segfault_is_a_finding_and_the_search_goes_on():
    crash, miscompile = failures(fuzz_centre(s.segfaults_on_half))
    assert crash.findings[0].kind == "process-died" and "float16" in program_of(crash)
    assert "segfaults_on_half" in crash.findings[0].detail
    assert miscompile.verdict == "refuted"


def test_a_hang_is_a_finding_and_the_search_goes_on(monkeypatch):
    monkeypatch.setattr("vkpass.programs.failures._ATTEMPTS_AT_A_HANG", 1)
    report = fuzz_centre(s.hangs_on_alpha, programs=12, timeout=5)
    [step] = failures(report)
    assert step.findings[0].kind == "hang" and "alpha" in program_of(step)
    assert report.figures["valid"] == 12


def test_a_pass_that_dies_on_the_model_itself_is_reported():
    args = [tensor.half() for tensor in s.centre_args()]
    report = vkpass.fuzz(s.centre, args, [s.segfaults_on_half], programs=3)
    assert report.steps[0].findings[0].kind == "process-died"


@torch.library.custom_op("fuzz_test::packed_only", mutates_args=())
def packed_only(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32:
        os.abort()
    return x.contiguous() + 1


packed_only.register_fake(lambda x: x.new_empty(x.shape))


def test_a_kernel_that_dies_before_any_pass_is_only_a_warning():
    report = vkpass.fuzz(lambda x: packed_only(x), [randn(2, 3)], [harmless_pass], programs=8)
    assert report.ok and [finding.kind for finding in report.findings] == ["process-died"]


def test_ctrl_c_keeps_what_was_found():
    def interrupt(activity, done, total):
        if activity.startswith("searching") and done == limit:
            raise KeyboardInterrupt

    with progress.listening(interrupt):
        limit = 30
        found = fuzz_centre(s.add_to_sub_dropping_alpha, keep_going=True)
        limit = 3
        nothing = fuzz_centre(s.add_to_sub)
    assert found.verdict == "refuted" and found.figures["valid"] == 30
    assert nothing.verdict == "unknown" and "interrupted after 3" in str(nothing)


def test_a_fault_that_needs_earlier_programs_is_not_ok():
    calls = []

    def tires(graph):
        calls.append(1)
        (retarget(aten.relu.default, aten.abs.default) if len(calls) > 3 else harmless_pass)(graph)

    report = fuzz_centre(tires, programs=5)
    assert report.verdict == "unknown" and report.figures["unconfirmed"]


def drop_abs_of_inputs(graph):
    for node in graph.find_nodes(op="call_function", target=aten.abs.default):
        readers = {user.target for user in node.users}
        if node.args[0].op == "placeholder" and readers == {aten.sqrt.default}:
            next(iter(node.users)).args = node.args
    harmless_pass(graph)


def test_programs_keep_to_a_declared_domain():
    model, args = lambda x, y: x.abs().sqrt() + y, [randn(2, 3).abs(), randn(2, 3)]
    assert vkpass.fuzz(model, args, [drop_abs_of_inputs], programs=1).verdict == "refuted"
    report = vkpass.fuzz(model, args, [drop_abs_of_inputs], domains={"x": (0, 9)}, programs=40)
    assert report.verdict == "tested"


def test_a_pre_grad_pass_sees_torch_functions_and_methods():
    def softmax_on_last(graph):
        for node in graph.find_nodes(op="call_method", target="softmax"):
            node.target, node.op, node.args = torch.softmax, "call_function", (node.args[0], -1)

    report = vkpass.fuzz(
        lambda x: x.softmax(1) * 2, [randn(3, 4)], [softmax_on_last], stage="pre_grad"
    )
    assert report.steps[0].verdict.clean
    assert ".softmax(" in program_of(failures(report)[0])


def test_gradients_are_searched_too():
    def drop_alpha(graph):
        for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
            node.kwargs = {}

    report = fuzz_centre(drop_alpha, backward=True)
    assert "alpha" in program_of(failures(report)[0])


def test_a_large_model_is_cut_down_around_the_pass():
    def deep(x, mean):
        for _ in range(8):
            x = s.centre(x.sin().cos(), mean)
        return x

    [step] = failures(vkpass.fuzz(deep, s.centre_args(), [s.add_to_sub_dropping_alpha]))
    assert len(statements(step)) == 3


def test_cond_and_graph_breaks_do_not_stop_a_search():
    def branching(x, mean):
        return s.centre(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), mean)

    def breaking(x, mean):
        return s.centre(x * 2 if x.sum() > 0 else x * 3, mean)

    for model, stage in ((branching, "aten"), (breaking, "post_grad")):
        report = vkpass.fuzz(model, s.centre_args(), [s.add_to_sub_dropping_alpha], stage=stage)
        assert report.verdict == "refuted"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"programs": 0}, "programs should be"),
        ({"programs": None}, "needs a budget"),
        ({"seconds": "1"}, "seconds should be"),
        ({"jobs": 0}, "jobs should be"),
        ({"timeout": float("nan")}, "timeout should be"),
        ({"stage": "late"}, "stage should be"),
        ({"seed": -1}, "seed should be"),
        ({"reproducers": __file__}, "no writable folder"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(vkpass.UsageError, match=words):
        fuzz_centre(s.add_to_sub, **options)


def test_a_model_without_weights_is_refused():
    with pytest.raises(vkpass.UsageError, match="real tensors"):
        vkpass.fuzz(s.centre, [tensor.to("meta") for tensor in s.centre_args()], [s.add_to_sub])


def test_a_fault_that_needs_dynamic_sizes_is_a_warning_unless_they_were_asked_for():
    def pins_sizes(graph):
        [int(size) for size in next(iter(graph.nodes)).meta["val"].shape]
        harmless_pass(graph)

    model, args = lambda x: x.sin(), [randn(3)]
    report = vkpass.fuzz(model, args, [pins_sizes], programs=40)
    assert report.ok and [finding.kind for finding in report.findings] == ["pinned-size"]
    assert vkpass.fuzz(model, args, [pins_sizes], programs=1, dynamic=True).verdict == "refuted"


def test_a_search_does_not_return_every_part_of_a_wide_split():
    def look(graph):
        assert len(graph.output_node().args[0]) < 32
        harmless_pass(graph)

    assert vkpass.fuzz(lambda x: x.unbind()[0].sin(), [randn(40, 2)], [look], programs=40).ok
