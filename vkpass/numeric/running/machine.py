"""Execute ops under the conditions of one run: with poisoned memory, audited, or in float64.

The interpreter passes it the ops of a graph. As a dispatch mode it also gets those of plain
Python code, and those inside custom ops.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vkpass.compat import patched, triton_nodes
from vkpass.compat.core import (
    COND,
    TRITON_MUTATION,
    TorchDispatchMode,
    is_out_of_memory,
    no_dispatch_modes,
    pytree,
)
from vkpass.compat.dispatch import (
    call_kernel,
    dense_kernel,
    is_composite,
    is_written_in_python,
    launch_keywords,
)
from vkpass.compat.triton_analysis import rounds_narrowly
from vkpass.kernels import KernelCall, stops_kept
from vkpass.numeric.running import audit
from vkpass.numeric.running.conditions import FLOAT32, FLOAT64, NATIVE, Conditions, Outcome
from vkpass.numeric.running.device_checks import check_before_launch
from vkpass.numeric.running.indices import IndexTracker
from vkpass.numeric.running.poison import poison_allocation
from vkpass.numeric.running.thresholds import UseTracker
from vkpass.numeric.running.widening import (
    NotPromotable,
    call_narrowed,
    integers_promoted_widely,
    single,
    widen,
)
from vkpass.ops.declarations import Declarations
from vkpass.ops.effects import (
    ALLOCATORS,
    bind,
    draws_random,
    is_collective,
    is_custom,
    is_operator,
    is_seeded_by_argument,
    returns_alias,
    schema_of,
    written_arguments,
)
from vkpass.ops.framework import FRAMEWORK
from vkpass.ops.ordering import must_not_run, not_sent, running_custom
from vkpass.ops.origin import nearest_source_line
from vkpass.ops.wrappers import FUNCTIONAL_WRAPPERS
from vkpass.results import Finding, Undecidable
from vkpass.values.footprint import LIFTS, Footprint
from vkpass.values.tensors import is_strided, tensors_in

_LAUNCHES = (TRITON_MUTATION, triton_nodes.raw_triton_launch)

_QUICKER: dict[Any, Callable[..., Tensor]] = {
    torch.ops.prims.convert_element_type.default: lambda a, dtype: a.to(dtype, copy=True),
}
"""Equivalents of ops whose own Python wrappers cost ten times as much as the work."""

# Given a wider float, these read its bits as 16-bit floats and do not raise.
_NEVER_WIDENED = frozenset(
    {
        "aten::_cudnn_attention_backward",
        "aten::_cudnn_attention_forward",
        "aten::_scaled_dot_product_cudnn_attention",
        "aten::_scaled_dot_product_cudnn_attention_backward",
    }
)

LAUNCHING_OPS: set[Any] = set()
"""The custom ops whose bodies have been seen to launch a Triton kernel."""

RunSubgraph = Callable[[GraphModule, Sequence[Any]], Any]


class Demoted(Exception):
    """An op failed at its precision. The run must start again, with that op at a lower one."""


class RunMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Eager `cond` compiles itself, and Dynamo skips frames under any other mode."""
        return True


