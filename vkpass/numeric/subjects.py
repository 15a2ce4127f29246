"""The things that the harness runs: a graph, a Python call, or a whole captured model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass import kernels
from vkpass.capture.invocation import gradients, label_outputs
from vkpass.capture.stages import Capture
from vkpass.capture.tensors import NewStorage, cloned_storage, copy_values, tensors_in
from vkpass.numeric.conditions import Conditions, Outcome
from vkpass.numeric.interpreter import Interpreter, Observer
from vkpass.numeric.machine import Demoted, Machine
from vkpass.numeric.observers import RoundedConstants, StaleMetadata
from vkpass.numeric.seeds import (
    default_generators,
    random_state_kept,  # noqa: F401
    seed_generators,
)
from vkpass.numeric.widening import NotPromotable, widened_storage
from vkpass.ops.declarations import Declarations

_NOTHING_DECLARED = Declarations()


def fresh_copies(values: Sequence[Any], new_storage: NewStorage = cloned_storage) -> list[Any]:
    """Copies to run on. Stored addresses of the originals now point into the copies."""
    return _relocated_copies(values, new_storage)[0]


def _relocated_copies(values: Sequence[Any], new_storage: NewStorage) -> tuple[list[Any], Any]:
    copies = copy_values(values, new_storage)
    if not kernels.address_tables(values):
        return copies, None
    if any(a.dtype != b.dtype for a, b in zip(tensors_in(values), tensors_in(copies), strict=True)):
        raise NotPromotable("stored addresses tie the inputs to their dtypes")
    return copies, kernels.Relocation(values, copies).apply()


class Subject(ABC):
    """Call `run` inside `random_state_kept` and `kernels.cpu_triton`."""

    can_widen = True

    def __init__(self, declarations: Declarations = _NOTHING_DECLARED) -> None:
        self.declarations = declarations
        self._precisions: dict[Any, int] = {}
        self._earlier_results: dict[Any, Any] = {}

    @abstractmethod
    def execute(self, machine: Machine, observer: Observer | None) -> dict[str, Any]:
        """Run on `machine.outcome.inputs`, and return the results by label."""

    def run(
        self, values: Sequence[Any], conditions: Conditions, observer: Observer | None = None
    ) -> Outcome:
        """One run on copies of `values`. An exception becomes part of the outcome."""
        while True:
            outcome = Outcome([])
            try:
                storage = widened_storage if conditions.wide else cloned_storage
                copied = [None if i in conditions.shared else v for i, v in enumerate(values)]
                outcome.inputs, relocation = _relocated_copies(copied, storage)
                for position in conditions.shared:
                    outcome.inputs[position] = values[position]
                if relocation:
                    outcome.restore_addresses = relocation.restored
                if conditions.wide and not self.can_widen:
                    raise NotPromotable("a compiled model is tied to its dtypes")
                self._attempt(outcome, conditions, observer)
            except Demoted:
                continue
            except Exception as error:
                outcome.error = error
            return outcome

    def _attempt(self, outcome: Outcome, conditions: Conditions, observer: Observer | None) -> None:
        machine = Machine(
            conditions, outcome, self.declarations, self._precisions, self._earlier_results
        )
        seed_generators(conditions.seed)
        start = [generator.get_state() for generator in default_generators()]
        with kernels.reachable(outcome.inputs), kernels.around_launches(machine.watch_launch):
            results = self.execute(machine, observer)
        outcome.outputs = {
            label: value.detach() if isinstance(value, Tensor) else value
            for label, value in results.items()
        }
        outcome.random_state = [generator.get_state() for generator in default_generators()]
        outcome.drew_random = not all(map(torch.equal, start, outcome.random_state))


class GraphSubject(Subject):
    """A snapshot. With `differentiate`, the gradients of its inputs are results too."""

    def __init__(
        self,
        module: GraphModule,
        declarations: Declarations = _NOTHING_DECLARED,
        *,
        differentiate: bool = False,
    ) -> None:
        super().__init__(declarations)
        self.module, self.differentiate = module, differentiate

    def execute(self, machine: Machine, observer: Observer | None) -> dict[str, Any]:
        conditions, inputs = machine.conditions, machine.outcome.inputs
        if observer is None and conditions.round_constants:
            observer = RoundedConstants()
        elif observer is None and conditions.audit:
            observer = StaleMetadata(machine.outcome.stale)
        with torch.set_grad_enabled(self.differentiate), _autocast_kept():
            interpreter = Interpreter(machine, observer)
            results = label_outputs(interpreter.run(self.module, inputs))
            interpreter.note_constants(self.module)
            if self.differentiate:
                names = [node.name for node in self.module.graph.find_nodes(op="placeholder")]
                with machine, torch.autograd.set_multithreading_enabled(False):
                    results.update(gradients(results, inputs, names))
        return results


@contextmanager
def _autocast_kept() -> Iterator[None]:
    """A pre-grad graph switches autocast itself, and may raise before it switches back."""
    enabled = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        yield
    finally:
        for device, was_enabled in enabled.items():
            torch.set_autocast_enabled(device, was_enabled)


class CallSubject(Subject):
    """A function from the flat inputs to labelled results, such as `Invocation.call`."""

    def __init__(
        self,
        function: Callable[[Sequence[Any]], dict[str, Any]],
        declarations: Declarations = _NOTHING_DECLARED,
    ) -> None:
        super().__init__(declarations)
        self._function = function

    def execute(self, machine: Machine, observer: Observer | None) -> dict[str, Any]:
        with machine, torch.autograd.set_multithreading_enabled(False):
            return self._function(machine.outcome.inputs)


class CapturedSubject(Subject):
    """A whole model, with its graphs as the first pass got them or as the last left them."""

    can_widen = False

    def __init__(self, capture: Capture, declarations: Declarations, *, final: bool) -> None:
        super().__init__(declarations)
        self._capture, self._final = capture, final

    def execute(self, machine: Machine, observer: Observer | None) -> dict[str, Any]:
        run = Interpreter(machine, observer).run
        return self._capture.run(machine.outcome.inputs, run, final=self._final)


@dataclass(frozen=True)
class PlainRuntime:
    """What capture needs in order to run graphs."""

    declarations: Declarations

    def copy(self, values: Sequence[Any]) -> list[Any]:
        return fresh_copies(values)

    def execute(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        outcome = Outcome(list(tensors_in(inputs)))
        machine = Machine(Conditions(), outcome, self.declarations, {})
        return Interpreter(machine).run(module, inputs)
