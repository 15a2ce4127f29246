"""The general rule for an operator: a view, a copy, an allocation or an uninterpreted call.

Everything that follows from the op and the layouts of its operands is worked out once, as a plan.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.compat.inference import UNSAFE_VIEW, has_registered_effect
from vkpass.ops import effects
from vkpass.prover import traits, views
from vkpass.prover.inference import Inferred, Result
from vkpass.prover.machine import Call, Machine, Stream
from vkpass.prover.sizes import SYMBOLIC, divide, tidy
from vkpass.prover.terms import Term
from vkpass.prover.values import PLAIN, Refusal, Tensor, members, signature, substitute

aten = torch.ops.aten

Plan = Callable[[Machine, list[Tensor]], Any]

HONEST_OPS = "these ops touch only their arguments' elements, as their schemas and fakes say"
COLLECTIVES = "every rank runs the same graph, and these collectives finish in program order"


def call_operator(machine: Machine, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    op = aten.view.default if op is UNSAFE_VIEW else op  # its schema hides that it is a view
    rule = _checked_rule(op, len(args), tuple(kwargs))
    bound = effects.bind(op, args, kwargs)
    if rule and (value := rule(machine, *bound.values())) is not NotImplemented:
        return value
    operands: list[Tensor] = []
    key = (op, *[signature(value, operands) for value in bound.values()])
    plan = machine.session.memo.get(key)
    if plan is None:
        plan = machine.session.memo[key] = _plan(machine, _Site(op, bound))
    return plan(machine, operands)


@cache
def _checked_rule(op: Any, given: int, keywords: tuple[str, ...]) -> Callable[..., Any] | None:
    """The op's own rule, if it has one. Refuses a call that does not fit the schema."""
    arguments = schema_of(op).arguments
    left = arguments[given:]
    if (
        given > sum(not argument.kwarg_only for argument in arguments)
        or not set(keywords) <= {argument.name for argument in left}
        or any(a.name not in keywords and not a.has_default_value() for a in left)
    ):
        raise Refusal(f"its arguments do not fit {schema_of(op)}")
    rule, name = views.RULES.get(str(op)), traits.name_of(op)
    if name in traits.UNMODELLED or ("as_strided" in name and not (rule or traits.viewed_by(op))):
        raise Refusal(f"{op} changes or inspects a storage in a way that is not modelled")
    return rule


@dataclass
class _Site:
    """One call of an op, standing for all calls with the same layouts and constants."""

    op: Any
    bound: dict[str, Any]

    def __post_init__(self) -> None:
        self.name = traits.name_of(self.op)
        self.bound = substitute(self.bound, Tensor, copy)  # an op such as `t_` changes a Tensor
        self.operands: list[Tensor] = members(self.bound, Tensor)
        numbers = count()
        self.positions = {
            name: [next(numbers) for _ in members(value, Tensor)]
            for name, value in self.bound.items()
        }

    def infer(self, machine: Machine) -> Inferred:
        if not schema_of(self.op).returns and effects.is_custom(self.op):
            return Inferred(None, {}, False)  # it needs no fake
        # With a twin this only checks that the call is legal: the twin's call adds the guards.
        guarded = traits.functional_twin(self.op) is None
        return machine.session.inference.infer_operator(self.op, self.bound, guarded)

    def written(self) -> list[int]:
        if self.name in traits.WAITS:
            return [0]
        if not schema_of(self.op).is_mutable and self.bound.get("training") is False:
            return []  # batch norm, whose undeclared writes happen only in training
        names = effects.written_arguments(self.op)
        if self.name in traits.UPDATE_STATISTICS and not names:
            names = ("running_mean", "running_var")
        return [i for name in names for i in self.positions[name]]

    def draws_random(self) -> bool:
        return self.name in traits.UNTAGGED_RANDOM or effects.draws_random(self.op, (), self.bound)


def _plan(machine: Machine, site: _Site) -> Plan:
    if view := traits.viewed_by(site.op):
        return _view_copy(site, view)
    inferred = site.infer(machine)
    results: list[Result] = members(inferred.results, Result)
    if site.name in traits.RELAYOUTS:
        return _relayout(inferred)
    if inferred.relaid or torch.Tag.inplace_view in site.op.tags:
        raise Refusal(f"{site.op} changes the shape or strides of an argument")
    if site.name == "aten::_assert_tensor_metadata":
        return lambda machine, operands: None  # inference has just made the check
    if site.op in effects.ALLOCATORS:
        return lambda machine, operands: machine.memory.allocate(results[0].layout)
    builtin = not effects.is_custom(site.op) and not machine.session.declarations.is_stateful(
        site.op
    )
    if builtin and results and not site.written() and not site.draws_random():
        if all(result.operand is not None for result in results):
            if inferred.data_dependent:
                raise Refusal("the layout of this view depends on data")
            return _view(site, inferred.results)
        if _is_copy(site, results[0]):
            return _copy(results[0])
    opaque = _opaque(machine, site, inferred)
    twin = traits.functional_twin(site.op)
    if twin is None or machine.session.declarations.is_stateful(site.op):
        return opaque
    return _through_twin(machine, site, twin, inferred, opaque)


def view_of(operand: Tensor, result: Result) -> Tensor:
    if result.is_operand:
        return operand
    offset, width = tidy(operand.offset + result.offset), result.layout.dtype.itemsize
    if width > operand.layout.dtype.itemsize and divide(offset, width)[1] != 0:
        raise Refusal(f"the offset may not be a multiple of the size of {result.layout.dtype}")
    return Tensor(operand.storage, result.layout, offset)


