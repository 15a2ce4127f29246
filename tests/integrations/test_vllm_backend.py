"""`TestBackend` with no vLLM. tests/vllm has the tests that need it."""

import sys

import pytest
import torch

import vkpass
from tests.regions.region_models import blocked_silu
from tests.watching.compiling import (
    aten,
    commute,
    named,
    no_code_generation,
    sin_to_cos,
    swap,
    wave,
    waves,
)
from vkpass import TestBackend


@pytest.fixture(autouse=True)
def interpreted():
    torch._dynamo.reset()
    with no_code_generation(), torch.no_grad():
        yield
    torch._dynamo.reset()


def compile_and_call(backend, function, args):
    return torch.compile(function, backend=backend)(*args)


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


@pytest.mark.parametrize("capability", [7, 9.0, "90", (9, 0, 0)])
def test_a_wrong_capability_is_refused(capability):
    with pytest.raises(vkpass.UsageError, match="compute capability"):
        vkpass.vllm_on_cpu(capability)


def test_without_vllm_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("vkpass.integrations.vllm.on_cpu.find_spec", lambda name: None)
    monkeypatch.setattr("vkpass.integrations.vllm.on_cpu._capability", None)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    with pytest.raises(vkpass.UsageError, match="pip install vllm"):
        vkpass.vllm_on_cpu()
