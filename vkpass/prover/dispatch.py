"""Chooses the rule that evaluates a node, from its target."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from vkpass.compat.core import HigherOrderOperator, OpOverload, OpOverloadPacket
from vkpass.compat.operators import log_api_usage, overload_for
from vkpass.ops.functions import ARITHMETIC
from vkpass.prover import higher_order
from vkpass.prover.lowering import call_function, call_layer
from vkpass.prover.machine import Machine
from vkpass.prover.operators import call_operator
from vkpass.prover.regions import call_region, opaque_region
from vkpass.prover.sizes import SYMBOLIC
from vkpass.prover.subgraphs import call_with_subgraphs
from vkpass.prover.values import Invalid, Refusal, Tensor, signature, substitute

_RULES: dict[Any, Callable[..., Any]] = {
    **higher_order.RULES,
    opaque_region: call_region,
    log_api_usage: lambda *_: None,
    torch.sym_sum: lambda machine, *terms: torch.sym_sum(*terms),
    torch.Size: lambda machine, sizes: _as_size(sizes),
}


def dispatch(machine: Machine, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(target, OpOverload):
        return call_operator(machine, target, args, kwargs)
    if target is operator.getitem and isinstance(args[0], tuple | list | dict):
        try:
            return args[0][args[1]]
        except IndexError:
            raise Invalid(f"there is no element {args[1]} among {len(args[0])}") from None
    if rule := _RULES.get(target):
        return rule(machine, *args, **kwargs)
    if isinstance(target, HigherOrderOperator):
        return call_with_subgraphs(machine, target, args, kwargs)
    if isinstance(target, torch.nn.Module):
        return call_layer(machine, target, args, kwargs)
    if isinstance(target, OpOverloadPacket):
        return call_operator(machine, _overload(machine, target, args, kwargs), args, kwargs)
    if target in ARITHMETIC and not kwargs and all(map(_is_scalar, args)):
        key = ("arithmetic", target, signature(args, []))
        if key not in machine.session.memo:
            machine.session.memo[key] = target(*args)
        return machine.session.memo[key]
    return call_function(machine, target, args, kwargs)


def _as_size(sizes: Sequence[Any]) -> torch.Size:
    if not all(isinstance(size, int | torch.SymInt) for size in sizes):
        raise Refusal("a size that is read from a tensor is not modelled")
    return torch.Size(sizes)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, tuple):  # not a list, which `+=` would change in place
        return all(map(_is_scalar, value))
    return isinstance(value, (int, float, *SYMBOLIC))


def _overload(machine: Machine, packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    key = ("overload", packet, signature((args, kwargs), []))
    memo, inference = machine.session.memo, machine.session.inference
    if key not in memo:
        with inference.faking():
            memo[key] = overload_for(packet, *substitute((args, kwargs), Tensor, inference.fake))
    return memo[key]
