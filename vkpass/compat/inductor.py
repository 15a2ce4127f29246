"""Runs Dynamo and Inductor up to a custom-pass hook, and stops there."""

import copy
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from vkpass.compat import around, optional, patched, require
from vkpass.compat.core import TracingContext, no_dispatch_modes
from vkpass.compat.fakes import detect_fake_mode
from vkpass.results import UsageError

config = require("torch._inductor.config")
CustomGraphPass = require("torch._inductor.custom_graph_pass:CustomGraphPass")
CustomGraphModulePass = require("torch._inductor.custom_graph_pass:CustomGraphModulePass")
_V = require("torch._inductor.virtualized:V")
_tracing = require("torch._guards:tracing")
reset_code = require("torch._C._dynamo.eval_frame:reset_code")
autograd_config = require("torch._functorch.config")
# These are slow to import, and `verify` may not need them.
COMPILE_FX = "torch._inductor.compile_fx"
PATTERN_MATCHER = "torch._inductor.pattern_matcher"
AOT_AUTOGRAD = "torch._functorch.aot_autograd"

Hook = Callable[[GraphModule, bool], None]
"""Called with each graph, subgraphs first, and with whether it is the outermost graph."""

GraphCompiler = Callable[[Callable[[Hook], None], str], Callable[..., Any]]
"""Compiles one graph to a callable.

Its arguments are a function that runs Inductor up to a hook, and "forward" or "backward".
"""

# A cache hit would skip the passes.
_INDUCTOR_SETTINGS = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
_AUTOGRAD_SETTINGS = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
# Past a recompile limit, or after a suppressed error, Dynamo would run the model uncompiled.
# An unspecialised float can restart the compile, which would run the passes twice.
_DYNAMO_SETTINGS = {
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 1 << 20,
    "suppress_errors": False,
    "specialize_float": True,
}
EAGER_ARGUMENTS_KEY = "eager_input_vals"
"""In `node.meta`: the fake arguments whose strides Inductor keeps for a custom op or kernel."""


class _ReachedHook(BaseException):
    """Stops Inductor at the hook. Dynamo would catch and wrap an ordinary `Exception`."""


@contextmanager
def _caches_off() -> Iterator[None]:
    with config.patch(_INDUCTOR_SETTINGS), autograd_config.patch(_AUTOGRAD_SETTINGS):
        yield


def _fresh_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper with a code object of its own, so that no Dynamo cache entry fits it."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)


@contextmanager
def private_compile(function: Callable[..., Any], **options: Any) -> Iterator[Callable[..., Any]]:
    """`torch.compile(function, **options)` that uses no cache and leaves no state in Dynamo."""
    frames = require("torch._dynamo.convert_frame:input_codes")
    pgo = require("torch._dynamo.pgo")
    seen: dict[int, types.CodeType] = {}
    with ExitStack() as stack:
        stack.enter_context(_caches_off())
        stack.enter_context(require("torch._dynamo.config").patch(_DYNAMO_SETTINGS))
        stack.enter_context(patched(frames, "add", lambda code: seen.setdefault(id(code), code)))
        # Dynamo would keep the backend alive forever, and the model with it.
        stack.enter_context(patched(require("torch._dynamo.eval_frame"), "cached_backends", {}))
        # The sizes seen here must not turn the user's later compiles dynamic.
        blank = copy.copy(require("torch._dynamo.pgo:get_code_state")())
        blank.clear()
        stack.enter_context(patched(pgo, "_CODE_STATE", blank))
        # Each run has its own copy of an optimizer's tensors, so no guard may hold their identity.
        builder = require("torch._dynamo.variables.builder")
        stack.enter_context(
            around(builder, "get_static_address_type", lambda call, _: call() and "unguarded")
        )
        # A backward graph is compiled on first use, and should see this thread's settings.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        try:
            yield torch.compile(_fresh_entry(function), **options)
        finally:
            for code in seen.values():
                reset_code(code)


@contextmanager
def stopped_after_the_passes() -> Iterator[None]:
    """A compile in the block ends the block, just before it would lower its graph."""

    def stop(*_: Any, **__: Any) -> None:
        raise _ReachedHook

    lowering = require("torch._inductor.graph:GraphLowering")
    with suppress(_ReachedHook), patched(lowering, "run", stop):
        yield


def _run_until(setting: str, root: GraphModule, passes: Callable[[], Any], hook: Hook) -> None:
    subgraphs = {id(module) for module in root.modules() if module is not root}

    def at_hook(graph: Graph) -> None:
        assert graph.owning_module is not None
        outermost = id(graph.owning_module) not in subgraphs
        hook(graph.owning_module, outermost)
        if outermost:
            raise _ReachedHook

    with suppress(_ReachedHook), config.patch({setting: at_hook}):
        passes()
        raise UsageError(f"the Inductor settings in force never call {setting}")


def pre_grad_backend(compiler: GraphCompiler) -> Callable[..., Any]:
    """A Dynamo backend that stops at `pre_grad_custom_pass`."""
    run_passes = require(f"{COMPILE_FX}:_recursive_pre_grad_passes")

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        def advance(hook: Hook) -> None:
            with _V.set_fake_mode(detect_fake_mode(inputs)):
                _run_until("pre_grad_custom_pass", module, lambda: run_passes(module, inputs), hook)

        return compiler(advance, "forward")

    return backend


