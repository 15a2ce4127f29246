"""A reference and a candidate as two functions of one list of tensors."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.invocation import Invocation, label_outputs
from vkpass.checks.backward import Backward
from vkpass.compat.core import storage_id
from vkpass.compat.subclasses import with_plain_weights
from vkpass.kernels.pointer_writes import writes_unseen
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.ops.declarations import Declarations
from vkpass.results import Label, Results, Role
from vkpass.values.reachable import Reach
from vkpass.values.tensors import (
    copy_autograd_flags,
    is_real,
    is_strided,
    is_uniform,
    same_bits,
    same_tensor_contents,
    view_like,
    whole_storage,
)

_PYTHON_DATA = (int, float, complex, str, bytes, type(None), torch.dtype, np.generic)
_PYTHON_BUFFERS = (np.ndarray, set, frozenset, bytearray)


class Sides:
    """The inputs are the arguments, and the tensors that each side holds in a module or variable.

    Two held tensors count as one input if they are the same tensor. They also do if they have the
    same bits, and either have the same path or are both attributes of their side.
    """

    def __init__(
        self,
        reference: Any,
        candidate: Any,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        declarations: Declarations,
        backward: bool | None = None,
    ) -> None:
        self.models = with_plain_weights(reference), with_plain_weights(candidate)
        first = Invocation(self.models[0], args, kwargs)
        second = Invocation(self.models[1], args, kwargs, argument_names=first.argument_names)
        given = first.example(declarations, second)
        roots = _counterparts(first, second)
        paired = _paired_positions(first, second, roots)
        own = [position for position in range(len(second.tensors)) if position not in paired]
        views = _views_of_paired(first, second, paired)
        self.frozen = [
            first.names[i]
            for j, i in paired.items()
            if first.tensors[i].requires_grad and not second.tensors[j].requires_grad
        ]
        """The shared inputs that only the reference trains."""
        example = given.with_state(
            [(second.names[i], views.get(i, second.tensors[i])) for i in own], declarations
        )
        paired |= {position: len(given.values) + number for number, position in enumerate(own)}
        arguments = set(map(id, Reach.of({"": (args, kwargs)}).tensors.values()))
        held = frozenset(i for i, value in enumerate(example.values) if id(value) not in arguments)
        candidates = frozenset(paired[position] for position in own)
        references = frozenset(range(len(given.values))) - set(paired.values())
        # A module or an object may use its own buffers as it likes, but a variable is the caller's.
        private = frozenset(paired[i] for i in own if i in _attributes(second))
        # Through a table of addresses, either side may reach any tensor.
        scratch = frozenset() if kernels.address_tables(example.values) else private
        self.example = replace(
            example,
            names=[*given.names, *(f"the candidate's {second.names[i]}" for i in own)],
            weights=example.weights | held,
            pinned=_pinned(example.values, held, references, candidates, private),
            donated=example.donated | scratch,
        )
        option = Backward.of(backward, first)
        self.has_gradients = option is not None
        shared = {i: example.names[i] for i in range(len(given.values)) if i not in references}
        self.reference = Side(first, range(len(given.values)), shared, option, declarations)
        self.candidate = Side(
            second, [paired[i] for i in sorted(paired)], shared, option, declarations, roots
        )


def _attributes(side: Invocation) -> frozenset[int]:
    """The positions of the tensors that a module or a callable object holds."""
    model = getattr(side.model, "__self__", side.model)
    return side.weights if hasattr(model, "__code__") else frozenset(range(len(side.tensors)))


def _split(path: str) -> tuple[str, str]:
    """The variable that a path starts from, and the rest."""
    root = re.split(r"[.\[ ]", path, maxsplit=1)[0]
    return root, path[len(root) :]


def _renamed(path: str, roots: Mapping[str, str]) -> str:
    root, rest = _split(path)
    return roots.get(root, root) + rest


def _counterparts(first: Invocation, second: Invocation) -> dict[str, str]:
    """Map each model or optimizer that only the second side uses to an equal one of the first."""
    ours: dict[str, dict[str, Tensor]] = {}
    theirs: dict[str, dict[str, Tensor]] = {}
    for side, objects in ((first, ours), (second, theirs)):
        for path, tensor in side.reach.tensors.items():
            root, rest = _split(path)
            if rest.startswith("."):
                objects.setdefault(root, {})[rest] = tensor
    roots: dict[str, str] = {}
    for other, held in theirs.items():
        for root, own in ours.items():
            free = not (other in ours or other in roots or root in theirs or root in roots.values())
            alike = free and own.keys() == held.keys()
            if alike and all(_same_input(own[rest], held[rest]) for rest in own):
                roots[other] = root
    return roots


def _paired_positions(
    first: Invocation, second: Invocation, roots: Mapping[str, str]
) -> dict[int, int]:
    """Map the position of a tensor of the second side to that of the same input in the first."""
    positions = {id(tensor): position for position, tensor in enumerate(first.tensors)}
    paired = {i: positions[id(t)] for i, t in enumerate(second.tensors) if id(t) in positions}
    free = [i for i in range(len(first.tensors)) if i not in set(paired.values())]
    attributes = _attributes(first), _attributes(second)
    for is_match in (
        lambda i, j: first.names[i] == _renamed(second.names[j], roots),
        lambda i, j: i in attributes[0] and j in attributes[1] and not first.tensors[i].is_meta,
    ):
        for j, tensor in enumerate(second.tensors):
            matches = (i for i in free if j not in paired and is_match(i, j))
            i = next((i for i in matches if _same_input(first.tensors[i], tensor)), None)
            if i is not None:
                paired[j] = i
                free.remove(i)
    return paired


def _views_of_paired(
    first: Invocation, second: Invocation, paired: Mapping[int, int]
) -> dict[int, Tensor]:
    """The second side runs on the first's twin of a paired tensor, so its views have to follow."""
    twins = {
        storage_id(tensor): first.tensors[i]
        for j, i in paired.items()
        if is_real(tensor := second.tensors[j]) and tensor is not first.tensors[i]
    }
    views = {}
    for j, tensor in enumerate(second.tensors):
        is_own = j not in paired and is_real(tensor) and not tensor.is_meta and tensor.is_leaf
        if is_own and (twin := twins.get(storage_id(tensor))) is not None:
            view = view_like(whole_storage(twin.detach()), tensor)
            if same_bits(view, tensor.detach()):
                views[j] = copy_autograd_flags(view, tensor)
    return views


