"""`make demo` ends with a real catch."""

import runpy
from pathlib import Path

import pytest
import torch

import vkpass
from vkpass.results import Kind

DEMO = runpy.run_path(str(Path(__file__).parents[1] / "tools/demo.py"))


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the demo pins torch 2.13")
def test_the_demo_refutes_inductors_addmm_fusion():
    args = torch.eye(2), torch.eye(2), torch.ones(2, 2)
    passes = [DEMO["inductor_addmm_fusion"]]
    [step] = vkpass.verify(DEMO["linear"], args, passes).steps
    assert step.verdict == "refuted" and step.findings[0].kind == Kind.VALUE
    vkpass.verify(lambda x, w, b: x @ w + b, args, passes).assert_ok()
