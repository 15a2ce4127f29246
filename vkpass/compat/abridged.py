"""AOTAutograd for inference in one run of the model, in place of two and their wrappers.

It is torch's own functionalization, tracer and decompositions, and takes half the time. It leaves
out what AOTAutograd does around the graph, such as making aliased outputs anew, so its callers
turn to the real thing whenever a result is not clean.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_arg

from vkpass.compat import patched, private
from vkpass.compat.core import FakeTensor, LazyGraphModule
from vkpass.compat.inference import python_dispatcher

_FUNCTIONAL = "torch._functorch._aot_autograd.functional_utils"


class NotAbridged(Exception):
    """The program needs a part of AOTAutograd that is left out."""


@contextmanager
def aot_abridged() -> Iterator[None]:
    """For `compile_fx` on static, real inputs that share no storage, with gradients off."""
    with patched(private("torch._dynamo.backends.common"), "aot_module_simplified", _compile):
        yield


def _compile(module: GraphModule, inputs: Sequence[Tensor], **options: Any) -> Callable[..., Any]:
    if pre_grad_passes := options.get("pre_grad_passes"):  # older versions have run them by now
        module = pre_grad_passes(module, inputs)
    fake_mode = private("torch._guards:detect_fake_mode")()
    fakes = [_fake(fake_mode, tensor) for tensor in inputs]
    own = private("torch._functorch.aot_autograd:aot_autograd_decompositions")
    with fake_mode, python_dispatcher():
        traced = _trace(module, fakes, {**own, **options["decompositions"]})
        compiled = options["inference_compiler"](traced, fakes)
    return lambda *arguments: compiled(list(arguments))


def _fake(fake_mode: Any, tensor: Tensor) -> Tensor:
    if tensor.requires_grad or tensor.storage_offset() or tensor.is_conj():
        return fake_mode.from_tensor(tensor, static_shapes=True)
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(fake_mode, twin, tensor.device)


def _trace(module: GraphModule, fakes: list[Tensor], table: Mapping[Any, Any]) -> GraphModule:
    tracer: Any = proxy_tensor.PythonKeyTracer()
    tracer.graph, tracer.root, tracer.tensor_attrs = Graph(), torch.nn.Module(), {}
    for position, fake in enumerate(fakes):
        proxy = tracer.create_proxy("placeholder", f"arg{position}_1", (), {})
        proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=tracer)
    recording: Any = proxy_tensor.ProxyTorchDispatchMode(tracer, "real")
    decomposing = getattr(recording, "enable_decompositions", None) or proxy_tensor.decompose
    functional = private("torch._subclasses.functional_tensor:FunctionalTensorMode")()
    with functional, recording, decomposing(table), torch.fx.traceback.preserve_node_meta():
        outputs = _run_functionalized(module, fakes)
    tracer.graph.output(tuple(tracer.unwrap_proxy(output).node for output in outputs))
    traced = LazyGraphModule(tracer.root, tracer.graph)
    traced.graph.eliminate_dead_code()
    private(f"{_FUNCTIONAL}:propagate_input_mutation_stacktraces")(traced.graph)
    return traced


def _run_functionalized(module: GraphModule, fakes: list[Tensor]) -> list[Tensor]:
    """The outputs, once each input that was written has been given its new values."""
    helpers, keys = private(_FUNCTIONAL), private("torch._C:DispatchKey")
    excluded = private("torch._C:DispatchKeySet")(keys.Functionalize)
    with private("torch._C:_ExcludeDispatchKeyGuard")(excluded):
        inputs = [helpers.to_fun(fake) for fake in fakes]
        outputs = _interpret(module, inputs)
        written = {}
        for fake, given in zip(fakes, inputs, strict=True):
            latest = helpers.from_fun(given)
            if helpers.has_metadata_mutation(given, fake, check_only_storage_mutation=False):
                raise NotAbridged("the layout of an input changes")
            if helpers.has_data_mutation(given):
                written[id(given)] = fake.copy_(latest)
        results = [helpers.from_fun(output) for output in outputs]
    return [written.get(id(old), new) for old, new in zip(outputs, results, strict=True)]


def _interpret(module: GraphModule, inputs: Sequence[Tensor]) -> list[Tensor]:
    placeholders = module.graph.find_nodes(op="placeholder")
    values: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
    for node in module.graph.nodes:
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        with torch.fx.traceback.set_current_meta(node):
            if node.op == "call_function":
                values[node] = node.target(*args, **kwargs)
            elif node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
    return list(args[0])
