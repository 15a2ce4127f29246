import gc
import threading
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch._inductor import config

import vkpass
from tests.rewriting import add_dead_clone, aten, kinds, randn, retarget, verify

STAGES = ("aten", "functional", "pre_grad", "post_grad")
CLEAN = ("proved", "tested")


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))
        self.calls = []

    def forward(self, x, extras=None, *, gain=2.0):
        y = self.linear(x).sin() * gain
        self.total.add_(y.detach().sum(0))
        return {"y": y + extras["bias"][0] if extras else y, "rows": x.shape[0]}


def sine_to_cosine(graph):
    for node in graph.nodes:
        if node.target is aten.sin.default:
            node.target = aten.cos.default
        elif node.target in ("sin", torch.sin):
            node.op, node.target = "call_method", "cos"


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_takes_keyword_and_nested_arguments(stage, dynamic, device):
    model = Counting().to(device)
    args = (randn(5, 8, device=device), {"bias": [randn(8, device=device)]})
    options = {"kwargs": {"gain": 3.0}, "stage": stage, "dynamic": dynamic}
    report = verify(model, args, [add_dead_clone, sine_to_cosine], **options)
    sound, faulty = report.steps
    assert sound.verdict in CLEAN, report
    assert any("x.shape[0]" in run for run in sound.runs) == dynamic
    assert faulty.verdict == "refuted"
    assert "self.linear(x).sin()" in faulty.findings[0].source
    assert not report.findings


@pytest.mark.parametrize("stage", STAGES)
def test_the_model_and_torch_are_left_as_they_were(stage):
    def raises(graph):
        torch.rand(3)
        raise ValueError("no")

    model, x = Counting(), randn(5, 8)
    weight, original = model.linear.weight, x.clone()
    pending = (model.linear(x) ** 2).sum()
    state, settings = torch.get_rng_state(), config.get_config_copy()
    verify(model, (x,), [raises, add_dead_clone], stage=stage, backward=True)
    assert model.linear.weight is weight and weight.grad is None
    assert not model.total.any() and torch.equal(x, original)
    assert torch.equal(state, torch.get_rng_state()) and torch.is_grad_enabled()
    assert config.get_config_copy() == settings
    pending.backward()


TABLE = torch.zeros(8)


def add_to_table(x):
    TABLE.add_(x)


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_global_tensor_is_checked_and_restored(stage):
    def drop_writes(graph):
        for node in graph.nodes:
            if node.target in (aten.add_.Tensor, aten.copy_.default):
                node.target = aten.add.Tensor

    def model(x):
        add_to_table(x)
        return x * 2

    report = verify(model, (randn(8),), [add_dead_clone, drop_writes], stage=stage)
    assert [step.verdict in CLEAN for step in report.steps] == [True, False]
    assert kinds(report) == ["mutation"]
    assert not TABLE.any()


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_tensors_inside_objects_and_stored_on_them_count(stage):
    @dataclass
    class Cache:
        keys: torch.Tensor

    def model(x, cache):
        cache.keys = torch.cat([cache.keys, x.sin()])
        return x * 2

    cache = Cache(randn(2, 8))
    keys = cache.keys
    report = verify(model, (randn(1, 8), cache), [add_dead_clone, sine_to_cosine], stage=stage)
    assert [step.verdict for step in report.steps][1] == "refuted"
    assert report.steps[0].verdict in CLEAN and not report.findings
    assert cache.keys is keys


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("stage", ["aten", "functional", "post_grad"])
def test_a_backward_graph_is_judged_too(stage, dynamic, device):
    cosine_to_sine = retarget(aten.cos.default, aten.sin.default)
    model, args = Counting().to(device), (randn(5, 8, device=device),)
    options = {"stage": stage, "backward": True, "dynamic": dynamic}
    verify(model, args, [add_dead_clone], **options).assert_ok()
    report = verify(model, args, [cosine_to_sine], **options)
    steps = {step.graph: step.verdict for step in report.steps}
    assert steps == {"forward": "unchanged", "backward": "refuted"}
    assert kinds(report) == ["gradient"]


def test_a_pre_grad_pass_that_changes_only_gradients_is_refuted():
    def drop_detach(graph):
        for node in graph.find_nodes(op="call_method", target="detach"):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    def model(x):
        return x * x.detach()

    args = (randn(4, 8).requires_grad_(),)
    verify(model, args, [drop_detach], stage="pre_grad", backward=False).assert_ok()
    assert kinds(verify(model, args, [drop_detach], stage="pre_grad", backward=True)) == [
        "gradient"
    ]


