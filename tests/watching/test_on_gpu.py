"""The workloads of tools/watch_on_gpu.py, and kernels that only a GPU has."""

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.cases.optional import need_transformers
from tests.watching.compiling import aten, lowered_as

NAMES = ["bert", "bert-train", "gpt2-train", "llama-train", "resnet-adam", "flex", "decoder-7b"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_workload_is_ok_until_a_wrong_hook_is_planted(name):
    need_transformers()
    from tools.watch_on_gpu import WORKLOADS, once

    if name == "decoder-7b" and torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free device memory")
    torch.manual_seed(0)
    run = WORKLOADS[name]()
    tokens, report = once(run, "watched")
    assert report.ok, str(report)
    assert tokens is None or tokens == once(run, "plain")[0]
    assert once(run, "planted")[1].verdict == "refuted"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_attention_with_dropout_is_compared(dtype):
    def model(x):
        heads = F.scaled_dot_product_attention(*F.dropout(x).unbind(), dropout_p=0.3)
        return F.dropout(heads).tanh()

    def report():
        x = torch.randn(3, 2, 4, 127, 64, device="cuda", dtype=dtype, requires_grad=True)
        with vkpass.watch(["codegen"]) as watcher:
            torch.compile(model)(x).sum().backward()
        return watcher.report

    sound = report()
    assert sound.ok and "not compared" not in sound.options, str(sound)
    with lowered_as(aten.tanh.default, aten.cos.default):
        assert report().verdict == "refuted"
