"""Measure what `fuzz` spends on one program, beside a cold Inductor compile, and reproducer sizes.

Times are CPU seconds of this process and its children, so they are those of one core. The last two
rows show the costliest kinds of search.
"""

import os
import statistics
import sys
import warnings
from pathlib import Path

import torch
from tabulate import tabulate
from torch._inductor import config
from torch._inductor.utils import fresh_cache

import vkpass
from vkpass.capture import registry
from vkpass.results import progress

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.cases import load_cases
from tools.bench_verify import PLAIN_MODELS, commute_products

COMPILE_EVERY = 50
STAGES = ("aten", "post_grad")
TIMED_CASES = ("addmm_unfuse_drops_scalars", "dead_code_sweep_drops_write")


def scaled_sum():
    return lambda x, y: (x / 3.0 + y).tanh(), (torch.randn(8, 64), torch.randn(8, 64))


def multiply_by_reciprocal(graph):
    """The bits differ, so every hard input also runs in float64."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
        value, divisor = node.args
        if isinstance(divisor, float) and 1 < abs(divisor) < 1000:
            node.target, node.args = torch.ops.aten.mul.Tensor, (value, 1 / divisor)


def cpu_seconds(function, *args, **options):
    start = sum(os.times()[:4])
    result = function(*args, **options)
    return sum(os.times()[:4]) - start, result


def compile_cold(build, graph_pass):
    torch.compiler.reset()
    settings = {"force_disable_caches": True, "post_grad_custom_post_pass": graph_pass}
    model, args = build()
    with fresh_cache(), config.patch({**settings, "compile_threads": 1}), torch.no_grad():
        torch.compile(model, fullgraph=True)(*args)


def speed(name, build, graph_pass, stage):
    """Time a default search with its start-up. The compiles run in between, under the same load."""
    compile_cold(build, graph_pass)  # the first compile of a process also loads the compiler
    vkpass.fuzz(*build(), [graph_pass], stage=stage, programs=1)
    compiles = []

    def now_and_then(activity, done, total):
        if activity.startswith("searching") and done % COMPILE_EVERY == 0:
            compiles.append(cpu_seconds(compile_cold, build, graph_pass)[0])

    # Commuted operands can change a stride, and shrinking that is no part of judging.
    options = {"stage": stage, "waive": ["strides"], "keep_going": True}
    with progress.listening(now_and_then):
        seconds, report = cpu_seconds(vkpass.fuzz, *build(), [graph_pass], **options)
    compiling = statistics.median(compiles)
    judging = (seconds - sum(compiles)) / report.figures["valid"]
    return name, stage, compiling, judging * 1000, compiling / judging


def reproducer(name, case):
    with config.patch(case.CONFIG):
        options = {"stage": "post_grad", "dynamic": case.DYNAMIC}
        report = vkpass.fuzz(*case.build_benign(), [case.faulty], **options)
    [step] = [step for step in report.steps if step.verdict == "refuted"]
    lines = step.findings[0].counterexample.program.splitlines()
    ops = sum(line.startswith(" ") for line in lines) - 1
    return name, report.figures["tried"], ops


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
    cases = {n: case for n, case in load_cases("passes").items() if hasattr(case, "build_benign")}
    rows = [speed(m.__name__, m, commute_products, s) for s in STAGES for m in PLAIN_MODELS]
    rows += [speed(n, cases[n].build_benign, cases[n].sound, "post_grad") for n in TIMED_CASES]
    shipped = registry.load("vkpass.models", "silu-mul")
    fusion = registry.load("vkpass.passes", "fuse-act-quant")()
    rows.append(speed("a pass that rounds differently", scaled_sum, multiply_by_reciprocal, "aten"))
    rows.append(speed("custom ops", shipped, fusion, "post_grad"))
    headers = ["model", "stage", "cold compile, s", "one program, ms", "programs per compile"]
    print(tabulate(rows, headers, floatfmt=("", "", ".2f", ".0f", ".1f")), end="\n\n", flush=True)
    if "--speed-only" not in sys.argv:
        rows = [reproducer(name, case) for name, case in cases.items()]
        print(tabulate(rows, ["case", "programs tried", "ops in the reproducer"]))
        print(f"median reproducer: {statistics.median(row[2] for row in rows):g} ops")


if __name__ == "__main__":
    main()
