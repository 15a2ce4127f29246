"""Small models, passes and ops for the searches in these tests."""

import ctypes
import os
import sys
import time
from importlib import util
from pathlib import Path

import torch

import vkpass
from tests.rewriting import randn

aten = torch.ops.aten


def centre(x, mean):
    return (x + mean.neg()).relu()


def centre_args():
    return randn(4, 8), randn(8)


def _negated_adds(graph):
    adds = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    return [node for node in adds if getattr(node.args[1], "target", None) is aten.neg.default]


def add_to_sub(graph):
    for node in _negated_adds(graph):
        left, right = node.args
        quiet = not any(n.op == "call_function" and n.is_impure() for n in graph.nodes)
        if quiet and all(n.meta["val"].is_floating_point() for n in node.args):
            node.target, node.args = aten.sub.Tensor, (left, right.args[0])


def add_to_sub_dropping_alpha(graph):
    add_to_sub(graph)
    # The tests mend it from outside, as the reproducers import it by name.
    if not os.environ.get("MENDED"):
        for node in graph.find_nodes(op="call_function", target=aten.sub.Tensor):
            node.kwargs = {}


def _has_half(graph):
    return any(getattr(n.meta.get("val"), "dtype", None) == torch.float16 for n in graph.nodes)


def raises_on_half(graph):
    if _has_half(graph):
        raise KeyError("no kernel for float16")
    add_to_sub_dropping_alpha(graph)


def segfaults_on_half(graph):
    if _has_half(graph):
        ctypes.string_at(0)
    add_to_sub_dropping_alpha(graph)


def hangs_on_alpha(graph):
    if any("alpha" in node.kwargs for node in graph.nodes):
        time.sleep(600)
    add_to_sub(graph)


class Renamer:
    def __init__(self, old, new="sub"):
        self.old, self.new = old, new

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=getattr(aten, self.old).Tensor):
            node.target = getattr(aten, self.new).Tensor


def failures(report):
    """The steps that the search added for its findings."""
    return [step for step in report.steps if step.verdict in ("refuted", "crashed")]


def program_of(step):
    return step.findings[0].counterexample.program


def statements(step):
    return [line.strip() for line in program_of(step).splitlines() if line.startswith(" ")]


def fuzz_centre(graph_pass, **options):
    return vkpass.fuzz(centre, centre_args(), [graph_pass], **options)


def load_reproducer(path):
    """The file as a module, which Dynamo finds by its name, and the test in it."""
    spec = util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    exec(compile(Path(path).read_text(), path, "exec"), vars(module))
    [test] = [value for name, value in vars(module).items() if name.startswith("test_")]
    return module, test
