"""Small helpers that all the checks of plain functions use."""

import traceback
from collections.abc import Iterable
from types import FrameType

import torch

from vkpass.capture import invocation
from vkpass.compat.core import has_internal_overlap
from vkpass.ops.origin import describe_frame, is_users_file

NOTHING_COMPARED = "nothing was compared: there is no result, and no tensor among the arguments"


def device_label(devices: Iterable[torch.device], *, interpreted: bool) -> str:
    """Where a step ran."""
    kind = next((device.type for device in devices if device.type != "cpu"), "cpu")
    return kind + ", Triton interpreted" * interpreted


def leaf_behind(copy: torch.Tensor) -> torch.Tensor:
    """Make `copy` a non-leaf, so that it may be written in place. Returns the leaf behind it."""
    if has_internal_overlap(copy):  # nothing can write to it anyway
        return copy.requires_grad_()
    leaf = copy.requires_grad_(False).clone().requires_grad_()
    with torch.enable_grad():
        copy.copy_(leaf)
    return leaf


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The innermost line of the checked function. `frames` starts with the innermost frame."""
    for frame, number in frames:
        if frame.f_globals.get("__name__") == invocation.__name__:  # the rest is the caller's
            break
        if is_users_file(path := frame.f_code.co_filename):
            return describe_frame(traceback.FrameSummary(path, number, ""))
    return None


def raised_at(error: BaseException) -> str | None:
    """The line of the kernel, or else of the user's code, that raised."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return getattr(error, "source", None) or users_line(frames)
