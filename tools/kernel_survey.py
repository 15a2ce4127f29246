"""Run unmodified kernels of Liger Kernel, FLA and vLLM through the kernel checks, on a CPU.

    python -m tools.kernel_survey [WORD ...]    # only the cases whose names hold a word

A case is one of a library's functions, with its backward pass if it has one. A library that is
not installed is left out. Times are CPU times, with the compiler's, and depend on Triton's cache.
"""

import os
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

import vkpass
from vkpass.kernels import recorded_launches

CHECKS = {
    "memory": vkpass.check_memory,
    "triton": vkpass.check_triton,
    "determinism": partial(vkpass.check_determinism, inductor=False),
}
LEAST_KERNELS, LEAST_DECIDED = 25, 0.9

KNOWN = {
    ("liger_kernel:liger_group_norm", "nondeterminism"): "it sums gradients with atomic adds",
}
"""By case and kind of finding, the real faults. Any other refutation is a false alarm."""


def data(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def leaf(*shape, dtype=torch.bfloat16):
    return data(*shape, dtype=dtype).requires_grad_()


def log_probabilities(*shape):
    return torch.randn(shape).log_softmax(-1)


def gates(*shape):
    return (-torch.rand(shape)).requires_grad_()


def indices(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


ROWS, WIDTH = 6, 96
LIGER = "liger_kernel.transformers.functional:liger_"
VLLM_LAYERS, VLLM_ATTENTION = "vllm.model_executor.layers", "vllm.v1.attention.ops"
INVARIANT = "vllm.model_executor.determinism.batch_invariant"


def rows():
    return leaf(ROWS, WIDTH)


def weight():
    return leaf(WIDTH)


def heads(width=32):
    """Batch, tokens, heads and head size."""
    return leaf(2, 20, 3, width)


def paged_cache():
    return data(7, 16, 2, 32)


CASES = {
    f"{LIGER}rms_norm": lambda: (rows(), weight(), 1e-6),
    f"{LIGER}layer_norm": lambda: (rows(), weight(), weight(), 1e-6),
    f"{LIGER}fused_add_rms_norm": lambda: (rows(), rows(), weight(), 1e-6),
    f"{LIGER}poly_norm": lambda: (rows(), leaf(3), leaf()),
    f"{LIGER}group_norm": lambda: (leaf(3, 8, 24), leaf(8), leaf(8), 8, 2, 1e-6),
    f"{LIGER}swiglu": lambda: (rows(), rows()),
    f"{LIGER}geglu": lambda: (rows(), rows()),
    f"{LIGER}relu_squared": lambda: (rows(),),
    f"{LIGER}softmax": lambda: (rows(),),
    f"{LIGER}sparsemax": lambda: (rows(),),
    f"{LIGER}rope": lambda: (leaf(2, 4, 5, 32), leaf(2, 1, 5, 32), data(1, 5, 32), data(1, 5, 32)),
    f"{LIGER}cross_entropy": lambda: (rows(), indices(0, 95, -100, 7, 7, 40, dtype=torch.int64)),
    f"{LIGER}kl_div": lambda: (
        log_probabilities(ROWS, WIDTH).requires_grad_(),
        log_probabilities(ROWS, WIDTH).exp(),
    ),
    f"{LIGER}jsd": lambda: (
        log_probabilities(ROWS, WIDTH).requires_grad_(),
        log_probabilities(ROWS, WIDTH),
    ),
    f"{LIGER}tvd": lambda: (
        log_probabilities(ROWS, WIDTH).exp().requires_grad_(),
        log_probabilities(ROWS, WIDTH).exp(),
    ),
    "fla.modules.norm.l2norm:l2norm": lambda: (rows(),),
    "fla.modules.norm.layernorm:rms_norm": lambda: (rows(), weight(), None),
    "fla.modules.rotary:rotary_embedding": lambda: (heads(), data(20, 16), data(20, 16)),
    "fla.modules.token_shift:token_shift": lambda: (heads().detach()[:, :, 0].requires_grad_(),),
    "fla.ops.utils:softmax_fwd": lambda: (data(ROWS, WIDTH),),
    "fla.ops.utils:chunk_local_cumsum": lambda: (data(2, 20, 3), 16),
    "fla.ops.hgrn:fused_recurrent_hgrn": lambda: (leaf(2, 5, 48), gates(2, 5, 48)),
    "fla.ops.gated_delta_rule:fused_recurrent_gated_delta_rule": lambda: (
        *(data(2, 5, 3, 32) / 6 for _ in "qkv"),
        -torch.rand(2, 5, 3),
    ),
    "fla.ops.simple_gla:chunk_simple_gla": lambda: (heads(), heads(), heads(), gates(2, 20, 3)),
    f"{VLLM_LAYERS}.quantization.utils.int8_utils:per_token_quant_int8": lambda: (
        data(ROWS, WIDTH),
    ),
    f"{VLLM_LAYERS}.quantization.awq_triton:awq_dequantize_triton": lambda: (
        torch.randint(2**30, (64, 4), dtype=torch.int32),
        data(2, 32, dtype=torch.float16),
        torch.randint(2**30, (2, 4), dtype=torch.int32),
    ),
    f"{VLLM_LAYERS}.quantization.compressed_tensors.triton_scaled_mm:triton_scaled_mm": lambda: (
        torch.randint(-9, 9, (ROWS, 64), dtype=torch.int8),
        torch.randint(-9, 9, (64, 48), dtype=torch.int8),
        torch.rand(ROWS, 1),
        torch.rand(48, 1),
        torch.bfloat16,
    ),
    f"{VLLM_LAYERS}.rotary_embedding.mrope:triton_mrope": lambda: (
        *(data(ROWS, 128), data(ROWS, 64), data(3, ROWS, 16), data(3, ROWS, 16)),
        *([4, 6, 6], 32, 32, False, True),
    ),
    f"{INVARIANT}:log_softmax": lambda: (data(ROWS, WIDTH),),
    f"{INVARIANT}:mean_dim": lambda: (data(ROWS, WIDTH, 2), 1),
    f"{INVARIANT}:rms_norm_batch_invariant": lambda: (data(ROWS, WIDTH), data(WIDTH)),
    "vllm.v1.worker.gpu.metrics.logits:get_num_nans": lambda: (torch.randn(ROWS, WIDTH),),
    "vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs": lambda: (
        torch.randn(ROWS, WIDTH),
        torch.randint(WIDTH, (ROWS, 2)),
    ),
    f"{VLLM_ATTENTION}.triton_merge_attn_states:merge_attn_states": lambda: (
        *(data(ROWS, 2, 32), data(ROWS, 2, 32), torch.randn(2, ROWS)),
        *(data(ROWS, 2, 32), torch.randn(2, ROWS)),
    ),
    f"{VLLM_ATTENTION}.triton_reshape_and_cache_flash:triton_reshape_and_cache_flash": lambda: (
        *(data(3, 2, 32), data(3, 2, 32), paged_cache(), paged_cache()),
        *(indices(40, -1, 3, dtype=torch.int64), "auto", torch.ones(()), torch.ones(())),
    ),
    f"{VLLM_ATTENTION}.triton_unified_attention:unified_attention": lambda: (
        *(data(5, 4, 32), paged_cache(), paged_cache(), data(5, 4, 32)),
        *(indices(0, 4, 5), 4, indices(4, 20), 20, 0.2, True, (-1, -1)),
        *(indices((3, 0), (6, 1)), 0, None, None, None),
    ),
}


@dataclass
class Row:
    name: str
    kernels: set
    reports: dict
    seconds: dict

    @property
    def is_decided(self):
        return all(r.ok or r.verdict == "refuted" for r in self.reports.values())

    @property
    def false_alarms(self):
        findings = (f for report in self.reports.values() for f in report.all_findings)
        refuted = (f for f in findings if f.verdict in ("refuted", "crashed"))
        return [f for f in refuted if (self.name, f.kind) not in KNOWN]


def name_of(case):
    return f"{case.partition('.')[0]}:{case.partition(':')[2]}"


def survey(case):
    module, _, name = case.partition(":")
    torch.manual_seed(0)
    function, args = getattr(import_module(module), name), CASES[case]()
    with recorded_launches() as calls:
        reports, seconds = {}, {}
        for label, check in CHECKS.items():
            started = sum(os.times()[:4])
            reports[label] = check(function, args)
            seconds[label] = sum(os.times()[:4]) - started
    return Row(name_of(case), {call.kernel for call in calls}, reports, seconds)


def show(row):
    cells = (f"{r.verdict:8} {row.seconds[label]:5.1f} s" for label, r in row.reports.items())
    print(f"{row.name:40} {len(row.kernels)} kernels  " + "  ".join(cells))
    for note in row.reports["memory"].steps[0].notes:
        print(f"    {note}")
    for label, report in row.reports.items():
        for finding in report.all_findings:
            print(f"    {label}: {finding.kind}: {finding.message} ({finding.source})")
    sys.stdout.flush()


def main(words):
    cases = [case for case in CASES if not words or any(word in name_of(case) for word in words)]
    libraries = {case.partition(".")[0] for case in cases}
    for library in sorted(name for name in libraries if not find_spec(name)):
        print(f"{library} is not installed")
        libraries.remove(library)
    print(f"{'':51}" + "".join(f"{label:18}" for label in CHECKS))
    table = []
    for library in sorted(libraries):  # vLLM is last, as its set-up imitates a GPU.
        if library == "vllm":
            vkpass.vllm_on_cpu()
        for case in (case for case in cases if case.startswith(library)):
            show(row := survey(case))
            table.append(row)
    each = [
        (row, sum(row.seconds.values()) / len(row.kernels)) for row in table for _ in row.kernels
    ]
    if not each:
        return "no kernel ran"
    decided, alarms = sum(r.is_decided for r, _ in each), sum(len(r.false_alarms) for r in table)
    print(
        f"{len(each)} kernels of {len(table)} functions, {decided} decided, {alarms} false alarms, "
        f"a median of {statistics.median(seconds for _, seconds in each):.1f} s for a kernel"
    )
    is_enough = bool(words) or len(each) >= LEAST_KERNELS
    return int(bool(alarms) or not is_enough or decided < LEAST_DECIDED * len(each))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
