"""Operators that the prover treats as unknown functions: their inputs and their ordering."""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.compat.operators import has_registered_effect
from vkpass.ops import effects
from vkpass.ops.ordering import may_communicate
from vkpass.prover import traits
from vkpass.prover.inference import Inferred, Result
from vkpass.prover.machine import Machine, OpaqueCall, Stream
from vkpass.prover.sites import CallSite, Plan, view_of
from vkpass.prover.sizes import SYMBOLIC
from vkpass.prover.terms import Term
from vkpass.prover.values import PLAIN, Invalid, Refusal, Tensor, members, signature, substitute

TRUSTED_OPS = "these ops touch only their arguments' elements, as their schemas and fakes say"
COLLECTIVES = "every rank runs the same graph, and these collectives finish in program order"


def opaque_plan(machine: Machine, site: CallSite, inferred: Inferred) -> Plan:
    call = _describe(machine, site, inferred)
    inferred = _with_undeclared_alias(site, inferred)
    for result in members(inferred.results, Result):
        if result.operand is not None and not (result.is_operand and result.operand in call.writes):
            raise Refusal(f"{site.op} both computes and returns a view of an argument")
    scalars = members(inferred.results, (bool, int, float, complex, *SYMBOLIC))
    if scalars and (effects.is_custom(site.op) or not members(inferred.results, Result)):
        unbacked = all(isinstance(s, SYMBOLIC) and not s.node.has_hint() for s in scalars)
        if not (unbacked and inferred.data_dependent):
            raise Refusal(f"{site.op} returns a scalar that its fake may only have guessed")
    if site.name in traits.CHECKS:
        return _check(machine, site, call)

    def plan(machine: Machine, operands: list[Tensor]) -> Any:
        term = machine.perform(call, operands)
        results = inferred.results
        if inferred.data_dependent:  # each distinct call gets symbols of its own
            memo = machine.session.memo
            if term not in memo:
                memo[term] = site.infer(machine).results
            results = memo[term]
        elif site.name in traits.NEVER_RAISE:
            del machine.calls[machine.memory.branch, term]
        return materialise(machine, results, term, operands)

    return plan


def _with_undeclared_alias(site: CallSite, inferred: Inferred) -> Inferred:
    """An op such as `wait_tensor` returns the operand that it writes, whatever its fake returns."""
    names = effects.undeclared_aliases(site.op, site.bound)
    aliased = [i for name in names for i in site.positions[name]]
    if not aliased:
        return inferred
    if len(aliased) > 1 or aliased != site.written() or type(inferred.results) is not Result:
        raise Refusal(f"{site.op} may return memory of an argument, which its schema does not say")
    layout = site.operands[aliased[0]].layout
    return Inferred(Result(layout, 0, aliased[0], is_operand=True), {}, False)


def _check(machine: Machine, site: CallSite, call: OpaqueCall) -> Plan:
    """A run-time check stays in the graph, and what it checks is known from there on."""
    condition = site.bound["self"] if site.name == "aten::_assert_scalar" else None
    if condition is True:
        return lambda machine, operands: None
    if isinstance(condition, torch.SymBool) and not machine.memory.branch:
        try:
            machine.sizes.assume(condition)
        except RuntimeError:
            raise Invalid(f"the check {condition} fails") from None

    def plan(machine: Machine, operands: list[Tensor]) -> None:
        machine.perform(call, operands)

    return plan


def materialise(machine: Machine, results: Any, term: Term, operands: Sequence[Tensor]) -> Any:
    """The tensors that the call `term` returns."""
    memory, numbers = machine.memory, count()

    def tensor(result: Result) -> Tensor:
        if result.operand is not None:
            return view_of(operands[result.operand], result)
        length = memory.place(result.layout).count
        value = memory.terms.apply(("result", next(numbers)), (term,), length)
        return memory.holding(result.layout, value, result.offset)

    return substitute(results, Result, tensor)


def _describe(machine: Machine, site: CallSite, inferred: Inferred) -> OpaqueCall:
    session, op, writes = machine.session, site.op, site.written()
    custom, random = effects.is_custom(op), site.draws_random()
    reads = range(site.name in traits.IGNORE_FIRST_VALUES, len(site.operands))
    sees_strides = session.exact or not traits.ignores_strides(op)
    sees_strides |= random and (len(reads) > 0 or len(writes) > 0)

    def seen(tensor: Tensor) -> Hashable:
        return session.number(tensor.layout.physical() if sees_strides else tensor.layout.logical())

    constants = signature(substitute(site.bound, Tensor, lambda t: ("tensor", seen(t))), [])
    # A generator fills its result in memory order.
    filled = [r.layout.physical() for r in members(inferred.results, Result) if random]
    foreign = custom and not effects.is_torch_collective(op)
    if custom:
        session.rely_on(TRUSTED_OPS if foreign else COLLECTIVES, str(op))
    return OpaqueCall(
        name=str(op),
        head=session.number((op, constants, *filled)),
        reads=reads,
        writes=writes,
        sees_offsets=foreign or session.exact,
        advances=(Stream.RANDOM,) * random + _ordering(machine, site, inferred),
        foreign=foreign,
    )


def _ordering(machine: Machine, site: CallSite, inferred: Inferred) -> tuple[Stream, ...]:
    op = site.op
    if site.name in traits.CHECKS:
        return (Stream.CHECKS,)
    if may_communicate(op) or machine.session.declarations.is_stateful(op):
        return (Stream.ORDERED,)
    outputs = [site.operands[i].layout for i in site.written()]
    outputs += [result.layout for result in members(inferred.results, Result)]
    # An op whose outputs are all empty is called for a side effect, which custom ops may observe.
    silent = all(0 in layout.shape for layout in outputs) and not inferred.data_dependent
    holds_state = any(_is_handle(value) for value in site.bound.values())
    if holds_state or has_registered_effect(op):
        return (Stream.ORDERED, Stream.HIDDEN)
    if silent and (effects.is_custom(op) or not schema_of(op).returns):
        return (Stream.ORDERED, Stream.HIDDEN)
    return ()


def _is_handle(value: Any) -> bool:
    """True for an argument such as a torchbind object, which an op can keep state in."""
    if isinstance(value, list | tuple):
        return any(map(_is_handle, value))
    data = (Tensor, bool, float, complex, *SYMBOLIC, torch.Generator)
    return not (type(value) in PLAIN or isinstance(value, data))
