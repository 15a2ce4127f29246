"""Checks inside the user's own process group, where one rank must neither send nor decide alone."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule
from torch.fx.node import map_arg

from vkpass.capture.capturing import Capture
from vkpass.capture.edit import Edit
from vkpass.compat.core import OpOverloadPacket
from vkpass.compat.distributed import Muted, unboxed
from vkpass.judging.effects import Refusal, all_nodes, operators
from vkpass.numeric.settings import Settings
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import is_collective, is_operator, is_torch_collective
from vkpass.ops.functions import overloads
from vkpass.ops.ordering import has_live_peers, may_communicate, silence
from vkpass.ops.wrappers import callee
from vkpass.results import Step, Verdict, not_checked

_CHANGED = (
    "the pass changes the collectives, which one rank cannot judge; "
    "check all ranks with vkpass.verify_ranks"
)


@contextmanager
def muted() -> Iterator[None]:
    """Send nothing, even from the Python between two graphs, which Dynamo runs for real."""
    mode = Muted(lambda op: is_operator(op) and is_torch_collective(op), may_communicate)
    with silence(), mode if has_live_peers() else nullcontext():
        yield


def without_sending(settings: Settings, edit: Edit) -> Settings:
    """Keep the graphs' collectives from running, so that the rest is judged region by region."""
    declared = settings.declarations
    refused = {op: Refusal(op) for op in _sending(declared, edit.before, edit.after or edit.before)}
    references = {**declared.references, **refused}
    options = settings.options.declaring(references=references)
    return replace(settings, options=options) if refused else settings


def would_send(capture: Capture, declared: Declarations) -> bool:
    return bool(_sending(declared, *(graph.history.untouched for graph in capture.graphs)))


def doubt_changed_collectives(step: Step, edit: Edit, declared: Declarations) -> None:
    """A stand-in from the user settles an op. So does a proof, for one of Inductor's own passes."""
    if not has_live_peers() or edit.after is None or step.verdict == Verdict.REFUTED:
        return
    is_settled = edit.by_inductor and step.verdict == Verdict.PROVED
    if not is_settled and _calls(edit.before, declared) != _calls(edit.after, declared):
        step.add(not_checked(_CHANGED))
        step.findings.insert(0, step.findings.pop())


def _sending(declared: Declarations, *modules: GraphModule) -> set[Any]:
    called = operators(*modules) if has_live_peers() else ()
    return {
        op for op in called if may_communicate(_overload(op)) and not declared.reference_for(op)
    }


def _overload(op: Any) -> Any:
    """Dynamo's graphs call packets."""
    return next(iter(overloads(op)), op) if isinstance(op, OpOverloadPacket) else op


def _calls(module: GraphModule, declared: Declarations) -> list[Any]:
    """Each collective with its constant arguments, in order."""
    found = []
    for node in all_nodes(module):
        op = _overload(callee(node))
        if is_collective(op) and isinstance(declared.reference_for(op), Refusal | None):
            constants = map_arg((*node.args, *node.kwargs.values()), lambda _: None)
            found.append((op, [str(unboxed(value)) for value in constants]))
    return found
