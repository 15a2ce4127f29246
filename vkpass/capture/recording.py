"""Recording the edits that passes make to one graph, whoever runs those passes."""

import operator
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.capture.calling import removes_dead_code, unwrap_result
from vkpass.capture.edit import Edit, finish_edit, internal_fault, invalid_graph, raised
from vkpass.capture.form import Form
from vkpass.compat import patterns, pipeline
from vkpass.compat.core import CLONED_ARGUMENTS_KEY
from vkpass.compat.global_settings import settings_kept
from vkpass.compat.inductor import is_pattern_pass
from vkpass.compat.tracing import graph_identity, write_count
from vkpass.ops.framework import FRAMEWORK
from vkpass.results import Undecidable, not_checked
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import InvalidGraph, attribute, attribute_paths, snapshot

RETURN_IGNORED = "the result that the pass returned was judged; as a hook it has to edit in place"
_CODE_IGNORED = (
    "the pass changed the module's generated code, hooks or forward method, and Inductor compiles "
    "the graph without them; make the change in the graph's nodes"
)


@dataclass
class _Pass:
    """A pass that is running now."""

    name: str
    by_inductor: bool
    has_members: bool = False
    removes_dead_code: bool = False
    for_inference: bool = False
    notes: list[str] = field(default_factory=list)
    patterns: dict[str, None] = field(default_factory=dict)
    matchers: list[Any] = field(default_factory=list)


