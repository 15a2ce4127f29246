"""One call of a Dynamo graph, and how another form of that graph is compared with it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from vkpass.capture.invocation import differentiable, gradients, label_outputs
from vkpass.compat.core import storage_id
from vkpass.compat.tracing import write_count
from vkpass.compat.whole_compile import checking, contexts_closed, kernel_names
from vkpass.judging.budgeting import confirmed, has_small_tensors, is_cleared, with_aliases
from vkpass.numeric.harness import examine
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.interpreter import Interpreter, Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.screening import screen, sketch_of
from vkpass.numeric.settings import Settings
from vkpass.results import Finding, Kind, Label, Results, Role, Step, Verdict, not_checked
from vkpass.values.example import Example
from vkpass.values.seeds import random_state_kept
from vkpass.values.tensors import is_strided, tensors_in
from vkpass.watching.graphs import WatchedGraph, under_autocast
from vkpass.watching.held import backed_by
from vkpass.watching.replaying import (
    DrawLog,
    Drawn,
    Replay,
    SeededAttention,
    draws_of,
    generator_states,
)

Form = GraphModule | Callable[..., Any]
"""A Dynamo graph, or something that was made from it and takes the same inputs."""

_DRAWN = "Inductor draws other random numbers, so these values were not compared: "


@dataclass
class Call:
    """The inputs and the modes of a real call."""

    example: Example
    written: set[int]
    settings: Settings
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    differentiate: bool = False
    has_custom_ops: bool = False
    is_random: bool = False
    intermediates: frozenset[int] = frozenset()
    """The inputs that are no leaves, so that they may be written under autograd."""
    held: Sequence[Tensor] = ()
    """The user's tensors that compiled code uses in place of the last inputs."""
    drawn: set[Label] = field(default_factory=set)
    """The results that depend on a random draw. Only their shapes and dtypes are compared."""
    replayed: Drawn | None = None
    """The draws of the compiled code that a graph repeats when it runs."""

    def repeating_draws(self, compiled: Form, forward: WatchedGraph) -> "Call":
        """Run `compiled` once, and keep what the code of `forward` draws."""
        found, module = Drawn(), forward.recorder.latest
        assert module is not None

        is_cpp = any(name.startswith("cpp") for name in kernel_names(forward.code))

        def reading(run: Callable[..., Any], values: list[Any]) -> Any:
            with SeededAttention() as seen:
                outputs = run(values)
            seeds = seen.seeds[0] if is_cpp and len(seen.seeds) == 1 else []
            found.draws, found.attention = draws_of(module, outputs, seeds), seen.calls
            return outputs

        with checking(lambda code, run: partial(reading, run) if code is forward else run):
            program = _Program(replace(self, differentiate=False), compiled)
            program.run(self.example.values, self._conditions())
        return replace(self, replayed=found) if found.draws or found.attention else self

    def draws_alike(self, *forms: Form) -> bool:
        """Run each form once, to learn whether they all draw the same random numbers."""
        logs = [DrawLog() for _ in forms]
        for form, log in zip(forms, logs, strict=True):
            with log:
                _Program(self, form, sketches=True).run(self.example.values, self._conditions())
        return all(log.entries and log.entries == logs[0].entries for log in logs)

    def leaving_out_draws(self, module: GraphModule) -> "Call":
        """Run `module` once, to learn which results and written inputs depend on a draw."""
        taint, program = _Taint(), _Program(self, module, sketches=True)
        outcome = program.run(self.example.values, self._conditions(), taint)
        if outcome.error and self.replayed:
            return replace(self, replayed=None).leaving_out_draws(module)
        inputs = {i for i, value in enumerate(outcome.inputs) if taint.holds(value)} & self.written
        drawn = {label for label, value in outcome.outputs.items() if taint.holds(value)}
        drawn |= {Label(Role.UPDATED, self.example.names[i]) for i in inputs}
        if drawn or program.drew_in_backward:
            drawn |= {label for label in outcome.outputs if label.role is Role.GRADIENT}
        example = replace(self.example, donated=self.example.donated | inputs)
        return replace(self, example=example, drawn=drawn)

    def compare(
        self, name: str, reference: GraphModule, candidate: Form, *, blames: bool = False
    ) -> Step:
        """Large inputs are screened first, with no copy of the weights.

        A comparison that only `blames` a stage for a known fault needs no more than that.
        """
        example, settings = self.example, self.settings.with_trials([TrialKind.GIVEN])

        def in_full() -> Step:
            subjects = _Program(self, reference), _Program(self, candidate)
            evidence = examine(*subjects, example, settings)
            step = Step(name, Verdict.TESTED, runs=evidence.runs, device=evidence.device)
            step.add(*map(unless_raised, evidence.findings))
            return step

        if has_small_tensors(reference, example, settings.budget):
            step = in_full()
        else:
            sides = (_Program(self, form, sketches=True) for form in (reference, candidate))
            seen = screen(next(sides), next(sides), example, settings, self._conditions())
            step = Step(name, Verdict.TESTED, runs=[TrialKind.GIVEN.value])
            if blames and seen and seen.gross:
                settings = replace(settings, budget=replace(settings.budget, confirm_bytes=0))
            if not is_cleared(seen, settings, layouts=True):
                step = replace(confirmed(seen, example, settings, in_full), name=name)
        if self.drawn:
            labels = sorted(map(str, self.drawn), key=lambda text: (len(text), text))
            more = f" and {len(labels) - 3} more" * (len(labels) > 3)
            step.add(Finding(Kind.NOT_CHECKED, _DRAWN + ", ".join(labels[:3]) + more, None))
        return step

    def _conditions(self) -> Conditions:
        values, weights = self.example.values, self.example.weights
        copied = with_aliases(values, self.written | (set(range(len(values))) - weights))
        return Conditions(self.settings.seed, shared=frozenset(range(len(values))) - copied)

    def modes(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(contexts_closed())
        stack.enter_context(under_autocast(self.autocast))
        stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        return stack


def unless_raised(finding: Finding) -> Finding:
    """The user's own call did not raise, so an exception comes from how vkpass ran the code."""
    if finding.kind != Kind.EXCEPTION:
        return finding
    return not_checked(f"the compiled code could not be run again: {finding.message}")


class _Program(Subject):
    def __init__(self, call: Call, form: Form, *, sketches: bool = False) -> None:
        """With `sketches`, the gradients are summed up at once, as they are as large as a model."""
        super().__init__(call.settings.declarations)
        self._call, self._form, self._sketches = call, form, sketches
        self.can_widen = isinstance(form, GraphModule)
        self.runs_python = call.has_custom_ops
        self.drew_in_backward = False

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        call, form, leaves = self._call, self._form, self.inputs(machine)
        # Through the machine, a custom op has its state put back and its reference applied.
        observed = machine if self.can_widen or call.has_custom_ops else nullcontext()
        held = () if self.can_widen else call.held
        count = len(leaves) - len(held)
        with random_state_kept(), backed_by(held, leaves[count:]):
            leaves = [*leaves[:count], *held]
            with call.modes(), self._draws():
                computed = {i: intermediate(leaves[i]) for i in call.intermediates if i < count}
                inputs = [computed.get(i, leaf) for i, leaf in enumerate(leaves[:count])]
                if isinstance(form, GraphModule):
                    results = label_outputs(list(Interpreter(machine, observer).run(form, inputs)))
                else:
                    with observed:
                        results = label_outputs(list(form(*inputs)))
            if call.differentiate:
                states = generator_states()
                with observed, torch.autograd.set_multithreading_enabled(False):
                    results |= _gradients({**results, **computed}, leaves, call)
                self.drew_in_backward = generator_states() != states
        for label, value in results.items():
            if label in call.drawn:
                results[label] = _blank(value)
            if self._sketches and label.role is Role.GRADIENT:
                results[label] = None if label in call.drawn else sketch_of(value)
        return results

    def _draws(self) -> AbstractContextManager[Any]:
        drawn = self._call.replayed
        if drawn and isinstance(self._form, GraphModule):
            return Replay(drawn)
        return SeededAttention() if drawn and drawn.attention else nullcontext()


def _gradients(results: Mapping[Any, Any], inputs: Sequence[Any], call: Call) -> Results:
    """An input that no result depends on gets None in eager mode, and may get zeros if compiled."""
    if not differentiable(results.values()):
        return {}
    names = call.example.names
    found = gradients(results, inputs, names)
    for name, value in zip(names, inputs, strict=True):
        if isinstance(value, Tensor) and value.requires_grad:
            found.setdefault(Label(Role.GRADIENT, name), _blank(value))
    return dict(sorted(found.items(), key=lambda item: item[0].path))


class _Intermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def intermediate(leaf: Tensor) -> Tensor:
    """The same memory, as the result of an op. Unlike a leaf or its views, it may be written."""
    with torch.enable_grad():
        return _Intermediate.apply(leaf)


def _blank(value: Any) -> Any:
    return value.new_zeros(()).expand(value.shape) if isinstance(value, Tensor) else None


class _Taint:
    """An observer that follows random draws through nodes and the memory that they write."""

    def __init__(self) -> None:
        self._nodes: set[Node] = set()
        self._storages: dict[int, Any] = {}

    def holds(self, value: Any) -> bool:
        return any(is_strided(t) and storage_id(t) in self._storages for t in tensors_in(value))

    def __call__(self, node: Node, evaluate: Callable[[], Any], values: dict[Node, Any]) -> Any:
        given = tensors_in([values[operand] for operand in node.all_input_nodes])
        operands = [tensor for tensor in given if is_strided(tensor)]
        counts = [write_count(tensor) for tensor in operands]
        states, value = generator_states(), evaluate()
        drew = generator_states() != states
        depends = drew or self.holds(operands) or not self._nodes.isdisjoint(node.all_input_nodes)
        if depends and node.op != "output":
            self._nodes.add(node)
            written = [t for t, n in zip(operands, counts, strict=True) if write_count(t) != n]
            if "_norm" in str(node.target):  # it may write running statistics, and not count that
                written += [t for t in operands if t.dim() == 1 and not t.requires_grad]
            for tensor in filter(is_strided, (*tensors_in(value), *written)):
                self._storages[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())
        return value
