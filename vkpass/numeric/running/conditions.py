"""The conditions of one run, and its outcome."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from vkpass.numeric.running.indices import IntegerRoles
from vkpass.numeric.running.poison import POISONS
from vkpass.numeric.running.thresholds import InputUses
from vkpass.results import Finding, Results

FLOAT64, FLOAT32, NATIVE = range(3)
"""The precision at which an op takes part in a float64 run."""


@dataclass(frozen=True)
class Conditions:
    seed: int = 0
    poison: int = POISONS[0]
    audit: bool = False
    """Check each custom op against its schema and fake, and record how the inputs are used."""
    widened_from: "Outcome | None" = None
    """If set, run in float64. This is the native run, whose dtypes an op may fall back on."""
    round_constants: bool = False
    """In float64, round what depends on no input to its native dtype."""
    shared: frozenset[int] = frozenset()
    """The inputs that a native run gets without a copy, because nothing writes to them."""

    @property
    def wide(self) -> bool:
        return self.widened_from is not None


@dataclass
class Outcome:
    inputs: list[Any]
    """The run's copies of the inputs, with whatever it wrote to them."""
    outputs: Results = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    written_constants: set[str] = field(default_factory=set)
    stored: dict[str, Any] = field(default_factory=dict)
    """The tensors that it put into variables and containers outside its inputs, by path."""
    generator_states: list[bytes] = field(default_factory=list)
    """The final states of the generators that it drew from, other than the global ones."""
    restore_addresses: Callable[[Any], Any] = lambda value: value
    """Maps addresses in this run's inputs back to the originals, so that two runs compare equal."""
    drew_random: bool = False
    random_state: list[Any] = field(default_factory=list)
    stateful_calls: list[tuple[Any, list[Any]]] = field(default_factory=list)
    error: Exception | None = None
    node: Node | None = None
    """The node that was running last."""
    audit: dict[tuple[str, str], Finding] = field(default_factory=dict)
    """The ops that broke their schema or fake, by kind of finding and name of op."""
    stale: dict[str, str] = field(default_factory=dict)
    """The nodes whose `meta["val"]` is wrong, and how."""
    dtypes: dict[Any, list[list[Any]]] = field(default_factory=dict)
    """For each op, the dtypes of the tensors in each of its calls."""
    narrowed: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The calls of a float64 run that were made at less than float64."""
    launched: bool = False
    """True if it launched a Triton kernel."""
    opaque: set[str] = field(default_factory=set)
    """The custom ops and kernels that ran."""
    referenced: set[str] = field(default_factory=set)
    """The ops that were replaced by their reference implementations."""
    integers: IntegerRoles = field(default_factory=IntegerRoles)
    uses: InputUses = field(default_factory=InputUses)
