"""Changes to where a call's tensors come from, and to who else reads or writes them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from vkpass.programs.editing import Draft, Operand, Site, carved
from vkpass.programs.program import Program, Ref
from vkpass.programs.slots import is_opaque, written_by


def _read(draft: Draft, add: Callable[..., Ref], ref: Ref) -> Ref:
    """A new tensor that depends on every element, and that Inductor cannot fold away."""
    tensor = draft.original.values[ref.name]
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return add(draft, ".float", ref)
    return add(draft, "operator.mul", ref, 3)


def other_source(site: Site, operand: Operand) -> Iterator[Program]:
    """The operand is a graph input, a view of one, an intermediate or a clone."""
    ref, shape = operand.ref, list(operand.tensor.shape)
    draft = site.draft()
    if ref.name in draft.inputs:
        floating = operand.tensor.is_floating_point()
        made = _read(draft, Draft.add_before, ref) if floating else draft.add_before(".abs", ref)
        yield draft.feed(operand, made).done(f"{operand} is an intermediate in {site}")
    else:
        yield draft.feed(operand, draft.add_input_like(ref)).done(f"{operand} is an input")
    draft = site.draft()
    view = draft.add_before(".view", draft.add_input_like(ref, [1, *shape]), shape)
    yield draft.feed(operand, view).done(f"{operand} is a view of an input in {site}")
    draft = site.draft()
    draft.set_operand(operand, draft.add_before(".clone", ref))
    yield draft.done(f"{site} gets a clone of {operand}")
    draft = site.draft()
    part = draft.add_before(".select", draft.add_input_like(ref, [2, *shape]), 0, 1)
    yield draft.feed(operand, part).done(f"{operand} is a part of an input in {site}")
    draft = site.draft()
    base = draft.add_before("torch.stack", [draft.add_input_like(ref), ref])
    draft.feed(operand, draft.add_before(".select", base, 0, 1)).returning(base)
    yield draft.done(f"{operand} is a part of a returned tensor in {site}")


def negative_integers(site: Site, operand: Operand) -> Iterator[Program]:
    """As indices they count from the end, which a built-in op checks and a kernel might not."""
    if operand.tensor.dtype in (torch.int32, torch.int64) and not is_opaque(site.call):
        draft = site.draft()
        draft.feed(operand, draft.add_before(".bitwise_not", operand.ref))
        yield draft.done(f"{operand} is negative in {site}")


def passed_twice(site: Site, operand: Operand) -> Iterator[Program]:
    """Another operand, its clone or its view takes this one's place. Then any earlier tensor."""
    shape = operand.tensor.shape
    for other in site.operands:
        if other.ref != operand.ref and other.tensor.shape == shape:
            draft = site.draft().feed(operand, other.ref)
            yield draft.done(f"{site} gets {other} in place of {operand}")
            for how, args in (("clone", ()), ("view", (list(shape),))):
                draft = site.draft()
                draft.feed(operand, draft.add_before(f".{how}", other.ref, *args))
                yield draft.done(f"{site} gets a {how} of {other} in place of {operand}")
    earlier = [name for call in site.program.calls[: site.at] for name in call.results]
    for name in [*reversed(earlier), *site.program.inputs]:
        tensor = site.tensor(Ref(name))
        if name not in site.call.operands and tensor is not None and tensor.shape == shape:
            draft = site.draft().set_operand(operand, Ref(name))
            yield draft.done(f"{site} gets {name} in place of {operand}")


