"""ScatterSplitReplacementPass takes the first part of a split for the query, whichever it is."""

import sys

import torch

from tools.found.with_vllm import compiled


def program(x, weight, positions, cache):
    key, query, value = (x @ weight).split([4, 4, 4], -1)
    torch.ops._C.rotary_embedding(positions, query, key, 4, cache, True)
    return query + 1, value, key


torch.manual_seed(0)
args = torch.randn(4, 8), torch.randn(8, 12), torch.arange(4), torch.randn(8, 4)
passes = "SplitCoalescingPass+ScatterSplitReplacementPass"
expected, actual = program(*args)[0], compiled(program, passes)(*args)[0]
print("expected", expected[0].tolist(), "\nactual  ", actual[0].tolist())
sys.exit(not torch.allclose(expected, actual))