def post_grad_backend(compiler: GraphCompiler) -> Callable[..., Any]:
    """A Dynamo backend that stops at `post_grad_custom_post_pass`, forward and backward."""
    compile_fx = require(f"{COMPILE_FX}:compile_fx")
    boxed = require(f"{AOT_AUTOGRAD}:make_boxed_func")

    def inner(module: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Callable[..., Any]:
        def advance(hook: Hook) -> None:
            advance_to_post_grad(module, inputs, kwargs.get("is_inference", False), hook)

        return boxed(compiler(advance, "backward" if kwargs.get("is_backward") else "forward"))

    return lambda module, inputs: compile_fx(module, inputs, inner_compile=inner)


def joint_backend(
    copy_graph: Callable[[GraphModule], GraphModule],
    compiler: Callable[[GraphModule, GraphModule | None, bool], Callable[..., Any]],
) -> Callable[..., Any]:
    """A Dynamo backend that calls `compiler(half, joint, is_inference)` after the partitioner.

    `joint` is a copy of what `joint_custom_post_pass` gets, and is None for a backward half.
    """
    boxed = require(f"{AOT_AUTOGRAD}:make_boxed_func")
    if not config.use_joint_graph_passes:
        raise UsageError("the Inductor settings in force never call joint_custom_post_pass")

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        joints: list[GraphModule] = []

        def keep(call: Callable[[], GraphModule], *_: Any, **__: Any) -> GraphModule:
            joints[:] = [copy_graph(result := call())]  # Subgraphs finish before their parent.
            return result

        def inner(half: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Callable[..., Any]:
            joint = None if kwargs.get("is_backward") else joints[0]
            with no_dispatch_modes(), _V.set_fake_mode(detect_fake_mode(inputs)):
                return boxed(compiler(half, joint, kwargs.get("is_inference", False)))

        driver = require(COMPILE_FX)
        with (
            around(driver, "_recursive_joint_graph_passes", keep),
            config.patch(joint_custom_post_pass=None),
        ):
            return driver.compile_fx(module, inputs, inner_compile=inner)

    return backend


def advance_to_post_grad(
    module: GraphModule, inputs: Sequence[Any], is_inference: bool, hook: Hook
) -> None:
    """Run Inductor's steps from AOTAutograd up to the post-grad hook, without logs or caches."""
    with no_dispatch_modes():
        require(f"{COMPILE_FX}:view_to_reshape")(module)
        with torch.no_grad():
            fake_mode = require(f"{COMPILE_FX}:fake_tensor_prop")(module, inputs)
        require(f"{COMPILE_FX}:_recursive_record_original_output_strides")(module)
        run_passes = require(f"{COMPILE_FX}:_recursive_post_grad_passes")
        with _V.set_fake_mode(fake_mode):
            _run_until(
                "post_grad_custom_post_pass",
                module,
                lambda: run_passes(module, is_inference=is_inference),
                hook,
            )


@contextmanager
def hook_surroundings(fake_mode: Any) -> Iterator[None]:
    """Set up the context that an Inductor hook has: a fake mode that is set but not active."""
    with _V.set_fake_mode(fake_mode), _tracing(TracingContext(fake_mode)):
        yield


@contextmanager
def meta_tensors_taken_for_real() -> Iterator[None]:
    """Make Inductor treat meta tensors like real ones.

    Otherwise it matches no pattern on them, and deletes the nodes that compute a meta output.
    """
    lowering = require("torch._inductor.lowering")
    joint_graph = require("torch._inductor.fx_passes.joint_graph")
    is_unsupported = require("torch._inductor.lowering:unsupported_input_tensor")
    remove_no_ops = require("torch._inductor.fx_passes.joint_graph:remove_no_ops")

    def unsupported(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        return not tensor.is_meta and is_unsupported(tensor, *args, **kwargs)

    def with_output_hidden(module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        find_nodes = module.graph.find_nodes

        def find(*, op: str, **query: Any) -> Any:
            return [] if op == "output" else find_nodes(op=op, **query)

        with patched(module.graph, "find_nodes", find):
            return remove_no_ops(module, *args, **kwargs)

    with (
        patched(lowering, "unsupported_input_tensor", unsupported),
        patched(joint_graph, "remove_no_ops", with_output_hidden),
    ):
        yield


def sort_topologically(graph: Graph) -> None:
    require(f"{PATTERN_MATCHER}:stable_topological_sort")(graph)


def is_inference_aware(value: Any) -> bool:
    kind = optional("torch._inductor.custom_graph_pass:CustomInferenceAwareGraphPass")
    return kind is not None and isinstance(value, kind)


def is_pattern_pass(value: Any) -> bool:
    imported = PATTERN_MATCHER in sys.modules  # Importing it just to ask would take a second.
    return imported and isinstance(value, require(f"{PATTERN_MATCHER}:PatternMatcherPass"))


def root_cause(error: BaseException) -> BaseException:
    """The exception that Dynamo wrapped."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def decompositions() -> dict[Any, Any]:
    return require("torch._inductor.decomposition:select_decomp_table")()


def prefers_v2() -> bool:
    return bool(config.enable_auto_functionalized_v2)


def generalized_scatters() -> tuple[Any, ...]:
    """The two Python functions that Inductor's reinplacing temporarily puts in a graph."""
    names = ("_generalized_scatter", "_inplace_generalized_scatter")
    return tuple(optional(f"torch._inductor.fx_passes.reinplace:{name}") for name in names)


@contextmanager
def compile_without_dynamo(
    module: GraphModule, backend: Callable[..., Any]
) -> Iterator[Callable[..., Any]]:
    """Like `private_compile`, but skip Dynamo and give `module` to the backend as its graph."""
    compiled: list[Callable[..., Any]] = []

    def call(*inputs: torch.Tensor) -> Any:
        if not compiled:
            with torch.fx.traceback.preserve_node_meta():
                compiled.append(backend(module, list(inputs)))
        return compiled[0](*inputs)

    with _caches_off():
        yield call
