"""What the checks of plain callables share: seeds, gradients, and the user's source lines."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from vkpass.capture import invocation
from vkpass.compat.core import has_internal_overlap
from vkpass.ops.origin import is_users_file

NOTHING_COMPARED = "nothing was compared: there is no result, and no tensor among the arguments"

_NOT_THE_USERS = ("contextlib", "triton.", "vkpass.kernels", "vkpass.numeric")


def device_label(devices: Iterable[torch.device], *, interpreted: bool) -> str:
    """Where a step ran."""
    kind = next((device.type for device in devices if device.type != "cpu"), "cpu")
    return kind + ", Triton interpreted" * interpreted


def leaf_behind(copy: torch.Tensor) -> torch.Tensor:
    """Give `copy` a gradient, yet let it be written, which a leaf may not be. Returns its leaf."""
    if has_internal_overlap(copy):  # nothing can write to it anyway
        return copy.requires_grad_()
    leaf = copy.requires_grad_(False).clone().requires_grad_()
    with torch.enable_grad():
        copy.copy_(leaf)
    return leaf


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The innermost line of the checked function among `frames`, which run inside out."""
    for frame, number in frames:
        module, path = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module == invocation.__name__:  # beyond it lies the caller of the check
            break
        if is_users_file(path) and not module.startswith(_NOT_THE_USERS):
            return f"{Path(path).name}:{number}: {traceback.FrameSummary(path, number, '').line}"
    return None


def raised_at(error: BaseException) -> str | None:
    """The line of the kernel, or else of the user's code, that raised."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return getattr(error, "source", None) or users_line(frames)
