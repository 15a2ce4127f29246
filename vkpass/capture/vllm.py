"""vLLM as a `Framework`. Each function does nothing unless the user has imported vLLM."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_PASS_MODULE = "vllm.compilation.passes.inductor_pass"


def _context() -> Any:
    try:
        return sys.modules[_PASS_MODULE].get_pass_context()
    except (KeyError, AssertionError):
        return None


def pass_context(compile_range: Any = None) -> AbstractContextManager[Any]:
    """The caller's pass context, or a fresh one."""
    if _PASS_MODULE not in sys.modules or _context():
        return nullcontext()
    return sys.modules[_PASS_MODULE].pass_context(compile_range)


def donated_positions() -> frozenset[int]:
    return frozenset(getattr(_context(), "donated_input_ids", ()))


def reason_to_skip(function: Any) -> str | None:
    compile_range = getattr(_context(), "compile_range", None)
    applies = getattr(function, "is_applicable_for_range", None)
    if compile_range is None or applies is None or applies(compile_range):
        return None
    return f"the pass does not apply to the compile range {compile_range}"


def is_manager(function: Any) -> bool:
    return any(kind.__name__ == "PostGradPassManager" for kind in type(function).__mro__)


def pass_classes() -> list[type]:
    """The subclasses of `InductorPass` that define `__call__`."""
    kinds = [sys.modules[_PASS_MODULE].InductorPass] if _PASS_MODULE in sys.modules else []
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child not in kinds]
    return [kind for kind in kinds if "__call__" in vars(kind)]


def current_settings() -> tuple[dict[str, Any], Any]:
    """The Inductor settings and the compile range of vLLM's current config, if there is one."""
    try:
        config = sys.modules["vllm.config"].get_current_vllm_config()
        settings = dict(config.compilation_config.inductor_compile_config)
        tokens = config.scheduler_config.max_num_batched_tokens
        return settings, sys.modules["vllm.config.utils"].Range(1, tokens)
    except (KeyError, AttributeError, AssertionError):
        return {}, None
