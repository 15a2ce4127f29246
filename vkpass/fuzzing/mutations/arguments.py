"""Mutate the arguments of a call. Each generator yields its most promising program first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch

from vkpass.programs.editing import Editor, Site, changed
from vkpass.programs.printing import literal
from vkpass.programs.program import Program, Ref, refs_in
from vkpass.programs.slots import Slot, is_opaque, slots, with_argument

_NUMBERS = (0.5, 0, 1, -1, 1.0, -0.0, 2, 0.0, 3.25, 1e-3, 70000, float("inf"), float("nan"), True)
_DTYPES = (torch.float16, torch.float64, torch.int64, torch.bfloat16, torch.float32, torch.bool)
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
# A schema does not list the strings that it accepts.
WORDS = {
    "approximate": ("tanh", "none"),
    "rounding_mode": ("floor", "trunc"),
    "reduce": ("sum", "amax", "mean", "prod", "add", "multiply"),
    "mode": ("constant", "reflect", "replicate"),
    "side": ("left", "right"),
}
_BOUNDS = ("start", "end", "step")


def other_values(site: Site, slot: Slot) -> Iterator[Program]:
    for value in _candidates(site, slot):
        editor = site.editor().set(slot, value)
        _fit_source(site, editor, slot, value)
        yield editor.done(f"{slot.name} of {site} is {literal(value)}")


def other_values_together(site: Site, slot: Slot) -> Iterator[Program]:
    """Change equal arguments together, so that a pattern that needs them equal still matches."""

    def agrees(other: Slot) -> bool:
        alike = other.name == slot.name or (other.is_dim and slot.is_dim)
        return alike and literal(other.value) == literal(slot.value)

    if not (slot.given or slot.is_dim) or any(refs_in(slot.value)):
        return
    calls = site.program.calls
    places = [
        (at, other)
        for at, call in enumerate(calls)
        for other in slots(call)
        if (other.given or other.is_dim) and not any(refs_in(other.value)) and agrees(other)
    ]
    if len(places) < 2 or places[0][0] != site.at:
        return
    for value in _candidates(site, slot):
        edited = list(calls)
        for at, other in places:
            edited[at] = with_argument(edited[at], other.key, value)
        change = f"{slot.name} of {site}, and each like it, is {literal(value)}"
        yield changed(site.program, change, calls=tuple(edited))


def repeated_with_other_values(site: Site, slot: Slot) -> Iterator[Program]:
    """Repeat the call with one argument changed. A pass might treat the two as the same."""
    for value in _candidates(site, slot):
        editor = site.editor().set(slot, value)
        twin = editor.copy_of(editor.here[0], {})
        editor.here = [site.call, twin]
        editor.returning(*map(Ref, twin.results))
        yield editor.done(f"{site} is repeated with {slot.name} {literal(value)}")


def dynamic_size(site: Site, slot: Slot) -> Iterator[Program]:
    """Replace a number with a size that is known only at run time."""
    numeric = type(slot.value) in (int, float) and not slot.is_dim
    if not (site.program.dynamic and slot.given and numeric):
        return
    for name, given in site.program.inputs.items():
        shape = given.tensor.shape
        for dim in sorted(range(len(shape)), key=lambda dim: shape[dim] != slot.value):
            if shape[dim] > 1 and not isinstance(given.tensor, torch.nn.Parameter):
                editor = site.editor()
                editor.set(slot, editor.add_before(".size", Ref(name), dim))
                yield editor.done(f"{slot.name} of {site} is {name}.size({dim})")


def tensor_for_number(site: Site, slot: Slot) -> Iterator[Program]:
    """Pass a tensor in place of a number, or for an optional tensor that was left out."""
    if slot.type != "Tensor" or isinstance(slot.value, Ref) or not site.operands:
        return
    floats = [operand for operand in site.operands if operand.tensor.is_floating_point()]
    model = (floats or site.operands)[0]
    full = list(model.tensor.shape)
    for shape in (full, full[-1:], [1], full[:-1], [*full[:-1], 1], [], [*full[:-1], *full[-2:-1]]):
        editor = site.editor()
        new = editor.add_input_like(model.ref, shape)
        yield editor.set(slot, new).done(f"{slot.name} of {site} is a tensor of shape {shape}")
    yield site.editor().set(slot, model.ref).done(f"{slot.name} of {site} is {model}")
    if slot.optional:
        editor = site.editor()
        mask = editor.add_before(".gt", editor.add_input_like(model.ref, shape), 0)
        yield editor.set(slot, mask).done(f"{slot.name} of {site} is a mask")


def longer_list(site: Site, slot: Slot) -> Iterator[Program]:
    """Add a new input to a list of tensors."""
    members = [operand for operand in site.operands if operand.slot is slot]
    if slot.type != "List[Tensor]" or not members:
        return
    for at in (len(slot.value), 0, 1):
        editor = site.editor()
        new = editor.add_input_like(members[0].ref)
        editor.set(slot, [*slot.value[:at], new, *slot.value[at:]])
        change = f"{slot.name} of {site} has a new tensor at {at}"
        yield editor.done(change)
        if editor.later and site.results:  # the later calls may reject the larger result
            editor.later, editor.outputs = [], []
            yield editor.returning(*site.results).done(f"{change}, and the program ends there")


def reordered(site: Site) -> Iterator[Program]:
    """Swap two results, or two operands."""
    results = site.call.results
    for first, second in combinations(range(min(len(results), 4)), 2):
        names = list(results)
        names[first], names[second] = names[second], names[first]
        editor = site.editor()
        editor.here[0] = replace(site.call, results=tuple(names), edited=True)
        yield editor.done(f"results {first} and {second} of {site} are swapped")
    for one, other in combinations(site.operands[:5], 2):
        if one.ref != other.ref:
            editor = site.editor().set_operand(one, other.ref).set_operand(other, one.ref)
            yield editor.done(f"{one} and {other} are swapped in {site}")
    if site.call.op.startswith("operator.") and len(site.call.args) == 2:
        editor = site.editor()
        editor.here[0] = replace(site.call, args=site.call.args[::-1], edited=True)
        yield editor.done(f"the operands of {site} are swapped")


def respelt(site: Site) -> Iterator[Program]:
    """Pass a positional argument by keyword, or the other way round."""
    call = site.call
    if call.op.startswith(("aten.", "operator.")) or ":" in call.op:
        return  # tracing gives an aten op's arguments one form
    last = next((slot for slot in site.slots if slot.key == len(call.args) - 1), None)
    following = site.slots[len(call.args) : len(call.args) + 1]
    forms = []
    if last and last.key != 0 and last.name.isidentifier():
        forms.append((call.args[:-1], {last.name: last.value, **call.kwargs}))
    if following and following[0].given:
        rest = {key: value for key, value in call.kwargs.items() if key != following[0].key}
        forms.append(((*call.args, following[0].value), rest))
    for args, kwargs in forms:
        editor = site.editor()
        editor.here[0] = replace(call, args=args, kwargs=kwargs, edited=True)
        yield editor.done(f"{site} has {len(args)} positional arguments")


def _candidates(site: Site, slot: Slot) -> Iterator[Any]:
    rule = _RULES.get(slot.type)
    if slot.name in ("pin_memory", "non_blocking", "implicit", "generator") or rule is None:
        return
    values = list(rule(site, slot))
    if slot.optional:
        values.insert(2, None)
    seen = {literal(slot.value)}
    for value in values:
        if literal(value) not in seen:
            seen.add(literal(value))
            yield value


def _shape(site: Site) -> list[int]:
    return list(site.operands[0].tensor.shape) if site.operands else []


def _dims(site: Site, value: Any) -> list[int]:
    rank = max(len(_shape(site)), 1)
    now = value % rank if type(value) is int else -1
    others = [dim for dim in (rank - 1, 0, *range(rank)) if dim != now]
    return [*others[:1], now - rank, now, *others[1:], *(d - rank for d in others), rank, -rank - 1]


def _length(site: Site) -> int:
    """The size of the dimension that the call works along."""
    shape = _shape(site)
    dim = next((slot.value for slot in site.slots if slot.is_dim), 0)
    return shape[dim % len(shape)] if shape and type(dim) is int else 4


def _integers(site: Site, slot: Slot) -> list[Any]:
    if slot.is_dim:
        return _dims(site, slot.value)
    size = _length(site)
    by_name = {
        "start": [1, -1, -size, size // 2, 0, -size - 2, size],
        "end": [size - 1, -1, size, size + 3, size // 2, 1, 2**63 - 1],
        "step": [2, 3, 1],
        "index": [-1, 0, 1, size - 1, -size],
    }
    now = slot.value if type(slot.value) is int else 2
    return by_name.get(slot.name) or [now // 2, now + 1, now * 2, now - 1, 1, 0, -1]


def _integer_lists(site: Site, slot: Slot) -> list[Any]:
    now = list(slot.value) if isinstance(slot.value, list | tuple) else [slot.value]
    now = [item for item in now if item is not None]
    rank = len(_shape(site))
    orders = [now[::-1], [*now[1:], *now[:1]], [*now[:-2], *now[:-3:-1]]]
    if not all(type(item) is int for item in now):
        return orders
    if slot.is_dim:
        singles = [[dim] for dim in _dims(site, now[0] if len(now) == 1 else None)]
        negative = [dim - rank if dim >= 0 else dim + rank for dim in now]
        whole = list(range(rank))
        if len(now) > 1:
            return [*orders, whole, negative, *singles]
        return [singles[0], negative, whole, *singles[1:], []]
    if not now:
        return [[1], [2]]
    head, last = now[:-1], now[-1]
    found = [*orders, [*head, -1], [1, *now], [*head, last + 1], [*head, 1], [*head, last * 2]]
    if head:  # the same sum, for a split, and the same product, for a view
        step = max(min(now) // 2, 1)
        found[1:1] = [
            [now[0] + step, *now[1:-1], last - step],
            [*head[:-1], head[-1] * last],
            [*head[:-1], head[-1] * 2, last // 2],
            [*head, last // 2, last - last // 2],
            [now[0] + now[1], *now[2:]],
            [-1, *now[1:]],
        ]
    return [*found, [*head, 0], [*head, -last]]


def _numbers(site: Site, slot: Slot) -> list[Any]:
    now = slot.value
    if slot.type == "Tensor" and type(now) not in (int, float):
        # Only some built-in ops take a number where their schema says Tensor.
        is_second = isinstance(now, Ref) and slot.name == "other" and not is_opaque(site.call)
        return [2, 1, 0, 0.5] if is_second else []
    near = [-now, now + 1e-4, float(now), now * 2] if type(now) in (int, float) else []
    if slot.type == "float":
        return [float(value) for value in (*_NUMBERS[:3], *near, *_NUMBERS[3:])]
    return [*_NUMBERS[:6], *near, *_NUMBERS[6:]]


def _tensor_lists(site: Site, slot: Slot) -> list[Any]:
    now = list(slot.value or ())
    return [now[::-1], [*now, *now[:1]], now[:-1], [*now[1:], *now[:1]], now[:1], [None, *now]]


_RULES = {
    "int": _integers,
    "List[int]": _integer_lists,
    "number": _numbers,
    "float": _numbers,
    "Tensor": _numbers,
    "List[Tensor]": _tensor_lists,
    "bool": lambda site, slot: [not slot.value],
    "str": lambda site, slot: WORDS.get(slot.name, ()),
    "ScalarType": lambda site, slot: _DTYPES,
    "MemoryFormat": lambda site, slot: _FORMATS,
}


def _fit_source(site: Site, editor: Editor, changed: Slot, value: Any) -> None:
    """Resize `src` to fit the new bounds of an op such as `slice_scatter`."""
    source = next((operand for operand in site.operands if operand.slot.name == "src"), None)
    now = {slot.name: slot.value for slot in site.slots} | {changed.name: value}
    if source is None or changed.name not in ("dim", *_BOUNDS) or not now.keys() >= set(_BOUNDS):
        return
    shape = _shape(site)
    numbers = all(not isinstance(now[name], Ref) for name in ("dim", *_BOUNDS))
    if numbers and now["step"] and -len(shape) <= now["dim"] < len(shape):
        shape[now["dim"]] = len(range(shape[now["dim"]])[slice(*map(now.get, _BOUNDS))])
        if shape != list(source.tensor.shape):
            editor.feed(source, editor.add_input_like(source.ref, shape))
