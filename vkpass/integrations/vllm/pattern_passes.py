"""vLLM's passes that are made of patterns, for `audit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vkpass.integrations.vllm.context import vllm_context

_PASSES = (
    "add_rms_fusion:AddRMSNormFusionPass",
    "add_rms_fusion:RMSNormReshapeFusionPass",
    "rms_quant_fusion:RMSNormQuantFusionPass",
    "act_quant_fusion:ActivationQuantFusionPass",
    "qk_norm_rope_fusion:QKNormRoPEFusionPass",
    "attn_quant_fusion:AttnQuantFusionPass",
)
"""The others register no pattern on one CUDA rank with an ordinary attention layer."""
_MODEL = Path(__file__).with_name("configs") / "qwen3"
_HEADS, _KV_HEADS, _HEAD_SIZE = 4, 2, 64


@contextmanager
def pattern_passes() -> Iterator[list[Any]]:
    """They can run inside the block."""
    attention = {"backend": "TRITON_ATTN"}  # the one backend that fuses a quantisation everywhere
    with vllm_context(_MODEL, custom_ops="all", attention_config=attention) as config:
        from vllm.model_executor.layers.attention import Attention

        # Some passes make their patterns from the attention layers that the config knows.
        Attention(_HEADS, _HEAD_SIZE, _HEAD_SIZE**-0.5, _KV_HEADS, prefix="layers.0.attn")
        yield [resolve_name(f"vllm.compilation.passes.fusion.{name}")(config) for name in _PASSES]
