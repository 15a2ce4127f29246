"""Inputs for a watched graph: those of its first call, and made-up ones for the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.capture.recording import Recorder
from vkpass.compat import pipeline
from vkpass.compat.core import storage_id
from vkpass.judging.budgeting import size_in_bytes, with_aliases
from vkpass.judging.effects import custom_ops
from vkpass.numeric.inputs.inventing import noise_for
from vkpass.numeric.running.subjects import fresh_copies
from vkpass.ops.declarations import Declarations, is_under
from vkpass.ops.nodes import written_inputs
from vkpass.ops.observing import traced_value
from vkpass.values.example import Example
from vkpass.values.layouts import view_key
from vkpass.values.sizes import Assignment, DynamicSizes, SymbolicLayout, evaluate
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import copy_values, is_packed, is_strided

COPIED_BYTES = 8 << 20
"""A full comparison holds about ten copies of its inputs, so larger ones are not copied."""


def _is_real(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and is_strided(value)


def is_uniform(value: Any) -> bool:
    """True for an activation or a buffer whose elements are all equal."""
    if type(value) is not Tensor or not is_strided(value) or value.is_meta or value.numel() < 2:
        return False
    if value.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # It cannot be read now, and no check may run.
    is_readable = value.untyped_storage().nbytes() > 0 and not is_packed(value.dtype)
    return is_readable and torch.equal(value, value[(0,) * value.dim()].expand_as(value))


@dataclass
class InputNames:
    """What the user's code calls the tensors that the compile was given."""

    by_view: dict[tuple[Any, ...], str] = field(default_factory=dict)

    @classmethod
    def of(cls, module: Any, inputs: Sequence[Any]) -> "InputNames":
        nodes = placeholders(module) if isinstance(module, GraphModule) else []
        pairs = zip(nodes, inputs, strict=False)
        return cls(
            {view_key(value): pipeline.users_name(n) for n, value in pairs if _is_real(value)}
        )

    def holds_memory_of(self, value: Any) -> bool:
        return _is_real(value) and any(key[0] == storage_id(value) for key in self.by_view)

    def find(self, value: Any) -> str | None:
        return self.by_view.get(view_key(value)) if _is_real(value) else None


@dataclass
class CallInputs:
    """The inputs of a call by placeholder name. Those that the call may write are copies."""

    values: Mapping[str, Any]
    names: Mapping[str, str]
    at: Assignment | None = None
    """The dynamic sizes of a later call. The first call has the traced ones."""
    copied_bytes: int = 0
    origins: Mapping[str, Tensor] = field(default_factory=dict)
    """The user's own tensors, which a custom op may also reach from outside its arguments."""

    @classmethod
    def before(
        cls, recorder: Recorder, values: Mapping[str, Any], names: InputNames
    ) -> "CallInputs":
        given = list(values.values())
        known = {key: name for key, value in values.items() if (name := names.find(value))}
        with pipeline.plain_eager():
            if size_in_bytes(given) <= COPIED_BYTES or recorder.latest is None:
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
            origins=origins if custom_ops(*graphs) else {},
        )

    def release(self) -> None:
        """Free the copies, which in a backward graph are as large as all the activations."""
        self.values, self.origins = {}, {}

    def again(
        self, module: GraphModule, first: "CallInputs", later: "CallInputs", at: Assignment
    ) -> "CallInputs":
        """The inputs of `module` in a later call. `first` and `later` are calls of the final code.

        An earlier graph may name its inputs differently, and take some that the code does not.
        """
        if self is first:
            return replace(later, names=self.names, at=at)
        sizes = DynamicSizes.of(module)
        layouts = zip(placeholders(module), sizes.inputs if sizes else (), strict=False)
        dynamic = {node.name for node, layout in layouts if layout is not None}
        values = {key: value for key, value in self.values.items() if key not in dynamic}
        given = {name: later.values[key] for key, name in first.names.items()}
        values |= {key: given[name] for key, name in self.names.items() if name in given}
        return CallInputs(values, self.names, at)

    @classmethod
    def at_compile_time(
        cls, recorder: Recorder, inputs: Sequence[Any], names: InputNames
    ) -> "CallInputs | None":
        """The real tensors that Dynamo gives its backend. None if no pass fired on the graph."""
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


def _sharing_the_rest(values: Sequence[Any], written: set[int]) -> list[Any]:
    """Copies of the tensors at `written` and of their aliases. The others are not copied."""
    copied = with_aliases(values, written)
    chosen = [
        value if i in copied and is_strided(value) else None for i, value in enumerate(values)
    ]
    pairs = zip(values, copy_values(chosen), strict=True)
    return [value if copy is None else copy for value, copy in pairs]


def kept_for_later(values: Sequence[Any], written: set[int]) -> list[Any]:
    """The inputs as they are now, cut off from the user's autograd graph and its hooks."""
    if size_in_bytes(values) <= COPIED_BYTES:
        written = set(range(len(values)))
    # The caller may refill an activation, and a CUDA graph takes back the memory of its results.
    activations = (i for i, value in enumerate(values) if type(value) is Tensor)
    small = {i for i in activations if size_in_bytes([values[i]]) <= COPIED_BYTES // 8}
    kept = _sharing_the_rest(values, written | small)
    return [
        new.detach().requires_grad_(new.requires_grad) if new is old and _is_real(new) else new
        for old, new in zip(values, kept, strict=True)
    ]


def example_for(
    module: GraphModule, call: CallInputs, declarations: Declarations, donated: frozenset[int]
) -> Example:
    """The call's values where it has them, and seeded noise or zeros in the traced layouts."""
    nodes = placeholders(module)
    real = call.values
    missing = [i for i, n in enumerate(nodes) if n.name not in real or not _fits(real[n.name], n)]
    noise = noise_for([traced_value(nodes[i]) for i in missing], call.at)
    made = dict(zip(missing, noise, strict=True))
    values = [made[i] if i in made else real[node.name] for i, node in enumerate(nodes)]
    kept = {i: node.name for i, node in enumerate(nodes) if i not in made}
    names = [call.names.get(node.name, node.name) for node in nodes]

    def named(declared: Any) -> list[int]:
        return [i for i, name in enumerate(names) if is_under(name, declared)]

    return Example(
        values,
        names,
        frozenset(i for i, value in enumerate(values) if isinstance(value, torch.nn.Parameter)),
        donated.union(*map(named, declarations.donated)),
        {i: domain for name, domain in declarations.domains.items() for i in named(name)},
        origins={i: call.origins[key] for i, key in kept.items() if key in call.origins},
    )


def _fits(value: Any, placeholder: Node) -> bool:
    """Two graphs of one compile can use one name for different things."""
    traced = traced_value(placeholder)
    if not (isinstance(value, Tensor) and isinstance(traced, Tensor)):
        return isinstance(value, Tensor) == isinstance(traced, Tensor)
    sizes = zip(value.shape, traced.shape, strict=False)
    same = all(isinstance(size, torch.SymInt) or size == own for own, size in sizes)
    return same and (value.dtype, value.dim()) == (traced.dtype, traced.dim())
