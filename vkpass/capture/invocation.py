"""A model with its arguments, seen as a function of one flat list of tensors."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from vkpass.capture.example import Example
from vkpass.capture.reachable import Reach, substitute
from vkpass.compat.core import FakeTensor, no_dispatch_modes, pytree
from vkpass.ops.declarations import Declarations, InputName
from vkpass.results import UsageError

GRADIENT = "gradient of "
_TANGENT_SEED = 0x7A9


class Invocation:
    """Calls lend the model stand-ins for its tensors, and leave it as they found it."""

    def __init__(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        if not callable(model):
            raise UsageError(f"the model should be a module or a function, not {model!r}")
        if isinstance(args, Tensor):
            args = (args,)
        if not isinstance(args, list | tuple):
            raise UsageError(f"args should be a tuple, not {type(args).__name__}")
        if not isinstance(kwargs or {}, Mapping):
            raise UsageError(f"kwargs should be a dict, not {type(kwargs).__name__}")
        self.model, self.args, self.kwargs = model, tuple(args), dict(kwargs or {})
        self.argument_names = _argument_names(model, self.args, self.kwargs)
        reach = self._reach(self.args, self.kwargs)
        paths = {id(tensor): path for path, tensor in reversed(reach.tensors.items())}
        self.names = [path for path, tensor in reach.tensors.items() if paths[id(tensor)] == path]
        self.tensors = [reach.tensors[name] for name in self.names]
        self.weights = frozenset(i for i, name in enumerate(self.names) if name in reach.owned)
        self._paths = reach.tensors
        self.result_spec: Any = None
        """The structure of what the last call returned."""
        if any(map(torch.nn.parameter.is_lazy, self.tensors)):
            raise UsageError("the model has lazy parameters; call it once first")
        if any(isinstance(tensor, FakeTensor) for tensor in self.tensors):
            raise UsageError("the model or its arguments hold fake tensors; use the meta device")

    def _reach(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reach:
        arguments = {**dict(zip(self.argument_names, args, strict=True)), **kwargs}
        named = isinstance(self.model, torch.nn.Module) and any(
            hasattr(self.model, name) for name in arguments
        )
        reach = Reach.of({**arguments, "self" if named else "": self.model})
        if not isinstance(self.model, torch.nn.Module):
            reach.owned.update(p for p, t in reach.tensors.items() if _is_parameter(t))
        return reach

    def example(self, declarations: Declarations) -> Example:
        """The user's own tensors, with the declarations resolved to positions."""
        donated = frozenset(i for name in declarations.donated for i in self._positions(name))
        domains = {i: d for name, d in declarations.domains.items() for i in self._positions(name)}
        return Example(self.tensors, self.names, self.weights, donated, domains)

    def _positions(self, name: InputName) -> list[int]:
        """The tensors at or under a declared name."""
        root = name
        if isinstance(name, int) and -len(self.args) <= name < len(self.args):
            root = self.argument_names[name]
        prefixes = (f"{root}.", f"{root}[")
        found = {id(t) for p, t in self._paths.items() if p == root or p.startswith(prefixes)}
        if not found:
            known = ", ".join(self.names[:20]) + ", ..." * (len(self.names) > 20)
            raise UsageError(f"{name!r} names no tensor input; the inputs are {known}")
        return [i for i, tensor in enumerate(self.tensors) if id(tensor) in found]

    def call(
        self, tensors: Sequence[Tensor], function: Callable[..., Any] | None = None
    ) -> dict[str, Any]:
        """Run the model, or `function` in its place, on stand-ins. Returns results by label.

        A tensor that the call stores on the model or an argument counts as a result.
        """
        stand_ins = {id(own): other for own, other in zip(self.tensors, tensors, strict=True)}
        args = substitute(self.args, stand_ins.get)
        kwargs = {key: substitute(value, stand_ins.get) for key, value in self.kwargs.items()}
        with self._reach(self.args, self.kwargs).lending(stand_ins):
            lent = self._reach(args, kwargs).tensors
            returned = (self.model if function is None else function)(*args, **kwargs)
            self.result_spec = pytree.tree_structure(returned)
            results = label_outputs(returned)
            for path, tensor in self._reach(args, kwargs).tensors.items():
                if lent.get(path) is not tensor:
                    results[f"{path} after the call"] = tensor
        return results


def label_outputs(result: Any) -> dict[str, Any]:
    return {
        label: torch.tensor(leaf.copy())
        if isinstance(leaf, numpy.ndarray | numpy.generic)
        else leaf
        for label, leaf in Reach.of({"output": result}, is_result=True).leaves.items()
    }


def differentiable(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def gradients(
    results: Mapping[str, Any], inputs: Sequence[Any], names: Sequence[str]
) -> dict[str, Tensor]:
    """The gradient of each input that has one, for dense tangents that are the same every time."""
    outputs = differentiable(results.values())
    wanted = {n: v for n, v in zip(names, inputs, strict=True) if differentiable([v])}
    if not outputs or not wanted:
        return {}
    tangents = tangents_for(outputs)
    found = torch.autograd.grad(outputs, list(wanted.values()), tangents, allow_unused=True)
    return {GRADIENT + name: g for name, g in zip(wanted, found, strict=True) if g is not None}


def tangents_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(_TANGENT_SEED)
    return [_tangent(output, generator) for output in outputs]


def _tangent(output: Tensor, generator: torch.Generator) -> Tensor:
    if output.is_meta:
        return output.new_empty(output.shape)
    # Always drawn in float32, so that a float64 run gets the same values. They fill the mantissa,
    # because values that sum exactly in any order would hide atomic adds.
    with no_dispatch_modes():
        noise = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(output.device, output.dtype, copy=True)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _argument_names(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    names = [f"args[{position}]" for position in range(len(args))]
    try:
        function = model.forward if isinstance(model, torch.nn.Module) else model
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return names
    try:
        if not isinstance(model, torch.nn.Module):  # a module's hooks may rewrite its arguments
            signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"the arguments do not fit the model: {error}") from None
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    declared = [p.name for p in signature.parameters.values() if p.kind in positional]
    return [*declared[: len(args)], *names[len(declared) :]]
