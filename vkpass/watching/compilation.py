"""One Inductor compile: what each pass did to each graph."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.fx import Graph, GraphModule, Node

from vkpass.capture.calling import name_of
from vkpass.capture.managers import members_recorded
from vkpass.capture.recording import Recorder
from vkpass.compat import patterns, pipeline, whole_compile
from vkpass.ops.framework import FRAMEWORK
from vkpass.ops.nodes import written_inputs
from vkpass.results import not_checked
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import placeholders
from vkpass.watching import backends, lowerings
from vkpass.watching.first_calls import with_calls_watched, with_whole_calls_watched
from vkpass.watching.graphs import Phase, WatchedGraph
from vkpass.watching.held import held_by
from vkpass.watching.inputs import CallInputs, InputNames
from vkpass.watching.partitions import Half, chained, output_names, rejoined
from vkpass.watching.subscribers import Subscriber, Subscribers
from vkpass.watching.whole import WholeCompile

_LATE_BACKWARD = (
    "a backward graph was compiled after the watch had ended, so its passes were not judged; "
    "call backward() inside the block"
)


def _hook(listen: Callable[..., Any]) -> Callable[..., Any]:
    """A hook's last argument does Inductor's own work. Call it once, even if the hook fails."""

    @functools.wraps(listen)
    def method(self: "Compilation", *args: Any) -> Any:
        if threading.get_ident() != self.thread:
            return args[-1]()
        results: list[Any] = []
        errors: list[Exception] = []

        def call() -> Any:
            try:
                results.append(args[-1]())
            except Exception as error:
                errors.append(error)
                raise
            return results[0]

        try:
            return listen(self, *args[:-1], call)
        except Exception as error:
            if errors:
                raise
            self.subscribers.report_fault(error)
        return results[0] if results else args[-1]()

    return method


def _continues(recorder: Recorder, module: GraphModule) -> bool:
    """AOTAutograd takes the tokens of ops with effects out of a graph's inputs and outputs."""
    first = recorder.first
    if first is None or not recorder.follows(module):
        return False
    return all(len(part(first)) == len(part(module)) for part in (placeholders, output_names))


