"""Running passes on a graph and its subgraphs, with a snapshot after each pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass
from vkpass.capture.edit import Edit
from vkpass.capture.form import Form
from vkpass.capture.managers import is_manager, members_recorded
from vkpass.capture.recording import Recorder
from vkpass.compat.patterns import is_lowering, matches_routed
from vkpass.ops.framework import FRAMEWORK
from vkpass.results import Finding, UsageError, not_checked
from vkpass.results.progress import announce
from vkpass.values.footprint import Footprint
from vkpass.values.snapshot import snapshot, subgraphs

LARGEST_GRAPH = 1_000_000


@dataclass
class History:
    """One graph before the first pass, after the last, and around each."""

    name: str
    untouched: GraphModule
    final: GraphModule
    edits: list[Edit]
    children: dict[str, "History"]
    """Its subgraphs, by attribute name."""


def refuse_if_huge(nodes: int) -> None:
    if nodes > LARGEST_GRAPH:
        raise UsageError(f"the graph has more than {LARGEST_GRAPH:,} nodes, which is the limit")


@dataclass(frozen=True)
class PassRunner:
    """Applies passes in order. A pass that crashes or edits one of `inputs` is rolled back."""

    passes: Sequence[NamedPass]
    inputs: Footprint
    """The tensors that the graph will be called with."""
    is_inference: bool
    sort: bool
    """The compiler sorts the nodes after a pass, so a pass may leave them out of order."""
    form: Form = field(default_factory=Form)

    def run(self, module: GraphModule, name: str) -> History:
        """Subgraphs go first, as in Inductor."""
        refuse_if_huge(len(module.graph.nodes))
        form = self.form
        untouched = current = snapshot(form.judged(module))
        children = {}
        for path, subgraph in list(subgraphs(module)) if form.visits_subgraphs else ():
            children[path] = self.run(subgraph, f"{name}/{path}")
            setattr(module, path, snapshot(children[path].final))
        if children:
            current = snapshot(module)
        edits = []
        for done, member in enumerate(self.passes):
            announce(f"running {member.name} on {name}", done, len(self.passes))
            if reason := FRAMEWORK.reason_to_skip(member.function):
                edits.append(Edit(member.name, name, current, current, notes=[reason]))
                continue
            roll_back = form.checkpoint(module) if done + 1 < len(self.passes) else None
            with self.inputs.kept():
                recorder = Recorder(module, name, current, sort=self.sort, strict=True, form=form)
                made, module = self._apply(member, recorder), recorder.module
                edited = list(dict.fromkeys(self.inputs.changed()))
            obstacle = _edited_inputs(edited) if edited else _new_lowering(current, module)
            if obstacle and not any(edit.crash for edit in made):
                made = [Edit(member.name, name, current, None, crash=obstacle)]
            edits += made
            current = next((edit.after for edit in reversed(made) if edit.after), current)
            if roll_back and any(edit.crash for edit in made):
                module = roll_back(current)
                current = snapshot(form.judged(module))
        return History(name, untouched, current, edits, children)

    def _apply(self, member: NamedPass, recorder: Recorder) -> list[Edit]:
        """One edit, or one for each member of a manager."""

        def call() -> GraphModule:
            if not is_manager(member.function):
                recorder.calls(member.function)
                return self.form.call(member, recorder.module, self.is_inference)
            with members_recorded(recorder, member.function):
                return self.form.call(member, recorder.module, self.is_inference)

        with matches_routed(recorder):
            try:
                recorder.run(member.name, call, by_inductor=False, adopt=True)
            except (Exception, SystemExit):
                if not (recorder.edits and recorder.edits[-1].crash):
                    raise
        for position, edit in enumerate(recorder.edits):
            if edit.crash:
                return recorder.edits[: position + 1]
        if any(edit.fired for edit in recorder.edits):
            recorder.module.recompile()
        return recorder.edits


def _new_lowering(before: GraphModule, after: GraphModule) -> Finding | None:
    old, new = (sum(is_lowering(n.target) for n in side.graph.nodes) for side in (before, after))
    message = (
        "a lowering pattern matched, and only code generation can run its result; "
        "vkpass.audit and vkpass.watch judge it through a real compile"
    )
    return not_checked(message) if new > old else None


def _edited_inputs(names: list[str]) -> Finding:
    message = (
        f"the pass changed the model's own {', '.join(names[:4])}, which was undone. The graph "
        "takes that as an input, so the two graphs alone do not show what the pass did; compute "
        "the new value in the graph, or compare the model before and after with vkpass.compare"
    )
    return not_checked(message)