def operand_readers(site: Site, operand: Operand) -> Iterator[Program]:
    ref = operand.ref
    if operand.slot.written:
        draft = site.draft()
        old = draft.add_before(".clone", ref)
        draft.returning(draft.add_last("torch.stack", [old, ref]))
        yield draft.done(f"the value of {operand} from before {site} is read after it")
        draft = site.draft()  # an empty buffer has no old value to read
        live = draft.add_before("operator.mul", draft.add_input_like(ref), 3)
        written = draft.add_before(".clone", live)
        draft.feed(operand, written).returning(draft.add_last("torch.stack", [live, written]))
        yield draft.done(f"{site} writes to a clone of a tensor that is read after it")
    if ref.name not in site.program.inputs:
        yield site.draft().returning(ref).done(f"{operand} is also returned")
    for add, when in ((Draft.add_last, "after"), (Draft.add_before, "before")):
        draft = site.draft()
        yield draft.returning(_read(draft, add, ref)).done(f"{operand} is read {when} {site}")
    draft = site.draft()
    view = draft.add_before(".unsqueeze", ref, 0)
    draft.returning(draft.add_last("torch.cat", [view, view]))
    yield draft.done(f"a view of {operand} from before {site} is read after it")
    draft = site.draft()
    draft.returning(draft.add_before(".clone", ref))
    yield draft.done(f"a clone of {operand} from before {site} is returned")


def operand_writes(site: Site, operand: Operand) -> Iterator[Program]:
    """Integers may be indices, so they are written with values that they already hold."""
    ref, tensor = operand.ref, operand.tensor
    for add, when in ((Draft.add_after, "after"), (Draft.add_before, "before")):
        draft = site.draft()
        if tensor.is_floating_point() or not tensor.dim():
            add(draft, ".add_", ref, 1)
        else:
            add(draft, ".copy_", ref, add(draft, ".flip", ref, [0]))
        if when == "after" and ref.name not in draft.inputs:
            draft.returning(ref)
        yield draft.done(f"{operand} is written {when} {site}")
    if ref.name in site.program.inputs:
        draft = site.draft()
        draft.add_last(".copy_", ref, draft.add_input_like(ref))
        yield draft.done(f"{operand} is overwritten after {site}")
    if tensor.dim():
        draft = site.draft()
        draft.add_before(".zero_", draft.add_before(".narrow", ref, 0, 0, 1))
        yield draft.done(f"a part of {operand} is written before {site}")


def result_readers(site: Site) -> Iterator[Program]:
    results = site.results[:3]
    for ref in results:
        if ref.name not in site.program.outputs:
            yield site.draft().returning(ref).done(f"{ref.name} is also returned")
    if results and set(site.program.outputs) != {ref.name for ref in results}:
        draft = site.draft()
        draft.outputs = []
        yield draft.returning(*results).done(f"only the results of {site} are returned")
    for ref in results:
        draft = site.draft()
        yield draft.returning(_read(draft, Draft.add_last, ref)).done(
            f"{ref.name} has another reader"
        )
        draft = site.draft()
        draft.returning(draft.add_last(".unsqueeze", ref, 0))
        yield draft.done(f"a view of {ref.name} is returned")
        if ref.name in site.program.outputs:
            draft = site.draft()
            draft.redirect(ref, _read(draft, Draft.add_after, ref))
            yield draft.done(f"{ref.name} is read, and not returned")
        draft = site.draft()
        draft.redirect(ref, draft.add_after(".clone", ref))
        yield draft.done(f"the readers of {ref.name} get a clone")
        yield site.draft().returning(ref, ref).done(f"{ref.name} is returned twice")


def layout_readers(site: Site) -> Iterator[Program]:
    """Readers that depend on the strides of a result."""
    for ref in site.results[:2]:
        draft = site.draft()
        flat = draft.add_last(".view", ref, [-1])
        draft.returning(draft.add_last(".flip", flat, [0]))
        yield draft.done(f"{ref.name} is read through a flat view")
        draft = site.draft()
        raw = draft.add_last(".as_strided", ref, [site.tensor(ref).numel()], [1])
        draft.returning(draft.add_last(".flip", raw, [0]))
        yield draft.done(f"{ref.name} is read through as_strided")


