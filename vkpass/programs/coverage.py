"""Record which lines of a pass run. The search prefers programs that reach new ones."""

import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass

Line = tuple[str, int]

_TORCH = os.path.dirname(torch.__file__)
_ENGINE = os.path.dirname(os.path.dirname(__file__))
_PASSES = (os.path.join(_TORCH, "_inductor", "fx_passes"), os.path.join(_ENGINE, "passes"))
_INSTALLED = sysconfig.get_path("purelib")
_LIBRARIES = (
    _TORCH,
    _ENGINE,
    *(os.path.join(_INSTALLED, n) for n in ("sympy", "mpmath", "triton")),
)


@dataclass(frozen=True)
class TracedPass(NamedPass):
    lines: set[Line] = field(default_factory=set)

    @classmethod
    def of(cls, member: NamedPass, lines: set[Line]) -> "TracedPass":
        return cls(**vars(member), lines=lines)

    def run(self, module: GraphModule, is_inference: bool) -> GraphModule:
        def on_line(frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
            self.lines.add((frame.f_code.co_filename, frame.f_lineno))
            return on_line

        previous = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if _is_followed(frame.f_code.co_filename) else None)
        try:
            return super().run(module, is_inference)
        finally:
            sys.settrace(previous)


@cache
def _is_followed(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return file.startswith(_PASSES) or not (standard or file.startswith((*_LIBRARIES, "<")))
