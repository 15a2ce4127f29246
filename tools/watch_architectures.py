"""Look for false alarms of `watch` on real architectures.

    python -m tools.watch_architectures [NAME ...] [--results FILE] [--dtype bfloat16] [--interpret]

Each model runs for inference and for training. With `--results`, each run adds a line to that file,
and runs that it already holds are skipped. Exits 0 if nothing is refuted or crashed, and under 2%
of the steps that fired are unknown.
"""

import argparse
import itertools
import json
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import transformers

import vkpass
from tests.watching.compiling import no_code_generation
from tools import architectures

PRETRAINED = "distilbert/distilgpt2"
MOST_UNKNOWN = 0.02


def pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    return model, dict(tokenizer("A compiler pass should change nothing but", return_tensors="pt"))


def runs(options):
    choices = {"layers": options.layers, "device": options.device}
    choices.update({"attn_implementation": options.attention} if options.attention else {})
    for name, training in itertools.product(options.names, (False, True)):
        label = f"{name} {options.dtype} {'training' if training else 'inference'}"
        dtype = getattr(torch, options.dtype)
        yield (
            label,
            partial(architectures.build, name, dtype, training=training, **choices),
            training,
        )
    if options.pretrained:
        yield PRETRAINED, pretrained, False


def watched(label, model, inputs, training, interpret):
    with no_code_generation() if interpret else nullcontext(), vkpass.watch() as watcher:
        architectures.step(torch.compile(model), inputs, training=training)
    torch.compiler.reset()
    report = watcher.report
    fired = Counter(step.verdict.value for step in report.steps if step.verdict != "unchanged")
    print(f"{label}: {dict(fired)}" if report.ok else f"{label}: {report}", flush=True)
    return {"run": label, "verdict": report.verdict.value, "fired": fired}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(architectures.TASKS))
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--results", type=Path)
    parser.add_argument("--pretrained", action="store_true", help=f"run {PRETRAINED}")
    parser.add_argument(
        "--attention", choices=["sdpa", "eager"], help="eager meets Inductor's fusion"
    )
    parser.add_argument(
        "--interpret", action="store_true", help="run every pass, but compile no C++"
    )
    options = parser.parse_args()
    if not (options.names or options.pretrained):
        options.names = list(architectures.TASKS)
    is_resumed = options.results and options.results.exists()
    lines = options.results.read_text().splitlines() if is_resumed else []
    known, results = {result["run"]: result for result in map(json.loads, lines)}, []
    for label, build, training in runs(options):
        results.append(known.get(label) or watched(label, *build(), training, options.interpret))
        if options.results and label not in known:
            with options.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    total = sum((Counter(result["fired"]) for result in results), Counter())
    alarms = [result["run"] for result in results if result["verdict"] in ("refuted", "crashed")]
    print(f"{len(results)} runs; alarms: {alarms or 'none'}; steps that fired: {dict(total)}")
    return bool(alarms) or total["unknown"] >= MOST_UNKNOWN * total.total()


if __name__ == "__main__":
    sys.exit(main())
