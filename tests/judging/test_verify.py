import json

import pytest
import torch
from torch._inductor import config

import vkpass
from tests.cases import load_cases
from tests.rewriting import add_dead_clone, aten, kinds, randn, retarget, verify
from vkpass.capture import editing

CASES = load_cases("passes")
FOUND_AS = {
    "alias": "aliasing",
    "memory": "uninitialised",
    "metadata": "fake",
    "mutation": "mutation",
    "precision": "bits",
    "rng": "random-stream",
    "shape": "pinned-size",
    "special-value": "lost-nan",
}


def run(case, build, member):
    options = {"stage": "post_grad", "dynamic": case.DYNAMIC, "exact": hasattr(case, "EXACT")}
    with config.patch(case.CONFIG):
        return verify(*build(), [member], **options)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_real_fault_is_refuted_and_its_repair_is_not(case):
    report = run(case, case.build, case.faulty)
    assert report.steps[0].verdict == "refuted"
    finding = report.steps[0].findings[0]
    assert finding.kind == FOUND_AS.get(case.KIND, finding.kind)
    assert finding.node and f"{case.__name__.rpartition('.')[2]}.py" in finding.source
    assert run(case, case.build, case.sound).verdict.clean
    if hasattr(case, "build_benign"):
        run(case, case.build_benign, case.sound).assert_ok()


def test_a_change_of_rounding_inside_nested_custom_ops_passes_without_exact():
    case = CASES["norm_quant_skips_rounding"]
    verify(*case.build(), [case.faulty], stage="post_grad").assert_ok()


def check(passes, **options):
    return verify(lambda x: x.sin() + 1, (randn(4, 8),), passes, **options)


def idle(graph):
    pass


def test_a_pass_that_never_fires_is_not_ok_unless_allowed():
    report = check([idle, add_dead_clone])
    assert report.steps[0].verdict == "unchanged" and report.exit_code == 5
    with pytest.raises(AssertionError, match="idle never fired"):
        report.assert_ok()
    assert check([idle], allow_unchanged=True).ok
    assert check([idle, add_dead_clone], allow_unchanged=["idle"]).ok
    assert not check([idle, add_dead_clone], allow_unchanged=["add_dead_clone"]).ok


def test_an_unmet_expectation_fails_a_sound_pass():
    assert check([add_dead_clone], expect=[vkpass.count(aten.clone, before=0, after=1)]).ok
    report = check([add_dead_clone], expect=[vkpass.absent(aten.clone)])
    assert report.verdict.clean and report.exit_code == 1 and "unmet" in str(report)


def test_each_pass_is_charged_only_with_its_own_change():
    report = check([retarget(aten.sin.default, aten.cos.default), add_dead_clone])
    assert [step.verdict.clean for step in report.steps] == [False, True]
    assert report.steps[1].before is report.steps[0].after


def test_an_untouched_graph_that_differs_from_the_model_is_unknown():
    def model(x):
        return x * (2 if torch.compiler.is_dynamo_compiling() else 3)

    report = verify(model, (randn(4, 8),), [add_dead_clone], stage="post_grad")
    assert report.steps[0].verdict.clean
    assert report.verdict == "unknown" and kinds(report) == ["untouched-graph-differs"]


def test_small_errors_that_add_up_show_against_the_model():
    def nudge(graph):
        node = graph.find_nodes(op="call_function", target=aten.mul.Tensor)[0]
        node.update_arg(1, node.args[1] * (1 + 8e-7))

    report = verify(lambda x: x * 3.0, (randn(8, 64),), [nudge] * 12)
    assert all(step.verdict == "tested" for step in report.steps)
    assert report.verdict == "refuted" and "uncompiled model" in report.findings[0].message


def test_a_seed_repeats_a_report():
    def lose_nan(graph):
        node = graph.find_nodes(op="call_function", target=aten.sin.default)[0]
        with graph.inserting_before(node):
            node.args = (graph.call_function(aten.nan_to_num.default, node.args),)

    first, again, other = (check([lose_nan], seed=seed).to_json() for seed in (1, 1, 2))
    assert first == again != other
    assert json.loads(first)["verdict"] == "refuted"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": "late"}, "stage should be one of"),
        ({"seed": "1"}, "seed"),
        ({"expect": [aten.sin]}, "expect takes"),
        ({"allow_unchanged": ["nobody"]}, "'nobody'"),
        ({"donated": ["y"]}, "'y' names no tensor input; the inputs are x"),
        ({"domains": {"x": (2, 1)}}, "empty"),
        ({"waive": ["everything"]}, "cannot waive"),
        ({"waive": ["not-checked"]}, "cannot waive"),
        ({"kwargs": {"z": 1}}, "do not fit"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(vkpass.UsageError, match=message):
        check([add_dead_clone], **options)


def test_backward_needs_something_to_differentiate():
    with pytest.raises(vkpass.UsageError, match="gradient"):
        verify(lambda x: x + 1, (torch.arange(4),), [add_dead_clone], backward=True)


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_graph_past_the_size_limit_is_refused(monkeypatch, stage):
    monkeypatch.setattr(editing, "LARGEST_GRAPH", 3)
    with pytest.raises(vkpass.UsageError, match="more than 3 nodes"):
        check([add_dead_clone], stage=stage)
