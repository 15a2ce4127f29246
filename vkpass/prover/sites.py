"""A call of an operator, reduced to its layouts and constants."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any

from vkpass.compat.core import schema_of
from vkpass.ops import effects
from vkpass.prover import traits
from vkpass.prover.inference import Inferred, Result
from vkpass.prover.kernel_strides import as_the_kernel_returns
from vkpass.prover.machine import Machine
from vkpass.prover.sizes import divide, tidy
from vkpass.prover.values import Refusal, Tensor, as_lists, members, substitute

Plan = Callable[[Machine, list[Tensor]], Any]
"""Evaluates any call with the same layouts and constants, given its tensor operands."""


@dataclass
class CallSite:
    """One call of an op, standing for all calls with the same layouts and constants."""

    op: Any
    bound: dict[str, Any]

    def __post_init__(self) -> None:
        self.name = traits.name_of(self.op)
        self.bound = {name: as_lists(value) for name, value in self.bound.items()}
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
        # An in-place op is only checked here. The call of its functional variant adds the guards.
        guarded = traits.functional_variant(self.op) is None
        session, layouts = machine.session, [operand.layout for operand in self.operands]
        faked = session.inference.infer_operator(self.op, self.bound, guarded)
        real = as_the_kernel_returns(self.op, self.name, layouts, faked, machine.sizes)
        session.strides_disagree |= real is not faked and real != faked
        return real if session.kernel_strides else faked

    def written(self) -> list[int]:
        names = effects.written_arguments(self.op, self.bound)
        return [i for name in names for i in self.positions[name]]

    def has_effects(self) -> bool:
        return bool(self.written()) or self.draws_random()

    def draws_random(self) -> bool:
        # Run eagerly, Inductor's random ops ignore their seed and use the global generator.
        seeded = effects.is_seeded_by_argument(self.op)
        return seeded or effects.draws_random(self.op, (), self.bound)


def view_of(operand: Tensor, result: Result) -> Tensor:
    if result.is_operand:
        return operand
    offset, width = tidy(operand.offset + result.offset), result.layout.dtype.itemsize
    if width > operand.layout.dtype.itemsize and divide(offset, width)[1] != 0:
        raise Refusal(f"the offset may not be a multiple of the size of {result.layout.dtype}")
    return Tensor(operand.storage, result.layout, offset)
