"""FlashInfer's all-reduce, fused with a norm and a quantiser."""

from torch import Tensor
from vllm.compilation.passes.fusion import allreduce_rms_fusion
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce

from vkpass.integrations.vllm.references import fp8, nvfp4
from vkpass.integrations.vllm.references.norms import normed
from vkpass.integrations.vllm.references.operands import DENSE
from vkpass.integrations.vllm.references.table import need, not_covered, reference, store


@reference("vllm", allreduce_in=DENSE, residual=DENSE, rms_gamma=DENSE, norm_out=DENSE)
def flashinfer_trtllm_fused_allreduce_norm(
    allreduce_in: Tensor,
    residual: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    world_size: int,
    launch_with_pdl: bool,
    fp32_acc: bool,
    max_token_num: int,
    pattern_code: int,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    scale_factor: Tensor | None = None,
    weight_bias: float = 0.0,
) -> None:
    patterns = allreduce_rms_fusion.ar_fusion_patterns
    need(world_size == get_tp_group().world_size, "the world size of the tensor-parallel group")
    need(allreduce_in.shape[:-1].numel() <= max_token_num, f"at most {max_token_num} tokens")
    total, summed = residual.clone(), tensor_model_parallel_all_reduce(allreduce_in)
    if weight_bias:  # Gemma adds it in float32
        total = total.float()
        result = normed(summed.float(), rms_gamma.float() + weight_bias, rms_eps, total)
    else:
        result = normed(summed, rms_gamma, rms_eps, total)
    store(residual if norm_out is None else allreduce_in, total)
    if pattern_code == patterns.kARResidualRMSNorm:
        return store(allreduce_in if norm_out is None else norm_out, result)
    if quant_out is None or scale_factor is None:
        return need(False, "quant_out and scale_factor for a pattern that quantises")
    if pattern_code == patterns.kARResidualRMSNormFP8Quant:
        return fp8.quantise_static(quant_out, result, scale_factor)
    not_covered(pattern_code != patterns.kARResidualRMSNormFP4Quant, f"pattern {pattern_code}")
    if scale_out is None:
        return need(False, "scale_out for NVFP4")
    return nvfp4.quantise(quant_out, scale_out, result, scale_factor)
