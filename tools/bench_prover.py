"""The prover's figures: what it proves of the shipped models, and what a proof costs.

python tools/bench_prover.py [matrix] [llama] [scaling]
"""

import inspect
import itertools
import random
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from tabulate import tabulate
from torch.fx import Graph

from vkpass.capture import registry
from vkpass.prover import prove
from vkpass.results import UsageError, brief

sys.path.append(str(Path(__file__).parents[1]))

from tests.prover.pipelines import PIPELINES, edits, inductor_config, proof_of

aten = torch.ops.aten
WEIGHTLESS = ("llama-70b", "llama-405b")


def matrix(models=None):
    """Every non-fusing shipped pass, and Inductor's, on every shipped model."""
    fired, proved = Counter(), Counter()
    for name in models or registry.names("vkpass.models"):
        build = registry.load("vkpass.models", name)
        takes_kernels = name in WEIGHTLESS or "kernels" in inspect.signature(build).parameters
        choices = [{"kernels": "torch"}, {"kernels": "triton"}] if takes_kernels else [{}]
        depth = {"layers": 2} if name in WEIGHTLESS else {}
        for keywords, dynamic, v2, (stage, passes) in itertools.product(
            choices, (False, True), (False, True), PIPELINES.values()
        ):
            case = f"{name} {keywords} {stage} {dynamic=} {v2=}"
            try:
                with inductor_config.patch(enable_auto_functionalized_v2=v2):
                    made = edits(*build(**keywords, **depth), passes, stage=stage, dynamic=dynamic)
            except UsageError as error:
                print(f"skipped {case}: {brief(error)}", flush=True)
                continue
            for edit, example in made:
                proof = proof_of(edit, example)
                fired[edit.name] += 1
                proved[edit.name] += proof.proved
                if not proof.proved:
                    print(f"{edit.name} on {case}: {proof.reason} ({proof.node})", flush=True)
    print(tabulate([(n, fired[n], proved[n]) for n in fired], ["pass", "fired", "proved"]))
    return fired == proved


def seconds(function, *args, rounds=3):
    times = []
    for _ in range(rounds):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times)


def copy_both(edit):
    for module in (edit.before, edit.after):
        Graph().graph_copy(module.graph, {})


def llama():
    """A proof at Llama-70B sizes against one `graph_copy` of each of its two graphs."""
    build, rows = registry.load("vkpass.models", "llama-70b"), []
    for dynamic in (False, True):
        passes = ["functionalize", "eliminate-noops", "defunctionalize"]
        for edit, example in edits(*build(), passes, dynamic=dynamic):
            proving, copying = seconds(proof_of, edit, example), seconds(copy_both, edit)
            nodes = f"{len(edit.before.graph.nodes)} to {len(edit.after.graph.nodes)}"
            proved = proof_of(edit, example).proved
            rows.append((edit.name, dynamic, nodes, proved, proving, copying, proving / copying))
    headers = ["pass", "dynamic", "nodes", "proved", "proof s", "copies s", "ratio"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
    return all(row[3] and row[-1] <= 2 for row in rows)


def chain(nodes):
    """One long dependency chain, as ops and as in-place ops."""
    graphs = Graph(), Graph()
    for graph, op in zip(graphs, (aten.add.Tensor, aten.add_.Tensor), strict=True):
        x = graph.placeholder("x")
        value = graph.call_function(aten.clone.default, (x,))
        for _ in range(nodes // 2):
            value = graph.call_function(op, (value, 1))
            value = graph.call_function(aten.t.default, (value,))
        graph.output((value,))
    return *graphs, [torch.empty(8, 8, device="meta")]


def writes(order):
    """An update of each row of one buffer, in place and as scatters."""

    def build(nodes):
        rows = order(list(range(nodes // 3)))
        mutating, functional = Graph(), Graph()
        buffer = mutating.placeholder("buffer")
        for row in rows:
            view = mutating.call_function(aten.select.int, (buffer, 0, row))
            update = mutating.call_function(aten.neg.default, (view,))
            mutating.call_function(aten.copy_.default, (view, update))
        mutating.output(())
        buffer = latest = functional.placeholder("buffer")
        for row in rows:
            view = functional.call_function(aten.select.int, (latest, 0, row))
            update = functional.call_function(aten.neg.default, (view,))
            latest = functional.call_function(aten.select_scatter.default, (latest, update, 0, row))
        functional.call_function(aten.copy_.default, (buffer, latest))
        functional.output(())
        return mutating, functional, [torch.empty(len(rows), 8, device="meta")]

    return build


SHAPES = {
    "chain": chain,
    "writes, ascending": writes(list),
    "writes, descending": writes(lambda rows: rows[::-1]),
    "writes, shuffled": writes(lambda rows: random.Random(0).sample(rows, len(rows))),
}


def microseconds_per_node(build, nodes):
    before, after, inputs = build(nodes)

    def proved():
        proof = prove(before, after, inputs=inputs)
        assert proof.proved, proof.reason

    return seconds(proved, rounds=2) / (len(before.nodes) + len(after.nodes)) * 1e6


def scaling():
    """The cost per node at 100,000 nodes against 10,000, under the default recursion limit."""
    rows = []
    for name, build in SHAPES.items():
        small, large = (microseconds_per_node(build, nodes) for nodes in (10_000, 100_000))
        rows.append((name, small, large, large / small))
    headers = ["graph", "us/node at 10,000", "at 100,000", "ratio"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    return all(row[-1] <= 1.5 for row in rows)


def main():
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (llama, matrix, scaling)}
    met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
