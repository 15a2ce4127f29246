"""Values for a graph whose inputs nobody gave, such as a subgraph or a model with no weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.compat.core import FakeTensor, storage_id
from vkpass.compat.triton_nodes import is_launch
from vkpass.numeric.inputs.drawing import InputGenerator
from vkpass.numeric.inputs.recipes import REDRAWN
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import is_custom
from vkpass.ops.observing import traced_value
from vkpass.ops.wrappers import callee
from vkpass.results import Undecidable
from vkpass.values.example import Example, meta_twin, traced_size
from vkpass.values.sizes import Assignment
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import by_storage, copy_values, is_strided, tensors_in

_Range = tuple[int, int]
"""The lowest integer to draw, and the first that is too high."""

_WIDE_RANGE = -1000, 1000
_MOST_RANGES = 8


def invent_example(
    modules: Sequence[GraphModule],
    example: Example,
    seed: int,
    declarations: Declarations,
    known: Mapping[int, Any] | None = None,
) -> Example:
    """`example` with new values in its layouts, except at the positions that are `known`.

    Integers come from the widest range on which the first of `modules` runs. For a graph
    that has no example at all, pass `Example.without_data(module)`.
    """
    kept, traced = known or {}, [traced_value(node) for node in placeholders(modules[0])]
    storages: dict[int, torch.UntypedStorage] = {}
    twins = [meta_twin(v, storages) if is_strided(v) else v for v in example.values]
    devices = {
        id(twin): torch.device("cpu") if fake.device.type == "meta" else fake.device
        for twin, fake in zip(twins, traced, strict=True)
        if is_strided(twin)
    }
    weights = {id(twins[position]) for position in example.weights}
    needs_integers = any(is_integer(v) and i not in kept for i, v in enumerate(twins))
    if needs_integers and any(device.type != "cpu" for device in devices.values()):
        raise Undecidable("its integer inputs are not known, and a bad index would halt the device")

    def draw(integers: _Range) -> Example:
        fill = partial(_plausible, weights=weights, integers=integers)
        values = _filled(twins, devices, seed, fill)
        if example.domains:
            values = InputGenerator(replace(example, values=values), seed).by_recipe(REDRAWN)
        return replace(example, values=[kept.get(i, value) for i, value in enumerate(values)])

    *ranges, last = _integer_ranges(modules, twins) if needs_integers else [_WIDE_RANGE]
    subject = GraphSubject(modules[0], declarations)
    for drawn in map(draw, ranges):
        error = subject.run(drawn.values, Conditions(seed)).error
        if error is None or isinstance(error, Undecidable):
            return drawn
    return draw(last)


def noise_for(traced: Sequence[Any], at: Assignment | None = None) -> list[Any]:
    """Real values for fake ones, found without running anything.

    Floats are standard normal. Integers are zero, which is a valid index on any device.
    """
    storages: dict[int, torch.UntypedStorage] = {}
    twins = {
        position: meta_twin(fake, storages, at).requires_grad_(fake.requires_grad)
        for position, fake in enumerate(traced)
        if isinstance(fake, FakeTensor) and is_strided(fake)
    }
    devices = {id(twin): traced[position].device for position, twin in twins.items()}
    real = dict(zip(twins, _filled(list(twins.values()), devices, 0, _noise), strict=True))
    others = (getattr(value, "real_obj", value) for value in traced)  # such as a layer's name
    return [real[i] if i in real else traced_size(value, at) for i, value in enumerate(others)]


def with_varied_integers(
    module: GraphModule, example: Example, seed: int, declarations: Declarations
) -> Example:
    """Replace the zeros that `noise_for` gives, which would hide a mistake in index order."""
    if not (example.has_data and any(map(is_integer, example.values))):
        return example
    groups = by_storage(example.values)
    known = {
        position: value
        for position, value in enumerate(example.values)
        if not is_integer(value) or len(groups[storage_id(value)]) > 1
    }
    return invent_example([module], example, seed, declarations, known)


def _filled(
    twins: Sequence[Any],
    devices: Mapping[int, torch.device],
    seed: int,
    fill: Callable[[Tensor, int, torch.Generator], Tensor],
) -> list[Any]:
    """Real copies of meta tensors. `fill` gives the elements of each one's whole storage."""
    generator = torch.Generator().manual_seed(seed)

    def storage(group: list[Tensor]) -> Tensor:
        like = group[0]
        flat = fill(like, like.untyped_storage().nbytes() // like.element_size(), generator)
        return flat.to(devices[id(like)], like.dtype).view(torch.uint8)

    return copy_values(twins, storage)


def _noise(like: Tensor, count: int, generator: torch.Generator) -> Tensor:
    if is_integer(like):
        return torch.zeros(count, device="cpu")
    return torch.randn(count, generator=generator, device="cpu")


def _plausible(
    like: Tensor, count: int, generator: torch.Generator, *, weights: set[int], integers: _Range
) -> Tensor:
    """Values such as a model would hold in a tensor of this shape and dtype."""
    if like.dtype == torch.bool:
        return torch.rand(count, generator=generator, device="cpu") < 0.5
    if is_integer(like):
        limits = torch.iinfo(like.dtype)
        # Bytes are quantised data, and never indices.
        low, high = (limits.min, limits.max + 1) if like.element_size() == 1 else integers
        # They are distinct where the range allows, as slots in a cache must be.
        order = torch.randperm(max(count, high - low), generator=generator, device="cpu")
        return order[:count] % (high - low) + low
    dtype = like.dtype if like.is_complex() else torch.float32
    noise = torch.randn(count, generator=generator, dtype=dtype, device="cpu")
    if like.dim() < 2 or like.shape[-1] == 1:  # a gain, a scale or a variance
        return noise.mul_(0.2).exp_()
    if id(like) in weights and like.element_size() > 1:
        return noise.mul_(max(like.shape) ** -0.5)
    return noise


def _integer_ranges(modules: Sequence[GraphModule], values: Sequence[Any]) -> list[_Range]:
    """The ranges to try, widest first."""
    nodes = (node for module in modules for node in module.graph.nodes)
    tensors = list(tensors_in(list(values)))
    # torch's own ops raise for a bad index, but a kernel may just read out of bounds.
    if any(is_launch(node.target) or is_custom(callee(node)) for node in nodes):
        rows = [len(table) for table in tensors if table.dim() > 1 and len(table) > 1]
        return [(0, min(rows, default=2)), (0, 2)]
    shortest = sorted({n for tensor in tensors for n in tensor.shape if n > 2})[:_MOST_RANGES]
    return [_WIDE_RANGE, *((0, size) for size in reversed(shortest)), (0, 2), (1, 2), (0, 1)]
