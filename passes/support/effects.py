"""What a node may do besides computing its value. An unknown node may have every effect."""

import operator
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import GraphModule, Node, map_arg

import vkpass
from vkpass.compat.core import (
    AUTO_FUNCTIONALIZED,
    AUTO_FUNCTIONALIZED_V2,
    CLONED_ARGUMENTS_KEY,
    COND,
    TRITON_FUNCTIONAL,
    OpOverload,
    pytree,
    schema_of,
    storage_id,
)
from vkpass.compat.triton_analysis import writes_through_pointers, written_by
from vkpass.compat.triton_nodes import is_launch

OP_WRAPPERS = (AUTO_FUNCTIONALIZED, AUTO_FUNCTIONALIZED_V2)
WRAPPERS = (*OP_WRAPPERS, TRITON_FUNCTIONAL)

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ARITHMETIC_MODULES = ("_operator", "math")

# In training these update their running statistics, though their schemas do not say so.
_BATCH_NORMS = frozenset(
    {
        "aten::_batch_norm_impl_index",
        "aten::batch_norm",
        "aten::batch_norm_gather_stats",
        "aten::batch_norm_gather_stats_with_counts",
        "aten::batch_norm_update_stats",
        "aten::cudnn_batch_norm",
        "aten::instance_norm",
        "aten::miopen_batch_norm",
        "aten::native_batch_norm",
    }
)

# These write an argument, though their schemas do not say so.
_HIDDEN_WRITERS = frozenset(
    {
        "fsdp::all_gather_copy_in",
        "inductor::accumulate_grad_",
        "inductor::resize_storage_bytes_",
        "_c10d_functional::batch_p2p_ops",
        "_c10d_functional::irecv",
        "symm_mem::nccl_wait_for_signal",
        "symm_mem::nvshmem_wait_for_signal",
        "symm_mem::one_shot_all_reduce_copy",
        "symm_mem::one_shot_all_reduce_copy_out",
    }
)

# With any post-op but "add", which this argument names, these sum into an operand and return it.
_ACCUMULATORS = {
    "onednn::qlinear_pointwise": "binary_post_op",
    "onednn::qconv2d_pointwise": "binary_attr",
}

_COLLECTIVE_NAMESPACES = frozenset(
    {
        "c10d",
        "c10d_functional",
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "symm_mem",
    }
)
_LOCAL_NAMESPACES = frozenset({"aten", "prims", "prim", "inductor", "mkldnn", "mkl", "onednn"})


def value(node: Node) -> Any:
    return node.meta.get("val")


