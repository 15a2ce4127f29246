"""A log of the ops of one run, and the first op at which two logs differ."""

import inspect
import operator
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass import kernels
from vkpass.checks.calls import users_line
from vkpass.compat.core import TorchDispatchMode, no_dispatch_modes, pytree
from vkpass.compat.determinism import inductor_with_extra_outputs
from vkpass.ops.effects import bind, is_operator, written_arguments
from vkpass.ops.origin import source_line
from vkpass.values.tensors import is_strided, tensors_in, whole_storage

_WITH_MEMORY = (torch.Tensor, torch.nn.Parameter)


@dataclass
class Entry:
    op: str
    source: str | None
    scalars: str
    read: list[int]
    """A checksum of each storage. A view has its base's, so writes through it can be traced."""
    made: list[int]
    """The same for what the op returned or wrote."""


def checksums(value: Any) -> list[int]:
    with no_dispatch_modes():
        tensors = (t for t in tensors_in(value) if is_strided(t) and type(t) in _WITH_MEMORY)
        return [zlib.crc32(whole_storage(t).cpu().numpy().data) for t in tensors if not t.is_meta]


def _scalars(arguments: Any) -> str:
    return repr([a for a in pytree.tree_leaves(arguments) if isinstance(a, int | float)])


def _users_line() -> str | None:
    return users_line(traceback.walk_stack(inspect.currentframe()))


class _Logger(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, log: list[Entry]) -> None:
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_operator(op):
            return op(*args, **kwargs)
        read = checksums((args, kwargs))
        result = op(*args, **kwargs)
        written = [bind(op, args, kwargs)[name] for name in written_arguments(op)]
        made = checksums((result, written))
        self.log.append(Entry(str(op), _users_line(), _scalars((args, kwargs)), read, made))
        return result

    @contextmanager
    def launch(self, call: kernels.KernelCall) -> Iterator[None]:
        read = checksums(call.tensors)
        yield
        name, scalars = f"Triton kernel {call.name}", _scalars(call.arguments)
        self.log.append(Entry(name, _users_line(), scalars, read, checksums(call.tensors)))


@contextmanager
def logging_ops(log: list[Entry]) -> Iterator[None]:
    logger = _Logger(log)
    with logger, kernels.around_launches(logger.launch):
        yield


def logging_inductor(log: list[Entry]) -> Callable[..., Any]:
    """A backend under which Inductor also returns the result of each op, to be logged."""

    def expose(module: GraphModule) -> Callable[[Any], Any]:
        calls = (node for node in module.graph.nodes if node.op == "call_function")
        nodes = [node for node in calls if isinstance(node.meta.get("val"), torch.Tensor)]
        output = module.graph.output_node()
        results: Any = output.args[0]
        output.args = ((*results, *nodes),)
        module.recompile()
        # An op with several results shows them through the `getitem`s that follow it.
        producers = [n.all_input_nodes[0] if n.target is operator.getitem else n for n in nodes]

        def record(values: Sequence[Any]) -> Sequence[Any]:
            packed = (value.clone() for value in values[len(results) :])  # without padding
            made = dict(zip(nodes, map(checksums, packed), strict=True))
            for node, producer in zip(nodes, producers, strict=True):
                read = [number for n in producer.all_input_nodes for number in made.get(n, ())]
                log.append(Entry(str(producer.target), source_line(producer), "", read, made[node]))
            return values[: len(results)]

        return record

    return inductor_with_extra_outputs(expose)


def first_variation(
    first: Sequence[Entry], second: Sequence[Entry], results: Sequence[int]
) -> tuple[Entry, str] | None:
    """The earliest op that varies and reaches one of the second run's `results`, and how it varies.

    Tracing back from the results skips scratch memory and outputs that nothing reads.
    """
    varying: list[tuple[Entry, Entry]] = []
    for one, other in zip(first, second, strict=False):
        if one.op != other.op:
            if varying:
                return _described(*varying[0])
            return other, f"ran in place of {one.op}, so the control flow varies"
        if one.made != other.made:
            varying.append((one, other))
    culprit, wanted = next(iter(varying), None), set(results)
    for one, other in reversed(varying):
        if wanted & (set(other.made) - set(one.made)):
            culprit = one, other
            wanted |= set(other.read) - set(one.read)
    return _described(*culprit) if culprit else None


def _described(one: Entry, other: Entry) -> tuple[Entry, str]:
    if one.scalars != other.scalars:
        return other, f"got the Python values {one.scalars}, then {other.scalars}"
    if one.read != other.read:
        return other, "read a tensor that changed outside torch"
    return other, "gave different results for the same inputs"
