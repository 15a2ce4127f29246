import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import vkpass
from vkpass.capture.edit import Edit
from vkpass.capture.invocation import label_outputs
from vkpass.judging import methods
from vkpass.judging.judge import Judge
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.settings import Budget, Contract, Settings
from vkpass.options import Options
from vkpass.results import Kind, Verdict
from vkpass.values.example import Example

aten = torch.ops.aten
SCREENED = Budget(input_bytes=0)


class Function(Subject):
    can_widen = False

    def __init__(self, function):
        super().__init__()
        self.function = function

    def execute(self, machine, observer):
        return label_outputs([self.function(*machine.outcome.inputs)])


def ramp():
    return torch.linspace(-2, 2, 32).view(4, 8)


def graph_of(function):
    return make_fx(lambda x: [function(x)], tracing_mode="fake")(ramp())


def judged(before, after, *, contract=None, budget=None):
    """`after` is a function to trace, or a `Subject`."""
    module, candidate = graph_of(before), after if isinstance(after, Subject) else None
    edit = Edit("pass", "forward", module, module if candidate else graph_of(after))
    judge = Judge(Settings(Options(), contract or Contract(), budget or Budget()))
    return judge(edit, Example([ramp()], ["x"]), candidate)


def double(x):
    return x * 2


def transposed_double(x):
    return (x.t().contiguous() * 2).t()


@pytest.mark.parametrize("budget", [Budget(), SCREENED], ids=["whole", "screened"])
@pytest.mark.parametrize(
    ("function", "verdict"),
    [(lambda x: x + x, "tested"), (lambda x: x * 3, "refuted"), (transposed_double, "refuted")],
)
def test_any_subject_can_be_the_candidate(function, verdict, budget):
    step = judged(double, Function(function), budget=budget)
    assert step.verdict == verdict and (step.runs or verdict == "refuted")


@pytest.mark.parametrize("budget", [Budget(), Budget(whole_nodes=0), SCREENED])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "tested"), (2, "refuted")])
def test_the_budget_does_not_change_a_verdict(factor, verdict, budget):
    assert judged(double, lambda x: x + x * factor, budget=budget).verdict == verdict


def test_a_difference_that_is_too_large_to_confirm_is_unknown_unless_it_is_gross():
    budget = Budget(input_bytes=0, confirm_bytes=0)
    assert judged(double, Function(lambda x: x * 2.01), budget=budget).verdict == "unknown"
    assert judged(double, Function(lambda x: x * 3), budget=budget).verdict == "refuted"


@pytest.mark.parametrize(("restored", "verdict"), [(True, "tested"), (False, "refuted")])
def test_strides_count_unless_the_compile_restores_them(restored, verdict):
    contract = Contract(is_restored=lambda kind, label: restored)
    assert judged(double, transposed_double, contract=contract).verdict == verdict
    assert judged(double, lambda x: -transposed_double(x), contract=contract).verdict == "refuted"


def test_an_inconclusive_difference_is_unknown_and_others_still_refute():
    contract = Contract(inconclusive={Kind.VALUE: "the test says so"})
    assert judged(double, lambda x: x * 3, contract=contract).verdict == "unknown"
    assert judged(double, lambda x: x[1:] * 2, contract=contract).verdict == "refuted"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "proved"), (2, "refuted")])
def test_a_second_prover_can_join_and_a_counterexample_beats_it(monkeypatch, factor, verdict):
    def proves_anything(judgement):
        judgement.step.verdict = Verdict.PROVED

    monkeypatch.setattr(methods, "METHODS", (proves_anything, *methods.METHODS))
    assert judged(double, lambda x: x + x * factor).verdict == verdict


def test_a_report_lists_only_the_declarations_that_were_used():
    def sin_to_cos(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default

    def listed(**declared):
        return vkpass.verify(
            torch.sin, [ramp()], [sin_to_cos], shrink=False, **declared
        ).declarations

    unused = {"references": {aten.tan: torch.tan}, "stateful": ["a.b"], "waive": ["aliasing"]}
    assert listed(**unused) == []
    assert len(listed(references={aten.cos: torch.cos}, waive=["value"], donated=[0])) == 3


def test_a_waiver_is_listed_when_its_finding_is_shown_as_a_wrong_gradient():
    def cos_to_tanh(graph):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            node.target = aten.tanh.default

    args = [ramp().requires_grad_()]
    report = vkpass.verify(torch.sin, args, [cos_to_tanh], backward=True, waive=["value"])
    assert any(f.kind == Kind.GRADIENT and f.waived for f in report.all_findings)
    assert len(report.declarations) == 1


def test_options_survive_the_keywords_of_verify():
    options = Options.checked(
        stage="functional", exact=True, seed=3, donated=[0], waive=["strides"]
    )
    assert Options.checked(**options.keywords()) == options


@pytest.mark.parametrize(("clamp", "verdict"), [(torch.inf, "tested"), (30, "refuted")])
def test_a_gradient_that_cancels_on_large_values_may_be_noise(clamp, verdict):
    def separate(x):
        weights, gradient = (x * x * x).softmax(-1), x.flip(-1) * 0.3
        scaled = weights * gradient
        return scaled - weights * scaled.sum(-1, keepdim=True)

    def fused(x):
        weights, gradient = (x * x * x).softmax(-1), x.flip(-1)
        mean = (weights * gradient).sum(-1, keepdim=True) / 10 * 3
        return weights * (gradient.clamp(max=clamp) * 0.3 - mean)

    large = Budget(trials=[TrialKind.LARGE])
    assert judged(separate, Function(fused), budget=large).verdict == verdict
