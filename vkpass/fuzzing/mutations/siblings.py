"""Other ops in a call's place or beside it: random ops, relatives, and the user's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.programs.editing import Draft, Site, changed
from vkpass.programs.program import Call, Program, Ref, spell_operator
from vkpass.programs.slots import Slot, declared_slots, is_opaque, operator_of, overloads_of

# Ops that a pass could take for one another.
_FAMILIES = (
    "add sub mul div maximum minimum pow rsub",
    "relu sigmoid tanh gelu silu neg abs exp sin cos sqrt rsqrt reciprocal log",
    "sum mean amax amin prod logsumexp var",
    "_softmax _log_softmax cumsum",
    "softmax log_softmax",
    "view reshape expand repeat permute",
    "clone alias detach contiguous",
    "cat stack",
    "split chunk",
    "floor ceil round trunc",
    "zeros ones rand randn",
    "zeros_like ones_like rand_like randn_like",
    "eq ne lt le gt ge",
    "index_add index_copy scatter scatter_add",
    "squeeze unsqueeze",
    "tril triu",
    "argmax argmin",
)
_SWAPS = ("transpose", "swapaxes", "swapdims")
_GUESSES = {"float": 0.5, "number": 0.5, "bool": False}


def _drawn(program: Program, call: Call) -> Call | None:
    """A random op that gives a tensor like the call's result."""
    result = program.values[call.results[0]] if len(call.results) == 1 else None
    if not isinstance(result, torch.Tensor) or not result.is_floating_point() or call.unpacks:
        return None
    kwargs = {"dtype": result.dtype} | ({} if result.is_cpu else {"device": result.device})
    return replace(call, op="torch.rand", args=(list(result.shape),), kwargs=kwargs, edited=True)


def random_in_place(site: Site) -> Iterator[Program]:
    if drawn := _drawn(site.program, site.call):
        draft = site.draft()
        draft.here = [drawn]
        yield draft.done(f"a random op takes the place of {site}")
        result = site.results[0]
        draft = site.draft()
        draft.returning(draft.add_before(drawn.op, *drawn.args, **drawn.kwargs))
        draft.redirect(result, draft.add_after("torch.dropout", result, 0.5, True))
        yield draft.done(f"a draw comes before {site}, and dropout after it")
        draft = site.draft()
        draft.add_before(drawn.op, *drawn.args, **drawn.kwargs)
        draft.returning(draft.add_last(drawn.op, *drawn.args, **drawn.kwargs))
        yield draft.done(f"an unused draw comes before {site}, and a used one after it")


def two_random_ops(program: Program) -> Iterator[Program]:
    """One draw cannot show a change of order, nor two draws taken for one."""
    drawn = {at: new for at, call in enumerate(program.calls) if (new := _drawn(program, call))}

    def depth(pair: tuple[int, int]) -> tuple[int, int]:
        calls = [program.calls[at] for at in pair]
        inner = sum(name not in program.inputs for call in calls for name in call.operands)
        return inner, -sum(call.touched for call in calls)

    for pair in sorted(combinations(drawn, 2), key=depth):
        calls = tuple(drawn[at] if at in pair else call for at, call in enumerate(program.calls))
        names = " and ".join(program.calls[at].stem for at in pair)
        yield changed(program, f"random ops take the place of {names}", calls=calls)


def relatives(site: Site) -> Iterator[Program]:
    """The in-place form, the nearest relative, other overloads, then other relatives."""
    call = site.call
    if is_opaque(call) or (op := operator_of(call)) is None:
        return
    name = op.overloadpacket.__name__
    stem, suffix = (name[:-1], "_") if name.endswith("_") else (name, "")
    family = next((f.split() for f in _FAMILIES if stem in f.split()), [stem])
    ring = family[family.index(stem) + 1 :] + family[: family.index(stem)]
    names = [other + suffix for other in ring]
    for other in (*names[:1], stem if suffix else f"{stem}_", name, *names[1:]):
        if not hasattr(torch.ops.aten, other):
            continue
        if not call.op.startswith("aten."):  # keep to functions and methods, and try both
            for spelling in (f".{other}", *([f"torch.{other}"] * hasattr(torch, other))):
                if isinstance(call.args[0] if call.args else None, Ref) or spelling[0] != ".":
                    draft = site.draft()
                    draft.here = [replace(call, op=spelling, edited=True)]
                    yield draft.done(f"{spelling} takes the place of {call.op}")
            continue
        overloads = list(overloads_of(Call(f"torch.ops.aten.{other}")))
        overloads.sort(key=lambda o: _types(o) != _types(op))
        for overload in overloads if other == name else overloads[:1]:
            if overload is not op:
                yield from _in_place_of(site, overload)


