"""Inputs for a watched graph: those of its first call, and made-up ones for the rest."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.capture.example import Example, meta_twin, traced_size
from vkpass.capture.recording import Recorder
from vkpass.capture.snapshot import placeholders, traced_value
from vkpass.capture.tensors import by_storage, copy_values, is_plain, view_like
from vkpass.compat import pipeline
from vkpass.compat.core import FakeTensor, storage_id
from vkpass.numeric.subjects import fresh_copies
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import bind, is_custom, is_operator, returns_alias, written_arguments

LIGHT_BYTES = 8 << 20
"""A full comparison holds about ten copies of its inputs, so larger ones are not copied."""
_AFFORDABLE_BYTES = 1 << 30


def size_in_bytes(values: Sequence[Any]) -> int:
    return sum(group[0].untyped_storage().nbytes() for group in by_storage(values).values())


def is_affordable(values: Sequence[Any]) -> bool:
    """Whether a suspicion is worth a full comparison on these inputs."""
    return size_in_bytes(values) <= _AFFORDABLE_BYTES


def _is_real(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and is_plain(value)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


@dataclass
class InputNames:
    """What the user's code calls the tensors that the compile was given."""

    by_place: dict[tuple[Any, ...], str] = field(default_factory=dict)

    @classmethod
    def of(cls, module: Any, inputs: Sequence[Any]) -> "InputNames":
        nodes = placeholders(module) if isinstance(module, GraphModule) else []
        pairs = zip(nodes, inputs, strict=False)
        return cls({_place(value): pipeline.users_name(n) for n, value in pairs if _is_real(value)})

    def holds_memory_of(self, value: Any) -> bool:
        return _is_real(value) and any(place[0] == storage_id(value) for place in self.by_place)

    def find(self, value: Any) -> str | None:
        return self.by_place.get(_place(value)) if _is_real(value) else None


@dataclass
class Call:
    """The inputs of a call by placeholder name, safe from what the call then writes."""

    values: Mapping[str, Any]
    names: Mapping[str, str]

    @classmethod
    def before(cls, recorder: Recorder, values: Mapping[str, Any], names: InputNames) -> "Call":
        given = list(values.values())
        known = {key: name for key, value in values.items() if (name := names.find(value))}
        with pipeline.plain_eager():
            if size_in_bytes(given) <= LIGHT_BYTES or recorder.latest is None:
                kept = fresh_copies(given)
            else:
                # Generated code may reuse the memory of what was saved for a backward graph.
                saved = enumerate(given) if recorder.graph == "backward" else ()
                at_risk = {i for i, value in saved if not names.holds_memory_of(value)}
                kept = sharing_the_rest(given, at_risk | written_inputs(recorder.latest))
        return cls(dict(zip(values, kept, strict=True)), known)

    @classmethod
    def at_compile_time(
        cls, recorder: Recorder, inputs: Sequence[Any], names: InputNames
    ) -> "Call | None":
        """Dynamo hands its backend the real tensors, which most compiles have no use for here."""
        if recorder.first is None or not any(edit.fired for edit in recorder.edits):
            return None
        pairs = zip(placeholders(recorder.first), inputs, strict=False)
        real = {node.name: value for node, value in pairs if _is_real(value)}
        return cls.before(recorder, real, names)


def sharing_the_rest(values: Sequence[Any], written: set[int]) -> list[Any]:
    """Copies of the tensors at `written` and of their aliases. The others are not copied."""
    storages = {storage_id(values[i]) for i in written if i < len(values) and is_plain(values[i])}
    chosen = [v if is_plain(v) and storage_id(v) in storages else None for v in values]
    pairs = zip(values, copy_values(chosen), strict=True)
    return [value if copy is None else copy for value, copy in pairs]


def written_inputs(module: GraphModule) -> set[int]:
    """The inputs that a graph might write to. In doubt, an op writes all that it gets."""
    written: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.op == "output":
            continue
        target: Any = node.target
        trusted = is_operator(target) and not is_custom(target)
        if target is operator.getitem or (trusted and returns_alias(target)):
            if node in written:
                written.update(node.all_input_nodes)
        elif not trusted:
            written.update(node.all_input_nodes)
        if trusted and (names := written_arguments(target)):
            given = bind(target, node.args, node.kwargs)
            torch.fx.node.map_arg([given[name] for name in names], written.add)
    return {i for i, node in enumerate(placeholders(module)) if node in written}


def example_for(
    module: GraphModule, call: Call | None, declarations: Declarations, donated: frozenset[int]
) -> Example:
    """The call's values where it has them, and seeded noise or zeros in the traced layouts."""
    nodes = placeholders(module)
    real = call.values if call else {}
    made = dict(_made_up([n.name not in real or not _fits(real[n.name], n) for n in nodes], nodes))
    values = [made[i] if i in made else real[node.name] for i, node in enumerate(nodes)]
    known = call.names if call else {}
    names = [known.get(node.name, node.name) for node in nodes]

    def named(declared: Any) -> list[int]:
        prefixes = (f"{declared}.", f"{declared}[")
        return [i for i, name in enumerate(names) if name == declared or name.startswith(prefixes)]

    return Example(
        values,
        names,
        frozenset(i for i, value in enumerate(values) if isinstance(value, torch.nn.Parameter)),
        donated.union(*map(named, declarations.donated)),
        {i: domain for name, domain in declarations.domains.items() for i in named(name)},
    )


def _fits(value: Any, placeholder: Node) -> bool:
    """Two graphs of one compile can use one name for different things."""
    traced = traced_value(placeholder)
    if not (isinstance(value, Tensor) and isinstance(traced, Tensor)):
        return isinstance(value, Tensor) == isinstance(traced, Tensor)
    sizes = zip(value.shape, traced.shape, strict=False)
    same = all(isinstance(size, torch.SymInt) or size == own for own, size in sizes)
    return same and (value.dtype, value.dim()) == (traced.dtype, traced.dim())


def _made_up(wanted: Sequence[bool], nodes: Sequence[Node]) -> Iterator[tuple[int, Any]]:
    flats: dict[int, Tensor] = {}
    generator = torch.Generator().manual_seed(0)
    for position, node in enumerate(nodes):
        traced = traced_value(node)
        if not wanted[position]:
            continue
        if not isinstance(traced, FakeTensor) or not is_plain(traced):
            yield position, traced_size(traced)
            continue
        twin = meta_twin(traced, {})
        if storage_id(traced) not in flats:
            count = twin.untyped_storage().nbytes() // twin.element_size()
            inexact = twin.is_floating_point() or twin.is_complex()
            noise = torch.randn(count, generator=generator) if inexact else torch.zeros(count)
            flats[storage_id(traced)] = noise.to(traced.device, twin.dtype).view(torch.uint8)
        yield (
            position,
            view_like(flats[storage_id(traced)], twin).requires_grad_(traced.requires_grad),
        )
