"""Mutate the dataflow: where a call's tensors come from, and what else reads or writes them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from vkpass.programs.editing import Editor, Operand, Site, subprogram
from vkpass.programs.program import Program, Ref
from vkpass.programs.slots import is_opaque, written_by


def _read(editor: Editor, add: Callable[..., Ref], ref: Ref) -> Ref:
    """Add a call that reads every element, and that Inductor cannot fold away."""
    tensor = editor.original.values[ref.name]
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return add(editor, ".float", ref)
    return add(editor, "operator.mul", ref, 3)


def other_source(site: Site, operand: Operand) -> Iterator[Program]:
    """Make the operand a graph input, a view of one, an intermediate or a clone."""
    ref, shape = operand.ref, list(operand.tensor.shape)
    editor = site.editor()
    if ref.name in editor.inputs:
        floating = operand.tensor.is_floating_point()
        made = _read(editor, Editor.add_before, ref) if floating else editor.add_before(".abs", ref)
        yield editor.feed(operand, made).done(f"{operand} is an intermediate in {site}")
    else:
        yield editor.feed(operand, editor.add_input_like(ref)).done(f"{operand} is an input")
    editor = site.editor()
    view = editor.add_before(".view", editor.add_input_like(ref, [1, *shape]), shape)
    yield editor.feed(operand, view).done(f"{operand} is a view of an input in {site}")
    editor = site.editor()
    editor.set_operand(operand, editor.add_before(".clone", ref))
    yield editor.done(f"{site} gets a clone of {operand}")
    editor = site.editor()
    part = editor.add_before(".select", editor.add_input_like(ref, [2, *shape]), 0, 1)
    yield editor.feed(operand, part).done(f"{operand} is a part of an input in {site}")
    editor = site.editor()
    base = editor.add_before("torch.stack", [editor.add_input_like(ref), ref])
    editor.feed(operand, editor.add_before(".select", base, 0, 1)).returning(base)
    yield editor.done(f"{operand} is a part of a returned tensor in {site}")


def negative_integers(site: Site, operand: Operand) -> Iterator[Program]:
    """Make indices negative. A built-in op counts them from the end, and a kernel might not."""
    if operand.tensor.dtype in (torch.int32, torch.int64) and not is_opaque(site.call):
        editor = site.editor()
        editor.feed(operand, editor.add_before(".bitwise_not", operand.ref))
        yield editor.done(f"{operand} is negative in {site}")


def passed_twice(site: Site, operand: Operand) -> Iterator[Program]:
    """Replace the operand with another, with a clone or view of it, or with an earlier tensor."""
    shape = operand.tensor.shape
    for other in site.operands:
        if other.ref != operand.ref and other.tensor.shape == shape:
            editor = site.editor().feed(operand, other.ref)
            yield editor.done(f"{site} gets {other} in place of {operand}")
            for how, args in (("clone", ()), ("view", (list(shape),))):
                editor = site.editor()
                editor.feed(operand, editor.add_before(f".{how}", other.ref, *args))
                yield editor.done(f"{site} gets a {how} of {other} in place of {operand}")
    earlier = [name for call in site.program.calls[: site.at] for name in call.results]
    for name in [*reversed(earlier), *site.program.inputs]:
        tensor = site.tensor(Ref(name))
        if name not in site.call.operands and tensor is not None and tensor.shape == shape:
            editor = site.editor().set_operand(operand, Ref(name))
            yield editor.done(f"{site} gets {name} in place of {operand}")


def operand_readers(site: Site, operand: Operand) -> Iterator[Program]:
    ref = operand.ref
    if operand.slot.written:
        editor = site.editor()
        old = editor.add_before(".clone", ref)
        editor.returning(editor.add_last("torch.stack", [old, ref]))
        yield editor.done(f"the value of {operand} from before {site} is read after it")
        editor = site.editor()  # an empty buffer has no old value to read
        live = editor.add_before("operator.mul", editor.add_input_like(ref), 3)
        written = editor.add_before(".clone", live)
        editor.feed(operand, written).returning(editor.add_last("torch.stack", [live, written]))
        yield editor.done(f"{site} writes to a clone of a tensor that is read after it")
    if ref.name not in site.program.inputs:
        yield site.editor().returning(ref).done(f"{operand} is also returned")
    for add, when in ((Editor.add_last, "after"), (Editor.add_before, "before")):
        editor = site.editor()
        yield editor.returning(_read(editor, add, ref)).done(f"{operand} is read {when} {site}")
    editor = site.editor()
    view = editor.add_before(".unsqueeze", ref, 0)
    editor.returning(editor.add_last("torch.cat", [view, view]))
    yield editor.done(f"a view of {operand} from before {site} is read after it")
    editor = site.editor()
    editor.returning(editor.add_before(".clone", ref))
    yield editor.done(f"a clone of {operand} from before {site} is returned")


def operand_writes(site: Site, operand: Operand) -> Iterator[Program]:
    """Write to the operand. Integers may be indices, so they are only permuted."""
    ref, tensor = operand.ref, operand.tensor
    for add, when in ((Editor.add_after, "after"), (Editor.add_before, "before")):
        editor = site.editor()
        if tensor.is_floating_point() or not tensor.dim():
            add(editor, ".add_", ref, 1)
        else:
            add(editor, ".copy_", ref, add(editor, ".flip", ref, [0]))
        if when == "after" and ref.name not in editor.inputs:
            editor.returning(ref)
        yield editor.done(f"{operand} is written {when} {site}")
    if ref.name in site.program.inputs:
        editor = site.editor()
        editor.add_last(".copy_", ref, editor.add_input_like(ref))
        yield editor.done(f"{operand} is overwritten after {site}")
    if tensor.dim():
        editor = site.editor()
        editor.add_before(".zero_", editor.add_before(".narrow", ref, 0, 0, 1))
        yield editor.done(f"a part of {operand} is written before {site}")


def result_readers(site: Site) -> Iterator[Program]:
    results = site.results[:3]
    for ref in results:
        if ref.name not in site.program.outputs:
            yield site.editor().returning(ref).done(f"{ref.name} is also returned")
    if results and set(site.program.outputs) != {ref.name for ref in results}:
        editor = site.editor()
        editor.outputs = []
        yield editor.returning(*results).done(f"only the results of {site} are returned")
    for ref in results:
        editor = site.editor()
        yield editor.returning(_read(editor, Editor.add_last, ref)).done(
            f"{ref.name} has another reader"
        )
        editor = site.editor()
        editor.returning(editor.add_last(".unsqueeze", ref, 0))
        yield editor.done(f"a view of {ref.name} is returned")
        if ref.name in site.program.outputs:
            editor = site.editor()
            editor.redirect(ref, _read(editor, Editor.add_after, ref))
            yield editor.done(f"{ref.name} is read, and not returned")
        editor = site.editor()
        editor.redirect(ref, editor.add_after(".clone", ref))
        yield editor.done(f"the readers of {ref.name} get a clone")
        yield site.editor().returning(ref, ref).done(f"{ref.name} is returned twice")


def layout_readers(site: Site) -> Iterator[Program]:
    """Add readers that depend on the strides of a result."""
    for ref in site.results[:2]:
        editor = site.editor()
        flat = editor.add_last(".view", ref, [-1])
        editor.returning(editor.add_last(".flip", flat, [0]))
        yield editor.done(f"{ref.name} is read through a flat view")
        editor = site.editor()
        raw = editor.add_last(".as_strided", ref, [site.tensor(ref).numel()], [1])
        editor.returning(editor.add_last(".flip", raw, [0]))
        yield editor.done(f"{ref.name} is read through as_strided")


def result_writes(site: Site) -> Iterator[Program]:
    for ref in site.results[:2]:
        editor = site.editor()
        editor.add_last(".add_", editor.add_input_like(ref), ref)
        yield editor.done(f"{ref.name} is added to an input")
        editor = site.editor()
        editor.add_after(".add_", ref, 1)
        readers = [_read(editor, Editor.add_last, operand.ref) for operand in site.operands[:1]]
        yield editor.returning(*readers).done(f"{ref.name} is written after {site}")
        for operand in site.operands:
            if operand.tensor.shape == site.tensor(ref).shape and operand.ref != ref:
                editor = site.editor()
                editor.add_last(".copy_", operand.ref, ref)
                yield editor.done(f"{ref.name} is copied to {operand}")


def out_of_place(site: Site) -> Iterator[Program]:
    """Make an in-place call functional, and write its operand in another way or not at all."""
    call = site.call
    op = call.op.replace(f".{call.stem}", f".{call.stem.removesuffix('_')}")
    if is_opaque(call) or op == call.op or not (site.operands and site.operands[0].slot.written):
        return
    target = site.operands[0].ref
    for how in ("overwritten", "given the result", "left as it was"):
        editor = site.editor()
        editor.here = []
        result = editor.add_after(op, *call.args, **call.kwargs)
        if how != "left as it was":
            source = editor.add_input_like(target) if how == "overwritten" else result
            editor.add_after(".copy_", target, source)
        for name in call.results:
            editor.redirect(Ref(name), target)
        yield editor.returning(result).done(f"{site} is out of place, and {target.name} is {how}")


def removed(site: Site) -> Iterator[Program]:
    """Remove the call, or swap it with the next one."""
    for operand in site.operands:
        if len(site.call.results) == 1 and site.results:
            result = site.results[0]
            if site.tensor(result).shape == operand.tensor.shape:
                editor = site.editor().redirect(result, operand.ref)
                editor.here = []
                yield editor.done(f"{operand} takes the place of {result.name}")
    if written_by(site.call) and site.program.used.isdisjoint(site.call.results):
        editor = site.editor()
        editor.here = []
        yield editor.done(f"{site} is removed")
    editor = site.editor()
    if editor.later and set(site.call.results).isdisjoint(editor.later[0].operands):
        editor.here.insert(0, editor.later.pop(0))
        yield editor.done(f"{site} comes after {editor.here[0].stem}")


def repeated(site: Site) -> Iterator[Program]:
    """Repeat the call: on its own result, on the same operands, and after a write to one."""
    for operand in site.operands[:2]:
        for result in site.results[:1]:
            if site.tensor(result).shape == operand.tensor.shape:
                editor, names = site.editor(), {operand.ref.name: result.name}
                editor.here.append(editor.copy_of(site.call, names))
                for name in site.call.results:
                    editor.redirect(Ref(name), Ref(names[name]))
                yield editor.done(f"{site} is applied to its own result")
    for written in (None, *site.operands[:2]):
        editor = site.editor()
        if written:
            editor.add_after(".add_", written.ref, 1)
        editor.here.append(editor.copy_of(site.call, {}))
        editor.returning(*map(Ref, editor.here[-1].results))
        yield editor.done(
            f"{site} is repeated" + (f" after a write to {written}" if written else "")
        )


def isolated(program: Program) -> Iterator[Program]:
    """Keep only the calls that a pass touched."""
    touched = {at for at, call in enumerate(program.calls) if call.touched}
    yield subprogram(program, touched, "the pattern stands alone")


def repeated_pattern(program: Program) -> Iterator[Program]:
    """Repeat the whole program: on the same inputs, on other inputs, chained, or after a write."""
    tensors = {name: program.values[name] for name in (*program.inputs, *program.outputs)}
    links = [
        (name, output)
        for output in program.outputs
        for name in program.inputs
        if getattr(tensors[output], "shape", None) == tensors[name].shape
    ]
    floats = [name for name in program.inputs if tensors[name].is_floating_point()]
    plans: list[tuple[str, Any]] = [
        ("on the same inputs", ""),
        *(("chained", link) for link in links[:1]),
    ]
    plans += [(how, name) for name in floats[:3] for how in ("with another", "after a write to")]
    plans += [("chained", link) for link in links[1:3]]
    for how, subject in plans:
        editor, names = Editor(program), {}
        if isinstance(subject, tuple):
            names[subject[0]], subject = subject[1], f"through {subject[0]}"
        elif how == "with another":
            names[subject] = editor.add_input_like(Ref(subject)).name
        elif subject:
            editor.add_last(".add_", Ref(subject), 1)
        editor.later += [editor.copy_of(call, names) for call in program.calls]
        editor.returning(*(Ref(names[name]) for name in program.outputs if name in names))
        yield editor.done(f"the program is repeated, {how} {subject}".strip())
