"""Replace a call, or add one beside it, with a random op, a related op or a custom op."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.programs.editing import Editor, Site, changed
from vkpass.programs.program import Call, Program, Ref, spell_operator
from vkpass.programs.slots import Slot, declared_slots, is_opaque, operator_of, overloads_of

# Ops that a pass could confuse.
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


def _random_call(program: Program, call: Call) -> Call | None:
    """Make a `torch.rand` call whose result is like that of `call`."""
    result = program.values[call.results[0]] if len(call.results) == 1 else None
    if not isinstance(result, torch.Tensor) or not result.is_floating_point() or call.unpacks:
        return None
    kwargs = {"dtype": result.dtype} | ({} if result.is_cpu else {"device": result.device})
    return replace(call, op="torch.rand", args=(list(result.shape),), kwargs=kwargs, edited=True)


def replaced_by_random(site: Site) -> Iterator[Program]:
    if drawn := _random_call(site.program, site.call):
        editor = site.editor()
        editor.here = [drawn]
        yield editor.done(f"a random op takes the place of {site}")
        result = site.results[0]
        editor = site.editor()
        editor.returning(editor.add_before(drawn.op, *drawn.args, **drawn.kwargs))
        editor.redirect(result, editor.add_after("torch.dropout", result, 0.5, True))
        yield editor.done(f"a draw comes before {site}, and dropout after it")
        editor = site.editor()
        editor.add_before(drawn.op, *drawn.args, **drawn.kwargs)
        editor.returning(editor.add_last(drawn.op, *drawn.args, **drawn.kwargs))
        yield editor.done(f"an unused draw comes before {site}, and a used one after it")


def two_random_ops(program: Program) -> Iterator[Program]:
    """Make two calls random. It takes two to show a pass that reorders or merges them."""
    drawn = {
        at: new for at, call in enumerate(program.calls) if (new := _random_call(program, call))
    }

    def depth(pair: tuple[int, int]) -> tuple[int, int]:
        calls = [program.calls[at] for at in pair]
        inner = sum(name not in program.inputs for call in calls for name in call.operands)
        return inner, -sum(call.touched for call in calls)

    for pair in sorted(combinations(drawn, 2), key=depth):
        calls = tuple(drawn[at] if at in pair else call for at, call in enumerate(program.calls))
        names = " and ".join(program.calls[at].stem for at in pair)
        yield changed(program, f"random ops take the place of {names}", calls=calls)


def relatives(site: Site) -> Iterator[Program]:
    """Try the nearest related op, the in-place form, other overloads, then other related ops."""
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
                    editor = site.editor()
                    editor.here = [replace(call, op=spelling, edited=True)]
                    yield editor.done(f"{spelling} takes the place of {call.op}")
            continue
        overloads = list(overloads_of(Call(f"torch.ops.aten.{other}")))
        overloads.sort(key=lambda o: _types(o) != _types(op))
        for overload in overloads if other == name else overloads[:1]:
            if overload is not op:
                yield from _replaced_by(site, overload)


def cycled_dimensions(site: Site) -> Iterator[Program]:
    """Replace a transpose, which is its own inverse, with a cycle of three dimensions."""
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


def replaced_by_custom(site: Site) -> Iterator[Program]:
    """Replace a custom op with the user's other ones, the most similar first."""
    if is_opaque(site.call):
        names = {slot.name for slot in site.slots}
        others = [op for op in site.custom_ops if op is not operator_of(site.call)]
        for op in sorted(others, key=lambda op: len(names ^ {s.name for s in declared_slots(op)})):
            yield from _replaced_by(site, op)


def custom_readers(site: Site) -> Iterator[Program]:
    """Pass a result to each custom op: first instead of the outputs, then in addition to them."""
    for result in site.results[:1]:
        for op in site.custom_ops:
            for shape in _shapes(site, result):
                for alone in (True, False):
                    editor = site.editor()
                    if call := _call_of(op, editor, [], result, shape):
                        editor.outputs = [] if alone else editor.outputs
                        editor.later.append(call)
                        yield editor.returning(*_products(call, op)).done(
                            f"{op} reads {result.name}"
                        )


def custom_producers(site: Site, slot: Slot) -> Iterator[Program]:
    """Let a custom op produce a tensor argument, or an optional one that was left out."""
    if slot.type != "Tensor" or not site.operands or not (slot.optional or is_opaque(site.call)):
        return
    given = isinstance(slot.value, Ref) and site.tensor(slot.value) is not None
    model = slot.value if given else site.operands[0].ref
    own = operator_of(site.call)
    for op in sorted(site.custom_ops, key=lambda op: op is own):
        for shape in _shapes(site, model):
            editor = site.editor()
            first = model if given else editor.add_input_like(model)
            if (call := _call_of(op, editor, [], first, shape, model)) and _products(call, op):
                editor.earlier.append(call)
                editor.set(slot, _products(call, op)[0])
                yield editor.done(f"{op} makes {slot.name} of {site}")


def _shapes(site: Site, ref: Ref) -> list[Sequence[int]]:
    """Guess the shape of an op's other tensors: like the first, one row, or one element."""
    shape = site.tensor(ref).shape
    return [shape, shape[-1:], [1]]


def _replaced_by(site: Site, op: Any) -> Iterator[Program]:
    editor = site.editor()
    if call := _call_of(op, editor, site.slots, site.operands[0].ref if site.operands else None):
        products = _products(call, op)
        if call.results and site.call.results and call.unpacks == site.call.unpacks:
            call = replace(call, results=site.call.results)
        elif products and site.results:
            editor.redirect(site.results[0], products[0])
        editor.here = [replace(call, touched=site.call.touched)]
        yield editor.done(f"{op} takes the place of {site}")


def _call_of(
    op: Any,
    editor: Editor,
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
                values[slot.name] = editor.add_input_like(model)
            else:
                values[slot.name] = unread.pop() if unread else editor.add_input_like(model, shape)
        elif slot.type in _GUESSES:
            values[slot.name] = _GUESSES[slot.type]
        else:
            return None  # an integer could be a handle or an address
    schema = schema_of(op)
    count = sum(not (a.kwarg_only or a.has_default_value()) for a in schema.arguments)
    call = Call(spell_operator(op), tuple(values.values())[:count], dict([*values.items()][count:]))
    results = tuple(editor.name(call.stem) for _ in schema.returns)
    unpacks = len(results) > 1 or any("List" in str(result.type) for result in schema.returns)
    return replace(call, results=results, unpacks=unpacks, edited=True)


def _products(call: Call, op: Any) -> list[Ref]:
    given = zip(declared_slots(op), call.args, strict=False)
    written = [value for slot, value in given if slot.written and isinstance(value, Ref)]
    return [*map(Ref, call.results), *written]
