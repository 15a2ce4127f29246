"""The private names that most of vkpass needs: operators, fake tensors and pytrees."""

from typing import Any

import torch

from vkpass.compat import require

KERNEL_WRAP = "torch._higher_order_ops.triton_kernel_wrap"

pytree = require("torch.utils._pytree")
OpOverload = require("torch._ops:OpOverload")
OpOverloadPacket = require("torch._ops:OpOverloadPacket")
HigherOrderOperator = require("torch._ops:HigherOrderOperator")
FakeTensor = require("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode = require("torch._subclasses.fake_tensor:FakeTensorMode")
TorchDispatchMode = require("torch.utils._python_dispatch:TorchDispatchMode")
no_dispatch_modes = require("torch.utils._python_dispatch:_disable_current_modes")
OpNamespace = require("torch._ops:_OpNamespace")
TracingContext = require("torch._guards:TracingContext")
LazyGraphModule = require("torch.fx._lazy_graph_module:_LazyGraphModule")

AUTO_FUNCTIONALIZED = require("torch._higher_order_ops.auto_functionalize:auto_functionalized")
AUTO_FUNCTIONALIZED_V2 = require(
    "torch._higher_order_ops.auto_functionalize:auto_functionalized_v2"
)
TRITON_MUTATION = require(f"{KERNEL_WRAP}:triton_kernel_wrapper_mutation")
TRITON_FUNCTIONAL = require(f"{KERNEL_WRAP}:triton_kernel_wrapper_functional")
KERNEL_TABLE = require(f"{KERNEL_WRAP}:kernel_side_table")
COND = require("torch._higher_order_ops.cond:cond_op")
WITH_EFFECTS = require("torch._higher_order_ops.effects:with_effects")

CLONED_ARGUMENTS_KEY = "only_clone_these_tensors"
"""The key in `node.meta` under which reinplacing lists the operands that a wrapper must clone."""

# On a CPU, torch raises a plain RuntimeError, so only the message identifies it.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "std::bad_alloc")


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """An id that is equal for tensors that share a storage. It works for fake and meta tensors."""
    return tensor.untyped_storage()._cdata


def has_internal_overlap(tensor: torch.Tensor) -> bool:
    """True if two elements surely share an address, as in an expanded tensor."""
    return torch._debug_has_internal_overlap(tensor) == 1


def generator_id(generator: torch.Generator) -> int:
    """An id for a generator. The dispatcher makes several Python objects for the same one."""
    return generator._cdata  # type: ignore[attr-defined]


def is_wrapper(tensor: torch.Tensor) -> bool:
    """True for a subclass with its own `__torch_dispatch__`, which may have no storage."""
    handler = type(tensor).__torch_dispatch__
    return handler is not torch.Tensor.__torch_dispatch__ and not isinstance(tensor, FakeTensor)


is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
"""True for a tensor inside `vmap` or `grad`, which has no storage."""


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


GET_DATA = require("torch._C._autograd:_get_data_attr")
"""What Dynamo puts in a graph for `x.data`."""
