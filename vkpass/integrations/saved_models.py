"""Models in the files of a bug report: a `.pt2` archive and an `fx_graph_runnable.py`.

Loading either can run code from it. torch is imported only when a file is loaded.
"""

import ast
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vkpass.results import UsageError, brief

_RUNNABLE = re.compile(rb"^class Repro\(|^isolate_fails_code_str =", re.MULTILINE)
_ON_A_GPU = re.compile(rb"""device\(type='cuda'|\.cuda\(\)|\.to\(["']cuda""")


class UnusableFile(UsageError):
    pass


def is_saved_model(path: Path) -> bool:
    if path.suffix != ".py":
        return path.suffix == ".pt2"
    named = path.name.startswith("fx_graph_runnable")
    return named or (path.is_file() and bool(_RUNNABLE.search(path.read_bytes())))


def model_function(path: Path) -> Callable[..., tuple[Any, ...]]:
    """A function that returns the model and its arguments, as a user's own would."""
    return partial(_exported if path.suffix == ".pt2" else _runnable, path)


def _exported(path: Path, device: str | None = None) -> tuple[Any, ...]:
    import torch
    from torch.export.passes import move_to_device_pass

    from vkpass.compat.core import pytree
    from vkpass.compat.saved_graphs import load_program

    if not zipfile.is_zipfile(path):
        raise UnusableFile(f"{path.name} is truncated, or was not written by torch.export.save")
    try:
        program = load_program(path, device)
    except Exception as error:
        raise UnusableFile(
            f"torch {torch.__version__} cannot load {path.name} as an exported program: "
            f"{brief(error)}"
        ) from None
    if program.example_inputs is None:
        raise UnusableFile(
            f"{path.name} holds no example inputs; name a function that loads it and returns "
            "(program, args)"
        )
    inputs = program.example_inputs
    if device:
        program = move_to_device_pass(program, device)
        inputs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
    return program, *inputs


def _runnable(path: Path, device: str | None = None) -> tuple[Any, ...]:
    import torch

    from vkpass.compat.saved_graphs import MovedTo, applies_here, graph_of, read_inputs

    source = path.read_bytes()
    incomplete = f"{path.name} is truncated, or is not an fx_graph_runnable.py from torch"
    try:
        tree = ast.parse(source, path)
        tree.body = list(filter(applies_here, tree.body))
        code = compile(tree, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UnusableFile(f"{incomplete}: {brief(error)}") from None
    if not {"mod", "load_args"} <= set(code.co_names):
        raise UnusableFile(f"{incomplete}: it does not define both mod and load_args")
    if device is None and _ON_A_GPU.search(source) and not torch.cuda.is_available():
        raise UnusableFile(f"{path.name} is for a GPU, and torch sees none; give the device cpu")
    names: dict[str, Any] = {"__name__": path.stem, "__file__": str(path)}
    with MovedTo(device):
        exec(code, names)
        args = read_inputs(names["load_args"], device)
        return graph_of(names["mod"], args), args
