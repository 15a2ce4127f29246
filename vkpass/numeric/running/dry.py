"""Run a program on fake tensors, to learn which kernels it would launch at a size."""

import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.compat import patched
from vkpass.compat.core import TRITON_MUTATION, no_dispatch_modes, pytree, storage_id
from vkpass.compat.dispatch import call_kernel, dense_kernel, is_written_in_python
from vkpass.compat.fakes import faking, static_fake_mode
from vkpass.compat.triton_launches import launches_diverted
from vkpass.compat.triton_nodes import frozen_layouts, raw_triton_launch
from vkpass.compat.triton_tuning import TunedLaunch, configs_chosen
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import LAUNCHING_OPS, Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import is_collective, is_custom, is_operator
from vkpass.ops.origin import is_users_file
from vkpass.ops.wrappers import FUNCTIONAL_WRAPPERS
from vkpass.results import Results, Undecidable
from vkpass.values.seeds import random_state_kept
from vkpass.values.sizes import Layout
from vkpass.values.tensors import extent, is_strided, tensors_in


@dataclass(frozen=True)
class Resized:
    """An input, with the layout that it has at another size."""

    tensor: Tensor
    layout: Layout


@dataclass(frozen=True)
class DryLaunch:
    call: kernels.KernelCall
    """Its tensors are meta tensors."""
    inputs: Mapping[str, int]
    """For each argument that is one of the program's inputs, the position of that input."""

    @cached_property
    def key(self) -> Hashable:
        return self.call.kernel, self.call.grid, frozen_layouts(self.call.arguments)

    @cached_property
    def elements(self) -> int:
        """The span of its largest tensor."""
        tensors = self.call.tensors.values()
        return max((extent(t.shape, t.stride(), 0) for t in tensors), default=0)


class DryProgram(Subject):
    """`function` runs the program on the inputs in a machine's outcome. `given` are real ones."""

    def __init__(
        self, function: Callable[[Machine], object], given: Sequence[Any], declared: Declarations
    ) -> None:
        super().__init__(declared)
        self._function, self._given = function, given
        self.most_ops = math.inf
        self.readings: dict[Hashable, Any] = {}
        """What each call such as `item()` returns on the given inputs. A fake has no answer."""

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        self._function(machine)
        return {}

    def new_machine(self, conditions: Conditions, outcome: Outcome) -> Machine:
        return _ReadingMachine(self, outcome)

    def launches(self, inputs: Sequence[Any]) -> list[DryLaunch]:
        """The distinct launches under every autotune config. Raises what the program raises."""
        with random_state_kept(), kernels.cpu_triton(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about fakes that the user never made.
            try:
                return self._launches(inputs)
            except Exception:
                if self.readings or self.run(self._given, Conditions()).error or not self.readings:
                    raise
            return self._launches(inputs)

    def _launches(self, inputs: Sequence[Any]) -> list[DryLaunch]:
        gradients = torch.is_grad_enabled()
        with (
            self.footprint.kept(),
            configs_chosen(_after_the_others),
            launches_diverted() as calls,
            faking(static_fake_mode()),
            torch.set_grad_enabled(gradients),
        ):
            fakes = [_fake(value) for value in inputs]
            self._function(machine := _DryMachine(self, Outcome(fakes)))
        # A loop in Python over a size would never end.
        self.most_ops = min(self.most_ops, 10 * machine.ops + 200)
        positions = {storage_id(fake): i for i, fake in enumerate(fakes) if is_strided(fake)}
        launches = (_without_fakes(call, positions) for call in calls)
        return list({launch.key: launch for launch in launches}.values())


def _after_the_others(launch: TunedLaunch) -> Iterator[Any]:
    for config in launch.configs[1:]:
        launch.launch_under(config)
    yield launch.configs[0]


def _fake(value: Any) -> Any:
    if not isinstance(value, Resized):
        return value
    tensor, (sizes, strides, _) = value.tensor, value.layout
    device = "cpu" if tensor.is_meta else tensor.device
    fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=device)
    return fake.requires_grad_(tensor.requires_grad)


def _without_fakes(call: kernels.KernelCall, positions: Mapping[int, int]) -> DryLaunch:
    def meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    storages = {name: storage_id(tensor) for name, tensor in call.tensors.items()}
    with no_dispatch_modes():
        arguments = pytree.tree_map_only(Tensor, meta, call.arguments)
    inputs = {name: positions[key] for name, key in storages.items() if key in positions}
    return DryLaunch(replace(call, arguments=arguments), inputs)


class _ProgramMachine(Machine):
    def __init__(self, program: DryProgram, outcome: Outcome) -> None:
        super().__init__(Conditions(), outcome, program.declarations, {}, None, program.footprint)
        self._program = program

    def _reading(self, op: Any) -> Hashable:
        """Where an op that gives Python a value of a tensor is called. None for any other op."""
        if not is_operator(op) or torch.Tag.data_dependent_output not in op.tags:
            return None
        frames = (f for f, _ in walk_stack(sys._getframe()) if is_users_file(f.f_code.co_filename))
        is_in_graph = self.outcome.node is not None and not self._depth
        caller = None if is_in_graph else next(frames, None)
        return self.outcome.node, caller and (caller.f_code, caller.f_lasti)


class _ReadingMachine(_ProgramMachine):
    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().call(op, args, kwargs)
        if place := self._reading(op):
            self._program.readings.setdefault(place, result)
        return result


class _DryMachine(_ProgramMachine):
    """A custom op's fake launches nothing, so the body of an op that launches kernels runs."""

    def __init__(self, program: DryProgram, outcome: Outcome) -> None:
        super().__init__(program, outcome)
        self.ops = 0
        self._opened: set[Hashable] = set()

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.ops += 1
        if self.ops > self._program.most_ops:
            raise Undecidable("the number of ops grows with that size")
        if (place := self._reading(op)) in self._program.readings:
            return self._program.readings[place]
        if op is TRITON_MUTATION or op is raw_triton_launch:
            return dense_kernel(TRITON_MUTATION)(**kwargs)
        if op in FUNCTIONAL_WRAPPERS:
            with self:
                return dense_kernel(op)(*args, **kwargs)
        is_nested = self._depth and is_custom(op) and is_written_in_python(op)
        if op not in LAUNCHING_OPS and not (is_nested and not is_collective(op)):
            return op(*args, **kwargs)
        if (key := (op, frozen_layouts((args, kwargs)))) in self._opened:  # as in each layer
            return op(*args, **kwargs)
        self._opened.add(key)
        device = next((t.device for t in tensors_in((args, kwargs))), torch.device("cpu"))
        with patched(self, "_depth", self._depth + 1), self:
            if reference := self.declarations.reference_for(op):
                return reference(*args, **kwargs)
            return call_kernel(op, device, args, kwargs)
