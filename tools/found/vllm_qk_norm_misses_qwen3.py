"""QKNormRoPEFusionPass matches the attention of Qwen3-MoE, and not that of the dense Qwen3."""

import sys
from importlib import import_module

import torch

from tools.found.with_vllm import compiled, worker

PASSES = "NoOpEliminationPass+SplitCoalescingPass+QKNormRoPEFusionPass"


def count(module, name):
    with worker() as config:
        kind = getattr(import_module(f"vllm.model_executor.models.{module}"), name)
        rope = {"rope_type": "default", "rope_theta": 1e4}
        layer = kind(256, 4, 2, rope, 64, head_dim=64, cache_config=config.cache_config, prefix="0")
        call = compiled(layer, PASSES, config)
        call(torch.arange(5), torch.zeros(5, 256))
        return call.hook.passes[-1].matched_count


expected, actual = count("qwen3_moe", "Qwen3MoeAttention"), count("qwen3", "Qwen3Attention")
print("expected", expected, "match\nactual  ", actual)
sys.exit(expected != actual)
