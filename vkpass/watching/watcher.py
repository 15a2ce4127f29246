"""`watch`, and the report that grows as the compiles inside it are called."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any

from vkpass.capture.edit import Edit, internal_fault
from vkpass.compat import pipeline, whole_compile
from vkpass.judging.effects import custom_ops, used_declarations
from vkpass.ops.declarations import Domain, State
from vkpass.options import Options
from vkpass.results import (
    Finding,
    Kind,
    Report,
    Step,
    UsageError,
    Verdict,
    new_findings,
    not_checked,
)
from vkpass.values.seeds import random_state_kept
from vkpass.values.sizes import DynamicSizes
from vkpass.watching import routing
from vkpass.watching.compilation import Compilation
from vkpass.watching.earlier_passes import note_root_causes
from vkpass.watching.frames import DYNAMO, capture_step
from vkpass.watching.graphs import Phase, WatchedGraph
from vkpass.watching.inputs import CallInputs
from vkpass.watching.steps import GraphSteps
from vkpass.watching.subscribers import Route
from vkpass.watching.whole import CODEGEN, STAGES, WholeCall
from vkpass.watching.whole_calls import WholeCalls

_MOST_WAITING_CALLS, _MOST_WAITING_BYTES = 256, 1 << 30
_TOO_MANY_SIZES = (
    "a graph with a custom op was called at more sizes than could be kept for judging; "
    "read `watcher.report` between the calls, which judges those so far"
)


def watch(
    passes: str | Iterable[str] | None = None,
    *,
    eager: bool = False,
    seed: int = 0,
    donated: Iterable[str] = (),
    domains: Mapping[Any, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> "Watcher":
    """Judge each Inductor compile in a `with` block: every graph pass, and the compiled result.

    `passes` keeps the steps whose names contain one of these strings. `eager` also judges
    Dynamo's capture, which runs the compiled function's Python again.
    docs/how-to/watch.md has the rest.
    """
    names: list[Any] = [] if passes is None else [passes]
    if isinstance(passes, Iterable) and not isinstance(passes, str):
        names = list(passes)
    for name in names:
        if not isinstance(name, str) or not name:
            raise UsageError(f"passes takes the names of the passes to judge, not {name!r}")
    if not isinstance(eager, bool):
        raise UsageError(f"eager should be True or False, not {eager!r}")
    options = watch_options(
        seed=seed,
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    )
    return Watcher(options, names, eager=eager)


def watch_options(**keywords: Any) -> Options:
    options = Options.checked(**keywords)
    declarations = options.declarations
    for name in (*declarations.donated, *declarations.domains):
        if not isinstance(name, str):
            raise UsageError(f"a watch spans many calls, so an input needs its name, not {name!r}")
    return options


@dataclass(eq=False)
class _Waiting:
    """A graph that has been through its passes and is not judged yet."""

    compilation: Compilation
    graph: WatchedGraph
    called: bool = False


class Watcher:
    """Judges the compiles inside its `with` block, or those that a backend makes in `borrowed`."""

    def __init__(
        self,
        options: Options,
        names: Sequence[str] = (),
        *,
        eager: bool = False,
        select: Callable[[Edit], bool] = lambda edit: True,
        on_steps: Callable[[Report], None] | None = None,
    ) -> None:
        """`on_steps` gets a report on each graph at its first call, and may raise."""
        self._options, self._names, self._select = options, names, select
        self._on_steps, self._eager = on_steps, eager
        self._routes: list[Route] = []
        self._whole_calls = WholeCalls(options, self._wants)
        self._report = self._new_report()
        self._waiting: list[_Waiting] = []
        self._compilations: dict[Compilation, int] = {}
        self._history: dict[Compilation, list[tuple[Edit, Step]]] = {}
        self._awaiting: dict[Compilation, GraphSteps] = {}
        self._dynamic: dict[WatchedGraph, GraphSteps] = {}
        """The graphs whose tested steps have to hold at the sizes of later calls too."""
        self._later_calls: list[Mapping[WatchedGraph, CallInputs]] = []
        self._lock = threading.RLock()
        self._stack: ExitStack | None = None
        self.listening = on_steps is not None

    def _new_report(self) -> Report:
        options = {"passes": ",".join(self._names)} if self._names else {}
        return Report("watch", options=options, seed=self._options.seed)

    def __enter__(self) -> "Watcher":
        if self._stack is not None:
            raise UsageError("a watcher serves one `with` block; call vkpass.watch() again")
        with ExitStack() as stack:
            stack.enter_context(pipeline.before_kernels_are_forgotten(self._judge_called))
            if self._eager and self._wants(DYNAMO):
                stack.enter_context(whole_compile.frames_routed(self._on_frame))
            pipeline.forget_compiled_frames()
            stack.enter_context(routing.every_compile_to(self))
            self._stack, self.listening = stack.pop_all(), True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        assert self._stack is not None
        self.listening = False
        self._stack.close()
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self.failed(not_checked("the watch was interrupted"))
        else:
            self._judge(self._waiting)
        self._close_report()
        self._waiting, self._compilations, self._history, self._awaiting = [], {}, {}, {}
        self._dynamic, self._later_calls = {}, []
        self._whole_calls = WholeCalls(self._options, self._wants)
        while self._routes:
            self._routes.pop().release()

    @property
    def report(self) -> Report:
        """The steps so far. A graph that is never called joins them when the block ends."""
        self._judge_called()
        return self._report

    def borrowed(self) -> AbstractContextManager[None]:
        return routing.own_compiles_to(self)

    def recorded(self, compilation: Compilation, graphs: Sequence[WatchedGraph]) -> None:
        with self._lock:
            if graphs:
                self._compilations.setdefault(compilation, len(self._compilations) + 1)
            self._waiting += [_Waiting(compilation, graph) for graph in graphs]

    def called(self, graphs: Sequence[WatchedGraph]) -> None:
        entries = [entry for entry in self._waiting if entry.graph in graphs]
        for entry in entries:
            entry.called = True
            if entry.graph.phase is Phase.BACKWARD and entry.compilation.whole:
                self._whole_calls.backward_ran(entry.compilation.whole)
        self._judge_if_safe(graphs, entries)

    def holds(self, route: Route) -> None:
        route.hold()
        if self._stack:
            self._routes.append(route)

    def judges_stages(self) -> bool:
        # A block also needs them to say whether a refuted pass shows in the result.
        return self._stack is not None or any(map(self._wants, STAGES))

    def whole_called(self, call: WholeCall) -> None:
        with self._lock:
            if _is_too_much([each.copied_bytes for each in self._whole_calls.waiting]):
                self.failed(not_checked(_TOO_MANY_SIZES))
                return
            awaits = any(c.whole is call.compile and c.awaits_backward for c in self._compilations)
            self._whole_calls.add(call, awaits)
        self._judge_if_safe(call.compile.graphs, [])

    def _on_frame(self, convert: Callable[[], Callable[[], whole_compile.Frame] | None]) -> None:
        known = len(self._compilations)
        describe = convert()
        compiles = [each.whole for each in list(self._compilations)[known:] if each.whole]
        if describe and compiles and not whole_compile.is_checking():
            try:
                self._report.steps.append(capture_step(describe(), compiles, self._options))
            except Exception as error:
                self.failed(internal_fault(error))

    def follows(self, graphs: Sequence[WatchedGraph]) -> bool:
        known = (self._dynamic[graph] for graph in graphs if graph in self._dynamic)
        waiting = any(entry.graph in graphs for entry in self._waiting)
        return waiting or any(steps.rests_on_runs for steps in known)

    def called_again(self, calls: Mapping[WatchedGraph, CallInputs]) -> None:
        with self._lock:
            held = [max((c.copied_bytes for c in e.values()), default=0) for e in self._later_calls]
            if _is_too_much(held):
                self.failed(not_checked(_TOO_MANY_SIZES))
                return
            self._later_calls.append(calls)
        self._judge_if_safe(list(calls), [])

    def _judge_if_safe(self, graphs: Sequence[WatchedGraph], entries: Sequence[_Waiting]) -> None:
        # A custom op may keep state, so its graph is not run between two calls of the user.
        if self._on_steps or not any(map(_calls_custom_ops, graphs)):
            part = self._judge(entries, graphs)
            if self._on_steps and (entries or part.steps):
                self._on_steps(part)

    def failed(self, finding: Finding) -> None:
        self._report.findings += new_findings([finding], self._report.findings)

    def _judge_called(self) -> None:
        self._judge([entry for entry in self._waiting if entry.called])

    def _wants(self, stage: str) -> bool:
        nothing: Any = None
        return self._wanted(Edit(stage, stage, nothing, nothing, by_inductor=True))

    def _wanted(self, edit: Edit) -> bool:
        chosen = not self._names or any(name in edit.name for name in self._names)
        return chosen and self._select(edit)

    def _judge(
        self, entries: Sequence[_Waiting], only: Sequence[WatchedGraph] | None = None
    ) -> Report:
        """Judge these graphs, and then the later calls that wait: all, or those of `only`."""
        part = self._new_report()
        with self._lock, random_state_kept():
            entries = [entry for entry in entries if entry in self._waiting]
            for entry in entries:
                self._waiting = [other for other in self._waiting if other is not entry]
                try:
                    self._judge_graph(entry, part)
                except Exception as error:
                    part.findings.append(internal_fault(error))
            self._release_inputs(entries)
            for step in self._whole_calls.judge(only):
                self._say_how_to_reproduce(step)
                part.steps.append(step)
            part.findings = new_findings(part.findings, self._report.findings)
            self._report.steps += part.steps
            self._report.findings += part.findings
            part.steps += [step for step in self._judge_later_calls(only) if step not in part.steps]
            part.declarations = used_declarations(self._options.declarations, part).lines()
            used = {*self._report.declarations, *part.declarations}
            self._report.declarations = [d for d in self._options.declarations.lines() if d in used]
        return part

    def _release_inputs(self, judged: Sequence[_Waiting]) -> None:
        for entry in judged:
            compilation = entry.compilation
            is_followed = any(
                e.graph in self._dynamic for e in judged if e.compilation is compilation
            )
            if entry.graph.call and not is_followed and len(compilation.subscribers.all) == 1:
                entry.graph.call.release()

    def _judge_later_calls(self, only: Sequence[WatchedGraph] | None) -> Iterator[Step]:
        waiting, self._later_calls = self._later_calls, []
        for calls in waiting:
            if only is not None and calls.keys().isdisjoint(only):
                self._later_calls.append(calls)
                continue
            for graph, call in calls.items():
                for step in self._dynamic[graph].judge_call(call) if graph in self._dynamic else ():
                    self._say_how_to_reproduce(step)
                    yield step

    def _say_how_to_reproduce(self, step: Step) -> None:
        for finding in step.findings:
            if finding.verdict == Verdict.REFUTED and not finding.reproduce:
                options = f"passes={[step.name]!r}, seed={self._options.seed}"
                finding.reproduce = f"the same call inside vkpass.watch({options})"

    def _judge_graph(self, entry: _Waiting, part: Report) -> None:
        compilation, graph = entry.compilation, entry.graph
        number = self._compilations[compilation]
        root, slash, path = graph.recorder.graph.partition("/")
        label = f"{root} {number}{slash}{path}" if number > 1 else graph.recorder.graph
        history = self._history.setdefault(compilation, [])
        steps = GraphSteps(graph, compilation.stand_ins, self._options)
        for edit, step in steps.steps(self._wanted):
            step.graph = label
            part.steps.append(step)
            if edit.fired and not (graph.call or graph.parent):
                step.notes.append("the graph was never called, so its inputs were made up")
            if step.verdict == Verdict.REFUTED:
                note_root_causes([pair for pair in history if _precedes(pair[0], edit)], edit, step)
                self._say_how_to_reproduce(step)
            history.append((edit, step))
        if compilation.whole:
            record = self._whole_calls.record(compilation.whole)
            record.number, record.passes = number, [step for _, step in history]
            record.skipped_a_pass |= any(
                e.fired and not self._wanted(e) for e in graph.recorder.edits
            )
            record.shown += steps.shown
        if compilation.is_bare and graph.call and not graph.parent and self._wants(CODEGEN):
            part.steps.append(replace(steps.code_step(CODEGEN), graph=label))
        if steps.rests_on_runs and graph.recorder.first and DynamicSizes.of(graph.recorder.first):
            self._dynamic[graph] = steps
        if steps.awaiting:
            self._awaiting[compilation] = steps
        elif graph.phase is Phase.BACKWARD and compilation in self._awaiting:
            self._awaiting.pop(compilation).confirm_gradients()
        part.findings += new_findings(steps.inherited, part.all_findings)

    def _close_report(self) -> None:
        report = self._report
        if not self._compilations:
            message = "no graph pass ran: the code compiled nothing with Inductor"
            report.findings.append(not_checked(message))
            return
        names = {step.name for step in report.steps if step.verdict != Verdict.UNKNOWN}
        stages = (DYNAMO, *STAGES)
        passes = ["graph passes"] if names.difference(stages) else []
        judged = [*(stage for stage in stages if stage in names), *passes]
        report.options["judged"] = " + ".join(judged) or "nothing"
        warned = (f for step in report.steps if step.name in STAGES for f in step.findings)
        left_out = []
        if any(finding.kind == Kind.NOT_CHECKED and not finding.verdict for finding in warned):
            left_out.append("results that depend on random draws")
        if count := Counter(c.awaits_backward for c in self._compilations)[True]:
            report.notes.append(f"backward graphs that were not compiled inside the block: {count}")
            left_out.append("gradients that no backward() computed")
        if self._whole_calls.has_uncalled:
            left_out.append("graphs from which no call returned")
        if left_out:
            report.options["not compared"] = " + ".join(left_out)
        for name in self._names:
            if not any(name in step.name for step in report.steps):
                message = f"no step has {name!r} in its name"
                report.findings.append(not_checked(message))


def _is_too_much(held: Sequence[int]) -> bool:
    """`held` has the bytes that were copied for each call that waits."""
    return len(held) >= _MOST_WAITING_CALLS or sum(held) > _MOST_WAITING_BYTES


def _precedes(earlier: Edit, edit: Edit) -> bool:
    """Nodes keep their names from the joint graph to the two that are cut from it."""
    return earlier.graph in (edit.graph, "joint") and earlier.graph != "pre_grad"


def _calls_custom_ops(graph: WatchedGraph) -> bool:
    try:
        return bool(custom_ops(*filter(None, (graph.recorder.first, graph.recorder.latest))))
    except Exception:  # judging will meet this fault again, and report it
        return False
