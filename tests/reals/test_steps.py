"""`step.equal_over_reals` and `require_proof`, through the public calls."""

import json

import pytest
import torch

import vkpass
from tests.rewriting import aten, kinds, randn, retarget, verify
from vkpass.capture import registry
from vkpass.reals import rules, steps
from vkpass.results import Kind

ARGS = randn(4, 8), randn(4, 8, seed=1)
DISTRIBUTED = (lambda x, y: (x + y) * 2), (lambda x, y: x * 2 + y * 2)


@torch.library.custom_op("reals_steps::doubled_sum", mutates_args=())
def doubled_sum(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * torch.tensor(2.0) + y * 2


@torch.library.custom_op("reals_steps::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy((x.cpu().numpy() + y.cpu().numpy()) * 2).to(x.device)


for _op in (doubled_sum, through_numpy):
    _op.register_fake(lambda x, y: torch.empty_like(x))


def step_of(before, after, args=ARGS, **options):
    (step,) = vkpass.verify_rewrite(before, after, args, **options).steps
    return step


def test_a_proved_step_stays_tested_and_the_reports_say_so():
    report = vkpass.verify_rewrite(*DISTRIBUTED, ARGS, require_proof=True)
    assert report.ok
    assert (report.steps[0].verdict, report.steps[0].equal_over_reals) == ("tested", True)
    assert json.loads(report.to_json())["steps"][0]["equal_over_reals"] is True
    assert "equal over the reals" in str(report)


def test_a_counterexample_wins():
    def without_maximum(x, y):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    step = step_of(lambda x, y: x.softmax(-1), without_maximum)
    assert (step.verdict, step.equal_over_reals) == ("refuted", False)


def test_require_proof_names_the_node_that_is_in_the_way():
    pair = (lambda x, y: (-x).sin() + y), (lambda x, y: y - x.sin())
    assert (step_of(*pair).verdict, step_of(*pair).equal_over_reals) == ("tested", False)
    step = step_of(*pair, require_proof=True)
    assert (step.verdict, kinds(step)) == ("unknown", [Kind.NOT_CHECKED])
    assert step.findings[0].node in {node.name for node in step.after.graph.nodes}


def test_a_custom_op_is_opened_through_its_body_or_its_reference():
    assert step_of(DISTRIBUTED[0], doubled_sum).equal_over_reals
    assert not step_of(DISTRIBUTED[0], through_numpy).equal_over_reals
    references = {torch.ops.reals_steps.through_numpy: DISTRIBUTED[1]}
    step = step_of(DISTRIBUTED[0], through_numpy, references=references)
    assert step.equal_over_reals
    assert any("through_numpy" in assumption for assumption in step.assumptions)


def test_an_error_in_the_prover_means_not_proved(monkeypatch):
    monkeypatch.setitem(rules.ARITHMETIC, "mul", lambda *_: 1 / 0)
    step = step_of(*DISTRIBUTED)
    assert (step.verdict, step.equal_over_reals) == ("tested", False)


def test_a_proof_stops_at_its_limit_and_require_proof_raises_that(monkeypatch):
    monkeypatch.setattr(steps, "USUAL_LIMIT", 50)
    assert not step_of(*DISTRIBUTED).equal_over_reals
    assert step_of(*DISTRIBUTED, require_proof=True).equal_over_reals


def test_a_proof_at_reduced_sizes_is_only_a_note(monkeypatch):
    monkeypatch.setattr(steps, "REQUIRED_LIMIT", 4000)
    step = step_of(*DISTRIBUTED, (randn(512, 8), randn(512, 8, seed=1)), require_proof=True)
    assert (step.verdict, step.equal_over_reals) == ("unknown", False)
    assert any("reduced sizes" in note for note in step.notes)


@pytest.mark.parametrize("option", ["dynamic", "backward"])
def test_a_proof_does_not_cover_other_sizes_or_gradients(option):
    report = vkpass.verify_rewrite(*DISTRIBUTED, ARGS, require_proof=True, **{option: True})
    assert report.verdict == "unknown"


def test_a_region_is_proved_where_the_whole_graph_has_no_rule():
    def model(x, y):
        return torch.nn.functional.dropout(torch.sub(x, y, alpha=0), 0.5)

    (step,) = verify(model, ARGS, [retarget(aten.sub.Tensor, aten.add.Tensor)]).steps
    assert step.equal_over_reals


@pytest.mark.parametrize("stage", ["functional", "post_grad"])
@pytest.mark.parametrize(
    "model, fusion", [("silu-mul", "fuse-act-quant"), ("fused-add-rms-norm", "fuse-norm-quant")]
)
def test_the_shipped_fusions_are_equal_over_the_reals(model, fusion, stage):
    built = registry.load("vkpass.models", model)(kernels="torch")
    (step,) = verify(*built, [fusion], stage=stage).steps
    assert step.equal_over_reals
