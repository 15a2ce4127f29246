"""Unmodified passes from torch, ExecuTorch and torchao, each with a program on which it fires."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name

import torch
from torch import nn
from torch.nn import functional

from tools import third_party_programs as programs
from tools.third_party_programs import (
    aten,
    batched,
    calibrated,
    conv_norm,
    core,
    edge,
    exported,
    mlp,
    of,
    quantised,
    traced,
    unlifted,
    weight,
)


@dataclass(frozen=True)
class Case:
    path: str
    build: Callable
    """Returns the model and its arguments."""
    bind: Callable = lambda function: function
    """Gives the pass its further arguments."""
    max_error: float | None = None

    @property
    def name(self):
        return f"{self.path.partition('.')[0]}:{self.path.partition(':')[2]}"

    def load(self):
        return self.bind(resolve_name(self.path))


def given(*args, **kwargs):
    """Binds the arguments that follow the model."""
    return lambda function: lambda model: function(model, *args, **kwargs)


def attention(m, x):
    heads = functional.scaled_dot_product_attention(x, x.sin(), x.cos())
    return heads.transpose(1, 2).flatten(2)


FX, EXPORT = "torch.fx", "torch._export.passes"
TORCH = [
    Case(f"{FX}.experimental.optimization:fuse", lambda: traced(*conv_norm())),
    Case(
        f"{FX}.experimental.optimization:remove_dropout",
        lambda: traced(*of(lambda m, x: m.drop(x.sin()).cos(), 4, 8, drop=nn.Dropout())),
    ),
    Case(
        f"{FX}.experimental.const_fold:split_const_subgraphs",
        lambda: traced(*of(lambda m, x: x + m.w.sin(), 4, 8, w=weight(8))),
    ),
    Case(
        f"{FX}.experimental.merge_matmul:merge_matmul",
        lambda: traced(
            *of(
                lambda m, x: torch.matmul(m.a, x) * torch.matmul(m.b, x),
                8,
                8,
                a=weight(4, 8),
                b=weight(4, 8),
            )
        ),
    ),
    Case(
        f"{FX}.experimental.normalize:NormalizeArgs",
        lambda: traced(*of(lambda m, x: functional.gelu(functional.softmax(x, 1)), 4, 8)),
    ),
    Case(
        f"{FX}.experimental.normalize:NormalizeOperators",
        lambda: traced(*of(lambda m, x: torch.add(x, torch.mul(x, x)), 4, 8)),
    ),
    Case(
        f"{FX}.passes.dialect.common.cse_pass:CSEPass",
        lambda: aten(*of(lambda m, x: x.sin() + x.sin(), 4, 8)),
    ),
    Case(
        f"{FX}.passes.reinplace:reinplace",
        lambda: aten(*of(lambda m, x: x.sin().add(1).mul(x), 4, 8)),
        given(torch.ones(4, 8)),
    ),
    Case(
        f"{FX}.passes.split_module:split_module",
        lambda: traced(*mlp()),
        given(None, lambda node: int(node.target == "2")),
    ),
    Case(
        f"{FX}.passes.tools_common:legalize_graph",
        lambda: aten(*of(lambda m, x: x.sin().cos() + x.tanh(), 4, 8)),
    ),
    Case(
        f"{FX}.subgraph_rewriter:replace_pattern",
        lambda: traced(*of(lambda m, x: x * torch.sigmoid(x), 4, 8)),
        given(lambda x: x * torch.sigmoid(x), lambda x: functional.silu(x)),
    ),
    Case("torch.export:ExportedProgram.run_decompositions", lambda: batched(*mlp())),
    Case("torch.export:unflatten", lambda: exported(*mlp())),
    Case(
        f"{EXPORT}.replace_view_ops_with_view_copy_ops_pass:ReplaceViewOpsWithViewCopyOpsPass",
        lambda: core(*of(lambda m, x: x.view(2, 16).sin(), 4, 8)),
    ),
]

EXIR, TRANSFORMS = "executorch.exir.passes", "executorch.backends.transforms"
XNNPACK = "executorch.backends.xnnpack._passes"
EXECUTORCH = [
    Case("executorch.exir:to_edge", lambda: batched(*mlp())),
    Case(
        f"{EXIR}.constant_prop_pass:constant_prop_pass",
        lambda: edge(*of(lambda m, x: x + m.w.sin(), 4, 8, w=weight(8))),
    ),
    Case(f"{EXIR}.cse_pass:CSEPass", lambda: edge(*of(lambda m, x: x.sin() + x.sin(), 4, 8))),
    Case(
        f"{EXIR}.normalize_transpose_pass:NormalizeTransposePass",
        lambda: exported(*of(lambda m, x: x.t() @ x, 4, 8)),
    ),
    Case(
        f"{EXIR}.remove_mixed_type_operators:RemoveMixedTypeOperators",
        lambda: exported(*of(lambda m, x: x + torch.arange(8), 4, 8)),
    ),
    Case(
        f"{EXIR}.remove_noop_pass:RemoveNoopPass",
        lambda: exported(*of(lambda m, x: torch.slice_copy(x, 0, 0, 4).cos(), 4, 8)),
    ),
    Case(
        f"{EXIR}.remove_unused_parameters_pass:remove_unused_parameters_pass",
        lambda: exported(*of(lambda m, x: x * m.w, 4, 8, w=weight(8), unused=weight(3))),
    ),
    Case(
        f"{EXIR}.scalar_to_tensor_pass:ScalarToTensorPass",
        lambda: exported(*of(lambda m, x: x * 3.0, 4, 8)),
    ),
    Case(
        f"{EXIR}.prune_empty_tensors_pass:PruneEmptyTensorsPass",
        lambda: exported(*of(lambda m, x: torch.cat([x, x[:0], x.sin()]), 4, 8)),
    ),
    Case(
        f"{EXIR}.reinplace:reinplace_pass",
        lambda: edge(*of(lambda m, x: x.sin().index_put((torch.arange(2),), x[2:]).cos(), 4, 8)),
    ),
    Case(f"{TRANSFORMS}.addmm_mm_to_linear:AddmmToLinearTransform", lambda: edge(*mlp())),
    Case(
        f"{TRANSFORMS}.decompose_sdpa:DecomposeScaledDotProductAttention",
        lambda: exported(*of(attention, 1, 2, 4, 8)),
    ),
    Case(
        f"{TRANSFORMS}.fuse_batch_norm_with_conv:FuseBatchNormWithConvPass",
        lambda: edge(*conv_norm()),
    ),
    Case(
        f"{TRANSFORMS}.fuse_view_copy:FuseViewCopyTransform",
        lambda: edge(*of(lambda m, x: x.view(2, 16).view(16, 2).sin(), 4, 8)),
    ),
    Case(
        f"{TRANSFORMS}.fuse_cascaded_transpose_or_permute_ops:FuseCascadedTransposeOrPermuteOps",
        lambda: edge(*of(lambda m, x: x.permute(1, 2, 0).permute(0, 2, 1).sin(), 3, 4, 5)),
    ),
    Case(
        f"{TRANSFORMS}.mean_to_sum_div:MeanToSumDiv",
        lambda: edge(*of(lambda m, x: x.mean((1, 2), keepdim=True), 2, 4, 4)),
    ),
    Case(
        f"{TRANSFORMS}.remove_clone_ops:RemoveCloneOpsTransform",
        lambda: edge(*of(lambda m, x: x.sin().clone().cos(), 4, 8)),
    ),
    Case(
        f"{TRANSFORMS}.replace_scalar_with_tensor:ReplaceScalarWithTensorArgPass",
        lambda: edge(*of(lambda m, x: torch.ops.aten.mul.Scalar(x, 3.0), 4, 8)),
    ),
    Case(
        f"{TRANSFORMS}.replace_squeeze_unsqueeze_with_view:ReplaceSqueezeAndUnsqueezeWithViewPass",
        lambda: edge(*of(lambda m, x: x.unsqueeze(1).sin(), 4, 8)),
    ),
    Case(
        f"{TRANSFORMS}.view_copy_to_squeeze_unsqueeze:ViewCopyToSqueezeUnsqueezePass",
        lambda: edge(*of(lambda m, x: x.view(4, 1, 8).sin(), 4, 8)),
    ),
    Case(f"{XNNPACK}.convert_to_linear:ConvertToLinearPass", lambda: edge(*mlp())),
    Case(f"{XNNPACK}.fuse_batch_norm:FuseBatchNormPass", lambda: edge(*conv_norm())),
    Case(
        f"{XNNPACK}.conv1d_unsqueeze_pass:Conv1dUnsqueezePass",
        lambda: edge(*of(lambda m, x: m.conv(x), 2, 3, 8, conv=nn.Conv1d(3, 4, 3))),
    ),
    Case(
        f"{XNNPACK}.decompose_cat:DecomposeConcatenate",
        lambda: edge(*of(lambda m, x: torch.cat([x + i for i in range(7)]), 2, 4)),
    ),
]

PT2E = "torchao.quantization.pt2e"
TORCHAO = [
    Case(
        f"{PT2E}.quantize_pt2e:prepare_pt2e",
        lambda: unlifted(*conv_norm()),
        lambda function: partial(function, quantizer=programs.quantizer()),
    ),
    Case(
        f"{PT2E}.quantize_pt2e:prepare_qat_pt2e",
        lambda: unlifted(*mlp()),
        lambda function: partial(function, quantizer=programs.quantizer(is_qat=True)),
        max_error=0.1,
    ),
    Case(f"{PT2E}.quantize_pt2e:convert_pt2e", lambda: calibrated(*mlp()), max_error=0.1),
    Case(f"{PT2E}.constant_fold:constant_fold", lambda: quantised(*mlp(), fold_quantize=False)),
    Case(f"{PT2E}.utils:_fuse_conv_bn_", lambda: unlifted(*conv_norm())),
    Case(
        f"{PT2E}.reference_representation_rewrite:reference_representation_rewrite",
        lambda: quantised(*mlp()),
        max_error=0.1,
    ),
]

CASES = {case.path: case for case in (*TORCH, *EXECUTORCH, *TORCHAO)}
