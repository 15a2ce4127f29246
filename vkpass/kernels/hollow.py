"""Memory for tensors that are too large to exist. Bounds are checked, and nothing is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.bounds import Extent, LaunchMemory
from vkpass.kernels.formats import Array
from vkpass.results import Undecidable

Contents = Mapping[str, Array]
"""By argument, some integers that repeat to fill it. Any other argument holds zeros."""


@dataclass
class _Cells:
    """As much of an array as an access uses."""

    count: int
    itemsize: int
    pattern: Array

    def __len__(self) -> int:
        return self.count

    def take(self, index: Array) -> Array:
        return self.pattern.take(index % len(self.pattern)).astype(f"u{self.itemsize}")

    __getitem__ = take

    def __setitem__(self, index: Array, bits: Array) -> None:
        pass


class HollowMemory(LaunchMemory):
    """For a launch on meta tensors."""

    def __init__(self, call: KernelCall, contents: Contents) -> None:
        super().__init__(call, casts_pointers=True)
        self._contents = contents

    def cells(self, extent: Extent, width: int) -> Any:
        return _Cells(extent.size // width, width, self._contents.get(extent.name, np.zeros(1)))

    def pointers_from(self, addresses: Array) -> Array:
        raise Undecidable("it makes pointers from integers")
