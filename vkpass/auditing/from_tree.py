"""Build a graph from a pattern's tree: operands first, with each call run on small tensors."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vkpass.auditing.guessing import Guesser, draw
from vkpass.compat.core import schema_of
from vkpass.compat.pattern_trees import Each, Hole, Op, targets_in
from vkpass.ops.effects import is_operator
from vkpass.programs.program import Call, map_leaves
from vkpass.programs.slots import Slot, declared_slots, overloads_of
from vkpass.values.tensors import tensors_in

aten = torch.ops.aten

_GUESSES_PER_CALL = 12
_IN_CONTEXT = 0.25
_MOST_ELEMENTS = 1 << 17
_NAMESAKES = {"split": "split_with_sizes"}
"""The op whose schema describes a torch function, where their names differ."""


class NoProgram(Exception):
    """These guesses led to no valid program."""


@dataclass(eq=False)
class _Term:
    """A call that has run. Its arguments hold other terms, and plain tensors for the inputs."""

    value: Any
    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


def from_tree(tree: Any, guesser: Guesser) -> tuple[Graph, list[Tensor]]:
    """Some handlers look past their match, so some graphs also compute an operand or add a bias."""
    targets = targets_in(tree)
    if any(getattr(target, "namespace", None) == "onednn" for target in targets):
        raise NoProgram("it calls a quantised kernel, whose packed weights cannot be guessed")
    is_aten = any(map(is_operator, targets))
    roots = _Builder(guesser, aten.neg.default if is_aten else torch.neg).build(tree)
    if (
        isinstance(roots, _Term)
        and torch.is_tensor(roots.value)
        and guesser.rng.random() < _IN_CONTEXT / 2
    ):
        bias = draw(roots.value.shape[-1:], roots.value.dtype)
        roots = _run(aten.add.Tensor if is_aten else operator.add, {0: roots, 1: bias}) or roots
    graph = Graph()
    inputs: list[Tensor] = []
    nodes: dict[int, Node] = {}

    def emit(part: Any) -> Any:
        if isinstance(part, Tensor) and id(part) not in nodes:
            last = nodes[id(inputs[-1])] if inputs else None
            with graph.inserting_after(last) if last else graph.inserting_before():
                nodes[id(part)] = graph.placeholder(f"x{len(inputs)}")
            inputs.append(part)
        elif isinstance(part, _Term) and id(part) not in nodes:
            args, kwargs = map_leaves((tuple(part.args), part.kwargs), emit)
            add = graph.call_method if isinstance(part.target, str) else graph.call_function
            nodes[id(part)] = add(part.target, args, kwargs)
        return nodes.get(id(part), part)

    graph.output(tuple(_flat(map_leaves(roots, emit))))
    return graph, inputs


def _flat(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return leaves


def _values(parts: Any) -> Any:
    return map_leaves(parts, lambda part: part.value if isinstance(part, _Term) else part)


class _Builder:
    def __init__(self, guesser: Guesser, negation: Any) -> None:
        self._negation, self._computes_operands = negation, guesser.rng.random() < _IN_CONTEXT
        self._fitting: dict[str, Any] = {}
        """Arguments that were guessed together for the current call, by name."""
        self._guesser, self._rng = guesser, guesser.rng
        self._named: dict[str, Any] = {}
        self._built: dict[Op, _Term] = {}
        self._earlier: dict[tuple[Op, Any], Any] = {}
        """The arguments of a call in the previous item of a list. The next item repeats them."""
        self._position: int | None = None
        """The index of the list item that is being built."""
        self._length = 0

    def build(self, part: Any) -> Any:
        if isinstance(part, list):
            return [self.build(item) for item in part]
        if isinstance(part, Each):
            return self._list(part.item)
        if isinstance(part, Op) and part not in self._built:
            is_item = part.targets[0] is operator.getitem
            self._built[part] = self._item(part) if is_item else self._call(part)
        return self._built[part] if isinstance(part, Op) else part

    def _list(self, item: Any) -> list[Any]:
        items: list[Any] = []
        outer, self._length = self._position, 3
        while len(items) < self._length:
            self._position, known = len(items), set(self._built)
            items.append(self.build(item))
            # The items share a call with several results, such as a split, and nothing else.
            built = self._built.items()
            self._built = {o: t for o, t in built if o in known or not torch.is_tensor(t.value)}
        self._position = outer
        others = [items[1:] or items, items[:-1] or items, items[::-1], items + items[:1]]
        return items if self._rng.random() < 0.5 else self._rng.choice(others)

    def _item(self, op: Op) -> _Term:
        whole, index = self.build(op.args or [None, None])
        if not isinstance(whole, _Term):
            raise NoProgram("the pattern takes an item of something that it leaves open")
        self._length = len(whole.value)
        if not isinstance(index, int):
            index = self._rng.randrange(self._length) if self._position is None else self._position
        return _Term(whole.value[index], operator.getitem, (whole, index))

    def _call(self, op: Op) -> _Term:
        target, slots = self._target(op)
        if op.args is None:
            given: dict[Any, Any] = self._any_arguments(target, slots)
        else:
            given = dict(enumerate(self.build(op.args)))
            given |= {name: self.build(part) for name, part in op.kwargs.items()}
        slot_of = {key: slot for i, slot in enumerate(slots) for key in (i, slot.name)}
        for _ in range(_GUESSES_PER_CALL):
            named, filled = dict(self._named), dict(given)
            self._fitting = self._guesser.layer(slots)
            for key, part in given.items():
                if self._position and isinstance(part, Hole) and (op, key) in self._earlier:
                    filled[key] = self._repeated(self._earlier[op, key], slot_of.get(key))
                    continue
                like = next(iter(tensors_in(_values(list(filled.values())))), None)
                filled[key] = self._filled(part, slot_of.get(key), like, named)
            if term := _run(target, filled):
                self._named = named
                self._earlier.update({(op, key): value for key, value in filled.items()})
                self._guesser.shapes += [list(t.shape) for t in tensors_in(_values(term.args))]
                return term
        raise NoProgram(f"no valid arguments were found for {getattr(target, '__name__', target)}")

    def _repeated(self, earlier: Any, slot: Slot | None) -> Any:
        is_index = slot is not None and (slot.name, slot.type) == ("index", "int")
        return self._position if is_index else earlier

    def _filled(self, part: Any, slot: Slot | None, like: Any, named: dict[str, Any]) -> Any:
        if isinstance(part, list):
            item = slot and replace(slot, type=slot.type.removeprefix("List[").removesuffix("]"))
            return [self._filled(each, item, like, named) for each in part]
        if not isinstance(part, Hole):
            return part
        if part.name in named:
            return named[part.name]
        if slot is None:
            raise NoProgram("no schema describes an argument that the pattern leaves open")
        is_index = self._position is not None and (slot.name, slot.type) == ("index", "int")
        if slot.name in self._fitting:
            value = self._fitting[slot.name]
        else:
            value = self._position if is_index else self._guesser.argument(slot, like)
        if isinstance(value, Tensor) and self._computes_operands and slot.name == "other":
            value = _run(self._negation, {0: value}) or value
        return named.setdefault(part.name, value) if part.name else value

    def _any_arguments(self, target: Any, slots: Sequence[Slot]) -> dict[Any, Any]:
        declared = schema_of(target).arguments if is_operator(target) else ()
        keywords = {argument.name for argument in declared if argument.kwarg_only}
        required = [slot for slot in slots if slot.required and slot.name not in keywords]
        others = [s for s in slots[len(required) :] if s.required or self._rng.random() < 0.6]
        return {key: Hole() for key in (*range(len(required)), *(slot.name for slot in others))}

    def _target(self, op: Op) -> tuple[Any, Sequence[Slot]]:
        """Choose what to call. A torch function borrows the schema of the op with its name."""
        operators = [t for t in op.targets if is_operator(t) and _takes_tensors(t)]
        pure = [t for t in operators if not schema_of(t).is_mutable] or operators
        if pure:
            usual = [t for t in pure if str(t).endswith((".default", ".Tensor"))]
            target = self._rng.choice(usual if usual and self._rng.random() < 0.8 else pure)
            return target, declared_slots(target)
        target = self._rng.choice(op.targets)
        if isinstance(target, type):
            raise NoProgram("the pattern matches a call of a module, and programs have no modules")
        name = target if isinstance(target, str) else target.__name__
        overloads = list(overloads_of(Call(f".{_NAMESAKES.get(name, name)}")))
        overloads = [o for o in overloads if "Dimname" not in str(schema_of(o))][:2]
        return target, declared_slots(self._rng.choice(overloads)) if overloads else ()


def _takes_tensors(op: Any) -> bool:
    """False for the overloads that only TorchScript has, such as the addition of two strings."""
    return "Tensor" in str(schema_of(op))


def _run(target: Any, arguments: dict[Any, Any]) -> _Term | None:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    with suppress(Exception):
        function = getattr(Tensor, target) if isinstance(target, str) else target
        result = function(*_values(args), **_values(kwargs))
        sizes = [tensor.numel() for tensor in tensors_in(result)]
        if sizes and 0 < max(sizes) < _MOST_ELEMENTS:
            return _Term(result, target, args, kwargs)
    return None
