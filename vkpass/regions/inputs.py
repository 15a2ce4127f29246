"""Real inputs for a graph that has none: a piece of a larger one, or one with no weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.compat.triton_nodes import is_launch
from vkpass.numeric.harness import Settings
from vkpass.numeric.inputs.drawing import InputGenerator
from vkpass.numeric.inputs.recipes import REDRAWN
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.effects import is_custom
from vkpass.ops.wrappers import callee
from vkpass.results import Undecidable
from vkpass.values.example import Example, traced_size
from vkpass.values.sizes import Assignment
from vkpass.values.snapshot import placeholders, traced_value
from vkpass.values.tensors import by_storage, copy_values, is_strided, tensors_in

_WIDE_RANGE = -1000, 1000
_MOST_RANGES = 8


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
    """Values for the meta tensors of `blank`, on which the first graph runs if any can be found.

    `known` holds the user's own tensors for some of the inputs.
    """
    traced = [traced_value(node) for node in placeholders(modules[0])]
    devices = {
        id(value): torch.device("cpu") if fake.device.type == "meta" else fake.device
        for value, fake in zip(blank.values, traced, strict=True)
        if is_strided(value)
    }
    weights = {id(blank.values[position]) for position in blank.weights}
    integers = any(is_integer(v) and i not in known for i, v in enumerate(blank.values))
    if integers and any(device.type != "cpu" for device in devices.values()):
        raise Undecidable("its integer inputs are not known, and a bad index would halt the device")

    def draw(bounds: tuple[int, int]) -> Example:
        generator = torch.Generator().manual_seed(settings.seed)

        def storage(group: list[Tensor]) -> Tensor:
            flat = _drawn(group[0], id(group[0]) in weights, bounds, generator)
            return flat.view(torch.uint8).to(devices[id(group[0])])

        example = replace(blank, values=copy_values(blank.values, storage))
        if blank.domains:
            example = replace(
                example, values=InputGenerator(example, settings.seed).by_recipe(REDRAWN)
            )
        return replace(example, values=[known.get(i, v) for i, v in enumerate(example.values)])

    *ranges, last = _integer_ranges(modules, blank.values) if integers else [_WIDE_RANGE]
    subject = GraphSubject(modules[0], settings.declarations)
    for bounds in ranges:
        example = draw(bounds)
        error = subject.run(example.values, Conditions(settings.seed)).error
        if error is None or isinstance(error, Undecidable):
            return example
    return draw(last)


def _integer_ranges(modules: Sequence[GraphModule], values: Sequence[Any]) -> list[tuple[int, int]]:
    """Ranges to try, widest first. Torch's ops check their indices, but a kernel may not."""
    nodes = (node for module in modules for node in module.graph.nodes)
    tables = [tensor for tensor in tensors_in(list(values)) if tensor.dim() > 1]
    if any(is_launch(n.target) or is_custom(callee(n)) for n in nodes):
        return [(0, min((len(table) for table in tables if len(table) > 1), default=2)), (0, 2)]
    sizes = {size for tensor in tensors_in(list(values)) for size in tensor.shape if size > 2}
    shortest = sorted(sizes)[:_MOST_RANGES]
    return [_WIDE_RANGE, *((0, size) for size in reversed(shortest)), (0, 2), (1, 2), (0, 1)]


def _drawn(
    like: Tensor, weight: bool, bounds: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """Values for the whole storage of a meta tensor."""
    count = like.untyped_storage().nbytes() // like.element_size()
    if like.dtype == torch.bool:
        return torch.rand(count, generator=generator, device="cpu") < 0.5
    if is_integer(like):
        limits = torch.iinfo(like.dtype)
        # Bytes are quantised data, and never indices.
        low, high = (limits.min, limits.max + 1) if like.element_size() == 1 else bounds
        # Distinct where the range allows, as slots in a cache must be.
        order = torch.randperm(max(count, high - low), generator=generator, device="cpu")
        return (order[:count] % (high - low) + low).to(like.dtype)
    dtype = like.dtype if like.is_complex() else torch.float32
    noise = torch.randn(count, generator=generator, dtype=dtype, device="cpu")
    if like.dim() < 2 or like.shape[-1] == 1:  # a gain, a scale or a variance
        noise = noise.mul_(0.2).exp_()
    elif weight and like.element_size() > 1:
        noise *= max(like.shape) ** -0.5
    return noise.to(like.dtype)
