"""The workloads of tools/watch_on_gpu.py."""

import pytest
import torch

from tests.cases.optional import need_transformers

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