def _same_input(left: Tensor, right: Tensor) -> bool:
    """Tensors on the meta device have no bits, so only their layouts can be compared."""
    if not (left.is_meta or right.is_meta):
        return same_tensor_contents(left, right)
    return len({(t.device, t.dtype, t.shape, t.stride()) for t in (left, right)}) == 1


def _pinned(
    values: Sequence[Any],
    held: frozenset[int],
    references: frozenset[int],
    candidates: frozenset[int],
    private: frozenset[int],
) -> frozenset[int]:
    """The inputs that trials must not vary.

    A tensor that only one side holds may be derived from the others, as a packed weight is, so
    then no held tensor varies. A uniform one, such as a zero bias, is not derived from anything.
    It must vary, or nothing would show that the other side has dropped it.
    """
    filled = (i for i in references | candidates if is_strided(values[i]) and not values[i].is_meta)
    blank = {i for i in filled if is_uniform(values[i])}
    return held if private or (references | candidates) - blank else candidates


class Side(Subject):
    can_repeat = True

    def __init__(
        self,
        invocation: Invocation,
        positions: Sequence[int],
        shared: Mapping[int, str],
        backward: Backward | None,
        declarations: Declarations,
        roots: Mapping[str, str] | None = None,
    ) -> None:
        """`positions` says which inputs are this side's. `shared` names those of both sides.

        `roots` maps this side's variables to the reference's names for them.
        """
        super().__init__(declarations)
        self.footprint.surround(invocation.surroundings)
        self._invocation, self.positions, self._backward = invocation, positions, backward
        self._labels = {
            Label(Role.GRADIENT, name): Label(Role.GRADIENT, shared[position])
            if position in shared
            else None
            for name, position in zip(invocation.names, positions, strict=True)
        }
        self._labels |= {
            Label(Role.UPDATED, f"{name}.grad"): Label(Role.UPDATED, f"{shared[position]}.grad")
            for name, position in zip(invocation.names, positions, strict=True)
            if position in shared
        }
        self._roots = roots or {}
        self._launches: dict[Any, kernels.KernelCall] = {}
        self.error: Exception | None = None
        """The last exception that a call raised."""
        self.had_effect = False
        """True once a call has given a result or changed an argument."""

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        tensors = [machine.outcome.inputs[position] for position in self.positions]
        try:
            with (
                self._invocation.lent(tensors),
                kernels.stops_kept(),
                kernels.around_launches(self._remember),
                torch.autograd.set_multithreading_enabled(False),
            ):
                return self.calls(lambda: self._call(tensors, machine), machine)
        except Exception as error:
            self.error = error
            raise

    def layers(self) -> dict[str, torch.nn.Module]:
        model = self._invocation.model
        if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
            return {}
        return {
            path: module
            for path, module in model.named_modules()
            if path and not {name for name, _ in module.named_children()} - {"parametrizations"}
            if "parametrizations" not in path.split(".")
        }

    def _call(self, tensors: Sequence[Tensor], machine: Machine) -> Results:
        invocation, before = self._invocation, self._python_state()
        with machine:
            if self._backward:
                results = self._backward.call(invocation, tensors)
            else:
                results = invocation.call(tensors)
        results = {new: value for old, value in results.items() if (new := self._label(old))}
        after = self._python_state()
        for path in {**before, **after}:
            if path not in after:
                results.setdefault(Label(Role.UPDATED, path), "removed")
            elif path not in before or not _same_data(before[path], after[path]):
                value = after[path]
                value = label_outputs(value).get(Label(Role.OUTPUT, "output"), value)
                results.setdefault(Label(Role.UPDATED, path), value)
        self.had_effect |= any(value is not None for value in results.values())
        return results

    def _label(self, label: Label) -> Label | None:
        renamed = replace(label, path=_renamed(label.path, self._roots))
        return self._labels.get(label, renamed if label.is_side_effect else label)

    def _python_state(self) -> dict[str, Any]:
        """The numbers, strings, sets and arrays in the arguments, and the paths of tensors."""
        invocation = self._invocation
        named = dict(zip(invocation.argument_names, invocation.args, strict=True))
        values = Reach.of({**named, **invocation.kwargs}).values.items()
        return {
            path: "a tensor" if isinstance(value, Tensor) else copy.copy(value)
            for path, value in values
            if isinstance(value, (Tensor, *_PYTHON_DATA, *_PYTHON_BUFFERS))
        }

    @contextmanager
    def _remember(self, call: kernels.KernelCall) -> Iterator[None]:
        yield
        if call.written_elsewhere or call.kernel not in self._launches:
            self._launches[call.kernel] = call

    def hidden_writers(self) -> list[str]:
        """The kernels that it launched which write through stored addresses."""
        return [
            call.name
            for call in self._launches.values()
            if (call.written_elsewhere if call.interpreted else writes_unseen(call))
        ]


def _same_data(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.shape == new.shape and old.tobytes() == new.tobytes()
    return old is new or (type(old) is type(new) and old == new)
