"""A run of a function in which every input and every allocation lies between guard bands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.stages import Call
from vkpass.compat.core import no_dispatch_modes, pytree, storage_id
from vkpass.numeric.running.bands import BAND, varied_poison
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.ops.effects import ALLOCATORS, bind, is_custom, is_operator, returns_alias
from vkpass.results import Label, OutOfBounds, Results, Role
from vkpass.values.example import describe, meta_twin
from vkpass.values.footprint import Footprint
from vkpass.values.tensors import (
    NewStorage,
    by_storage,
    copy_values,
    covered_bytes,
    is_strided,
    tensors_in,
    whole_storage,
)

_WIDEST_BAND = 1 << 22

Poisoning = Callable[[int, int], "int | Tensor"]
"""From the number of a buffer and its length, the byte to fill it with, or each of its bytes."""


def uniform(poison: int) -> Poisoning:
    return lambda number, length: varied_poison(poison, number) if poison else 0


@dataclass
class Guard:
    """One storage between its bands. The parts of it that no tensor covers are poisoned too."""

    name: str
    tensor: Tensor
    """The layout of the first of its tensors, which offsets are counted from."""
    buffer: Tensor
    band: int
    poison: Tensor
    guarded: Tensor
    """The bytes of `buffer` that nothing may touch."""
    users: dict[str, None] = field(default_factory=dict)
    """The arguments that it was passed as, such as "argument X of kernel norm"."""

    @classmethod
    def around(cls, name: str, group: list[Tensor], poisoning: Poisoning, number: int) -> "Guard":
        data = whole_storage(group[0])
        band = min(max(-(-2 * len(data) // BAND), 1) * BAND, _WIDEST_BAND)
        length = len(data) + 2 * band
        poison = torch.as_tensor(poisoning(number, length), dtype=torch.uint8, device=data.device)
        guarded = torch.ones(length, dtype=torch.bool, device=data.device)
        guarded[band:-band] = ~covered_bytes(group)
        buffer = poison.expand(length).clone()
        buffer[band:-band] = torch.where(guarded[band:-band], buffer[band:-band], data)
        return cls(name, meta_twin(group[0], {}), buffer, band, poison.expand(length), guarded)

    def inside(self) -> Tensor:
        """The bytes between the bands, as a storage of their own, so that offsets still hold."""
        storage = self.buffer.untyped_storage()[self.band : len(self.buffer) - self.band]
        return self.buffer.new_empty(0).set_(storage)

    def offset(self, position: int) -> int:
        """The byte offset from the tensor's start of the element at this position of `buffer`."""
        width = self.tensor.element_size()
        return ((position - self.band) // width - int(self.tensor.storage_offset())) * width

    def breach(self) -> int | None:
        """The offset of the first stray write: after the tensor's start, or else before it."""
        strayed = (self.buffer != self.poison) & self.guarded
        if not strayed.any():
            return None
        first = int(strayed.roll(-self.band).to(torch.uint8).argmax())
        return self.offset((first + self.band) % len(self.buffer))

    def __str__(self) -> str:
        users = "".join(f", {user}" for user in list(self.users)[-2:])
        return f"{self.name} ({describe(self.tensor)}{users})"


class GuardedRun(Subject):
    """Runs a function once on guarded copies of its tensors. A stray write raises `OutOfBounds`."""

    def __init__(self, function: Call, poisoning: Poisoning, footprint: Footprint) -> None:
        super().__init__()
        self.footprint = footprint
        self.guards: list[Guard] = []
        """In the order in which they were made, which is the same in every run."""
        self.launches: list[kernels.KernelCall] = []
        self.results: Results = {}
        """The outputs, and the inputs and state after the call, by label."""
        self.error: Exception | None = None
        self._function, self._poisoning = function, poisoning
        self._names: dict[int, str] = {}
        self._by_storage: dict[int, Guard] = {}
        self._reachable: dict[str, Tensor] = {}

    def perform(self, tensors: Sequence[Tensor], names: Sequence[str], seed: int) -> None:
        """Fill in `results`, or else `error`."""
        self._names = {id(tensor): name for name, tensor in zip(names, tensors, strict=True)}
        outcome = self.run(tensors, Conditions(seed))
        self.error = outcome.error
        if outcome.error is None:
            inputs = zip(names, outcome.inputs, strict=True)
            results = outcome.outputs | {Label(Role.UPDATED, name): t for name, t in inputs}
            results |= {Label(Role.STATE, path): t for path, t in outcome.stored.items()}
            self.results = {label: outcome.restore_addresses(v) for label, v in results.items()}

    def new_storage(self, conditions: Conditions) -> NewStorage:
        return lambda group: self._guard(self._names[id(group[0])], group)

    def new_machine(self, conditions: Conditions, outcome: Outcome) -> Machine:
        return _GuardingMachine(self, conditions, outcome)

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        with (
            kernels.reachable(self._reachable) as self._reachable,
            kernels.around_launches(self._watch),
            torch.autograd.set_multithreading_enabled(False),
            machine,
        ):
            results = dict(self._function(self.inputs(machine)))
        self._inspect("the function", {guard.name: guard for guard in self.guards})
        return results | changed_state(self.footprint)

    def guard_of(self, value: Any) -> Guard | None:
        return self._by_storage.get(storage_id(value)) if is_strided(value) else None

    def guarded_copy(self, tensor: Tensor, op: Any) -> Tensor:
        """Move the result of an op between bands."""
        name = f"allocation {len(self.guards)} by {op.overloadpacket.__name__}"
        return copy_values([tensor], lambda group: self._guard(name, group, op))[0]

    def _guard(self, name: str, group: list[Tensor], op: Any = None) -> Tensor:
        guard = Guard.around(name, group, self._poisoning, len(self.guards))
        inside = guard.inside()
        if op in ALLOCATORS:
            poison = guard.poison[guard.band : -guard.band]
            # Any other byte is not a valid bool.
            unwritten = (poison > 0x7F).to(torch.uint8) if group[0].dtype == torch.bool else poison
            inside.copy_(torch.where(guard.guarded[guard.band : -guard.band], poison, unwritten))
        self.guards.append(guard)
        self._by_storage[storage_id(inside)] = guard
        self._reachable[name] = inside
        return inside

    @contextmanager
    def _watch(self, call: kernels.KernelCall) -> Iterator[None]:
        self.launches.append(call)
        with self.bands_watched(f"kernel {call.name}", call.tensors):
            yield

    @contextmanager
    def bands_watched(self, user: str, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        found = {f"argument {name}": self.guard_of(tensor) for name, tensor in tensors.items()}
        guards = {name: guard for name, guard in found.items() if guard}
        for name, guard in guards.items():
            guard.users[f"{name} of {user}"] = None
        yield
        self._inspect(user, guards)

    def _inspect(self, user: str, guards: Mapping[str, Guard]) -> None:
        with no_dispatch_modes():
            for name, guard in guards.items():
                if (offset := guard.breach()) is not None:
                    place = f"byte offset {offset} of {name}, outside {describe(guard.tensor)}"
                    raise OutOfBounds(f"{user} writes at {place}")


class _GuardingMachine(Machine):
    """Guards each new tensor, and inspects the bands of a custom op's arguments after it."""

    def __init__(self, run: GuardedRun, conditions: Conditions, outcome: Outcome) -> None:
        super().__init__(conditions, outcome, run.declarations, {}, footprint=run.footprint)
        self._run = run

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_custom(op):
            named = bind(op, args, kwargs).items()
            tensors = {name: t for name, value in named for t in tensors_in(value)}
            with self._run.bands_watched(str(op), tensors):
                return super().call(op, args, kwargs)
        result = super().call(op, args, kwargs)
        if not is_operator(op) or returns_alias(op):
            return result
        given = by_storage(tensors_in((args, kwargs)))

        def guarded(tensor: Tensor) -> Tensor:
            empty = not is_strided(tensor) or tensor.is_meta or not tensor.numel()
            if empty or storage_id(tensor) in given or type(tensor) is not Tensor:
                return tensor
            return self._run.guarded_copy(tensor, op)

        return pytree.tree_map_only(Tensor, guarded, result)


def changed_state(footprint: Footprint) -> Results:
    """The tensors outside the arguments that the current run has written, as results.

    Only a second run tells such a tensor from a temporary one, so the first run has none.
    """
    changed = set(footprint.changed())
    with no_dispatch_modes():
        return {
            Label(Role.STATE, touched.name): touched.tensor(storage)
            for storage, touched in list(footprint.storages.items())
            if touched.name in changed and touched.runs > 1
        }


def comparable(results: Results, other: Results) -> Results:
    """`results` without the state that the other run has no record of."""
    return {k: value for k, value in results.items() if k in other or k.role is not Role.STATE}
