"""A slice of what tools/watch_architectures.py runs in full, with generated code."""

import pytest
import torch
from torch._inductor import config

import vkpass
from tests.cases.optional import need_transformers
from tests.watching.compiling import aten, named, no_code_generation


def watched(name, dtype, training, **options):
    need_transformers()
    from tools import architectures

    torch._dynamo.reset()
    model, inputs = architectures.build(name, dtype, training=training, layers=1, **options)
    with no_code_generation(), vkpass.watch() as watcher:
        architectures.step(torch.compile(model), inputs, training=training)
    torch._dynamo.reset()
    return watcher.report


@pytest.mark.parametrize(
    ("name", "dtype", "training"),
    [
        ("gpt2", torch.bfloat16, True),
        ("llama", torch.bfloat16, False),
        ("bert", torch.float32, True),
        ("t5", torch.float32, False),
        ("mixtral", torch.float32, False),
        ("resnet", torch.float32, True),
    ],
    ids=str,
)
def test_a_real_architecture_raises_no_alarm(name, dtype, training):
    report = watched(name, dtype, training)
    fired = [step for step in report.steps if step.verdict != "unchanged"]
    assert report.verdict not in ("refuted", "crashed"), report
    assert len(named(report, "unknown")) * 10 < len(fired), report


def test_a_small_fault_deep_in_a_model_is_refuted():
    def widen_epsilon(graph):
        # Older versions of torch break the model into several graphs.
        for norm in graph.find_nodes(op="call_function", target=aten.rsqrt.default)[1:2]:
            norm.args[0].update_arg(1, 1e-3)

    with config.patch(post_grad_custom_post_pass=widen_epsilon):
        report = watched("t5", torch.float32, False)
    assert set(named(report, "refuted")) == {"post_grad_custom_post_pass: widen_epsilon"}
