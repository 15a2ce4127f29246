"""The whole compile: its result against Dynamo's graph run eagerly, and the stage at fault."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from vkpass.compat import pipeline, whole_compile
from vkpass.judging import effects
from vkpass.judging.budgeting import size_in_bytes
from vkpass.numeric.settings import Contract
from vkpass.options import Options
from vkpass.results import Kind, Step, Undecidable, Verdict, not_checked
from vkpass.values.example import Example
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import by_storage
from vkpass.watching import draws, lowerings, reproducing
from vkpass.watching.budgets import budget_for
from vkpass.watching.calls import Call, Form
from vkpass.watching.graphs import Phase, WatchedGraph, autocast_dtypes
from vkpass.watching.held import as_inputs, held_by
from vkpass.watching.inputs import kept_for_later
from vkpass.watching.replaying import Redrawing
from vkpass.watching.rounding import CodeSettings

AOT_AUTOGRAD, DECOMPOSITION, CODEGEN = STAGES = ("aot_autograd", "decomposition", "codegen")

_SILENT = {torch.ops.aten._print.default: lambda *_: None}
_UNJUDGED = (
    "the graph is already wrong before code generation; the likely cause is a pass that was left "
    "out or is unknown"
)
_INFERRED = (
    "the graph is already wrong before code generation and no pass was refuted, but a new trace "
    "does not repeat the fault; a backend's own decompositions are one possible cause"
)
_BLURRED = "the stages were not told apart, because Inductor's graph cannot run eagerly"


@dataclass(eq=False)
class WholeCompile:
    """A Dynamo graph, and everything that it was compiled to."""

    module: GraphModule
    names: Sequence[str]
    stand_ins: Mapping[Any, Graph | None]
    held: Mapping[str, Tensor]
    """The graph's tensor attributes, which `module` takes as its last inputs."""
    graphs: list[WatchedGraph] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    compiled: Callable[..., Any] | None = None

    @classmethod
    def of(cls, module: GraphModule, stand_ins: Mapping[Any, Graph | None]) -> "WholeCompile":
        held, names = held_by(module), map(pipeline.users_name, placeholders(module))
        return cls(as_inputs(module, held), [*names, *held], stand_ins, held)

    def run_eagerly(self, *values: Any) -> Any:
        """Run the graph as Dynamo made it, before any backend changed it."""
        first = next((g.recorder for g in self.graphs if g.by_backend and g.recorder.edits), None)
        if first and first.first and not self.held:
            return first.first(*values)
        return self.module(*values, *self.held.values())

    @property
    def modules(self) -> list[GraphModule]:
        sides = (side for g in self.graphs for side in (g.recorder.first, g.recorder.latest))
        return [self.module, *filter(None, sides)]

    def graph(self, phase: Phase) -> WatchedGraph | None:
        own = (g for g in self.graphs if not (g.parent or g.by_backend))
        return next((g for g in own if g.phase is phase), None)

    def latest(self, phase: Phase) -> GraphModule | None:
        return graph.recorder.latest if (graph := self.graph(phase)) else None


@dataclass(eq=False)
class WholeCall:
    """A call of the compiled function, kept until it is judged."""

    compile: WholeCompile
    values: Sequence[Any]
    weights: frozenset[int]
    copied_bytes: int
    intermediates: frozenset[int]
    """The inputs that autograd has computed, and that the graph may write."""
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_dtypes)
    differentiate: bool = False

    @classmethod
    def before(cls, compile: WholeCompile, values: Sequence[Any]) -> "WholeCall":
        values = [*values, *compile.held.values()]
        computed = (i for i in compile.written if getattr(values[i], "grad_fn", None))
        weights = (i for i, value in enumerate(values) if isinstance(value, torch.nn.Parameter))
        with pipeline.plain_eager():
            kept = kept_for_later(values, compile.written)
        shared = by_storage(values)
        copies = [group[0] for key, group in by_storage(kept).items() if key not in shared]
        return cls(compile, kept, frozenset(weights), size_in_bytes(copies), frozenset(computed))


