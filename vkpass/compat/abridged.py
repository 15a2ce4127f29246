"""AOTAutograd for inference in one run of the model, in place of two runs and their wrappers.

It uses torch's own functionalization, tracer and decompositions, and makes the same graphs in far
less time. It leaves out what AOTAutograd does around a graph, such as effect tokens and
making aliased outputs anew. So a caller turns to the real one if this raises or shows a fault.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_arg

from vkpass.compat import patched, private
from vkpass.compat.core import FakeTensor, OpOverload, schema_of
from vkpass.compat.inference import has_registered_effect, python_dispatcher
from vkpass.compat.replay import Replay, Traces
from vkpass.compat.tracing import lazy_module, node_of

_detect_fake_mode = private("torch._guards:detect_fake_mode")


@contextmanager
def aot_abridged(traces: Traces) -> Iterator[None]:
    """For one `compile_fx` on real inputs that share no storage, with static sizes, in no_grad."""
    owner = private("torch._dynamo.backends.common")

    def once(*args: Any, **options: Any) -> Callable[..., Any]:
        patch.close()  # a pass or an op may compile something of its own
        return _compile(traces, *args, **options)

    with ExitStack() as patch:
        patch.enter_context(patched(owner, "aot_module_simplified", once))
        yield


def _compile(
    traces: Traces, module: GraphModule, inputs: Sequence[Tensor], **options: Any
) -> Callable[..., Any]:
    if pre_grad_passes := options.get("pre_grad_passes"):  # older versions have run them by now
        module = pre_grad_passes(module, inputs)
    own = private("torch._functorch.aot_autograd:aot_autograd_decompositions")
    table, fake_mode = {**own, **options["decompositions"]}, _detect_fake_mode()
    # Functionalization costs as much as tracing, and leaves a graph without effects as it is.
    for functionalize in (True,) if _may_have_effects(module) else (False, True):
        fakes = [_fake(fake_mode, tensor) for tensor in inputs]
        with fake_mode, python_dispatcher():
            traced = _trace(module, fakes, table, functionalize, traces)
        if functionalize or not _may_have_effects(traced):
            break
    traced.graph.eliminate_dead_code()
    with fake_mode, python_dispatcher(), _values_kept(traced):
        compiled = options["inference_compiler"](traced, fakes)
    return lambda *arguments: compiled(list(arguments))


def _may_have_effects(module: GraphModule) -> bool:
    def may_have(target: Any) -> bool:
        if not isinstance(target, OpOverload):
            return getattr(target, "__name__", str(target)).endswith("_")
        built_in = target.namespace in ("aten", "prims")
        return not built_in or schema_of(target).is_mutable or has_registered_effect(target)

    return any(may_have(node.target) for node in module.graph.nodes if node.op.startswith("call"))


def _fake(fake_mode: Any, tensor: Tensor) -> Tensor:
    bare = type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_conj())
    if not (bare and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()):
        return fake_mode.from_tensor(tensor, static_shapes=True)
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(fake_mode, twin, tensor.device)


def _trace(
    module: GraphModule,
    fakes: list[Tensor],
    table: Mapping[Any, Any],
    functionalize: bool,
    traces: Traces,
) -> GraphModule:
    tracer: Any = proxy_tensor.PythonKeyTracer()
    tracer.graph, tracer.root, tracer.tensor_attrs = Graph(), torch.nn.Module(), {}
    for position, fake in enumerate(fakes):
        proxy = tracer.create_proxy("placeholder", f"arg{position}_1", (), {})
        proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=tracer)
    recording: Any = proxy_tensor.ProxyTorchDispatchMode(tracer, "real")
    decomposing = getattr(recording, "enable_decompositions", None) or proxy_tensor.decompose
    functional = private("torch._subclasses.functional_tensor:FunctionalTensorMode")
    with (
        functional() if functionalize else nullcontext(),
        recording,
        decomposing(table),
        torch.fx.traceback.preserve_node_meta(),
    ):
        if functionalize:
            outputs = _run_functionalized(module, fakes)
        elif recording.emulate_precision_casts:  # a call then also marks the nodes before it
            outputs = _run(module, fakes)
        else:
            outputs = _run(module, fakes, Replay(tracer, _detect_fake_mode(fakes), traces))
        tracer.graph.output(tuple(map(node_of, outputs)))
    paths = (node.target for node in tracer.graph.find_nodes(op="get_attr"))
    return lazy_module({path: getattr(tracer.root, path) for path in paths}, tracer.graph)


def _run_functionalized(module: GraphModule, fakes: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, once each input that was written has been given its new values."""
    helpers = private("torch._functorch._aot_autograd.functional_utils")
    key = private("torch._C:DispatchKeySet")(private("torch._C:DispatchKey.Functionalize"))
    with private("torch._C:_ExcludeDispatchKeyGuard")(key):
        inputs = [helpers.to_fun(fake) for fake in fakes]
        outputs = _run(module, inputs)
        written = {}
        for fake, given in zip(fakes, inputs, strict=True):
            latest = helpers.from_fun(given)
            if helpers.has_metadata_mutation(given, fake, check_only_storage_mutation=False):
                raise NotImplementedError("the layout of an input changes")
            if helpers.has_data_mutation(given):
                written[id(given)] = fake.copy_(latest)
                node_of(fake).stack_trace = node_of(latest).stack_trace
        results = [helpers.from_fun(output) for output in outputs]
    return [written.get(id(old), new) for old, new in zip(outputs, results, strict=True)]


def _run(
    module: GraphModule, inputs: Sequence[Tensor], replay: Replay | None = None
) -> list[Tensor]:
    placeholders = module.graph.find_nodes(op="placeholder")
    values: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
    for node in module.graph.nodes:
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.fx.traceback.set_current_meta(node):
            if node.op == "call_function" and replay:
                values[node] = replay(node.target, args, kwargs)
            elif node.op == "call_function":
                values[node] = node.target(*args, **kwargs)
            elif node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
    return list(args[0])


@contextmanager
def _values_kept(traced: GraphModule) -> Iterator[None]:
    """Inductor infers every value anew, which is needless unless a joint-graph pass has fired."""
    owner = private("torch._inductor.compile_fx")
    infer, as_traced = owner.fake_tensor_prop, _calls(traced)

    def infer_if_changed(module: GraphModule, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if module is traced and _calls(module) == as_traced:
            output = module.graph.output_node()
            output.meta["val"] = map_arg(output.args[0], lambda node: node.meta["val"])
            return _detect_fake_mode(inputs)
        return infer(module, inputs, *args, **kwargs)

    with patched(owner, "fake_tensor_prop", infer_if_changed):
        yield


def _calls(module: GraphModule) -> list[Any]:
    return [(node, node.args, node.kwargs) for node in module.graph.nodes]
