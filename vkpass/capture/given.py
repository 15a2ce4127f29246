"""The stage that traces nothing: passes get the user's `GraphModule` or `ExportedProgram`."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from vkpass.capture.capturing import Capture
from vkpass.capture.declared_sizes import DeclaredSizes
from vkpass.capture.editing import History
from vkpass.capture.flattening import Boundary
from vkpass.capture.given_form import GivenForm
from vkpass.capture.given_values import declared_sizes, input_fakes, record_values
from vkpass.capture.live_weights import LiveWeights
from vkpass.capture.stage import Stage
from vkpass.compat import export
from vkpass.compat.core import pytree
from vkpass.compat.shapes import shape_env_kept, shape_env_of
from vkpass.compat.tracing import write_count
from vkpass.ops.layers import weights_of
from vkpass.ops.observing import traced_value
from vkpass.results import Results, UsageError
from vkpass.values.snapshot import InvalidGraph, snapshot
from vkpass.values.tensors import is_strided, is_uniform, same_bits

_MOST_LISTED = 4


class Given(Stage):
    """The model's own graph, with its submodules, weights, dialect and `meta`."""

    name = "given"
    before_autograd = True
    traces = False

    def trace(self, capture: Capture, cleanup: ExitStack) -> None:
        invocation, model = capture.invocation, capture.invocation.model
        if not isinstance(model, GraphModule):
            raise UsageError(
                f'stage="given" takes a GraphModule or an ExportedProgram, not a '
                f"{type(model).__name__}; use torch.fx.symbolic_trace or torch.export.export"
            )
        donated = capture.example.donated | _statistics(capture, model)
        capture.example = replace(capture.example, donated=donated)
        positions = _live_positions(capture, model)
        live = _live_weights(capture, model, positions)
        boundary = Boundary.of(model, (invocation.args, invocation.kwargs), live)
        leaves = boundary.leaves(invocation.args, invocation.kwargs)
        try:
            bound = boundary.bind(model, range(len(leaves)))
        except InvalidGraph as error:
            raise UsageError(f"cannot call the model: {error}") from None
        traced = {i: traced_value(n) for n, i in bound.items() if type(i) is int and not n.args}
        varying = [capture.dynamic] * len(leaves) + [False] * len(positions)
        mode, fakes = input_fakes([*leaves, *live.tensors], traced, varying)
        shape_env = next(map(shape_env_of, declared_sizes(list(traced.values()))), None)
        declared = DeclaredSizes.of(model, invocation.args, invocation.kwargs)
        form = GivenForm(boundary, fakes, invocation.program, shape_env)
        module = form.start(model)
        if capture.dynamic and not shape_env:  # Find the conditions that the ops put on the sizes.
            record_values(snapshot(form.judged(module)), mode, add_guards=True)
        form.declared = declared or DeclaredSizes.traced_for(form.judged(module), boundary, leaves)
        with shape_env_kept(shape_env) if shape_env else nullcontext():
            graph = capture.add_graph(module, "forward", sort=False, form=form)
        for version in _versions(graph.history):
            record_values(version, mode)
        capture.notes += _uniform_weights(capture, positions)

        def compiled(tensors: Sequence[Tensor]) -> Results:
            def forward(*args: Any, **kwargs: Any) -> Any:
                inputs = [*boundary.leaves(args, kwargs), *(tensors[i] for i in positions)]
                return _as_returned_by(model, capture.run_graph(graph, inputs))

            return capture.call_model(tensors, forward)

        capture.first_run(compiled, capture.runtime.copy(capture.example.values))


def _live_positions(capture: Capture, model: GraphModule) -> list[int]:
    """The weights that the model writes or trains. On the meta device, all of them."""
    example, own = capture.example, capture.invocation.tensors
    if not example.has_data:
        return sorted(example.weights)
    live = {i for i in example.weights if capture.backward and example.values[i].requires_grad}

    def call(tensors: Sequence[Tensor]) -> Results:
        counts = list(map(write_count, tensors))
        results = capture.call_model(tensors)
        for i in example.weights:
            if is_strided(own[i]) and own[i].shape == tensors[i].shape:
                unchanged = counts[i] == write_count(tensors[i]) and same_bits(own[i], tensors[i])
                live.update(() if unchanged else [i])
        return results

    capture.explore(call)
    return sorted(i for i in live - _statistics(capture, model) if is_strided(own[i]))


def _statistics(capture: Capture, model: GraphModule) -> set[int]:
    """What observers have gathered. A pass reads it as it reads a weight, and no run updates it."""
    observers = [m for m in model.modules() if export.is_observer(m, or_fake_quantiser=True)]
    held = {id(tensor) for each in observers for tensor in weights_of(each).values()}
    return {i for i, tensor in enumerate(capture.invocation.tensors) if id(tensor) in held}


def _live_weights(capture: Capture, model: GraphModule, positions: Sequence[int]) -> LiveWeights:
    numbers = {id(capture.invocation.tensors[i]): n for n, i in enumerate(positions)}
    paths = {path: numbers[id(t)] for path, t in weights_of(model).items() if id(t) in numbers}
    own = capture.invocation.tensors
    trained = {n for n, i in enumerate(positions) if capture.backward and own[i].requires_grad}
    return LiveWeights([capture.example.values[i] for i in positions], paths, trained)


def _versions(history: History) -> set[GraphModule]:
    edited = (side for edit in history.edits for side in (edit.before, edit.after) if side)
    return {history.untouched, *edited}


def _as_returned_by(model: GraphModule, results: Any) -> Any:
    spec = getattr(export.packing(model), "out_spec", None)
    return results if spec is None else pytree.tree_unflatten(pytree.tree_leaves(results), spec)


def _uniform_weights(capture: Capture, live: Sequence[int]) -> list[str]:
    """A new norm layer holds only ones and zeros, so a pass that forgets it does no harm yet."""
    example = capture.example
    fixed = sorted(example.weights.difference(live)) if example.has_data else []
    floats = [i for i in fixed if is_strided(t := example.values[i]) and t.is_floating_point()]
    names = [
        example.names[i]
        for i in floats
        if example.values[i].numel() > 1 and is_uniform(example.values[i].detach())
    ]
    if not names:
        return []
    listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
    return [
        f"the verdicts are for the model's own weights, and these hold a single value, which can "
        f"hide a fault: {listed}; load trained or random ones"
    ]
