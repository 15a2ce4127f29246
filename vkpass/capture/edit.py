"""What one pass did to one graph."""

import os
import traceback
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from vkpass.capture.sizes import DynamicSizes
from vkpass.capture.snapshot import InvalidGraph, placeholders, same_graph, snapshot
from vkpass.ops.origin import is_users_file
from vkpass.results import Finding, Kind, Verdict, brief

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_ENGINE = tuple(os.path.join(_PACKAGE, part) for part in ("capture", "compat", "integrations"))


@dataclass
class Edit:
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
    own: bool = False
    """True for one of Inductor's own passes."""
    matchers: list[Any] = field(default_factory=list)
    """The `PatternMatcherPass` objects that the pass applied."""

    @property
    def fired(self) -> bool:
        return self.after is not self.before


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


def raised(error: BaseException) -> Finding:
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if not frame.filename.startswith(_ENGINE)] or frames[-1:]
    own = [frame for frame in frames if is_users_file(frame.filename) and frame.line]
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


def internal_fault(error: BaseException) -> Finding:
    """For a step that vkpass failed on, where the user's compile has to go on."""
    message = f"a fault inside vkpass left this unjudged: {brief(error)}"
    detail = "".join(traceback.format_exception(error, limit=-6))
    return Finding(Kind.INTERNAL, message, Verdict.UNKNOWN, detail=detail)
