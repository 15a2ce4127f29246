"""What a search holds fixed: the passes, and the options that each program is verified with."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vkpass.capture.calling import NamedPass, OnModule
from vkpass.compat.operators import namespace_of, operators_in
from vkpass.ops.effects import BUILT_IN_NAMESPACES, is_collective, is_custom
from vkpass.options import Options
from vkpass.programs.program import Program
from vkpass.programs.slots import declared_slots, operator_of

_MOST_CUSTOM_OPS = 32


@dataclass(frozen=True)
class Job:
    model: Any
    passes: Sequence[NamedPass]
    options: Options

    @property
    def name(self) -> str:
        """The names of all the passes, for a finding that cannot be traced to one of them."""
        return ", ".join(dict.fromkeys(member.name for member in self.passes))

    def options_for(self, program: Program) -> Options:
        """The options, with the declarations about inputs taken from the program's own."""
        inputs = program.inputs.items()
        return replace(self.options, dynamic=program.dynamic).declaring(
            donated=tuple(name for name, given in inputs if given.donated),
            domains={name: given.domain for name, given in inputs if given.domain},
        )

    def modules(self) -> list[Any]:
        """The modules that define the passes and the model."""
        owners = [*(member.function for member in self.passes), self.model]
        names = (getattr(_unwrapped(owner), "__module__", None) for owner in owners)
        return [sys.modules[name] for name in dict.fromkeys(names) if name in sys.modules]

    def custom_ops(self, programs: Sequence[Program]) -> list[Any]:
        """The ops of each namespace that the programs call, or that the user's modules name."""
        called = (operator_of(call) for program in programs for call in program.calls)
        namespaces = [op.namespace for op in called if is_custom(op)]
        own = (module for module in self.modules() if not module.__name__.startswith("torch."))
        namespaces += [namespace_of(value) for module in own for value in vars(module).values()]
        wanted = [n for n in dict.fromkeys(namespaces) if n and n not in BUILT_IN_NAMESPACES]
        return list(self._callable_ops(wanted))[:_MOST_CUSTOM_OPS]

    def _callable_ops(self, namespaces: Sequence[str]) -> Iterator[Any]:
        for op in (op for namespace in namespaces for op in operators_in(namespace)):
            takes_tensors = any(slot.type == "Tensor" for slot in declared_slots(op))
            stateful = self.options.declarations.is_stateful(op)
            if takes_tensors and not is_collective(op) and not stateful:
                yield op


def _unwrapped(function: Any) -> Any:
    if isinstance(function, OnModule):
        return _unwrapped(function.function)
    return _unwrapped(function.func) if isinstance(function, partial) else function
