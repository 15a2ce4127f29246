"""The initial state of a graph: its inputs, the memory that they share, and its constants."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from networkx.utils import UnionFind
from torch.fx import Node

from vkpass.compat.core import FakeTensor, no_dispatch_modes, storage_id
from vkpass.ops.observing import traced_value
from vkpass.prover.machine import Session
from vkpass.prover.sizes import SYMBOLIC, Size
from vkpass.prover.values import Layout, Refusal, Storage, Tensor, byte_offset
from vkpass.values.tensors import whole_storage

SAME_CONSTANTS = "the pass left the values of these constants, which have no data, as they were"


def traced_inputs(placeholders: Sequence[Node], examples: Sequence[Any] | None) -> list[Any]:
    """What each placeholder was traced with, or else its example."""
    if examples is not None and len(examples) != len(placeholders):
        raise Refusal(f"it takes {len(placeholders)} inputs, and {len(examples)} were given")
    traced = []
    for position, node in enumerate(placeholders):
        value = traced_value(node)
        if value is None and examples is None and node.users:
            raise Refusal(f"nothing is known about its input {node.name}")
        traced.append(examples[position] if value is None and examples is not None else value)
    return traced


def symbolic_scalars(traced: Sequence[Any]) -> list[Any]:
    found = []
    for value in traced:
        strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
        parts = (*value.shape, *value.stride(), value.storage_offset()) if strided else (value,)
        found += [part for part in parts if isinstance(part, SYMBOLIC)]
    return found


class Inputs:
    """The symbolic inputs. Two share a storage if their traced values or their examples do."""

    def __init__(self, session: Session, traced: Sequence[Any], examples: Sequence[Any] | None):
        self._memory = memory = session.memory
        self._scalars = {
            i: memory.sizes.adopt(value) if isinstance(value, SYMBOLIC) else value
            for i, value in enumerate(traced)
            if not isinstance(value, torch.Tensor)
        }
        self._count = len(traced)
        self.views: dict[int, tuple[Layout, Size]] = {}
        """The layout and the offset of each tensor input, by position."""
        self._owners: dict[int, int] = {}
        groups: Any = UnionFind()
        for i, value in enumerate(traced):
            if i not in self._scalars:
                example = examples[i] if examples is not None else value
                example = example if isinstance(example, torch.Tensor) else value
                self.views[i] = self._layout(value), self._offset(value, example)
                for tensor in (value, example):
                    groups.union(i, self._owners.setdefault(storage_id(tensor), i))
        self.groups: list[list[int]] = sorted(sorted(group) for group in groups.to_sets())
        """The positions of the inputs in each storage."""
        self._sizes = [self._size(group) for group in self.groups]

    def _layout(self, value: torch.Tensor) -> Layout:
        shape, strides, dtype, device = Layout.of(value)
        settled = self._memory.sizes.settled
        return Layout(tuple(map(settled, shape)), tuple(map(settled, strides)), dtype, device)

    def _offset(self, value: torch.Tensor, example: torch.Tensor) -> Size:
        traced, real = byte_offset(value), byte_offset(example)
        sizes = self._memory.sizes
        as_traced = type(real) is not int or sizes.traced_hint(traced) == real
        return sizes.settled(traced) if as_traced else real

    def _size(self, group: list[int]) -> tuple[Size, Size]:
        """For a shared storage, the size that it surely has and a size that fits all its inputs."""
        ends = [self._memory.place(*self.views[i]).end for i in group]
        sizes = self._memory.sizes
        last = max(ends, key=sizes.hint)
        return last, last if all(sizes.at_most(end, last) for end in ends) else sum(ends)

    def holds(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._owners

    def make(self) -> list[Any]:
        """The values of the placeholders, in new storages."""
        values = dict(self._scalars)
        for group, (size, length) in zip(self.groups, self._sizes, strict=True):
            storage = Storage(self._memory.terms.apply(("input", group[0]), (), length), size)
            values.update({i: Tensor(storage, *self.views[i]) for i in group})
        return [values[i] for i in range(self._count)]


class Constants:
    """The tensor constants of one graph, identified by their contents.

    If a graph writes a constant, its contents differ in the next call. The proof then starts again
    with `by_name`, where two constants are the same only if their names are equal too.
    """

    def __init__(self, session: Session, inputs: Inputs, by_name: bool) -> None:
        self._session, self._inputs, self._by_name = session, inputs, by_name
        self._storages: dict[int, Storage] = {}
        self._tensors: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self.identities: dict[Storage, tuple[str, Hashable]] = {}
        """The name of each storage, and what it held at first."""

    def load(self, name: str, constant: torch.Tensor) -> Tensor:
        if id(constant) not in self._tensors:
            layout = Layout.of(constant)
            if self._inputs.holds(constant):
                raise Refusal(f"constant {name} shares memory with an input")
            key = storage_id(constant)
            if key not in self._storages:
                self._storages[key] = self._storage(name, constant)
            tensor = Tensor(self._storages[key], layout, byte_offset(constant))
            self._tensors[id(constant)] = constant, tensor
        return self._tensors[id(constant)][1]

    def _storage(self, name: str, constant: torch.Tensor) -> Storage:
        size = constant.untyped_storage().nbytes()
        if not isinstance(size, int):
            raise Refusal(f"constant {name} has a symbolic size")
        if isinstance(constant, FakeTensor) or constant.is_meta:
            self._session.rely_on(SAME_CONSTANTS, name)
            identity: Hashable = ("constant", name)
        else:
            may_change = self._by_name or isinstance(constant, torch.nn.Parameter)
            identity = ("constant", name if may_change else None, _digest(constant))
        storage = Storage(self._session.memory.terms.apply(identity, (), size), size)
        self.identities[storage] = name, identity
        return storage

    def relaid(self) -> bool:
        return any(Layout.of(real) != tensor.layout for real, tensor in self._tensors.values())


def _digest(constant: torch.Tensor) -> bytes:
    with no_dispatch_modes():
        return hashlib.sha256(whole_storage(constant).cpu().numpy().data).digest()
