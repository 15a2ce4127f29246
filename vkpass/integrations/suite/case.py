"""One check of one model, as plain data. A suite file and the command line both make these."""

import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vkpass.integrations.specs import check_spec
from vkpass.results import UsageError

DEFAULT_TIMEOUT = 600.0
COLLECTIONS = ("inductor", "vllm")
"""An audit may name one of these as its only pass."""

_CALL_OPTIONS = ("seed", "kwargs", "backward")
_GRAPH_OPTIONS = (
    *_CALL_OPTIONS,
    *("dynamic", "exact"),
    *("donated", "domains", "stateful", "state", "references", "waive"),
    *("present", "absent", "count"),
)
_PASS_OPTIONS = (*_GRAPH_OPTIONS, "stage", "allow_unchanged", "reproducers")
_RANK_OPTIONS = ("world_size", "replicated", "per_rank", "stage", "allow_unchanged")


def normal_name(name: str) -> str:
    """Normalise accents, so that a name matches its baseline however an editor encodes it."""
    return unicodedata.normalize("NFC", name)


@dataclass(frozen=True)
class Check:
    function: str
    """The name of the function in `vkpass` that runs the check."""
    options: tuple[str, ...]
    takes_passes: bool = False
    role: str = "model"
    """What a case's `model` key names: a model, a comparison, a pair, a config, or nothing."""
    sides: tuple[str, ...] = ()
    """For a check of two programs, the names of the two."""


CHECKS = {
    "verify": Check("verify", (*_PASS_OPTIONS, "require_proof", "max_error"), takes_passes=True),
    "ranks": Check(
        "verify_ranks",
        (*_GRAPH_OPTIONS, *_RANK_OPTIONS, "require_proof", "max_error"),
        takes_passes=True,
    ),
    "fuzz": Check("fuzz", (*_PASS_OPTIONS, "programs", "seconds"), takes_passes=True),
    "audit": Check(
        "audit",
        (
            *("only", "programs", "seconds", "baseline", "reproducers", "seed", "dynamic", "exact"),
            *("require_proof", "stateful", "state", "references", "waive"),
        ),
        takes_passes=True,
        role="",
    ),
    "vllm": Check(
        "verify_vllm",
        (
            *("weights", "seed", "exact", "require_proof", "stateful", "references", "waive"),
            *("present", "absent", "count", "allow_unchanged"),
        ),
        takes_passes=True,
        role="config",
    ),
    "memory": Check("check_memory", (*_CALL_OPTIONS, "out_arguments")),
    "triton": Check("check_triton", _CALL_OPTIONS),
    "determinism": Check("check_determinism", _CALL_OPTIONS),
    "compare": Check(
        "compare",
        (*_CALL_OPTIONS, "exact", "max_error", "state", "sweep"),
        role="comparison",
        sides=("reference", "candidate"),
    ),
    "rewrite": Check(
        "verify_rewrite",
        (*_GRAPH_OPTIONS, "require_proof", "max_error"),
        role="pair",
        sides=("before", "after"),
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    folder: Path
    """The folder that the paths in its specs are relative to."""
    check: str = "verify"
    passes: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """The options that were given for the check. The check itself holds the defaults."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Keywords for the model function."""
    inductor: dict[str, Any] = field(default_factory=dict)
    vllm: dict[str, Any] | None = None
    """The keywords of `vllm_context`, if the case runs under vLLM."""
    timeout: float = DEFAULT_TIMEOUT
    known_failure: str | None = None
    group: str = ""
    """The name in the suite file, which all the cases of one matrix share."""

    def check_specs(self) -> None:
        """Refuse a missing file or an unknown name before anything slow starts."""
        if (role := CHECKS[self.check].role) == "config":
            if not (self.folder / self.model).exists():
                raise UsageError(f"no such file or folder: {self.model} (looked in {self.folder})")
        elif role:
            check_spec(self.model, role, self.folder)
        for spec in () if self.collection else self.passes:
            check_spec(spec, "pass", self.folder)
        for spec in self.options.get("references", {}).values():
            check_spec(spec, "reference", self.folder)
        for spec in self.options.get("state", ()):
            check_spec(spec, "state", self.folder)

    @property
    def collection(self) -> str | None:
        is_named = self.check == "audit" and len(self.passes) == 1 and self.passes[0] in COLLECTIONS
        return self.passes[0] if is_named else None

    @property
    def files(self) -> list[Path]:
        """The user's files that the case names."""
        places = (spec.rpartition(":")[0] or spec for spec in (self.model, *self.passes))
        return [self.folder / place for place in places if place.endswith((".py", ".pt2", ".json"))]

    def overridden(self, device: str | None = None, **options: Any) -> "Case":
        """A copy that runs on `device`, with each of `options` that is set and applies to it."""
        taken = CHECKS[self.check].options
        given = {key: value for key, value in options.items() if key in taken and value is not None}
        arguments = {**self.arguments, "device": device} if device else self.arguments
        return replace(self, options={**self.options, **given}, arguments=arguments)
