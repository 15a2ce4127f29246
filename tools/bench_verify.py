"""One whole `verify(stage="post_grad")` against two Inductor compiles with caches off.

Two compiles, with and without the pass, are what a before-and-after test costs today.
"""

import statistics
import time

import torch
from tabulate import tabulate
from torch._inductor import config
from torch._inductor.utils import fresh_cache

import vkpass
from vkpass.capture import registry
from vkpass.models import fused_add_rms_norm, rotary_embedding, silu_mul

ROUNDS = 5
CASES = {
    "silu-mul": (silu_mul.build, "fuse-act-quant"),
    "fused-add-rms-norm": (fused_add_rms_norm.build, "fuse-norm-quant"),
    "rotary-embedding": (rotary_embedding.build, "defunctionalize"),
}


def verify(build, name):
    vkpass.verify(*build(), [name], stage="post_grad").assert_ok()


def compile_twice(build, name):
    graph_pass = registry.load("vkpass.passes", name)()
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


def main():
    torch.set_num_threads(1)
    rows = []
    for model, case in CASES.items():
        verify(*case)  # warm both paths
        compile_twice(*case)
        pairs = [(seconds(verify, *case), seconds(compile_twice, *case)) for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        rows.append((model, case[1], f"{ours:.3f}", f"{theirs:.2f}", f"{theirs / ours:.1f}"))
    print(tabulate(rows, ["model", "pass", "verify, s", "two compiles, s", "ratio"]))


if __name__ == "__main__":
    main()
