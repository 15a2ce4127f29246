"""Reject the mutated programs that break what the user declared about the model's inputs.

Where the model passes an op an input that has a domain or is donated, a pass may rely on that. So
in every program, that argument of that op must be an input with the same declaration.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from vkpass.programs.program import Program, refs_in
from vkpass.programs.slots import operator_of, slots

_KEEPS_VALUES = ("clone", "contiguous", "to", "_to_copy", "detach")
_UNDECLARED = (None, False)
_WRITTEN = "written"


class Preconditions:
    def __init__(self, originals: Sequence[Program]) -> None:
        uses = [use for program in originals for use in _uses(program)]
        self._allowed = set(uses)
        self._guarded = {place for place, declared in uses if declared != _UNDECLARED}
        self._guarded -= {place for place, declared in uses if declared == _UNDECLARED}
        self._any = any(declared != _UNDECLARED for _, declared in uses)

    def hold_for(self, program: Program) -> bool:
        if not self._any:
            return True
        for name, given in program.inputs.items():
            if given.domain and given.tensor.numel():
                values = program.inputs[name].tensor.detach().double()
                if not given.domain[0] <= values.min() <= values.max() <= given.domain[1]:
                    return False
        return all(
            use in self._allowed or (use[0] != _WRITTEN and use[0] not in self._guarded)
            for use in _uses(program)
        )


def _uses(program: Program) -> Iterator[tuple[Any, Any]]:
    """Yield the op and parameter of each tensor argument, with what is declared about it."""
    declared = {name: (given.domain, given.donated) for name, given in program.inputs.items()}
    for call in program.calls:
        op = operator_of(call)
        if call.operands and (call.stem in _KEEPS_VALUES or getattr(op, "is_view", False)):
            declared |= dict.fromkeys(call.results, declared.get(call.operands[0], _UNDECLARED))
            continue
        for slot in slots(call):
            for ref in refs_in(slot.value):
                known = declared.get(ref.name, _UNDECLARED)
                yield (call.stem, slot.name), known
                if slot.written and known[0]:
                    yield _WRITTEN, (call.stem, known)
