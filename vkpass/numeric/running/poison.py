"""Poison: known bytes in memory that a program should neither read nor write.

It fills new allocations, and the guard bands on both sides of a storage. A stray write changes
the poison. A stray read shows as a result that depends on which poison was used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vkpass.values.example import describe, meta_twin
from vkpass.values.tensors import covered_bytes, whole_storage

NAN, HUGE = POISONS = (0xFF, 0x7B)
"""Named for how they read as floats. A maximum can hide either one, but not both."""

_BAND = 4096  # bytes; a multiple of 512 keeps the alignment that GPU kernels specialise on
_WIDEST_BAND = 1 << 22

Poisoning = Callable[[int, int], "int | Tensor"]
"""Given a buffer's number and length, one byte to fill it with, or a tensor of all its bytes."""


def poisoned_with(poison: int) -> Poisoning:
    """Vary a huge poison a little between buffers, so that a copy from band to band shows.

    0xFF cannot vary, as no other byte is NaN in every float format.
    """
    return lambda number, length: poison if poison in (0, NAN) else poison - number % 8


def poison_allocation(tensor: Tensor, poison: int) -> None:
    """Fill the storage of a tensor that an op such as `empty` has just made."""
    whole_storage(tensor).fill_(_valid_for(tensor.dtype, poison))


def _valid_for(dtype: torch.dtype, poison: Any) -> Any:
    """A bool may hold only 0 or 1."""
    return poison >> 7 if dtype == torch.bool else poison


@dataclass
class Guard:
    """A copy of one storage between two poisoned bands. A position is an index into `buffer`."""

    name: str
    layout: Tensor
    """A meta tensor like the storage's first tensor. Offsets count from its start."""
    buffer: Tensor
    band: int
    """The length of each band."""
    poison: Tensor
    """The poison for each position."""
    gaps: Tensor | None
    """A mask of the bytes between the bands that no tensor covers, if those are poisoned too."""
    users: dict[str, None] = field(default_factory=dict)
    """The arguments that it was passed as, such as "argument X of kernel norm"."""

    @classmethod
    def around(
        cls, name: str, group: Sequence[Tensor], poisoning: Poisoning, number: int, *, strict: bool
    ) -> "Guard":
        """Copy the storage that the tensors in `group` share.

        A `strict` guard has bands that grow with the storage, and poisons the gaps. That is right
        only if `group` has every tensor in the storage that will be used.
        """
        data = whole_storage(group[0])
        band = min(max(-(-2 * len(data) // _BAND), 1) * _BAND, _WIDEST_BAND) if strict else _BAND
        length = len(data) + 2 * band
        poison = torch.as_tensor(poisoning(number, length), dtype=torch.uint8, device=data.device)
        buffer = poison.expand(length).clone()
        gaps = ~covered_bytes(group) if strict else None
        buffer[band:-band] = data if gaps is None else torch.where(gaps, buffer[band:-band], data)
        return cls(name, meta_twin(group[0], {}), buffer, band, poison.expand(length), gaps)

    def inside(self) -> Tensor:
        """The bytes between the bands, as a storage of their own, so that offsets still hold."""
        storage = self.buffer.untyped_storage()[self.band : len(self.buffer) - self.band]
        return self.buffer.new_empty(0).set_(storage)

    def poison_elements(self, tensor: Tensor) -> None:
        """Make a tensor in this storage look as if nothing had written to it yet."""
        poison = _valid_for(tensor.dtype, self.poison[self.band : -self.band])
        data = self.buffer[self.band : -self.band]
        data.copy_(torch.where(covered_bytes([tensor]), poison, data))

    def is_out_of_bounds(self, position: int) -> bool:
        if not self.band <= position < len(self.buffer) - self.band:
            return True
        return self.gaps is not None and bool(self.gaps[position - self.band])

    def first_stray_write(self) -> int | None:
        """The position of a changed byte in a gap, or else after the storage, or else before it."""
        end = len(self.buffer) - self.band
        gaps: list[Any] = [] if self.gaps is None else [(self.band, end, self.gaps)]
        for start, stop, watched in [*gaps, (end, None, True), (0, self.band, True)]:
            changed = (self.buffer[start:stop] != self.poison[start:stop]) & watched
            if changed.any():
                return start + int(changed.to(torch.uint8).argmax())
        return None

    def offset(self, position: int) -> int:
        """The distance in bytes from the tensor's start to the element at this position."""
        width = self.layout.element_size()
        return ((position - self.band) // width - int(self.layout.storage_offset())) * width

    def __str__(self) -> str:
        users = "".join(f", {user}" for user in list(self.users)[-2:])
        return f"{self.name} ({describe(self.layout)}{users})"
