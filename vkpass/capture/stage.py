"""Stages: the points of a compile at which passes can get a model's graphs. Imports no torch."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

from vkpass.results import UsageError

if TYPE_CHECKING:
    from vkpass.capture.capturing import Capture

STAGES = {
    "aten": "vkpass.capture.make_fx:Aten",
    "functional": "vkpass.capture.make_fx:Functional",
    "pre_grad": "vkpass.capture.dynamo:PreGrad",
    "joint": "vkpass.capture.joint:Joint",
    "post_grad": "vkpass.capture.dynamo:PostGrad",
    "given": "vkpass.capture.given:Given",
}
"""The class for each name that users can give. It is imported on first use."""


@dataclass(frozen=True)
class Stage(ABC):
    """One way to get graphs from a model, and what is true of those graphs."""

    name: ClassVar[str]
    before_autograd: ClassVar[bool] = False
    """Autograd differentiates what the passes leave, so a pass can change gradients."""
    restores_strides: ClassVar[bool] = False
    """Code generation gives the outputs their original strides back."""
    uses_dynamo: ClassVar[bool] = False
    """The graphs take the flat inputs that Dynamo chose, and a graph break starts a new one.

    Otherwise there is one forward graph, which is called as the model is.
    """
    trains: ClassVar[bool] = False
    """Passes here are about training, so a parameter that requires a gradient gets one."""
    traces: ClassVar[bool] = True
    """The graphs come from running the model, so any small program can take the model's place."""

    def __str__(self) -> str:
        return self.name

    def prepare(self, capture: "Capture") -> None:  # noqa: B027
        """Do what has to come before tracing."""

    @abstractmethod
    def trace(self, capture: "Capture", cleanup: ExitStack) -> None:
        """Give each graph to `capture.add_graph`, and the whole model to `capture.first_run`.

        `cleanup` is closed when the caller has finished with the capture.
        """


def stage_named(name: "str | Stage") -> Stage:
    if isinstance(name, Stage):
        return name
    if not isinstance(name, str) or name not in STAGES:
        raise UsageError(f"stage should be one of {', '.join(STAGES)}, not {name!r}")
    return resolve_name(STAGES[name])()