def tensors_in(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def storages_of(nodes: Iterable[Node]) -> set[int]:
    tensors = (tensor for node in nodes for tensor in tensors_in(value(node)))
    return {storage_id(tensor) for tensor in tensors if tensor.layout == torch.strided}


def nodes_in(argument: Any) -> list[Node]:
    """The nodes in a nested argument, with repeats."""
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def op_of(node: Node) -> Any:
    """The operator that a node calls, bare or in a functional wrapper. None if there is none."""
    target = node.args[0] if node.target in OP_WRAPPERS else node.target
    return target if isinstance(target, OpOverload) else None


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments of a launch or a bare operator, with the operator's defaults filled in."""
    if is_launch(node.target):
        return dict(node.kwargs["kwargs"])  # type: ignore[arg-type]
    return {
        a.name: node.args[i] if i < len(node.args) else node.kwargs.get(a.name, a.default_value)
        for i, a in enumerate(schema_of(node.target).arguments)
    }


@cache
def mutable_names(op: Any) -> tuple[str, ...]:
    return tuple(a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write)


def written_names(node: Node) -> tuple[str, ...]:
    """The arguments that a node may write in place. `is_understood(node)` must hold."""
    if isinstance(node.target, OpOverload):
        return mutable_names(node.target)
    if not is_launch(node.target):
        return ()
    cloned: Any = node.kwargs.get("tensors_to_clone", ())
    return tuple(name for name in written_by(node.kwargs) if name not in cloned)


def written(node: Node) -> list[Node]:
    names = written_names(node)
    arguments = named_arguments(node) if names else {}
    return nodes_in([arguments[name] for name in names])


def is_unpacking(node: Node) -> bool:
    """True for a `getitem` that takes one result of a node that has several."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    results = value(node.args[0])
    is_known = isinstance(results, list | tuple | dict) or node.args[0].target in WRAPPERS
    return is_known and isinstance(node.args[1], int | str)


def is_arithmetic(node: Node) -> bool:
    """True for Python arithmetic on sizes and other numbers."""
    name, module = (getattr(node.target, part, "") for part in ("__name__", "__module__"))
    known = module in _ARITHMETIC_MODULES or (module == "torch" and name.startswith("sym_"))
    return known and all(isinstance(value(n), _NUMBERS) for n in node.all_input_nodes)


def reaches_any_memory(node: Node) -> bool:
    """True for a kernel that may follow addresses stored in its arguments."""
    try:
        return is_launch(node.target) and writes_through_pointers(node.kwargs)
    except vkpass.VkpassError:
        return True


def is_understood(node: Node) -> bool:
    """True if the node reads and writes only what its arguments and schema say."""
    if node.op != "call_function":
        return node.op in ("placeholder", "get_attr", "output")
    if isinstance(node.target, OpOverload):
        return not _writes_undeclared(node)
    if node.target in OP_WRAPPERS:
        return op_of(node) is not None and CLONED_ARGUMENTS_KEY not in node.meta
    if is_launch(node.target):
        return _is_analysable(node) and not reaches_any_memory(node)
    if node.target is COND:
        return all(_is_pure_branch(branch) for branch in node.args[1:3])
    return is_unpacking(node) or is_arithmetic(node)


def is_random(node: Node) -> bool:
    op = op_of(node)
    return op is not None and _draws_random(op)


def is_pure(node: Node) -> bool:
    """True if removing the node, when nothing uses it, changes nothing."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if not is_understood(node) or written_names(node) or is_random(node):
        return False
    op = op_of(node)
    if op is not None and (_may_communicate(op) or _keeps_state(op)):
        return False
    return not node.is_impure()


def _may_communicate(op: Any) -> bool:
    """In a distributed job, any custom op may call a collective that other ranks wait for."""
    takes_group = any(a.name == "group_name" for a in schema_of(op).arguments)
    if takes_group or op.namespace in _COLLECTIVE_NAMESPACES:
        return True
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return has_peers and op.namespace not in _LOCAL_NAMESPACES


def _keeps_state(op: Any) -> bool:
    """True for an op that takes an object, or that neither returns nor writes anything."""
    schema = schema_of(op)
    takes_object = any(a.type.kind() in ("ClassType", "PyObjectType") for a in schema.arguments)
    return takes_object or not (schema.returns or mutable_names(op))


@cache
def _draws_random(op: Any) -> bool:
    takes_generator = any("Generator" in str(a.type) for a in schema_of(op).arguments)
    untagged = schema_of(op).name in ("prims::normal", "prims::uniform")
    return takes_generator or untagged or torch.Tag.nondeterministic_seeded in op.tags


def _writes_undeclared(node: Node) -> bool:
    op: Any = node.target
    name = schema_of(op).name
    if name in _BATCH_NORMS:
        return named_arguments(node).get("training", True) is not False
    if name in _ACCUMULATORS:
        return named_arguments(node).get(_ACCUMULATORS[name], "add") != "add"
    return name in _HIDDEN_WRITERS or op.namespace == "c10d"  # No c10d schema marks its writes.


def _is_analysable(launch: Node) -> bool:
    try:
        written_by(launch.kwargs)
    except vkpass.VkpassError:
        return False
    return True


def _is_pure_branch(branch: Any) -> bool:
    """True if it has no effect and returns none of the memory that it is given."""
    module = getattr(branch.graph.owning_module, branch.target, None)
    if not isinstance(module, GraphModule):
        return False
    *nodes, output = module.graph.nodes
    given = [node for node in nodes if node.op in ("placeholder", "get_attr")]
    return (
        all("val" in node.meta for node in output.all_input_nodes)
        and storages_of(given).isdisjoint(storages_of(output.all_input_nodes))
        and all(node.op == "placeholder" or is_pure(node) for node in nodes)
    )
