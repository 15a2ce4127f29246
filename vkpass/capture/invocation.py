"""A model with its arguments, seen as a function of one flat list of tensors."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Parameter

from vkpass.compat import export, patched
from vkpass.compat.core import FakeTensor, is_wrapper, no_dispatch_modes, pytree
from vkpass.ops.declarations import Declarations, InputName, is_under
from vkpass.results import Label, Results, Role, UsageError, brief
from vkpass.values.example import Example
from vkpass.values.reachable import Reach, Scope
from vkpass.values.saving import lending, substitute
from vkpass.values.tensors import extent, is_strided

_TANGENT_SEED = 0x7A9


class Invocation:
    """A call runs the model on stand-ins for its tensors, and leaves the model unchanged."""

    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        argument_names: list[str] | None = None,
    ) -> None:
        self.program = model if isinstance(model, ExportedProgram) else None
        model = self.program.module() if self.program else model
        if not callable(model):
            raise UsageError(f"the model should be a module or a function, not {model!r}")
        if isinstance(args, Tensor):
            args = (args,)
        if not isinstance(args, list | tuple):
            raise UsageError(f"args should be a tuple, not {type(args).__name__}")
        if not isinstance(kwargs or {}, Mapping):
            raise UsageError(f"kwargs should be a dict, not {type(kwargs).__name__}")
        self.model, self.args, self.kwargs = model, tuple(args), dict(kwargs or {})
        if self.program:
            _check_inputs(self.program, self.args, self.kwargs)
        own_names = _argument_names(model, self.args, self.kwargs)
        self.argument_names = argument_names or own_names
        self._call_lent: Callable[[Any], Results] | None = None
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
        for name, tensor in zip(self.names, self.tensors, strict=True):
            _check_storage(name, tensor)

    @cached_property
    def surroundings(self) -> Reach:
        """The globals, closure variables and class attributes that the model's code can reach."""
        return Reach.of({"": self.model}, Scope.SURROUNDINGS)

    @property
    def reach(self) -> Reach:
        """The model and its arguments, as they are now."""
        return self._reach(self.args, self.kwargs)

    def _reach(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Reach:
        arguments = {**dict(zip(self.argument_names, args, strict=True)), **kwargs}
        named = isinstance(self.model, torch.nn.Module) and any(
            hasattr(self.model, name) for name in arguments
        )
        reach = Reach.of({**arguments, "self" if named else "": self.model})
        if not isinstance(self.model, torch.nn.Module):
            reach.owned.update(p for p, t in reach.tensors.items() if isinstance(t, Parameter))
        return reach

    def example(self, declarations: Declarations, *others: "Invocation") -> Example:
        """The user's own tensors, with the declarations resolved to positions.

        A declaration may also name state from outside, or a tensor of one of the `others`.
        """
        outside = [*declarations.state, *(path for other in others for path in other.names)]

        def positions(name: InputName) -> list[int]:
            is_index = isinstance(name, int) and -len(self.args) <= name < len(self.args)
            root = self.argument_names[int(name)] if is_index else name
            if found := {id(t) for path, t in self._paths.items() if is_under(path, root)}:
                return [i for i, tensor in enumerate(self.tensors) if id(tensor) in found]
            around = (path for side in (self, *others) for path in side.surroundings.tensors)
            if any(is_under(path, root) for path in (*outside, *around)):
                return []
            known = ", ".join(self.names[:20]) + ", ..." * (len(self.names) > 20)
            raise UsageError(
                f"{name!r} names no tensor input; the inputs are {known}. To declare something "
                "about a tensor from elsewhere, give it that name in state="
            )

        donated = frozenset(i for name in declarations.donated for i in positions(name))
        domains = {i: d for name, d in declarations.domains.items() for i in positions(name)}
        return Example(self.tensors, self.names, self.weights, donated, domains)

    def call(
        self, tensors: Sequence[Tensor], function: Callable[..., Any] | None = None
    ) -> Results:
        """Run the model, or `function` in its place, on stand-ins. Returns results by label.

        A tensor that the call stores on the model or an argument counts as a result.
        """
        with nullcontext() if self._call_lent else self.lent(tensors):
            assert self._call_lent is not None
            return self._call_lent(function)

    @contextmanager
    def lent(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Use these stand-ins for every call in the block, so that state lasts between calls."""
        stand_ins = {id(own): other for own, other in zip(self.tensors, tensors, strict=True)}
        args = substitute(self.args, stand_ins.get)
        kwargs = {key: substitute(value, stand_ins.get) for key, value in self.kwargs.items()}

        def call(function: Callable[..., Any] | None = None) -> Results:
            returned = (self.model if function is None else function)(*args, **kwargs)
            self.result_spec = pytree.tree_structure(returned)
            results = label_outputs(returned)
            for path, tensor in self._reach(args, kwargs).tensors.items():
                if lent.get(path) is not tensor:
                    results[Label(Role.UPDATED, path)] = tensor
            for name, tensor, had in zip(self.names, tensors, grads, strict=True):
                if tensor.is_leaf and tensor.grad is not had:
                    results[Label(Role.UPDATED, f"{name}.grad")] = tensor.grad
            return results

        with (
            lending(self.reach, self.surroundings.holders, stand_ins),
            _gradients_lent(self.tensors, tensors) as grads,
            patched(self, "_call_lent", call),
        ):
            lent = self._reach(args, kwargs).tensors
            yield


@contextmanager
def _gradients_lent(originals: Sequence[Tensor], copies: Sequence[Tensor]) -> Iterator[list[Any]]:
    """Let each copy share its original's `.grad`, which a run then treats as outside state."""
    earlier = [copy.grad if copy.is_leaf else None for copy in copies]
    try:
        for original, copy in zip(originals, copies, strict=True):
            static = all(type(size) is int for size in copy.shape)
            if original.is_leaf and copy.is_leaf and static and copy.shape == original.shape:
                _set_gradient(copy, original.grad)
        yield [copy.grad if copy.is_leaf else None for copy in copies]
    finally:
        for copy, gradient in zip(copies, earlier, strict=True):
            if copy.is_leaf:
                _set_gradient(copy, gradient)


def _set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and gradient.dtype != tensor.dtype:  # as in a float64 run
        tensor.grad_dtype = None
    if tensor.grad is not gradient:
        tensor.grad = gradient


def _check_inputs(program: ExportedProgram, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    try:
        export.check_inputs(program, args, kwargs)
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(f"the arguments do not fit the exported program: {brief(error)}") from None


def _check_storage(name: str, tensor: Tensor) -> None:
    if is_wrapper(tensor):
        raise UsageError(
            f"{name} is a {type(tensor).__name__}, a tensor subclass with no memory of its own; "
            "give the plain tensors that it wraps, and build it inside the model"
        )
    if is_strided(tensor) and tensor.numel() and not tensor.is_meta:
        needed = extent(tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        if needed * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise UsageError(f"the storage of {name} has been freed or is too small for its shape")


def label_outputs(result: Any) -> Results:
    return {
        Label(Role.OUTPUT, path): torch.tensor(leaf.copy())
        if isinstance(leaf, numpy.ndarray | numpy.generic)
        else leaf
        for path, leaf in Reach.of({"output": result}, Scope.RESULT).leaves.items()
    }


def differentiable(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def gradients(results: Mapping[Any, Any], inputs: Sequence[Any], names: Sequence[str]) -> Results:
    """The gradient of each input that has one, for fixed random tangents."""
    outputs = differentiable(results.values())
    wanted = {n: v for n, v in zip(names, inputs, strict=True) if differentiable([v])}
    if not outputs or not wanted:
        return {}
    tangents = tangents_for(outputs)
    found = torch.autograd.grad(outputs, list(wanted.values()), tangents, allow_unused=True)
    return label_gradients(zip(wanted, found, strict=True))


def label_gradients(named: Iterable[tuple[str, Tensor | None]]) -> Results:
    return {Label(Role.GRADIENT, name): grad for name, grad in named if grad is not None}


def tangents_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(_TANGENT_SEED)
    return [_tangent(output, generator) for output in outputs]


def _tangent(output: Tensor, generator: torch.Generator) -> Tensor:
    if output.is_meta:
        return output.new_empty(output.shape)
    # Draw in float32, so that a float64 run gets the same values. Use the whole mantissa, since
    # values that sum exactly in any order would hide the nondeterminism of atomic adds.
    with no_dispatch_modes():
        noise = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(output.device, output.dtype, copy=True)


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
