"""`audit` on a user's own patterns."""

import ctypes
import functools
import math
import runpy
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._inductor.pattern_matcher import PatternMatcherPass

import vkpass
from tests.auditing import patterns
from tests.auditing.patterns import with_handler
from vkpass.auditing.baseline import Baseline, Record
from vkpass.auditing.building import build_programs
from vkpass.auditing.catalogue import patterns_in
from vkpass.auditing.compiling import Compiled
from vkpass.auditing.reaching import matchers_held_by
from vkpass.auditing.reproducers import for_a_compile
from vkpass.auditing.variety import reorders_pieces
from vkpass.capture.calling import resolve_passes
from vkpass.compat.pattern_trees import examples_kept
from vkpass.compat.patterns import entries
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.options import Options
from vkpass.results import Counterexample, Finding, Kind, Report, Step, UsageError, Verdict

TWINS = [patterns.transposes, patterns.subtractions, patterns.concatenations, patterns.products]
TWINS += [patterns.tiles, patterns.activations]


@pytest.mark.parametrize("make", TWINS)
def test_a_planted_fault_is_refuted_with_a_small_program(make):
    (step,) = vkpass.audit(make(sound=False), programs=10).steps
    assert step.verdict == "refuted"
    assert step.name.startswith(f"{make.__name__}: ")
    assert len(step.findings[0].counterexample.program.splitlines()) <= 10


@pytest.mark.parametrize("make", TWINS)
def test_the_sound_twin_is_tested(make):
    report = vkpass.audit(make(sound=True), programs=10)
    assert report.ok
    assert (report.figures["patterns"], report.figures["fired"]) == (1, 1)
    assert len(report.steps[0].runs) >= 5


@pytest.mark.parametrize("sound", [False, True])
def test_a_kernel_gets_sizes_that_it_can_run_on(sound):
    with examples_kept():
        matcher = patterns.kernels(sound=sound)
    (step,) = vkpass.audit(matcher, programs=0).steps
    assert step.verdict == ("tested" if sound else "refuted")


@pytest.mark.parametrize("name", ["unbind_cat_to_view", "replace_randint"])  # one has no inputs
def test_a_fault_of_inductors_is_confirmed_and_reproduced_without_vkpass(name, device, tmp_path):
    report = vkpass.audit("inductor", only=name, programs=0, device=device, reproducers=tmp_path)
    (fault, *_) = (f for f in report.steps[0].findings if f.verdict == "refuted")
    path = Path(fault.counterexample.reproducer)
    assert "vkpass" not in path.read_text()
    with pytest.raises(AssertionError):
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["scatter_upon_const_tensor", "*_sfdp_pattern_2[!0-9]*"])
def test_a_pattern_that_needs_a_device_or_tf32_fires_on_a_gpu(name):
    report = vkpass.audit("inductor", only=name, programs=0, device="cuda")
    assert report.figures["fired"] == report.figures["patterns"]


@pytest.mark.parametrize("order, reordered", [([0, 1], False), ([1, 0], True), ([0, 0], True)])
def test_a_reordered_list_is_told_from_one_in_order(order, reordered):
    def program(x):
        pieces = x.unbind()
        return torch.cat([pieces[index] for index in order])

    assert reorders_pieces(torch.fx.symbolic_trace(program).graph) == reordered


def test_a_reproducer_fails_on_a_fault_within_the_usual_tolerance(tmp_path):
    (pattern,) = patterns_in(resolve_passes(patterns.products(sound=True)))
    (program,) = build_programs(pattern, Options(), torch.device("cpu"), 1, math.inf).programs
    shown = Counterexample("given inputs", expected="1e-6", actual="5e-6")
    finding = Finding(Kind.VALUE, "differs", counterexample=shown)
    for_a_compile(finding, program, replace(pattern, owner=None), tmp_path)
    assert "rtol=0.0001, atol=1e-06" in Path(shown.reproducer).read_text()


@pytest.mark.parametrize("error, verdict", [(2e-5, "tested"), (1e-2, "refuted")])
def test_generated_code_may_round_differently(error, verdict):
    with examples_kept():
        (pattern,) = patterns_in(resolve_passes(patterns.products(sound=True)))
    (program,) = build_programs(pattern, Options(), torch.device("cpu"), 1, math.inf).programs
    code = Compiled(pattern, program, Options(), lambda x, w: -(x @ w) * (1 + error))
    assert code.judge(program, (), [TrialKind.GIVEN]).verdict == verdict


def test_the_patterns_that_a_pass_holds_are_found():
    class Holder:
        def __init__(self):
            self.matchers = {"large graphs": patterns.transposes(sound=False)}

        def __call__(self, graph):
            if len(graph.nodes) > 3:
                self.matchers["large graphs"].apply(graph)

    (step,) = vkpass.audit([Holder()], programs=0).steps
    assert (step.name, step.verdict) == ("Holder: cancel", "refuted")


def _helper(graph):
    return [patterns.WRONG_PRODUCTS.apply(graph) for _ in range(1)]


def _through_a_helper(graph):
    if len(graph.nodes) > 3:
        _helper(graph)


class _ThroughItsClass:
    matchers = frozenset([patterns.WRONG_PRODUCTS])

    def __init__(self):
        self.name = patterns.SOUND_PRODUCTS.pass_name  # it never applies this one

    def __call__(self, graph):
        if len(graph.nodes) > 3:
            self.rewrite(graph)

    def rewrite(self, graph):
        for matcher in self.matchers:
            matcher.apply(graph)


class _ThroughASlot:
    __slots__ = ("run",)

    def __init__(self):
        self.run = functools.partial(PatternMatcherPass.apply, patterns.WRONG_PRODUCTS)

    def __call__(self, graph):
        if len(graph.nodes) > 3:
            self.run(graph)


