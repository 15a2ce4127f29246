"""Rules for higher-order ops and Triton launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vkpass.compat import core, triton_analysis, triton_nodes
from vkpass.compat.dispatch import CLONE_OPTIONS
from vkpass.ops import effects, wrappers
from vkpass.prover.machine import Machine, OpaqueCall, Stream
from vkpass.prover.values import Refusal, Tensor, as_lists, members, signature, substitute

aten = torch.ops.aten

TRUSTED_KERNELS = (
    "these Triton kernels touch only their arguments' elements, and write only what torch infers"
)


def _node(machine: Machine) -> Node:
    assert machine.node is not None
    return machine.node


def _mutable_op(op: Any) -> Any:
    if not effects.is_operator(op):
        raise Refusal(f"functionalized calls of {op} are not modelled")
    return op


def _with_outputs(returned: Any, *more: Any) -> tuple[Any, ...]:
    return (*returned, *more) if isinstance(returned, tuple) else (returned, *more)


def _auto_functionalized(machine: Machine, op: Any, /, **kwargs: Any) -> tuple[Any, ...]:
    kwargs.pop(CLONE_OPTIONS[core.AUTO_FUNCTIONALIZED], None)
    cloned = wrappers.cloned_operands(_node(machine))
    written = effects.declared_writes(_mutable_op(op))
    for name in written:
        if name in cloned:
            kwargs[name] = substitute(kwargs[name], Tensor, machine.memory.clone_with_storage)
    return _with_outputs(machine.call(op, **kwargs), *[kwargs[name] for name in written])


def _auto_functionalized_v2(machine: Machine, op: Any, /, **kwargs: Any) -> Any:
    kwargs.pop(CLONE_OPTIONS[core.AUTO_FUNCTIONALIZED_V2], None)
    cloned = wrappers.cloned_operands(_node(machine))
    written = effects.declared_writes(_mutable_op(op))
    bases = [
        machine.memory.clone_with_storage(base) if base and i in cloned else base
        for i, base in enumerate(kwargs.pop("_all_bases", ()))
    ]
    if all(f"_{name}_dtype" in kwargs for name in written):  # an `out=` op, which allocates
        for name in written:
            size, stride, dtype, device = (
                kwargs.pop(f"_{name}_{part}") for part in ("size", "stride", "dtype", "device")
            )
            kwargs[name] = machine.call(
                aten.empty_strided.default, size, stride, dtype=dtype, device=device
            )
        return machine.call(op, **kwargs)

    def view(prefix: str) -> Tensor | None:
        def take(*parts: str) -> list[Any]:
            return [kwargs.pop(f"{prefix}_{part}") for part in parts]

        (index,) = take("base_index")
        if index is None:
            return None
        base = bases[index]
        if kwargs.pop(f"{prefix}_alias", None) is not None:
            return Tensor(base.storage, base.layout, base.offset)
        if f"{prefix}_storage_offset" in kwargs:
            return machine.call(
                aten.as_strided.default, base, *take("size", "stride", "storage_offset")
            )
        if f"{prefix}_slice_dim" in kwargs:
            return machine.call(
                aten.slice.Tensor, base, *take("slice_dim", "slice_start", "slice_end")
            )
        return base

    for name in written:
        if f"_{name}_length" not in kwargs:
            kwargs[name] = view(f"_{name}")
        elif (length := kwargs.pop(f"_{name}_length")) is None:
            kwargs[name] = None
        else:
            kwargs[name] = [view(f"_{name}_{i}") for i in range(length)]
    return _with_outputs(machine.call(op, **kwargs), *bases)


def _with_effects(machine: Machine, token: Tensor, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the op. Its place in the graph orders it, so the token carries no information."""
    streams = dict(machine.streams)
    returned = machine.call(op, *args, **kwargs)
    if streams == machine.streams:
        raise Refusal(f"{op} is called for an effect that is not registered")
    new_token = machine.memory.allocate(token.layout)
    return (new_token, *returned) if isinstance(returned, tuple) else (new_token, returned)


def _launch(machine: Machine, **kwargs: Any) -> None:
    kwargs["kwargs"] = dict(sorted(kwargs["kwargs"].items()))
    launch = triton_nodes.read_launch(kwargs)
    operands: list[Tensor] = []
    key = ("launch", launch.key, signature((launch.grid, launch.arguments), operands))
    memo = machine.session.memo
    if key not in memo:
        memo[key] = _describe_launch(machine, kwargs)
    machine.perform(memo[key], operands)


