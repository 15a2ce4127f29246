"""What the user chose for one check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from vkpass.capture.calling import NamedPass
from vkpass.capture.invocation import differentiable
from vkpass.capture.stage import Stage, stage_named
from vkpass.ops.declarations import Declarations
from vkpass.ops.framework import FRAMEWORK
from vkpass.results import UsageError
from vkpass.values.reachable import Reach
from vkpass.values.seeds import check_seed


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that the checks share."""

    stage: Stage = field(default_factory=lambda: stage_named("aten"))
    dynamic: bool = False
    backward: bool = False
    exact: bool = False
    require_proof: bool = False
    max_error: float | None = None
    """For a lossy pass, the relative L2 error that each result may have."""
    seed: int = 0
    declarations: Declarations = field(default_factory=Declarations)

    @classmethod
    def checked(
        cls,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        model: Any = None,
        passes: Sequence[NamedPass] = (),
        stage: str | Stage | None = None,
        dynamic: bool = False,
        backward: bool | None = None,
        exact: bool = False,
        require_proof: bool = False,
        max_error: float | None = None,
        seed: int = 0,
        **declared: Any,
    ) -> "Options":
        """Build from the keywords of a public call. Raises `UsageError` for a bad one.

        A pass that runs before autograd can change gradients. So there, `backward` defaults to
        whether any of the model's arguments requires a gradient. At `joint`, weights count too.
        A pass of a framework that never computes gradients need not keep them.
        """
        check_seed(seed)
        _check_max_error(max_error, exact)
        if stage is None:
            stage = "given" if isinstance(model, torch.export.ExportedProgram) else "aten"
        declarations, stage = Declarations.checked(**declared), stage_named(stage)
        if backward is None and any(FRAMEWORK.is_for_inference(each.function) for each in passes):
            backward = False
        elif backward is None:
            counted = (args, kwargs, model if stage.trains else None)
            backward = (stage.before_autograd or stage.trains) and _require_gradients(counted)
        return cls(
            stage=stage,
            dynamic=dynamic,
            backward=backward,
            exact=exact,
            require_proof=require_proof,
            max_error=max_error,
            seed=seed,
            declarations=declarations,
        )

    def declaring(self, **changes: Any) -> "Options":
        """A copy with some of the declarations replaced."""
        return replace(self, declarations=replace(self.declarations, **changes))

    def keywords(self) -> dict[str, Any]:
        """The keywords of `verify` that give these options."""
        keywords = vars(self) | vars(self.declarations) | {"stage": self.stage.name}
        del keywords["declarations"]
        return keywords

    def shown(self) -> dict[str, str]:
        """The stage and the flags that are set, for `Report.options`."""
        switches = "dynamic", "backward", "exact", "require_proof"
        flags = (name for name in switches if getattr(self, name))
        bound = {} if self.max_error is None else {"max_error": str(self.max_error)}
        return {"stage": self.stage.name, **dict.fromkeys(flags, "True"), **bound}


def _check_max_error(max_error: Any, exact: bool) -> None:
    if max_error is None:
        return
    if isinstance(max_error, bool) or not isinstance(max_error, int | float):
        raise UsageError(f"max_error should be a number, such as 0.01, not {max_error!r}")
    if not 0 < max_error < 1:  # A program that returns zeros has an error of 1.
        raise UsageError(f"max_error is a relative error above 0 and below 1, not {max_error!r}")
    if exact:
        raise UsageError("exact=True allows no error, so it cannot go with max_error")


def _require_gradients(values: Any) -> bool:
    arguments = Reach.of({"": values}).tensors.values()
    return torch.is_grad_enabled() and bool(differentiable(arguments))
