"""Turning a failed trace into a short error that names the cause."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from vkpass.compat.fakes import FAKE_TENSOR_LOG
from vkpass.compat.inductor import root_cause
from vkpass.ops.origin import frames_in, is_engine_file, users_frame
from vkpass.results import UsageError, VkpassError, brief

_DATA_DEPENDENT = ("GuardOnDataDependent", "DataDependentOutput", "_local_scalar_dense")


@contextmanager
def tracing_errors(stage: str) -> Iterator[None]:
    FAKE_TENSOR_LOG.addFilter(_has_no_traceback)
    try:
        yield
    except Exception as wrapped:
        error = root_cause(wrapped)
        if isinstance(error, VkpassError) or _is_internal(error):
            raise error from None
        raise UsageError(_explain(error, stage)) from wrapped
    finally:
        FAKE_TENSOR_LOG.removeFilter(_has_no_traceback)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Drop torch's log of a failed op, since the exception says the same."""
    return not record.exc_info


def _is_internal(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return False
    # These two call the model. An error shows in their frame if the model has no frame of its own.
    calls_model = frames[-1].name in ("call", "entry")
    return is_engine_file(frames[-1].filename) and not calls_model


def _explain(error: BaseException, stage: str) -> str:
    text = str(error)
    cause = brief(error)
    if type(error).__name__ == "Unsupported":
        explanation = re.search(r"Explanation: (.*)", text)
        cause = f"graph break: {text.strip().splitlines()[0]}"
        cause += f" ({explanation[1]})" if explanation else ""
    elif raised := re.search(r"got (\w+(?:Error|Exception)\(.*)", text):
        cause = raised[1][:300]  # the model's own exception, inside Dynamo's long message
    lines = [f"cannot trace the model to {stage}: {cause}"]
    frames = [*traceback.extract_tb(error.__traceback__)]
    frames += frames_in(text.partition("from user code:")[2])  # Dynamo does not run those frames
    if own := users_frame(frames):
        lines.append(f"  at {own.filename}:{own.lineno}: {own.line}")
    if any(sign in type(error).__name__ + text for sign in _DATA_DEPENDENT):
        lines.append(
            "  Control flow that depends on values is a graph break; "
            "verify takes those at the stages pre_grad and post_grad."
        )
    return "\n".join(lines)
