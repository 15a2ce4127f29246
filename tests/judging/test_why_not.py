import pytest
import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import config
from torch._inductor import pattern_matcher as pm
from torch._subclasses.fake_tensor import FakeTensorMode

import vkpass
from tests.watching.compiling import aten, no_code_generation, step_named, waves


def matcher_of(search, replace=None, dtype=torch.float32, **options):
    matcher = pm.PatternMatcherPass()
    with FakeTensorMode():
        inputs = [torch.empty(4, 8, dtype=dtype) for _ in range(2)]
        pm.register_replacement(search, replace or search, inputs, pm.fwd_only, matcher, **options)
    return matcher


def gate(x, y):
    return x.sin() * y


def swapped(x, y):
    return y * x.sin()


def notes(program, graph_pass, args=None, stage="post_grad"):
    (step,) = vkpass.verify(program, args or waves(), [graph_pass], stage=stage).steps
    assert step.verdict == "unchanged"
    return "\n".join(step.notes)


def test_a_pass_that_fires_names_its_pattern_and_explains_nothing():
    (step,) = vkpass.verify(gate, waves(), [matcher_of(gate, swapped)], stage="post_grad").steps
    assert step.notes == ["patterns that fired: gate"]


def test_a_pass_that_need_not_fire_is_not_explained():
    matcher = matcher_of(gate)
    assert notes(lambda x, y: x.cos() * y, matcher)
    options = {"stage": "post_grad", "allow_unchanged": True}
    (step,) = vkpass.verify(lambda x, y: x.cos() * y, waves(), [matcher], **options).steps
    assert step.notes == []


def test_a_pass_without_a_matcher_has_no_notes():
    assert notes(gate, lambda graph: None) == ""


def test_the_closest_pattern_is_shown_with_the_node_where_it_fails():
    def long_gate(x, y):
        return (x.exp().cos() + 1.0) * y

    matcher = matcher_of(gate)
    with FakeTensorMode():
        inputs = [torch.empty(4, 8), torch.empty(4, 8)]
        pm.register_replacement(long_gate, long_gate, inputs, pm.fwd_only, matcher)
    text = notes(lambda x, y: (x.tanh().cos() + 1.0) * y, lambda graph: matcher.apply(graph))
    assert "closest match is long_gate at mul" in text and "3 of its 4 ops" in text
    assert "fails at tanh (" in text and "test_why_not.py" in text
    assert "the pattern has aten.exp.default there, and the graph has aten.tanh" in text


def test_an_extra_user():
    text = notes(lambda x, y: ((s := x.sin()) * y, s.exp()), matcher_of(gate))
    assert "an extra user of sin" in text and "read by mul, exp" in text


def test_a_view_in_between():
    assert "a view in between" in notes(lambda x, y: x.sin().view(4, 1, 8) * y, matcher_of(gate))


def test_a_constant():
    matcher = matcher_of(lambda x, y: x.sum(0, keepdim=True) * y)
    text = notes(lambda x, y: x.sum(1, keepdim=True) * y, matcher)
    # Newer matchers compare dimensions apart from other constants.
    assert "an argument is 1, and the pattern has 0" in text or "along other dimensions" in text


@pytest.mark.parametrize("pair", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_dtype_that_changes_the_decomposition(pair):
    def silu_gate(x, y):
        return torch.nn.functional.silu(x) * y

    args = [value.to(pair[1]) for value in waves()]
    assert "likely cause: a dtype" in notes(silu_gate, matcher_of(silu_gate, dtype=pair[0]), args)


def test_a_dtype_that_a_condition_refuses():
    def only_half(match):
        return match.kwargs["x"].meta["val"].dtype == torch.float16

    text = notes(gate, matcher_of(gate, extra_check=only_half))
    assert "extra_check only_half" in text and "float32[4, 8]" in text and "a dtype" in text


def test_the_wrong_stage():
    def silu_gate(x, y):
        return torch.nn.functional.silu(x) * y

    assert "the wrong stage" in notes(gate, matcher_of(gate), stage="pre_grad")
    assert "the wrong stage" in notes(silu_gate, matcher_of(silu_gate), stage="aten")
    whole = pm.PatternMatcherPass()
    pm.register_graph_pattern(pm.CallFunction(aten.silu.default, pm.Arg()), pass_dict=whole)(print)
    assert "Inductor decomposes aten.silu" in notes(silu_gate, whole)


def test_an_op_that_inductor_only_sometimes_decomposes_is_no_sign_of_a_wrong_stage():
    text = notes(lambda x, y: torch.addmm(x[:, :4], x, y.T), matcher_of(gate))
    assert "the graph has no aten.mul.Tensor" in text and "stage" not in text


@torch.library.custom_op("why_not_test::scale_", mutates_args=("x",))
def scale_(x: torch.Tensor, y: torch.Tensor) -> None:
    x.mul_(y)


def scaled(x, y):
    x = x.sin()
    scale_(x, y)
    return x


def test_v1_against_v2_functionalization():
    def first_version(x, y):
        return auto_functionalized(torch.ops.why_not_test.scale_.default, x=x, y=y)[1]

    matcher = matcher_of(first_version)
    with config.patch(enable_auto_functionalized_v2=True):
        assert "enable_auto_functionalized_v2 to False" in notes(scaled, matcher)
    assert "is not functionalized here" in notes(scaled, matcher, stage="aten")


def test_a_mutation_between_the_nodes():
    def program(x, y):
        wave = x.sin()
        y.add_(1)
        return wave * x

    matcher = pm.PatternMatcherPass()
    sine = pm.CallFunction(aten.sin.default, pm.Arg())
    pattern = pm.CallFunction(aten.mul.Tensor, sine, pm.Arg())
    pm.register_graph_pattern(pattern, pass_dict=matcher)(print)
    assert "an in-place op lies between" in notes(program, matcher, stage="aten")


def test_watch_explains_a_users_pass_and_not_inductors():
    matcher = matcher_of(gate)
    hook = {"post_grad_custom_post_pass": lambda graph: matcher.apply(graph)}
    with no_code_generation(), config.patch(hook), vkpass.watch() as watcher:
        torch.compile(lambda x, y: x.cos() * y)(*waves())
    assert "closest match is gate" in step_named(watcher.report, "custom_post").notes[0]
    assert sum(bool(step.notes) for step in watcher.report.steps) == 1
