"""The real numbers that each storage holds, so that views and writes need no rules."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from vkpass.compat.core import storage_id
from vkpass.reals.algebra import Algebra
from vkpass.reals.numbers import Real
from vkpass.results import Undecidable
from vkpass.values.tensors import whole_storage

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass
class _Buffer:
    whole: Tensor
    """A tensor that covers the storage, with each element once."""
    views: dict[_Layout, Real] = field(default_factory=dict)
    """The contents of `whole`, and of each view that was read since the last write."""


class Memory:
    """A storage that was never written here is a constant: its own elements are its contents."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._buffers: dict[int, _Buffer] = {}

    def is_constant(self, tensor: Tensor) -> bool:
        return storage_id(tensor) not in self._buffers

    def read(self, tensor: Tensor) -> Real:
        if self.is_constant(tensor):
            return self._algebra.lift(tensor)
        buffer, layout = self._buffers[storage_id(tensor)], layout_of(tensor)
        if buffer.whole.dtype != tensor.dtype:
            raise Undecidable("it reads the bits of one dtype as another")
        if layout not in buffer.views:
            buffer.views[layout] = self._flat(buffer).moved(lambda t: t.as_strided(*layout))
        return buffer.views[layout]

    def prepare_write(self, tensor: Tensor) -> None:
        """Keep the contents of a constant, before a real op overwrites a part of it."""
        if self.is_constant(tensor):
            flat = whole_storage(tensor, tensor.dtype)
            self.write(flat, self.read(flat))
        self.read(tensor)

    def write(self, tensor: Tensor, value: Real) -> None:
        shape, layout, key = tensor.shape, layout_of(tensor), storage_id(tensor)
        if value.shape != shape:
            value = replace(value.moved(lambda t: t.expand(shape)), factors=value.factors)
        if not _has_distinct_elements(tensor):
            raise Undecidable("it writes to a tensor whose elements may overlap")
        if tensor.numel() == _capacity(tensor):
            self._buffers[key] = _Buffer(tensor, {layout: value})
            return

        def overwritten(flat: Tensor, part: Tensor) -> Tensor:
            flat = flat.clone()
            flat.as_strided(*layout).copy_(part)
            return flat

        contents = self._algebra.move(overwritten, self._flat(self._buffers[key]), value)
        flat = whole_storage(tensor, tensor.dtype)
        self._buffers[key] = _Buffer(flat, {layout_of(flat): contents, layout: value})

    def _flat(self, buffer: _Buffer) -> Real:
        """The contents in the order of the storage."""
        count, layout = buffer.whole.numel(), layout_of(buffer.whole)

        def stored(values: Tensor) -> Tensor:
            flat = values.new_empty(count)
            flat.as_strided(*layout).copy_(values)
            return flat

        key = (count,), (1,), -1  # no view has this offset
        if key not in buffer.views:
            buffer.views[key] = buffer.views[layout].moved(stored)
        return buffer.views[key]


def layout_of(tensor: Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _has_distinct_elements(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return not tensor.numel()
        reach += stride * (size - 1)
    return True
