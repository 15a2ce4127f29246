"""Inductor's fuse_attention: the program hides mask == 0, but the replacement keeps only mask ==
1.
"""

import sys

import torch


def program(q, k, v, mask):
    q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
    scores = q @ k.transpose(-2, -1) / 2.0
    hidden = (mask == 0).view(2, 1, 1, 4).expand_as(scores)
    return scores.masked_fill(hidden, torch.full((), -torch.inf)).softmax(-1) @ v


args = *(torch.randn(2, 4, 2, 8) for _ in range(3)), torch.tensor([[1.0, 2, 2, 0]] * 2)
expected, actual = program(*args), torch.compile(program)(*args)
print("expected", expected, "\nactual  ", actual)
sys.exit(
    expected.shape != actual.shape
    or not torch.allclose(expected.double(), actual.double(), atol=1e-4)
)
