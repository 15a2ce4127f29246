"""The custom ops of the shipped models, in the `vkpass` namespace.

Each op has two overloads with one signature: `default` runs the function of its name in
`torch_kernels`, and `triton` runs the one in `triton_kernels`. A graph thus says which it uses.
"""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import vkpass
from vkpass.models import torch_kernels

OVERLOADS = {"torch": "default", "triton": "triton"}

SCHEMAS = {
    "add_and_amax": "(Tensor(a!) residual, Tensor input) -> Tensor",
    "fused_add_rms_norm": (
        "(Tensor(a!) input, Tensor(b!) residual, Tensor weight, float eps) -> ()"
    ),
    "fused_add_rms_norm_quant": (
        "(Tensor(a!) result, Tensor input, Tensor(b!) residual, Tensor weight, Tensor scale,"
        " float eps) -> ()"
    ),
    "gated_layer_norm": (
        "(Tensor(a!) result, Tensor(b!)? mean, Tensor(c!) rstd, Tensor input, Tensor weight,"
        " Tensor? bias, Tensor? gate, float eps, bool norm_before_gate) -> ()"
    ),
    "rms_norm": "(Tensor(a!) result, Tensor input, Tensor weight, float eps) -> ()",
    "rms_norm_quant": (
        "(Tensor(a!) result, Tensor input, Tensor weight, Tensor scale, float eps) -> ()"
    ),
    "rotary_embedding": (
        "(Tensor positions, Tensor(a!) query, Tensor(b!) key, Tensor cos_sin, int head_size,"
        " bool neox) -> ()"
    ),
    "scaled_mm": "(Tensor(a!) result, Tensor a, Tensor b, Tensor scale_a, Tensor scale_b) -> ()",
    "silu_and_mul": "(Tensor(a!) result, Tensor input) -> ()",
    "silu_and_mul_quant": "(Tensor(a!) result, Tensor input, Tensor scale) -> ()",
    "static_fp8_quant": "(Tensor(a!) result, Tensor input, Tensor scale) -> ()",
    "store_kv": (
        "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots)"
        " -> ()"
    ),
}

# The other ops return nothing.
_FAKES = {"add_and_amax": lambda residual, input: residual.new_empty(residual.shape[:-1])}


def check_kernels(kernels: str) -> None:
    if kernels not in OVERLOADS:
        raise vkpass.UsageError(f"kernels must be 'torch' or 'triton', not {kernels!r}")
    if kernels == "triton" and find_spec("triton") is None:
        raise vkpass.UsageError("kernels='triton' needs Triton, which is not installed")


def op(name: str, kernels: str) -> Any:
    """The overload of `vkpass::name` that runs the given kind of kernel."""
    check_kernels(kernels)
    return getattr(getattr(torch.ops.vkpass, name), OVERLOADS[kernels])


def _triton_launcher(name: str) -> Callable[..., Any]:
    def launch(first: Tensor, *rest: Any) -> Any:
        kernels = import_module("vkpass.models.triton_kernels")
        with vkpass.cpu_triton() if first.is_cpu else nullcontext():
            return getattr(kernels, name)(first, *rest)

    return launch


def _define(library: torch.library.Library, name: str, schema: str) -> None:
    overloads = {name: getattr(torch_kernels, name), f"{name}.triton": _triton_launcher(name)}
    for overload, kernel in overloads.items():
        library.define(overload + schema)
        library.impl(overload, kernel, "CompositeExplicitAutograd")
        fake = _FAKES.get(name, lambda *args: None)
        torch.library.register_fake(f"vkpass::{overload}", fake, lib=library)


_LIBRARY = torch.library.Library("vkpass", "FRAGMENT")
for _name, _schema in SCHEMAS.items():
    _define(_LIBRARY, _name, _schema)
