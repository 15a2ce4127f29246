"""The arguments of a call, as its schema describes them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.ops.effects import is_custom, is_operator
from vkpass.programs.program import Call, Ref, callee, is_kernel, refs_in

_OPERATOR_TWINS = {
    "truediv": "div",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
}
_TYPE_OF_VALUE = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    Ref: "Tensor",
}


@dataclass(frozen=True)
class Slot:
    """One parameter of a call, with its given or default value."""

    key: int | str
    """Its position among the call's arguments, or its keyword."""
    name: str
    type: str
    """The type in the schema, without `Optional`: "Tensor", "number", "List[int]"."""
    value: Any
    optional: bool = False
    written: bool = False
    given: bool = True
    required: bool = True

    @property
    def is_dim(self) -> bool:
        """True for `dim0` or `start_dim`, but not for a size such as `head_dim`."""
        stem = self.name.rstrip("012s").removeprefix("start_").removeprefix("end_")
        return stem in ("dim", "axi", "axe", "dimension", "source", "destination")


def slots(call: Call) -> list[Slot]:
    """List every parameter of the call's schema. Without a schema, list the given arguments."""
    op = operator_of(call)
    if op is None:
        given: list[tuple[Any, Any]] = [*enumerate(call.args), *call.kwargs.items()]
        writes = call.stem.endswith("_") or call.stem == "setitem"
        return [
            Slot(key, str(key), _type_of(value), value, written=writes and key == 0)
            for key, value in given[is_kernel(call.op) :]
        ]
    found = []
    for position, slot in enumerate(declared_slots(op)):
        if position < len(call.args):
            slot = replace(slot, key=position, value=call.args[position], given=True)
        elif slot.name in call.kwargs:
            slot = replace(slot, value=call.kwargs[slot.name], given=True)
        found.append(slot)
    return found


@cache
def declared_slots(op: Any) -> tuple[Slot, ...]:
    found = []
    for argument in schema_of(op).arguments:
        kind = str(argument.real_type).replace("SymInt", "int")
        optional = kind.startswith("Optional[")
        kind = kind.replace("Optional[Tensor]", "Tensor")
        kind = kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind
        written = bool(argument.alias_info and argument.alias_info.is_write)
        name, required = argument.name, not argument.has_default_value()
        found.append(
            Slot(name, name, kind, argument.default_value, optional, written, False, required)
        )
    return tuple(found)


def operator_of(call: Call) -> Any:
    """The call's operator. For a torch function or a method, the overload that fits it."""
    if is_operator(target := callee(call.op)):
        return target
    if ":" in call.op:
        return None
    return next((op for op in overloads_of(call) if _fits(op, call)), None)


def overloads_of(call: Call) -> Iterator[Any]:
    target = callee(call.op)
    if is_operator(target):
        packet = target.overloadpacket
    elif call.op.startswith("torch.ops."):
        packet = target
    else:
        packet = getattr(torch.ops.aten, _OPERATOR_TWINS.get(call.stem, call.stem), None)
    for name in packet.overloads() if hasattr(packet, "overloads") else ():
        op = getattr(packet, name)
        schema = schema_of(op)
        in_script_only = not any(
            "Tensor" in str(a.type) for a in (*schema.arguments, *schema.returns)
        )
        if not in_script_only and not any(argument.is_out for argument in schema.arguments):
            yield op


def _fits(op: Any, call: Call) -> bool:
    declared = declared_slots(op)
    positional = [a.name for a in schema_of(op).arguments if not a.kwarg_only]
    if len(call.args) > len(positional):
        return False
    given = {**dict(zip(positional, call.args, strict=False)), **call.kwargs}
    if not given.keys() <= {slot.name for slot in declared}:
        return False
    return all(
        _accepts(slot, given[slot.name]) if slot.name in given else not slot.required
        for slot in declared
    )


def _accepts(slot: Slot, value: Any) -> bool:
    kind = _type_of(value)
    if value is None:
        return slot.optional
    if kind in ("int", "float"):
        return slot.type in (kind, "number", "float", "Tensor") or (
            slot.is_dim and slot.type == "List[int]"
        )
    return slot.type == kind or not kind


def _type_of(value: Any) -> str:
    if isinstance(value, list | tuple) and value:
        kinds = {_type_of(item) for item in value}
        return "List[int]" if "int" in kinds else f"List[{min(kinds)}]"
    return _TYPE_OF_VALUE.get(type(value), "")


def with_argument(call: Call, key: int | str, value: Any) -> Call:
    if isinstance(key, int):
        return replace(call, args=(*call.args[:key], value, *call.args[key + 1 :]), edited=True)
    op = call.op
    if op.startswith("operator."):  # `a + b` has no room for a keyword
        op = "." + _OPERATOR_TWINS.get(call.stem, call.stem)
    return replace(call, op=op, kwargs={**call.kwargs, key: value}, edited=True)


def written_by(call: Call) -> list[str]:
    return [ref.name for slot in slots(call) if slot.written for ref in refs_in(slot.value)]


def is_opaque(call: Call) -> bool:
    """True for the user's own code, which may do anything."""
    return ":" in call.op or is_custom(operator_of(call))


def has_effects(call: Call) -> bool:
    return not call.results or bool(written_by(call))
