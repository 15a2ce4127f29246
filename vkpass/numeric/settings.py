"""How two programs are compared: what counts as a difference, and how much work is spent."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from vkpass.numeric.comparing.criteria import BITS, Criterion
from vkpass.numeric.comparing.error_bound import ErrorBound
from vkpass.numeric.comparing.float64 import FLOAT64_METHOD
from vkpass.numeric.inputs.recipes import ALL_TRIALS, TrialKind
from vkpass.ops.declarations import Declarations
from vkpass.options import Options
from vkpass.results import Kind, Label


@dataclass(frozen=True, kw_only=True)
class Contract:
    """What counts as a difference. The place where a graph runs decides this, not the user."""

    ignore: Collection[Kind] = ()
    """Harmless kinds of difference. With `RANDOM_STREAM`, a program that draws random numbers
    does not have its values compared, and a warning says so."""
    internal_outputs: Collection[Label] = ()
    """Outputs that only a backward graph reads. Their aliasing does not count."""
    gradients: bool = False
    """Gradients count too, because autograd has not been through the graph yet."""
    guards_are_checked: bool = False
    """Dynamo checks a guard that a pass adds, so sizes that break the guard do not count."""
    new_guards: Sequence[Any] = ()
    """Guards that the candidate added and that nothing checks. Sizes that break them run first."""
    inconclusive: Mapping[Kind, str] = field(default_factory=dict)
    """Kinds of difference that make a step `unknown` and do not refute it, each with the reason."""
    is_restored: Callable[[Kind, Label | None], bool] | None = None
    """Whether the rest of the compile undoes a change to the strides or aliasing of an output."""
    may_pad: bool = False
    """A result may get gaps between its rows, as Inductor pads matrices on purpose."""
    may_be_empty: bool = False
    """Empty results are accepted, because the caller compares values elsewhere."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How much work a comparison may take. The default sets no limit."""

    trials: Collection[TrialKind] = ALL_TRIALS
    proofs: bool = True
    """Without proofs, every change runs every trial."""
    whole_nodes: float = inf
    """A graph with more nodes gets the trials region by region, and one run as a whole."""
    input_bytes: float = inf
    """Larger inputs are not copied for each trial. They are screened: each side runs once."""
    tensor_bytes: float = inf
    """A graph that computes a larger tensor is screened too."""
    confirm_bytes: float = inf
    """If screening finds a difference, inputs up to this size get a full comparison."""
    region_elements: float = inf
    """A larger region is left to the run of the whole graph."""
    screen_inductor_first: bool = False
    """If screening finds no difference, one of Inductor's own steps needs no further check."""


@dataclass(frozen=True)
class Settings:
    """Everything that a comparison is told besides the two programs and their inputs."""

    options: Options = field(default_factory=Options)
    contract: Contract = field(default_factory=Contract)
    budget: Budget = field(default_factory=Budget)

    @property
    def seed(self) -> int:
        return self.options.seed

    @property
    def exact(self) -> bool:
        return self.options.exact

    @property
    def lossy(self) -> bool:
        return self.options.max_error is not None

    @property
    def declarations(self) -> Declarations:
        return self.options.declarations

    @property
    def criterion(self) -> Criterion:
        if self.options.max_error is not None:
            return ErrorBound(self.options.max_error)
        return BITS if self.options.exact else FLOAT64_METHOD

    def with_options(self, **changes: Any) -> "Settings":
        return replace(self, options=replace(self.options, **changes))

    def with_contract(self, **changes: Any) -> "Settings":
        return replace(self, contract=replace(self.contract, **changes))

    def with_trials(self, trials: Collection[TrialKind]) -> "Settings":
        return replace(self, budget=replace(self.budget, trials=trials))

    def ignoring(self, *kinds: Kind) -> "Settings":
        return self.with_contract(ignore=(*self.contract.ignore, *kinds))
