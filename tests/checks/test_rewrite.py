import copy

import pytest
import torch
from torch import nn

import vkpass


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def kinds(report):
    return {finding.kind for finding in report.all_findings if finding.verdict}


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU())
    model[1].running_mean.normal_()
    return model.eval()


def test_a_change_of_views_is_proved_and_has_a_diff():
    report = vkpass.verify_rewrite(
        lambda x: x.t().t().sin(), lambda y: y.sin(), (draw(3, 4),), dynamic=True
    )
    (step,) = report.steps
    assert step.verdict == "proved" and step.diff.delta == {"aten.t.default": -2}


def test_a_wrong_replacement_is_refuted_on_hard_inputs():
    x = draw(4, 8).abs()
    assert kinds(vkpass.verify_rewrite(lambda x: x.relu() * 2, lambda x: x * 2, (x,))) == {"value"}
    assert vkpass.verify_rewrite(lambda x: x.relu() * 2, lambda x: (x * 2).relu(), (x,)).ok


def test_a_size_that_is_baked_in_shows_only_with_dynamic_sizes():
    pair = lambda x: x.mean(0), lambda x: x.sum(0) / 5, (draw(5, 3),)
    assert vkpass.verify_rewrite(*pair).ok
    assert vkpass.verify_rewrite(*pair, dynamic=True).verdict == "refuted"


@pytest.mark.parametrize("exported", [False, True])
def test_folded_weights_are_held_to_their_values(exported):
    model, args = network(), (draw(2, 2, 6, 6),)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.ReLU())
    spoilt = copy.deepcopy(folded)
    spoilt[0].bias = model[0].bias
    if exported:
        model, folded, spoilt = (torch.export.export(m, args) for m in (model, folded, spoilt))
    assert vkpass.verify_rewrite(model, folded, args).verdict == "tested"
    assert kinds(vkpass.verify_rewrite(model, spoilt, args)) == {"value"}


def test_one_changed_weight_is_not_taken_for_the_same_input():
    model, args = network(), (draw(2, 2, 6, 6),)
    other = copy.deepcopy(model)
    assert vkpass.verify_rewrite(model, other, args).verdict == "proved"
    other[0].weight.data[0] += 1
    assert vkpass.verify_rewrite(model, other, args).verdict == "refuted"


def test_with_no_weights_only_those_of_one_name_are_paired():
    model, args = network().to("meta"), (torch.empty(2, 2, 6, 6, device="meta"),)
    assert vkpass.verify_rewrite(model, copy.deepcopy(model), args).verdict == "proved"
    renamed = nn.Sequential(nn.Identity(), *copy.deepcopy(model))
    assert vkpass.verify_rewrite(model, renamed, args).verdict == "unknown"


def test_results_are_matched_by_key():
    def before(x):
        return {"a": x.sin(), "b": x.cos()}

    def verdict(after):
        return vkpass.verify_rewrite(before, after, (draw(4),)).verdict

    assert verdict(lambda x: {"b": x.cos(), "a": x.sin()}).clean
    assert verdict(lambda x: {"b": x.sin(), "a": x.cos()}) == "refuted"
    assert verdict(lambda x: (x.sin(), x.cos())) == "refuted"


def test_what_no_trace_shows_still_counts():
    def counting(x, calls):
        calls["n"] += 1
        return x + 1

    report = vkpass.verify_rewrite(counting, lambda x, calls: x + 1, (draw(4), {"n": 0}))
    assert report.verdict == "refuted"
    pair = lambda x: x * x, lambda x: x * x.detach(), (draw(4),)
    assert vkpass.verify_rewrite(*pair).ok
    assert kinds(vkpass.verify_rewrite(*pair, backward=True)) == {"gradient"}


def test_programs_that_cannot_be_traced_are_run():
    def branching(x):
        return x.abs() if (x <= 0).any() else x.clone()

    (step,) = vkpass.verify_rewrite(branching, lambda x: x.abs(), (draw(8),)).steps
    assert step.verdict == "tested" and step.diff is None
    assert vkpass.verify_rewrite(branching, lambda x: x.relu(), (draw(8),)).verdict == "refuted"


def test_bad_requests_are_refused():
    model = network()
    with pytest.raises(vkpass.UsageError, match="same object"):
        vkpass.verify_rewrite(model, model, (draw(2, 2, 6, 6),))
    with pytest.raises(vkpass.UsageError, match="after should be"):
        vkpass.verify_rewrite(model, None, (draw(2, 2, 6, 6),))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_branch_on_a_dynamic_size_is_not_passed_unseen(dynamic):
    pair = lambda x: x.sin(), lambda x: x.sin() if x.shape[0] < 10 else x.cos()
    report = vkpass.verify_rewrite(*pair, (draw(4, 3),), dynamic=dynamic)
    assert kinds(report) == ({"new-guard"} if dynamic else set())


@pytest.mark.parametrize("trained", [False, True])
def test_a_frozen_weight_counts_with_backward(trained):
    layer = nn.Linear(3, 3)
    other = copy.deepcopy(layer)
    other.weight.requires_grad_(trained)
    assert vkpass.verify_rewrite(layer, other, (draw(4, 3),)).ok
    assert vkpass.verify_rewrite(layer, other, (draw(4, 3),), backward=True).ok == trained


class Total(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 3))
        self.register_buffer("first", self.total[0] if shared else torch.zeros(3))

    def forward(self, x):
        self.total.add_(x)
        return x + self.first


@pytest.mark.parametrize(("old", "new"), [(False, True), (True, True), (True, False)])
def test_a_view_of_a_written_buffer_stays_a_view(old, new):
    assert vkpass.verify_rewrite(Total(old), Total(new), (draw(4, 3),)).ok == (old == new)
