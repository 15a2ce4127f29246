"""vLLM's own model for a Hugging Face config, made small or left without weights."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vkpass.compat import patched
from vkpass.compat.core import TorchDispatchMode, schema_of
from vkpass.ops.effects import is_custom
from vkpass.reporting.files import MIB, errors_located_at, read_text
from vkpass.results import UsageError

_TOKENS = 7
_LARGEST = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 128,
    "vocab_size": 512,
    "max_position_embeddings": 512,
}
"""The sizes of a small model. A head keeps its size, since patterns and kernels depend on it."""


def read_config(place: Path) -> dict[str, Any]:
    """`place` is a config file, or a folder that has a `config.json`."""
    path = place / "config.json" if place.is_dir() else place
    text = read_text(path, 4 * MIB)
    with errors_located_at(path):
        try:
            config = json.loads(text)
        except ValueError as error:
            raise UsageError(f"not valid JSON: {error}") from None
        if not (isinstance(config, dict) and config.keys() >= {"architectures", "model_type"}):
            raise UsageError("not a Hugging Face config, which has architectures and model_type")
        if "num_hidden_layers" not in config:
            raise UsageError("only a decoder whose config has num_hidden_layers can be built")
    return config


def reductions(config: dict[str, Any]) -> dict[str, Any]:
    """The entries that make the model small."""
    sizes = {key: value for key, value in config.items() if type(value) is int}
    changes: dict[str, Any] = {k: n for k, n in _LARGEST.items() if sizes.get(k, 0) > n}
    heads = sizes.get("num_attention_heads")
    if heads and "hidden_size" in sizes and not sizes.keys() & {"head_dim", "kv_lora_rank"}:
        changes["hidden_size"] = (
            sizes["hidden_size"] // heads * min(heads, _LARGEST["num_attention_heads"])
        )
    for key, value in config.items():
        if isinstance(value, list) and len(value) == config["num_hidden_layers"] > 2:
            changes[key] = value[:2]  # such as the kind of each layer
        elif key.endswith("_token_id") and "vocab_size" in changes and value is not None:
            changes[key] = 0
    return changes


def build(config: Any, *, weights: bool, seed: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """The model and its inputs. The number of tokens is dynamic, as vLLM makes it."""
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader.utils import (
        initialize_model,
        process_weights_after_loading,
    )

    device = config.device_config.device if weights else torch.device("meta")
    torch.manual_seed(seed)
    with (
        device,
        patched(config.device_config, "device", device),
        patched(rotary_embedding, "_ROPE_DICT", {}),  # It shares layers, whatever their devices.
    ):
        model = initialize_model(config)
        if weights:
            _load_random_weights(model)
        with nullcontext() if weights else _WithoutKernels():
            process_weights_after_loading(model, config.model_config, device)
        vocabulary = config.model_config.get_vocab_size()
        inputs = torch.randint(vocabulary, (_TOKENS,), dtype=torch.int32), torch.arange(_TOKENS)
    for module in model.modules():
        if hasattr(module, "do_not_compile"):  # or it would start a compile of its own
            module.do_not_compile = True
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    model.register_forward_pre_hook(_one_position_for_each_token)
    return model.eval(), inputs


def _load_random_weights(model: nn.Module) -> None:
    from vllm.model_executor.model_loader.reload import layerwise, meta

    for layer in model.modules():
        # A layer that is quantised while it loads has no memory until then.
        if (info := layerwise.get_layerwise_info(layer)).can_load():
            meta.materialize_layer(layer, info)
            info.reset()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(_drawn(name, parameter))


class _WithoutKernels(TorchDispatchMode):
    """A kernel that only fills its arguments has nothing to do when they are meta tensors."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if is_custom(op) and not schema_of(op).returns else op(*args, **(kwargs or {}))


def _one_position_for_each_token(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    torch._check(inputs[0].shape[0] == inputs[1].shape[0])


def _drawn(name: str, like: Tensor) -> Tensor:
    """Values that keep activations near 1. vLLM's own dummy weights would leave them near 0."""
    noise = torch.randn(like.shape, dtype=torch.float32)
    if not like.is_floating_point():
        return torch.randint_like(like, 0, 128)
    if "scale" in name.rpartition(".")[2]:
        return torch.full_like(noise, 0.05)
    if like.element_size() == 1:  # its scale makes it small
        return noise
    return 1 + noise / 10 if like.dim() < 2 else noise / like.shape[-1] ** 0.5
