"""The prover's entry point: run both graphs symbolically, compare, and list the assumptions."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from vkpass.compat.core import HigherOrderOperator, OpOverload, OpOverloadPacket
from vkpass.compat.module_code import added_code
from vkpass.compat.shapes import expression_of
from vkpass.ops.declarations import Declarations
from vkpass.prover.boundary import Constants, Inputs, symbolic_scalars, traced_inputs
from vkpass.prover.dispatch import dispatch
from vkpass.prover.guards import Hints, changed_bounds, holds, sizes_that_break
from vkpass.prover.inference import Inference
from vkpass.prover.machine import Machine, Session
from vkpass.prover.memory import Memory
from vkpass.prover.observables import Observables, compare, observe
from vkpass.prover.regions import opaque_region
from vkpass.prover.sizes import SYMBOLIC, Sizes
from vkpass.prover.values import Invalid, Refusal
from vkpass.results import brief

_NO_DECLARATIONS = Declarations()
_MOST_LISTED = 12
_MOST_OTHER_SIZES = 3  # A `split` has one case for each number of chunks.
_MOST_CASES = 64


@dataclass(frozen=True)
class Proof:
    """The result of `prove`. A missing proof does not show that the pass is wrong."""

    proved: bool
    assumptions: list[str] = field(default_factory=list)
    reason: str | None = None
    """Why there is no proof."""
    node: str | None = None
    """Where the proof fails: a node of the graph that `reason` names, or else of `after`."""
    holds_as_traced: bool = False
    """True if the proof holds for the traced sizes and strides, but fails for other ones."""


def prove(
    before: GraphModule | Graph,
    after: GraphModule | Graph,
    *,
    inputs: Sequence[Any] | None = None,
    donated: Collection[int] = frozenset(),
    declarations: Declarations = _NO_DECLARATIONS,
    exact: bool = False,
    guards_are_checked: bool = False,
) -> Proof:
    """Try to show that `after` behaves as `before` does, whatever values the inputs hold.

    `inputs` are example values, which show what memory the inputs share. `donated` holds the
    positions of those that may be overwritten or returned. With `exact`, every op must also see
    the same strides. Unless `guards_are_checked`, the proof may not rest on the guards that tracing
    made. No kernel is run, and neither graph nor its ShapeEnv is changed.
    """
    assumptions = None
    try:
        _refuse_behaviour_outside_nodes(before, after)
        begin = functools.partial(_Attempt, before, inputs, donated, declarations, exact)
        attempt = begin()
        assumptions = attempt.assumptions_for(after)
        if attempt.session.strides_disagree:
            begin(kernel_strides=True).confirm(after, "with the strides that the kernels give")
        if attempt.symbols and not guards_are_checked:
            _confirm_beyond_guards(attempt, begin, after)
        return Proof(True, assumptions)
    except Refusal as refusal:
        as_traced = assumptions is not None
        return Proof(False, reason=str(refusal), node=refusal.node, holds_as_traced=as_traced)
    except Exception as error:  # a graph can hold anything
        return Proof(False, reason=f"the prover cannot follow these graphs: {brief(error)}")


def _graph_of(program: GraphModule | Graph) -> Graph:
    return program if isinstance(program, Graph) else program.graph


def _refuse_behaviour_outside_nodes(*programs: GraphModule | Graph) -> None:
    autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    for program in programs:
        code = added_code(program) if isinstance(program, GraphModule) else ()
        # The code generators of FX itself only pack and unpack arguments.
        if any(getattr(each, "__module__", None) != Graph.__module__ for each in code):
            raise Refusal("the module runs hooks or other code besides its graph")
        # Tracing has applied autocast to any later graph, and torch functions are lowered under it.
        for node in _graph_of(program).nodes if autocast else ():
            target = node.target
            is_op = isinstance(target, OpOverload | OpOverloadPacket | HigherOrderOperator)
            if is_op and "example_value" in node.meta:
                raise Refusal(f"what autocast makes of {target} is not modelled")


def _confirm_beyond_guards(
    first: "_Attempt", begin: Callable[..., "_Attempt"], after: GraphModule | Graph
) -> None:
    """Repeat the proof at sizes that break a guard.

    Each attempt covers all sizes that satisfy its own guards, and may find further guards.
    """
    symbols = {s for scalar in first.symbols for s in expression_of(scalar).free_symbols}
    symbols = {s for s in symbols if s.is_integer and s in first.sizes.shapes.hints}
    split = first.session.split_symbols
    pending, covered = [first.sizes.shapes], [first.sizes.shapes.case(symbols)]
    for shapes in pending:
        for hints in sizes_that_break(shapes.case(symbols), shapes.hints, symbols, split):
            if any(all(holds(guard, hints) for guard in guards) for guards in covered):
                continue
            counts_chunks = any(hints[s] != shapes.hints[s] for s in symbols.intersection(split))
            if counts_chunks and shapes is not pending[0] and len(covered) > _MOST_OTHER_SIZES:
                if changed := changed_bounds(_graph_of(first.before), _graph_of(after)):
                    raise Refusal(f"a bound at {max(changed)} has changed, in a graph that splits")
                continue
            if len(covered) > _MOST_CASES:
                raise Refusal(f"the guards divide the sizes into more than {_MOST_CASES} cases")
            attempt = begin(hints=hints)
            sizes = _listed({f"{symbol} = {hints[symbol]}" for symbol in symbols})
            case = f"with {sizes}, where a guard of the trace fails"
            try:
                runs = attempt.confirm(after, case)
            except Refusal:
                # If an op fixed a symbol during the run, earlier layouts are stale, so start again.
                if not (pins := attempt.sizes.shapes.pins(symbols)):
                    raise
                attempt = begin(hints=hints, pins=pins)
                runs = attempt.confirm(after, case)
            if runs:
                pending.append(attempt.sizes.shapes)
            covered.append(attempt.sizes.shapes.case(symbols))


class _Attempt:
    def __init__(
        self,
        before: GraphModule | Graph,
        examples: Sequence[Any] | None,
        donated: Collection[int],
        declarations: Declarations,
        exact: bool,
        hints: Hints | None = None,
        kernel_strides: bool = False,
        pins: Sequence[Any] = (),
    ) -> None:
        self.before, self.donated = before, donated
        self.placeholders = _graph_of(before).find_nodes(op="placeholder")
        self.names = [node.name for node in self.placeholders]
        self.traced = traced_inputs(self.placeholders, examples)
        self.symbols = symbolic_scalars(self.traced)
        self.sizes = sizes = Sizes(next(iter(self.symbols), None), hints)
        for equation in pins:
            sizes.shapes.pin(equation)
        self.session = Session(
            Memory(sizes), Inference(sizes), declarations, exact, dispatch, (opaque_region,)
        )
        self.session.kernel_strides = kernel_strides
        self.inputs = Inputs(self.session, self.traced, examples)
        self._original_runs = False

    def confirm(self, after: GraphModule | Graph, case: str) -> bool:
        """Raise `Refusal` if this case has no proof. Return False if the original raises in it."""
        try:
            self.assumptions_for(after)
        except Refusal as refusal:
            if isinstance(refusal, Invalid) and not self._original_runs:
                return False
            refusal.args = (f"{case}, {refusal}",)
            raise
        return True

    def assumptions_for(self, after: GraphModule | Graph) -> list[str]:
        """Prove equivalence and return the assumptions, or raise `Refusal`."""
        for constants_by_name in (False, True):
            old = self._run(self.before, "before", constants_by_name)
            conditions, self._original_runs = self.sizes.conditions(), True
            new = self._run(after, "after", constants_by_name)
            if added := set(self.sizes.conditions()).difference(conditions):
                needed = _listed(set(map(str, added)))
                raise Refusal(f"after the pass, the graph holds only for sizes with {needed}")
            if not (old.writes_constants or new.writes_constants):
                break
        self._check_gradients(old.machine, new.machine)
        refined = compare(old, new)
        return self._assumptions(conditions, refined, old.machine, new.machine)

    def _run(self, program: GraphModule | Graph, when: str, constants_by_name: bool) -> Observables:
        constants = Constants(self.session, self.inputs, constants_by_name)
        machine, values = Machine(self.session, constants.load), self.inputs.make()
        self.session.memory.log.clear()
        try:
            returned = machine.run(program, values)
            return observe(
                machine, returned, self.inputs, values, self.names, self.donated, constants
            )
        except Refusal as refusal:
            place = f"at {refusal.node} in" if refusal.node else "in"
            refusal.args = (f"{place} the graph {when} the pass, {refusal}",)
            raise

    def _check_gradients(self, *machines: Machine) -> None:
        """Refuse a pre-grad graph that autograd may treat differently although its values agree."""
        if any("val" in node.meta for node in self.placeholders):
            return
        if not any(getattr(value, "requires_grad", False) for value in self.traced):
            return
        outputs = _graph_of(self.before).output_node().all_input_nodes
        examples = [node.meta.get("example_value") for node in outputs]
        tracked = any(each is None or getattr(each, "requires_grad", False) for each in examples)
        if any(machine.detaches for machine in machines) and (tracked or torch.is_grad_enabled()):
            raise Refusal("the graph is yet to be differentiated, and detaches a tensor")
        if self.session.memory.written and tracked:
            raise Refusal("the graph is yet to be differentiated, and writes to a tensor")

    def _assumptions(
        self, conditions: list[Any], refined: bool, before: Machine, after: Machine
    ) -> list[str]:
        shared = [" and ".join(self.names[i] for i in g) for g in self.inputs.groups if len(g) > 1]
        sharing = f"share memory only as {'; '.join(shared)} do" if shared else "share no memory"
        lines = [f"the inputs have the traced strides and offsets, and {sharing}"]
        if conditions:
            lines.append(f"dynamic sizes satisfy {_listed(set(map(str, conditions)))}")
        if self.symbols:
            lines.append("dynamic sizes stay in the ranges that they were traced with")
        fixed = {
            node.name
            for node, value in zip(self.placeholders, self.traced, strict=True)
            if node.users and not isinstance(value, (torch.Tensor, *SYMBOLIC))
        }
        if fixed:
            lines.append(f"these inputs keep their example values: {_listed(fixed)}")
        if self.donated:
            donated = _listed({self.names[i] for i in self.donated})
            lines.append(f"nothing reads these donated inputs after the call: {donated}")
        if not self.session.exact:
            lines.append("rounding inside an op may change with the strides of its operands")
        if refined:
            lines.append("memory that was uninitialised before the pass may hold anything")
        if len(after.calls) < len(before.calls):
            lines.append("the calls that the pass removed would not have raised")
        relied_on = self.session.relied_on.items()
        return lines + [f"{what}: {', '.join(sorted(names))}" for what, names in relied_on]


def _listed(items: set[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(sorted(items)[:_MOST_LISTED]) + more
