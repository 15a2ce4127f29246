"""Make a program smaller while it shows the same symptom.

Each phase generates simpler programs, the largest change first. The first one that still fails
replaces the program, and the phase starts again on it. No change is tried twice.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vkpass.numeric.inputs.resizing import packed, without_repeats
from vkpass.numeric.inputs.variants import cast
from vkpass.programs.editing import (
    Editor,
    Site,
    as_input_like,
    changed,
    fewer_outputs,
    resized,
    scaled_sizes,
    sizes_in,
    subprogram,
)
from vkpass.programs.printing import source
from vkpass.programs.program import Program
from vkpass.programs.slots import has_effects
from vkpass.values.tensors import by_storage, copy_values, same_bits

Test = Callable[[Program], Program | None]
"""Returns the program as it ran if it still shows the symptom, and otherwise None."""

Phase = Callable[[Program], Iterator[Program]]

_FEW_CALLS = 8


def shrink(program: Program, phases: tuple[Phase, ...], still_fails: Test) -> Iterator[Program]:
    """Yield each smaller program that fails, so that the caller may stop at any time."""
    tried: set[tuple[Phase, str]] = set()
    for phase in phases:
        candidates = _safely(phase, program)
        while (candidate := next(candidates, None)) is not None:
            step = phase, candidate.changes[-1]
            if step in tried or not candidate.reads_an_input:
                continue
            tried.add(step)
            if smaller := still_fails(replace(candidate, changes=program.changes)):
                program = smaller
                yield program
                candidates = _safely(phase, program)


def _safely(phase: Phase, program: Program) -> Iterator[Program]:
    with suppress(RuntimeError, ValueError):  # torch has few ops for some dtypes
        yield from phase(program)


def fewer_calls(program: Program) -> Iterator[Program]:
    everything = range(len(program.calls))
    touched = {at for at in everything if program.calls[at].touched}
    if 0 < len(touched) < len(everything):
        yield subprogram(program, touched, f"keep the {len(touched)} touched calls")
    length = len(everything) // 2
    while length > _FEW_CALLS // 2:
        for start in reversed(everything[::length]):
            kept = {at for at in everything if not start <= at < start + length}
            yield subprogram(program, kept, f"cut {length} of {len(everything)} calls at {start}")
        length //= 2
    yield from fewer_outputs(program)
    for at in reversed(everything):
        call, site = program.calls[at], Site(program, at)
        label = f"{call.op} {call.results or call.operands}"
        others = set(everything) - {at}
        cut = subprogram(program, others, f"cut {label}")
        outputs = tuple(name for name in cut.outputs if name in program.outputs)
        if outputs != cut.outputs and (outputs or any(map(has_effects, cut.calls))):
            yield changed(cut, f"cut {label} and what feeds it", outputs=outputs)
        # `subprogram` drops the outputs that are inputs or duplicates, so put them back.
        passed_on = [n for n in program.outputs if n in program.inputs or n in cut.outputs]
        rest = [name for name in cut.outputs if name not in passed_on]
        inputs = {**{n: program.inputs[n] for n in passed_on if n in program.inputs}, **cut.inputs}
        yield replace(cut, inputs=inputs, outputs=(*passed_on, *rest))
        for operand in site.operands[:2] if len(call.results) == 1 and site.results else ():
            editor = site.editor().redirect(site.results[0], operand.ref)
            editor.here = []
            yield editor.done(f"{operand} in place of {label}")


def fewer_arguments(program: Program) -> Iterator[Program]:
    if program.dynamic:
        yield changed(program, "static sizes", dynamic=False)
    for at, call in enumerate(program.calls):
        site = Site(program, at)
        for slot in site.slots:
            if slot.given and not slot.required and slot.name != "dtype":
                editor = site.editor()
                if slot.key in call.kwargs:
                    rest = {key: value for key, value in call.kwargs.items() if key != slot.key}
                    editor.here = [replace(call, kwargs=rest)]
                elif slot.key == len(call.args) - 1:
                    editor.here = [replace(call, args=call.args[:-1])]
                else:
                    continue
                yield editor.done(f"no {slot.name} in call {at}")


def plainer_inputs(program: Program) -> Iterator[Program]:
    sharing = [tensor for group in by_storage(program.tensors).values() for tensor in group[1:]]
    for name, given in program.inputs.items():
        tensor = given.tensor
        padded = tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
        if padded or not tensor.is_contiguous() or any(tensor is other for other in sharing):
            editor = Editor(program)
            editor.change_input(name, packed)
            yield editor.done(f"{name} is contiguous")
    parameters = [n for n, given in program.inputs.items() if type(given.tensor) is not Tensor]
    if parameters:
        inputs = dict(program.inputs)
        for name in parameters:
            plain = inputs[name].tensor.detach().requires_grad_(inputs[name].tensor.requires_grad)
            inputs[name] = replace(inputs[name], tensor=plain)
        yield changed(program, "no parameters", inputs=inputs)


def smaller_sizes(program: Program) -> Iterator[Program]:
    sizes = sizes_in(program)
    yield from _resized(program, dict.fromkeys(sizes, 2))
    for old in sorted(sizes):
        yield from _resized(program, scaled_sizes(program, old, 2))
    for old in sorted(sizes, reverse=True):
        for new in (2, 3, 4, old // 2):
            yield from _resized(program, {old: new})
    for old in sorted(sizes)[:2]:
        yield from _resized(program, scaled_sizes(program, old, 1))


def _resized(program: Program, sizes: Mapping[int, int]) -> Iterator[Program]:
    smaller = {old: new for old, new in sizes.items() if 0 < new < old}
    if smaller:
        change = f"sizes {sorted(smaller.items())}"
        everywhere = resized(program, smaller, change)
        yield everywhere
        in_shapes = resized(program, smaller, f"{change} in shapes", only_shapes=True)
        if source(in_shapes) != source(everywhere):
            yield in_shapes


def _counting(tensor: Tensor) -> Tensor:
    return (torch.arange(tensor.numel(), device=tensor.device) % 9 + 1).reshape(tensor.shape)


def _only_specials(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isfinite(), 1, tensor)


def _one_digit(tensor: Tensor) -> Tensor:
    unit = 10 ** tensor.abs().log10().floor()
    return torch.where(tensor.isfinite() & (tensor != 0), (tensor / unit).round() * unit, tensor)


def simpler_values(program: Program) -> Iterator[Program]:
    """Simplify all float inputs at once, then each alone. Try the simplest values first."""
    floats = [
        name
        for name, given in program.inputs.items()
        if given.tensor.is_floating_point() and given.tensor.numel() and not given.domain
    ]
    simplifications = (torch.ones_like, _only_specials, _counting, _one_digit)
    open_to: dict[str, list[Any]] = {name: [] for name in floats}
    for name in floats:
        tensor = program.inputs[name].tensor
        for simplify in simplifications:
            if same_bits(_rewritten(tensor, simplify), tensor):
                break
            open_to[name].append(simplify)
    for names in (floats, *([name] for name in floats if len(floats) > 1)):
        for simplify in simplifications:
            if chosen := [name for name in names if simplify in open_to[name]]:
                editor = Editor(program)
                for name in chosen:
                    editor.change_input(name, partial(_rewritten, values=simplify))
                yield editor.done(f"{simplify.__name__} in {chosen}")


def _rewritten(tensor: Tensor, values: Callable[[Tensor], Tensor]) -> Tensor:
    """Copy a tensor with the same layout and new values."""
    copy = copy_values([tensor.detach()])[0]
    without_repeats(copy).copy_(cast(values(without_repeats(copy).double()).double(), tensor.dtype))
    return copy


def with_values(program: Program, witness: Mapping[str, Any]) -> Program:
    """Give the program the inputs of a counterexample."""
    inputs = dict(program.inputs)
    for name, given in program.inputs.items():
        value = witness.get(name)
        if isinstance(value, Tensor) and value.dtype == given.tensor.dtype:
            inputs[name] = replace(given, tensor=as_input_like(value, given.tensor))
    return replace(program, inputs=inputs)


STRUCTURE = (fewer_calls, plainer_inputs, fewer_arguments, smaller_sizes, fewer_calls)
VALUES = (simpler_values,)