def broken(x):
    y = x.cos() * 2
    if y.sum() > -1e9:
        y = y.sin()
    return y + x


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
def test_each_graph_between_breaks_gets_a_step(stage):
    for _ in range(2):  # and no cache of the first call hides the second
        report = verify(broken, (randn(4, 8),), [sine_to_cosine], stage=stage)
        steps = [(step.graph, step.verdict) for step in report.steps]
        assert steps == [("forward 1", "unchanged"), ("forward 2", "refuted")]


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_trace_names_a_graph_break(stage):
    with pytest.raises(vkpass.UsageError, match=r"(?s)graph break.*|if y.sum\(\) > ") as caught:
        vkpass.trace(broken, (randn(4, 8),), stage=stage)
    assert "if y.sum() > -1e9" in str(caught.value)


@pytest.mark.parametrize("stage", STAGES)
def test_the_branch_of_a_cond_that_is_not_taken_is_judged(stage):
    def model(x):
        return torch.cond(x.abs().sum() > -1, lambda x: x.exp(), lambda x: x.sin(), (x,))

    verify(model, (randn(4, 8),), [add_dead_clone], stage=stage).assert_ok()
    report = verify(model, (randn(4, 8),), [sine_to_cosine], stage=stage)
    assert sorted(step.verdict for step in report.steps) == ["refuted", "unchanged", "unchanged"]
    assert report.steps[-1].graph == "forward"


def test_post_grad_is_the_graph_that_a_real_compile_gives_its_hook():
    class Seen(BaseException):
        pass

    def calls(graph):
        return [node.target for node in graph.nodes if node.op == "call_function"]

    def hook(graph):
        raise Seen(calls(graph))

    def model(x, w):
        return torch.nn.functional.silu(x.view(2, 2, 8) @ w).clone()[:]

    args = (randn(4, 8), randn(8, 8))
    settings = {"post_grad_custom_post_pass": hook, "force_disable_caches": True}
    with config.patch(settings), pytest.raises(Seen) as real:
        torch.compile(model)(*args)
    traced = vkpass.trace(model, args, stage="post_grad")
    assert calls(traced.graph) == real.value.args[0]


def test_ambient_inductor_settings_apply():
    def model(x):
        return torch.rand_like(x)

    assert "inductor_random" in vkpass.trace(model, (randn(4),), stage="post_grad").code
    with config.patch(fallback_random=True):
        assert "inductor_random" not in vkpass.trace(model, (randn(4),), stage="post_grad").code


def test_a_pass_is_never_copied():
    class Locked:
        def __init__(self):
            self.lock, self.calls = threading.Lock(), 0

        def __call__(self, graph):
            self.calls += 1

    locked = Locked()
    for stage in STAGES:
        verify(torch.sin, (randn(4),), [locked], stage=stage)
    assert locked.calls == len(STAGES)


@pytest.mark.parametrize("stage", ["aten", "functional"])
def test_a_trace_is_called_as_its_model_is(stage):
    model, x, extras = Counting(), randn(5, 8), {"bias": [randn(8)]}
    traced = vkpass.trace(model, (x, extras), stage=stage)
    torch.testing.assert_close(traced(x, extras), model(x, extras))
    plain = vkpass.trace(lambda x, n: x * n, (x, 3), stage=stage)
    assert torch.equal(plain(x, 3), x * 3)


def test_a_graph_module_is_a_model():
    module = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()))
    relu_to_abs = retarget(aten.relu.default, aten.abs.default)
    for stage in ("aten", "post_grad"):
        assert verify(module, (randn(4, 8),), [relu_to_abs], stage=stage).verdict == "refuted"


def test_marked_dimensions_alone_are_dynamic():
    x = randn(5, 8)
    torch._dynamo.mark_dynamic(x, 0)
    for stage in ("aten", "post_grad"):
        runs = verify(torch.sin, (x,), [add_dead_clone], stage=stage).steps[0].runs
        assert [run for run in runs if "shape[0]" in run] and not [r for r in runs if "[1]" in r]


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_model_that_raises_gets_a_short_error(stage):
    def model(x):
        return x @ x

    with pytest.raises(vkpass.UsageError, match="cannot trace") as caught:
        verify(model, (randn(4, 8),), [add_dead_clone], stage=stage)
    assert "return x @ x" in str(caught.value) and len(str(caught.value).splitlines()) < 5


def test_a_capture_keeps_nothing_alive():
    report = verify(Counting(), (randn(5, 8),), [add_dead_clone], stage="post_grad")
    graph = weakref.ref(report.steps[0].before)
    del report
    gc.collect()
    assert graph() is None


def test_with_no_weights_inductor_keeps_the_whole_graph():
    args = (torch.empty(4, 8, device="meta"),)
    assert "aten.sin" in vkpass.trace(lambda x: x.sin() + 1, args, stage="post_grad").code


def test_a_view_that_autograd_makes_anew_may_alias_its_input():
    def model(x):
        rows = x[1:3]
        rows.mul_(2)
        return rows

    def return_the_input_itself(graph):
        (view,) = graph.output_node().args[0]
        view.update_arg(0, graph.find_nodes(op="placeholder")[0])

    verify(model, (randn(4, 8),), [return_the_input_itself], stage="post_grad").assert_ok()
