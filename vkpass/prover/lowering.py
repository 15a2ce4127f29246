"""Lowers the torch functions, tensor methods and layers of pre-grad graphs to operators.

A call is run once on fake tensors for each set of layouts. The operators that it calls are
recorded, and then replayed on symbolic tensors.
"""

import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from vkpass.compat.core import GET_DATA, FakeTensor, TorchDispatchMode
from vkpass.compat.fakes import no_python_dispatcher
from vkpass.compat.inductor import generalized_scatters
from vkpass.ops.functions import is_tensor_function, name_of
from vkpass.ops.layers import WithWeights, layer_in, runs_only_torch, weights_of
from vkpass.prover.machine import Machine
from vkpass.prover.traits import is_factory
from vkpass.prover.values import Refusal, Tensor, members, signature, substitute

_LAYOUT_QUERIES = frozenset(
    """
    size stride dim ndimension numel nelement element_size is_contiguous is_floating_point
    is_complex
    """.split()  # noqa: SIM905
)
_EXTENDING = (operator.iadd, operator.iconcat, operator.imul, operator.ior)
# With symbolic sizes these would reach a decomposition that copies where torch returns the input.
_DECOMPOSED_WRONGLY = (torch.dropout, torch.nn.functional.dropout)
_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "T", "mT", "real", "imag"})


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass(frozen=True)
class _Step:
    op: Any
    args: Any
    kwargs: Any
    slots: list[int]
    """Where its results go."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.tensors: list[torch.Tensor] = []
        self._slots: dict[int, int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._slots[id(tensor)]

    def slot(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in self._slots:
            return _Slot(self._slots[id(tensor)])
        if isinstance(tensor, FakeTensor):
            raise Refusal("it uses a tensor that no operator made")
        return tensor  # a literal, as `torch.tensor([1, 2])` makes

    def _just_made(self, tensor: torch.Tensor) -> bool:
        last = self.steps[-1] if self.steps else None
        return last is not None and last.slots == [self.add(tensor)] and is_factory(last.op)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        if op.namespace != "prim":  # how a fake tensor is asked for its device or layout
            if op is torch.ops.aten.lift_fresh.default:
                op = torch.ops.aten.lift_fresh_copy.default  # the literal is made anew each call
            if op is torch.ops.aten.detach.default and self._just_made(args[0]):
                # Under a dispatch mode, every factory ends with a `detach` that has no effect.
                op = torch.ops.aten.alias.default
            args, kwargs = substitute((args, kwargs or {}), torch.Tensor, self.slot)
            slots = [self.add(tensor) for tensor in members(returned, torch.Tensor)]
            self.steps.append(_Step(op, args, kwargs, slots))
        return returned


def _function_for(target: Any, args: Sequence[Any]) -> Any:
    if target in _EXTENDING and isinstance(args[0], list | dict):
        raise Refusal("it changes a Python container in place")
    if target is GET_DATA:  # They differ only for autograd, of which a proof says nothing.
        return torch.Tensor.detach
    if isinstance(target, str):
        if isinstance(args[0], Tensor) and is_tensor_function(target):
            return lambda tensor, *args, **kwargs: getattr(tensor, target)(*args, **kwargs)
    elif target is getattr:
        if args[1] in _ATTRIBUTES:
            return getattr
    elif target is _layer_call or is_tensor_function(target) or target in generalized_scatters():
        return target
    raise Refusal(f"what {name_of(target)} does is not modelled")


def call_layer(
    machine: Machine, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Only torch's innermost layers, since attention chooses its path by more than layouts."""
    layer, given = layer_in(module), {}
    has_code = any(map(callable, vars(layer).values())) or any(True for _ in layer.children())
    if has_code or not runs_only_torch(layer) or isinstance(layer, torch.nn.RNNBase):
        raise Refusal(f"what a {type(layer).__name__} does is not modelled")
    if isinstance(module, WithWeights):
        given, args = dict(zip(module.paths, args[0], strict=True)), args[1:]
    held = weights_of(layer).items()
    # Detached, so that a weight is known by its contents: `split_module` renames layers.
    weights = {
        name: given[name] if name in given else machine.member(module, name, tensor.detach())
        for name, tensor in held
    }
    return call_function(machine, _layer_call, (layer, weights, *args), kwargs)


def _layer_call(layer: Any, weights: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    with no_python_dispatcher() if isinstance(layer, torch.nn.Dropout) else nullcontext():
        return torch.func.functional_call(layer, weights, args, kwargs, tie_weights=False)


def call_function(
    machine: Machine, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    operands: list[Tensor] = []
    key = ("lowered", target, signature((args, kwargs), operands))
    memo = machine.session.memo
    if key not in memo:
        memo[key] = _record(machine, target, args, kwargs)
    steps, returned = memo[key]
    values = dict(enumerate(operands))

    def load(member: Any) -> Tensor:
        if isinstance(member, _Slot):
            return values[member.number]
        return machine.constant(f"<literal {id(member)}>", member)

    for step in steps:
        step_args, step_kwargs = substitute((step.args, step.kwargs), (_Slot, torch.Tensor), load)
        results = members(machine.call(step.op, *step_args, **step_kwargs), Tensor)
        values.update(zip(step.slots, results, strict=True))
    return substitute(returned, (_Slot, torch.Tensor), load)


def _record(
    machine: Machine, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[_Step], Any]:
    function = _function_for(target, args)
    inference, recorder = machine.session.inference, _Recorder()
    if kwargs.get("requires_grad"):
        raise Refusal("it makes a tensor that requires a gradient")
    with inference.faking():
        args, kwargs = substitute((args, kwargs), Tensor, inference.fake)
        for fake in members((args, kwargs), torch.Tensor):
            recorder.add(fake)
        with recorder, no_python_dispatcher() if target in _DECOMPOSED_WRONGLY else nullcontext():
            returned = function(*args, **kwargs)
    if machine.sizes.shapes.take_fresh_symbols():
        raise Refusal("a size that depends on data is modelled only for operators")
    name = target if isinstance(target, str) else target.__name__
    addresses = any("as_strided" in str(step.op) for step in recorder.steps)
    if addresses and not ("as_strided" in name or target in generalized_scatters()):
        raise Refusal(f"{name} computes a storage offset, which a stand-in would get wrong")
    is_query = target is getattr or name in _LAYOUT_QUERIES
    if not (recorder.steps or members(returned, torch.Tensor) or is_query):
        raise Refusal(f"what {name} does is not modelled")
    return recorder.steps, substitute(returned, torch.Tensor, recorder.slot)
