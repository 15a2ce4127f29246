"""Run a program eagerly, call by call, and drop the calls that a mutation has broken."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vkpass import kernels
from vkpass.compat.core import has_internal_overlap, pytree
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.ops.declarations import Declarations
from vkpass.programs.program import Call, Program, callee, is_kernel, map_refs, new_name
from vkpass.programs.slots import is_opaque, written_by
from vkpass.results import Label, Results, Role, brief
from vkpass.values.seeds import random_state_kept
from vkpass.values.tensors import copy_values, is_strided, tensors_in

# A trace has `view` wherever the user's `reshape` needed no copy. A new layout may need one.
_WITH_A_COPY = {
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
}


class Invalid(Exception):
    """The program cannot run, so it says nothing about a pass."""


def run(program: Program, declarations: Declarations, most_elements: float = math.inf) -> Program:
    """Return the program with its `values` filled in.

    A mutation often breaks a later call, for example with a new shape. That call is dropped, and
    its operands become outputs. Raise `Invalid` if the broken call is touched or edited, or if a
    tensor would have more than `most_elements`.
    """
    _check_sizes(program.tensors, most_elements)
    subject = _ProgramSubject(program, declarations, most_elements)
    with torch.no_grad(), random_state_kept(), kernels.cpu_triton():
        if error := subject.run(program.tensors, Conditions()).error:
            raise error
    return subject.as_it_ran


class _ProgramSubject(Subject):
    def __init__(self, program: Program, declarations: Declarations, most_elements: float) -> None:
        super().__init__(declarations)
        self._program = self.as_it_ran = program
        self._most_elements = most_elements

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        program = self._program
        live = dict(zip(program.inputs, machine.outcome.inputs, strict=False))
        values: dict[str, Any] = dict(zip(program.inputs, program.tensors, strict=True))
        calls, outputs = [], list(program.outputs)
        for call in program.calls:
            try:
                call, result = _execute(call, live, machine, self._most_elements)
            except Exception as error:
                if call.touched or call.edited:
                    raise Invalid(f"{call.op} raised {brief(error)}") from error
                orphans = (n for n in call.operands if n not in program.inputs and n not in outputs)
                outputs += [n for n in dict.fromkeys(orphans) if isinstance(live.get(n), Tensor)]
                continue
            if call.unpacks:
                call = _fitted(call, len(result), {*program.names, *live})
            calls.append(replace(call, edited=False))
            results = result if call.unpacks else [result]
            for name, value in zip(call.results, results, strict=False):
                live[name] = value
                plain = is_strided(value)
                values[name] = copy_values([value.detach()])[0] if plain else _if_number(value)
        outputs = [name for name in outputs if live.get(name) is not None]
        self.as_it_ran = replace(program, calls=tuple(calls), outputs=tuple(outputs), values=values)
        return {Label(Role.OUTPUT, name): live[name] for name in outputs}


def _execute(
    call: Call, live: dict[str, Any], machine: Machine, most_elements: float
) -> tuple[Call, Any]:
    args, kwargs = map_refs((call.args, call.kwargs), lambda ref: live[ref.name])
    targets = [live[name] for name in written_by(call)]
    if any(is_strided(target) and has_internal_overlap(target) for target in targets):
        raise Invalid("a write to an expanded tensor")
    function = callee(call.op)
    if is_kernel(call.op):
        function, args = function[args[0]], args[1:]
    if _outer_product((args, kwargs)) > most_elements and not is_opaque(call):
        _check_sizes(_without_data(function, args, kwargs), most_elements)
    try:
        with machine:
            result = function(*args, **kwargs)
    except RuntimeError:
        if call.op not in _WITH_A_COPY:
            raise
        return _execute(replace(call, op=_WITH_A_COPY[call.op]), live, machine, most_elements)
    if call.unpacks and not isinstance(result, list | tuple):
        raise Invalid("one result in place of several")
    _check_sizes(result, most_elements)
    return call, result


def _outer_product(arguments: Any) -> int:
    """A cheap bound on the elements of a result, as broadcasting multiplies sizes."""
    leaves = (v.numel() if isinstance(v, Tensor) else v for v in pytree.tree_leaves(arguments))
    return math.prod(size for size in leaves if type(size) is int and size > 1)


def _without_data(function: Any, args: Any, kwargs: Any) -> Any:
    """Compute the result on the meta device. Return None if that fails."""
    kinds = Tensor, torch.device
    with suppress(Exception), torch.device("meta"):
        args, kwargs = pytree.tree_map_only(kinds, _on_meta, (args, kwargs))
        return function(*args, **kwargs)
    return None


def _on_meta(value: Tensor | torch.device) -> Any:
    return value.to("meta") if isinstance(value, Tensor) else torch.device("meta")


def _check_sizes(tensors: Any, most_elements: float) -> None:
    if any(tensor.numel() > most_elements for tensor in tensors_in(tensors)):
        raise Invalid("a tensor is far larger than any of the model's")


def _fitted(call: Call, count: int, taken: set[str]) -> Call:
    added = (new_name("part", taken) for _ in range(len(call.results), count))
    return replace(call, results=(*call.results[:count], *added))


def _if_number(value: Any) -> Any:
    return value if isinstance(value, bool | int | float) else None
