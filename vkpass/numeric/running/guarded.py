"""A run of a function in which every input and every allocation lies between guard bands."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.capturing import ModelCall
from vkpass.compat.core import no_dispatch_modes, pytree, storage_id
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.poison import Guard, Poisoning
from vkpass.numeric.running.subjects import Subject
from vkpass.ops.effects import ALLOCATORS, bind, is_custom, is_operator, returns_alias
from vkpass.results import Label, OutOfBounds, Results, Role
from vkpass.values.example import describe
from vkpass.values.footprint import Footprint
from vkpass.values.tensors import NewStorage, by_storage, copy_values, is_strided, tensors_in


class GuardedRun(Subject):
    """Runs a function once on guarded copies of its tensors. A stray write raises `OutOfBounds`."""

    def __init__(self, function: ModelCall, poisoning: Poisoning, footprint: Footprint) -> None:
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
        """Copy the result of an op into a new guard."""
        name = f"allocation {len(self.guards)} by {op.overloadpacket.__name__}"
        return copy_values([tensor], lambda group: self._guard(name, group, op))[0]

    def _guard(self, name: str, group: list[Tensor], op: Any = None) -> Tensor:
        guard = Guard.around(name, group, self._poisoning, len(self.guards), strict=True)
        if op in ALLOCATORS:
            guard.poison_elements(group[0])
        inside = guard.inside()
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
                if (position := guard.first_stray_write()) is not None:
                    place = f"byte offset {guard.offset(position)} of {name}"
                    raise OutOfBounds(f"{user} writes at {place}, outside {describe(guard.layout)}")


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
            unguardable = not is_strided(tensor) or tensor.is_meta or not tensor.numel()
            if unguardable or storage_id(tensor) in given or type(tensor) is not Tensor:
                return tensor
            return self._run.guarded_copy(tensor, op)

        return pytree.tree_map_only(Tensor, guarded, result)


def changed_state(footprint: Footprint) -> Results:
    """The tensors outside the arguments that the current run has written, as results.

    The first run has none, as only a second run can tell such a tensor from a temporary one.
    """
    changed = set(footprint.changed())
    with no_dispatch_modes():
        return {
            Label(Role.STATE, touched.name): touched.tensor(storage)
            for storage, touched in list(footprint.storages.items())
            if touched.name in changed and touched.runs > 1
        }
