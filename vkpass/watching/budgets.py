"""How much work a watch spends on a step. The limits follow the memory that is free."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from vkpass.judging.budgeting import size_in_bytes
from vkpass.numeric.settings import Budget
from vkpass.values.memory import free_bytes
from vkpass.values.tensors import tensors_in
from vkpass.watching.inputs import COPIED_BYTES

BUDGET = Budget(whole_nodes=160, input_bytes=COPIED_BYTES, tensor_bytes=64 << 20)

# Float64 runs hold many copies of the inputs and results.
_COPIES_TO_CONFIRM, _BYTES_PER_ELEMENT = 24, 64
_SMALL_REGION = 1 << 21


def budget_for(values: Sequence[Any]) -> Budget:
    devices = {tensor.device for tensor in tensors_in(list(values)) if tensor.is_cuda}
    free = min(map(free_bytes, devices or [torch.device("cpu")]))
    return replace(
        BUDGET,
        confirm_bytes=free / _COPIES_TO_CONFIRM,
        region_elements=free / _BYTES_PER_ELEMENT,
    )


def lean(budget: Budget, values: Sequence[Any]) -> Budget:
    """Inductor's passes fire in every compile, so their regions get half the inputs' memory."""
    elements = max(_SMALL_REGION, size_in_bytes(values) / 2 / _BYTES_PER_ELEMENT)
    return replace(budget, region_elements=min(budget.region_elements, elements))
