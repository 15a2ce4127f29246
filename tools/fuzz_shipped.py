"""Fuzz each shipped pass on the shipped models. Exits 1 if one is refuted or crashes.

    python tools/fuzz_shipped.py [--programs 5000] [--jobs 1] [--seed 0] [PASS ...]

The budget is for each pass. A pipeline's programs count for every pass in it.
"""

import argparse
import sys
from collections import Counter

import torch
from tabulate import tabulate
from torch._inductor import config

import vkpass
from vkpass.capture import registry

FUSIONS = ["fuse-norm-quant", "fuse-act-quant"]
EVERY_PASS = ["wrap-triton", "functionalize", "eliminate-noops", *FUSIONS, "cleanup"]
EVERY_PASS += ["defunctionalize"]

# Model, its keywords, stage, whether auto_functionalized_v2 is on, and the share of the budget.
SEARCHES = [
    ("fused-add-rms-norm", {"width": 8}, "aten", True, 0.15),
    ("silu-mul", {"width": 8}, "aten", False, 0.15),
    ("mutate-and-return", {}, "aten", True, 0.15),
    ("rotary-slice-scatter", {}, "aten", False, 0.15),
    ("gated-layer-norm", {"width": 8, "tokens": 2}, "aten", True, 0.1),
    ("rotary-embedding", {}, "aten", True, 0.1),
    ("fused-add-rms-norm", {"width": 8}, "post_grad", False, 0.1),
    ("rotary-slice-scatter", {}, "post_grad", True, 0.1),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passes", nargs="*", metavar="PASS", default=EVERY_PASS)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reproducers", metavar="FOLDER")
    options = vars(parser.parse_args())
    passes, budget = options.pop("passes"), options.pop("programs")
    torch.set_num_threads(1)
    valid, fired, failed = 0, Counter(), False
    for model, keywords, stage, v2, share in SEARCHES:
        with config.patch(enable_auto_functionalized_v2=v2):
            report = vkpass.fuzz(
                *registry.load("vkpass.models", model)(**keywords),
                passes,
                stage=stage,
                programs=max(round(budget * share), 1),
                allow_unchanged=True,
                keep_going=True,
                **options,
            )
        print(f"{model} at {stage}: {report.verdict}, {report.figures}", flush=True)
        if not report.ok or report.findings:
            print(report, flush=True)
        failed |= not report.ok
        valid += report.figures["valid"]
        fired.update({s.name: len(s.runs) for s in report.steps if s.graph == "nearby programs"})
    print(tabulate([(name, valid, fired[name]) for name in passes], ["pass", "programs", "fired"]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