class Compilation:
    """Listens to one Dynamo graph's compile, and to that of its backward graph."""

    def __init__(self, subscribers: Sequence[Subscriber]) -> None:
        self.subscribers = Subscribers(subscribers)
        self._contained = self.subscribers.faults_contained
        self.names = InputNames()
        self.stand_ins: dict[Any, Graph | None] = {}
        self.awaits_backward = False
        self.thread = threading.get_ident()
        self._fresh: list[WatchedGraph] = []
        """The graphs that the subscribers have not been given yet."""
        self._open: list[WatchedGraph] = []
        self._with_changed_subgraphs: set[WatchedGraph] = set()
        self._joint: WatchedGraph | None = None
        self._pre_grad: WatchedGraph | None = None
        self._inner: WatchedGraph | None = None
        self._halves: list[Half] = []
        self._forward_outputs: int | None = None
        self._given: Sequence[Any] | None = None
        self._cut: list[Recorder] = []
        """They follow the forward and the backward graph from the moment of the partition."""
        self.whole: WholeCompile | None = None
        self.is_bare = False
        """No Dynamo graph is known, as when a backend calls Inductor's inner compile itself."""

    def run(self, compile: Callable[[Any], Any], module: Any, inputs: Any, inner: Any) -> Any:
        self._given, backend = inputs, backends.running()
        flat = edited = None
        with self._contained():
            self.names = InputNames.of(module, inputs)
            is_wanted = any(each.judges_stages() for each in self.subscribers.active)
            flat = pipeline.with_flat_inputs(module, len(inputs))
            if is_wanted and isinstance(flat or module, GraphModule):
                self.whole = WholeCompile.of(flat or module, self.stand_ins)
            self.is_bare = is_wanted and self.whole is None
            if backend and (edited := backend.handing_over(module, inputs, self.names)):
                self._fresh.append(edited)
        try:
            with self._listening():
                compiled = compile(lambda *args, **kwargs: self._compile(inner, *args, **kwargs))
        except pipeline.Restart:
            self._fresh.clear()
            raise
        finally:
            self._given = None
            self._hand_over()
        # Run on other inputs, the code would still write the tensors that the graph holds.
        may_write = self.whole is None or self.whole.written
        for graph in filter(None, (edited, self._pre_grad)):
            if callable(compiled) and not flat and not (may_write and held_by(module)):
                graph.code = lambda inputs: compiled(*inputs)
        self._pre_grad = None
        result = self._watched(compiled, boxed=flat is not None)
        if backend and edited:
            backend.compiled = result
        return result

    def _watched(self, compiled: Any, *, boxed: bool) -> Any:
        if self.whole is None or not callable(compiled):
            return compiled
        self.whole.compiled = (lambda *values: compiled(list(values))) if boxed else compiled
        watched = with_whole_calls_watched(self.whole, self.subscribers)
        return functools.wraps(compiled)(lambda values: watched(*values)) if boxed else watched

    def run_bare(self, inner: Any, module: GraphModule, inputs: Any, **options: Any) -> Any:
        self.is_bare = True
        compiled = self._compile(inner, module, inputs, **options)
        self.awaits_backward = False
        return compiled

    @contextmanager
    def _listening(self) -> Iterator[None]:
        self.thread = threading.get_ident()
        with ExitStack() as stack:
            with self._contained():
                stack.enter_context(pipeline.passes_routed(self))
                stack.enter_context(patterns.matches_routed(self))
            yield

    def _hand_over(self) -> list[WatchedGraph]:
        graphs, self._fresh = self._fresh, []
        if self.whole:
            self.whole.graphs += graphs
        for subscriber in self.subscribers.active:
            subscriber.recorded(self, graphs)
        return graphs

    def _compile(self, inner: Any, module: GraphModule, inputs: Any, **options: Any) -> Any:
        """Post-grad passes and code generation. For a backward graph that may be much later."""
        backward = options.get("is_backward", False)
        for absent in (each for each in self.subscribers.all if not each.listening):
            absent.failed(not_checked(_LATE_BACKWARD))
        if not self.subscribers.active:
            with pipeline.known_compile():
                return inner(module, inputs, **options)
        self.awaits_backward = not (backward or options.get("is_inference"))
        names = [node.name for node in placeholders(module)]
        returned, sizes = output_names(module), None
        with self._contained():
            sizes = DynamicSizes.of(module)
            if self.whole and not backward:
                held = len(self.whole.held)
                count = len(self.whole.names) - held
                self.whole.written = whole_compile.written_positions(count, held)
            elif self.whole and written_inputs(module.graph):  # AOTAutograd does not list these.
                self.whole.written = set(range(len(self.whole.names)))
        graph = self._inner = self._begin_inner(module, backward)
        lazily = self._given is None
        try:
            with (
                self._listening() if lazily else nullcontext(),
                self._following(graph),
                pipeline.known_compile(),
            ):
                compiled = inner(module, inputs, **options)
        finally:
            self._inner = None
            graphs = self._hand_over()
        with self._contained():
            self._give_joint_its_code(graph, names, returned)
        return with_calls_watched(
            compiled, graph, graphs, (names, sizes), self.names, self.subscribers
        )

    def _give_joint_its_code(
        self, graph: WatchedGraph, takes: list[str], returns: list[str]
    ) -> None:
        """That is the forward graph's code, followed by the backward graph's once it exists."""
        joint = self._joint
        if not self.awaits_backward:
            self._joint = None
        if joint and joint.recorder.first and graph.code:
            self._halves.append((graph.code, takes, returns))
            if graph.phase is Phase.FORWARD and self.awaits_backward:
                self._forward_outputs = pipeline.forward_outputs()
            if code := chained(joint.recorder.first, self._halves, self._forward_outputs):
                joint.code = code
                joint.compared = self._forward_outputs if self.awaits_backward else None

    def _begin_inner(self, module: GraphModule, backward: bool) -> WatchedGraph:
        # An inference graph is not partitioned: the joint graph itself goes on.
        joint = self._joint if self._joint and self._joint.recorder.follows(module) else None
        if joint:
            joint.recorder.catch_up("before the post-grad passes")
        phase = Phase.BACKWARD if backward else Phase.FORWARD
        recorder = next((each for each in self._cut if _continues(each, module)), None)
        if recorder:
            recorder.catch_up("after the partitioner")
        else:
            recorder = Recorder(module, phase.value, joint.recorder.latest if joint else None)
        graph = WatchedGraph(phase, recorder)
        with self._contained():
            # Autograd copies a gradient that is not its own, and fixes its layout.
            graph.visible = frozenset() if backward else pipeline.callers_outputs(joint=False)
            if self._joint and self.awaits_backward:  # not yet known when it was partitioned
                self._joint.visible = pipeline.callers_outputs(joint=True)
        if joint:
            joint.visible = graph.visible
        self._fresh.append(graph)
        return graph

    @contextmanager
    def _following(self, graph: WatchedGraph) -> Iterator[None]:
        self._open.append(graph)
        try:
            yield
        finally:
            self._open.pop()

    def _current(self) -> Recorder | None:
        if not self._open:
            return None
        graph = self._open[-1]
        if graph in self._with_changed_subgraphs:  # those changes have steps of their own
            self._with_changed_subgraphs.remove(graph)
            graph.recorder.start_afresh()
        return graph.recorder

    @_hook
    def stage(self, stage: str, module: GraphModule, call: Callable[[], Any]) -> Any:
        graph = self._graph_for(stage, module)
        graph.recorder.outside = f"{stage}_passes"
        donated = FRAMEWORK.donations()
        with self._following(graph):
            result = call()
            recorder = self._current() or graph.recorder
            recorder.module = result if isinstance(result, GraphModule) else module
            recorder.catch_up("at the end")
        if graph.parent:
            self._with_changed_subgraphs.add(graph.parent)
        elif graph.phase is not Phase.BACKWARD:
            graph.donated = donated(graph.recorder.first)
        if graph is self._pre_grad:
            with self._contained():
                graph.call = CallInputs.at_compile_time(
                    graph.recorder, self._given or (), self.names
                )
        return result

    def _graph_for(self, stage: str, module: GraphModule) -> WatchedGraph:
        parent = self._open[-1] if self._open else None
        if parent and parent.recorder.follows(module):
            return parent
        if not parent and stage == "joint" and self._joint and self._joint.recorder.follows(module):
            return self._joint  # AOTAutograd's hook has had it already
        if parent:
            if parent not in self._with_changed_subgraphs:
                parent.recorder.catch_up("before its subgraphs")
            children = parent.recorder.module.named_children()
            path = next((name for name, child in children if child is module), "subgraph")
            recorder = Recorder(module, f"{parent.recorder.graph}/{path}")
            graph = WatchedGraph(parent.phase, recorder, parent)
        else:
            graph = WatchedGraph(Phase(stage), Recorder(module, stage))
            if graph.phase is Phase.PRE_GRAD:
                self._pre_grad = graph
            else:
                self._joint = graph
                with self._contained():
                    graph.visible = pipeline.callers_outputs(joint=True)
        self._fresh.append(graph)
        return graph

    @_hook
    def graph_pass(self, name: str, subject: Any, hook: Any, call: Callable[[], Any]) -> Any:
        if not self._open and self._joint and self._joint.recorder.follows(subject):
            with self._following(self._joint):  # freezing runs its passes outside every stage
                return self.graph_pass(name, subject, hook, call)
        recorder = self._current()
        if recorder is None or not recorder.follows(subject):
            return call()
        if hook is None:
            return recorder.run(
                name, call, by_inductor=True, adopt=self._open[-1].phase is Phase.PRE_GRAD
            )

        def users_hook() -> Any:
            recorder.calls(hook)
            with ExitStack() as stack:
                with self._contained():
                    stack.enter_context(members_recorded(recorder, hook))
                return call()

        return recorder.run(
            ": ".join(filter(None, [name, name_of(hook)])), users_hook, by_inductor=False
        )

    @_hook
    def partition(self, call: Callable[[], Any]) -> Any:
        halves = call()
        if self._joint:
            recorder = self._joint.recorder
            recorder.record_copy("partitioner", lambda joint: rejoined(joint, *halves))
            self._cut = [
                Recorder(*pair) for pair in zip(halves, ("forward", "backward"), strict=True)
            ]
        return halves

    @_hook
    def joint_hook(self, hook: Any, module: GraphModule, call: Callable[[], Any]) -> Any:
        name = f"joint_custom_pass: {name_of(hook)}"
        return self._graph_for("joint", module).recorder.run(
            name, call, by_inductor=False, adopt=True
        )

    @_hook
    def rebuild(self, name: str, call: Callable[[], Any]) -> Any:
        result = call()
        if recorder := self._current():
            recorder.run(name, lambda: result, by_inductor=True, adopt=True)
        return result

    @_hook
    def lower(self, module: GraphModule, call: Callable[[], Any]) -> Any:
        if (recorder := self._current()) and recorder.follows(module):
            recorder.catch_up("before code generation")
        return call()

    @_hook
    def freeze(self, module: GraphModule, weights: Sequence[Any], call: Callable[[], Any]) -> Any:
        """The graph takes fewer inputs from here on, so it is watched as a new graph."""
        joint = self._joint
        if not (joint and joint.recorder.follows(module)):
            return call()
        joint.recorder.catch_up("before freezing")
        with self._contained():
            given = self._given or ()
            lifted = weights[: len(placeholders(module)) - len(given)]
            joint.call = CallInputs.at_compile_time(joint.recorder, [*lifted, *given], self.names)
        result = call()
        self._joint = WatchedGraph(Phase.JOINT, Recorder(module, "frozen"), visible=joint.visible)
        self._joint.recorder.outside = "freezing"
        self._fresh.append(self._joint)
        return result

    @_hook
    def generate(self, call: Callable[[], Any]) -> Any:
        compiled = call()
        if self._inner:
            self._inner.code = getattr(compiled, "current_callable", None)
        return compiled

    @_hook
    def matcher(self, matcher: Any, subject: Any, call: Callable[[], Any]) -> Any:
        recorder = self._current()
        return recorder.matcher(matcher, subject, call) if recorder else call()

    @_hook
    def pattern(self, entry: Any, match: Any, node: Node, call: Callable[[], Any]) -> Any:
        recorder = self._current()
        if recorder is None:
            return call()
        if not patterns.makes_lowering(entry):
            return recorder.pattern(entry, match, node, call)
        stand_in, following = None, node.next
        with self._contained():
            stand_in = lowerings.matched_part(match, node)
        result = recorder.pattern(entry, match, node, call)
        if patterns.is_lowering(following.prev.target):
            self.stand_ins[following.prev.target] = stand_in
        return result
