"""The functional variant of an in-place or `out=` operator, found by its signature."""

from functools import cache
from typing import Any

import torch

from vkpass.compat.core import schema_of
from vkpass.passes.support.effects import mutable_names
from vkpass.passes.support.views import returns_alias


def out_names(op: Any) -> list[str]:
    return [a.name for a in schema_of(op).arguments if a.is_out]


@cache
def functional_variant(op: Any) -> Any:
    """For example `add` for `add_` and `add.out`. None unless the op writes just one argument."""
    if op.namespace != "aten" or len(mutable_names(op)) != 1:
        return None
    if not returns_alias(op) and schema_of(op).returns:
        return None
    name = schema_of(op).name.partition("::")[2]
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    for packet in (getattr(torch.ops.aten, n, None) for n in (f"{stem}_functional", stem)):
        for variant in (getattr(packet, o) for o in packet.overloads()) if packet else ():
            is_functional = not mutable_names(variant) and not returns_alias(variant)
            if is_functional and _signature(variant) == _signature(op):
                return variant
    return None


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema_of(op).arguments if not a.is_out]
