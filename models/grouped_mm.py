"""One grouped matrix multiplication over the tokens of 4 experts."""

from collections.abc import Callable

import torch

from vkpass.compat.operators import grouped_mm

# On a GPU, the backward pass needs each group to be a multiple of 16 bytes.
TOKENS_PER_EXPERT = (16, 48, 32, 32)


def experts(tokens: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return grouped_mm(tokens, weights.transpose(1, 2), offs=offsets)


def build(*, device: str = "cpu") -> tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(sum(TOKENS_PER_EXPERT), 64, generator=generator)
    weights = torch.randn(len(TOKENS_PER_EXPERT), 32, 64, generator=generator) / 8
    offsets = torch.tensor(TOKENS_PER_EXPERT).cumsum(0).to(device, torch.int32)
    trained = (tensor.to(device, torch.bfloat16).requires_grad_() for tensor in (tokens, weights))
    return experts, (*trained, offsets)
