"""One whole `verify(stage="post_grad")` against two Inductor compiles with caches off.

Two compiles, with and without the pass, are what a before-and-after test costs today. The target
is for models in plain PyTorch. The shipped models are shown too: they call only custom ops, so
Inductor generates no code for them. Exits 1 if a target is missed.
"""

import statistics
import sys
import time
import warnings

import torch
from tabulate import tabulate
from torch._inductor import config
from torch._inductor.utils import fresh_cache

import vkpass
from vkpass.capture import registry

ROUNDS = 5
LEAST_RATIO = 10
TOKENS, WIDTH = 8, 64


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def silu_mul():
    def model(x, weight):
        gate, up = x.chunk(2, dim=-1)
        return (torch.nn.functional.silu(gate) * up) @ weight

    return model, (normal(TOKENS, 2 * WIDTH), normal(WIDTH, WIDTH))


def add_rms_norm():
    def model(x, residual, weight):
        total = (x + residual).float()
        scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6)
        return (total * scale).to(x.dtype) * weight, total.to(x.dtype)

    return model, (normal(TOKENS, WIDTH), normal(TOKENS, WIDTH), normal(WIDTH))


def rotary():
    def model(x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    return model, (normal(TOKENS, WIDTH), normal(TOKENS, WIDTH // 2), normal(TOKENS, WIDTH // 2))


def commute_products(graph):
    """No proof covers this, so every hard input runs."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        if all(isinstance(operand, torch.fx.Node) for operand in node.args):
            node.args = node.args[::-1]


PLAIN_MODELS = (silu_mul, add_rms_norm, rotary)
SHIPPED = {
    "silu-mul": "fuse-act-quant",
    "fused-add-rms-norm": "fuse-norm-quant",
    "rotary-embedding": "defunctionalize",
}


def verify(build, graph_pass):
    report = vkpass.verify(*build(), [graph_pass], stage="post_grad")
    report.assert_ok()
    return report.verdict


def compile_twice(build, graph_pass):
    for hook in (None, graph_pass):
        torch.compiler.reset()
        settings = {"force_disable_caches": True, "post_grad_custom_post_pass": hook}
        model, args = build()
        with fresh_cache(), config.patch(settings), torch.no_grad():
            torch.compile(model, fullgraph=True)(*args)


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def measure(name, *case):
    verdict = verify(*case)  # which also warms this path
    compile_twice(*case)
    pairs = [(seconds(verify, *case), seconds(compile_twice, *case)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return name, verdict, ours, theirs, theirs / ours


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
    plain = [measure(m.__name__, m, commute_products) for m in PLAIN_MODELS]
    shipped = [
        measure(model, registry.load("vkpass.models", model), registry.load("vkpass.passes", p)())
        for model, p in SHIPPED.items()
    ]
    for rows, title in ((plain, "plain PyTorch"), (shipped, "custom ops")):
        headers = [title, "verdict", "verify, s", "two compiles, s", "ratio"]
        print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n")
    return any(row[-1] < LEAST_RATIO for row in plain)


if __name__ == "__main__":
    sys.exit(main())
