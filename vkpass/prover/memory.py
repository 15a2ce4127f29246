"""Reading, writing and copying symbolic tensors."""

from collections.abc import Hashable, Sequence

from vkpass.compat.shapes import Max
from vkpass.prover.maps import IndexMap, Maps
from vkpass.prover.sizes import Size, Sizes
from vkpass.prover.terms import Term, Terms
from vkpass.prover.values import Invalid, Layout, Refusal, Storage, Tensor


class Memory:
    """The symbolic memory. Both graphs of a proof share it, so that their terms compare."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.maps = Maps(sizes)
        self.terms = Terms(self.maps)
        self.branch: tuple[Hashable, ...] = ()
        """The `cond` branches that are being executed, outermost first."""
        self.written: set[Storage] = set()
        self.log: list[tuple[Hashable, Term] | None] = []
        """In order, each write as (storage or stream, new value), and None for each check."""
        self._places: dict[tuple[Layout, Size], IndexMap] = {}

    def place(self, layout: Layout, offset: Size = 0) -> IndexMap:
        found = self._places.get((layout, offset))
        if found is None:
            width = layout.dtype.itemsize
            strides = [_unclamped(stride, layout.shape) * width for stride in layout.strides]
            dims = [*zip(layout.shape, strides, strict=True), (width, 1)]
            found = self._places[layout, offset] = self.maps.make(offset, dims)
        return found

    def read(self, tensor: Tensor) -> Term:
        """The elements in row-major order."""
        return self.terms.get(tensor.storage.content, self.place(tensor.layout, tensor.offset))

    def write(self, tensor: Tensor, value: Term) -> None:
        storage, where = tensor.storage, self.place(tensor.layout, tensor.offset)
        if self.maps.ascending(where) is None:
            raise Refusal("it writes to a tensor whose elements may share memory")
        if storage.branch != self.branch:
            raise Refusal("a branch of cond writes to memory from outside the branch")
        storage.content = self.terms.put(storage.content, where, value)
        self.written.add(storage)
        self.log.append((storage, storage.content))

    def storage(self, content: Term) -> Storage:
        return Storage(content, content.length, self.branch)

    def allocate(self, layout: Layout) -> Tensor:
        return Tensor(self.storage(self.terms.undefined(self.place(layout).end)), layout, 0)

    def holding(self, layout: Layout, value: Term, offset: Size = 0) -> Tensor:
        """A tensor in a new storage, whose elements are `value`."""
        where, terms = self.place(layout, offset), self.terms
        if where.prefix:
            content = value if where.count != 0 else terms.nothing
        else:
            # Whatever lies between the elements is unknown, but need not be undefined.
            content = terms.apply(("storage", where), (value,), where.end)
            if self.maps.ascending(where):
                content = terms.put(content, where, value)
        return Tensor(self.storage(content), layout, offset)

    def clone_with_storage(self, tensor: Tensor) -> Tensor:
        """A copy with the same strides and offset, as `clone_preserve_strides` makes."""
        size = self.place(tensor.layout, tensor.offset).end
        storage = Storage(tensor.storage.content, size, self.branch)
        return Tensor(storage, tensor.layout, tensor.offset)

    def converted(self, source: Tensor, layout: Layout) -> Term:
        """The elements of `source`, broadcast and cast as a copy into `layout` does it."""
        have = source.layout
        if have.shape != layout.shape:
            strides = self._broadcast_strides(have, layout.shape)
            wide = have._replace(shape=layout.shape, strides=strides)
            source = Tensor(source.storage, wide, source.offset)
        value = self.read(source)
        if have.dtype == layout.dtype or value.length == 0:
            return value
        return self.terms.apply(
            ("cast", have.dtype, layout.dtype, have.device, layout.device),
            (value,),
            self.place(layout).count,
        )

    def _broadcast_strides(self, layout: Layout, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        added = len(shape) - len(layout.shape)
        pairs = list(zip(layout.shape, shape[added:], strict=False))
        if added < 0 or not all(old == 1 or self.sizes.equal(old, new) for old, new in pairs):
            raise Invalid(f"shape {list(layout.shape)} does not broadcast to {list(shape)}")
        kept = (0 if n == 1 else step for n, step in zip(layout.shape, layout.strides, strict=True))
        return (*[0] * added, *kept)

    def may_overlap(self, left: Tensor, right: Tensor) -> bool:
        return left.storage is right.storage and not self.maps.disjoint(
            self.place(left.layout, left.offset), self.place(right.layout, right.offset)
        )

    def same_view(self, left: Tensor, right: Tensor) -> bool:
        return (
            left.storage is right.storage
            and left.offset == right.offset
            and left.layout.physical() == right.layout.physical()
        )

    def overlaps(self, operands: Sequence[Tensor], writes: Sequence[int]) -> list[tuple[int, int]]:
        """The pairs of a written operand and another operand that may share bytes."""
        sharing: dict[Storage, list[int]] = {operands[i].storage: [] for i in writes}
        for position, operand in enumerate(operands):
            if operand.storage in sharing:
                sharing[operand.storage].append(position)
        return [
            (i, j)
            for i in writes
            for j in sharing[operands[i].storage]
            if i != j and self.may_overlap(operands[i], operands[j])
        ]


def _unclamped(stride: Size, shape: tuple[Size, ...]) -> Size:
    """Replace Max(1, n) by n in a stride. They differ only if the tensor has no elements."""
    if type(stride) is int:
        return stride
    clamps = (clamp for clamp in stride.atoms(Max) if len(clamp.args) == 2 and clamp.args[0] == 1)
    return stride.xreplace({clamp: clamp.args[1] for clamp in clamps if clamp.args[1] in shape})