def cycled_dimensions(site: Site) -> Iterator[Program]:
    """A swap of two dimensions undoes itself, and a cycle of three does not."""
    if is_opaque(site.call) or site.call.stem not in _SWAPS or not site.operands:
        return
    if (rank := site.operands[0].tensor.dim()) < 3:
        return
    *kept, first, second, third = range(rank)
    calls = site.program.calls
    alike = [at for at, call in enumerate(calls) if call.op == site.call.op and call.args]
    op = "aten.permute.default" if site.call.op.startswith("aten.") else ".permute"
    for order in ([*kept, second, third, first], [*kept, third, first, second]):
        for places, which in ((alike, "each"), ([site.at], "one")):
            cycled = (
                replace(call, op=op, args=(*call.args[:1], order), kwargs={}, edited=True)
                if at in places
                else call
                for at, call in enumerate(calls)
            )
            yield changed(site.program, f"{which} {site} is the cycle {order}", calls=tuple(cycled))


def _types(op: Any) -> list[str]:
    return [slot.type for slot in declared_slots(op) if slot.required]


def custom_in_place(site: Site) -> Iterator[Program]:
    """The user's other ops in the place of a custom op, the most alike first."""
    if is_opaque(site.call):
        names = {slot.name for slot in site.slots}
        others = [op for op in site.custom_ops if op is not operator_of(site.call)]
        for op in sorted(others, key=lambda op: len(names ^ {s.name for s in declared_slots(op)})):
            yield from _in_place_of(site, op)


def custom_readers(site: Site) -> Iterator[Program]:
    """The user's ops read a result, in place of its readers and then beside them."""
    for result in site.results[:1]:
        for op in site.custom_ops:
            for shape in _shapes(site, result):
                for alone in (True, False):
                    draft = site.draft()
                    if call := _call_of(op, draft, [], result, shape):
                        draft.outputs = [] if alone else draft.outputs
                        draft.later.append(call)
                        yield draft.returning(*_products(call, op)).done(
                            f"{op} reads {result.name}"
                        )


def custom_producers(site: Site, slot: Slot) -> Iterator[Program]:
    """One of the user's ops makes a tensor argument, also one that was left out."""
    if slot.type != "Tensor" or not site.operands or not (slot.optional or is_opaque(site.call)):
        return
    given = isinstance(slot.value, Ref) and site.tensor(slot.value) is not None
    model = slot.value if given else site.operands[0].ref
    own = operator_of(site.call)
    for op in sorted(site.custom_ops, key=lambda op: op is own):
        for shape in _shapes(site, model):
            draft = site.draft()
            first = model if given else draft.add_input_like(model)
            if (call := _call_of(op, draft, [], first, shape, model)) and _products(call, op):
                draft.earlier.append(call)
                draft.set(slot, _products(call, op)[0])
                yield draft.done(f"{op} makes {slot.name} of {site}")


def _shapes(site: Site, ref: Ref) -> list[Sequence[int]]:
    """Guesses at the shape of an op's further tensors: like the first, a row, or one number."""
    shape = site.tensor(ref).shape
    return [shape, shape[-1:], [1]]


def _in_place_of(site: Site, op: Any) -> Iterator[Program]:
    draft = site.draft()
    if call := _call_of(op, draft, site.slots, site.operands[0].ref if site.operands else None):
        products = _products(call, op)
        if call.results and site.call.results and call.unpacks == site.call.unpacks:
            call = replace(call, results=site.call.results)
        elif products and site.results:
            draft.redirect(site.results[0], products[0])
        draft.here = [replace(call, touched=site.call.touched)]
        yield draft.done(f"{op} takes the place of {site}")


def _call_of(
    op: Any,
    draft: Draft,
    known: Sequence[Slot],
    first: Ref | None,
    shape: Sequence[int] | None = None,
    model: Ref | None = None,
) -> Call | None:
    """Fill in a schema: from `known` by name, then by type, then with inputs like `first`."""
    declared = declared_slots(op)
    named = {slot.name: slot for slot in known if slot.given}
    spare = [slot for slot in named.values() if slot.name not in {s.name for s in declared}]
    model = model or first
    unread = [] if known else [first]
    values = {}
    for slot in declared:
        twin = named.get(slot.name)
        if twin is None and slot.required:
            twin = next((other for other in spare if other.type == slot.type), None)
            spare = [other for other in spare if other is not twin]
        if twin is not None:
            values[slot.name] = twin.value
        elif not slot.required:
            continue
        elif slot.optional:
            values[slot.name] = None
        elif slot.type == "Tensor" and model is not None:
            if slot.written:
                values[slot.name] = draft.add_input_like(model)
            else:
                values[slot.name] = unread.pop() if unread else draft.add_input_like(model, shape)
        elif slot.type in _GUESSES:
            values[slot.name] = _GUESSES[slot.type]
        else:
            return None  # an integer could be a handle or an address
    schema = schema_of(op)
    count = sum(not (a.kwarg_only or a.has_default_value()) for a in schema.arguments)
    call = Call(spell_operator(op), tuple(values.values())[:count], dict([*values.items()][count:]))
    results = tuple(draft.name(call.stem) for _ in schema.returns)
    unpacks = len(results) > 1 or any("List" in str(result.type) for result in schema.returns)
    return replace(call, results=results, unpacks=unpacks, edited=True)


def _products(call: Call, op: Any) -> list[Ref]:
    given = zip(declared_slots(op), call.args, strict=False)
    written = [value for slot, value in given if slot.written and isinstance(value, Ref)]
    return [*map(Ref, call.results), *written]
