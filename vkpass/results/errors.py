"""Every exception that vkpass raises on purpose."""

from typing import Any

from vkpass.results.kinds import Kind


class VkpassError(Exception):
    """The base of the errors below."""


class UsageError(VkpassError, ValueError):
    """The request cannot be carried out as given. The message names the cause."""


class UnsupportedVersion(VkpassError, ImportError):
    """A private torch or Triton name that vkpass needs is missing."""


class VerificationError(VkpassError, AssertionError):
    """A report that is not ok. The text is the readable report."""

    def __init__(self, text: str, report: Any = None) -> None:
        super().__init__(text)
        self.report = report


class Undecidable(VkpassError):
    """Something cannot be run or checked on this machine. The verdict becomes `unknown`."""


class KernelFault(VkpassError):
    """A kernel was stopped before it did something wrong. The verdict is `refuted`."""

    kind: Kind

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(message)
        self.source = source


class OutOfBounds(KernelFault):
    """It was about to access memory outside its tensors."""

    kind = Kind.OUT_OF_BOUNDS


class UndefinedValue(KernelFault):
    """It was about to store a value that Triton leaves undefined, or to act on one."""

    kind = Kind.UNINITIALISED


def brief(error: BaseException) -> str:
    """An exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
