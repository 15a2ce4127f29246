"""`count`, `present` and `absent`: what a user expects of the graphs around the passes."""

import difflib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vkpass.compat.core import HigherOrderOperator, OpOverload, OpOverloadPacket
from vkpass.compat.custom_ops import overload_of
from vkpass.compat.export import operator_behind
from vkpass.compat.triton_nodes import is_launch, jit_function, raw_triton_launch, read_launch
from vkpass.differ.labels import PUBLIC_HOMES, aten_packet, op_label, target_label
from vkpass.ops.layers import layer_in
from vkpass.ops.observing import attribute
from vkpass.ops.ordering import is_kernel
from vkpass.ops.wrappers import FUNCTIONAL_WRAPPERS, wrapped_op
from vkpass.results import Expectation, UsageError
from vkpass.values.snapshot import DIALECT_OP

Selector = Callable[[Node], bool]


@dataclass(frozen=True)
class Count:
    """One member of `expect=`. Made by `count`, `present` and `absent`."""

    op: Any
    claim: str
    holds: Callable[[int, int], bool]
    wrapped: bool | None = None

    def check(self, before: Sequence[GraphModule], after: Sequence[GraphModule]) -> Expectation:
        """Count over every graph before the first pass and after the last, subgraphs included."""
        olds, news = list(_calls(before)), list(_calls(after))
        selects = _selector(self.op, olds + news)
        tallies = [
            Counter(op_label(node) for node in nodes if selects(node) and self._has_form(node))
            for nodes in (olds, news)
        ]
        old, new = (tally.total() for tally in tallies)
        found = f"{old} before, {new} after"
        if tallies[1].keys() - {_name(self.op)}:
            found += f" ({', '.join(f'{n} {label}' for label, n in sorted(tallies[1].items()))})"
        return Expectation(str(self), self.holds(old, new), found)

    def _has_form(self, node: Node) -> bool:
        return self.wrapped is None or self.wrapped == (node.target in FUNCTIONAL_WRAPPERS)

    def __repr__(self) -> str:
        form = {None: "", True: "wrapped ", False: "unwrapped "}[self.wrapped]
        return f"{form}{_name(self.op)} {self.claim}"


def count(
    op: Any,
    before: int | None = None,
    after: int | None = None,
    *,
    delta: int | None = None,
    wrapped: bool | None = None,
) -> Count:
    """Expect so many calls of `op` before the first pass, after the last, or as a change.

    `op` is an overload, a packet, a `custom_op`, a higher-order op, a Triton kernel, a Python
    function, a module class or the name of one. Calls inside a functional wrapper count too;
    `wrapped=True` counts only those, and `wrapped=False` only direct, in-place calls.
    """
    given = {"before": before, "after": after, "delta": delta}
    given = {name: number for name, number in given.items() if number is not None}
    if not given:
        raise UsageError("count needs at least one of before=, after= and delta=")
    for name, number in given.items():
        if type(number) is not int or (number < 0 and name != "delta"):
            kind = "an integer" if name == "delta" else "a count"
            raise UsageError(f"{name} should be {kind}, not {number!r}")
    if before is not None and after is not None and delta not in (None, after - before):
        raise UsageError(f"delta={delta} contradicts before={before} and after={after}")

    def holds(old: int, new: int) -> bool:
        return before in (None, old) and after in (None, new) and delta in (None, new - old)

    claim = ", ".join(f"{name}={number}" for name, number in given.items())
    return _expect(op, f"has count {claim}", holds, wrapped)


def present(op: Any, *, wrapped: bool | None = None) -> Count:
    """Expect a call of `op` after the last pass. The arguments are as for `count`."""
    return _expect(op, "is present", lambda old, new: new > 0, wrapped)


def absent(op: Any, *, wrapped: bool | None = None) -> Count:
    """Expect no call of `op` after the last pass. The arguments are as for `count`."""
    return _expect(op, "is absent", lambda old, new: new == 0, wrapped)


def _expect(op: Any, claim: str, holds: Callable[[int, int], bool], wrapped: Any) -> Count:
    if not (isinstance(op, str) or callable(op) or is_kernel(op)):
        raise UsageError(f"op should be an operator, a kernel, a function or a name, not {op!r}")
    if wrapped is not None and not isinstance(wrapped, bool):
        raise UsageError(f"wrapped should be True, False or None, not {wrapped!r}")
    return Count(overload_of(op), claim, holds, wrapped)


