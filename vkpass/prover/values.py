"""What a node evaluates to: tensors over symbolic storages, scalars, and containers of those."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from vkpass.compat.shapes import expression_of
from vkpass.prover.sizes import SYMBOLIC, Size, tidy
from vkpass.prover.terms import Term


class Refusal(Exception):
    """The graph does something that the prover does not model. The text says what."""

    node: str | None = None


class Invalid(Refusal):
    """A call would raise, given the layouts of its operands."""


class Layout(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, example: torch.Tensor) -> "Layout":
        if example.layout != torch.strided or example.is_nested or example.is_quantized:
            raise Refusal("sparse, nested and quantized tensors are not modelled")
        if example.is_conj() or example.is_neg():
            raise Refusal("lazily conjugated or negated tensors are not modelled")
        if hasattr(example, "__tensor_flatten__"):
            raise Refusal(f"the tensor subclass {type(example).__name__} is not modelled")
        shape, strides = tuple(map(tidy, example.shape)), tuple(map(tidy, example.stride()))
        return cls(shape, strides, example.dtype, example.device)

    def logical(self) -> Hashable:
        return self.shape, self.dtype, self.device

    def physical(self) -> Hashable:
        """The layout without the strides that no element depends on."""
        pairs = zip(self.shape, self.strides, strict=True) if 0 not in self.shape else ()
        return self.logical(), tuple(stride for size, stride in pairs if size != 1)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} with strides {list(self.strides)} on {self.device}"


def byte_offset(example: torch.Tensor) -> Size:
    return tidy(tidy(example.storage_offset()) * example.dtype.itemsize)


class Storage:
    __slots__ = ("branch", "content", "size")

    def __init__(self, content: Term, size: Size, branch: Hashable = ()) -> None:
        self.content = content
        self.size = size
        """The bytes that are sure to exist. `content` may be longer."""
        self.branch = branch
        """The `cond` branch that allocated it."""


class Tensor:
    __slots__ = ("layout", "offset", "storage")

    def __init__(self, storage: Storage, layout: Layout, offset: Size) -> None:
        self.storage = storage
        self.layout = layout
        self.offset = offset
        """In bytes."""


PLAIN = frozenset(
    {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_SEQUENCES, _NUMBERS = (list, tuple), (bool, float, complex)


class _Identity:
    """A key that compares an object by identity. It keeps the object alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """A hashable key for `value`, with layouts for tensors. Appends the tensors to `tensors`."""
    kind: Any = type(value)
    if kind is Tensor:
        tensors.append(value)
        return value.layout
    if kind in PLAIN:
        return value
    if isinstance(value, _SEQUENCES):
        return (
            list if isinstance(value, list) else tuple,  # `x[[0, 1]]` is not `x[0, 1]`
            *[item if type(item) is int else signature(item, tensors) for item in value],
        )
    if isinstance(value, _NUMBERS):
        return kind, repr(value)  # as 1 == 1.0 == True, and 0.0 == -0.0
    if isinstance(value, SYMBOLIC):
        return tidy(value) if kind is torch.SymInt else (kind, expression_of(value))
    if isinstance(value, dict):
        return ("dict", *[(name, signature(item, tensors)) for name, item in value.items()])
    if kind is slice:
        return kind, signature((value.start, value.stop, value.step), tensors)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, signature(vars(value), tensors)
    return _Identity(value)


def as_lists(value: Any) -> Any:
    """`value` with a list for each tuple, for a reader that does not tell them apart."""
    return [as_lists(item) for item in value] if isinstance(value, _SEQUENCES) else value


def substitute(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each member of type `kind`, in the order of `signature`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in PLAIN:
        return value
    if isinstance(value, list):
        return [substitute(item, kind, change) for item in value]
    if isinstance(value, tuple):
        items = [substitute(item, kind, change) for item in value]
        if hasattr(value, "n_fields"):  # one of torch.return_types
            return type(value)(items)
        return tuple(items)
    if isinstance(value, dict):
        return {name: substitute(item, kind, change) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), kind, change))
    return value


def members(value: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    substitute(value, kind, found.append)
    return found