@pytest.mark.parametrize("graph_pass", [_through_a_helper, _ThroughItsClass(), _ThroughASlot()])
def test_the_patterns_that_a_pass_can_reach_are_found(graph_pass):
    assert matchers_held_by(graph_pass) == [patterns.WRONG_PRODUCTS]


def test_other_work_of_the_pass_is_no_firing():
    matcher = with_handler(lambda: None)

    def with_copies(graph):
        matcher.apply(graph)
        output = graph.output_node()
        for result in output.all_input_nodes:
            with graph.inserting_before(output):
                copy = graph.call_function(torch.ops.aten.clone.default, (result,))
            output.replace_input_with(result, copy)

    assert verdicts([with_copies], only="on_sine") == [("unknown", [Kind.NOT_CHECKED])]


def test_the_reproducer_fails_until_the_pass_is_mended(tmp_path, monkeypatch):
    report = vkpass.audit(patterns.WRONG_PRODUCTS, programs=0, reproducers=tmp_path)
    path = report.steps[0].findings[0].counterexample.reproducer

    def run():
        (test,) = (f for name, f in runpy.run_path(path).items() if name.startswith("test_"))
        test()

    with pytest.raises(vkpass.VerificationError):
        run()
    monkeypatch.setattr(patterns, "WRONG_PRODUCTS", patterns.SOUND_PRODUCTS)
    run()


def verdicts(matcher, **options):
    report = vkpass.audit(matcher, programs=0, **options)
    return [(str(step.verdict), [f.kind for f in step.findings]) for step in report.steps]


@pytest.mark.parametrize(
    "handler, extra_check, expected",
    [
        (lambda: None, lambda match: True, ("unknown", [Kind.NOT_CHECKED])),
        (lambda: None, lambda match: False, ("unknown", [Kind.NOT_CHECKED])),
        (lambda: {}["lost"], lambda match: True, ("crashed", [Kind.PASS_RAISED])),
        (lambda: ctypes.string_at(0), lambda match: True, ("crashed", [Kind.PROCESS_DIED])),
    ],
    ids=["declines", "is refused", "raises", "segfaults"],
)
def test_a_pattern_that_cannot_be_judged_fails_alone(handler, extra_check, expected):
    assert verdicts(with_handler(handler, extra_check)) == [expected, ("tested", [])]


def test_patterns_that_the_time_does_not_reach_are_unknown():
    found = verdicts(with_handler(lambda: time.sleep(1000)), seconds=1)
    assert found == [("unknown", [Kind.NOT_CHECKED])] * 2


def test_a_filter_selects_patterns_by_name():
    assert verdicts(with_handler(lambda: None), only="cosine", jobs=2) == [("tested", [])]


@pytest.mark.parametrize("sound", [False, True])
def test_a_lowering_is_judged_through_a_real_compile(sound):
    (step,) = vkpass.audit(patterns.lowerings(sound=sound), programs=0).steps
    assert step.verdict == ("tested" if sound else "refuted")


def test_a_lowering_is_neither_proved_nor_exact():
    found = verdicts(patterns.lowerings(sound=True), require_proof=True, exact=True)
    assert found == [("unknown", [Kind.NOT_CHECKED] * 2)]


@pytest.mark.parametrize("dtypes, verdict", [([torch.float32], "tested"), (None, "unknown")])
def test_require_proof_needs_a_proof_of_every_program(dtypes, verdict):
    """Integers wrap, so nothing is proved about their products."""
    matcher = patterns.products(sound=True)
    (entry,) = entries(matcher)
    check = entry.extra_check
    entry.extra_check = lambda match: (
        (not dtypes or match.output_node().meta["val"].dtype in dtypes) and check(match)
    )
    assert verdicts(matcher, require_proof=True)[0][0] == verdict


@pytest.mark.parametrize(
    "old, new, ok",
    [
        ("refuted", "unknown", False),
        ("tested", "unknown", False),
        ("unknown", "unknown", True),
        ("unknown", "tested", True),
    ],
)
def test_a_baseline_fails_if_a_pattern_can_no_longer_be_checked(old, new, ok):
    baseline = Baseline({"a": Record(Verdict(old), ["value"] * (old == "refuted"))})
    report = Report("audit", steps=[Step("a", Verdict(new))])
    baseline.compare(report, unfinished=[], existing=["a"])
    assert report.ok == ok


def test_a_spelling_that_no_trace_has_refutes_nothing():
    vkpass.audit(patterns.floors()).assert_ok()


def test_verify_does_not_run_a_lowering():
    args = torch.randn(4, 4), torch.randn(4, 4)
    report = vkpass.verify(lambda x, w: -x @ -w, args, [patterns.lowerings(sound=True)])
    assert [step.verdict for step in report.steps] == ["unknown"]


@pytest.mark.parametrize(
    "passes, options, cause",
    [
        ([], {}, "empty"),
        (lambda graph: None, {}, "no PatternMatcherPass"),
        (patterns.SOUND_PRODUCTS, {"only": "softmax"}, "no pattern has"),
        (patterns.SOUND_PRODUCTS, {"only": [3]}, "only"),
        (patterns.SOUND_PRODUCTS, {"jobs": 0}, "jobs"),
        (patterns.SOUND_PRODUCTS, {"seconds": -1}, "seconds"),
        (patterns.SOUND_PRODUCTS, {"device": "abacus"}, "device"),
        (patterns.SOUND_PRODUCTS, {"baseline": "missing.json"}, "no such baseline"),
        (patterns.SOUND_PRODUCTS, {"update": True}, "baseline"),
    ],
)
def test_bad_input_names_its_cause(passes, options, cause):
    with pytest.raises(UsageError, match=cause):
        vkpass.audit(passes, **options)
