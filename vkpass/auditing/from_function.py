"""Build a graph by tracing the function that a pattern was made from."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from vkpass.auditing.from_tree import NoProgram
from vkpass.auditing.guessing import Guesser, draw
from vkpass.compat.core import pytree
from vkpass.compat.pattern_trees import SearchFunction
from vkpass.numeric.inputs.resizing import in_layout_of
from vkpass.ops.observing import traced_value
from vkpass.results import brief
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import tensors_in

_MOST_ELEMENTS = 1 << 14
_LONGEST = 512
_GUESSES = 24


def from_function(
    search: SearchFunction, guesser: Guesser, attempt: int
) -> tuple[Graph, list[Tensor]]:
    """The first attempts follow the example inputs. Later ones change the sizes and numbers."""
    values = _arguments(search, guesser, attempt)
    tensors = list(tensors_in(values))

    def function(*inputs: Tensor) -> Any:
        feed = iter(inputs)
        return search.function(*pytree.tree_map_only(Tensor, lambda _: next(feed), values))

    module = search.trace(function, tensors)
    tangents = [traced_value(node) for node in placeholders(module)[len(tensors) :]]
    return module.graph, [
        *(t.detach() for t in tensors),
        *(draw(t.shape, t.dtype) for t in tangents),
    ]


def _arguments(search: SearchFunction, guesser: Guesser, attempt: int) -> list[Any]:
    scalars = dict(search.scalars)
    for name, number in scalars.items() if attempt >= 2 else ():
        if isinstance(number, float):
            scalars[name] = guesser.rng.choice([number, 0.5, 1e-5, 2.0, -0.5])
    count = sum(name not in scalars for name in search.parameters)
    examples, rng = [t for t in tensors_in(search.examples) if t.dim()], guesser.rng
    why = ""
    for guess in range(_GUESSES):
        if search.examples is None:
            others = _guessed(count, guesser, needs_gradient=search.is_joint)
        else:
            shapes = (
                _kernel_shapes(examples, rng) if guess else _small_shapes(examples, rng, attempt)
            )
            others = _like(search.examples, shapes, attempt, needs_gradient=search.is_joint)
        values = [scalars[name] if name in scalars else others.pop(0) for name in search.parameters]
        try:  # a plain call rejects a guess far sooner than a trace does
            with torch.no_grad():
                search.function(*values)
            return values
        except Exception as error:
            why = why or brief(error)  # the first guess is closest to the examples
    raise NoProgram(f"the pattern's function raised {why}")


def _guessed(count: int, guesser: Guesser, *, needs_gradient: bool) -> list[Tensor]:
    tensors = [guesser.tensor()]
    tensors += [guesser.tensor(like=tensors[0]) for _ in range(count - 1)]
    return [t.requires_grad_(needs_gradient and t.is_floating_point()) for t in tensors]


def _like(
    examples: Sequence[Any], shapes: dict[int, list[int]], attempt: int, *, needs_gradient: bool
) -> list[Any]:
    def real(example: Tensor) -> Any:
        if not example.dim():  # it often stands for a Python number
            return torch.tensor(2, dtype=example.dtype, device="cpu") if attempt % 2 else 2.0
        data = draw(shapes[id(example)], example.dtype)
        data = data if example.is_contiguous() else in_layout_of(example, data)
        return data.requires_grad_(needs_gradient and example.requires_grad)

    return pytree.tree_map_only(Tensor, real, list(examples))


def _small_shapes(examples: list[Tensor], rng: Random, attempt: int) -> dict[int, list[int]]:
    sizes = sorted({size for tensor in examples for size in tensor.shape} - {1})
    if attempt % 4 < 2:
        new = {
            size: min(size, 4 + 2 * rank + 2 * (attempt // 4)) for rank, size in enumerate(sizes)
        }
    else:  # the examples of a pattern that was traced in advance need not fit each other
        new = dict.fromkeys(sizes, rng.choice([4, 8]) + attempt // 4)
    if attempt < 2:
        new |= {size: size for t in examples if t.numel() <= _MOST_ELEMENTS for size in t.shape}
    return {id(t): [new.get(size, size) for size in t.shape] for t in examples}


def _kernel_shapes(examples: list[Tensor], rng: Random) -> dict[int, list[int]]:
    """Examples are only ever fake, so a real kernel may need wider rows, or a scale for each group.

    Of the shapes, only the number of rows and one of the widths change.
    """
    matrices = [t for t in examples if t.dim() > 1 and t.numel() > 1] or [torch.empty(2, 2)]
    rows, width = matrices[0].shape[0], rng.choice(matrices).shape[-1]
    new = {rows: rng.choice([3, 4]), width: rng.choice([width, width, 128, 256, 256])}
    count = max(1, new[width] // rng.choice([64, 128, 256]))
    # Nothing says whether a kernel wants its scales by rows or by columns, so make those the same.
    new[rows] = 1 if count > 1 and rows != width else new[rows]
    groups = [new[rows], count]
    return {
        id(t): groups
        if t.shape == (1, 1) and rng.random() < 0.7
        else [new.get(size, min(size, _LONGEST)) for size in t.shape]
        for t in examples
    }
