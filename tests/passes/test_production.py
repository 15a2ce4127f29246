"""What every shipped pass promises: true metadata, no new guard, a cache key, torch.compile."""

from dataclasses import dataclass

import pytest
import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from tests.passes import programs as p
from vkpass.compat.core import storage_id
from vkpass.models import decoder, fused_add_rms_norm, gated_layer_norm
from vkpass.passes.cleanup import Cleanup
from vkpass.passes.defunctionalize import Defunctionalize
from vkpass.passes.eliminate_noops import EliminateNoops
from vkpass.passes.functionalize import Functionalize
from vkpass.passes.fuse_act_quant import FuseActQuant
from vkpass.passes.fuse_norm_quant import FuseNormQuant
from vkpass.passes.wrap_triton import WrapTriton

AFTER_FUNCTIONALIZE = (
    EliminateNoops(),
    FuseNormQuant(),
    FuseActQuant(),
    Defunctionalize(),
    Cleanup(),
)


def flat(model, args):
    state = model.state_dict()

    def function(*tensors):
        given = dict(zip(state, tensors, strict=False))
        return torch.func.functional_call(model, given, tensors[len(state) :])

    return function, [*state.values(), *args]


def test_the_key_covers_the_class_and_its_options():
    @dataclass(frozen=True)
    class Mine(Cleanup):
        pass

    passes = [
        *AFTER_FUNCTIONALIZE,
        *(Functionalize(version) for version in (None, 1, 2)),
        EliminateNoops(copies=False),
        Cleanup(keep=("my.op",)),
        WrapTriton(),
        Mine(),
    ]
    assert all(isinstance(graph_pass, CustomGraphPass) for graph_pass in passes)
    assert len({graph_pass.uuid() for graph_pass in passes}) == len(passes)
    assert Functionalize(1).uuid() == Functionalize(1).uuid()


@pytest.mark.parametrize("version", [1, 2])
def test_new_nodes_have_true_values_and_a_source_line(version):
    function, args = flat(*decoder.build(layers=1))
    gm = p.trace(function, *args)
    for node in gm.graph.nodes:
        node.meta.update(stack_trace=node.name, nn_module_stack={"layer": ("layers.0", "Layer")})
    for graph_pass in (Functionalize(version), *AFTER_FUNCTIONALIZE):
        graph_pass(gm.graph)
        gm.recompile()
        run = torch.fx.Interpreter(gm, garbage_collect_values=False)
        run.run(*p.copies(args))
        storages = set()
        for node, real in run.env.items():
            assert node.meta["stack_trace"] and node.meta["nn_module_stack"]
            if isinstance(real, torch.Tensor) and node.op != "output":
                fake = node.meta["val"]
                assert (fake.dtype, fake.shape) == (real.dtype, real.shape)
                assert (fake.stride(), fake.storage_offset()) == (
                    real.stride(),
                    real.storage_offset(),
                )
                storages.add((storage_id(fake), storage_id(real)))
        assert len(storages) == len({s for s, _ in storages}) == len({s for _, s in storages})


@pytest.mark.parametrize("version", [1, 2])
def test_no_pass_adds_a_guard(version):
    function, args = flat(*fused_add_rms_norm.build())
    gm = p.trace(function, *args, mode="symbolic")
    shapes = next(iter(gm.graph.nodes)).meta["val"].fake_mode.shape_env
    before = list(shapes.guards), dict(shapes.replacements), dict(shapes.var_to_range)
    p.apply(gm, args, Functionalize(version), *AFTER_FUNCTIONALIZE)
    assert "fused_add_rms_norm_quant" in p.calls(gm)
    assert (shapes.guards, shapes.replacements, shapes.var_to_range) == before


@pytest.mark.parametrize("version", [1, 2])
def test_each_layer_fuses_and_keeps_no_copy_without_weights(version):
    function, args = flat(*decoder.llama_70b(layers=3))
    gm = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(*args)
    clones = p.calls(gm).count("clone")
    for graph_pass in (Functionalize(version), *AFTER_FUNCTIONALIZE):
        graph_pass(gm.graph)
    names = p.calls(gm)
    counts = [
        names.count(f"{op}_quant") for op in ("rms_norm", "fused_add_rms_norm", "silu_and_mul")
    ]
    assert counts == [1, 5, 3]
    assert names.count("clone") == clones
    assert not {"copy_", "slice_scatter"} & set(names)


class Pipeline(CustomGraphPass):
    def __init__(self):
        self.seen = []

    def __call__(self, graph):
        for graph_pass in AFTER_FUNCTIONALIZE:
            graph_pass(graph)
        self.seen += [str(node.target) for node in graph.nodes]

    def uuid(self):
        return None


@pytest.mark.parametrize("use_v2", [False, True])
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (fused_add_rms_norm, {}),
        # These need generated kernels, which are slow to build, or impossible, for a CPU.
        pytest.param(decoder, {"kernels": "triton", "device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param(gated_layer_norm, {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_inside_torch_compile(module, options, use_v2):
    def compiled_with(hook):
        model, args = module.build(**options)
        settings = {"post_grad_custom_post_pass": hook, "enable_auto_functionalized_v2": use_v2}
        torch.compiler.reset()
        with config.patch(**settings, fx_graph_cache=False), torch.no_grad():
            return torch.compile(model, fullgraph=True)(*args), args, model.state_dict()

    pipeline = Pipeline()
    torch.testing.assert_close(compiled_with(pipeline), compiled_with(None), rtol=0, atol=0)
    assert any("norm_quant" in name or "wrapper_mutation" in name for name in pipeline.seen)
    assert not any("functional" in name for name in pipeline.seen)
