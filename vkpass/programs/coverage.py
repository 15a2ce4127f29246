"""Record which lines of a pass run. The search prefers programs that reach new ones."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass
from vkpass.ops.origin import is_users_file

Line = tuple[str, int]

_INDUCTORS_PASSES = os.path.join(os.path.dirname(torch.__file__), "_inductor", "fx_passes")


@dataclass(frozen=True)
class TracedPass(NamedPass):
    lines: set[Line] = field(default_factory=set)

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
    return file.startswith(_INDUCTORS_PASSES) or (is_users_file(file) and not file.startswith("<"))
