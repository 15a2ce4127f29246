"""Runs Triton's compiler on a launch. No GPU is needed."""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from vkpass.compat import require
from vkpass.compat.core import KERNEL_WRAP
from vkpass.compat.triton_launches import KernelCall
from vkpass.compat.triton_nodes import default_target, gpu_target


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


@dataclass(frozen=True)
class Build:
    """The compiler's inputs for one launch. Launches that compile to the same code are equal."""

    kernel: Any
    target: Any
    description: str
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
        return cls(call.kernel, target, f"{entries} {call.options}", source, options)

    def intermediate(self) -> Any:
        """The kernel's TTIR, or None if the front end rejects the kernel."""
        ir, backend = require("triton._C.libtriton:ir"), backend_for(self.target)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        parts = backend.get_codegen_implementation(self.options), backend.get_module_map()
        try:
            with gpu_target():
                return self.source.make_ir(self.target, self.options, *parts, context)
        except require("triton.compiler.errors:CompilationError"):
            return None

    def compile(self) -> None:
        """Build the GPU binary. Raises what the compiler raises."""
        with gpu_target():
            triton = require("triton")
            triton.compile(self.source, target=self.target, options=vars(self.options))


def front_end_accepts(call: KernelCall) -> bool:
    return Build.of(call).intermediate() is not None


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
