"""An op that both mutates an argument and returns a value."""

from torch import Tensor, nn

from vkpass.models.layers import Case, Device, DType, Parts


class MutateAndReturn(nn.Module):
    def __init__(self, parts: Parts, width: int) -> None:
        super().__init__()
        self.projection = parts.matrix(width, width)
        self.add_and_amax = parts.op("add_and_amax")

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        hidden = x @ self.projection
        largest = self.add_and_amax(hidden, residual)
        return hidden, largest


def build(
    *,
    tokens: int = 7,
    width: int = 64,
    dtype: DType = "float16",
    kernels: str = "torch",
    device: Device = "cpu",
    seed: int = 0,
) -> Case:
    """An in-place add that also returns each row's largest magnitude."""
    parts = Parts(dtype, kernels, device, seed)
    model = MutateAndReturn(parts, width)
    return model, (parts.normal(tokens, width), parts.normal(tokens, width))
