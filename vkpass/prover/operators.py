"""The general rule for an operator: a view, a copy, an allocation or an uninterpreted call.

All that follows from the op and its operands' layouts is computed once, and cached as a `Plan`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.compat.dispatch import is_composite
from vkpass.compat.operators import UNSAFE_VIEW
from vkpass.ops import effects
from vkpass.prover import traits, views
from vkpass.prover.inference import Inferred, Result
from vkpass.prover.machine import Machine
from vkpass.prover.opaque import opaque_plan
from vkpass.prover.sites import CallSite, Plan, view_of
from vkpass.prover.values import Refusal, Tensor, members, signature, substitute

aten = torch.ops.aten

CAST_THEIR_RESULT = traits.named(
    "aten", "add sub mul div eq ne lt le gt ge logical_and logical_or logical_xor"
)
"""Ops that can cast into an `out` of another dtype.

Many other kernels raise, but not their fakes.
"""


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
        plan = machine.session.memo[key] = _plan(machine, CallSite(op, bound))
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


def _plan(machine: Machine, site: CallSite) -> Plan:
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
    stateful = machine.session.declarations.is_stateful(site.op)
    if results and not (effects.is_custom(site.op) or stateful or site.has_effects()):
        # Any other op makes new tensors, even if its fake returns an operand.
        may_view = effects.returns_alias(site.op) or is_composite(site.op)
        if may_view and all(result.operand is not None for result in results):
            if inferred.data_dependent:
                raise Refusal("the layout of this view depends on data")
            if isinstance(inferred.results, list | tuple):
                machine.session.split_symbols.update(_split_symbols(site))
            return _view(site, inferred.results)
        if _is_copy(site, results[0]):
            return _copy(results[0])
    opaque = opaque_plan(machine, site, inferred)
    variant = traits.functional_variant(site.op)
    if variant is None or stateful:
        return opaque
    return _through_variant(machine, site, variant, inferred, opaque)


def _split_symbols(site: CallSite) -> set[Any]:
    shape = site.operands[0].layout.shape
    sizes = [shape[site.bound["dim"]]] if "dim" in site.bound else shape
    return {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}


def _view(site: CallSite, results: Any) -> Plan:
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


def _view_copy(site: CallSite, view: Any) -> Plan:
    def plan(machine: Machine, operands: list[Tensor]) -> Any:
        def packed(tensor: Tensor) -> Tensor:
            return machine.call(aten.clone.default, tensor, memory_format=torch.contiguous_format)

        return substitute(machine.call(view, **{**site.bound, "self": operands[0]}), Tensor, packed)

    return plan


def _is_copy(site: CallSite, result: Result) -> bool:
    if site.name in traits.COPIES:
        lags = views.may_lag(site.operands[0].layout, result.layout, site.bound.get("non_blocking"))
        return not (lags or site.bound.get("pin_memory"))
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


def _through_variant(
    machine: Machine, site: CallSite, variant: Any, inferred: Inferred, opaque: Plan
) -> Plan:
    """Model an in-place or `out=` op as its functional variant, followed by a copy."""
    variant_site = CallSite(
        variant, {a.name: site.bound[a.name] for a in schema_of(variant).arguments}
    )
    try:
        made = variant_site.infer(machine)
        variant_plan = _plan(machine, variant_site)
    except Refusal:
        return opaque
    writes, results = site.written(), members(made.results, Result)
    passed = [i for name in variant_site.bound for i in site.positions[name]]
    pointwise = torch.Tag.pointwise in variant.tags
    casts = variant_site.name in CAST_THEIR_RESULT
    # Outside pointwise ops, many kernels refuse or misuse an `out=` with strides of its own.
    takes_out = not pointwise and any(argument.is_out for argument in schema_of(site.op).arguments)
    same_strides = machine.session.exact or site.draws_random() or takes_out

    def fits(result: Result, position: int) -> bool:
        layout = site.operands[position].layout
        if casts and torch.can_cast(result.layout.dtype, layout.dtype):
            layout = layout._replace(dtype=result.layout.dtype)
        if same_strides:
            return result.layout.physical() == layout.physical()
        return result.layout.logical() == layout.logical()

    if len(results) != len(writes) or not all(map(fits, results, writes)):
        return opaque

    def plan(machine: Machine, operands: list[Tensor]) -> Any:
        memory = machine.memory
        for i, j in memory.overlaps(operands, writes):
            if not (pointwise and memory.same_view(operands[i], operands[j])):
                return opaque(machine, operands)
        values = members(variant_plan(machine, [operands[i] for i in passed]), Tensor)
        for i, value in zip(writes, values, strict=True):
            memory.write(operands[i], memory.converted(value, operands[i].layout))
        return substitute(inferred.results, Result, lambda result: operands[result.operand])

    return plan