def result_writes(site: Site) -> Iterator[Program]:
    for ref in site.results[:2]:
        draft = site.draft()
        draft.add_last(".add_", draft.add_input_like(ref), ref)
        yield draft.done(f"{ref.name} is added to an input")
        draft = site.draft()
        draft.add_after(".add_", ref, 1)
        readers = [_read(draft, Draft.add_last, operand.ref) for operand in site.operands[:1]]
        yield draft.returning(*readers).done(f"{ref.name} is written after {site}")
        for operand in site.operands:
            if operand.tensor.shape == site.tensor(ref).shape and operand.ref != ref:
                draft = site.draft()
                draft.add_last(".copy_", operand.ref, ref)
                yield draft.done(f"{ref.name} is copied to {operand}")


def out_of_place(site: Site) -> Iterator[Program]:
    """An in-place call makes a new tensor, and its operand is written in another way."""
    call = site.call
    op = call.op.replace(f".{call.stem}", f".{call.stem.removesuffix('_')}")
    if is_opaque(call) or op == call.op or not (site.operands and site.operands[0].slot.written):
        return
    target = site.operands[0].ref
    for how in ("overwritten", "given the result", "left as it was"):
        draft = site.draft()
        draft.here = []
        result = draft.add_after(op, *call.args, **call.kwargs)
        if how != "left as it was":
            source = draft.add_input_like(target) if how == "overwritten" else result
            draft.add_after(".copy_", target, source)
        for name in call.results:
            draft.redirect(Ref(name), target)
        yield draft.returning(result).done(f"{site} is out of place, and {target.name} is {how}")


def removed(site: Site) -> Iterator[Program]:
    """The call goes, or trades places with the next."""
    for operand in site.operands:
        if len(site.call.results) == 1 and site.results:
            result = site.results[0]
            if site.tensor(result).shape == operand.tensor.shape:
                draft = site.draft().redirect(result, operand.ref)
                draft.here = []
                yield draft.done(f"{operand} takes the place of {result.name}")
    if written_by(site.call) and site.program.used.isdisjoint(site.call.results):
        draft = site.draft()
        draft.here = []
        yield draft.done(f"{site} is removed")
    draft = site.draft()
    if draft.later and set(site.call.results).isdisjoint(draft.later[0].operands):
        draft.here.insert(0, draft.later.pop(0))
        yield draft.done(f"{site} comes after {draft.here[0].stem}")


def repeated(site: Site) -> Iterator[Program]:
    """The call again: on its own result, on the same operands, and after a write to one."""
    for operand in site.operands[:2]:
        for result in site.results[:1]:
            if site.tensor(result).shape == operand.tensor.shape:
                draft, names = site.draft(), {operand.ref.name: result.name}
                draft.here.append(draft.copy_of(site.call, names))
                for name in site.call.results:
                    draft.redirect(Ref(name), Ref(names[name]))
                yield draft.done(f"{site} is applied to its own result")
    for written in (None, *site.operands[:2]):
        draft = site.draft()
        if written:
            draft.add_after(".add_", written.ref, 1)
        draft.here.append(draft.copy_of(site.call, {}))
        draft.returning(*map(Ref, draft.here[-1].results))
        yield draft.done(
            f"{site} is repeated" + (f" after a write to {written}" if written else "")
        )


def isolated(program: Program) -> Iterator[Program]:
    """Only the calls that a pass touched, between graph inputs and outputs."""
    touched = {at for at, call in enumerate(program.calls) if call.touched}
    yield carved(program, touched, "the pattern stands alone")


def repeated_pattern(program: Program) -> Iterator[Program]:
    """The whole program twice: side by side, on other inputs, chained, and after a write."""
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
        draft, names = Draft(program), {}
        if isinstance(subject, tuple):
            names[subject[0]], subject = subject[1], f"through {subject[0]}"
        elif how == "with another":
            names[subject] = draft.add_input_like(Ref(subject)).name
        elif subject:
            draft.add_last(".add_", Ref(subject), 1)
        draft.later += [draft.copy_of(call, names) for call in program.calls]
        draft.returning(*(Ref(names[name]) for name in program.outputs if name in names))
        yield draft.done(f"the program is repeated, {how} {subject}".strip())
