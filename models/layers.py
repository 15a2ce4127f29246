"""The parts that the shipped models are assembled from."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import vkpass
from vkpass.models import ops
from vkpass.models.torch_kernels import FP8

Case = tuple[nn.Module, tuple[Tensor, ...]]
DType = torch.dtype | str
Device = torch.device | str

c10d = torch.ops._c10d_functional

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Parts:
    """Makes a model's tensors and picks its ops. The global random state is left alone."""

    def __init__(self, dtype: DType, kernels: str, device: Device, seed: int) -> None:
        ops.check_kernels(kernels)
        named = {str(known).removeprefix("torch."): known for known in _DTYPES}
        name = str(dtype).removeprefix("torch.")
        if name not in named:
            raise vkpass.UsageError(f"dtype must be one of {', '.join(named)}, not {dtype!r}")
        self.dtype = named[name]
        self.kernels = kernels
        self.device = torch.device(device)
        self._generator = torch.Generator().manual_seed(seed)

    def op(self, name: str) -> Any:
        return ops.op(name, self.kernels)

    def normal(
        self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device=self.device)
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (values * std + mean).to(dtype).to(self.device)

    def indices(self, count: int, limit: int) -> Tensor:
        """Distinct integers below `limit`, as far as there are enough of them."""
        order = torch.randperm(max(count, limit), generator=self._generator, device="cpu")
        return (order[:count] % limit).to(self.device)

    def weight(self, *shape: int, **distribution: Any) -> nn.Parameter:
        return nn.Parameter(self.normal(*shape, **distribution), requires_grad=False)

    def matrix(self, inputs: int, outputs: int) -> nn.Parameter:
        """A weight that gives `x @ matrix` about the standard deviation of `x`."""
        return self.weight(inputs, outputs, std=inputs**-0.5)

    def gain(self, width: int) -> nn.Parameter:
        """A norm's weight. All ones would hide a pass that drops it."""
        return self.weight(width, mean=1.0, std=0.2)

    def scale(self, about: float) -> nn.Parameter:
        return self.weight(1, mean=about, std=about / 16, dtype=torch.float32)


class Fp8Linear(nn.Module):
    """Quantises its input with a fixed scale, and multiplies it by fp8 weights."""

    def __init__(self, parts: Parts, inputs: int, outputs: int) -> None:
        super().__init__()
        self.quantise, self.scaled_mm = parts.op("static_fp8_quant"), parts.op("scaled_mm")
        self.inputs, self.outputs = inputs, outputs
        self.weight = parts.weight(outputs, inputs, std=32.0, dtype=FP8)
        self.weight_scale = parts.scale(inputs**-0.5 / 32)
        self.input_scale = parts.scale(0.05)
        self.group: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        """(..., inputs) to (tokens, outputs)."""
        quantised = torch.empty(x.shape, dtype=self.weight.dtype, device=x.device)
        self.quantise(quantised, x, self.input_scale)
        rows = quantised.view(-1, self.inputs)
        result = torch.empty((rows.shape[0], self.outputs), dtype=x.dtype, device=x.device)
        self.scaled_mm(result, rows, self.weight.t(), self.input_scale, self.weight_scale)
        if self.group is None:
            return result
        return c10d.wait_tensor(c10d.all_reduce(result, "sum", self.group))

    def keep_outputs(self, widths: list[int], shares: list[slice]) -> None:
        """Become column-parallel. The outputs are blocks of these widths, with a share of each."""
        blocks = zip(self.weight.split(widths), shares, strict=True)
        self._keep(torch.cat([block[share] for block, share in blocks]))

    def keep_inputs(self, share: slice) -> None:
        """Become row-parallel: take a share of the inputs, and sum the products of all ranks."""
        self._keep(self.weight[:, share].contiguous())
        self.group = dist.group.WORLD.group_name  # type: ignore[union-attr]

    def _keep(self, weight: Tensor) -> None:
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.outputs, self.inputs = weight.shape


class SiluAndMul(nn.Module):
    """silu(left half) * right half."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.silu_and_mul = parts.op("silu_and_mul")

    def forward(self, x: Tensor) -> Tensor:
        result = torch.empty((*x.shape[:-1], x.shape[-1] // 2), dtype=x.dtype, device=x.device)
        self.silu_and_mul(result, x)
        return result


class RMSNorm(nn.Module):
    """Returns the norm of `x + residual`, and that sum. With a residual it works in place."""

    def __init__(self, parts: Parts, width: int) -> None:
        super().__init__()
        self.norm, self.add_and_norm = parts.op("rms_norm"), parts.op("fused_add_rms_norm")
        self.weight = parts.gain(width)

    def forward(self, x: Tensor, residual: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        if residual is None:
            result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
            self.norm(result, x, self.weight, eps)
            return result, x
        self.add_and_norm(x, residual, self.weight, eps)
        return x, residual


class Rotary(nn.Module):
    """Rotates queries and keys of shape (tokens, heads * head_size) in place."""

    cos_sin: Tensor

    def __init__(self, parts: Parts, head_size: int, positions: int, neox: bool) -> None:
        super().__init__()
        if head_size % 2:
            raise vkpass.UsageError(f"the head size must be even, not {head_size}")
        self.rotate = parts.op("rotary_embedding")
        self.head_size, self.neox = head_size, neox
        steps = torch.arange(0, head_size, 2, dtype=torch.float32, device=parts.device)
        angles = torch.arange(positions, device=parts.device)[:, None] / 1e4 ** (steps / head_size)
        self.register_buffer("cos_sin", torch.cat([angles.cos(), angles.sin()], -1).to(parts.dtype))

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> None:
        self.rotate(positions, query, key, self.cos_sin, self.head_size, self.neox)
