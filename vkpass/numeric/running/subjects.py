"""The programs that the harness runs: a graph, a Python call, or a whole captured model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass import kernels
from vkpass.capture.capturing import Capture, ModelCall
from vkpass.capture.invocation import gradients, label_outputs
from vkpass.compat.core import no_dispatch_modes, storage_id
from vkpass.numeric.running.conditions import Conditions, Outcome
from vkpass.numeric.running.interpreter import Interpreter, Observer
from vkpass.numeric.running.machine import Demoted, Machine
from vkpass.numeric.running.observers import RoundedConstants, StaleMetadata
from vkpass.numeric.running.widening import NotPromotable, widen, widened_storage
from vkpass.ops.declarations import Declarations
from vkpass.ops.origin import is_users_module
from vkpass.results import Label, Results, Role
from vkpass.values.footprint import Footprint
from vkpass.values.seeds import default_generators, seed_generators
from vkpass.values.snapshot import OWN_CODE
from vkpass.values.tensors import (
    NewStorage,
    by_storage,
    cloned_storage,
    copy_autograd_flags,
    copy_values,
    is_strided,
    tensors_in,
    view_like,
    whole_storage,
)

_NOTHING_DECLARED = Declarations()


def fresh_copies(values: Sequence[Any], new_storage: NewStorage = cloned_storage) -> list[Any]:
    """Copies to run on. Stored addresses of the originals now point into the copies."""
    copies = copy_values(values, new_storage)
    _relocate(values, copies)
    return copies


def _relocate(values: Sequence[Any], copies: Sequence[Any]) -> kernels.Relocation | None:
    if not kernels.address_tables(values):
        return None
    if any(a.dtype != b.dtype for a, b in zip(tensors_in(values), tensors_in(copies), strict=True)):
        raise NotPromotable("stored addresses tie the inputs to their dtypes")
    return kernels.Relocation(values, copies).apply()


@dataclass(frozen=True)
class Setup:
    """How the values of a run reach a subject that has state."""

    count: int | None = None
    """The number of its own inputs. The values after those are state from outside."""
    homes: Mapping[int, Tensor] = field(default_factory=dict)
    """By position, the user's own tensor that a value is written into for the run."""
    second_call: Mapping[int, tuple[Tensor, Tensor]] | None = None
    """If set, call twice. By position, an input's usual value and its value in the second call."""


def _moved_alike(first: Tensor, usual: Tensor, second: Tensor) -> Tensor:
    """Perturb an input of the second call as `first` was perturbed, so that its ties break too."""
    first, usual, second = widen([first.detach(), usual.detach(), second.detach()])
    if second.element_size() == 1:  # this run keeps fp8, whose codes have no nearby values
        return second
    ratio = first / usual
    return second * torch.where(ratio.isfinite(), ratio, 1)


class Subject(ABC):
    """Call `run` inside `random_state_kept` and `kernels.cpu_triton`."""

    can_widen = True
    can_repeat = False
    """True if `execute` uses `calls`, and so can make a second call."""
    runs_python = True
    """True if it may keep state that no op shows."""
    setup = Setup()

    def __init__(self, declarations: Declarations = _NOTHING_DECLARED) -> None:
        self.declarations = declarations
        self.footprint = Footprint()
        self.footprint.include(declarations.state)
        self.stateful_ops: set[Any] = set()
        """The collectives and the ops declared stateful that it has called."""
        self._precisions: dict[Any, int] = {}
        self._earlier_results: dict[Any, Any] = {}

    @abstractmethod
    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        """Run on `self.inputs(machine)`, and return the results by label."""

    def inputs(self, machine: Machine) -> list[Any]:
        return machine.outcome.inputs[: self.setup.count]

    def layers(self) -> dict[str, torch.nn.Module]:
        """By path, the innermost modules that it calls, if it is no graph and they are known."""
        return {}

    def new_storage(self, conditions: Conditions) -> NewStorage:
        return widened_storage if conditions.wide else cloned_storage

    def new_machine(self, conditions: Conditions, outcome: Outcome) -> Machine:
        remembered = self._precisions, self._earlier_results, self.footprint
        return Machine(conditions, outcome, self.declarations, *remembered)

    def run(
        self, values: Sequence[Any], conditions: Conditions, observer: Observer | None = None
    ) -> Outcome:
        """One run on copies of `values`. An exception becomes part of the outcome."""
        is_repeat = False
        while True:
            outcome = Outcome([])
            try:
                if conditions.wide and not self.can_widen:
                    raise NotPromotable("a compiled model is tied to its dtypes")
                with self.footprint.kept():
                    self._give_inputs(outcome, values, conditions)
                    self._attempt(outcome, conditions, observer)
                    if self.footprint.missed_stores() and not is_repeat and observer is None:
                        is_repeat = True
                        continue
            except Demoted:
                continue
            except Exception as error:
                outcome.error = error
            return outcome

    def calls(self, call: Callable[[], Results], machine: Machine) -> Results:
        """The results of `call`. With a second call, also those of the first as they are then."""
        if self.setup.second_call is None:
            return call()
        inputs = machine.outcome.inputs
        with no_dispatch_modes():
            second = {i: _moved_alike(inputs[i], *v) for i, v in self.setup.second_call.items()}
        results = call()
        reused = by_storage(inputs[position] for position in self.setup.second_call)
        with no_dispatch_modes():
            held = {
                replace(label, first_call=True): value.detach().clone()
                if is_strided(value) and storage_id(value) in reused
                else value
                for label, value in results.items()
            }
            for position, value in second.items():
                inputs[position].detach().copy_(value)
        return {**held, **call()}

    def _give_inputs(self, outcome: Outcome, values: Sequence[Any], conditions: Conditions) -> None:
        uncopied = {position: values[position] for position in conditions.shared}
        for position, home in self.setup.homes.items():
            given = values[position]
            self.footprint.overwrite(home, given)
            flat = whole_storage(home, torch.uint8 if home.dtype == given.dtype else home.dtype)
            for other, value in enumerate(values):
                if is_strided(value) and storage_id(value) == storage_id(given):
                    uncopied.setdefault(other, copy_autograd_flags(view_like(flat, value), value))
            uncopied[position] = home
        copied = [None if position in uncopied else v for position, v in enumerate(values)]
        copies = copy_values(copied, self.new_storage(conditions))
        outcome.inputs = [uncopied.get(position, copy) for position, copy in enumerate(copies)]
        self.footprint.own(outcome.inputs)
        if relocation := _relocate(values, outcome.inputs):
            outcome.restore_addresses = relocation.restored

    def _attempt(self, outcome: Outcome, conditions: Conditions, observer: Observer | None) -> None:
        machine = self.new_machine(conditions, outcome)
        seed_generators(conditions.seed)
        start = [generator.get_state() for generator in default_generators()]
        with kernels.reachable(outcome.inputs), kernels.around_launches(machine.watch_launch):
            results = self.execute(machine, observer)
        stored = self.footprint.stored()
        left = iter(self.footprint.detached([*outcome.inputs, *results.values(), *stored.values()]))
        outcome.inputs = list(islice(left, len(outcome.inputs)))
        outcome.outputs = {label: _without_history(next(left)) for label in results}
        outcome.stored = {path: _without_history(next(left)) for path in stored}
        outcome.generator_states = self.footprint.generator_states()
        outcome.random_state = [generator.get_state() for generator in default_generators()]
        outcome.drew_random = not all(map(torch.equal, start, outcome.random_state))
        self.stateful_ops.update(op for op, _ in outcome.stateful_calls)


