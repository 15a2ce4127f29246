"""The pattern matchers that Inductor keeps, and the settings under which each one runs."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from vkpass.compat import optional, require
from vkpass.compat.pattern_trees import examples_kept

IMPORT_OF_CONFIG = "from torch._inductor import config"

_PASSES = "torch._inductor.fx_passes"
_FREEZING = {"freezing": True}

# A name holds one matcher or a list of them. Not every version of torch has every name.
_MATCHERS: dict[str, Mapping[str, Any]] = {
    "pre_grad:efficient_conv_bn_eval_pass": {"efficient_conv_bn_eval_fx_passes": True},
    "pre_grad:apply_gumbel_max_trick_pass": {"apply_gumbel_max_trick": True},
    "joint_graph:early_patterns": {},
    "joint_graph:pass_patterns": {},
    "replace_random:patterns": {},
    "freezing_patterns:pass_patterns": _FREEZING,
    "freezing_patterns:binary_folding_pass": {**_FREEZING, "enable_linear_binary_folding": True},
    "post_grad:pass_patterns": {},
    "post_grad:cpu_flash_attention_decomposition_pass": {
        "cpp.enable_cpu_flash_attention_decomposition": True
    },
    "reduced_atomic_contention:partitioned_scatter_patterns": {"partitioned_scatter_enabled": True},
    "b2b_gemm:B2B_GEMM_PASS": {"b2b_gemm_pass": True},
}
# Each opt-in pass expects the first one of its table, which normalises calls, to have run.
_OPT_IN = {
    "split_cat:PRE_GRAD_PATTERNS": ("pre_grad_fusion_options", "normalization_pass"),
    "split_cat:POST_GRAD_PATTERNS": ("post_grad_fusion_options", "normalization_aten_pass"),
}
_CONCATENATING = {"cpp.enable_concat_linear": True}
SETTINGS_BY_PREFIX: dict[str, Mapping[str, Any]] = {
    "pad_mm.": {"force_shape_pad": True},
    "mm_plus_mm": {"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN"},
    "freezing_patterns.matmul_fuse": _CONCATENATING,
    "freezing_patterns.addmm_fuse": _CONCATENATING,
    "freezing_patterns.int8_woq": _CONCATENATING,
}
"""Further settings that the patterns with such names check for themselves."""
NEED_TF32 = ("fuse_attention",)
"""On a GPU, the patterns with such names refuse float32 unless matrix products may use TF32."""


@dataclass(frozen=True)
class Place:
    """Where a matcher runs in a compile."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The Inductor settings that switch it on."""
    normaliser: Any = None
    """The matcher that has to run before it."""
    restores_strides: bool = False
    """Code generation gives the outputs the strides that they had before this matcher."""
    alone: "Place | None" = None
    """The same place with the normaliser off, for a pattern of a spelling that it removes."""
    tf32: bool = False


def inductors_matchers(device: torch.device) -> Iterator[tuple[Any, Place]]:
    """Register every pattern, and yield each matcher."""
    with examples_kept():
        for module in ("pre_grad", "joint_graph", "post_grad", "freezing_patterns"):
            register = require(f"{_PASSES}.{module}:lazy_init")
            # Each is cached by its arguments, so call it as a compile does.
            takes_device = "input_device" in inspect.signature(register).parameters
            register(*[device] * (takes_device and module == "joint_graph"))
    for path, settings in _MATCHERS.items():
        held, module = optional(f"{_PASSES}.{path}") or [], path.partition(":")[0]
        for matcher in held if isinstance(held, list) else [held]:
            yield matcher, Place(matcher.pass_name or module, settings, None, module == "post_grad")
    for path, (setting, first) in _OPT_IN.items():
        table = require(f"{_PASSES}.{path}")
        for name, matcher in table.items():
            alone = Place(name, {setting: {name: {}}}, None, "POST_GRAD" in path)
            both: dict[str, Any] = {setting: {first: {}, name: {}}}
            normalised = replace(alone, settings=both, normaliser=table[first], alone=alone)
            yield matcher, alone if name == first else normalised