class Machine(RunMode):
    def __init__(
        self,
        conditions: Conditions,
        outcome: Outcome,
        declarations: Declarations,
        precisions: dict[Any, int],
        earlier_results: dict[Any, Any] | None = None,
        footprint: Footprint | None = None,
    ) -> None:
        """The last three arguments are shared by all the runs of one subject."""
        super().__init__()
        self.conditions, self.outcome, self.declarations = conditions, outcome, declarations
        self.run_subgraph: RunSubgraph = lambda module, inputs: module(*inputs)
        followed = outcome.inputs if conditions.audit else ()
        self.indices = IndexTracker(followed, outcome.integers)
        self._uses = UseTracker(followed, outcome.uses)
        self._precisions = precisions
        self._earlier_results = {} if earlier_results is None else earlier_results
        self._calls: Counter[Any] = Counter()
        self.footprint = footprint or Footprint()
        self._depth = 0  # how many custom ops are running
        self._outermost: Any = None
        self._widening = conditions.wide
        self._launching = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = (args, kwargs or {})
        is_fresh = op in LIFTS and args[0].untyped_storage().resizable()
        derived = not is_fresh and self.footprint.touch(operands, self._outermost)
        result = self.call(op, *operands)
        self.footprint.own(result, derived=derived)
        return result

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator, a higher-order op or a Triton launch. The mode is not active."""
        check_before_launch(op, args, kwargs)
        if self._depth and not self._widening and _is_ordinary(op):
            result = op(*args, **kwargs)
            self.indices.see(op, args, kwargs, result)
            self._uses.see(op, args, kwargs, result)
            return result
        if op in FUNCTIONAL_WRAPPERS:
            self.footprint.own((args, kwargs))
            with self:
                return dense_kernel(op)(*args, **kwargs)
        if op in _LAUNCHES:
            return self._launch(op, kwargs)
        if not is_operator(op):
            return self._higher_order(op, args, kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self.footprint.draws_from(value, self._outermost)
        if is_collective(op) or self.declarations.is_stateful(op):
            seen = pytree.tree_map_only(Tensor, torch.clone, list(bind(op, args, kwargs).values()))
            self.outcome.stateful_calls.append((op, seen))
        if self._widening:
            return self._wide(op, args, kwargs)
        if not self.conditions.wide:
            dtypes = [tensor.dtype for tensor in tensors_in((args, kwargs))]
            self.outcome.dtypes.setdefault(op, []).append(dtypes)
        result = self._native(op, args, kwargs)
        if is_custom(op):
            self.indices.derive(result, (args, kwargs))
        else:
            self.indices.see(op, args, kwargs, result)
        self._uses.see(op, args, kwargs, result)
        return result

    def _native(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if reference := self.declarations.reference_for(op):
            self.outcome.referenced.add(str(op))
            return self._custom(op, args, kwargs, reference)
        if is_custom(op):
            if must_not_run(op):
                raise not_sent(op)
            return self._custom(op, args, kwargs, FRAMEWORK.caller_for(op))
        if is_seeded_by_argument(op):
            return _with_own_seed(op, args, kwargs)
        result = _run(op, lambda: _QUICKER.get(op, op)(*args, **kwargs))
        if op in ALLOCATORS and is_strided(result) and not result.is_meta:
            poison_allocation(result, self.conditions.poison)
        if _random_state_results(op) and not draws_random(op, args, kwargs):
            for unwritten in tensors_in([result[i] for i in _random_state_results(op)]):
                poison_allocation(unwritten, self.conditions.poison)
        return result

    def _custom(self, op: Any, args: Any, kwargs: Any, reference: Callable[..., Any] | None) -> Any:
        self.outcome.opaque.add(str(op))
        devices = [tensor.device for tensor in tensors_in((args, kwargs))]
        devices += [value for value in (*args, *kwargs.values()) if type(value) is torch.device]

        def invoke(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            self.footprint.own((args, kwargs))
            device = next(iter(devices), torch.device("cpu"))
            with (
                patched(self, "_depth", self._depth + 1),
                patched(self, "_outermost", self._outermost or op),
                running_custom(op, self._outermost),
                stops_kept(),
                self,
            ):
                if reference is not None:
                    return reference(*args, **kwargs)
                return _run(op, lambda: call_kernel(op, device, args, kwargs))

        if is_collective(op):
            self.indices.see(op, args, kwargs, None)
        if not self.conditions.audit or self._depth or is_collective(op):
            return invoke(args, kwargs)
        arguments = bind(op, args, kwargs)

        def invoke_named(moved: dict[str, Any]) -> Any:
            for name, value in arguments.items():
                self.indices.derive(moved[name], value)
                self._uses.copied(moved[name], value)
            if not (reference or is_written_in_python(op)):
                self.indices.see(op, (), arguments, None)
            with self.indices.inside(arguments):
                return invoke(list(moved.values())[: len(args)], {n: moved[n] for n in kwargs})

        poison = self.conditions.poison
        result, complaints = audit.call_between_bands(
            invoke_named, arguments, written_arguments(op), poison
        )
        if not returns_alias(op):
            complaints += audit.undeclared_aliases(arguments, result)
            complaints += audit.reused_memory(self._earlier_results.get(op), result)
            self._earlier_results[op] = result
        complaints += audit.contradicted_fake(op, arguments, result)
        self._record(str(op), complaints)
        return result

    def _launch(self, op: Any, kwargs: Mapping[str, Any]) -> None:
        name = f"Triton kernel {triton_nodes.read_launch(kwargs).name}"
        self.outcome.opaque.add(name)
        self.outcome.launched = True
        launch = dense_kernel(op) if op is TRITON_MUTATION else op

        def invoke(arguments: dict[str, Any]) -> None:
            with no_dispatch_modes(), patched(self, "_launching", True):
                launch(**{**kwargs, "kwargs": arguments})

        arguments = dict(kwargs["kwargs"])
        if self._widening:
            narrow = rounds_narrowly(kwargs)
            self._at_precision(name, invoke, arguments, arguments, NATIVE if narrow else FLOAT32)
            return
        if not self.conditions.wide:
            dtypes = [tensor.dtype for tensor in tensors_in(arguments)]
            self.outcome.dtypes.setdefault(name, []).append(dtypes)
        self.indices.see_kernel(arguments)
        if self.conditions.audit and not self._depth:
            poison = self.conditions.poison
            self._record(name, audit.call_between_bands(invoke, arguments, arguments, poison)[1])
        else:
            invoke(arguments)

    def _higher_order(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def as_function(module: GraphModule) -> Callable[..., Any]:
            def run(*inputs: Any) -> Any:
                result = self.run_subgraph(module, inputs)
                return list(result) if isinstance(result, list) else result  # FX has its own list

            return run

        args, kwargs = pytree.tree_map_only(GraphModule, as_function, (tuple(args), dict(kwargs)))
        if op is COND:
            predicate, if_true, if_false, operands = args
            return (if_true if predicate else if_false)(*operands)
        self.indices.see(op, args, kwargs, None)
        return op(*args, **kwargs)

    def _wide(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        names = written_arguments(op)
        writes = [bind(op, args, kwargs)[name] for name in names]
        if draws_random(op, args, kwargs):
            best = NATIVE  # the numbers drawn depend on the dtype
        elif op.name() in _NEVER_WIDENED:
            best = NATIVE
        elif is_custom(op) and not (
            is_written_in_python(op) or self.declarations.reference_for(op)
        ):
            best = FLOAT32
        else:
            best = FLOAT64

        def invoke(arguments: Any) -> Any:
            if not self._widening:
                return self._native(op, *arguments)
            if op is torch.ops.aten.view.dtype:
                raise NotPromotable(str(op))
            if op.is_view and is_composite(op):  # such as `to`, which may copy instead
                with self:
                    return op.decompose(*arguments[0], **arguments[1])
            if op.is_view:
                return op(*arguments[0], **arguments[1])
            kept = {id(tensor) for tensor in tensors_in(writes)}
            with integers_promoted_widely(op, arguments):
                return widen(self._native(op, *widen(arguments, kept)), kept)

        if self._depth and _is_ordinary(op):
            return invoke((args, kwargs))
        return self._at_precision(op, invoke, (tuple(args), dict(kwargs)), writes, best)

    def _at_precision(
        self, key: Any, invoke: Callable[[Any], Any], arguments: Any, writes: Any, best: int
    ) -> Any:
        """In a float64 run, make a call at the best precision at which its op has not failed."""
        precision = max(best, self._precisions.get(key, FLOAT64))
        call_number = self._calls[key]
        self._calls[key] += 1
        try:
            if precision == FLOAT64:
                return invoke(arguments)
            dtypes = [single(tensor.dtype) for tensor in tensors_in(arguments)]
            assert self.conditions.widened_from is not None
            if precision == NATIVE and (calls := self.conditions.widened_from.dtypes.get(key)):
                dtypes = calls[min(call_number, len(calls) - 1)]
            if any(tensor.is_floating_point() for tensor in tensors_in(arguments)):
                self.outcome.narrowed[str(key), precision] += 1
            with patched(self, "_widening", False):
                return call_narrowed(invoke, arguments, iter(dtypes), writes)
        except Demoted:
            raise
        except Exception as error:
            if self._depth or precision == NATIVE or is_out_of_memory(error):
                raise
            self._precisions[key] = NATIVE if isinstance(error, NotPromotable) else precision + 1
            raise Demoted from error

    @contextmanager
    def watch_launch(self, call: KernelCall) -> Iterator[None]:
        """Record a kernel that Python code launches, which no dispatch mode sees."""
        if self._outermost is not None:
            LAUNCHING_OPS.add(self._outermost)
        if not self._launching:
            self.outcome.opaque.add(f"Triton kernel {call.name}")
            self.outcome.launched = True
            self.footprint.touch(dict(call.tensors), self._outermost)
            self.indices.see_kernel(call.tensors)
            if self._widening:
                narrow = rounds_narrowly(launch_keywords(call.kernel, call.arguments))
                self.outcome.narrowed[call.name, NATIVE if narrow else FLOAT32] += 1
        yield

    def _record(self, name: str, complaints: Sequence[audit.Complaint]) -> None:
        node = self.outcome.node
        for kind, text in complaints:
            finding = Finding(kind, f"{name} {text}")
            if node is not None:
                finding.node, finding.source = node.name, nearest_source_line(node)
            self.outcome.audit.setdefault((kind, name), finding)


@cache
def _is_ordinary(op: Any) -> bool:
    """True for a built-in op whose result depends on its arguments alone."""
    if not is_operator(op) or is_custom(op) or op in ALLOCATORS:
        return False
    return torch.Tag.nondeterministic_seeded not in op.tags


@cache
def _random_state_results(op: Any) -> list[int]:
    """A GPU's attention kernels return these for backward, and write them only with dropout."""
    names = ("philox_seed", "philox_offset", "rng_state", "unused")
    return [i for i, result in enumerate(schema_of(op).returns) if result.name in names]


def _with_own_seed(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """In eager mode such an op ignores its seed, so seed the global generator with it."""
    seed = bind(op, args, kwargs)["seed"]
    with torch.random.fork_rng([seed.device] if seed.is_cuda else []):
        generators = torch.cuda.default_generators if seed.is_cuda else [torch.default_generator]
        generators[seed.device.index or 0].manual_seed(int(seed))
        return op(*args, **kwargs)


def _run(op: Any, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except NotImplementedError as error:
        if "Could not run" not in str(error):
            raise
        raise Undecidable(
            f"{op} has no kernel for this device; give a reference implementation in `references`"
        ) from error
