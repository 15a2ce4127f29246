"""Guess an argument from its name and type in an op's schema. A wrong guess is drawn again."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vkpass.fuzzing.mutations.arguments import WORDS
from vkpass.programs.slots import Slot

_FLOATS = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int8)
_SIZES = ([4], [2], [4, 6], [1, 4], [2, 3, 4], [1, 12], [16, 32], [3], [4], [64])
_CHOICES: dict[str, Sequence[Any]] = {
    "number": (1, 1, 0, 2, 0.5, -1.5),
    "float": (0.5, 1e-5, 1.0),
    "bool": (True, False),
    "str": ("none",),
    "Layout": (torch.strided,),
    "Device": (torch.device("cpu"),),
    "MemoryFormat": (torch.contiguous_format,),
}
_BY_NAME: dict[str, Sequence[Any]] = {
    "pin_memory": (False,),
    "requires_grad": (False,),
    "groups": (1,),
    "transposed": (False,),
    "generator": (None,),
    "names": (None,),
    "dropout_p": (0.0,),
    "equation": ("ab,bc->ac", "ab,ab->ab", "abc,bcd->abd", "ab,abc->ac", "bni,nio->bno"),
}
_MOST_ELEMENTS = 2048
_INDICES = ("index", "indices")
_MASKS = ("condition", "mask")


def draw(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Integers are 0 or 1, so that they are valid as indices and as masks."""
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    size = tuple(shape)
    data = (
        torch.randint(0, 2, size, device="cpu") if is_integer else torch.randn(size, device="cpu")
    )
    return data.to(dtype)


class Guesser:
    """The guesses for one program. They share a few sizes, a rank and a dtype, so that they fit."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.sizes = rng, rng.choice(_SIZES)
        self.rank = rng.choice([1, 2, 2, 2, 3, 3, 4])
        self.dtype = rng.choice([*_FLOATS, *_FLOATS[:2], *_INTEGERS])
        self.shapes: list[list[int]] = []
        """The shapes of the operands so far. A view may have to restore one."""
        self.dim: int | None = None
        """The latest dimension. Calls that belong together mostly work along the same one."""

    def argument(self, slot: Slot, like: Tensor | None) -> Any:
        """`like` is the first tensor that the call is known to take."""
        rng = self.rng
        if slot.name in _BY_NAME:
            return rng.choice(_BY_NAME[slot.name])
        if slot.optional and rng.random() < 0.25:
            return None
        if slot.type == "str" and slot.name in WORDS:
            return rng.choice(WORDS[slot.name])
        if slot.type in _CHOICES:
            return rng.choice(_CHOICES[slot.type])
        rule = _RULES.get(slot.type)
        return rule(self, slot, like) if rule else None if slot.optional else []

    def layer(self, slots: Sequence[Slot]) -> dict[str, Any]:
        """Arguments for a convolution or a fused linear layer, which must all fit each other.

        Some of these kernels end the process on a wrong guess. Other ops get an empty table.
        """
        names, rng = {slot.name for slot in slots}, self.rng
        if not (names & {"weight", "W"} and names & {"dilation", "attr"}):
            return {}
        dtype = self.dtype if self.dtype.is_floating_point else torch.float32
        width, is_convolution = rng.choice([2, 4]), "dilation" in names
        data = draw([2, width, 4, 4] if is_convolution else [3, width], dtype)
        weight = draw([width, width, *[rng.choice([1, 3])] * 2 * is_convolution], dtype)
        bias = rng.choice([None, draw([width], dtype)])
        return {
            **{"input": data, "X": data, "weight": weight, "W": weight, "bias": bias, "B": bias},
            **{"stride": [1, 1], "dilation": [1, 1], "output_padding": [0, 0], "groups": 1},
            **{"padding": [rng.randint(0, 1)] * 2, "transposed": rng.random() < 0.2},
            **{"attr": "none", "scalars": [], "algorithm": ""},
        }

    def tensor(self, name: str = "", like: Tensor | None = None) -> Tensor:
        rng = self.rng
        dtype = self.dtype if rng.random() < 0.9 else rng.choice([*_FLOATS, torch.int8, torch.bool])
        dtype = torch.int64 if name in _INDICES else torch.bool if name in _MASKS else dtype
        if like is not None and name == "other" and rng.random() < 0.3:
            return draw(like.shape, like.dtype)
        if like is not None and rng.random() < 0.4:
            tail = like.shape[rng.choice([0, 0, rng.randint(0, like.dim())]) :]
            return draw([1 if rng.random() < 0.2 else size for size in tail], dtype)
        return draw(self._shape(self.rank if rng.random() < 0.7 else rng.randint(0, 4)), dtype)

    def _shape(self, rank: int) -> list[int]:
        shape = [self.rng.choice(self.sizes) for _ in range(rank)]
        return shape if math.prod(shape) <= _MOST_ELEMENTS else [2] * (rank - 1) + shape[-1:]

    def _operand(self, slot: Slot, like: Tensor | None) -> Any:
        if slot.name == "other" and self.rng.random() < 0.35:
            return self.rng.choice([2, 0.5, -3.0, 1.5, 0, 1])
        return self.tensor(slot.name, like)

    def _operands(self, slot: Slot, like: Tensor | None) -> list[Tensor]:
        shape = self.tensor(slot.name).shape
        count = self.rng.randint(1 if slot.name in _INDICES else 2, 3)
        return [draw(shape, self.tensor(slot.name).dtype) for _ in range(count)]

    def _dim(self, like: Tensor | None) -> int:
        rng, rank = self.rng, max(self.rank if like is None else like.dim(), 1)
        if self.dim is None or rng.random() < 0.5:
            self.dim = rng.randrange(rank) - rank * (rng.random() < 0.2)
        return self.dim

    def _integer(self, slot: Slot, like: Tensor | None) -> int:
        return self._dim(like) if slot.is_dim else self.rng.choice([0, 1, 1, 2, *self.sizes])

    def _integers(self, slot: Slot, like: Tensor | None) -> list[int]:
        rng, shape = self.rng, self._shape(self.rank) if like is None else list(like.shape)
        if slot.name == "dims":
            return rng.sample(range(len(shape)), len(shape))
        if slot.is_dim:
            return sorted({self._dim(like) for _ in range(rng.randint(1, 2))})
        if "split" in slot.name and shape:
            return self._sections(shape[self._dim(like) % len(shape)])
        if slot.name in ("size", "shape"):
            flat, rows = [math.prod(shape)], [-1, *shape[-1:]]
            return rng.choice([shape, shape[::-1], flat, rows, [1, *shape], *self.shapes[:2]])
        return [int("padding" not in slot.name)] * max(len(shape) - 2, 1)

    def _sections(self, size: int) -> list[int]:
        if size > 1 and self.rng.random() < 0.3:
            return [first := self.rng.randrange(1, size), size - first]
        step = self.rng.choice([step for step in range(1, size + 1) if size % step == 0][-4:])
        return [step] * (size // step)

    def _dtype(self, slot: Slot, like: Tensor | None) -> torch.dtype:
        usual = [self.dtype, torch.float32]
        return self.rng.choice([*_FLOATS, torch.int64, torch.int32, torch.bool, *usual * 2])


_RULES: dict[str, Callable[[Guesser, Slot, Tensor | None], Any]] = {
    "Tensor": Guesser._operand,
    "List[Tensor]": Guesser._operands,
    "int": Guesser._integer,
    "List[int]": Guesser._integers,
    "ScalarType": Guesser._dtype,
}
