"""Which code is the user's, and which line of it a node or an error came from.

vkpass's shipped passes and models count as the user's code. This module imports no torch.
"""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from traceback import FrameSummary
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.fx import Node

_LIBRARIES = ("torch", "functorch", "triton", "numpy", "sympy", "mpmath", "_pytest", "pluggy")
_SHIPPED = ("models", "passes")
"""A wheel has these inside the package's folder, and a checkout has them beside it."""
_GENERATED = ("<eval_with_key>", "<frozen ")
_ENGINE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_FRAME = re.compile(r'File "([^"]+)", line (\d+),? in ([^\n]*)(?:\n(?!\s*File ")([^\n]*))?')
_SEARCHED_NEIGHBOURS = 16


def is_engine_file(path: str) -> bool:
    return path.startswith(_ENGINE) and path[len(_ENGINE) :].split(os.sep)[0] not in _SHIPPED


def is_installed_file(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@cache
def is_users_file(path: str) -> bool:
    """False for the files of Python, of torch and the libraries under it, and of the engine."""
    is_standard = path.startswith(_STANDARD_LIBRARY) and not is_installed_file(path)
    return not (is_standard or is_engine_file(path) or path.startswith(_library_prefixes()))


@cache
def is_users_module(name: str | None) -> bool:
    """`is_users_file` for a module's name, which built-in functions and classes have too."""
    package, _, rest = (name or "").partition(".")
    if package == "vkpass":
        return rest.partition(".")[0] in _SHIPPED
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


@cache
def _library_prefixes() -> tuple[str, ...]:
    folders: list[str] = []
    for name in _LIBRARIES:
        with suppress(ValueError):  # a test has replaced the module with a stub
            folders += getattr(find_spec(name), "submodule_search_locations", None) or ()
    return (*_GENERATED, *(folder + os.sep for folder in folders))


def frames_in(text: str) -> list[FrameSummary]:
    """The frames of a printed stack, such as a node's `stack_trace`."""
    found = _FRAME.findall(text)
    return [FrameSummary(file, int(n), name, line=code.strip()) for file, n, name, code in found]


def users_frame(frames: Iterable[FrameSummary]) -> FrameSummary | None:
    """The innermost frame of the user's code. `frames` are in the order of a traceback."""
    return next((frame for frame in reversed([*frames]) if is_users_file(frame.filename)), None)


def describe_frame(frame: FrameSummary) -> str:
    """A frame as "file.py:12: code"."""
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"{place}: {frame.line}" if frame.line else place


def source_line(node: "Node") -> str | None:
    """The innermost line of the user's code behind `node`."""
    frame = users_frame(frames_in(node.stack_trace or ""))
    return describe_frame(frame) if frame else None


def nearest_source_line(node: "Node") -> str | None:
    """Like `source_line`, but a node that a pass made gets the line of a neighbour."""
    queue = [node]
    for candidate in queue:
        if candidate.op != "placeholder" and (line := source_line(candidate)):
            return line
        if len(queue) < _SEARCHED_NEIGHBOURS:
            queue += [n for n in (*candidate.users, *candidate.all_input_nodes) if n not in queue]
    return None


def module_path(node: "Node") -> str | None:
    """The innermost module behind `node`, such as "layers.17.norm"."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    path = str(list(stack.values())[-1][0])
    path = re.sub(r"^[LG]\[[^\]]*\]", "", path).replace("._modules", "")
    return re.sub(r"\['?([^\]']*)'?\]", r".\1", path).strip(".") or None
