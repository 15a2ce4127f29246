import ast
import copy
import os
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import config
from torch.utils._pytree import tree_leaves

import vkpass
from tests.cases import load_cases
from tests.cases.optional import need_vllm
from tests.regions.region_models import blocked_silu
from tests.watching.compiling import (
    aten,
    commute,
    named,
    no_code_generation,
    sin_to_cos,
    step_named,
    swap,
    wave,
    waves,
)
from vkpass import TestBackend

CASES = load_cases("vllm")


@pytest.fixture(autouse=True)
def interpreted():
    torch._dynamo.reset()
    with no_code_generation(), torch.no_grad():
        yield
    torch._dynamo.reset()


@pytest.fixture
def passes():
    return need_vllm()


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
def test_verify_refutes_vllms_pass_and_accepts_its_benign_program(passes, name):
    case = CASES[name]

    def verdict(build):
        with config.patch(case.CONFIG):
            return vkpass.verify(*build(), [passes[case.PASS]], stage="post_grad").verdict

    assert verdict(case.build) == "refuted" or not miscompiles(case, passes[case.PASS])
    assert verdict(case.build_benign) in ("proved", "tested")


def test_a_vllm_test_runs_unchanged_and_its_passes_are_verified(passes):
    case, ir = CASES["add_rms_drops_alpha"], torch.ops.vllm_ir
    members = [*passes["AddRMSNormFusionPass"].passes, *passes["PostCleanupPass"].passes]
    backend = TestBackend(*members)
    compile_and_call(backend, *case.build_benign())
    backend.check_before_ops([ir.rms_norm])
    backend.check_after_ops([ir.fused_add_rms_norm.default])
    assert (backend.op_count(ir.rms_norm, before=True), backend.op_count(ir.rms_norm)) == (1, 0)
    first, second = backend.report.steps
    assert first.name.endswith(": AddRMSNormPattern") and first.verdict == "tested"
    assert second.name.endswith("PostCleanupPass")
    if miscompiles(case, passes[case.PASS]):
        with pytest.raises(vkpass.VerificationError, match=r"refuted .*AddRMSNormPattern"):
            compile_and_call(TestBackend(*members), *case.build())


def test_it_keeps_the_graphs_and_counts_wrapped_ops(passes):
    backend = TestBackend(*passes["FixFunctionalizationPass"].passes)
    compile_and_call(backend, *CASES["fixfunc_live_input"].build_benign())
    op = torch.ops._C.fused_add_rms_norm.default
    assert backend.op_count(op, before=True) == backend.op_count(op) == 1
    graphs = backend.graph_pre_pass, backend.graph_post_pass, backend.final_graph
    assert [len(g.find_nodes(op="call_function", target=op)) for g in graphs] == [0, 1, 1]


def test_the_checks_of_ops_fail_as_vllms_do():
    backend = TestBackend(swap(aten.sin.default, torch.ops.prims.sin.default))
    with pytest.raises(vkpass.UsageError, match="have not run"):
        backend.op_count(aten.sin)
    compile_and_call(backend, wave, waves())
    for check, op in [
        (backend.check_before_ops, aten.cos),
        (backend.check_before_ops, aten.mul),
        (backend.check_after_ops, aten.mul),
        (backend.check_after_ops, aten.cos),
    ]:
        with pytest.raises(AssertionError, match=str(op)):
            check([op])


def test_it_needs_no_vllm_and_takes_more_hooks():
    backend = TestBackend(commute)
    backend.inductor_config["post_grad_custom_pre_pass"] = sin_to_cos
    with pytest.raises(vkpass.VerificationError):
        compile_and_call(backend, wave, waves())
    assert named(backend.report, "refuted") == ["post_grad_custom_pre_pass: sin_to_cos"]


def test_a_pass_that_could_not_be_checked_fails_the_call():
    def fuse(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.sin.default)
        node.target, node.args = blocked_silu, (*node.args, False)

    backend = TestBackend(fuse, stateful=[blocked_silu])
    with pytest.raises(vkpass.VerificationError):
        compile_and_call(backend, wave, waves())
    assert backend.report.verdict == "unknown"


def donating(x, r, w):
    out, residual = torch.ops.vllm_ir.fused_add_rms_norm.maybe_inplace(x, r, w, 1e-6)
    return out * 2, residual * 2


def test_inputs_that_the_pre_grad_pass_donates_may_be_overwritten(passes):
    backend = TestBackend(*passes["VllmIRLoweringPass+UnsafeCloneEliminationPass"].passes)
    donate = passes["VllmIRInplaceFunctionalizationPass"].passes[0]
    backend.inductor_config["pre_grad_custom_pass"] = donate
    compile_and_call(backend, donating, (*waves(), torch.ones(8)))
    step = step_named(backend.report, "UnsafeCloneEliminationPass")
    assert step.diff.delta == {"aten.clone.default": -2} and backend.report.ok


def real_manager():
    """vLLM's class, cut from its module: that imports kernels which need a GPU."""
    source = Path(os.environ["VLLM_DIR"], "vllm/compilation/passes/pass_manager.py").read_text()
    (cls,) = [n for n in ast.parse(source).body if getattr(n, "name", "") == "PostGradPassManager"]
    names = {"with_pattern_match_debug": lambda function: function}
    for module in ("inductor_pass", "vllm_inductor_pass"):
        names.update(vars(sys.modules[f"vllm.compilation.passes.{module}"]))
    exec(f"from __future__ import annotations\n{ast.unparse(cls)}", names)
    return names["PostGradPassManager"]()


@pytest.mark.parametrize("way", ["verify", "watch"])
def test_vllms_manager_is_split_into_its_members(passes, way):
    manager = real_manager()
    manager.passes = list(passes["NoOpEliminationPass"].passes)
    manager.post_lowering_noop_elimination = None
    for attribute, name in [
        ("post_cleanup", "PostCleanupPass"),
        ("ir_lowering", "VllmIRLoweringPass"),
        ("clone_elimination", "UnsafeCloneEliminationPass"),
        ("fix_functionalization", "FixFunctionalizationPass"),
    ]:
        setattr(manager, attribute, passes[name].passes[0])
    function, args = CASES["fixfunc_live_input"].build()
    with config.patch(enable_auto_functionalized_v2=False):
        if way == "verify":
            report = vkpass.verify(function, args, [manager], stage="post_grad")
        else:
            hook = {"post_grad_custom_post_pass": lambda graph: manager(graph)}
            context = sys.modules["vllm.compilation.passes.inductor_pass"].pass_context(None)
            with context, config.patch(hook), vkpass.watch("custom_post") as watcher:
                torch.compile(function)(*args)
            report = watcher.report
    assert len(report.steps) == 6 and not report.never_fired
    assert [name.rpartition(": ")[2] for name in named(report, "refuted")] == [
        "FixFunctionalizationPass"
    ]
