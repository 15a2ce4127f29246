"""The context that vLLM's passes expect. vLLM is optional, and is never imported from here."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_PASS_MODULE = "vllm.compilation.passes.inductor_pass"


def _context() -> Any:
    try:
        return sys.modules[_PASS_MODULE].get_pass_context()
    except (KeyError, AssertionError):
        return None


def pass_context() -> AbstractContextManager[Any]:
    """The caller's pass context, or a fresh one with no compile range."""
    if _PASS_MODULE not in sys.modules or _context():
        return nullcontext()
    return sys.modules[_PASS_MODULE].pass_context(None)


def donated_positions() -> frozenset[int]:
    """The graph inputs that a pre-grad pass has allowed later passes to overwrite."""
    return frozenset(getattr(_context(), "donated_input_ids", ()))


def reason_to_skip(function: Any) -> str | None:
    compile_range = getattr(_context(), "compile_range", None)
    applies = getattr(function, "is_applicable_for_range", None)
    if compile_range is None or applies is None or applies(compile_range):
        return None
    return f"the pass does not apply to the compile range {compile_range}"
