"""Patches that intercept a real Inductor compile: its stages, passes and generated code."""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch.fx import Graph, GraphModule, Node

from vkpass.compat import around, inductor, optional, patched, require, whole_compile
from vkpass.compat.core import KERNEL_TABLE, TracingContext, no_dispatch_modes
from vkpass.compat.inductor import COMPILE_FX

_PASSES = "torch._inductor.fx_passes"

Restart = require("torch._dynamo.exc:RestartAnalysis")
"""Dynamo raises this to abandon a compile and start it again."""

_STAGES = {
    "_recursive_pre_grad_passes": "pre_grad",
    "_recursive_joint_graph_passes": "joint",
    "_recursive_post_grad_passes": "post_grad",
}

# The passes that Inductor calls without `GraphTransformObserver`, by the module that calls them. A
# pass that is missing here is still judged, under the name of its stage.
_PLAIN_CALLS = {
    COMPILE_FX: ("view_to_reshape",),
    f"{_PASSES}.pre_grad": (
        "numpy_compat_normalization",
        "fuse_fx",
        "sink_cat_after_pointwise",
        "linear_permute_fusion",
        "permute_linear_fusion",
        "permute_matmul_fusion",
        "remove_identity",
        "fuse_conv_bn",
    ),
    f"{_PASSES}.joint_graph": (
        "canonicalize_aten_ir_passes",
        "remove_no_ops",
        "remove_redundant_views",
        "replace_random_passes",
    ),
    f"{_PASSES}.post_grad": ("micro_pipeline_tp_pass",),
    "torch._inductor.freezing": ("freezing_passes",),
}

# AOTAutograd rebuilds these kinds of output as views, and ignores what the graph returned.
_REGENERATED = re.compile("is_input|alias_of_.*")


class Listener(Protocol):
    """Each method must run `call` exactly once and return its result."""

    def stage(self, stage: str, module: GraphModule, call: Callable[[], Any]) -> Any:
        """All passes of one stage on one graph.

        The calls for subgraphs are nested and come first.
        """

    def graph_pass(self, name: str, subject: Any, hook: Any, call: Callable[[], Any]) -> Any:
        """One pass on a graph or module. `hook` is the user's callable, or None for Inductor's."""

    def partition(self, call: Callable[[], Any]) -> Any:
        """The joint stage and the split into a forward and a backward module."""

    def freeze(self, module: GraphModule, weights: Sequence[Any], call: Callable[[], Any]) -> Any:
        """Under `freezing`, the first inputs of the joint graph become its constants."""

    def generate(self, call: Callable[[], Any]) -> Any:
        """Post-grad passes and code generation, before any CUDA graph wraps the code."""

    def joint_hook(self, hook: Any, module: GraphModule, call: Callable[[], Any]) -> Any:
        """AOTAutograd's own hook, which returns the joint graph that Inductor then gets."""

    def rebuild(self, name: str, call: Callable[[], Any]) -> Any:
        """A pass that returns a new module to go on with, and may decline by raising."""

    def lower(self, module: GraphModule, call: Callable[[], Any]) -> Any:
        """Code generation takes this graph."""


class _Thread(threading.local):
    compiles = False


_thread = _Thread()


def known_compile() -> AbstractContextManager[None]:
    """Inductor's inner compile is part of a compile that has been routed already."""
    return patched(_thread, "compiles", True)


@contextmanager
def compiles_routed(handler: Callable[..., Any], bare: Callable[..., Any]) -> Iterator[None]:
    """Send each Inductor compile to `handler(compile, module, inputs, inner_compile)`.

    It should return `compile(inner_compile)`, where it may wrap the latter. A backend that calls
    the inner compile itself goes to `bare(inner_compile, module, inputs, **options)`.
    """
    driver = require(COMPILE_FX)
    main, inner = (require(f"{COMPILE_FX}:_compile_fx_{part}") for part in ("main", "inner"))

    @functools.wraps(inner)
    def routed_inner(module: Any, inputs: Any, **options: Any) -> Any:
        if _thread.compiles or whole_compile.is_checking():
            return inner(module, inputs, **options)
        return bare(inner, module, inputs, **options)

    def routed(module: Any, inputs: Any, inner_compile: Any, *args: Any, **kwargs: Any) -> Any:
        def compile(inner: Any) -> Any:
            with known_compile():
                return main(module, inputs, inner, *args, **kwargs)

        # `verify` runs this pipeline too, and judges those passes itself.
        if _unwrapped(inner_compile).__module__ == inductor.__name__ or whole_compile.is_checking():
            return compile(inner_compile)
        return handler(compile, module, inputs, inner_compile)

    with (
        patched(driver, "_compile_fx_main", routed),
        patched(driver, "_compile_fx_inner", routed_inner),
    ):
        yield


