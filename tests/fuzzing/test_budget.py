"""A search keeps to its budget, and is not ok with what it left unchecked."""

import time

import pytest
import torch

import vkpass
from tests.fuzzing import subjects as s
from tests.fuzzing.subjects import failures, fuzz_centre
from tests.rewriting import randn
from vkpass.fuzzing import baseline, search
from vkpass.numeric.inputs.resizing import refitted
from vkpass.ops.declarations import Declarations
from vkpass.programs.probing import harmless_pass
from vkpass.programs.program import Call, Input, Program, Ref
from vkpass.programs.running import Invalid, run
from vkpass.results import Finding, Kind
from vkpass.workers import OutOfTime, Pool

aten = torch.ops.aten


def kinds(report):
    return [(finding.kind, finding.verdict) for finding in report.findings]


def test_a_search_that_is_cut_short_is_not_ok():
    report = fuzz_centre(s.add_to_sub, seconds=1e-3)
    assert report.figures["valid"] == 0 and kinds(report) == [("not-checked", "unknown")]


def test_a_pool_stops_a_running_task_at_the_deadline():
    with Pool(time.sleep, timeout=3600) as pool, pytest.raises(OutOfTime):
        list(pool.run([3600], until=time.monotonic() + 0.2))


def test_a_search_does_not_wait_out_the_timeout_of_a_hang(monkeypatch):
    monkeypatch.setattr(search, "_STALLED_SECONDS", 0)
    monkeypatch.setattr(search, "_STALLED_FACTOR", 0)
    monkeypatch.setattr("vkpass.fuzzing.fuzzer._ENOUGH", 0)
    report = fuzz_centre(s.hangs_on_alpha, seconds=3, timeout=3600)
    assert report.verdict == "unknown" and not failures(report)


@pytest.mark.parametrize(
    "call",
    [
        Call("aten.add.Tensor", (Ref("row"), Ref("column")), results=("out",), edited=True),
        Call("aten.repeat.default", (Ref("row"), [1 << 20]), results=("out",), edited=True),
    ],
)
def test_a_huge_result_is_refused_before_it_is_allocated(call):
    def program(size):
        inputs = {"row": Input(torch.ones(size)), "column": Input(torch.ones(size, 1))}
        return Program(inputs, (call,), ("out",))

    with pytest.raises(Invalid, match="far larger"):
        run(program(1 << 20), Declarations(), 1 << 22)
    assert run(program(2), Declarations(), 1 << 22).values["out"].numel()


def test_a_huge_input_is_not_made():
    with pytest.raises(ValueError, match="too large"):
        refitted(torch.ones(1 << 20, 1), (1 << 20, 1 << 20))


@torch.library.custom_op("fuzz_budget::slow_unless_float", mutates_args=())
def slow_unless_float(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0 if x.dtype in (torch.float32, torch.float64) else 3600)
    return x.contiguous() + 1


slow_unless_float.register_fake(lambda x: x.new_empty(x.shape))


def test_a_program_that_is_slow_without_the_pass_is_no_hang(monkeypatch):
    mutants = iter([torch.float16, torch.float64])

    def next_program(_):
        if dtype := next(mutants, None):
            call = Call("torch.ops.fuzz_budget.slow_unless_float.default", (Ref("x"),), {}, ("y",))
            return Program({"x": Input(torch.ones(2, dtype=dtype))}, (call,), ("y",), False, ("",))

    monkeypatch.setattr("vkpass.fuzzing.corpus.Corpus.next_program", next_program)
    model = lambda x: slow_unless_float(x)  # noqa: E731
    report = vkpass.fuzz(model, [randn(2)], [harmless_pass], programs=2, timeout=3)
    assert report.ok and kinds(report) == [("not-checked", None)]


def test_slow_judging_of_the_model_is_no_hang(monkeypatch):
    monkeypatch.setattr(baseline, "judge_passes", lambda *_, **__: time.sleep(3600))
    report = fuzz_centre(s.add_to_sub, timeout=2)
    assert report.verdict == "unknown" and not report.steps


def test_a_pass_that_hangs_on_the_model_is_charged(monkeypatch):
    monkeypatch.setattr("vkpass.fuzzing.fuzzer.programs_of", lambda *_, **__: [])
    [step] = failures(fuzz_centre(lambda graph: time.sleep(3600), timeout=3))
    assert step.findings[0].kind == "hang"


@torch.library.custom_op("fuzz_budget::gpu_only", mutates_args=(), device_types="cuda")
def gpu_only(x: torch.Tensor) -> torch.Tensor:
    return x + 1


gpu_only.register_fake(torch.empty_like)


def test_a_program_that_the_pass_makes_undecidable_is_not_ok():
    def fuses_with_alpha(graph):
        s.add_to_sub(graph)
        if any("alpha" in node.kwargs for node in graph.nodes):
            for node in graph.find_nodes(op="call_function", target=aten.relu.default):
                node.target = torch.ops.fuzz_budget.gpu_only.default

    report = fuzz_centre(fuses_with_alpha, programs=12)
    assert report.verdict == "unknown" and report.figures["undecided"]


def test_a_difference_that_only_the_whole_program_shows_is_charged_to_the_pass(monkeypatch):
    def marks_other_dims(graph):
        for node in graph.find_nodes(op="call_method", target="softmax"):
            node.op, node.target = "call_function", torch.softmax
            node.meta["differs"] = node.args[1] != 1

    def compare_with_model(capture, *_, **__):
        nodes = (node for graph in capture.graphs for node in graph.history.final.graph.nodes)
        return [Finding(Kind.VALUE, "differs")] * any(node.meta.get("differs") for node in nodes)

    monkeypatch.setattr("vkpass.judging.passes.compare_with_model", compare_with_model)
    monkeypatch.setattr("vkpass.programs.failures.Shrinker.smallest", lambda *_, **__: None)
    report = vkpass.fuzz(
        lambda x: x.softmax(1), [randn(3, 4)], [marks_other_dims], stage="pre_grad"
    )
    assert [(step.name, step.graph) for step in failures(report)] == [
        ("marks_other_dims", "a nearby program")
    ]
