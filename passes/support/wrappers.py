"""Parses both versions of `auto_functionalized` and the functional Triton node into one form."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from vkpass.compat.core import AUTO_FUNCTIONALIZED_V2, TRITON_FUNCTIONAL, schema_of
from vkpass.passes.support import layouts
from vkpass.passes.support.effects import WRAPPERS, is_understood, mutable_names, op_of, value

aten = torch.ops.aten

Path = tuple[Any, ...]
"""The indices that pick one tensor from a wrapper's result."""

SLICE_KEYS = ("slice_dim", "slice_start", "slice_end")
STRIDED_KEYS = ("size", "stride", "storage_offset")


def first_copy_index(op: Any) -> int:
    """A wrapper returns the op's own results, or one None, and then the updated copies."""
    return max(1, len(schema_of(op).returns))


@dataclass(frozen=True)
class Argument:
    """A mutable argument: one of the wrapper's operands, or a view of it."""

    path: Path
    view: Any = None
    view_args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Wrapped:
    node: Node
    operands: dict[Path, Node]
    """The tensors that the wrapper copies, by the place of each copy in its result."""
    mutable: dict[str, Any]
    """For each mutable argument an `Argument`, a list of them, or None."""
    others: dict[str, Any]

    @staticmethod
    def read(node: Node) -> "Wrapped | None":
        """Parse a wrapper node. None for any other node, or for an unknown form of wrapper."""
        if node.target not in WRAPPERS or not is_understood(node):
            return None
        if node.target is TRITON_FUNCTIONAL:
            return _read_launch(node)
        call = _read_v2(node) if node.target is AUTO_FUNCTIONALIZED_V2 else _read_v1(node)
        names = {a.name for a in schema_of(op_of(node)).arguments}
        return call if call and call.others.keys() <= names else None

    def fake_result(self, path: Path) -> Any:
        result = value(self.node)
        for index in path:
            result = None if result is None else result[index]
        return result

    def results(self) -> dict[Path, list[Node]]:
        """The `getitem` nodes under the wrapper, outermost first."""
        found: dict[Path, list[Node]] = {}
        queue: list[tuple[Path, Node]] = [((), self.node)]
        containers = {path[:-1] for path in self.operands} | {()}
        for path, node in queue:
            for user in node.users if path in containers else ():
                if user.target is operator.getitem:
                    queue.append(((*path, user.args[1]), user))
                    found.setdefault(queue[-1][0], []).append(user)
        return found

    def views(self) -> list[Argument]:
        """The mutable arguments that are only part of an operand."""
        lists = (given if isinstance(given, list) else [given] for given in self.mutable.values())
        return [argument for given in lists for argument in given if argument and argument.view]

    def is_plain(self) -> bool:
        """True if each mutable argument is a whole operand of its own, with unpacked results."""
        results, operands = self.results(), self.operands
        return (
            not self.views()
            and len(operands) == len(self.mutable)
            and all(user.target is operator.getitem for user in self.node.users)
            and all(path in operands or not n.users for path in results for n in results[path])
            and all(isinstance(value(n), torch.Tensor) for n in operands.values())
            and all(layouts.has_distinct_elements(value(n)) for n in operands.values())
        )

    def arguments(self, tensor: Callable[[Argument], Node]) -> dict[str, Any]:
        """All the arguments by name, with `tensor` giving the mutable ones."""

        def resolve(argument: Any) -> Any:
            if isinstance(argument, list):
                return [resolve(item) for item in argument]
            return None if argument is None else tensor(argument)

        return self.others | {name: resolve(argument) for name, argument in self.mutable.items()}


def _read_launch(node: Node) -> Wrapped:
    kwargs: Any = node.kwargs
    others = dict(kwargs["kwargs"])
    operands: dict[Path, Node] = {(name,): others.pop(name) for name in kwargs["tensors_to_clone"]}
    return Wrapped(node, operands, {path[0]: Argument(path) for path in operands}, others)


def _read_v1(node: Node) -> Wrapped:
    op, others = op_of(node), dict(node.kwargs)
    operands: dict[Path, Node] = {}

    def read(path: Path, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [read((*path, i), item) for i, item in enumerate(given)]
        if given is None:
            return None
        operands[path] = given
        return Argument(path)

    names = enumerate(mutable_names(op), first_copy_index(op))
    mutable = {name: read((index,), others.pop(name, None)) for index, name in names}
    return Wrapped(node, operands, mutable, others)


def _read_v2(node: Node) -> Wrapped | None:
    op, first = op_of(node), first_copy_index(op_of(node))
    others: dict[str, Any] = dict(node.kwargs)
    bases = enumerate(others.pop("_all_bases", ()), first)
    operands: dict[Path, Node] = {(index,): base for index, base in bases}

    def read(prefix: str) -> Any:
        if f"{prefix}_length" in others:
            length = others.pop(f"{prefix}_length")
            return None if length is None else [read(f"{prefix}_{i}") for i in range(length)]
        base = others.pop(f"{prefix}_base_index")
        if base is None:
            return None
        others.pop(f"{prefix}_alias", None)
        for view, keys in (
            (aten.as_strided.default, STRIDED_KEYS),
            (aten.slice.Tensor, SLICE_KEYS),
        ):
            if f"{prefix}_{keys[-1]}" in others:
                view_args = tuple(others.pop(f"{prefix}_{key}") for key in keys)
                return Argument((first + base,), view, view_args)
        return Argument((first + base,))

    try:
        return Wrapped(
            node, operands, {name: read(f"_{name}") for name in mutable_names(op)}, others
        )
    except KeyError:
        return None
