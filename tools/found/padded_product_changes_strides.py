"""Inductor's pad_mm, on a GPU: a product that it pads is not contiguous."""

import sys

import torch

args = [torch.ones(2, 2, device="cuda") for _ in range(2)]
# Without this option, a benchmark decides whether to pad.
compiled = torch.compile(torch.mm, options={"force_shape_pad": True})
expected, actual = torch.mm(*args).stride(), compiled(*args).stride()
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)