def _name(op: Any) -> str:
    if isinstance(op, str):
        return op
    return target_label(jit_function(op) if is_kernel(op) else op)


def _calls(modules: Sequence[GraphModule]) -> Iterator[Node]:
    queue = list(modules)
    seen = set(map(id, queue))
    for module in queue:
        for node in module.graph.nodes:
            if node.op.startswith("call_"):
                yield node
            inner = attribute(module, node) if node.op in ("get_attr", "call_module") else None
            if isinstance(inner, GraphModule) and id(inner) not in seen:
                seen.add(id(inner))
                queue.append(inner)


def _callees(node: Node) -> tuple[Any, ...]:
    inner = wrapped_op(node) or node.meta.get(DIALECT_OP)
    return (node.target,) if inner is None else (node.target, inner)


def _selector(op: Any, nodes: list[Node]) -> Selector:
    if isinstance(op, str):
        return _select_by_name(op, nodes)
    if is_kernel(op):
        kernel = jit_function(op)
        return lambda n: (
            is_launch(n.target) and jit_function(read_launch(n.kwargs).kernel) is kernel
        )
    if isinstance(op, OpOverload):
        # Before AOTAutograd a graph may call the packet, which is this op if it has no other.
        same = (op, op.overloadpacket) if len(op.overloadpacket.overloads()) == 1 else (op,)
        return lambda n: any(callee in same for callee in _callees(n))
    if isinstance(plain := operator_behind(op) or op, OpOverloadPacket):
        return lambda n: _calls_packet(n, plain) or aten_packet(op_label(n)) is plain
    if isinstance(op, type):
        return lambda n: (
            n.op == "call_module" and type(layer_in(attribute(n.graph.owning_module, n))) is op
        )
    # Tracing turns `torch.relu` into `aten.relu`, which must still count as a call of it.
    label = target_label(op)
    packet, method = aten_packet(label), label.startswith("Tensor.")
    return lambda n: (
        any(callee is op for callee in _callees(n))
        or (method and op_label(n) == label)
        or (packet is not None and _calls_packet(n, packet))
    )


def _calls_packet(node: Node, packet: Any) -> bool:
    return any(getattr(callee, "overloadpacket", callee) is packet for callee in _callees(node))


def _select_by_name(spelling: str, nodes: list[Node]) -> Selector:
    name = spelling.strip().replace("torch.ops.", "").replace("::", ".")
    outer, bracket, inner = name.partition("(")
    if bracket and inner.endswith(")") and "(" not in inner:
        both = _select_by_name(outer, nodes), _select_by_name(inner[:-1], nodes)
        return lambda n: both[0](n) and both[1](n)
    if (op := _resolve(name)) is not None:
        return _selector(op, nodes)
    known = {label for node in nodes for label in _names(node)}
    if name in known or _is_loaded_kernel(name):
        return lambda n: name in _names(n)
    known |= {label.rpartition(".")[0] for label in known if label.count(".") == 2}
    close = difflib.get_close_matches(name, sorted(known), n=3)
    hint = f"; did you mean {' or '.join(close)}?" if close else '; names look like "aten.mm"'
    raise UsageError(f"no op, kernel or function is named {spelling!r}{hint}")


def _names(node: Node) -> list[str]:
    """The label of a call; for a wrapper, its name and that of what it wraps."""
    return op_label(node).removesuffix(")").split("(")


def _resolve(name: str) -> Any:
    if name == target_label(raw_triton_launch):
        return raw_triton_launch
    home, _, last = name.rpartition(".")
    if home in PUBLIC_HOMES or home == "nn":
        found = getattr(PUBLIC_HOMES.get(home, torch.nn), last, None)
        return found if callable(found) else None
    found = torch.ops
    for part in (name if home else f"higher_order.{name}").split("."):
        found = getattr(found, part, None) if part else None
    return found if isinstance(found, OpOverload | OpOverloadPacket | HigherOrderOperator) else None


def _is_loaded_kernel(name: str) -> bool:
    scopes = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return any(is_kernel(scope.get(name)) for scope in scopes)
