"""Inputs for a watched graph: those of its first call, and made-up ones for the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.capture.recording import Recorder
from vkpass.compat import pipeline
from vkpass.compat.core import FakeTensor, storage_id
from vkpass.numeric.harness import Settings
from vkpass.numeric.running.indices import is_integer
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.ops import written_inputs
from vkpass.ops.declarations import Declarations
from vkpass.regions.inputs import with_data
from vkpass.values.example import Example, meta_twin, traced_size
from vkpass.values.sizes import Assignment, DynamicSizes, SymbolicLayout, evaluate
from vkpass.values.snapshot import placeholders, traced_value
from vkpass.values.tensors import by_storage, copy_values, is_strided, view_like
from vkpass.watching.effects import custom_ops

LIGHT_BYTES = 8 << 20
"""A full comparison holds about ten copies of its inputs, so larger ones are not copied."""
_AFFORDABLE_BYTES = 1 << 30


def size_in_bytes(values: Sequence[Any]) -> int:
    return sum(group[0].untyped_storage().nbytes() for group in by_storage(values).values())


def is_affordable(values: Sequence[Any]) -> bool:
    """Whether a suspicion is worth a full comparison on these inputs."""
    return size_in_bytes(values) <= _AFFORDABLE_BYTES


def _is_real(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and is_strided(value)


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
    at: Assignment | None = None
    """The dynamic sizes of a later call. The first call has the traced ones."""
    copied_bytes: int = 0
    origins: Mapping[str, Tensor] = field(default_factory=dict)
    """The user's own tensors, which a custom op may also reach from outside its arguments."""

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
                kept = _sharing_the_rest(given, at_risk | written_inputs(recorder.latest.graph))
        copies = [copy for copy, value in zip(kept, given, strict=True) if copy is not value]
        graphs = filter(None, (recorder.first, recorder.latest))
        origins = {key: value for key, value in values.items() if _is_real(value)}
        return cls(
            dict(zip(values, kept, strict=True)),
            known,
            copied_bytes=size_in_bytes(copies),
            origins=origins if any(map(custom_ops, graphs)) else {},
        )

    def again(self, module: GraphModule, first: "Call", later: "Call", at: Assignment) -> "Call":
        """The inputs of `module` in a later call. `first` and `later` are calls of the final code.

        An earlier graph may name its inputs differently, and take some that the code does not.
        """
        if self is first:
            return replace(later, names=self.names, at=at)
        sizes = DynamicSizes.of(module)
        dynamic = {
            node.name
            for node, layout in zip(
                placeholders(module), sizes.inputs if sizes else (), strict=False
            )
            if layout is not None
        }
        values = {key: value for key, value in self.values.items() if key not in dynamic}
        given = {name: later.values[key] for key, name in first.names.items()}
        values |= {key: given[name] for key, name in self.names.items() if name in given}
        return Call(values, self.names, at)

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


def sizes_of_call(sizes: DynamicSizes, values: Sequence[Any]) -> Assignment:
    """The value of each symbol in a call with these inputs."""
    at = dict(sizes.traced)
    for described, value in zip(sizes.inputs, values, strict=True):
        pairs = [(described, value)]
        if isinstance(described, SymbolicLayout):
            symbolic = (*described.sizes, *described.strides, described.offset)
            real = (*value.shape, *value.stride(), value.storage_offset())
            pairs = list(zip(symbolic, real, strict=True))
        at.update((symbol, size) for symbol, size in pairs if symbol in at)
    return at | {symbol: evaluate(size, at) for symbol, size in sizes.replaced.items()}


def with_aliases(values: Sequence[Any], positions: set[int]) -> set[int]:
    """These positions, and those of the tensors that share a storage with one of them."""
    plain = {i: storage_id(value) for i, value in enumerate(values) if is_strided(value)}
    storages = {storage for i, storage in plain.items() if i in positions}
    return positions | {i for i, storage in plain.items() if storage in storages}


def _sharing_the_rest(values: Sequence[Any], written: set[int]) -> list[Any]:
    """Copies of the tensors at `written` and of their aliases. The others are not copied."""
    copied = with_aliases(values, written)
    chosen = [
        value if i in copied and is_strided(value) else None for i, value in enumerate(values)
    ]
    pairs = zip(values, copy_values(chosen), strict=True)
    return [value if copy is None else copy for value, copy in pairs]


def example_for(
    module: GraphModule, call: Call | None, declarations: Declarations, donated: frozenset[int]
) -> Example:
    """The call's values where it has them, and seeded noise or zeros in the traced layouts."""
    nodes = placeholders(module)
    real = call.values if call else {}
    missing = [node.name not in real or not _fits(real[node.name], node) for node in nodes]
    made = dict(_made_up(missing, nodes, call.at if call else None))
    values = [made[i] if i in made else real[node.name] for i, node in enumerate(nodes)]
    known, origins = (call.names, call.origins) if call else ({}, {})
    kept = {i: node.name for i, node in enumerate(nodes) if i not in made}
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
        origins={i: origins[key] for i, key in kept.items() if key in origins},
    )


def with_varied_integers(module: GraphModule, example: Example, settings: Settings) -> Example:
    """For made-up inputs. Indices that are all zero would hide any mistake in their order."""
    if not (example.has_data and any(map(is_integer, example.values))):
        return example
    twins = [meta_twin(value, {}) if is_strided(value) else value for value in example.values]
    blank = replace(example, values=twins)
    groups = by_storage(example.values)
    known = {
        i: value
        for i, value in enumerate(example.values)
        if not is_integer(value) or len(groups[storage_id(value)]) > 1
    }
    return with_data([module], blank, settings, known)


def _fits(value: Any, placeholder: Node) -> bool:
    """Two graphs of one compile can use one name for different things."""
    traced = traced_value(placeholder)
    if not (isinstance(value, Tensor) and isinstance(traced, Tensor)):
        return isinstance(value, Tensor) == isinstance(traced, Tensor)
    sizes = zip(value.shape, traced.shape, strict=False)
    same = all(isinstance(size, torch.SymInt) or size == own for own, size in sizes)
    return same and (value.dtype, value.dim()) == (traced.dtype, traced.dim())


def _made_up(
    wanted: Sequence[bool], nodes: Sequence[Node], at: Assignment | None
) -> Iterator[tuple[int, Any]]:
    flats: dict[int, Tensor] = {}
    generator = torch.Generator().manual_seed(0)
    for position, node in enumerate(nodes):
        traced = traced_value(node)
        if not wanted[position]:
            continue
        if not isinstance(traced, FakeTensor) or not is_strided(traced):
            yield position, traced_size(traced, at)
            continue
        twin = meta_twin(traced, {}, at)
        if storage_id(traced) not in flats:
            count = twin.untyped_storage().nbytes() // twin.element_size()
            inexact = twin.is_floating_point() or twin.is_complex()
            noise = torch.randn(count, generator=generator) if inexact else torch.zeros(count)
            flats[storage_id(traced)] = noise.to(traced.device, twin.dtype).view(torch.uint8)
        yield (
            position,
            view_like(flats[storage_id(traced)], twin).requires_grad_(traced.requires_grad),
        )
