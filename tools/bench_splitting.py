"""Verify three unmodified splitters on Llama-70B with no weights. vLLM's runs if it is installed.

python tools/bench_splitting.py [--layers N]
"""

import argparse
import importlib.util
import resource
import sys
import time

from torch.fx import GraphModule
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.split_module import split_module

import vkpass
from vkpass.models.decoder import llama_70b


def is_attention(node):
    """The shipped decoder spells its attention out, so the softmax stands for it."""
    return node.op == "call_function" and "softmax" in str(node.target)


def by_layer(module: GraphModule):
    pieces, layer = {}, 0
    for node in module.graph.nodes:
        pieces[node] = layer = layer + is_attention(node)
    return split_module(module, None, pieces.get, keep_original_order=True)


def by_capability(module: GraphModule):
    support = create_op_support(lambda _, n: n.op == "call_function" and not is_attention(n))
    # With horizontal fusion, the partitioner itself takes many minutes on a graph of this size.
    partitioner = CapabilityBasedPartitioner(module, support, skip_horizontal_fusion=True)
    return partitioner.partition_and_fuse()


def as_vllm(module: GraphModule):
    from vllm.compilation.backends import split_graph

    ops = {node.target.name() for node in module.graph.nodes if is_attention(node)}
    return split_graph(module, sorted(ops))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    model, args = llama_70b(layers=parser.parse_args().layers)
    splitters = [by_layer, by_capability] + [as_vllm] * bool(importlib.util.find_spec("vllm"))
    verdicts = set()
    for splitter in splitters:
        start = time.process_time()
        # The partitioner orders nodes by their operands alone, so it needs a graph with no writes.
        stage = "functional" if splitter is by_capability else "aten"
        report = vkpass.verify(model, args, [splitter], stage=stage, shrink=False)
        (step,), seconds = report.steps, time.process_time() - start
        pieces = len(step.after.graph.find_nodes(op="call_module")) if step.after else 0
        sizes = f"{len(step.before.graph.nodes)} nodes, {pieces} pieces"
        print(f"{splitter.__name__:14} {step.verdict}: {sizes}, {seconds:.0f} s", flush=True)
        verdicts.add(step.verdict)
        if step.verdict != "proved":
            print(report)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
    return verdicts != {"proved"}


if __name__ == "__main__":
    sys.exit(main())