class Recorder:
    """Attributes each change of one graph to the innermost pass that is running.

    Unless it is `strict`, it never raises: a bug in vkpass becomes an edit that is `unknown`.
    """

    def __init__(
        self,
        module: GraphModule,
        graph: str,
        before: GraphModule | None = None,
        *,
        sort: bool = True,
        strict: bool = False,
        form: Form | None = None,
    ) -> None:
        """`before` is a snapshot of `module`, if there is one already.

        `strict` is for `verify`, where vkpass runs the passes itself. The recorder then also:
        - records the guards that a pass adds, and the code that it adds outside the graph;
        - restores the settings of torch that a pass changes;
        - lists the patterns that fired in a note, and not in the edit's name.
        """
        self.module, self.graph = module, graph
        self.edits: list[Edit] = []
        self.outside = "between passes"
        """The name for a change that is made while no pass is running."""
        self._sort, self._strict, self._form = sort, strict, form or Form()
        self._running: list[_Pass] = []
        self._blamed: BaseException | None = None
        self._identity: list[Any] = []
        self._code: tuple[GraphModule, list[Any]] = module, []
        self._sizes: DynamicSizes | None = None
        self.latest: GraphModule | None = None
        self.start_afresh(before)
        self.first = self.latest

    @property
    def idle(self) -> bool:
        return not self._running

    def follows(self, subject: Any) -> bool:
        return subject is self.module or subject is self.module.graph

    def start_afresh(self, known: GraphModule | None = None) -> None:
        """Take a new snapshot, and record no edit for what has changed."""
        try:
            self.latest = known or snapshot(self._form.judged(self.module))
            self._identity = _identity(self.module)
            self._sizes = DynamicSizes.of(self.latest) if self._strict else None
            self._code = self.module, self._form.code(self.module) if self._strict else []
        except Exception:  # the next edit tries again, and reports it
            self.latest = None

    def run(
        self, name: str, call: Callable[[], Any], *, by_inductor: bool, adopt: bool = False
    ) -> Any:
        """Call a pass. With `adopt`, a module that it returns takes the place of the graph."""
        self.catch_up(f"before {name}")
        module, this = self.module, _Pass(name, by_inductor)
        if self._running:
            self._running[-1].has_members = True
        # Inside a manager, one member may change a setting for the next.
        keeping: Any = settings_kept() if self._strict and self.idle else nullcontext([])
        self._running.append(this)
        try:
            with keeping as changed:
                result = call()
        except (Exception, SystemExit) as error:
            self._blame(error)
            raise
        else:
            made = unwrap_result(result)
            self.module = made if adopt and isinstance(made, GraphModule) else module
            if changed:
                this.notes.append(f"these settings of torch were put back: {', '.join(changed)}")
            if self._strict and self._sort and self.module is not module:
                this.notes.append(RETURN_IGNORED)
            self._record(self._name(), even_unchanged=not this.has_members)
            return result
        finally:
            self._running.pop()

    def catch_up(self, when: str) -> None:
        """Record what has changed since the last pass ended."""
        name = self._name() if self._running else f"{self.outside} ({when})"
        self._record(name, even_unchanged=False)

    def record_since(self, name: str, module: GraphModule) -> None:
        """Record that the user's code has turned the graph into `module`, if the two differ."""
        self.module = module
        self._running.append(_Pass(name, by_inductor=False))
        self._record(name, even_unchanged=False)
        self._running.pop()

    def record_copy(self, name: str, make: Callable[[GraphModule], GraphModule]) -> None:
        """Record a pass that makes a new graph and leaves this one. `make` builds the result."""
        edit = self._begin(name)
        try:
            edit.after = make(edit.before)
        except Undecidable as reason:
            edit.crash = not_checked(str(reason))
        except Exception as error:
            edit.crash = internal_fault(error)
        self.edits.append(edit)

    def matcher(self, matcher: Any, subject: Any, call: Callable[[], Any]) -> Any:
        if not self.follows(subject):
            return call()
        if self.idle:
            return self.run(patterns.matcher_name(matcher), call, by_inductor=True)
        self.uses(matcher)
        return call()

    def calls(self, function: Any) -> None:
        """Say that the innermost pass is `function`."""
        self.uses(getattr(function, "__self__", None))
        self._running[-1].removes_dead_code = removes_dead_code(function)
        self._running[-1].for_inference = FRAMEWORK.is_for_inference(function)

    def uses(self, matcher: Any) -> None:
        if is_pattern_pass(matcher):
            self._running[-1].matchers.append(matcher)

    def pattern(self, entry: Any, match: Any, node: Node, call: Callable[[], Any]) -> Any:
        if self.idle or not self.follows(node.graph):
            return call()
        around = [*match.nodes, *node.users]
        before = len(node.graph.nodes), graph_identity(around)
        result = call()
        # A pattern's handler may decide not to rewrite its match.
        changed = before[0] != len(node.graph.nodes) or patterns.is_erased(node)
        if changed or not _same_objects(before[1], graph_identity(around)):
            try:
                name = patterns.pattern_name(entry)
            except Exception:  # the edit is then named after its pass alone
                name = None
            self._running[-1].patterns.update({name: None} if name else {})
        return result

    def _name(self) -> str:
        fired = self._running[-1].patterns
        names = [running.name for running in self._running]
        return ": ".join([*names, ", ".join(fired)] if fired and not self._strict else names)

    def _begin(self, name: str) -> Edit:
        latest: Any = self.latest
        edit = Edit(name, self.graph, latest, None, self._sizes)
        edit.by_inductor = all(running.by_inductor for running in self._running)
        if self._running:
            this = self._running[-1]
            edit.matchers, edit.notes = this.matchers, list(this.notes)
            edit.removes_dead_code, edit.for_inference = this.removes_dead_code, this.for_inference
            if this.patterns and self._strict:
                edit.notes.append(f"patterns that fired: {', '.join(this.patterns)}")
            this.patterns, this.matchers = {}, []
        return edit

    def _record(self, name: str, *, even_unchanged: bool) -> None:
        edit = self._begin(name)
        try:
            self._finish(
                edit, thorough=bool(self._running) and (self._strict or not edit.by_inductor)
            )
        except Exception as error:
            if self._strict:
                raise
            edit.after, edit.crash = None, internal_fault(error)
        if edit.crash:
            self.start_afresh()
        # Without an earlier snapshot, every gap between two passes would look like a change.
        changed = edit.before is not None and (edit.fired or edit.new_guards)
        if even_unchanged or changed:
            self.edits.append(edit)

    def _finish(self, edit: Edit, thorough: bool) -> None:
        identity = _identity(self.module)
        if self.latest is None:
            snapshot(self.module)
            raise RuntimeError("there is no copy of the graph from before this pass")
        if not thorough and _same_objects(identity, self._identity):
            edit.after = edit.before
            return
        (module, known), code = self._code, self._form.code(self.module) if self._strict else []
        new_code = not _same_objects(code, known)
        try:
            finish_edit(edit, self._form.judged(self.module), self._sort, new_code)
        except InvalidGraph as error:
            edit.crash = invalid_graph(error)
        except Undecidable as reason:
            edit.crash = not_checked(str(reason))
        self._form.complete(edit, self.module)
        if new_code and self._sort and module is self.module:
            edit.doubts.append(not_checked(_CODE_IGNORED))
        self._code = self.module, code
        self.latest, self._identity = edit.after, identity
        self._sizes = self._sizes and DynamicSizes.of(edit.before)

    def _blame(self, error: BaseException) -> None:
        """Record an exception as a crash of the innermost pass only."""
        recorded = self._blamed is not None and self._blamed in (error, error.__cause__)
        if not (recorded or isinstance(error, pipeline.Restart)):
            edit = self._begin(self._name())
            edit.crash = raised(error)
            self.edits.append(edit)
            self.start_afresh()
        self._blamed = error


def _identity(module: GraphModule) -> list[Any]:
    """The objects that a graph is made of. If they are all the same, the graph is unchanged.

    This is far cheaper than comparing graphs, and most of Inductor's passes change nothing.
    """
    nodes = list(module.graph.nodes)
    parts = graph_identity(nodes)
    choices = (node.meta.get(CLONED_ARGUMENTS_KEY) for node in nodes)
    parts += [sys.intern(repr(choice)) for choice in choices if choice is not None]
    for path in attribute_paths(module.graph):
        try:
            value = attribute(module, path)
        except AttributeError:
            return [object()]
        if isinstance(value, GraphModule):
            parts += _identity(value)
        elif isinstance(value, Tensor):
            parts += [value, write_count(value)]
        else:
            parts.append(object() if callable(value) else value)  # a module has no cheap identity
    return parts


def _same_objects(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))
