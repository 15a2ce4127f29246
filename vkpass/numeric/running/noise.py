"""Run a graph as if other sound kernels had computed it, to learn how far those can differ."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vkpass.compat.core import pytree, storage_id
from vkpass.values.tensors import is_strided, tensors_in

NOISY_RUNS = 2

_CHUNK = 1 << 20
# In these dtypes a kernel's order of summation moves a result more than its last rounding does.
_LEAST_NOISE = {torch.float32: 5e-7, torch.float64: 5e-13}


class OtherRounding:
    """An observer that moves each new float by about one rounding.

    Moving the inputs instead would need a copy of every weight, and would not upset a value that
    cancels with itself.
    """

    def __init__(self, seed: int) -> None:
        self._generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        value = evaluate()
        if not node.op.startswith("call_"):
            return value
        operands = tensors_in([values[operand] for operand in node.all_input_nodes])
        taken = {storage_id(tensor) for tensor in operands if is_strided(tensor)}

        def move(tensor: Tensor) -> Tensor:
            rounds = is_strided(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
            if not rounds or storage_id(tensor) in taken:
                return tensor
            if (moved := self._moved(tensor)).requires_grad:  # a backward kernel rounds too
                moved.register_hook(lambda grad: self._moved(grad) if is_strided(grad) else grad)
            return moved

        return pytree.tree_map_only(Tensor, move, value)

    def _moved(self, tensor: Tensor) -> Tensor:
        moved = tensor.clone()  # A custom op may return a table that it keeps.
        if moved.stride() != tensor.stride():
            return tensor
        amount = _LEAST_NOISE.get(tensor.dtype, torch.finfo(tensor.dtype).eps / 4)
        for chunk in moved.data.as_strided([moved.numel()], [1]).split(_CHUNK):
            generator = self._generator(chunk.device)
            noise = torch.randn(len(chunk), generator=generator, device=chunk.device)
            # Masks, counts and positions are whole numbers, which no kernel rounds.
            exact = (chunk == chunk.round()) | chunk.isnan()
            chunk.copy_(torch.where(exact, chunk, chunk + chunk * (noise * amount)))
        return moved
