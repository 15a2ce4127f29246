"""vLLM as a `Framework`. Each function does nothing unless the user has imported vLLM.

The engine loads this module early, so it imports the rest of vkpass only when it needs it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from vkpass.integrations.vllm.registered import REFERENCES

_PASS_MODULE = "vllm.compilation.passes.inductor_pass"
_CONFIGURED_PASS_MODULE = "vllm.compilation.passes.vllm_inductor_pass"
_KERNELS = "_C"
_DEFAULT_TOKENS = 2048

_own_contexts: list[Any] = []
_unfounded: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
"""By pass context, the inputs that a pass has called donated and that the model did not donate."""


def _context() -> Any:
    try:
        return sys.modules[_PASS_MODULE].get_pass_context()
    except (KeyError, AssertionError):
        return None


def current_config() -> Any:
    try:
        return sys.modules["vllm.config"].get_current_vllm_config()
    except (KeyError, AttributeError, AssertionError):
        return None


def token_range(config: Any) -> Any:
    """All the batch sizes that a config allows."""
    kind = getattr(sys.modules.get("vllm.config.utils"), "Range", None)
    tokens = config.scheduler_config.max_num_batched_tokens if config else _DEFAULT_TOKENS
    return kind and kind(1, tokens)


def compile_ranges(config: Any) -> list[Any]:
    """The ranges of batch sizes that vLLM compiles for, or the one that the caller has entered."""
    if context := _context():
        return [context.compile_range]
    return (config and config.compilation_config.get_compile_ranges()) or [token_range(config)]


def pre_grad_pass(config: Any) -> Any:
    """The pass that replaces `maybe_inplace`, which vLLM puts in every compile."""
    module = import_module("vllm.compilation.passes.ir.inplace_functionalization")
    return module.VllmIRInplaceFunctionalizationPass(config)


@contextmanager
def in_range(compile_range: Any) -> Iterator[None]:
    """The caller's pass context, or a fresh one with this range."""
    if _PASS_MODULE not in sys.modules or _context():
        yield
        return
    with sys.modules[_PASS_MODULE].pass_context(compile_range):
        _own_contexts.append(_context())
        try:
            yield
        finally:
            _own_contexts.pop()


@contextmanager
def pass_context(functions: Sequence[Any]) -> Iterator[None]:
    config = current_config()
    with ExitStack() as stack:
        # vLLM ends a range where a fusion stops applying, so the first range has all of them.
        stack.enter_context(in_range(compile_ranges(config)[0]))
        stack.enter_context(_inductor_settings(functions, config))
        yield


def _inductor_settings(functions: Sequence[Any], config: Any) -> AbstractContextManager[Any]:
    if not any(map(is_for_inference, functions)):
        return nullcontext()
    from vkpass.compat import inductor

    settings: dict[str, Any] = {"enable_auto_functionalized_v2": False}  # as vLLM's passes expect
    if config and inductor.config.pre_grad_custom_pass is None:
        hook = pre_grad_pass(config)
        if not any(isinstance(function, type(hook)) for function in functions):
            settings["pre_grad_custom_pass"] = hook
    return inductor.config.patch(settings)


def _claimed(context: Any) -> set[int]:
    return set(getattr(context, "donated_input_ids", ()))


def donations() -> Callable[[Any], frozenset[int]]:
    """A pass can add any input to the pass context, so only `maybe_inplace` vouches for those."""
    if "vllm" not in sys.modules:
        return lambda untouched: frozenset()
    from vkpass.integrations.vllm.contracts import donated_inputs

    context = _context()
    given = _claimed(context) - _unfounded.get(context, set()) if context else set()

    def donated(untouched: Any) -> frozenset[int]:
        found = donated_inputs(untouched).union(given)
        if context:
            _unfounded[context] = _claimed(context) - found
        return found

    return donated


def doubt(before: Any, after: Any) -> Any:
    if "vllm" not in sys.modules:
        return None
    from vkpass.integrations.vllm.cache_order import loosened_write

    return loosened_write(before, after)


def arguments_for(kind: type) -> tuple[Any, ...]:
    base = getattr(sys.modules.get(_CONFIGURED_PASS_MODULE), "VllmInductorPass", None)
    config = current_config()
    return (config,) if base and config and issubclass(kind, base) else ()


def reason_to_skip(function: Any) -> str | None:
    """A pass that the user gives is skipped only for a range that the user chose."""
    context = _context()
    compile_range = None if context in _own_contexts else getattr(context, "compile_range", None)
    applies = getattr(function, "is_applicable_for_range", None)
    if compile_range is None or applies is None or applies(compile_range):
        return None
    return f"the pass does not apply to the compile range {compile_range}"


def reason_it_cannot_run(error: Exception) -> str | None:
    """With no GPU, vLLM loads no compiled op, and its `triton.jit` returns the plain function."""
    if "vllm" in sys.modules and isinstance(error, AttributeError):
        kernels = getattr(sys.modules["torch"].ops, _KERNELS)
        if error.obj is kernels and not hasattr(kernels, "rms_norm"):
            return (
                f"vLLM has not loaded its ops, such as {error.name}; before vLLM is imported, call "
                "vkpass.vllm_on_cpu()"
            )
    has_triton = getattr(sys.modules.get("vllm.triton_utils"), "HAS_TRITON", True)
    if has_triton or not isinstance(error, TypeError):
        return None
    return (
        f"vLLM has replaced Triton by a placeholder, which may be why it raises ({error}); before "
        "vLLM is imported, call vkpass.vllm_on_cpu(), or set CUDA_VISIBLE_DEVICES to the empty "
        "string"
    )


def is_manager(function: Any) -> bool:
    return any(kind.__name__ == "PostGradPassManager" for kind in type(function).__mro__)


def is_for_inference(function: Any) -> bool:
    base = getattr(sys.modules.get(_PASS_MODULE), "InductorPass", None)
    return base is not None and (isinstance(function, base) or is_manager(function))


def pass_classes() -> list[type]:
    """The subclasses of `InductorPass` that define `__call__`."""
    kinds = [sys.modules[_PASS_MODULE].InductorPass] if _PASS_MODULE in sys.modules else []
    for kind in kinds:
        kinds += [child for child in kind.__subclasses__() if child not in kinds]
    return [kind for kind in kinds if "__call__" in vars(kind)]


def reference_for(op: Any) -> Callable[..., Any] | None:
    return (caller_for(op) or REFERENCES[op]) if op in REFERENCES else None


@cache
def caller_for(op: Any) -> Callable[..., Any] | None:
    if "vllm" not in sys.modules or getattr(op, "namespace", None) not in ("vllm", "vllm_ir"):
        return None
    from vkpass.integrations.vllm.contracts import caller

    return caller(op)