def _describe_launch(machine: Machine, kwargs: dict[str, Any]) -> OpaqueCall:
    session, launch = machine.session, triton_nodes.read_launch(kwargs)
    with session.inference.faking():
        faked = substitute(kwargs, Tensor, session.inference.fake)
    if triton_analysis.writes_through_pointers(faked):
        raise Refusal(f"kernel {launch.name} makes pointers, so it can reach any memory")
    written = triton_analysis.written_by(faked)
    names = [name for name, value in launch.arguments.items() for _ in members(value, Tensor)]
    seen = substitute(launch.arguments, Tensor, lambda t: [session.number(t.layout.physical())])
    session.rely_on(TRUSTED_KERNELS, launch.name)
    return OpaqueCall(
        name=launch.name,
        head=session.number((launch.key, signature((as_lists(launch.grid), seen), []))),
        reads=range(len(names)),
        writes=[i for i, name in enumerate(names) if name in written],
        sees_offsets=True,
        advances=() if written else (Stream.ORDERED,),  # it prints or asserts
    )


def _functional_launch(machine: Machine, *, tensors_to_clone: Any, **launch: Any) -> Any:
    # Reinplacing edits this argument itself, and nothing reads the meta key on a Triton node.
    recorded = _node(machine).meta.get(core.CLONED_ARGUMENTS_KEY)
    if recorded not in (None, tensors_to_clone, tuple(tensors_to_clone)):
        raise Refusal("its metadata and its arguments disagree on which tensors to clone")
    bases, launch = triton_nodes.viewed_bases(launch), triton_nodes.mutation_keywords(launch)
    copies = {
        name: _copy_for_launch(machine, tensor, bases.get(name, tensor))
        for name, tensor in launch["kwargs"].items()
        if name in tensors_to_clone
    }
    _launch(machine, **{**launch, "kwargs": {**launch["kwargs"], **copies}})
    return copies


def _copy_for_launch(machine: Machine, tensor: Tensor, base: Tensor) -> Tensor:
    memory = machine.memory
    if triton_nodes.COPIES_DROP_OFFSET and tensor.offset != 0:
        order = memory.maps.ascending(memory.place(tensor.layout))
        if order is not None and order.addresses.prefix:  # dense
            return memory.holding(tensor.layout, memory.read(tensor))
    if base.storage is not tensor.storage:
        raise Refusal("a kernel's argument is not a view of the base that is copied for it")
    return memory.clone_with_storage(tensor)


def _cond(
    machine: Machine, predicate: Any, if_true: GraphModule, if_false: GraphModule, operands: Any
) -> Any:
    """Run both branches, and make terms that select between their results."""
    if isinstance(predicate, bool | int):
        return machine.run(if_true if predicate else if_false, operands)
    memory, terms = machine.memory, machine.terms
    tested: list[Tensor] = []
    key = signature(substitute(predicate, Tensor, lambda t: str(t.layout.logical())), [])
    signature(predicate, tested)
    test = machine.perform(OpaqueCall("cond", ("test", key), range(len(tested))), tested)
    outside, streams = memory.branch, machine.streams
    outcomes = []
    for taken, branch in ((True, if_true), (False, if_false)):
        memory.branch, machine.streams = (*outside, (test, taken)), dict(streams)
        returned = machine.run(branch, operands)
        results: list[Tensor] = []
        shape = signature(substitute(returned, Tensor, _branch_result(machine, results)), [])
        outcomes.append((shape, [result.storage.content for result in results], machine.streams))
    memory.branch = outside
    (shape, contents, streams), (other_shape, other_contents, other_streams) = outcomes
    if shape != other_shape:
        raise Refusal("the branches of cond return different layouts")

    def either(left: Any, right: Any) -> Any:
        return left if left is right else terms.apply("cond", (test, left, right), left.length)

    machine.streams = {name: either(streams[name], other_streams[name]) for name in streams}
    chosen = iter(map(either, contents, other_contents))
    return substitute(
        returned, Tensor, lambda t: Tensor(memory.storage(next(chosen)), t.layout, t.offset)
    )


def _branch_result(machine: Machine, results: list[Tensor]) -> Callable[[Tensor], Any]:
    """A function that describes a result of a branch, and adds a fresh copy of it to `results`."""
    memory, seen = machine.memory, set()

    def describe(tensor: Tensor) -> list[int]:
        if tensor.storage.branch != memory.branch or tensor.storage in seen:
            raise Refusal("a branch of cond returns memory that something else also holds")
        seen.add(tensor.storage)
        results.append(memory.holding(tensor.layout, memory.read(tensor), tensor.offset))
        return [machine.session.number((tensor.layout.physical(), tensor.offset))]

    return describe


RULES: dict[Any, Callable[..., Any]] = {
    core.AUTO_FUNCTIONALIZED: _auto_functionalized,
    core.AUTO_FUNCTIONALIZED_V2: _auto_functionalized_v2,
    core.WITH_EFFECTS: _with_effects,
    core.COND: _cond,
    core.TRITON_MUTATION: _launch,
    core.TRITON_FUNCTIONAL: _functional_launch,
    triton_nodes.raw_triton_launch: _launch,
}
