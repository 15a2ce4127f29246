"""After Inductor's attention fusion a contiguous result is not, so the caller's view() raises."""

import sys

import torch


def program(q, k, v):
    q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
    return (q @ k.transpose(-2, -1)).div(3.0).softmax(-1) @ v


args = [torch.randn(2, 4, 2, 8) for _ in range(3)]
expected, actual = program(*args).stride(), torch.compile(program)(*args).stride()
print("expected strides", expected, "\nactual strides  ", actual)
sys.exit(expected != actual)
