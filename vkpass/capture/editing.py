"""Running passes on a graph and its subgraphs, with a snapshot between each two."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from vkpass.capture import vllm
from vkpass.capture.calling import NamedPass
from vkpass.capture.edit import Edit
from vkpass.capture.managers import is_manager, members_recorded
from vkpass.capture.recording import Recorder
from vkpass.compat.patterns import matches_routed
from vkpass.results import Finding, Kind, UsageError, Verdict
from vkpass.results.progress import announce
from vkpass.values.footprint import Footprint
from vkpass.values.snapshot import snapshot, subgraphs

__all__ = ["Edit", "History", "refuse_if_huge", "run_passes"]

LARGEST_GRAPH = 1_000_000


@dataclass
class History:
    """One graph, from the moment that the first pass gets it."""

    name: str
    untouched: GraphModule
    final: GraphModule
    edits: list[Edit]
    children: dict[str, "History"]
    """Its subgraphs, by attribute name."""


def refuse_if_huge(nodes: int) -> None:
    if nodes > LARGEST_GRAPH:
        raise UsageError(f"the graph has more than {LARGEST_GRAPH:,} nodes, which is the limit")


def run_passes(
    module: GraphModule,
    name: str,
    passes: Sequence[NamedPass],
    inputs: Footprint,
    *,
    is_inference: bool,
    sort: bool,
) -> History:
    """Apply every pass: to subgraphs first, as Inductor does. A crashed pass is rolled back.

    So is a pass that edits one of `inputs`, the tensors that the graph will be called with.
    """
    refuse_if_huge(len(module.graph.nodes))
    untouched = current = snapshot(module)
    children, flags = {}, {"is_inference": is_inference, "sort": sort}
    for path, subgraph in list(subgraphs(module)):
        child = run_passes(subgraph, f"{name}/{path}", passes, inputs, **flags)
        children[path] = child
        setattr(module, path, snapshot(child.final))
    if children:
        current = snapshot(module)
    edits = []
    for done, member in enumerate(passes):
        announce(f"running {member.name} on {name}", done, len(passes))
        if reason := vllm.reason_to_skip(member.function):
            edits.append(Edit(member.name, name, current, current, notes=[reason]))
            continue
        with inputs.kept():
            made, module = _apply(member, module, current, name, **flags)
            edited = list(dict.fromkeys(inputs.changed()))
        if edited and not any(edit.crash for edit in made):
            made = [Edit(member.name, name, current, None, crash=_edited_inputs(edited))]
            module = snapshot(current)
        edits += made
        current = next((edit.after for edit in reversed(made) if edit.after), current)
    return History(name, untouched, current, edits, children)


def _edited_inputs(names: list[str]) -> Finding:
    message = (
        f"the pass changed the model's own {', '.join(names[:4])}, which was undone. The graph "
        "takes that as an input, so the two graphs alone do not show what the pass did; compute "
        "the new value in the graph, or compare the model before and after with vkpass.compare"
    )
    return Finding(Kind.NOT_CHECKED, message, Verdict.UNKNOWN)


def _apply(
    member: NamedPass,
    module: GraphModule,
    before: GraphModule,
    graph: str,
    *,
    is_inference: bool,
    sort: bool,
) -> tuple[list[Edit], GraphModule]:
    """One edit, or one for each member of a manager. Also returns the module to go on with."""
    recorder = Recorder(module, graph, before, sort=sort, strict=True)

    def call() -> GraphModule:
        if not is_manager(member.function):
            recorder.calls(member.function)
            return member.run(module, is_inference)
        with members_recorded(recorder, member.function):
            return member.run(module, is_inference)

    with matches_routed(recorder):
        try:
            recorder.run(member.name, call, own=False, adopt=True)
        except (Exception, SystemExit):
            if not (recorder.edits and recorder.edits[-1].crash):
                raise
    for position, edit in enumerate(recorder.edits):
        if edit.crash:
            return recorder.edits[: position + 1], snapshot(edit.before)
    if any(edit.fired for edit in recorder.edits):
        recorder.module.recompile()
    return recorder.edits, recorder.module
