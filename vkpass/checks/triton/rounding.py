"""How far the results of two autotune configs may differ."""

import math

import torch
from torch import Tensor

from vkpass.numeric.comparing.criteria import Elementwise
from vkpass.numeric.elements import as_pairs, unequal_bits
from vkpass.results import Results

_ROUNDINGS = 3
_FILL = 100


class ConfigRounding(Elementwise):
    """Configs sum in different orders, so results may differ in the lower half of their digits.

    For 16-bit floats that would allow a tenth of the largest value, so they get a few roundings.
    """

    def __init__(self, results: Results) -> None:
        dtypes = {value.dtype for value in results.values() if isinstance(value, Tensor)}
        narrow = dtypes & {torch.float16, torch.bfloat16, torch.float32}
        self._epsilons = [torch.finfo(dtype).eps for dtype in narrow]

    def unequal(self, expected: Tensor, actual: Tensor) -> Tensor:
        left, right = as_pairs(expected), as_pairs(actual)
        if left.dtype in (torch.int8, torch.uint8):  # quantised values may round the other way
            return (left.int() - right.int()).abs() > 1
        if not left.is_floating_point() or not left.numel():
            return unequal_bits(left, right)
        epsilon = max([torch.finfo(left.dtype).eps, *self._epsilons])
        left, right = left.double(), right.double()
        same = (left == right) | (left.isnan() & right.isnan())
        if same.all():
            return ~same
        size = left.nan_to_num(0, 0, 0).abs()
        # A fill such as -1e9 stands for infinity, and says nothing about the size of the rest.
        usual = size[~same].max().maximum(size.unique().median())
        size = size.masked_fill(size > _FILL * usual, 0)
        allowed = math.sqrt(epsilon) * size.max()
        if epsilon > torch.finfo(torch.float32).eps:
            # A sum that cancels keeps its terms' rounding error. Its neighbours show their size.
            typical = size.square().mean(-1, keepdim=True).maximum(size.square().mean()).sqrt()
            allowed = allowed.minimum(_ROUNDINGS * epsilon * (size + typical))
        return ~(same | ((left - right).abs() <= allowed))
