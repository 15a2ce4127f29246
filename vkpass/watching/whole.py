"""The whole compile: its result against Dynamo's graph run eagerly, and the stage at fault."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from vkpass.compat import pipeline, whole_compile
from vkpass.compat.core import is_wrapper
from vkpass.judging import effects
from vkpass.numeric.settings import Contract
from vkpass.options import Options
from vkpass.results import Kind, Step, Undecidable, Verdict, not_checked
from vkpass.values.example import Example
from vkpass.values.snapshot import placeholders
from vkpass.watching import draws, lowerings, reproducing
from vkpass.watching.calls import Call, Form
from vkpass.watching.graphs import Phase, WatchedGraph, autocast_dtypes
from vkpass.watching.inputs import kept_for_later
from vkpass.watching.rounding import CodeSettings
from vkpass.watching.steps import budget_for

AOT_AUTOGRAD, DECOMPOSITION, CODEGEN = STAGES = ("aot_autograd", "decomposition", "codegen")

_SILENT = {torch.ops.aten._print.default: lambda *_: None}
_UNPLACED = (
    "the graph is already wrong before code generation, but no pass was refuted and a new trace "
    "at these sizes is right; the cause may be dynamic sizes, or a pass that was not judged"
)
_BLURRED = "the stages were not told apart, because Inductor's graph cannot run eagerly"


@dataclass(eq=False)
class WholeCompile:
    """A Dynamo graph, and everything that it was compiled to."""

    module: GraphModule
    names: Sequence[str]
    stand_ins: Mapping[Any, Graph | None]
    graphs: list[WatchedGraph] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    compiled: Callable[..., Any] | None = None

    @property
    def modules(self) -> list[GraphModule]:
        sides = (side for g in self.graphs for side in (g.recorder.first, g.recorder.latest))
        return [self.module, *filter(None, sides)]

    def latest(self, phase: Phase) -> GraphModule | None:
        found = (g for g in self.graphs if g.phase is phase and not g.parent)
        return next((graph.recorder.latest for graph in found), None)


@dataclass(eq=False)
class WholeCall:
    """A call of the compiled function, kept until it is judged."""

    compile: WholeCompile
    values: Sequence[Any]
    weights: frozenset[int]
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    autocast: dict[str, torch.dtype] = field(default_factory=autocast_dtypes)
    differentiate: bool = False

    @classmethod
    def before(cls, compile: WholeCompile, values: Sequence[Any]) -> "WholeCall":
        weights = (i for i, value in enumerate(values) if isinstance(value, torch.nn.Parameter))
        with pipeline.plain_eager():
            kept = kept_for_later(values, compile.written)
        return cls(compile, kept, frozenset(weights))


class StageSteps:
    """The steps named in `STAGES`, for one call."""

    def __init__(self, call: WholeCall, options: Options, pass_was_refuted: bool) -> None:
        self._given, self._compile, self._options = call, call.compile, options
        self._pass_was_refuted = pass_was_refuted
        self.agrees = False
        """Every result of the compiled function was compared, and was right."""

    def steps(self) -> list[Step]:
        compile = self._compile
        assert compile.compiled is not None
        with pipeline.plain_eager(), whole_compile.checking():
            try:
                call = self._call()
            except Undecidable as reason:
                finding = not_checked(f"the compiled result was not compared: {reason}")
                return [Step(name, Verdict.UNKNOWN, [finding]) for name in STAGES]
            whole = call.compare(CODEGEN, compile.module, compile.compiled)
            if whole.verdict == Verdict.REFUTED:
                return list(self._apart(call, whole))
        self.agrees = whole.verdict.clean and not call.drawn
        earlier = (replace(whole, name=name, findings=[], notes=[]) for name in STAGES[:-1])
        return [*(earlier if whole.verdict.clean else ()), whole]

    def _call(self) -> Call:
        given, compile, declared = self._given, self._compile, self._options.declarations
        modules = compile.modules
        for value in given.values:
            is_plain = isinstance(value, Tensor) and not is_wrapper(value)
            if not (is_plain or isinstance(value, int | float | None)):
                raise Undecidable(f"an input is a {type(value).__name__}, which cannot be copied")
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
            pinned=given.weights if is_frozen else frozenset(),
        )
        if not example.has_data:
            raise Undecidable("its inputs are on the meta device")
        # Inductor chooses the strides of its results. Gradients and saved values may share memory.
        contract = Contract(ignore=(Kind.STRIDES,), may_be_empty=True)
        called = effects.operators(*modules)
        call = Call(
            example,
            compile.written,
            CodeSettings(options, contract, budget_for(given.values)),
            given.grad_enabled,
            given.autocast,
            given.differentiate,
            bool(effects.custom_ops(*modules) or called & references.keys()),
        )
        is_random = any(map(draws.is_random, modules[1:]))
        return call.leaving_out_draws(compile.module) if is_random else call

    def _apart(self, call: Call, whole: Step) -> Iterator[Step]:
        """Run what each stage made, in order. The first that differs is the guilty one."""
        compile = self._compile
        traced = compile.latest(Phase.PRE_GRAD) or compile.module
        for name in (AOT_AUTOGRAD, DECOMPOSITION):
            step = call.compare(name, traced, _retraced(traced, name == DECOMPOSITION))
            if _shows_a_fault(step):
                yield self._explained(step, call, traced)
                return
            if step.verdict.clean:
                yield step
        assert compile.compiled is not None
        with whole_compile.checking(self._eagerly):
            final = call.compare(CODEGEN, compile.module, compile.compiled)
        if not _shows_a_fault(final):
            whole.notes += [] if final.verdict.clean else [_BLURRED]
            if final.verdict.clean or not self._pass_was_refuted:
                yield self._explained(whole, call, compile.module)
        elif not self._pass_was_refuted:
            yield replace(whole, name="compile", notes=[_UNPLACED])

    def _eagerly(self, graph: Any) -> Callable[[list[Any]], Any] | None:
        """The final graph, to run in place of its generated code."""
        if not isinstance(graph, WatchedGraph) or graph.recorder.latest is None:
            return None
        module = lowerings.without_lowerings(graph.recorder.latest, self._compile.stand_ins)
        return lambda values: torch.fx.Interpreter(module).run(*values)

    def _explained(self, step: Step, call: Call, module: GraphModule) -> Step:
        if step.name == CODEGEN:
            kernels = [k for g in self._compile.graphs for k in whole_compile.kernel_names(g.code)]
        else:
            kernels = []
        finding = next(f for f in step.findings if f.verdict == Verdict.REFUTED)
        step.notes += reproducing.explain(finding, step.name, module, call, kernels)
        return step


def _shows_a_fault(step: Step) -> bool:
    """An exception says only that this form cannot be run outside its compile."""
    return any(f.verdict == Verdict.REFUTED and f.kind != Kind.EXCEPTION for f in step.findings)


def _retraced(module: GraphModule, decompose: bool) -> Form:
    def run(*inputs: Any) -> Any:
        return list(torch.fx.Interpreter(module).run(*inputs))

    return whole_compile.through_aot_autograd(run, decompose=decompose)


def input_names(module: GraphModule) -> list[str]:
    return [pipeline.users_name(node) for node in placeholders(module)]
