"""`torch.compile(backend="vkpass")`: Inductor, with a verdict on each pass."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from vkpass.compat import pipeline
from vkpass.options import Options
from vkpass.results import Report, Verdict
from vkpass.watching import Watcher


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Print each graph's verdicts to stderr at its first call. Warn of refuted or unknown steps."""
    inductor = pipeline.inductor_backend(mode, options)
    with Watcher(Options(), on_steps=_announce).borrowed():
        return inductor(module, inputs)


def _announce(report: Report) -> None:
    print(f"vkpass {report}", file=sys.stderr)
    for verdict, verb in ((Verdict.REFUTED, "refuted"), (Verdict.UNKNOWN, "could not check")):
        if names := [step.name for step in report.steps if step.verdict == verdict]:
            message = f"vkpass {verb} {', '.join(names)}; the report is on stderr"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
