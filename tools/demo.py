"""The end of `make demo`: vkpass refutes one of Inductor's own passes, unmodified."""

import torch
from torch._inductor.fx_passes import post_grad

import vkpass


def linear(x, weight, bias):
    return torch.add(x @ weight, bias, alpha=0.5)


def inductor_addmm_fusion(graph):
    post_grad.pass_patterns[2].apply(graph)


if __name__ == "__main__":
    print(
        f"\nThe same check on a pass of torch {torch.__version__}. Inductor fuses a matrix product"
        "\nand an addition into addmm. This addition has alpha=0.5:\n"
    )
    args = torch.eye(2), torch.eye(2), torch.full((2, 2), 10.0)
    print(vkpass.verify(linear, args, [inductor_addmm_fusion]))
    print("\ndocs/reference/found.md lists the faults that vkpass has found in Inductor and vLLM.")
