"""What `watch` adds to a cold Inductor compile, in time and in peak memory.

    python -m tools.bench_watch [--training] [--layers 12] [--tokens 128]
    python -m tools.bench_watch --gpu llama-train

The first form compiles a GPT-2 on a CPU, and the second a workload of tools/watch_on_gpu.py.
Each side runs in a new process with an empty cache. Time is CPU time, with that of the kernels'
compilers, from `torch.compile` to the end of the first call. Memory is the peak of the process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
import transformers

import vkpass
from tools.watch_on_gpu import WORKLOADS

LIMITS = {"seconds": 0.3, "host megabytes": 1.0, "device megabytes": 1.0}


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def gpt2(options):
    config = transformers.GPT2Config(n_layer=options.layers)
    model = transformers.GPT2LMHeadModel(config).train(options.training)
    tokens = torch.randint(config.vocab_size, (1, options.tokens))

    def run():
        with torch.set_grad_enabled(options.training):
            logits = torch.compile(model)(tokens).logits
        if options.training:
            logits.square().mean().backward()

    return run


def measure(options):
    torch.manual_seed(0)
    run = WORKLOADS[options.gpu]() if options.gpu else gpt2(options)
    start = cpu_seconds()
    with vkpass.watch() if options.side == "watched" else nullcontext() as watcher:
        run()
    return {
        "seconds": cpu_seconds() - start,
        "host megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "device megabytes": torch.cuda.max_memory_allocated() / 2**20 if options.gpu else 0,
        "verdicts": Counter(s.verdict.value for s in watcher.report.steps) if watcher else {},
    }


def in_new_process(side):
    with tempfile.TemporaryDirectory() as cache:
        # One compile thread, so that every compiler is a child of the process that is measured.
        settings = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side]
        output = subprocess.check_output(command, env={**os.environ, **settings}, text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--gpu", choices=WORKLOADS)
    parser.add_argument("--side", choices=["plain", "watched"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options)))
        return 0
    with ThreadPoolExecutor() as pool:
        plain, watched = pool.map(in_new_process, ["plain", "watched"])
    added = {unit: watched[unit] / plain[unit] - 1 for unit in LIMITS if plain[unit]}
    for unit in added:
        figures = f"{plain[unit]:.0f} plain, {watched[unit]:.0f} watched"
        print(f"{unit}: {figures}, {added[unit]:+.0%} (limit {LIMITS[unit]:+.0%})")
    print("steps:", ", ".join(f"{count} {name}" for name, count in watched["verdicts"].items()))
    return any(added[unit] > LIMITS[unit] for unit in added)


if __name__ == "__main__":
    sys.exit(main())
