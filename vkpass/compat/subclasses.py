"""Weights that are tensor subclasses, as torchao's `quantize_` leaves them."""

import copy
from typing import Any

import torch

from vkpass.compat import require
from vkpass.compat.core import is_wrapper


def with_plain_weights(model: Any) -> Any:
    """`model` itself, or a copy that holds the plain tensors inside its subclass parameters.

    The copy builds each subclass again when it is called, as `torch.export` has it do.
    """
    if not isinstance(model, torch.nn.Module) or not any(map(is_wrapper, model.parameters())):
        return model
    home = "torch._functorch._aot_autograd.subclass_parametrization"
    plain = {id(t): t for t in (*model.parameters(), *model.buffers()) if not is_wrapper(t)}
    return require(f"{home}:unwrap_tensor_subclass_parameters")(copy.deepcopy(model, plain))
