"""vLLM's passes on the programs that they get wrong, under `verify` and `TestBackend`."""

import copy
import sys

import pytest
import torch
from torch._inductor import config
from torch.utils._pytree import tree_leaves
from vllm import ir
from vllm.config.utils import Range

import vkpass
from tests.cases import load_cases
from tests.cases.vllm_passes import config as vllm_config
from tests.cases.vllm_passes import load, real_pass
from tests.watching.compiling import (
    named,
    no_code_generation,
    step_named,
    waves,
)
from vkpass import TestBackend

CASES = load_cases("vllm")


@pytest.fixture(autouse=True)
def interpreted():
    real_pass("PostGradPassManager")  # This registers the ops that the cases call.
    torch._dynamo.reset()
    in_place = ir.ops.fused_add_rms_norm.set_priority(["vllm_c", "native"])
    with no_code_generation(), torch.no_grad(), in_place:
        yield
    torch._dynamo.reset()


def compile_and_call(backend, function, args):
    return torch.compile(function, backend=backend)(*args)


def miscompiles(case, graph_pass):
    """Newer releases of torch no longer hand vLLM's passes some of these graphs."""
    if torch.__version__ < "2.15":
        return True
    function, args = case.build()
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with config.patch(case.CONFIG), config.patch(post_grad_custom_post_pass=graph_pass):
        results = [function(*ours), ours], [torch.compile(function)(*theirs), theirs]
    try:
        torch.testing.assert_close(*results)
    except AssertionError:
        return True
    return any(result is arg for result in tree_leaves(results[1][0]) for arg in theirs)


@pytest.mark.parametrize("name", CASES)
def test_verify_refutes_vllms_pass_and_accepts_its_benign_program(name):
    case = CASES[name]

    def verdict(build):
        with config.patch(case.CONFIG):
            return vkpass.verify(*build(), [load(case.PASS)], stage="post_grad").verdict

    assert verdict(case.build) == "refuted" or not miscompiles(case, load(case.PASS))
    assert verdict(case.build_benign) in ("proved", "tested")


def test_a_vllm_test_runs_unchanged_and_its_passes_are_verified():
    case, ir = CASES["add_rms_drops_alpha"], torch.ops.vllm_ir
    members = [*load("AddRMSNormFusionPass").passes, *load("PostCleanupPass").passes]
    backend = TestBackend(*members)
    compile_and_call(backend, *case.build_benign())
    backend.check_before_ops([ir.rms_norm])
    backend.check_after_ops([ir.fused_add_rms_norm.default])
    assert (backend.op_count(ir.rms_norm, before=True), backend.op_count(ir.rms_norm)) == (1, 0)
    first, second = backend.report.steps
    assert first.name.endswith(": AddRMSNormPattern") and first.verdict == "tested"
    assert second.name.endswith("PostCleanupPass")
    if miscompiles(case, load(case.PASS)):
        with pytest.raises(vkpass.VerificationError, match=r"refuted .*AddRMSNormPattern"):
            compile_and_call(TestBackend(*members), *case.build())


def test_it_keeps_the_graphs_and_counts_wrapped_ops():
    backend = TestBackend(*load("FixFunctionalizationPass").passes)
    compile_and_call(backend, *CASES["fixfunc_live_input"].build_benign())
    op = torch.ops._C.fused_add_rms_norm.default
    assert backend.op_count(op, before=True) == backend.op_count(op) == 1
    graphs = backend.graph_pre_pass, backend.graph_post_pass, backend.final_graph
    assert [len(g.find_nodes(op="call_function", target=op)) for g in graphs] == [0, 1, 1]


def donating(x, r, w):
    out, residual = torch.ops.vllm_ir.fused_add_rms_norm.maybe_inplace(x, r, w, 1e-6)
    return out * 2, residual * 2


def test_inputs_that_the_pre_grad_pass_donates_may_be_overwritten():
    backend = TestBackend(*load("VllmIRLoweringPass+UnsafeCloneEliminationPass").passes)
    donate = load("VllmIRInplaceFunctionalizationPass").passes[0]
    backend.inductor_config["pre_grad_custom_pass"] = donate
    compile_and_call(backend, donating, (*waves(), torch.ones(8)))
    step = step_named(backend.report, "UnsafeCloneEliminationPass")
    assert step.diff.delta == {"aten.clone.default": -2} and backend.report.ok


@pytest.mark.parametrize("way", ["verify", "watch"])
def test_vllms_manager_is_split_into_its_members(way):
    manager = real_pass("PostGradPassManager")()
    manager.configure(vllm_config())
    function, args = CASES["fixfunc_live_input"].build()
    with config.patch(enable_auto_functionalized_v2=False):
        if way == "verify":
            report = vkpass.verify(function, args, [manager], stage="post_grad")
        else:
            hook = {"post_grad_custom_post_pass": lambda graph: manager(graph)}
            context = sys.modules["vllm.compilation.passes.inductor_pass"].pass_context(Range(1, 8))
            with context, config.patch(hook), vkpass.watch("custom_post") as watcher:
                torch.compile(function)(*args)
            report = watcher.report
    assert len(report.steps) >= 6 and not report.never_fired
    assert [name.rpartition(": ")[2] for name in named(report, "refuted")] == [
        "FixFunctionalizationPass"
    ]
