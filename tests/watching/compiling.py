"""Compiles for the tests of `watch`, and passes to plant in them."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, decomposition, lowering
from torch._inductor.virtualized import V

import vkpass

aten = torch.ops.aten
POST = "post_grad_custom_post_pass"


@contextmanager
def no_code_generation():
    """Every pass runs, and the final graph is then interpreted: a C++ compile takes seconds."""

    def inner(module, inputs, **options):
        compile_fx.view_to_reshape(module)
        with torch.no_grad():
            fake_mode = compile_fx.fake_tensor_prop(module, inputs)
        with V.set_fake_mode(fake_mode):
            compile_fx._recursive_post_grad_passes(module, is_inference=options["is_inference"])
        return make_boxed_func(torch.fx.Interpreter(module).run)

    with (
        mock.patch.object(compile_fx, "_compile_fx_inner", inner),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@contextmanager
def lowered_as(op, other):
    planted = mock.patch.dict(lowering.lowerings, {op: lowering.lowerings[other]})
    with planted, config.patch(fx_graph_cache=False):
        yield


@contextmanager
def decomposed(op, function):
    with mock.patch.dict(decomposition.decompositions, {op: function}):
        decomposition.fast_random_decomps.cache_clear()
        try:
            with no_code_generation():
                yield
        finally:
            decomposition.fast_random_decomps.cache_clear()


def wrong_softplus():
    return decomposed(aten.softplus.default, lambda x, *_: x.relu())


def wrong_tanh_gradient():
    return decomposed(aten.tanh_backward.default, lambda grad, y: grad * (1 - y))


def watched(function, args, settings=None, *, backward=False, compile=None, **options):
    with no_code_generation(), config.patch(settings or {}), vkpass.watch(**options) as watcher:
        result = torch.compile(function, **compile or {})(*args)
        if backward:
            result.sum().backward()
    return watcher.report


def swap(old, new):
    def swap_ops(graph):
        for node in list(graph.nodes):
            if node.target is old:
                node.target = new

    return swap_ops


def sin_to_cos(graph):
    swap(aten.sin.default, aten.cos.default)(graph)


def commute(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if all(isinstance(operand, torch.fx.Node) for operand in node.args):
            node.args = node.args[::-1]


def wave(x, y):
    return x.sin() * y


def waves(grad=False):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(4, 8, generator=generator).requires_grad_(grad) for _ in range(2)]


def named(report, verdict):
    return [step.name for step in report.steps if step.verdict == verdict]


def refutation(report):
    (step,) = [step for step in report.steps if step.verdict == "refuted"]
    return step, next(finding for finding in step.findings if finding.verdict == "refuted")


def step_named(report, part):
    (step,) = [step for step in report.steps if part in step.name]
    return step
