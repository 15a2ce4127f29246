"""Mutate the dtypes, sizes and layouts of tensors."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

import torch

from vkpass.numeric.inputs.resizing import TooLarge, packed, refitted
from vkpass.numeric.inputs.variants import LAYOUTS, LEAST_RANKS, cast, similar
from vkpass.programs.editing import Editor, Operand, Site, changed, resized, scaled_sizes, sizes_in
from vkpass.programs.program import Call, Program, Ref
from vkpass.programs.slots import slots, with_argument

_OTHER_DTYPES = {
    torch.float32: (torch.float16, torch.float64, torch.int64, torch.bfloat16, torch.bool),
    torch.float64: (torch.float32, torch.int64, torch.float16),
    torch.float16: (torch.float32, torch.bfloat16, torch.float64, torch.int64),
    torch.bfloat16: (torch.float32, torch.float16, torch.float64, torch.int64),
    torch.int64: (torch.float32, torch.int32, torch.uint8, torch.bool),
    torch.int32: (torch.float32, torch.int64, torch.uint8, torch.bool),
}
_FALLBACK_DTYPES = (torch.float32, torch.int64)
_TILES = (1024, 128)
_MOST_ELEMENTS = 1 << 14


def other_dtype(site: Site, operand: Operand) -> Iterator[Program]:
    name = operand.ref.name
    readers = sum(call.operands.count(name) for call in site.program.calls)
    for dtype in _OTHER_DTYPES.get(operand.tensor.dtype, _FALLBACK_DTYPES):
        editor = site.editor()
        if name in editor.inputs and readers == 1:
            editor.change_input(name, partial(cast, dtype=dtype))
        else:
            editor.feed(operand, editor.add_before(".to", operand.ref, dtype))
        yield editor.done(f"{operand} is {dtype} in {site}")


def other_dtypes(program: Program) -> Iterator[Program]:
    """Replace one dtype in every input and every argument."""

    def recast(old: torch.dtype) -> Iterator[Program]:
        for new in _OTHER_DTYPES.get(old, _FALLBACK_DTYPES):
            editor = Editor(program)
            for name in (n for n, given in program.inputs.items() if given.tensor.dtype == old):
                editor.change_input(name, partial(cast, dtype=new))
            calls = []
            for call in program.calls:
                for slot in (slot for slot in slots(call) if slot.value is old):
                    call = with_argument(call, slot.key, new)
                calls.append(call)
            yield changed(program, f"all {old} is {new}", inputs=editor.inputs, calls=tuple(calls))

    return in_turn(map(recast, dict.fromkeys(tensor.dtype for tensor in program.tensors)))


def complex_inputs(program: Program) -> Iterator[Program]:
    """Make all inputs of floats complex, and then each one alone. A domain is for real numbers."""
    inputs = program.inputs.items()
    names = [n for n, given in inputs if given.tensor.is_floating_point() and not given.domain]
    for chosen in [names, *([name] for name in names)] if names else ():
        editor = Editor(program)
        for name in chosen:
            editor.change_input(name, _with_imaginary_part)
        yield editor.done(f"the inputs {', '.join(chosen)} are complex")


def _with_imaginary_part(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return torch.complex(tensor.detach().to(dtype), similar(tensor).to(dtype))


def broadcast(site: Site, operand: Operand) -> Iterator[Program]:
    """Reshape one operand so that it, or the others, must be broadcast."""
    shape, ref = list(operand.tensor.shape), operand.ref
    ways: list[tuple[list[int], Callable[[Editor], Ref]]] = [
        ([2, *shape], lambda d: d.add_before("torch.stack", [ref, d.add_input_like(ref)]))
    ]
    if shape:
        ways.insert(0, (shape[1:], lambda d: d.add_before(".select", ref, 0, 0)))
        ways.append(([1, *shape], lambda d: d.add_before(".unsqueeze", ref, 0)))
    for dim in reversed(range(len(shape))):
        narrow = partial(_narrowed, ref=ref, dim=dim)
        ways.insert(2, ([*shape[:dim], 1, *shape[dim + 1 :]], narrow))
    others = (list(other.tensor.shape) for other in site.operands)
    wider = [other for other in (*others, *_result_shapes(site)) if len(other) > len(shape)]
    for other in (*wider[:1], *([*w[:-1], 1] for w in wider[:1])):
        ways.insert(1, (other, partial(Editor.add_input_like, ref=ref, shape=other)))
    ways.append(([], lambda d: d.add_input_like(ref, [])))
    for wanted, make in ways:
        if wanted != shape:
            editor = site.editor()
            if ref.name in editor.inputs:
                editor.change_input(ref.name, partial(refitted, shape=wanted))
            else:
                editor.feed(operand, make(editor))
            yield editor.done(f"{operand} has shape {wanted} in {site}")


def _narrowed(editor: Editor, ref: Ref, dim: int) -> Ref:
    return editor.add_before(".narrow", ref, dim, 0, 1)


def _result_shapes(site: Site) -> list[list[int]]:
    return [list(site.tensor(ref).shape) for ref in site.results]


def other_sizes(program: Program) -> Iterator[Program]:
    """Replace a size everywhere: with another dimension's, with 1, or with an odd or large one."""
    sizes = sizes_in(program)[:6]

    def replacing(old: int) -> Iterator[Program]:
        square = [size for size in sizes if size != old and size <= 4 * old]
        for new in (
            *square[:1],
            1,
            old + 1 + old % 2,
            *_past_a_tile(program, old),
            *square[1:],
            3,
            old * 2,
        ):
            change = f"size {old} is {new}"
            with suppress(TooLarge):  # the next size may be smaller
                yield resized(program, {old: new}, change, only_shapes=True)
                yield resized(program, {old: new}, change)
                yield resized(program, scaled_sizes(program, old, new), change)

    return in_turn(map(replacing, sizes))


