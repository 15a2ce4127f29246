"""Running a program eagerly, call by call, and dropping what a change has cut off."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.capture.tensors import copy_values, is_plain
from vkpass.compat.core import has_internal_overlap
from vkpass.fuzzing.program import Call, Program, callee, is_kernel, map_refs, unused_name
from vkpass.fuzzing.slots import written_by
from vkpass.numeric.conditions import Conditions, Outcome
from vkpass.numeric.guarded import seed_generators
from vkpass.numeric.machine import Machine
from vkpass.numeric.subjects import fresh_copies, random_state_kept
from vkpass.ops.declarations import Declarations
from vkpass.results import brief

# A trace holds `view` wherever the user's `reshape` needed no copy.
_WITH_A_COPY = {
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
}


class Invalid(Exception):
    """A program that says nothing about a pass."""


def run(program: Program, declarations: Declarations) -> Program:
    """The program with its `values`.

    A change often breaks a later call, for example by a new shape. Such a call is dropped, and
    its operands are returned in its place. If the call is one that matters, raises `Invalid`.
    """
    live = dict(zip(program.inputs, fresh_copies(program.tensors), strict=True))
    values: dict[str, Any] = dict(zip(program.inputs, program.tensors, strict=True))
    machine = Machine(Conditions(), Outcome(list(live.values())), declarations, {})
    calls, outputs = [], list(program.outputs)
    with torch.no_grad(), random_state_kept(), kernels.cpu_triton():
        seed_generators(0)
        for call in program.calls:
            try:
                call, result = _execute(call, live, machine)
            except Exception as error:
                if call.touched or call.edited:
                    raise Invalid(f"{call.op} raised {brief(error)}") from error
                orphans = (n for n in call.operands if n not in program.inputs and n not in outputs)
                outputs += [n for n in dict.fromkeys(orphans) if isinstance(live.get(n), Tensor)]
                continue
            if call.unpacks:
                call = _fitted(call, len(result), {*program.names, *live})
            calls.append(replace(call, edited=False))
            for name, value in zip(
                call.results, result if call.unpacks else [result], strict=False
            ):
                live[name] = value
                plain = is_plain(value)
                values[name] = copy_values([value.detach()])[0] if plain else _if_number(value)
    outputs = [name for name in outputs if live.get(name) is not None]
    return replace(program, calls=tuple(calls), outputs=tuple(outputs), values=values)


def _execute(call: Call, live: dict[str, Any], machine: Machine) -> tuple[Call, Any]:
    args, kwargs = map_refs((call.args, call.kwargs), lambda ref: live[ref.name])
    targets = [live[name] for name in written_by(call)]
    if any(is_plain(target) and has_internal_overlap(target) for target in targets):
        raise Invalid("a write to an expanded tensor")
    function = callee(call.op)
    if is_kernel(call.op):
        function, args = function[args[0]], args[1:]
    try:
        with machine:
            result = function(*args, **kwargs)
    except RuntimeError:
        if call.op not in _WITH_A_COPY:
            raise
        return _execute(replace(call, op=_WITH_A_COPY[call.op]), live, machine)
    if call.unpacks and not isinstance(result, list | tuple):
        raise Invalid("one result in place of several")
    return call, result


def _fitted(call: Call, count: int, taken: set[str]) -> Call:
    names = list(call.results[:count])
    while len(names) < count:
        names.append(unused_name("part", {*taken, *names}))
    return replace(call, results=tuple(names))


def _if_number(value: Any) -> Any:
    return value if isinstance(value, bool | int | float) else None
