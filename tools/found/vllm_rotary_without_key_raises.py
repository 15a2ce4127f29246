"""ScatterSplitReplacementPass fails on rotary_embedding with key=None, which its schema allows."""

import torch

from tools.found.with_vllm import compiled


def program(qkv, positions, cache):
    q, k, v = (qkv * 2).split([2, 2, 2], -1)
    torch.ops._C.rotary_embedding(positions, q, None, 2, cache, True)
    return q + k + v


args = torch.ones(2, 6), torch.arange(2), torch.ones(2, 2)
passes = "SplitCoalescingPass+ScatterSplitReplacementPass"
print("expected", program(*args).tolist())
print("actual  ", compiled(program, passes)(*args).tolist())
