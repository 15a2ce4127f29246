"""A matmul, a norm that updates its input and residual in place, and an fp8 quantised linear."""

from torch import Tensor, nn

from vkpass.models.layers import Case, Device, DType, Fp8Linear, Parts, RMSNorm


class FusedAddRMSNorm(nn.Module):
    def __init__(self, parts: Parts, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.projection = parts.matrix(width, width)
        self.norm = RMSNorm(parts, width)
        self.linear = Fp8Linear(parts, width, width)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        hidden, residual = self.norm(x @ self.projection, residual, self.eps)
        return self.linear(hidden), residual


def build(
    *,
    tokens: int = 7,
    width: int = 64,
    eps: float = 1e-6,
    dtype: DType = "float16",
    kernels: str = "torch",
    device: Device = "cpu",
    seed: int = 0,
) -> Case:
    """A matmul, an in-place residual add and RMSNorm, then an fp8 linear."""
    parts = Parts(dtype, kernels, device, seed)
    model = FusedAddRMSNorm(parts, width, eps)
    return model, (parts.normal(tokens, width), parts.normal(tokens, width))