class StageSteps:
    """The steps named in `STAGES`, for one call."""

    def __init__(self, call: WholeCall, options: Options) -> None:
        self._given, self._compile, self._options = call, call.compile, options
        self.agrees = False
        """Every result of the compiled function was compared, and was right."""

    def whole(self) -> Step:
        """Compare the compiled function with Dynamo's graph."""
        compile = self._compile
        assert compile.compiled is not None
        with pipeline.plain_eager(), whole_compile.checking():
            try:
                call = self._call
            except Undecidable as reason:
                finding = not_checked(f"the compiled result was not compared: {reason}")
                return Step(CODEGEN, Verdict.UNKNOWN, [finding])
            if call.drawn and not draws.has_own(*compile.modules):
                # The numbers may still be eager mode's, as when a `checkpoint` draws them again.
                step = self._plain_call.compare(CODEGEN, compile.module, compile.compiled)
                if step.verdict.clean:
                    self.agrees = True
                    return step
            step = call.compare(CODEGEN, compile.module, compile.compiled)
        self.agrees = step.verdict.clean and not call.drawn
        return step

    def steps(self, whole: Step, passes: Sequence[Verdict]) -> list[Step]:
        """Charge the result of `whole` to the stages. `passes` has the verdicts on the passes."""
        if whole.verdict == Verdict.REFUTED:
            with pipeline.plain_eager(), whole_compile.checking():
                return list(self._apart(whole, passes))
        earlier = STAGES[:-1] if whole.verdict.clean else ()
        return [
            *(Step(n, whole.verdict, runs=[*whole.runs], device=whole.device) for n in earlier),
            whole,
        ]

    @cached_property
    def _plain_call(self) -> Call:
        given, compile, declared = self._given, self._compile, self._options.declarations
        modules = compile.modules
        for value in given.values:
            if not isinstance(value, Tensor | int | float | None):
                raise Undecidable(f"an input is a {type(value).__name__}, which cannot be copied")
        for storage in by_storage(given.values).values():
            if storage[0].numel() and not storage[0].untyped_storage().nbytes():
                raise Undecidable("the memory of an input was freed after the call")
        layers = (m for m in compile.module.modules() if not isinstance(m, GraphModule))
        if compile.written and any(list(layer.buffers()) for layer in layers):
            raise Undecidable("it may write the buffers of a layer that Dynamo did not inline")
        references = {**effects.refusals(modules, declared), **_SILENT, **declared.references}
        options = self._options.declaring(references=references)
        for op in effects.operators(*modules):
            if isinstance(refusal := references.get(op), effects.Refusal):
                refusal()
        is_frozen = any(graph.recorder.graph == "frozen" for graph in compile.graphs)
        names = [f"{n} ({i})" if n in compile.names[:i] else n for i, n in enumerate(compile.names)]
        example = Example(
            given.values,
            names,
            given.weights,
            frozenset(i for i, name in enumerate(names) if name in declared.donated),
            pinned=frozenset(range(len(names) - len(compile.held), len(names))).union(
                given.weights if is_frozen else ()
            ),
        )
        if not example.has_data:
            raise Undecidable("its inputs are on the meta device")
        # Inductor chooses the strides of its results. Gradients and saved values may share memory.
        contract = Contract(ignore=(Kind.STRIDES,), may_be_empty=True)
        called = effects.operators(*modules)
        return Call(
            example,
            compile.written,
            CodeSettings(options, contract, budget_for(given.values)),
            given.grad_enabled,
            given.autocast,
            given.differentiate,
            bool(effects.custom_ops(*modules) or called & references.keys()),
            any(map(draws.is_random, modules[1:])),
            given.intermediates,
            list(compile.held.values()),
        )

    @cached_property
    def _call(self) -> Call:
        call, compile = self._plain_call, self._compile
        if not call.is_random:
            return call
        forward = compile.graph(Phase.FORWARD)
        if compile.compiled and forward and forward.recorder.latest:
            call = call.repeating_draws(compile.compiled, forward)
        call = call.leaving_out_draws(compile.module)
        if not call.drawn or compile.compiled is None or draws.has_own(*compile.modules):
            return call
        is_alike = self._plain_call.draws_alike(compile.module, compile.compiled)
        return self._plain_call if is_alike else call

    def _apart(self, whole: Step, passes: Sequence[Verdict]) -> Iterator[Step]:
        """Run what each stage made, in order. The first that differs is the guilty one."""
        call, compile = self._call, self._compile
        assert compile.compiled is not None
        with whole_compile.checking(self._eagerly):
            final = call.compare(CODEGEN, compile.module, compile.compiled, blames=True)
        if final.verdict.clean:
            yield from (
                replace(final, name=n, findings=[], runs=[*final.runs]) for n in STAGES[:-1]
            )
            yield self._explained(whole, compile.module)
            return
        edited = compile.latest(Phase.PRE_GRAD)
        traced = as_inputs(edited, compile.held) if edited else compile.module
        is_dynamic = any(type(value) is int for value in call.example.values)
        cleared: list[Step] = []
        for name in (AOT_AUTOGRAD, DECOMPOSITION):
            retraced = _retraced(traced, name == DECOMPOSITION, is_dynamic)
            # A new trace draws as eager mode does, unless it drops a draw that nothing uses.
            same = self._plain_call if call.replayed and not call.drawn else call
            same = replace(same, replayed=None, held=())
            step = same.compare(name, traced, retraced, blames=True)
            if step.verdict == Verdict.REFUTED:
                yield from (*cleared, self._explained(step, traced))
                return
            cleared += [step] * step.verdict.clean
        if Verdict.REFUTED in passes:
            yield from cleared
        elif final.verdict != Verdict.REFUTED:
            yield from (*cleared, self._explained(replace(whole, notes=[_BLURRED]), compile.module))
        elif Verdict.UNKNOWN in passes:
            yield from (*cleared, replace(whole, name="compile", notes=[_UNJUDGED]))
        else:
            name = DECOMPOSITION if cleared else AOT_AUTOGRAD
            yield from (step for step in cleared if step.name != name)
            yield self._explained(replace(whole, name=name, notes=[_INFERRED]), traced)

    def _eagerly(self, graph: Any, run: Callable[..., Any]) -> Callable[..., Any]:
        """The final graph, to run in place of its generated code."""
        if not isinstance(graph, WatchedGraph) or graph.recorder.latest is None:
            return run
        module = lowerings.without_lowerings(graph.recorder.latest, self._compile.stand_ins)
        drawn = self._call.replayed if graph.phase is Phase.FORWARD else None
        return lambda values: Redrawing(module, drawn).run(*values)

    def _explained(self, step: Step, module: GraphModule) -> Step:
        if step.name == CODEGEN:
            kernels = [k for g in self._compile.graphs for k in whole_compile.kernel_names(g.code)]
        else:
            kernels = []
        finding = next(f for f in step.findings if f.verdict == Verdict.REFUTED)
        step.notes += reproducing.explain(finding, step.name, module, self._call, kernels)
        return step


def _retraced(module: GraphModule, decompose: bool, dynamic: bool) -> Form:
    def run(*inputs: Any) -> Any:
        return list(torch.fx.Interpreter(module).run(*inputs))

    return whole_compile.through_aot_autograd(run, decompose=decompose, dynamic=dynamic)
