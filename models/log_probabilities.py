"""The log-probability of each sampled token and the entropy of its distribution, compiled."""

from collections.abc import Callable

import torch

Pair = tuple[torch.Tensor, torch.Tensor]


def log_probabilities_and_entropy(logits: torch.Tensor, tokens: torch.Tensor) -> Pair:
    log_probabilities = logits.float().log_softmax(-1)
    entropy = -(log_probabilities.exp() * log_probabilities).sum(-1)
    return log_probabilities.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), entropy


def build(*, device: str = "cpu", vocabulary: int = 512) -> tuple[Callable[..., Pair], Pair]:
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 16, vocabulary, generator=generator).to(device).requires_grad_()
    tokens = torch.randint(vocabulary, (2, 16), generator=generator).to(device)
    return torch.compile(log_probabilities_and_entropy), (logits, tokens)
