"""A program: a short list of calls that a user could have written."""

import keyword
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from vkpass.ops.declarations import Domain

RESERVED = frozenset({"aten", "math", "operator", "program", "self", "torch"})


@dataclass(frozen=True)
class Ref:
    """An input, or a result of an earlier call."""

    name: str


@dataclass(frozen=True, eq=False)
class Input:
    tensor: Tensor
    """Programs share this tensor, so nothing may write to it."""
    domain: Domain | None = None
    donated: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    op: str
    """"aten.add.Tensor", "torch.cat", "operator.mul", ".method" or "module:function".

    For a Triton kernel, the first of `args` is the grid.
    """
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: tuple[str, ...] = ()
    unpacks: bool = False
    """The call returns a sequence, and `results` names its members."""
    touched: bool = False
    """A pass changed this call, or the call that it was copied from."""
    edited: bool = False
    """The latest mutation wrote this call, so the program is invalid if the call fails."""

    @property
    def operands(self) -> list[str]:
        return [ref.name for ref in refs_in((self.args, self.kwargs))]

    @property
    def stem(self) -> str:
        """The op's bare name, such as "add"."""
        parts = re.split("[.:]", self.op)
        return parts[-2] if self.op.startswith(("aten.", "torch.ops.")) else parts[-1]

    def renamed(self, names: Mapping[str, str]) -> "Call":
        """Return a copy with its operands renamed."""
        args, kwargs = map_refs((self.args, self.kwargs), lambda r: Ref(names.get(r.name, r.name)))
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Input]
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]
    dynamic: bool = False
    changes: tuple[str, ...] = ()
    """The mutations that led here from the user's model, in words."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """What each name held when it was defined. Empty until the program has run."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(given.tensor for given in self.inputs.values())

    @property
    def most_elements(self) -> int:
        """The size of its largest tensor. The program must have run."""
        return max((v.numel() for v in self.values.values() if isinstance(v, Tensor)), default=0)

    @property
    def used(self) -> set[str]:
        return {*self.outputs, *(name for call in self.calls for name in call.operands)}

    @property
    def reads_an_input(self) -> bool:
        """Without such a call, Dynamo makes a graph with no tensor input, or no graph at all."""
        readers = (call for call in self.calls if call.op != ".size")
        return any(name in self.inputs for call in readers for name in call.operands)

    @property
    def names(self) -> set[str]:
        return {*self.inputs, *(name for call in self.calls for name in call.results)}


def refs_in(value: Any) -> Iterator[Ref]:
    found: list[Ref] = []
    map_refs(value, found.append)
    return iter(found)


def map_refs(value: Any, function: Callable[[Ref], Any]) -> Any:
    return map_leaves(value, lambda leaf: function(leaf) if isinstance(leaf, Ref) else leaf)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves((value.start, value.stop, value.step), function))
    return function(value)


def new_name(wanted: str, taken: set[str]) -> str:
    """Return an identifier like `wanted` that is not in `taken`, and add it there."""
    stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")
    stem = stem if stem[:1].isalpha() else f"t{stem}"
    name, number = stem, 0
    while name in taken or name in RESERVED or keyword.iskeyword(name):
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


@cache
def callee(op: str) -> Any:
    """The function that `op` spells. A method gets its tensor as the first argument."""
    if op.startswith("."):
        return lambda subject, *args, **kwargs: getattr(subject, op[1:])(*args, **kwargs)
    root, _, path = op.partition(":" if ":" in op else ".")
    start = torch.ops.aten if root == "aten" else import_module(root)
    return reduce(getattr, path.split("."), start)


def spell_operator(op: Any) -> str:
    return str(op) if op.namespace == "aten" else f"torch.ops.{op}"


def is_kernel(op: str) -> bool:
    return ":" in op and type(callee(op)).__module__.startswith("triton.")
