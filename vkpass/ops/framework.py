"""What the engine asks of a library that runs passes and ops in its own way. Imports no torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Protocol, cast


class Framework(Protocol):
    def pass_context(self, functions: Sequence[Any]) -> AbstractContextManager[Any]:
        """The context in which it would compile a model for these passes."""

    def arguments_for(self, kind: type) -> tuple[Any, ...]:
        """The arguments with which it would build a pass of this class."""

    def reason_to_skip(self, function: Any) -> str | None:
        """Why it would not run this pass, if it would not."""

    def reason_it_cannot_run(self, error: Exception) -> str | None:
        """What to change, if the library's own set-up on this machine explains the error."""

    def donations(self) -> Callable[[Any], frozenset[int]]:
        """Call it before a graph's passes, and its result after them with the untouched module.

        That gives the inputs which the passes may overwrite.
        """

    def doubt(self, before: Any, after: Any) -> Any:
        """A finding, if the change breaks one of its rules in a way that no run can show."""

    def is_manager(self, function: Any) -> bool:
        """True for a pass that runs a list of other passes."""

    def is_for_inference(self, function: Any) -> bool:
        """True for a pass that need not keep gradients."""

    def pass_classes(self) -> list[type]:
        """The classes whose `__call__` runs one of its passes."""

    def reference_for(self, op: Any) -> Callable[..., Any] | None:
        """A function that stands in for a kernel that cannot run here."""

    def caller_for(self, op: Any) -> Callable[..., Any] | None:
        """A function that calls the op's own kernel, if a plain call would not be a fair test."""


FRAMEWORK = cast(Framework, import_module("vkpass.integrations.vllm.framework"))
"""vLLM, which does nothing unless the user has imported it."""
