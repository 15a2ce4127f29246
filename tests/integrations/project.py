"""A small user's project, for the tests of the command line and the pytest plugin."""

import json
import textwrap

MODELS = """
import torch


def build(rows=2, dtype=torch.float32, device="cpu"):
    def model(x, y):
        return (x.clone() + y).relu(), (y.clone() * 2).neg()

    return model, tuple(torch.randn(rows, 4, dtype=dtype, device=device) for _ in range(2))


def noisy():
    import os

    print("from Python")
    os.write(1, b"from below Python\\n")
    return build()


def raises():
    return {}["missing"]


def untraceable():
    return (lambda x: x + 1 if x.sum() > 0 else x), (torch.ones(2),)


def no_args():
    return torch.nn.ReLU()


def skipped():
    import unittest

    raise unittest.SkipTest("no checkpoint here")
"""

PASSES = """
import ctypes
import os
import sys
import time

import torch

aten = torch.ops.aten


def drop_clones(graph):
    clones = graph.find_nodes(op="call_function", target=aten.clone.default)
    for node in clones[: int(os.environ.get("CLONES", 2))]:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


class DropClones:
    def __call__(self, graph):
        drop_clones(graph)


def subtract(graph):
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        node.target = aten.sub.Tensor


def idle(graph):
    pass


def raises(graph):
    raise KeyError("lost")


def hangs(graph):
    time.sleep(1000)


def segfaults(graph):
    ctypes.string_at(0)


def exits(graph):
    sys.exit(0)


def interrupts(graph):
    os.kill(os.getppid(), 2)
    time.sleep(1000)
"""


def write_project(folder):
    (folder / "my_models.py").write_text(MODELS)
    (folder / "my_passes.py").write_text(PASSES)


def case(name, graph_pass="drop_clones", extra="", model="build"):
    """One case of a suite file."""
    return (
        f"[[case]]\nname = {json.dumps(name, ensure_ascii=False)}\n"
        f'model = "my_models.py:{model}"\npasses = ["my_passes.py:{graph_pass}"]\n'
        f"{textwrap.dedent(extra)}\n"
    )
