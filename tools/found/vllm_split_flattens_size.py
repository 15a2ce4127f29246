"""split_graph puts the sizes of x.size() one by one among the arguments of its user."""

import torch

from tools.found.with_vllm import split


def program(x):
    return torch.full(x.size(), 2.0) + x.sigmoid()


x = torch.zeros(3, 2)
torch._dynamo.mark_dynamic(x, 0)
print("expected", program(x).tolist())
print("actual  ", torch.compile(program, backend=split(["aten::sigmoid"]))(x).tolist())
