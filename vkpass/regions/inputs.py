"""Real inputs for a graph that has none: a piece of a larger one, or one with no weights."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from vkpass.numeric.harness import Settings
from vkpass.numeric.inputs.inventing import invent_example
from vkpass.values.example import Example, traced_size
from vkpass.values.sizes import Assignment
from vkpass.values.tensors import by_storage, tensors_in


def stored_elements(values: Sequence[Any]) -> int:
    """The size of the storages behind some tensors, each counted once."""
    groups = by_storage(tensors_in(list(values))).values()
    return sum(group[0].untyped_storage().nbytes() // group[0].element_size() for group in groups)


def largest_tensor(values: Sequence[Any], at: Assignment | None = None) -> int:
    shapes = (tensor.shape for tensor in tensors_in(list(values)))
    return max((math.prod(traced_size(n, at) for n in shape) for shape in shapes), default=0)


def with_data(
    modules: Sequence[GraphModule], blank: Example, settings: Settings, known: dict[int, Any]
) -> Example:
    return invent_example(modules, blank, settings.seed, settings.declarations, known)