def _without_history(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class GraphSubject(Subject):
    """A graph. With `differentiate`, the gradients of its inputs are results too.

    A subgraph has `output_names`, which label its outputs in place of their positions.
    """

    can_repeat = True

    def __init__(
        self,
        module: GraphModule,
        declarations: Declarations = _NOTHING_DECLARED,
        *,
        differentiate: bool = False,
        output_names: Sequence[str] = (),
    ) -> None:
        super().__init__(declarations)
        self.module, self.differentiate = module, differentiate
        self._output_names = output_names
        self.runs_python = OWN_CODE in module.meta or any(map(_calls_python, module.graph.nodes))

    def labelled(self, returned: Any) -> Results:
        """What the graph returned, by label."""
        return {self._named(label): value for label, value in label_outputs(returned).items()}

    def _named(self, label: Label) -> Label:
        if not self._output_names or (position := label.output_position) is None:
            return label
        within = label.path.removeprefix(Label.output(position).path)
        return Label(Role.NODE, self._output_names[position] + within, position)

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        conditions, inputs = machine.conditions, self.inputs(machine)
        if observer is None and conditions.round_constants:
            observer = RoundedConstants()
        elif observer is None and conditions.audit:
            observer = StaleMetadata(machine.outcome.stale)
        interpreter = Interpreter(machine, observer)

        def call() -> Results:
            histories = [getattr(value, "grad_fn", None) for value in inputs]
            results = self.labelled(interpreter.run(self.module, inputs))
            interpreter.note_constants(self.module)
            if self.differentiate:
                names = [node.name for node in self.module.graph.find_nodes(op="placeholder")]
                written = {
                    name: value
                    for name, value, old in zip(names, inputs, histories, strict=True)
                    if getattr(value, "grad_fn", None) is not old
                }
                with machine, torch.autograd.set_multithreading_enabled(False):
                    results.update(gradients({**results, **written}, inputs, names))
            return results

        with torch.set_grad_enabled(self.differentiate), _autocast_kept():
            return self.calls(call, machine)


def _calls_python(node: Node) -> bool:
    """True for a submodule, and for a function or a callable object of the user's."""
    if node.op == "call_function":
        return is_users_module(getattr(node.target, "__module__", None))
    return node.op == "call_module"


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

    def __init__(self, function: ModelCall, declarations: Declarations = _NOTHING_DECLARED) -> None:
        super().__init__(declarations)
        self._function = function

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        with machine, torch.autograd.set_multithreading_enabled(False):
            return self._function(self.inputs(machine))


class CapturedSubject(Subject):
    """A whole model, with its graphs as the first pass got them or as the last left them."""

    can_widen = False

    def __init__(self, capture: Capture, declarations: Declarations, *, final: bool) -> None:
        super().__init__(declarations)
        self._capture, self._final = capture, final
        # Python code between two graphs is not observed, so reuse the state that capture found.
        self.footprint = capture.footprint
        self.footprint.is_traced = True

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        run = Interpreter(machine, observer).run
        return self._capture.run(self.inputs(machine), run, final=self._final)


@dataclass(frozen=True)
class PlainRuntime:
    """What capture needs in order to run graphs."""

    declarations: Declarations

    def copy(self, values: Sequence[Any]) -> list[Any]:
        return fresh_copies(values)

    def execute(self, module: GraphModule, inputs: Sequence[Any], footprint: Footprint) -> Any:
        outcome = Outcome(list(tensors_in(inputs)))
        machine = Machine(Conditions(), outcome, self.declarations, {}, footprint=footprint)
        return Interpreter(machine).run(module, inputs)

    def explore(self, call: ModelCall, values: Sequence[Any], footprint: Footprint) -> None:
        """Run a function once, so that `footprint` learns what it touches."""
        subject = CallSubject(call, self.declarations)
        subject.footprint = footprint
        subject.run(values, Conditions())
