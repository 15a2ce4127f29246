"""What the proof over the reals adds to `verify`, in CPU time. Exits 1 above 25%.

    python -m tools.bench_reals

The proof is timed inside each call, so both sides of a ratio come from the same run.
"""

import statistics
import sys
import time
from functools import partial
from unittest import mock

import torch
from tabulate import tabulate

import vkpass
from tools.bench_verify import PLAIN_MODELS, commute_products
from vkpass.capture import registry
from vkpass.judging import methods

ROUNDS = 3
MOST_ADDED = 0.25
FUSIONS = {
    "silu-mul": (["fuse-act-quant"], {}),
    "fused-add-rms-norm": (["fuse-norm-quant"], {}),
    "decoder": (["fuse-norm-quant", "fuse-act-quant"], {"layers": 1}),
}


def one_run(build, passes):
    prove, spent = methods.prove_over_reals, []

    def timed(*args):
        start = time.process_time()
        proof = prove(*args)
        spent.append(time.process_time() - start)
        return proof

    model, args = build()
    with mock.patch.object(methods, "prove_over_reals", timed):
        start = time.process_time()
        report = vkpass.verify(model, args, passes, stage="post_grad")
        total = time.process_time() - start
    report.assert_ok()
    return all(step.equal_over_reals for step in report.steps), total - sum(spent), sum(spent)


def measure(name, build, passes):
    proved, _, _ = one_run(build, passes)  # which also warms this path
    _, rest, proof = zip(*(one_run(build, passes) for _ in range(ROUNDS)), strict=True)
    rest, proof = statistics.median(rest), statistics.median(proof)
    return name, proved, rest, proof, proof / rest


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [measure(model.__name__, model, [commute_products]) for model in PLAIN_MODELS]
    for name, (passes, arguments) in FUSIONS.items():
        build = partial(registry.load("vkpass.models", name), kernels="torch", **arguments)
        rows.append(measure(name, build, passes))
    headers = ["model", "equal over the reals", "the rest of verify, s", "proof, s", "added"]
    print(tabulate(rows, headers, floatfmt=("", "", ".3f", ".3f", ".0%")))
    return any(row[-1] > MOST_ADDED for row in rows)


if __name__ == "__main__":
    sys.exit(main())
