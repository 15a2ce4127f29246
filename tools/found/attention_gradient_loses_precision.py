"""Inductor's fuse_attention: on large scores, the gradient of the values is far less accurate."""

import sys

import torch


def program(q, k, v):
    return (q @ k.transpose(-2, -1)).div(4.0).softmax(-1) @ v


def gradient(function, dtype):
    inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in qkv]
    function(*inputs).sum().backward()
    return inputs[-1].grad


torch.manual_seed(0)
qkv = [40 * torch.randn(2, 4, 8, 16) for _ in range(3)]
exact = gradient(program, torch.float64)
expected, actual = (
    float((gradient(function, torch.float32) - exact).abs().max())
    for function in (program, torch.compile(program))
)
print("expected an error near", expected, "\nactual  ", actual)
sys.exit(actual > 8 * expected)
