"""Programs that `fuzz` judges in the time of one cold Inductor compile, and reproducer sizes.

Times are CPU seconds of this process and its children, so they are those of one core.
"""

import os
import statistics
import sys
from pathlib import Path

import torch
from tabulate import tabulate
from torch._inductor import config
from torch._inductor.utils import fresh_cache

import vkpass
from vkpass.capture import registry

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.cases import load_cases

PROGRAMS = 100
MODELS = {"silu-mul": "fuse-act-quant", "fused-add-rms-norm": "fuse-norm-quant"}
TIMED_CASES = ("addmm_unfuse_drops_scalars", "dead_code_sweep_drops_write")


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


def speed(name, build, graph_pass):
    compile_cold(build, graph_pass)  # the first compile of a process also loads the compiler
    compiling = cpu_seconds(compile_cold, build, graph_pass)[0]
    options = {"stage": "post_grad", "programs": PROGRAMS, "keep_going": True}
    searching, report = cpu_seconds(vkpass.fuzz, *build(), [graph_pass], **options)
    valid, fired = report.figures["valid"], report.figures["fired"]
    each = searching / valid
    print(f"{name}: {compiling / each:.0f} programs per compile", file=sys.stderr)
    return name, valid, fired, f"{each:.3f}", f"{compiling:.2f}", f"{compiling / each:.0f}"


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
    cases = {n: case for n, case in load_cases("passes").items() if hasattr(case, "build_benign")}
    rows = [speed(name, cases[name].build_benign, cases[name].sound) for name in TIMED_CASES]
    for model, name in MODELS.items():
        graph_pass = registry.load("vkpass.passes", name)()
        rows.append(speed(model, registry.load("vkpass.models", model), graph_pass))
    headers = ["model", "programs", "fired", "each, s", "cold compile, s", "programs per compile"]
    print(tabulate(rows, headers), end="\n\n", flush=True)
    if "--speed-only" not in sys.argv:
        rows = [reproducer(name, case) for name, case in cases.items()]
        print(tabulate(rows, ["case", "programs tried", "ops in the reproducer"]))
        print(f"median reproducer: {statistics.median(row[2] for row in rows):g} ops")


if __name__ == "__main__":
    main()
