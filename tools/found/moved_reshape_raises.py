"""Inductor's move_reshape_out_of_split_stack_pass: a stack raises if only some of its pieces are
reshaped.
"""

import torch


def program(x):
    first, second = torch.split(x, [1, 1])
    return torch.stack([torch.reshape(first, [1]), second])


options = {
    "pre_grad_fusion_options": {
        "normalization_pass": {},
        "move_reshape_out_of_split_stack_pass": {},
    }
}
args = [torch.ones(2)]
print("expected", program(*args))
print("actual  ", torch.compile(program, options=options)(*args))
