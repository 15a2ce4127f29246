"""A stand-in for the `TestBackend` of vLLM's compile tests, which also verifies each pass."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from torch.fx import Graph, GraphModule

from vkpass.capture.calling import NamedPass, resolve_passes
from vkpass.compat import inductor, pipeline
from vkpass.integrations.vllm import framework
from vkpass.integrations.vllm.on_cpu import pretended_capability
from vkpass.ops.declarations import Domain, State, names_op
from vkpass.ops.wrappers import callee
from vkpass.results import Report, UsageError
from vkpass.watching import Watcher
from vkpass.watching.watcher import watch_options


def without_cpp() -> dict[str, Any]:
    """Inductor's settings for calling each op as it is. C++ would be no closer to a GPU's code."""
    return {"fallback_by_default": True} if hasattr(inductor.config, "fallback_by_default") else {}


class _Passes:
    """The pass manager in Inductor's hook. Each of its passes becomes a step in the report."""

    def __init__(self, backend: "TestBackend") -> None:
        self._backend = backend
        self.passes: list[Any] = []
        self.__name__ = ""

    def __call__(self, graph: Graph) -> None:
        self._backend.graph_pre_pass = copy.deepcopy(graph)
        for member in self.passes:
            member(graph)
        self._backend.graph_post_pass = copy.deepcopy(graph)
        self._backend.final_graph = graph  # Inductor goes on editing it


class TestBackend:
    """A backend for `torch.compile` that runs `passes` after Inductor's post-grad passes.

    The first call of each compiled graph raises `VerificationError` if a pass is refuted or
    could not be checked.
    """

    __test__ = False

    graph_pre_compile: GraphModule
    graph_pre_pass: Graph
    graph_post_pass: Graph
    final_graph: Graph

    def __init__(
        self,
        *passes: Any,
        seed: int = 0,
        donated: Iterable[str] = (),
        domains: Mapping[Any, Domain] | None = None,
        stateful: Iterable[Any] = (),
        state: State = (),
        references: Mapping[Any, Callable[..., Any]] | None = None,
        waive: Mapping[str, str] | Iterable[str] | None = None,
    ) -> None:
        self.custom_passes = list(passes)
        resolve_passes(passes)  # so that a bad one fails here, and not inside Dynamo
        options = watch_options(
            seed=seed,
            donated=donated,
            domains=domains,
            stateful=stateful,
            state=state,
            references=references,
            waive=waive,
        )
        self._watcher = Watcher(
            options, select=lambda e: not e.by_inductor, on_steps=Report.assert_ok
        )
        config = framework.current_config()
        self.range, self.post_pass = framework.token_range(config), _Passes(self)
        self.inductor_config = {
            "enable_auto_functionalized_v2": False,  # vLLM's passes know only the first version
            **(without_cpp() if pretended_capability() else {}),
            **(config.compilation_config.inductor_compile_config if config else {}),
            "force_disable_caches": True,
            "post_grad_custom_post_pass": self.post_pass,
        }
        self.debug_ctx: AbstractContextManager[Any] = nullcontext()
        if config:
            self.inductor_config["pre_grad_custom_pass"] = framework.pre_grad_pass(config)
            if folder := config.compile_debug_dump_path():
                depyf = import_module("vllm.compilation.depyf_compat")
                self.debug_ctx = depyf.prepare_debug(folder.as_posix())

    @property
    def report(self) -> Report:
        """A step for each pass, on each graph that has been called."""
        return self._watcher.report

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graph_pre_compile = copy.deepcopy(graph)
        self.post_pass.passes = [_OnGraph(member) for member in resolve_passes(self.custom_passes)]
        with self.debug_ctx, framework.in_range(self.range), self._watcher.borrowed():
            return pipeline.compile_fx(graph, example_inputs, dict(self.inductor_config))

    def op_count(self, op: Any, before: bool = False) -> int:
        """The calls of an overload or a packet, also those inside `auto_functionalized`."""
        if not hasattr(self, "graph_post_pass"):
            raise UsageError("the passes have not run yet: call the compiled model first")
        graph = self.graph_pre_pass if before else self.graph_post_pass
        calls = (node for node in graph.nodes if node.op == "call_function")
        return sum(node.target is op or names_op(op, callee(node)) for node in calls)

    def check_before_ops(self, ops: Iterable[Any], fully_replaced: bool = True) -> None:
        """Each op was there before the passes, and they removed all of its calls, or some."""
        __tracebackhide__ = True
        for op in ops:
            had, has = self.op_count(op, before=True), self.op_count(op)
            if not had:
                self._fail(f"{op} is not in the graph before the passes")
            if has >= had or (has and fully_replaced):
                self._fail(f"{op} is called {has} times after the passes, and {had} before them")

    def check_after_ops(self, ops: Iterable[Any]) -> None:
        """Each op is there only after the passes."""
        __tracebackhide__ = True
        for op in ops:
            if self.op_count(op, before=True):
                self._fail(f"{op} is in the graph before the passes already")
            if not self.op_count(op):
                self._fail(f"{op} is not in the graph after the passes")

    def print_graphs(self) -> None:
        for title, graph in (("before", self.graph_pre_pass), ("after", self.graph_post_pass)):
            print(f"# {title} the passes{graph.python_code('self').src}")

    def _fail(self, message: str) -> None:
        """Fail with the report attached, because it says why a pattern did not fire."""
        __tracebackhide__ = True
        raise AssertionError(f"{message}\n{self.report}")


class _OnGraph:
    """Calls a pass of any convention with the graph that Inductor's hook gets."""

    def __init__(self, member: NamedPass) -> None:
        self.__wrapped__, self.__name__, self._member = member.function, member.name, member

    def __call__(self, graph: Graph) -> None:
        module: Any = graph.owning_module
        if self._member.run(module, pipeline.is_inference_graph()) is not module:
            raise UsageError(f"{self.__name__} made a new module, but a hook has to edit in place")
