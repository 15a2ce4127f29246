"""Where in the user's model a node came from."""

import contextlib
import os
import re
import sys
from pathlib import Path

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in [^\n]*\n?(?P<code>[^\n]*)')
_TORCH = str(Path(torch.__file__).parent)
_PACKAGE = Path(__file__).parents[1]
_SHIPPED = (str(_PACKAGE / "models"), str(_PACKAGE / "passes"))
_LIBRARIES = {*sys.stdlib_module_names, "torch", "functorch", "triton", "numpy", "sympy", "_pytest"}
_SEARCHED_NEIGHBOURS = 16


def is_engine_file(path: str) -> bool:
    return path.startswith(f"{_PACKAGE}{os.sep}") and not path.startswith(_SHIPPED)


def is_users_file(path: str) -> bool:
    library = path.startswith((f"{_TORCH}{os.sep}", "<eval_with_key>", contextlib.__file__))
    return not (library or is_engine_file(path))


def is_users_module(name: str | None) -> bool:
    """False for Python's own modules, for torch and its kin, and for vkpass's engine."""
    package, _, rest = (name or "").partition(".")
    if package == "vkpass":
        return rest.startswith(("models", "passes"))
    return package not in _LIBRARIES


def source_line(node: Node) -> str | None:
    """The innermost line of user code behind `node`, as "file.py:12: code"."""
    frames = [m for m in _FRAME.finditer(node.stack_trace or "") if is_users_file(m["file"])]
    if not frames:
        return None
    frame = frames[-1]
    code = frame["code"].strip()
    place = f"{Path(frame['file']).name}:{frame['line']}"
    return f"{place}: {code}" if code and not code.startswith('File "') else place


def nearest_source_line(node: Node) -> str | None:
    """Like `source_line`, but a node that a pass made borrows the line of a neighbour."""
    queue = [node]
    for candidate in queue:
        if candidate.op != "placeholder" and (line := source_line(candidate)):
            return line
        if len(queue) < _SEARCHED_NEIGHBOURS:
            queue += [n for n in (*candidate.users, *candidate.all_input_nodes) if n not in queue]
    return None


def module_path(node: Node) -> str | None:
    """The innermost module behind `node`, such as "layers.17.norm"."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    path = str(list(stack.values())[-1][0])
    path = re.sub(r"^[LG]\[[^\]]*\]", "", path).replace("._modules", "")
    return re.sub(r"\['?([^\]']*)'?\]", r".\1", path).strip(".") or None
