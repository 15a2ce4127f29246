"""What broke, where, and on which input."""

from dataclasses import dataclass, field
from typing import Any

from vkpass.results.serial import LIVE
from vkpass.results.verdict import Verdict, Word


class Kind(Word):
    """Stable names for findings. docs/reference/findings.md explains each."""

    VALUE = "value"
    PRECISION = "precision"
    BITS = "bits"
    SHAPE = "shape"
    DTYPE = "dtype"
    STRIDES = "strides"
    STRUCTURE = "structure"
    MUTATION = "mutation"
    ALIASING = "aliasing"
    NEW_NAN = "new-nan"
    LOST_NAN = "lost-nan"
    RANDOM_STREAM = "random-stream"
    GRADIENT = "gradient"
    EXCEPTION = "exception"
    UNINITIALISED = "uninitialised"
    OUT_OF_BOUNDS = "out-of-bounds"
    SCHEMA = "schema"
    FAKE = "fake"
    PINNED_SIZE = "pinned-size"
    NEW_GUARD = "new-guard"
    STALE_METADATA = "stale-metadata"
    NEAR_OVERFLOW = "near-overflow"
    PASS_RAISED = "pass-raised"
    INVALID_GRAPH = "invalid-graph"
    HANG = "hang"
    PROCESS_DIED = "process-died"
    BASELINE_MISMATCH = "untouched-graph-differs"
    NONDETERMINISM = "nondeterminism"
    LAUNCH_PATH = "launch-path"
    HIDDEN_WRITE = "hidden-write"
    KERNEL_COMPILE = "kernel-compile"
    NOT_CHECKED = "not-checked"
    REGRESSION = "regression"
    INTERNAL = "internal-error"


@dataclass
class Counterexample:
    """One concrete run that shows a difference."""

    trial: str
    """How the inputs were made, such as "given inputs" or "scale 0.001"."""
    seed: int = 0
    described: list[str] = field(default_factory=list)
    """One line for each input: name, dtype, shape and, if few, the values."""
    where: str | None = None
    """The tensor that differs, such as "output 0"."""
    index: list[int] | None = None
    expected: str | None = None
    actual: str | None = None
    error_map: list[list[float]] | None = None
    """That tensor as at most 32 x 64 cells: the error of each, from 0 (none) to 1 (the worst)."""
    program: str | None = None
    """Python source of the program, where it is not the one that the user gave."""
    reproducer: str | None = None
    """The path of a pytest file that shows the finding."""
    inputs: tuple[Any, ...] = field(default=(), repr=False, compare=False, metadata=LIVE)
    """The values themselves, in the order of the graph's placeholders or the call's tensors."""


@dataclass
class Finding:
    kind: Kind
    message: str
    verdict: Verdict | None = Verdict.REFUTED
    """What this makes of its step or report. None for a warning or a waived finding."""
    node: str | None = None
    source: str | None = None
    """The user's line, as "file.py:12: code"."""
    reproduce: str | None = None
    counterexample: Counterexample | None = None
    detail: str | None = None
    """Longer text, such as a traceback."""
    waived: str | None = None
    """The reason that the user gave for waiving it."""

    def __str__(self) -> str:
        from vkpass.results.text import finding_lines

        return "\n".join(finding_lines(self))
