"""The routing around the Triton kernel of a mixture of experts."""

import torch
from torch import Tensor

from vkpass.integrations.vllm.references.table import not_covered, reference, store


def _route(
    outputs: tuple[Tensor, Tensor, Tensor],
    scores: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    weights, indices, rows = outputs
    not_covered(is_padding is not None, "routing with is_padding")
    tokens, chosen = weights.shape
    ranked = scores if bias is None else scores + bias
    best = ranked.argsort(dim=-1, descending=True, stable=True)[:, :chosen]
    picked = scores.gather(-1, best)
    store(weights, picked / picked.sum(-1, keepdim=True) if renormalize else picked)
    store(indices, best)
    store(rows, torch.arange(tokens * chosen).view(chosen, tokens).T)


@reference("_moe_C")
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None = None,
) -> None:
    outputs = topk_weights, topk_indices, token_expert_indices
    _route(outputs, gating_output.float().softmax(-1), renormalize, bias, is_padding)


@reference("_moe_C")
def topk_sigmoid(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    outputs = topk_weights, topk_indices, token_expert_indices
    _route(outputs, gating_output.float().sigmoid(), renormalize, bias, is_padding)
    topk_weights.mul_(routed_scaling_factor)


@reference("_moe_C")
def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    maybe_expert_map: Tensor | None,
    scatter_idx: Tensor | None = None,
) -> None:
    """Sort the choices by expert, and pad each expert's share to whole blocks."""
    not_covered(maybe_expert_map is not None or scatter_idx is not None, "experts on other ranks")
    experts, order = topk_ids.flatten().long().sort(stable=True)
    counts = torch.bincount(experts, minlength=num_experts)
    blocks = (counts + block_size - 1) // block_size
    padding = blocks * block_size - counts
    places = torch.arange(len(order)) + (padding.cumsum(0) - padding)[experts]
    sorted_token_ids.fill_(len(order))[places] = order.to(sorted_token_ids.dtype)
    owners = torch.repeat_interleave(blocks)
    experts_ids.fill_(-1)[: len(owners)] = owners
    num_tokens_post_pad.fill_(len(owners) * block_size)


@reference("_moe_C")
def moe_sum(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    not_covered(expert_map is not None, "experts on other ranks")
    store(output, input.float().sum(1))
