"""Runs Triton's compiler on a launch. No GPU is needed."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from vkpass.compat import require
from vkpass.compat.core import KERNEL_WRAP
from vkpass.compat.triton_launches import KernelCall
from vkpass.compat.triton_nodes import default_target, frozen, gpu_target


@cache
def backend_for(target: Any) -> Any:
    return require("triton.compiler.compiler:make_backend")(target)


@cache
def _option_names(target: Any) -> frozenset[str]:
    return frozenset(vars(backend_for(target).parse_options({})))


@lru_cache(maxsize=512)
def _binder(kernel: Any, target: Any) -> Any:
    create = require("triton.runtime.jit:create_function_from_signature")
    return create(kernel.signature, kernel.params, backend_for(target))


def specialisation(call: KernelCall, target: Any) -> list[tuple[Any, Any]]:
    """Each argument's type, such as "*bf16" or "constexpr", with its alignment or its value."""
    for name in sorted(call.options.keys() - _option_names(target)):
        raise TypeError(f"kernel {call.name} got an unexpected keyword argument {name!r}")
    return _binder(call.kernel, target)(**call.arguments)[1]


def runtime_arguments(call: KernelCall) -> Hashable:
    """A key for the arguments that are not compiled into the IR."""
    return frozen([call.arguments[p.name] for p in call.kernel.params if not p.is_constexpr])


@dataclass(frozen=True)
class Build:
    """The compiler's inputs for one launch. Launches that compile to the same code are equal."""

    kernel: Any
    target: Any
    description: Hashable
    source: Any = field(compare=False)
    options: Any = field(compare=False)

    @classmethod
    def of(cls, call: KernelCall) -> "Build":
        driver = require("triton.runtime.driver:driver")
        target = default_target() if call.interpreted else driver.active.get_current_target()
        entries = specialisation(call, target)
        options, *parts = call.kernel._pack_args(
            backend_for(target), call.options, call.arguments, entries, call.options
        )
        source = require("triton.compiler.compiler:ASTSource")(call.kernel, *parts)
        return cls(call.kernel, target, frozen([entries, call.options]), source, options)

    def intermediate(self) -> Any:
        """The kernel's TTIR, or None if the front end rejects the kernel."""
        try:
            return _front_end(self.source, self.target, self.options)
        except require("triton.compiler.errors:CompilationError"):
            return None

    def compile(self) -> None:
        """Build the GPU binary. Raises what the compiler raises."""
        with gpu_target():
            triton = require("triton")
            triton.compile(self.source, target=self.target, options=vars(self.options))


def _front_end(source: Any, target: Any, options: Any) -> Any:
    ir, backend = require("triton._C.libtriton:ir"), backend_for(target)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    parts = backend.get_codegen_implementation(options), backend.get_module_map()
    with gpu_target(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are for the compile that the user asks for.
        return source.make_ir(target, options, *parts, context)


@dataclass(frozen=True)
class KernelIR:
    """All that decides what a kernel computes on a CPU."""

    text: str
    """The TTIR before any pass, in MLIR's generic form."""
    flushes_subnormals: bool


def kernel_ir(call: KernelCall) -> KernelIR:
    """The IR of a launch on a CPU. Raises what the front end raises."""
    kernel, target = call.kernel, default_target()
    entries = specialisation(call, target)
    debug = bool(call.options.get("debug", kernel.debug) or _knobs().runtime.debug)
    # Outside debug mode, the checks for overflow are dead code.
    sanitize = debug and call.options.get("sanitize_overflow", True)
    given = {**call.options, "debug": debug, "sanitize_overflow": sanitize}
    options = _parsed_options(_Keyed(frozen(given), given))
    key = kernel.cache_key, frozen([_without_hints(*entry) for entry in entries])
    values = [scope.get(name) for (name, _), (_, scope) in kernel.used_global_vals.items()]
    # The key holds the ids of some objects, so keep them alive.
    known = _texts(kernel, _Keyed((key, frozen(values)), (entries, values)))
    text = next((text for watched, text in known if watched.agree_with(options)), None)
    if text is None:
        _, *parts, _ = kernel._pack_args(backend_for(target), given, call.arguments, entries, given)
        source = require("triton.compiler.compiler:ASTSource")(kernel, *parts)
        text = _generic_form(_front_end(source, target, watched := _WatchedOptions(options)))
        known.append((watched, text))
    return KernelIR(text, getattr(options, "enable_reflect_ftz", True))


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    value: Any = field(compare=False)


@cache
def _knobs() -> Any:
    return require("triton:knobs")


@lru_cache(maxsize=512)
def _parsed_options(given: _Keyed) -> Any:
    return backend_for(default_target()).parse_options(given.value)


@lru_cache(maxsize=2048)
def _texts(kernel: Any, special: _Keyed) -> list[tuple["_WatchedOptions", str]]:
    """The IR made so far for one specialisation, each with the options that it depends on."""
    return []


def _without_hints(kind: Any, detail: Any) -> Any:
    """An argument's type, and its value if it is a constant. Only passes read alignments."""
    if isinstance(kind, tuple):
        members = [_without_hints(*member) for member in zip(kind, detail, strict=True)]
        return getattr(kind, "_fields", None), members
    return (kind, detail) if kind == "constexpr" else kind


class _WatchedOptions:
    """Records the options that the front end reads. Few kernels ask for `num_warps` and such."""

    def __init__(self, options: Any) -> None:
        self._options, self._read = options, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        self._read[name] = value = getattr(self._options, name)
        return value

    def agree_with(self, options: Any) -> bool:
        return all(getattr(options, name) == value for name, value in self._read.items())


def _generic_form(module: Any) -> str:
    """The bindings cannot ask for this form, but MLIR falls back on it for an invalid module."""
    builder = require("triton._C.libtriton:ir").builder(module.context)
    kind = builder.get_function_ty([], [])
    empty = builder.get_or_insert_function(module, "vkpass.empty", kind, "private", False)
    module.push_back(empty)
    empty.add_entry_block()
    return str(module)


@cache
def is_tritons_own(file: str) -> bool:
    return Path(file).is_relative_to(Path(require("triton").__file__).parent)


def error_source(kernel: Any, error: BaseException) -> str | None:
    """The line of `kernel` that a compiler error points at."""
    line = getattr(getattr(error, "node", None), "lineno", None)
    return kernel_line(kernel, line) if line and getattr(error, "src", None) == kernel.src else None


def kernel_line(kernel: Any, line: int) -> str:
    """A line of a kernel, counted from its `def`, as "file.py:12: code"."""
    lines = kernel.src.splitlines()
    number = kernel.starting_line_number + len(kernel.raw_src) - len(lines) + line - 1
    return f"{Path(kernel.fn.__code__.co_filename).name}:{number}: {lines[line - 1].strip()}"


def ir_functions(module: Any) -> dict[str, Any]:
    """For each function of a module of Triton IR, the ops that produce each of its values."""
    return require(f"{KERNEL_WRAP}:ttir_to_functions")(module)


def is_parameter(value: Any) -> bool:
    return isinstance(value, require(f"{KERNEL_WRAP}:Param"))
