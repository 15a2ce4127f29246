"""Why a pattern pass did not fire: its closest match, where that failed, and the likely cause."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vkpass.capture.edit import Edit
from vkpass.compat import patterns
from vkpass.compat.core import OpOverloadPacket
from vkpass.compat.patterns import Mismatch, PatternCall
from vkpass.differ import op_label
from vkpass.judging import near_misses
from vkpass.judging.near_misses import Attempt
from vkpass.ops.effects import is_operator
from vkpass.ops.observing import traced_value
from vkpass.ops.origin import source_line
from vkpass.ops.wrappers import callee, functionalized_version, is_functionalized
from vkpass.results import brief
from vkpass.values.example import describe, meta_twin

aten = torch.ops.aten

_MOST_ATTEMPTS = 20_000
_CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default, aten.to.dtype)
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


@dataclass
class _Miss:
    entry: Any
    module: GraphModule
    root: Node | None = None
    attempt: Attempt | None = None

    @property
    def calls(self) -> list[PatternCall]:
        return near_misses.calls(self.entry)

    @property
    def name(self) -> str:
        return patterns.pattern_name(self.entry) or f"the pattern for {_label(self.calls[0])}"

    def closeness(self, present: set[Any]) -> tuple[bool, int, float]:
        """A sort key, highest for a whole match. Matching only a `getitem` does not count."""
        attempt = self.attempt or Attempt()
        matched = attempt.matched - (self.root is not None and self.root.target is operator.getitem)
        known = sum(call.wrapped in present for call in self.calls if is_operator(call.wrapped))
        return bool(attempt.match), matched + known, matched / len(self.calls)


def why_not(edit: Edit) -> list[str]:
    """Notes for the step of a pass that applied Inductor's pattern matcher and did not fire."""
    if not edit.matchers:
        return []
    entries = [entry for matcher in edit.matchers for entry in patterns.entries(matcher)]
    if not entries:
        return ["did not fire: its pattern matcher holds no pattern"]
    try:
        misses = [_closest(entry, edit.before, _MOST_ATTEMPTS // len(entries)) for entry in entries]
        present = {callee(node) for node in edit.before.graph.nodes}
        return list(_explain(max(misses, key=lambda miss: miss.closeness(present))))
    # The user's `extra_check` may raise. The verdict does not depend on this.
    except Exception as error:
        return [f"did not fire, and looking for the cause raised {brief(error)}"]


def _closest(entry: Any, module: GraphModule, most: int) -> _Miss:
    targets = patterns.roots(entry)
    best = _Miss(entry, module)
    for node in [node for node in module.graph.nodes if node.target in targets][: most + 1]:
        attempt = near_misses.attempt(functools.partial(entry.pattern.match, node))
        rank = bool(attempt.match), attempt.matched
        if best.attempt is None or rank > (bool(best.attempt.match), best.attempt.matched):
            best.root, best.attempt = node, attempt
    return best


def _explain(miss: _Miss) -> Iterator[str]:
    attempt = miss.attempt
    if attempt is None or miss.root is None:
        yield f"did not fire: the graph has no {_label(miss.calls[0])}, where {miss.name} ends"
    else:
        found = f"{attempt.matched} of its {len(miss.calls)} ops found"
        yield f"did not fire: the closest match is {miss.name} at {_place(miss.root)}, with {found}"
        if attempt.match:
            match, attempt = attempt.match, near_misses.attempt_check(miss.entry, attempt.match)
            if attempt.match or not attempt.kind:
                yield _refusal(miss.entry, match, accepted=bool(attempt.match))
                return
        yield f"it fails at {_place(attempt.found)}: {_condition(attempt)}"
    if cause := next(filter(None, (rule(miss, attempt or Attempt()) for rule in _CAUSES)), None):
        yield f"likely cause: {cause}"


def _condition(attempt: Attempt) -> str:
    found, expected = attempt.found, attempt.expected
    if attempt.kind is Mismatch.OP and expected:
        actual = op_label(found) if isinstance(found, Node) else repr(found)
        return f"the pattern has {_label(expected)} there, and the graph has {actual}"
    if attempt.kind is Mismatch.USERS and expected:
        users = ", ".join("the output" if u.op == "output" else u.name for u in found.users)
        return f"the pattern allows it {_count(expected.users or 0)}, and it is read by {users}"
    if attempt.constants:
        return "an argument is {!r}, and the pattern has {!r}".format(*attempt.constants)
    return attempt.explanation or "a constant differs"


def _refusal(entry: Any, match: Any, *, accepted: bool) -> str:
    """Why a pattern did not fire although all its nodes matched."""
    if near_misses.spans_a_mutation(match.nodes):
        return "likely cause: an in-place op lies between its nodes, and no match may span one"
    if accepted:
        return "it matches and its extra_check holds, so its handler left the graph as it was"
    check = patterns.registered_with(entry).get("extra_check", entry.extra_check)
    operands = [*match.args, *match.kwargs.values()]
    values = {n.name: meta_twin(traced_value(n), {}) for n in operands if isinstance(n, Node)}
    given = ", ".join(f"{name}: {describe(value)}" for name, value in values.items())
    hint = "; likely cause: a dtype, as the check reads one" if _mentions_dtype(check) else ""
    return f"it fails its extra_check {getattr(check, '__name__', check)} on {given}{hint}"


def _mentions_dtype(check: Any) -> bool:
    return "dtype" in getattr(getattr(inspect.unwrap(check), "__code__", None), "co_names", ())


def _functionalization(miss: _Miss, attempt: Attempt) -> str | None:
    for call in miss.calls:
        wanted = next(filter(None, map(functionalized_version, call.targets)), None)
        ops = [call.wrapped] if wanted else call.targets
        nodes = [n for n in miss.module.graph.nodes if is_operator(op := callee(n)) and op in ops]
        forms = {functionalized_version(node.target) for node in nodes}
        if not nodes or wanted in forms:
            continue
        op, form = callee(nodes[0]), forms.pop()
        if wanted and form:
            return (
                f"v{wanted} against v{form} functionalization: the pattern has {op} in "
                f"{_label(call).partition('(')[0]}, and the graph in {nodes[0].target}; set "
                f"Inductor's enable_auto_functionalized_v2 to {wanted == 2}"
            )
        if wanted:
            return f"the wrong stage: {op} is not functionalized here, as it is at post_grad"
        return f"the wrong stage: {op} is functionalized here, and the pattern calls it directly"
    return None


def _stage(miss: _Miss, attempt: Attempt) -> str | None:
    graph = miss.module.graph
    wants_aten = any(map(_is_aten_level, (t for call in miss.calls for t in call.targets)))
    if any("example_value" in node.meta and "val" not in node.meta for node in graph.nodes):
        missing = attempt.kind in (Mismatch.OP, None)
        if wants_aten and missing:
            return "the wrong stage: the pattern has aten ops, and pre_grad has torch functions"
        return None
    if not wants_aten:
        return "the wrong stage: the pattern has torch functions, which only pre_grad has"
    return None


def _extra_user(miss: _Miss, attempt: Attempt) -> str | None:
    if attempt.kind is not Mismatch.USERS or not attempt.expected:
        return None
    if len(attempt.found.users) < (attempt.expected.users or 0):
        return None
    return f"an extra user of {attempt.found.name}, whose value the replacement would not keep"


def _view(miss: _Miss, attempt: Attempt) -> str | None:
    node, expected = attempt.found, attempt.expected
    if attempt.kind is not Mismatch.OP or not isinstance(node, Node) or not expected:
        return None
    if node.target in _RESHAPES and any(target in _RESHAPES for target in expected.targets):
        return "the wrong stage: Inductor turns each view into a reshape before post_grad"
    source: Any = node
    while isinstance(source, Node) and _is_view(source):
        source = source.args[0]
    if source is not node and getattr(source, "target", None) in expected.targets:
        return f"a view in between: {node.name} ({op_label(node)}) stands after {source.name}"
    return None


def _dtype(miss: _Miss, attempt: Attempt) -> str | None:
    node, expected = attempt.found, attempt.expected
    if attempt.constants and any(isinstance(c, torch.dtype) for c in attempt.constants):
        return "a dtype: the pattern was made for {1}, and the graph has {0}".format(
            *attempt.constants
        )
    if attempt.kind is not Mismatch.OP or not isinstance(node, Node) or not expected:
        return None
    dtype = getattr(traced_value(node), "dtype", None)
    if node.target in _CASTS:
        source = getattr(traced_value(node.all_input_nodes[0]), "dtype", None)
        return f"a dtype: the graph converts {source} to {dtype} there, and the pattern does not"
    if any(target in _CASTS for target in expected.targets):
        return f"a dtype: the pattern converts there, and the graph stays in {dtype}"
    return None


def _missing_cast(miss: _Miss, attempt: Attempt) -> str | None:
    if miss.root is None and any(target in _CASTS for target in miss.calls[0].targets):
        return "a dtype: the pattern ends in a conversion, which a graph in this dtype lacks"
    return None


def _decomposition(miss: _Miss, attempt: Attempt) -> str | None:
    if attempt.kind not in (Mismatch.OP, None):
        return None
    nodes = miss.module.graph.nodes
    present = {node.target for node in nodes}
    for target in (attempt.expected or miss.calls[0]).targets:
        if target not in present and near_misses.is_decomposed(target):
            return f"the wrong stage: Inductor decomposes {target} before post_grad"
    suspects = [attempt.found] if attempt.kind else nodes
    for target in (getattr(node, "target", None) for node in suspects):
        if is_operator(target) and near_misses.is_decomposed(target):
            return f"the wrong stage: the graph has {target} whole, and post_grad decomposes it"
    return None


_CAUSES: tuple[Callable[[_Miss, Attempt], str | None], ...] = (
    _functionalization,
    _stage,
    _extra_user,
    _view,
    _dtype,
    _missing_cast,
    _decomposition,
)


def _is_aten_level(target: Any) -> bool:
    return is_operator(target) or isinstance(target, OpOverloadPacket) or is_functionalized(target)


def _is_view(node: Node) -> bool:
    target: Any = node.target
    return target in _RESHAPES or (is_operator(target) and target.is_view)


def _label(call: PatternCall) -> str:
    target = call.targets[0]
    name = str(target) if _is_aten_level(target) else getattr(target, "__name__", str(target))
    return f"{name}({call.wrapped})" if is_functionalized(target) else name


def _place(node: Any) -> str:
    line = source_line(node) if isinstance(node, Node) else None
    return f"{node} ({line})" if line else str(node)


def _count(users: int) -> str:
    return f"{users} user{'s' * (users != 1)}"
