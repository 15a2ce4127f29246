"""Running passes on a graph and its subgraphs, with a snapshot between each two."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from vkpass.capture import vllm
from vkpass.capture.calling import NamedPass
from vkpass.capture.sizes import DynamicSizes
from vkpass.capture.snapshot import InvalidGraph, placeholders, same_graph, snapshot, subgraphs
from vkpass.ops.origin import is_users_file
from vkpass.results import Finding, Kind, UsageError, Verdict, brief
from vkpass.results.progress import announce

LARGEST_GRAPH = 1_000_000


@dataclass
class Edit:
    """What one pass did to one graph."""

    name: str
    graph: str
    before: GraphModule
    after: GraphModule | None
    """`before` itself if the pass did not fire, and None if it crashed."""
    sizes: DynamicSizes | None = None
    new_guards: list[Any] = field(default_factory=list)
    """The conditions on dynamic sizes that the pass added."""
    crash: Finding | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def fired(self) -> bool:
        return self.after is not self.before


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
    module: GraphModule, name: str, passes: Sequence[NamedPass], *, is_inference: bool, sort: bool
) -> History:
    """Apply every pass: to subgraphs first, as Inductor does. A crashed pass is rolled back."""
    refuse_if_huge(len(module.graph.nodes))
    untouched = current = snapshot(module)
    children = {}
    for path, subgraph in list(subgraphs(module)):
        child = run_passes(subgraph, f"{name}/{path}", passes, is_inference=is_inference, sort=sort)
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
        edit, module = record_edit(
            member.name, name, current, lambda m=member, g=module: m.run(g, is_inference), sort
        )
        edits.append(edit)
        current = edit.after or current
    return History(name, untouched, current, edits, children)


def record_edit(
    name: str, graph: str, before: GraphModule, apply: Callable[..., GraphModule], sort: bool
) -> tuple[Edit, GraphModule]:
    """Run `apply`, which edits a twin of `before`. Also returns the module to go on with."""
    edit = Edit(name, graph, before, None, DynamicSizes.of(before))
    try:
        live = apply()
    except (Exception, SystemExit) as error:
        edit.crash = _raised(error)
        return edit, snapshot(before)
    finish_edit(edit, live, sort)
    if edit.crash:
        return edit, snapshot(before)
    if edit.fired:
        live.recompile()
    return edit, live


def finish_edit(edit: Edit, live: GraphModule, sort: bool) -> None:
    """Fill in what a pass made of `edit.before`, now that it has returned."""
    if edit.sizes and (now := DynamicSizes.of(edit.before)):
        known = set(edit.sizes.conditions)
        edit.new_guards = [condition for condition in now.conditions if condition not in known]
    try:
        edit.after = edit.before if same_graph(edit.before, live) else snapshot(live, sort=sort)
        had, has = len(placeholders(edit.before)), len(placeholders(edit.after))
        if had != has:
            raise InvalidGraph(f"it takes {has} inputs, and its caller passes {had}")
    except InvalidGraph as error:
        edit.after = None
        message = f"the pass left an invalid graph: {error}"
        edit.crash = Finding(Kind.INVALID_GRAPH, message, Verdict.CRASHED)


def _raised(error: BaseException) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    while len(frames) > 1 and frames[0].filename.startswith(__file__.removesuffix("editing.py")):
        del frames[0]
    own = [frame for frame in frames if is_users_file(frame.filename)]
    message = f"the pass raised {brief(error)}"
    if isinstance(error, AttributeError) and "'Graph' object" in str(error):
        message += "; if it wants the GraphModule, wrap it in vkpass.on_module"
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return Finding(
        Kind.PASS_RAISED,
        message,
        Verdict.CRASHED,
        source=f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else None,
        detail="Traceback (most recent call last):\n" + "".join(lines),
    )