def backends_routed(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send each call of a backend other than Inductor to `handler(call, name, module)`."""
    plain = require("torch:_TorchCompileInductorWrapper").compiler_name

    def route(call: Callable[[], Any], output: Any, module: GraphModule, *_: Any) -> Any:
        name = getattr(output.compiler_fn, "__name__", "")
        is_users = name != plain and not whole_compile.is_checking()
        return handler(call, name, module) if is_users else call()

    return around(require("torch._dynamo.output_graph:OutputGraph"), "call_user_compiler", route)


def with_flat_inputs(wrapper: Any, count: int) -> GraphModule | None:
    """Inductor wraps a graph that takes lists, as those of compiled autograd do.

    This returns that graph as a function of the items. Its code takes them all in one list.
    """
    if not isinstance(wrapper, require("torch._dynamo.utils:GmWrapper")):
        return None
    graph = Graph()
    nested = wrapper.unflatten_fn([graph.placeholder(f"input_{i}") for i in range(count)])
    twins = dict(zip(wrapper.gm.graph.find_nodes(op="placeholder"), nested, strict=True))
    graph.output(graph.graph_copy(wrapper.gm.graph, twins))
    return GraphModule(wrapper.gm, graph)


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


@contextmanager
def passes_routed(listener: Listener) -> Iterator[None]:
    """Send every pass through `listener`. Caches always miss, as a hit would skip the passes."""
    observer = require("torch.fx.passes.graph_transform_observer:GraphTransformObserver")
    cache, driver = require("torch._inductor.codecache:GuardedCache"), require(COMPILE_FX)

    def on_stage(stage: str, call: Callable[[], Any], module: Any, *_: Any, **__: Any) -> Any:
        return listener.stage(stage, module, call)

    def on_freeze(call: Callable[[], Any], module: Any, weights: Any, *_: Any, **__: Any) -> Any:
        return listener.freeze(module, weights, call)

    def on_plain(name: str, call: Callable[[], Any], subject: Any, *_: Any, **__: Any) -> Any:
        return listener.graph_pass(name, subject, None, call)

    def on_observed(call: Callable[[], Any], self: Any, pass_fn: Any) -> Any:
        name, function = self.passname, _unwrapped(pass_fn)
        if getattr(function, "__name__", None) == "group_batch_fusion_passes":
            name = function.__name__  # Inductor reports it under the name of a user's hook.
        return listener.graph_pass(name, self.gm, function if "custom" in name else None, call)

    routes: list[tuple[Any, str, Callable[..., Any]]] = [
        (cache, "iterate_over_candidates", lambda *_, **__: iter(())),
        (observer, "apply_graph_pass", on_observed),
        (observer, "apply_gm_pass", on_observed),
        (driver, "partition_fn", lambda call, *_, **__: listener.partition(call)),
        (require("torch._inductor.freezing"), "replace_params_with_constants", on_freeze),
        (driver, "fx_codegen_and_compile", lambda call, *_, **__: listener.generate(call)),
        *((driver, f, functools.partial(on_stage, stage)) for f, stage in _STAGES.items()),
    ]
    for path, names in _PLAIN_CALLS.items():
        present = (name for name in names if optional(f"{path}:{name}"))
        routes += [(require(path), name, functools.partial(on_plain, name)) for name in present]
    if chunker := optional(f"{_PASSES}.auto_chunker"):
        routes.append((chunker, "chunk", lambda call, *_: listener.rebuild("auto_chunker", call)))
    lowering = require("torch._inductor.graph:GraphLowering")
    routes.append((lowering, "run", lambda call, self, *_: listener.lower(self.module, call)))
    with ExitStack() as stack:
        stack.enter_context(whole_compile.cuda_graphs_bypassed())
        # The passes of a compile in another process could not be seen.
        stack.enter_context(patched(driver, "fx_compile_mode", driver.FxCompileMode.NORMAL))
        for flag in ("fx_compile_async", "fx_compile_progressive"):
            stack.enter_context(patched(driver, flag, False))
        aot_config = require("torch._functorch.config")
        if callable(hook := getattr(aot_config, "joint_custom_pass", None)):

            def on_joint(module: GraphModule, inputs: Any) -> Any:
                return listener.joint_hook(hook, module, lambda: hook(module, inputs))

            stack.enter_context(aot_config.patch(joint_custom_pass=on_joint))
        for owner, name, route in routes:
            stack.enter_context(around(owner, name, route))
        yield


def forget_compiled_frames() -> None:
    """Make Dynamo compile every frame again, but keep its record of which sizes are dynamic."""
    frames = require("torch._dynamo.convert_frame")
    with frames.compile_lock:
        for reference in frames.input_codes.seen:
            if code := reference():
                inductor.reset_code(code)


def before_kernels_are_forgotten(action: Callable[[], None]) -> AbstractContextManager[None]:
    """Run `action` before a reset of Dynamo empties the table that Triton nodes refer to."""

    def route(call: Callable[[], None]) -> None:
        action()
        call()

    return around(KERNEL_TABLE, "reset_table", route)


def route_calls(compiled: Any, route: Callable[[Callable[..., Any], Any], Any]) -> Any:
    """Send the calls of an inner compile's result to `route(function, inputs)`."""
    function = getattr(compiled, "current_callable", None)
    if function is not None:
        compiled.current_callable = functools.partial(route, function)
        return compiled
    if not (callable(compiled) and getattr(compiled, "_boxed_call", False)):
        return compiled  # ahead-of-time code, which this process does not run

    def routed(inputs: Any) -> Any:
        return route(compiled, inputs)

    routed._boxed_call = True  # type: ignore[attr-defined]
    return routed


def is_saved_random_state(node: Any) -> bool:
    """True for a generator's state that a forward graph saves, to repeat a draw in backward."""
    saves = require("torch._prims.rng_prims:run_and_save_rng_state")
    is_first_item = isinstance(node, Node) and node.args[1:] == (0,)
    return is_first_item and getattr(node.args[0], "target", None) is saves


def _aot_metadata() -> Any:
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def callers_outputs(*, joint: bool) -> frozenset[int] | None:
    """The positions of the outputs of the graph being compiled that reach the caller unchanged."""
    if (metadata := _aot_metadata()) is None:
        return None
    first = metadata.num_mutated_inp_runtime_indices + (len(metadata.tokens) if joint else 0)
    kinds = [info.output_type.name for info in metadata.output_info]
    kinds += ["base"] * metadata.num_intermediate_bases
    return frozenset(first + i for i, kind in enumerate(kinds) if not _REGENERATED.fullmatch(kind))


def is_inference_graph() -> bool:
    """True unless the graph being compiled is a forward or backward graph for training."""
    return not getattr(_aot_metadata(), "traced_tangents", None)


def forward_outputs() -> int:
    """How many outputs of the joint graph being compiled are not gradients."""
    return _aot_metadata().num_forward_returns


def draws_own_random() -> bool:
    """True unless Inductor has been told to keep the random stream of eager mode."""
    return not inductor.config.fallback_random


def users_name(placeholder: Node) -> str:
    """What the user's code calls an input of a Dynamo graph, such as "self.head.weight"."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", None)
    if not isinstance(name := name() if callable(name) else name, str):
        return placeholder.name
    name = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", name)
    return re.sub(r"\b[LG]\['([^']*)'\]", r"\1", name)


def compile_fx(module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    """Compile with Inductor. Unlike `options=`, `settings` may hold passes, and is not copied."""
    return require(f"{COMPILE_FX}:compile_fx")(module, inputs, config_patches=settings)


def inductor_backend(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The backend that `torch.compile(mode=mode, options=options)` uses."""
    return require("torch:_TorchCompileInductorWrapper")(mode, options, None)


@contextmanager
def plain_eager() -> Iterator[None]:
    """Turn off the caller's modes, so that they neither record a check nor change its result."""
    with (
        no_dispatch_modes(),
        whole_compile.no_saved_tensor_hooks(),
        require("torch._dynamo.variables.torch_function:TorchFunctionModeStackStateManager")(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
    ):
        yield
