"""What `watch` adds to a cold Inductor compile of a 12-layer GPT-2, in time and in peak memory.

    python tools/bench_watch.py [--training] [--layers 12] [--tokens 128]

Each side runs in a new process with an empty cache. Time is CPU time, with that of the C++
compiler, from `torch.compile` to the end of the first call. Memory is the peak of the process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext

LIMITS = {"seconds": 0.25, "megabytes": 0.5}


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(options):
    import torch
    import transformers

    import vkpass

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=options.layers)
    model = transformers.GPT2LMHeadModel(config).train(options.training)
    tokens = torch.randint(config.vocab_size, (1, options.tokens))
    start = cpu_seconds()
    watching = vkpass.watch() if options.side == "watched" else nullcontext()
    with watching as watcher, torch.set_grad_enabled(options.training):
        logits = torch.compile(model)(tokens).logits
        if options.training:
            logits.square().mean().backward()
    return {
        "seconds": cpu_seconds() - start,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "verdicts": Counter(s.verdict.value for s in watcher.report.steps) if watcher else {},
    }


def in_new_process(side):
    with tempfile.TemporaryDirectory() as cache:
        # One compile thread, so that every compiler is a child of the process that is measured.
        settings = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
        output = subprocess.check_output(command, env={**os.environ, **settings}, text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--side", choices=["plain", "watched"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options)))
        return 0
    plain, watched = in_new_process("plain"), in_new_process("watched")
    added = {unit: watched[unit] / plain[unit] - 1 for unit in LIMITS}
    for unit, limit in LIMITS.items():
        figures = f"{plain[unit]:.0f} plain, {watched[unit]:.0f} watched"
        print(f"{unit}: {figures}, {added[unit]:+.0%} (limit {limit:+.0%})")
    print("steps:", ", ".join(f"{count} {name}" for name, count in watched["verdicts"].items()))
    return any(added[unit] > limit for unit, limit in LIMITS.items())


if __name__ == "__main__":
    sys.exit(main())
