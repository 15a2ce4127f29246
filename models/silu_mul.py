"""An op with an out argument, followed by a static fp8 quantised linear."""

from torch import Tensor, nn

from vkpass.models.layers import Case, Device, DType, Fp8Linear, Parts, SiluAndMul


class SiluMul(nn.Module):
    def __init__(self, parts: Parts, width: int) -> None:
        super().__init__()
        self.activation = SiluAndMul(parts)
        self.linear = Fp8Linear(parts, width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.activation(x))


def build(
    *,
    tokens: int = 7,
    width: int = 64,
    dtype: DType = "float16",
    kernels: str = "torch",
    device: Device = "cpu",
    seed: int = 0,
) -> Case:
    """SiLU-and-multiply into an out argument, then an fp8 linear."""
    parts = Parts(dtype, kernels, device, seed)
    return SiluMul(parts, width), (parts.normal(tokens, 2 * width),)
