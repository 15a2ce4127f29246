"""One rank at a time: its process groups, its model, and its capture."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vkpass.capture.invocation import Invocation
from vkpass.compat import distributed
from vkpass.compat.core import TorchDispatchMode, pytree
from vkpass.compat.fakes import is_wrapper_subclass
from vkpass.ops.effects import bind
from vkpass.ops.ordering import simulated_peers
from vkpass.ranks.calls import READERS, Pattern, Request, qualified
from vkpass.results import Results, UsageError
from vkpass.values.reachable import Reach
from vkpass.values.saving import lending, substitute

Group = tuple[tuple[int, ...], int]
"""The members of a group, and how many earlier groups have the same members."""


@dataclass(eq=False)
class Rank:
    number: int
    world_size: int
    _state: distributed.GroupState = field(default_factory=distributed.GroupState)
    _groups: dict[str, Group] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with self.active():
            distributed.join_fake_world(self.number, self.world_size)

    @contextmanager
    def active(self, *, simulated: bool = True) -> Iterator[None]:
        """Be this rank's process. Its groups are fake ones, which send nothing.

        Unless they count as `simulated`, a judge treats them as it would the user's own.
        """
        distributed.forget_meshes()
        with self._state.active(), simulated_peers(simulated):
            try:
                yield
            finally:
                self._note_groups()

    def group(self, given: Any) -> Group | None:
        """The group behind a name or an object, in terms that all its members share."""
        return self._groups.get(given if isinstance(given, str) else given.group_name)

    def _note_groups(self) -> None:
        for name, members in distributed.current_groups().items():
            if name not in self._groups:
                earlier = sum(known == members for known, _ in self._groups.values())
                self._groups[name] = members, earlier


class Building(TorchDispatchMode):
    """Carries out the collectives with which a rank shares weights while it builds its model.

    The ranks are built in order, so this can deliver what an earlier rank broadcasts or scatters.
    """

    def __init__(self) -> None:
        super().__init__()
        self.undelivered: set[str] = set()
        self._posted: dict[Any, list[Tensor]] = {}
        self._counts: dict[Any, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper_subclass, pytree.tree_leaves(args))):
            return NotImplemented  # so that this mode sees what a DTensor calls
        result = op(*args, **(kwargs or {}))
        if (reader := READERS.get(qualified(op) or "")) and not distributed.is_faking():
            bound = bind(op, args, kwargs or {})
            for request in reader({name: distributed.unboxed(v) for name, v in bound.items()}):
                if not self._delivers(request, result):
                    self.undelivered.add(str(op))
        return result

    def _delivers(self, request: Request, result: Any) -> bool:
        if request.pattern not in (Pattern.BROADCAST, Pattern.SCATTER):
            return request.pattern is Pattern.BARRIER
        group = request.group
        group = distributed.group_named(group) if isinstance(group, str) else group
        members, own = distributed.current_groups()[group.group_name], group.rank()
        self._counts[members, own] = number = self._counts.get((members, own), 0) + 1
        if own == request.peer:
            self._posted[members, number] = [tensor.detach().clone() for tensor in request.sent]
        if (sent := self._posted.get((members, number))) is None:
            return False
        sent = sent if request.pattern is Pattern.BROADCAST else [sent[own]]
        with torch.no_grad():
            for buffer, tensor in zip(request.into or [result], sent, strict=True):
                buffer.copy_(tensor)
        return True


class RankInvocation(Invocation):
    """Its tensors are the rank's own shards. The model still gets DTensors where it had them."""

    def __init__(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        found = Reach.of({"model": model, "args": args, "kwargs": kwargs})
        whole = {id(t): t for t in found.tensors.values() if distributed.is_dtensor(t)}
        self._shards = {key: _shard(tensor) for key, tensor in whole.items()}
        self._whole = {id(self._shards[key]): tensor for key, tensor in whole.items()}
        self._found = found
        with self.with_shards():
            super().__init__(model, substitute(args, self._shards.get), kwargs)

    def with_shards(self) -> Any:
        """The block in which to capture the model. It holds shards in place of DTensors."""
        return lending(self._found, (), self._shards)

    def call(
        self, tensors: Sequence[Tensor], function: Callable[..., Any] | None = None
    ) -> Results:
        def distributed_call(*args: Any, **kwargs: Any) -> Any:
            wrapped = {
                id(tensor): distributed.distributed_like(self._whole[id(own)], tensor)
                for own, tensor in zip(self.tensors, tensors, strict=True)
                if id(own) in self._whole
            }
            with lending(self._reach(args, kwargs), (), wrapped) if wrapped else nullcontext():
                kwargs = {name: substitute(value, wrapped.get) for name, value in kwargs.items()}
                return local(called(*substitute(args, wrapped.get), **kwargs))

        called = self.model if function is None else function
        return super().call(tensors, distributed_call)


def local(results: Any) -> Any:
    """`results` with the rank's shard of each DTensor."""
    if not any(map(distributed.is_dtensor, pytree.tree_leaves(results))):
        return results
    return pytree.tree_map(lambda v: v.to_local() if distributed.is_dtensor(v) else v, results)


def _shard(tensor: Tensor) -> Tensor:
    shard = distributed.local_part(tensor).detach()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(shard, tensor.requires_grad)
    return shard.requires_grad_(tensor.requires_grad)


def built(made: Any, kwargs: Mapping[str, Any] | None) -> RankInvocation:
    """The invocation for what `build` has returned. `kwargs` go to the model of every rank."""
    if not (isinstance(made, tuple | list) and len(made) in (2, 3)):
        raise UsageError(
            "build(rank, world_size) should return (model, args) or (model, args, kwargs), "
            f"not {made!r:.80}"
        )
    return RankInvocation(made[0], made[1], {**(made[2] if made[2:] else {}), **(kwargs or {})})
