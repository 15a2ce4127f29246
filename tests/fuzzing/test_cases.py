"""From the program that each faulty pass gets right, the search finds one that it gets wrong."""

import pytest
import torch
from torch._inductor import config

import vkpass
from tests.cases import load_cases
from tests.fuzzing.subjects import failures, load_reproducer, statements
from tests.rewriting import add_dead_clone

CASES = {name: c for name, c in load_cases("passes").items() if hasattr(c, "build_benign")}
del CASES["autotuned_kernel_overruns_last_heads"]  # interpreting its many programs takes minutes
# The search finds a second fault in these first, which their repaired twins also have.
WRONG_ELSEWHERE = {
    "attention_fusion_drops_cache_write",
    "norm_fusion_uninitialised_residual",
}


def fuzz(case, graph_pass, **options):
    with config.patch(case.CONFIG), torch.no_grad():
        model, args = case.build_benign()
        options |= {"stage": "post_grad", "dynamic": case.DYNAMIC}
        return vkpass.fuzz(model, args, [graph_pass], **options)


@pytest.mark.parametrize("name", CASES)
def test_the_reproducer_fails_with_the_faulty_pass_only(name, tmp_path):
    case = CASES[name]
    report = fuzz(case, case.faulty, reproducers=tmp_path)
    [step] = [step for step in failures(report) if step.verdict == "refuted"]
    assert len(statements(step)) - 1 <= 6

    file, test = load_reproducer(step.findings[0].counterexample.reproducer)
    case.build_benign()  # one case keeps a cache, which this fills
    with pytest.raises(vkpass.VerificationError, match=rf"\[{step.findings[0].kind}\]"):
        test()
    file.PASSES = [lambda graph: None] if name in WRONG_ELSEWHERE else [case.sound]
    test()


@pytest.mark.parametrize(
    "name", ["attention_fusion_drops_cache_write", "reinplace_into_expanded_gradient"]
)
def test_a_pass_that_is_always_right_is_never_blamed(name):
    report = fuzz(CASES[name], add_dead_clone, programs=50)
    assert report.verdict == "tested"
    assert report.figures["valid"] == report.figures["fired"] == 50