def grown_unit_dimensions(program: Program) -> Iterator[Program]:
    """Grow a dimension of size 1, which hides a wrong dimension order or a wrong broadcast."""
    shapes = {name: list(given.tensor.shape) for name, given in program.inputs.items()}
    ones = ((len(s), dim) for s in shapes.values() for dim, size in enumerate(s) if size == 1)
    for rank, dim in dict.fromkeys(ones):
        editor = Editor(program)
        for name, shape in shapes.items():
            if len(shape) == rank and shape[dim] == 1:
                wanted = [*shape[:dim], 2, *shape[dim + 1 :]]
                editor.change_input(name, partial(refitted, shape=wanted))
        change = f"dimension {dim} has size 2 in place of 1"
        calls = tuple(_doubled_along(call, dim) for call in program.calls)
        yield changed(program, change, inputs=editor.inputs, calls=calls)
        yield changed(program, change, inputs=editor.inputs)


def _doubled_along(call: Call, dim: int) -> Call:
    for slot in slots(call):
        if slot.name in ("size", "shape") and isinstance(slot.value, list | tuple):
            sizes = list(slot.value)
            if dim < len(sizes) and type(sizes[dim]) is int and sizes[dim] > 0:
                sizes[dim] *= 2
                call = with_argument(call, slot.key, sizes)
    return call


def _past_a_tile(program: Program, size: int) -> list[int]:
    """Return a multiple of `size` that exceeds a kernel's block, if the tensors stay small."""
    for tile in _TILES:
        factor = tile // size + 1
        grown = (t.numel() * factor ** t.shape.count(size) for t in program.tensors)
        if factor > 1 and max(grown, default=0) <= _MOST_ELEMENTS:
            return [size * factor]
    return []


def other_axis(site: Site, operand: Operand) -> Iterator[Program]:
    """Broadcast a vector along another dimension, and resize that dimension to match."""
    shape, name = list(operand.tensor.shape), operand.ref.name
    lengths = [size for size in shape if size != 1]
    if len(lengths) != 1 or len(site.operands) < 2 or name not in site.program.inputs:
        return
    own, length = shape[::-1].index(lengths[0]), lengths[0]
    for result in _result_shapes(site)[:1]:
        for axis, size in enumerate(reversed(result)):
            for old, new in ((size, length), (length, size)) if axis != own and size > 1 else ():
                editor = Editor(site.program)
                editor.change_input(name, partial(_along, axis=axis))
                moved = replace(site.program, inputs=editor.inputs)
                change = f"{operand} lies along dimension {-1 - axis} in {site}"
                yield resized(moved, {old: new}, change, only_shapes=True)


def _along(vector: torch.Tensor, axis: int) -> torch.Tensor:
    return packed(vector).view(-1, *[1] * axis)


def other_ranks(program: Program) -> Iterator[Program]:
    """Add or remove a leading dimension in the inputs of the highest rank."""
    rank = max((tensor.dim() for tensor in program.tensors), default=0)
    names = [name for name, given in program.inputs.items() if given.tensor.dim() == rank]
    for chosen in (names, names[:1]):
        for lead in ([3], None, [1], [2, 3]):
            editor = Editor(program)
            for name in chosen:
                shape = program.inputs[name].tensor.shape
                wanted = shape[1:] if lead is None else [*lead, *shape]
                editor.change_input(name, partial(refitted, shape=wanted))
            how = f"gain the leading sizes {lead}" if lead else "lose a dimension"
            yield editor.done(f"the inputs {', '.join(chosen)} {how}")


def dynamic_sizes(program: Program) -> Iterator[Program]:
    if not program.dynamic and not program.changes:
        yield changed(program, "sizes are dynamic", dynamic=True)


def other_layout(site: Site, operand: Operand) -> Iterator[Program]:
    if not operand.tensor.dim():
        return
    for layout, rearrange in LAYOUTS.items():
        if operand.tensor.dim() < LEAST_RANKS[layout]:
            continue
        editor = site.editor()
        if operand.ref.name in editor.inputs:
            editor.change_input(operand.ref.name, rearrange)
        else:
            editor.feed(operand, _in_layout(editor, operand, layout))
        yield editor.done(f"{operand} is {layout} in {site}")
    if not operand.tensor.is_contiguous():
        editor = site.editor()
        editor.feed(operand, editor.add_before(".contiguous", operand.ref))
        yield editor.done(f"{operand} is contiguous in {site}")
    if operand.tensor.dim() > 1:
        editor = site.editor()
        editor.feed(operand, editor.add_before(".transpose", operand.ref, -1, -2))
        yield editor.done(f"the last two dimensions of {operand} are swapped in {site}")


def _in_layout(editor: Editor, operand: Operand, layout: str) -> Ref:
    """Add the calls that give an intermediate the layout."""
    add, ref, shape = editor.add_before, operand.ref, list(operand.tensor.shape)
    if layout == "transposed":
        return add(".transpose", add(".contiguous", add(".transpose", ref, 0, -1)), 0, -1)
    if layout == "channels last":
        return add(".movedim", add(".contiguous", add(".movedim", ref, 1, -1)), -1, 1)
    if layout == "expanded":
        return add(".expand", add(".narrow", ref, 0, 0, 1), shape)
    pair = [editor.add_input_like(ref), ref]
    if layout == "sliced":
        return add(".narrow", add("torch.cat", pair[::-1], -1), -1, 0, shape[-1])
    dim = 0 if layout == "offset" else -1
    return add(".select", add("torch.stack", pair, dim), dim, 1)


def in_turn(groups: Iterator[Iterator[Program]]) -> Iterator[Program]:
    return filter(None, chain.from_iterable(zip_longest(*groups)))
