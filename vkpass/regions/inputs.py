"""Real inputs for a graph that has none: a piece of a larger one, or one with no weights."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from vkpass.numeric.harness import Settings
from vkpass.numeric.inputs.inventing import invent_example
from vkpass.values.example import Example


def with_data(
    modules: Sequence[GraphModule], blank: Example, settings: Settings, known: dict[int, Any]
) -> Example:
    return invent_example(modules, blank, settings.seed, settings.declarations, known)
