"""Regions on Llama-70B with no weights, and how the differ's cost grows with the graph.

Exits with 1 if a target is missed. Times are CPU time.
"""

import argparse
import gc
import re
import resource
import sys
import time

import torch
from torch.fx import Graph

import vkpass
from vkpass.models import decoder

aten = torch.ops.aten

MOST_REGIONS = 4
MOST_GIGABYTES = 2.0
MOST_GROWTH = 1.5


def check(met: bool, text: str) -> bool:
    print(f"{'ok    ' if met else 'MISSED'}  {text}", flush=True)
    return met


def fusions(name: str, stage: str, layer: int) -> list[bool]:
    """Both fusions, then a pass that gets the epsilon of one norm wrong."""

    def wrong_epsilon(graph: Graph) -> None:
        norms = [node for node in graph.nodes if "eps" in node.kwargs]
        norms[2 * layer + 1].update_kwarg("eps", 1e-6)

    model, args = getattr(decoder, name.replace("-", "_"))()
    passes = ["fuse-norm-quant", "fuse-act-quant", wrong_epsilon]
    start = time.process_time()
    report = vkpass.verify(model, args, passes, stage=stage)
    seconds = time.process_time() - start
    *fused, faulty = report.steps
    notes = " ".join(note for step in fused for note in step.notes)
    counts = re.findall(r"regions: (\d+) changed, (\d+) distinct", notes)
    changed, distinct = (sum(int(pair[i]) for pair in counts) for i in (0, 1))
    node = next((finding.node for finding in faulty.findings if finding.node), "")
    unit = 2**30 if sys.platform == "darwin" else 2**20
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    print(f"{name}, {stage}: {len(fused[0].before.graph.nodes):,} nodes, {seconds:.0f} s in all")
    return [
        check(
            all(step.verdict == "tested" for step in fused) and 0 < distinct <= MOST_REGIONS,
            f"the fusions are {' and '.join(step.verdict for step in fused)}: "
            f"{changed} regions, {distinct} distinct (at most {MOST_REGIONS})",
        ),
        check(
            faulty.verdict == "refuted" and f"layers.{layer}." in node,
            f"a wrong epsilon in layer {layer} is {faulty.verdict}: {node}",
        ),
        check(gigabytes < MOST_GIGABYTES, f"peak memory {gigabytes:.2f} GB (under 2)"),
    ]


def layers(nodes: int, changed: bool) -> Graph:
    """A residual stack that shares one scale, with a change in every layer."""
    graph = Graph()
    x, scale = graph.placeholder("x"), graph.placeholder("scale")
    residual = x
    for weight in [graph.placeholder(f"weight{i}") for i in range(nodes // 8)]:
        product = graph.call_function(aten.mm.default, (x, weight))
        if changed:
            residual = graph.call_function(aten.sub.Tensor, (residual, product), {"alpha": -1})
        else:
            residual = graph.call_function(aten.add.Tensor, (residual, product))
        x = graph.call_function(aten.silu.default if changed else aten.relu.default, (residual,))
        x = graph.call_function(aten.mul.Tensor, (x, scale))
        for op in (aten.sin.default, aten.clone.default, aten.tanh.default):
            x = graph.call_function(op, (x,))
    graph.output((x, residual))
    return graph


def writes(nodes: int, changed: bool) -> Graph:
    """Row after row written into one buffer, with a change in every other write."""
    graph = Graph()
    buffer, x = graph.placeholder("buffer"), graph.placeholder("x")
    for row in range(nodes // 2):
        view = graph.call_function(aten.select.int, (buffer, 0, row))
        graph.call_function(
            aten.sub_.Tensor if changed and row % 2 else aten.add_.Tensor, (view, x)
        )
    graph.output((buffer,))
    return graph


def microseconds_a_node(build, nodes: int, repeats: int) -> float:
    before, after = build(nodes, changed=False), build(nodes, changed=True)
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        assert vkpass.diff(before, after)
        times.append(time.process_time() - start)
    return min(times) / nodes * 1e6


def growth(build) -> bool:
    small, large = microseconds_a_node(build, 10_000, 5), microseconds_a_node(build, 100_000, 2)
    return check(
        large <= MOST_GROWTH * small,
        f"diff of {build.__name__}: {small:.0f} us a node at 10,000 nodes and {large:.0f} at "
        f"100,000, {large / small:.2f} times (at most {MOST_GROWTH})",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["llama-70b", "llama-405b"], default="llama-70b")
    parser.add_argument("--stage", choices=["functional", "post_grad"], default="functional")
    parser.add_argument("--layer", type=int, default=57, help="the layer with the wrong epsilon")
    parser.add_argument("--only", choices=["regions", "differ"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = []
    if options.only != "differ":
        results += fusions(options.model, options.stage, options.layer)
    if options.only != "regions":
        results += [growth(layers), growth(writes)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
