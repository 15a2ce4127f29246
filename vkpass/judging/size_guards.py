"""The finding for a pass that adds a guard on a dynamic size."""

from dataclasses import replace

import sympy

from vkpass.capture.edit import Edit
from vkpass.numeric.inputs.resizing import resized
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.numeric.settings import Settings
from vkpass.results import Counterexample, Finding, Kind
from vkpass.values.example import Example


def guard_finding(edit: Edit, example: Example, settings: Settings) -> Finding:
    """A guard that pins a size refutes, if the original runs at another size. Any other warns."""
    sizes = edit.sizes
    assert sizes is not None
    example, original = (
        replace(example, sizes=sizes),
        GraphSubject(edit.before, settings.declarations),
    )
    equations = [guard for guard in edit.new_guards if isinstance(guard, sympy.Eq)]
    pinned = {eq.lhs for eq in equations if eq.lhs.is_Symbol and eq.rhs.is_Integer}
    for symbol in (symbol for symbol in sizes.symbols if symbol in pinned):
        name = sizes.name(symbol, example.names)
        for other in sizes.neighbours(symbol):
            values = resized(example, other) if example.has_data else None
            if values is None or original.run(values, Conditions()).error is None:
                message = (
                    f"the pass pinned {name} to {sizes.traced[symbol]}: torch.compile recompiles "
                    "for every other size, and a runtime that drops guards runs code that was "
                    "made for this one"
                )
                trial = Counterexample(f"{name} = {other[symbol]}", settings.seed)
                return Finding(Kind.PINNED_SIZE, message, counterexample=trial)
    guards = ", ".join(map(str, edit.new_guards))
    return Finding(Kind.NEW_GUARD, f"the pass added the guard {guards}", verdict=None)
