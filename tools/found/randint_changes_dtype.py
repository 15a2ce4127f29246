"""Inductor's replace_randint: aten.randint with dtype=None gives int64, where eager mode gives
float32.
"""

import sys

import torch


def program():
    return torch.ops.aten.randint.low(2, 32, [4], dtype=None)


args = ()
expected, actual = program(*args).dtype, torch.compile(program)(*args).dtype
print("expected", expected, "\nactual  ", actual)
sys.exit(expected != actual)
