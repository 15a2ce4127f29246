"""Activation checkpointing around dropout. The backward pass has to draw the same mask again."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import vkpass
from vkpass.compat.determinism import checkpoint_wrapper

WIDTH = 32


class Checkpointed(nn.Module):
    def __init__(self, block: nn.Module, *, preserve_rng_state: bool) -> None:
        super().__init__()
        self.block = block
        self.preserve_rng_state = preserve_rng_state

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(
            self.block, x, use_reentrant=False, preserve_rng_state=self.preserve_rng_state
        )


def build(
    *, device: str = "cpu", through: str = "checkpoint", preserve_rng_state: bool = True
) -> tuple[nn.Module, tuple[torch.Tensor]]:
    """Dropout under activation checkpointing, `through` "checkpoint" or "checkpoint_wrapper"."""
    if through == "checkpoint":
        wrap = Checkpointed
    elif through == "checkpoint_wrapper":
        wrap = checkpoint_wrapper()
    else:
        raise vkpass.UsageError(f"through is checkpoint or checkpoint_wrapper, not {through!r}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.5), nn.Linear(WIDTH, WIDTH))
        x = torch.randn(16, WIDTH).to(device).requires_grad_()
    return wrap(block.to(device), preserve_rng_state=preserve_rng_state), (x,)
