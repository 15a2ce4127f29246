"""What one pass did to one graph."""

import traceback
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from vkpass.ops.framework import FRAMEWORK
from vkpass.ops.origin import is_engine_file, users_frame
from vkpass.results import Finding, Kind, Undecidable, Verdict, brief, not_checked
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import OWN_CODE, InvalidGraph, placeholders, same_graph, snapshot


@dataclass
class Edit:
    name: str
    graph: str
    """The name of the graph, such as "forward" or "backward 2"."""
    before: GraphModule
    after: GraphModule | None
    """`before` itself if the pass did not fire, and None if it crashed."""
    sizes: DynamicSizes | None = None
    new_guards: list[Any] = field(default_factory=list)
    """The conditions on dynamic sizes that the pass added."""
    lost_size: Finding | None = None
    """Set if an exported program now rejects a size that it used to take."""
    crash: Finding | None = None
    notes: list[str] = field(default_factory=list)
    by_inductor: bool = False
    matchers: list[Any] = field(default_factory=list)
    """The `PatternMatcherPass` objects that the pass applied."""
    removes_dead_code: bool = False
    """True for a pass that declares this as its job. Removing dead code then counts as firing."""
    for_inference: bool = False
    """True for a pass whose framework never computes gradients."""
    doubts: list[Finding] = field(default_factory=list)
    """Findings about what the pass did outside the graph, which comparing graphs cannot show."""

    @property
    def fired(self) -> bool:
        """True for any change, even one to dead code."""
        return self.after is not self.before

    @property
    def added_nodes(self) -> int:
        """Negative if the graph shrank."""
        return len((self.after or self.before).graph.nodes) - len(self.before.graph.nodes)


def finish_edit(edit: Edit, live: GraphModule, sort: bool, new_code: bool = False) -> None:
    """Complete `edit` from `live`, the module as the pass left it.

    `new_code` says that the pass changed the module's hooks, `forward` or generated code.
    """
    if edit.sizes and (now := DynamicSizes.of(edit.before)):
        known = set(edit.sizes.conditions)
        edit.new_guards = [condition for condition in now.conditions if condition not in known]
    try:
        edit.after = edit.before
        if new_code or not same_graph(edit.before, live):
            own_code = new_code or OWN_CODE in edit.before.meta
            edit.after = snapshot(live, sort=sort, own_code=own_code)
        had, has = len(placeholders(edit.before)), len(placeholders(edit.after))
        if had != has:
            raise InvalidGraph(f"it takes {has} inputs, and its caller passes {had}")
    except InvalidGraph as error:
        edit.after, edit.crash = None, invalid_graph(error)


def invalid_graph(error: InvalidGraph) -> Finding:
    return Finding(Kind.INVALID_GRAPH, f"the pass left an invalid graph: {error}", Verdict.CRASHED)


def raised(error: BaseException) -> Finding:
    """The finding for an exception that came out of a pass."""
    if isinstance(error, Undecidable):
        return not_checked(str(error))
    if isinstance(error, AttributeError) and (reason := FRAMEWORK.reason_it_cannot_run(error)):
        return not_checked(reason)
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if not is_engine_file(frame.filename)] or frames[-1:]
    own = users_frame(frame for frame in frames if frame.line)
    message = f"the pass raised {brief(error)}"
    if isinstance(error, AttributeError) and "'Graph' object" in str(error):
        message += "; if it wants the GraphModule, wrap it in vkpass.on_module"
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return Finding(
        Kind.PASS_RAISED,
        message,
        Verdict.CRASHED,
        source=f"{own.filename}:{own.lineno}: {own.line}" if own else None,
        detail="Traceback (most recent call last):\n" + "".join(lines),
    )


def internal_fault(error: BaseException) -> Finding:
    """The finding for a bug in vkpass that must not stop the user's compile."""
    message = f"a fault inside vkpass left this unjudged: {brief(error)}"
    detail = "".join(traceback.format_exception(error, limit=-6))
    return Finding(Kind.INTERNAL, message, Verdict.UNKNOWN, detail=detail)
