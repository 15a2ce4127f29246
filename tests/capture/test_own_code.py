"""What a pass does outside the nodes of the graph that it was given."""

import types

import pytest
import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx import Graph, GraphModule
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.graph import CodeGen

import vkpass

aten = torch.ops.aten


def check(*passes, device="cpu", model=lambda x: x.clone().sin(), **options):
    x = torch.linspace(-2, 2, 32, device=device).reshape(4, 8).clone()
    return vkpass.verify(model, (x,), passes, shrink=False, **options)


def drop_clones(graph):
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def edit_the_text(module, factor):
    name = module.graph.find_nodes(op="placeholder")[0].name
    module.graph.on_generate_code(lambda _: lambda body: [f"{name} = {name} * {factor}\n", *body])


def replace_the_codegen(module, factor):
    class Scaling(CodeGen):
        def generate_output(self, outputs, **_):
            return f"return ({outputs[0]} * {factor},)"

    module.graph.set_codegen(Scaling())


def add_a_hook(module, factor):
    module.register_forward_hook(lambda _, inputs, outputs: (outputs[0] * factor,))


def add_a_pre_hook(module, factor):
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0] * factor,))


def wrap_forward(module, factor):
    forward = module.forward
    module.forward = lambda x: forward(x * factor)


def bind_another_forward(module, factor):
    module.forward = types.MethodType(lambda self, x: type(self).forward(self, x * factor), module)


def replace_the_forward_of_the_class(module, factor):
    type(module).forward = lambda self, x: (x.sin() * factor,)


def return_a_subclass(module, factor):
    class Scaling(GraphModule):
        def __call__(self, x):
            return super().__call__(x * factor)

    return Scaling(module, module.graph)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "tested"), (2, "refuted")])
@pytest.mark.parametrize(
    "change",
    [
        edit_the_text,
        replace_the_codegen,
        add_a_hook,
        add_a_pre_hook,
        wrap_forward,
        bind_another_forward,
        replace_the_forward_of_the_class,
        return_a_subclass,
    ],
)
def test_code_outside_the_graph_is_run(change, factor, verdict):
    assert check(vkpass.on_module(lambda module: change(module, factor))).verdict == verdict


def test_later_passes_are_not_charged_with_the_code():
    def crash(graph):
        raise ValueError

    doubling = vkpass.on_module(lambda module: add_a_hook(module, 2))
    report = check(doubling, lambda graph: None, crash, drop_clones)
    assert [s.verdict for s in report.steps] == ["refuted", "unchanged", "crashed", "tested"]


@pytest.mark.parametrize("options", [{"device": "meta"}, {"stage": "post_grad"}])
def test_code_that_cannot_run_or_that_inductor_would_drop_is_unknown(options):
    report = check(vkpass.on_module(lambda module: add_a_pre_hook(module, 1)), **options)
    assert report.verdict == "unknown"


def test_a_module_that_folds_its_constants_when_it_is_called():
    def model(x):
        return x.sin() + x.sin() + torch.arange(8.0).sin()

    report = check(split_const_subgraphs, fx_graph_cse, model=model)
    assert [step.verdict for step in report.steps] == ["tested", "tested"] and report.ok


@pytest.mark.parametrize(
    ("alias", "verdict"), [(aten.alias.default, "proved"), (aten.neg.default, "refuted")]
)
def test_a_returned_graph_is_judged(alias, verdict):
    def rebuild(graph):
        new = Graph()
        new.output(new.graph_copy(graph, {}))
        new.find_nodes(op="call_function", target=aten.clone.default)[0].target = alias
        return new

    assert check(rebuild, model=lambda x: x.clone() * torch.tensor([3.0])).verdict == verdict


def settings():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.flash_sdp_enabled(),
        torch._inductor.config.fallback_random,
    )


@pytest.mark.parametrize("crashes", [False, True])
def test_settings_that_a_pass_changes_are_put_back(crashes):
    def meddle(graph):
        drop_clones(graph)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_grad_enabled(True)
        torch.set_float32_matmul_precision("medium")
        torch.use_deterministic_algorithms(True)
        torch.set_autocast_enabled("cpu", True)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.enable_flash_sdp(False)
        torch._inductor.config.fallback_random = True
        if crashes:
            raise ValueError

    known = settings()
    assert check(meddle).verdict == ("crashed" if crashes else "proved")
    assert settings() == known
