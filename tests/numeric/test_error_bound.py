import copy

import pytest
import torch
from torch import nn

import vkpass
from tests.cases.optional import need

aten = torch.ops.aten


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def kinds(report):
    return {finding.kind for finding in report.all_findings if finding.verdict}


def mlp():
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)]
    return nn.Sequential(*layers).eval()


def rounded(x, levels=127, least=1e-12):
    scale = (x.abs().amax(-1, keepdim=True) / levels).clamp(min=least)
    return (x / scale).round() * scale


def with_rounded_weights(model, levels):
    model = copy.deepcopy(model)
    for layer, count in zip(model[::2], levels, strict=True):
        layer.weight.data = rounded(layer.weight.data, count)
    return model


def through_bfloat16(graph):
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        with graph.inserting_before(node):
            low = graph.call_function(aten.to.dtype, (node.args[1], torch.bfloat16))
            node.update_arg(1, graph.call_function(aten.to.dtype, (low, torch.float32)))


def test_a_lossy_pass_is_held_to_its_bound():
    def verify(**options):
        return vkpass.verify(mlp(), (draw(8, 32),), [through_bfloat16], shrink=False, **options)

    report = verify(max_error=0.01)
    (step,) = report.steps
    assert report.verdict == "tested" and 1e-4 < step.error < 0.01
    assert vkpass.Report.from_json(report.to_json()).steps[0].error == step.error
    assert kinds(verify(max_error=1e-4)) == {"value"}
    assert verify().verdict == "refuted"


@pytest.mark.parametrize("check", [vkpass.verify_rewrite, vkpass.compare])
@pytest.mark.parametrize("coarse", [0, 1, 2])
def test_the_layer_that_adds_most_is_named(check, coarse):
    model, levels = mlp(), [3 if layer == coarse else 127 for layer in range(3)]
    (step,) = check(
        model, with_rounded_weights(model, levels), (draw(8, 32),), max_error=0.02
    ).steps
    assert step.verdict == "refuted" and next(iter(step.error_by_layer)) == str(2 * coarse)


def test_an_answer_that_fits_only_the_given_inputs_is_refuted():
    model, x = mlp(), draw(8, 32)
    answer = model(x).tolist()
    report = vkpass.verify_rewrite(model, lambda x: torch.tensor(answer), (x,), max_error=0.1)
    assert kinds(report) == {"value"}


def test_a_calibrated_range_is_kept_for_each_channel():
    x = draw(16, 8) * torch.tensor([1, 1, 100, 1, 1, 1, 1, 1])
    top = x.abs().amax(0)

    def report(share):
        return vkpass.verify_rewrite(
            lambda x: x / top,
            lambda x: (x / top * 127).round().clamp(-127 * share, 127 * share) / 127,
            (x,),
            max_error=0.01,
            dynamic=True,
        )

    assert report(1).ok and kinds(report(0.5)) == {"value"}


def test_a_scale_of_zero_gives_a_new_nan():
    def report(least):
        pair = lambda x: x.clone(), lambda x: rounded(x, least=least)
        return vkpass.verify_rewrite(*pair, (draw(8, 32),), max_error=0.02)

    assert report(1e-12).ok and kinds(report(0)) == {"new-nan"}


def test_writes_and_aliases_count_as_always():
    def store(change):
        def function(x, cache):
            cache[0] = change(x, cache)

        return function

    def faults(before, after, *args):
        return kinds(vkpass.verify_rewrite(before, after, args, max_error=0.05))

    args, exact = (draw(8) + 1, draw(4096, 8)), store(lambda x, _: x)
    assert faults(exact, store(lambda x, _: rounded(x)), *args) == set()
    assert faults(exact, store(lambda _, cache: cache[0]), *args) == {"mutation"}
    assert faults(lambda x: x * 2, lambda x: x.mul_(1.001) * 2, draw(8)) == {"mutation"}
    assert faults(lambda x: x * 1.001, lambda x: x, draw(8)) == {"aliasing"}


def test_an_index_that_is_off_by_one_is_wrong():
    pair = lambda x: x.argmax(-1) + 1000, lambda x: x.argmax(-1) + 1001
    assert kinds(vkpass.compare(*pair, (draw(8, 32),), max_error=0.05)) == {"value"}


def test_with_no_weights_there_is_no_error_to_measure():
    model, x = mlp().to("meta"), torch.empty(8, 32, device="meta")
    assert vkpass.verify(model, (x,), [through_bfloat16], max_error=0.01).verdict == "unknown"


@pytest.mark.parametrize("config", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight"])
def test_torchao_quantize(config):
    quantization = need("torchao.quantization")
    model = mlp()
    quantized = copy.deepcopy(model)
    quantization.quantize_(quantized, getattr(quantization, f"{config}Config")())
    report = vkpass.verify_rewrite(model, quantized, (draw(8, 32),), max_error=0.03)
    assert report.verdict == "tested" and report.steps[0].diff, report
    assert vkpass.compare(model, quantized, (draw(8, 32),), max_error=0.03).ok
    assert kinds(vkpass.verify_rewrite(model, quantized, (draw(8, 32),), max_error=1e-4)) == {
        "value"
    }


@pytest.mark.parametrize("bound", [0, 1, -0.1, float("nan"), True, "0.1"])
def test_a_bound_that_means_nothing_is_refused(bound):
    with pytest.raises(vkpass.UsageError, match="max_error"):
        vkpass.compare(torch.sin, torch.sin, (draw(2),), max_error=bound)


@pytest.mark.parametrize(("factor", "ok"), [(1.001, True), (3.0, False)])
@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y.masked_fill(torch.arange(8) > 5, -1e9),
        lambda y: y.double() * 1e200,
        lambda y: y.double() * 1e-200,
    ],
)
def test_neither_a_mask_nor_an_extreme_scale_hides_an_error(finish, factor, ok):
    pair = finish, lambda x: finish(x * factor)
    assert vkpass.verify_rewrite(*pair, (torch.randn(4, 8),), max_error=0.01).ok == ok


def test_inputs_of_a_single_value_have_no_range():
    pair = lambda x: x * 2, lambda x: x + 1, (torch.ones(4, 8),)
    assert vkpass.verify_rewrite(*pair, max_error=0.01).verdict == "unknown"
    assert vkpass.verify_rewrite(*pair, max_error=0.01, domains={0: (0, 2)}).verdict == "refuted"
