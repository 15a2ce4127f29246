"""What each of torch's basic collectives asks of the other ranks, read from its arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from vkpass.compat.core import schema_of
from vkpass.ops.effects import is_operator


class Pattern(str, Enum):
    """How data moves. Two calls can meet only if they have the same pattern."""

    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    ALL_GATHER_LIST = "all_gather to a list"
    GATHER = "gather"
    SCATTER = "scatter"
    REDUCE_SCATTER = "reduce_scatter"
    REDUCE_SCATTER_LIST = "reduce_scatter of a list"
    ALL_TO_ALL = "all_to_all"
    ALL_TO_ALL_LIST = "all_to_all of a list"
    BARRIER = "barrier"
    SEND = "send"
    RECEIVE = "recv"


@dataclass(eq=False)
class Request:
    """One rank's part in one exchange. Ranks are numbered within the group."""

    pattern: Pattern
    group: Any
    sent: list[Any] = field(default_factory=list)
    into: list[Any] | None = None
    """The tensors that receive the results. None if the results are new tensors."""
    reduction: str | None = None
    peer: int | None = None
    """The root, or the other end of a send or a receive."""
    tag: int = 0
    splits: tuple[Sequence[Any], Sequence[Any]] = ((), ())
    """The rows to send to each rank, and to receive from each. Empty for equal parts."""
    group_size: int | None = None
    """The size that the caller says the group has."""
    copies: bool = False
    """The op copies `sent` before it returns, so the caller may write to it at once."""
    is_async: bool = False
    """An in-place op of c10d that leaves the wait to its caller."""


Arguments = Mapping[str, Any]
Reader = Callable[[Arguments], list[Request]]

WAITS = frozenset({"_c10d_functional::wait_tensor", "c10d_functional::wait_tensor"})
UNWRAPS = frozenset({"_c10d_functional::_wrap_tensor_autograd"})
"""These wrap a tensor so that its first use waits."""


def _flat(value: Any) -> list[Any]:
    several = isinstance(value, list | tuple)
    return [item for part in value for item in _flat(part)] if several else [value]


def _reader(pattern: Pattern, sent: str = "", into: str = "", peer: str = "") -> Reader:
    """`sent`, `into` and `peer` name arguments. The others have the same name in all ops."""

    def read(arguments: Arguments) -> list[Request]:
        splits = (arguments.get(f"{side}_split_sizes") or () for side in ("input", "output"))
        request = Request(
            pattern,
            arguments.get("process_group", arguments.get("group_name")),
            _flat(arguments[sent]) if sent else [],
            _flat(arguments[into]) if into else None,
            arguments.get("reduce_op"),
            arguments[peer] if peer else None,
            arguments.get("tag", 0),
            (next(splits), next(splits)),
            arguments.get("group_size"),
            copies=not into and pattern in (Pattern.ALL_REDUCE, Pattern.BROADCAST),
            is_async=bool(arguments.get("async_op")),
        )
        return [request]

    return read


def _batch(arguments: Arguments) -> list[Request]:
    columns = (arguments[name] for name in ("op_list", "peer_list", "tag_list", "tensors"))
    group = arguments["group_name"]
    return [
        Request(Pattern.SEND, group, [tensor], peer=peer, tag=tag)
        if op == "isend"
        else Request(Pattern.RECEIVE, group, into=[tensor], peer=peer, tag=tag)
        for op, peer, tag, tensor in zip(*columns, strict=True)
    ]


_FUNCTIONAL: dict[str, Reader] = {
    "all_reduce": _reader(Pattern.ALL_REDUCE, "input"),
    "all_reduce_": _reader(Pattern.ALL_REDUCE, "input", "input"),
    "all_reduce_coalesced": _reader(Pattern.ALL_REDUCE, "inputs"),
    "all_reduce_coalesced_": _reader(Pattern.ALL_REDUCE, "inputs", "inputs"),
    "all_gather_into_tensor": _reader(Pattern.ALL_GATHER, "input"),
    "all_gather_into_tensor_out": _reader(Pattern.ALL_GATHER, "input", "out"),
    "all_gather_into_tensor_coalesced": _reader(Pattern.ALL_GATHER, "inputs"),
    "reduce_scatter_tensor": _reader(Pattern.REDUCE_SCATTER, "input"),
    "reduce_scatter_tensor_out": _reader(Pattern.REDUCE_SCATTER, "input", "out"),
    "reduce_scatter_tensor_coalesced": _reader(Pattern.REDUCE_SCATTER, "inputs"),
    "all_to_all_single": _reader(Pattern.ALL_TO_ALL, "input"),
    "broadcast": _reader(Pattern.BROADCAST, "input", peer="src"),
    "broadcast_": _reader(Pattern.BROADCAST, "input", "input", "src"),
    "isend": _reader(Pattern.SEND, "tensor", peer="dst"),
    "irecv": _reader(Pattern.RECEIVE, into="tensor", peer="src"),
    "batch_p2p_ops": _batch,
}
_IN_PLACE: dict[str, Reader] = {
    "allreduce_": _reader(Pattern.ALL_REDUCE, "tensors", "tensors"),
    "allreduce_coalesced_": _reader(Pattern.ALL_REDUCE, "tensors", "tensors"),
    "reduce_": _reader(Pattern.REDUCE, "tensors", "tensors", "root_rank"),
    "broadcast_": _reader(Pattern.BROADCAST, "tensors", "tensors", "root_rank"),
    "_allgather_base_": _reader(Pattern.ALL_GATHER, "input_tensor", "output_tensor"),
    "allgather_into_tensor_coalesced_": _reader(Pattern.ALL_GATHER, "inputs", "outputs"),
    "allgather_": _reader(Pattern.ALL_GATHER_LIST, "input_tensors", "output_tensors"),
    "allgather_coalesced_": _reader(Pattern.ALL_GATHER_LIST, "input_list", "output_lists"),
    "gather_": _reader(Pattern.GATHER, "input_tensors", "output_tensors", "root_rank"),
    "scatter_": _reader(Pattern.SCATTER, "input_tensors", "output_tensors", "root_rank"),
    "_reduce_scatter_base_": _reader(Pattern.REDUCE_SCATTER, "input_tensor", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": _reader(Pattern.REDUCE_SCATTER, "inputs", "outputs"),
    "reduce_scatter_": _reader(Pattern.REDUCE_SCATTER_LIST, "input_tensors", "output_tensors"),
    "alltoall_base_": _reader(Pattern.ALL_TO_ALL, "input", "output"),
    "alltoall_": _reader(Pattern.ALL_TO_ALL_LIST, "input_tensors", "output_tensors"),
    "barrier": _reader(Pattern.BARRIER),
    "monitored_barrier_": _reader(Pattern.BARRIER),
    "send": _reader(Pattern.SEND, "tensors", peer="dst"),
    "recv_": _reader(Pattern.RECEIVE, into="tensors", peer="src"),
}
READERS: dict[str, Reader] = {
    **{f"_c10d_functional::{name}": reader for name, reader in _FUNCTIONAL.items()},
    **{f"_c10d_functional_autograd::{name}": reader for name, reader in _FUNCTIONAL.items()},
    **{f"c10d::{name}": reader for name, reader in _IN_PLACE.items()},
}


def qualified(target: Any) -> str | None:
    """The "namespace::name" of an operator. None for any other target."""
    return schema_of(target).name if is_operator(target) else None
