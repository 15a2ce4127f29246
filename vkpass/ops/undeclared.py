"""What torch's own operators do although their schemas do not say so."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Condition = Callable[[Mapping[str, Any]], bool]


class Undeclared(NamedTuple):
    """Arguments are given by their names in the schema. A row holds for every overload."""

    writes: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    """The arguments whose memory a result may share."""
    when: Condition = lambda arguments: True
    """Whether a call has these effects. It must return True if an argument is not a constant."""
    random: bool = False


def _rows(namespace: str, names: str, row: Undeclared) -> dict[str, Undeclared]:
    return {f"{namespace}::{name}": row for name in names.split()}


def _updates_statistics(switch: str) -> Undeclared:
    statistics = ("running_mean", "running_var")
    return Undeclared(statistics, when=lambda arguments: arguments.get(switch) is not False)


def _in_place(argument: str) -> Undeclared:
    return Undeclared(writes=(argument,), aliases=(argument,))


def _sums_into(argument: str, post_op: str) -> Undeclared:
    return _in_place(argument)._replace(when=lambda arguments: arguments.get(post_op) != "add")


_BATCH_NORMS = """
    batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index
    batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts
"""
_VIEWS = "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk lift"

UNDECLARED: dict[str, Undeclared] = {
    **_rows("aten", _BATCH_NORMS, _updates_statistics("training")),
    "aten::instance_norm": _updates_statistics("use_input_stats"),
    **_rows("aten", _VIEWS, Undeclared(aliases=("self",))),
    "aten::dequantize": Undeclared(aliases=("self",)),  # It returns a float32 tensor as it is.
    # Its fake is a Python decomposition, which always copies.
    "aten::dropout": Undeclared(
        aliases=("input",),
        when=lambda arguments: arguments.get("train") is not True or arguments.get("p") == 0,
    ),
    "aten::set_": Undeclared(aliases=("source",)),
    "aten::set_data": Undeclared(aliases=("self", "new_data")),
    **_rows("prims", "normal uniform", Undeclared(random=True)),
    **_rows("inductor", "_reinterpret_tensor _alloc_from_pool", Undeclared(aliases=("self",))),
    "inductor::resize_storage_bytes_": Undeclared(writes=("variable",)),
    "inductor::accumulate_grad_": Undeclared(
        writes=("variable", "variable_grad"), aliases=("variable_grad", "new_grad")
    ),
    "onednn::qlinear_pointwise": _sums_into("other", "binary_post_op"),
    "onednn::qconv2d_pointwise": _sums_into("qaccum", "binary_attr"),
    "fsdp::all_gather_copy_in": _in_place("all_gather_output"),
    **_rows(
        "c10d",
        "allreduce_ allreduce_coalesced_ broadcast_ reduce_ recv_ recv_any_source_",
        _in_place("tensors"),
    ),
    **_rows(
        "c10d",
        "allgather_ alltoall_ gather_ reduce_scatter_ scatter_",
        _in_place("output_tensors"),
    ),
    **_rows("c10d", "_allgather_base_ _reduce_scatter_base_", _in_place("output_tensor")),
    **_rows(
        "c10d",
        "allgather_into_tensor_coalesced_ reduce_scatter_tensor_coalesced_",
        _in_place("outputs"),
    ),
    "c10d::allgather_coalesced_": _in_place("output_lists"),
    "c10d::alltoall_base_": _in_place("output"),
    "_c10d_functional::irecv": _in_place("tensor"),
    "_c10d_functional::batch_p2p_ops": _in_place("tensors"),
    # The values of a collective's result arrive during the wait, so the wait counts as a write.
    "_c10d_functional::wait_tensor": _in_place("tensor"),
    "c10d_functional::wait_tensor": _in_place("self"),
    "_c10d_functional::_wrap_tensor_autograd": Undeclared(aliases=("input",)),
    **_rows(
        "symm_mem",
        "one_shot_all_reduce_copy one_shot_all_reduce_copy_out",
        Undeclared(writes=("symm_buffer",)),
    ),
    "symm_mem::get_remote_tensors": Undeclared(aliases=("x",)),
    # A peer writes these tensors while the op waits.
    **_rows(
        "symm_mem", "nccl_wait_for_signal nvshmem_wait_for_signal", Undeclared(writes=("sigpad",))
    ),
}

VIEWS_THAT_MAY_COPY = frozenset(
    f"aten::{name}"
    for name in """
    contiguous flatten ravel reshape reshape_as to resolve_conj resolve_neg pin_memory coalesce
    _autocast_to_reduced_precision _autocast_to_full_precision dequantize dropout
    """.split()  # noqa: SIM905
)
"""These return a view where they can, and otherwise read their operand to make a copy."""

COLLECTIVE_NAMESPACES = frozenset(
    {
        "c10d",
        "c10d_functional",
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "symm_mem",
    }
)
