"""The programs that tools/hunt.py starts from, for the passes that `vkpass audit` cannot reach."""

import torch
import torch.nn.functional as F
from torch import randn

PROGRAMS = {}
"""By name: the function, what makes its arguments, its pipeline, and Inductor settings."""


def program(pipeline, arguments, **settings):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments, pipeline, settings
        return function

    return register


def floats(*shapes, dtype=torch.float32):
    return lambda: tuple(randn(shape, dtype=dtype) for shape in shapes)


def pre_grad(arguments, *fusions):
    options = {name: {} for name in fusions}
    return program("pre_grad", arguments, pre_grad_fusion_options=options)


def vllm(passes, arguments):
    return program(f"vllm:{passes}", arguments, enable_auto_functionalized_v2=False)


@torch.library.custom_op("hunt::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, rows: torch.Tensor) -> None:
    for i in range(len(total)):
        total[i] += rows[i - 1]


# Inductor, from the joint graph on


@program("aten", floats((4, 6), (4, 6)))
def unit_gain(x, y):
    return (x.sin() * torch.ones(4, 6) + torch.zeros(4, 6)) - y


@program("aten", floats((4, 6)))
def uniform_arithmetic(x):
    return (torch.full((4, 6), 3.0) * 2 + 1).sqrt() * x


@program("aten", floats((4, 6), (4, 6)))
def copies(x, y):
    return torch.slice_scatter(x, y.sin().clone(), 0, 0, 4).repeat(1, 1).cos()


@program("aten", floats((4, 6)))
def bit_views(x):
    bits = x.sin().view(torch.int32)
    return bits + 1, bits.view(torch.float32) * 2


@program("aten", floats((64, 64)))
def row_and_overall_maximum(x):
    return torch.amax(x, [1], True), torch.amax(x)


@program("aten", lambda: (randn(6, 4), torch.tensor([1, 4]), randn(2, 4)))
def cache_write(cache, slots, rows):
    cache.index_put_((slots,), rows)
    return cache.sum(0)


@program("aten", lambda: (randn(6, 4), torch.tensor([1, 4]), randn(2, 4)))
def scatter_into_a_temporary(x, slots, rows):
    return x.sin().index_put((slots,), rows, True).cos()


@program("aten", floats((4, 4), (2, 4), (4,)))
def slice_writes(x, rows, column):
    x[1:3] = rows
    x[:, 0].add_(column)
    return x * 2


@program("aten", floats((4, 4), (2, 4), (4,)))
def functional_scatters(x, rows, diagonal):
    y = torch.slice_scatter(x.sin(), rows, 0, 1, 3)
    return torch.diagonal_scatter(y, diagonal).cos()


@program("aten", floats((4, 4), (4, 4)))
def foreach_update(x, y):
    torch._foreach_add_([x, y], [x.sin(), y.cos()])
    return x * y


@program("aten", floats((4, 4), (4, 4)))
def mutating_op(x, rows):
    total = x.sin()
    accumulate(total, rows)
    return total * 2


@program("aten", floats((6, 4), (2, 4)))
def mutating_op_on_a_slice(x, rows):
    accumulate(x[2:4], rows)
    return x * 2


@program("aten", floats((4, 4), (4, 4)), enable_auto_functionalized_v2=False)
def mutating_op_v1(x, rows):
    accumulate(x, rows)
    return x * 2


# Inductor, before autograd


@pre_grad(floats((2, 4), (2, 4)))
def relu_after_cat(x, y):
    return torch.cat([x, y], 0).view(16).relu()


@pre_grad(floats(*[(4, 4)] * 5), "batch_tanh", "batch_relu")
def five_activations(a, b, c, d, e):
    return [F.relu(t) for t in (a, b, c, d, e)]


@pre_grad(floats(*[(4, 4)] * 6), "batch_linear_lhs")
def five_projections(x, a, b, c, d, e):
    return [F.linear(x, w) for w in (a, b, c, d, e)]


# vLLM


@vllm("NoOpEliminationPass", floats((4, 8), (4, 8)))
def vllm_noops(x, y):
    return torch.slice_scatter(x, y.sin().t().contiguous().t(), 0, 0, 4) @ y.t()


@vllm("NoOpEliminationPass", floats((4, 8)))
def vllm_reshapes(x):
    return x.sin().reshape(2, 16).reshape(8, 4).cos()


@vllm("SplitCoalescingPass", floats((4, 8)))
def vllm_slices(x):
    y = x.sin()
    return y[:, :4] * y[:, 4:]


def _rotary_arguments():
    return randn(4, 8), randn(8, 12), torch.arange(4), randn(8, 4)


@vllm("SplitCoalescingPass ScatterSplitReplacementPass", _rotary_arguments)
def vllm_rotary(x, w, positions, cache):
    q, k, v = (x @ w).split([4, 4, 4], -1)
    torch.ops._C.rotary_embedding(positions, q, k, 4, cache, True)
    return q + 1, k + 2, v + 3


@vllm("FixFunctionalizationPass", floats((4, 8), (4, 8), (8,)))
def vllm_add_norm(x, r, w):
    hidden, residual = x * 2, r + 1
    torch.ops._C.fused_add_rms_norm(hidden, residual, w, 1e-6)
    return hidden * 2, residual * 2


@vllm("FixFunctionalizationPass", floats((4, 8)))
def vllm_gate(x):
    result = torch.empty(4, 4)
    torch.ops._C.silu_and_mul(result, x)
    return result * 2


@vllm("VllmIRLoweringPass UnsafeCloneEliminationPass", floats((4, 8), (4, 8), (8,)))
def vllm_lowered_norm(x, r, w):
    return torch.ops.vllm_ir.fused_add_rms_norm(x * 2, r * 2, w, 1e-6)
