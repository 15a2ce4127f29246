"""Values that name a result of a run, and a node of a graph. Each prints as users read it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Role(Enum):
    """What a labelled value is to the call."""

    OUTPUT = auto()
    NODE = auto()
    """An output of a subgraph. The user has never seen the subgraph, so it is named by its node."""
    GRADIENT = auto()
    INPUT = auto()
    """An input, as something that an output may alias."""
    UPDATED = auto()
    """An input, or something that an input holds, as the call left it."""
    STORAGE = auto()
    STORED = auto()
    CONSTANT = auto()
    STATE = auto()
    STATEFUL_ARGUMENT = auto()
    CALL = auto()
    """The call as a whole, as when only one of two runs raises."""


_TEXTS = {
    Role.OUTPUT: "{path}",
    Role.NODE: "{path}",
    Role.GRADIENT: "gradient of {path}",
    Role.INPUT: "input {path}",
    Role.UPDATED: "{path} after the call",
    Role.STORAGE: "the storage of {path} after the call",
    Role.STORED: "the tensor stored as {path} after the call",
    Role.CONSTANT: "constant {path} after the call",
    Role.STATE: "the state {path} after the call",
    Role.STATEFUL_ARGUMENT: "argument {index} of stateful call {path}",
    Role.CALL: "the call",
}
_SIDE_EFFECTS = (Role.UPDATED, Role.STORAGE, Role.STORED, Role.CONSTANT, Role.STATE)


@dataclass(frozen=True)
class Label:
    """The key of one value that a run leaves behind."""

    role: Role
    path: str = ""
    """How Python code would reach the value, such as "output[0]" or "self.cache"."""
    index: int | None = None
    """Its position among the outputs of a subgraph, or among the arguments of a stateful call."""
    first_call: bool = False
    """The value comes from the first of two calls, and was read after the second."""

    @classmethod
    def output(cls, position: int) -> "Label":
        return cls(Role.OUTPUT, f"output[{position}]")

    @property
    def output_position(self) -> int | None:
        """For a value in a returned tuple or list, the position of the item that holds it."""
        key = self.path.partition("]")[0].removeprefix("output[")
        return int(key) if self.role is Role.OUTPUT and key.isdigit() else None

    @property
    def is_side_effect(self) -> bool:
        return self.role in _SIDE_EFFECTS and not self.first_call

    def __str__(self) -> str:
        text = _TEXTS[self.role].format(path=self.path, index=self.index)
        return f"{text} of the first call" if self.first_call else text


Results = dict[Label, Any]


@dataclass(frozen=True)
class Place:
    """A node, and the path of the module that it came from."""

    node: str
    module: str | None = None

    def __str__(self) -> str:
        return f"{self.node} in {self.module}" if self.module else self.node
