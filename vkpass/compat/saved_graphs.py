"""torch's readers of the files that it writes for bug reports."""

import ast
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from vkpass.compat import patched, require
from vkpass.compat.core import pytree
from vkpass.compat.inductor_config import current_settings

_INDUCTOR = "torch._inductor.config."
_OTHER_SETTINGS = (
    "os.environ",
    "torch._dynamo.config.",
    "torch._functorch.config.",
    "torch.fx.experimental._config.",
)


def load_program(path: Path, device: str | None) -> ExportedProgram:
    """`torch.export.load` logs the cause of a failure and raises another error. Raise the cause."""
    causes: list[Any] = []

    def keep(record: logging.LogRecord) -> bool:
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return False

    with (
        patched(logging.getLogger("torch.export"), "filters", [keep]),
        # It has no `map_location`, and fails if the file names a GPU that is not there.
        patched(torch, "load", partial(torch.load, map_location=device)),
        MovedTo(device),
    ):
        try:
            return torch.export.load(path)
        except Exception as error:
            raise next(iter(causes), error) from None


def applies_here(statement: ast.stmt) -> bool:
    """False for the lines of an `fx_graph_runnable.py` that set up the process which wrote it.

    Inductor's settings are kept if this version of torch has them.
    """
    text = ast.unparse(statement) if isinstance(statement, ast.Assign | ast.Expr) else ""
    if text.startswith(_INDUCTOR):
        return text.removeprefix(_INDUCTOR).partition(" =")[0] in current_settings()
    return not text.startswith(_OTHER_SETTINGS)


def read_inputs(load_args: Callable[[Any], None], device: str | None) -> tuple[Any, ...]:
    """The inputs of an `fx_graph_runnable.py`. It has only their layouts, so torch draws values."""
    utilities = require("torch._dynamo.debug_utils")
    with patched(utilities.log, "disabled", True), patched(utilities, "warn_once", lambda _: None):
        reader = utilities.InputReader()
        if device:
            storage = reader.storage
            reader.storage = lambda *args, **given: storage(*args, **given | {"device": device})
        load_args(reader)
    return tuple(reader.args)


def graph_of(module: torch.nn.Module, args: Sequence[Any]) -> GraphModule:
    """The graph that was printed as the module's `forward`, as torch's own replay recovers it."""
    with torch.no_grad():
        return make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)


class MovedTo(TorchFunctionMode):
    """Sends whatever would go to a GPU to `device`, if there is one."""

    def __init__(self, device: str | None) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.device:
            return self._moved(func(*args, **(kwargs or {})))
        if self._device and func is torch.Tensor.cuda:
            return args[0].to(self._device)
        args, kwargs = pytree.tree_map(self._moved, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _moved(self, value: Any) -> Any:
        on_a_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
        return torch.device(self._device) if self._device and on_a_gpu else value
