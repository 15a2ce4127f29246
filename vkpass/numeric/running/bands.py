"""Guard bands: poisoned memory on both sides of a storage."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vkpass.values.tensors import whole_storage

BAND = 4096
"""Bytes on each side. A multiple of 512 keeps the alignment that GPU kernels specialise on."""


@dataclass(frozen=True)
class Banded:
    """A copy of one storage between two bands."""

    buffer: Tensor
    poison: int

    @classmethod
    def around(cls, tensor: Tensor, poison: int) -> "Banded":
        data = whole_storage(tensor)
        buffer = torch.full((len(data) + 2 * BAND,), poison, dtype=torch.uint8, device=data.device)
        buffer[BAND:-BAND] = data
        return cls(buffer, poison)

    @property
    def inside(self) -> Tensor:
        """The bytes between the bands, as a storage of their own, so that offsets still hold."""
        storage = self.buffer.untyped_storage()[BAND : len(self.buffer) - BAND]
        return self.buffer.new_empty(0).set_(storage)

    def first_breach(self) -> int | None:
        """The offset from the start of the storage of a byte that was written outside it."""
        for start in (len(self.buffer) - BAND, 0):
            changed = (self.buffer[start : start + BAND] != self.poison).nonzero()
            if len(changed):
                return start + int(changed[0]) - BAND
        return None


def varied_poison(poison: int, position: int) -> int:
    """A byte for each buffer, so that a copy from one band to another shows.

    0xFF must stay, as it alone is NaN in every float format. Those near 0x7B are all huge.
    """
    return poison if poison == 0xFF else poison - position % 8
