"""Look for false alarms of `watch` on real architectures.

    python -m tools.watch_architectures [NAME ...] [--layers 2] [--pretrained] [--interpret]

Each model runs in fp32 and bf16, for inference and training. Exits 0 if nothing is refuted or
crashed, and under a tenth of the steps that fired are unknown.
"""

import argparse
import itertools
import sys
from collections import Counter
from contextlib import nullcontext

import torch
import transformers

import vkpass
from tests.watching.compiling import no_code_generation
from tools import architectures

PRETRAINED = "distilbert/distilgpt2"


def pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    return model, dict(tokenizer("A compiler pass should change nothing but", return_tensors="pt"))


def runs(options):
    dtypes = (torch.float32, torch.bfloat16)
    for name, dtype, training in itertools.product(options.names, dtypes, (False, True)):
        label = f"{name} {dtype} {'training' if training else 'inference'}"
        choices = {"layers": options.layers, "device": options.device}
        choices.update({"attn_implementation": options.attention} if options.attention else {})
        yield label, *architectures.build(name, dtype, training=training, **choices), training
    if options.pretrained:
        yield PRETRAINED, *pretrained(), False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(architectures.BUILDERS))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pretrained", action="store_true", help=f"run {PRETRAINED}")
    parser.add_argument(
        "--attention", choices=["sdpa", "eager"], help="eager meets Inductor's fusion"
    )
    parser.add_argument(
        "--interpret", action="store_true", help="run every pass, but compile no C++"
    )
    options = parser.parse_args()
    if not (options.names or options.pretrained):
        options.names = list(architectures.BUILDERS)
    total, alarms = Counter(), 0
    for label, model, inputs, training in runs(options):
        with (
            no_code_generation() if options.interpret else nullcontext(),
            vkpass.watch() as watcher,
        ):
            architectures.step(torch.compile(model), inputs, training=training)
        report = watcher.report
        fired = Counter(step.verdict.value for step in report.steps if step.verdict != "unchanged")
        print(f"{label}: {dict(fired)}" if report.ok else f"{label}: {report}", flush=True)
        total += fired
        alarms += report.verdict in ("refuted", "crashed")
        torch.compiler.reset()
    print(f"runs with an alarm: {alarms}; steps that fired: {dict(total)}")
    return bool(alarms) or total["unknown"] * 10 >= total.total()


if __name__ == "__main__":
    sys.exit(main())
