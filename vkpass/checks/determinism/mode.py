"""Deterministic mode, switched on for a block."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

from vkpass.compat.determinism import COMPILER_SWITCHES, set_switch

# Each variable gets its first value, unless it already has one of those listed.
_VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": (":4096:8", ":16:8"),
    "TORCHINDUCTOR_DETERMINISTIC": ("1",),  # for the processes that the block starts
}

_FILLING = torch.utils.deterministic, "fill_uninitialized_memory"
_SWITCHES = (
    (torch.backends.cudnn, "deterministic", True),
    (torch.backends.cudnn, "benchmark", False),
    (torch.backends.mkldnn, "deterministic", True),
    (*_FILLING, True),
)


@contextmanager
def deterministic() -> Iterator[None]:
    """Switch on deterministic algorithms in torch, cuBLAS, cuDNN, oneDNN and Inductor.

    Every setting is put back afterwards, even if the block changed it or raised.
    """
    with ExitStack() as undo:
        # Inductor reads its variable on import, so its settings are saved before that is set.
        for owner, name, value in (*_SWITCHES, *COMPILER_SWITCHES):
            undo.callback(set_switch, owner, name, getattr(owner, name))
            set_switch(owner, name, value)
        for name, values in _VARIABLES.items():
            undo.callback(_set_variable, name, os.environ.get(name))
            if os.environ.get(name) not in values:
                os.environ[name] = values[0]
        # This call overwrites Inductor's setting, so it has to be undone first.
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def unfilled_memory() -> Iterator[None]:
    """Inside `deterministic`, leave new memory as the allocator hands it out."""
    set_switch(*_FILLING, False)
    try:
        yield
    finally:
        set_switch(*_FILLING, True)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