def _view(site: _Site, results: Any) -> Plan:
    detaches = site.name == "aten::detach"

    def plan(machine: Machine, operands: list[Tensor]) -> Any:
        machine.detaches |= detaches
        if type(results) is Result:
            return view_of(operands[results.operand or 0], results)
        return substitute(results, Result, lambda result: view_of(operands[result.operand], result))

    return plan


def _relayout(inferred: Inferred) -> Plan:
    def plan(machine: Machine, operands: list[Tensor]) -> Tensor:
        (tensor,) = operands
        if tensor.storage.branch != machine.memory.branch:
            raise Refusal("a branch of cond changes the layout of a tensor from outside the branch")
        machine.detaches |= not inferred.relaid
        tensor.layout = inferred.relaid.get(0, tensor.layout)
        return tensor

    return plan


def _view_copy(site: _Site, view: Any) -> Plan:
    def plan(machine: Machine, operands: list[Tensor]) -> Any:
        def packed(tensor: Tensor) -> Tensor:
            return machine.call(aten.clone.default, tensor, memory_format=packing)

        packing = torch.contiguous_format
        return substitute(machine.call(view, **{**site.bound, "self": operands[0]}), Tensor, packed)

    return plan


def _is_copy(site: _Site, result: Result) -> bool:
    if site.name in traits.COPIES:
        return not site.bound.get("pin_memory")
    is_identity = traits.IDENTITIES.get(site.name)
    return (
        is_identity is not None
        and len(site.operands) == 1
        and next(iter(site.positions.values())) == [0]
        and site.operands[0].layout.dtype == result.layout.dtype
        and is_identity(site.bound)
    )


def _copy(result: Result) -> Plan:
    def plan(machine: Machine, operands: list[Tensor]) -> Tensor:
        source, layout = operands[0], result.layout
        cast = source.layout._replace(dtype=layout.dtype, device=layout.device)
        return machine.memory.holding(layout, machine.memory.converted(source, cast), result.offset)

    return plan


def _through_twin(
    machine: Machine, site: _Site, twin: Any, inferred: Inferred, opaque: Plan
) -> Plan:
    """An in-place or `out=` op is its functional twin, and then a copy into the written operand."""
    twin_site = _Site(twin, {a.name: site.bound[a.name] for a in schema_of(twin).arguments})
    try:
        made = twin_site.infer(machine)
        twin_plan = _plan(machine, twin_site)
    except Refusal:
        return opaque
    writes, results = site.written(), members(made.results, Result)
    passed = [i for name in twin_site.bound for i in site.positions[name]]
    pointwise = traits.is_pointwise(twin)
    in_memory_order = machine.session.exact or site.draws_random()

    def fits(result: Result, position: int) -> bool:
        layout = site.operands[position].layout
        if pointwise and torch.can_cast(result.layout.dtype, layout.dtype):
            layout = layout._replace(dtype=result.layout.dtype)
        if in_memory_order:
            return result.layout.physical() == layout.physical()
        return result.layout.logical() == layout.logical()

    if len(results) != len(writes) or not all(map(fits, results, writes)):
        return opaque

    def plan(machine: Machine, operands: list[Tensor]) -> Any:
        memory = machine.memory
        for i, j in memory.overlaps(operands, writes):
            if not (pointwise and memory.same_view(operands[i], operands[j])):
                return opaque(machine, operands)
        values = members(twin_plan(machine, [operands[i] for i in passed]), Tensor)
        for i, value in zip(writes, values, strict=True):
            memory.write(operands[i], memory.converted(value, operands[i].layout))
        return substitute(inferred.results, Result, lambda result: operands[result.operand])

    return plan


def _opaque(machine: Machine, site: _Site, inferred: Inferred) -> Plan:
    call = _describe(machine, site, inferred)
    if site.name in traits.WAITS:
        inferred = Inferred(Result(site.operands[0].layout, 0, 0, is_operand=True), {}, False)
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


def _check(machine: Machine, site: _Site, call: Call) -> Plan:
    """A run-time check stays in the graph, and what it checks is known from there on."""
    condition = site.bound["self"] if site.name == "aten::_assert_scalar" else None
    if condition is True:
        return lambda machine, operands: None
    if isinstance(condition, torch.SymBool) and not machine.memory.branch:
        machine.sizes.assume(condition)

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


def _describe(machine: Machine, site: _Site, inferred: Inferred) -> Call:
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
    foreign = custom and not effects.is_collective(op)
    if custom:
        session.rely_on(HONEST_OPS if foreign else COLLECTIVES, str(op))
    return Call(
        name=str(op),
        head=session.number((op, constants, *filled)),
        reads=reads,
        writes=writes,
        sees_offsets=foreign or session.exact,
        advances=(Stream.RANDOM,) * random + _ordering(machine, site, inferred),
        foreign=foreign,
    )


def _ordering(machine: Machine, site: _Site, inferred: Inferred) -> tuple[Stream, ...]:
    op = site.op
    if site.name in traits.CHECKS:
        return (Stream.CHECKS,)
    if effects.is_collective(op) or machine.session.declarations.is_stateful(op):
        return (Stream.ORDERED,)
    outputs = [site.operands[i].layout for i in site.written()]
    outputs += [result.layout for result in members(inferred.results, Result)]
    # An op with no output but empty tensors is there for an effect, which any custom op may see.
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
