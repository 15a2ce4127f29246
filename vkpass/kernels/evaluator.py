"""Run a kernel on a CPU with Triton's own front end, which executes where it would emit IR.

Triton's stock interpreter runs the kernel as Python. There, float arguments are doubles, loop
variables are unbounded and `a and b` is `b`. The front end has the compiler's rules for all these.
"""

import ast
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

import numpy as np

from vkpass.compat import patched, require
from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.triton_compiler import (
    backend_for,
    front_end_accepts,
    kernel_line,
    specialisation,
)
from vkpass.compat.triton_launches import KernelCall
from vkpass.compat.triton_nodes import default_target, is_rejected_config
from vkpass.kernels.builder import Builder, FailedAssertion, Handle, Memory, rounded, tl
from vkpass.kernels.reductions import BlockCondition, Semantic
from vkpass.results import OutOfBounds, Undecidable, brief

_Generator = require("triton.compiler.code_generator:CodeGenerator")
_JITFunction = require("triton.runtime.jit:JITFunction")
_CompilationError = require("triton.compiler.errors:CompilationError")
_Value = require("triton.language.core:base_value")
_TRITON = str(Path(require("triton").__file__).parent)
_RETURNS_CONSTANTS = hasattr(_Generator, "decide_return_type")  # from Triton 3.7

MOST_ITERATIONS = 1 << 20
MOST_WHILE_ITERATIONS = 1 << 14

_one_at_a_time = RLock()


class KernelError(RuntimeError):
    """The kernel raised, as it would when compiled for a GPU."""

    def __init__(self, message: str, source: str | None) -> None:
        super().__init__(message)
        self.source = source


class _Return(Exception):
    pass


def interpret(call: KernelCall, memory: Memory, programs: Iterable[tuple[int, ...]]) -> None:
    """Run these programs of the grid, one after the other."""
    if call.kernel.is_gluon():
        raise Undecidable(f"the interpreter cannot run the Gluon kernel {call.name}")
    debug = bool(call.options.get("debug", call.kernel.debug))
    builder = Builder(memory, _module_map(), debug=debug)
    builder.set_grid_dim(*call.grid)
    evaluator = _Evaluator(Semantic(builder))
    if byte_for := call.undefined_lanes:
        builder.undefined_byte = lambda: byte_for(evaluator.source_line() or call.name)
    with _one_at_a_time, no_dispatch_modes(), _quietly(), _types_stay_types():
        kinds = [kind for kind, _ in specialisation(call, default_target())]
        arguments = [
            _argument(evaluator.semantic, name, value, kind)
            for (name, value), kind in zip(call.arguments.items(), kinds, strict=True)
        ]
        for program in programs:
            builder.set_grid_idx(*program)
            try:
                evaluator.call_JitFunction(call.kernel, arguments, {})
            except Exception as error:
                raise _located(error, call, program, evaluator.source_line()) from error


def _located(
    error: BaseException, call: KernelCall, program: tuple[int, ...], source: str | None
) -> BaseException:
    while type(error) is _CompilationError and error.__cause__ is not None:
        error = error.__cause__
    if is_rejected_config(error):
        return error
    if isinstance(error, OutOfBounds):
        return OutOfBounds(f"kernel {call.name}, program {program}, {error}", source)
    if isinstance(error, Undecidable):
        return Undecidable(f"kernel {call.name} needs a GPU: {error} ({source})")
    reason = getattr(error, "error_message", None) or brief(error)
    if not isinstance(error, FailedAssertion) and front_end_accepts(call):
        return Undecidable(
            f"kernel {call.name} compiles, but the interpreter raised {reason} ({source})"
        )
    return KernelError(f"kernel {call.name} raised {reason} ({source})", source)


@cache
def _module_map() -> dict[str, ModuleType]:
    return backend_for(default_target()).get_module_map()


@contextmanager
def _quietly() -> Iterator[None]:
    """Overflow is normal in a kernel, and the compiler's warnings would repeat in each program."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _types_stay_types() -> Iterator[None]:
    """IR types have no signedness, and the builder needs it."""
    original = tl.dtype.to_ir

    def to_ir(dtype: Any, builder: Any) -> Any:
        return dtype if isinstance(builder, Builder) else original(dtype, builder)

    with patched(tl.dtype, "to_ir", to_ir):
        yield


def _argument(semantic: Any, name: str, value: Any, kind: Any) -> Any:
    """A launch argument as the kernel sees it. `kind` is Triton's name for its type."""
    if isinstance(kind, tuple):
        members = enumerate(zip(value, kind, strict=True))
        values = [_argument(semantic, f"{name}[{i}]", *member) for i, member in members]
        fields = getattr(value, "_fields", None)
        return tl.tuple(values, tl.tuple_type([v.type for v in values], fields))
    if kind == "constexpr":
        return _constant(value)
    if kind.startswith("tensordesc"):
        element = kind.partition("<")[2].partition("[")[0]
        return semantic.make_tensor_descriptor(
            _argument(semantic, name, value.base, f"*{element}"),
            [semantic.to_tensor(size) for size in value.shape],
            [tl.constexpr(stride) for stride in value.strides],
            [tl.constexpr(size) for size in value.block_shape],
            value.padding,
        )
    dtype = tl.str_to_ty(kind, None)
    if dtype.is_ptr():
        memory = semantic.builder.memory
        if isinstance(value, int):
            return tl.tensor(Handle(memory.pointers_from(np.array([value], "u8")), dtype), dtype)
        return tl.tensor(Handle(np.array([memory.pointer_to(name)], np.uint64), dtype), dtype)
    return tl.tensor(rounded(np.array([value]), dtype), dtype)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        values = [_constant(item) for item in value]
        fields = getattr(value, "_fields", None)
        return tl.tuple(values, tl.tuple_type([v.type for v in values], fields))
    return value if isinstance(value, _Value) else tl.constexpr(value)


@lru_cache(maxsize=512)
def _body(source: str) -> list[ast.stmt]:
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    return [_Assignments().visit(statement) for statement in function.body]


class _Assignments(ast.NodeTransformer):
    """Expand `x += y` once. The front end would copy the tree at each iteration."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return node
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.fix_missing_locations(ast.copy_location(ast.Assign([node.target], value), node))


class _Globals:
    """A function's globals, with libdevice resolved to CUDA's as the compiler does."""

    def __init__(self, function: Any) -> None:
        self.scope = function.get_capture_scope()

    def get(self, name: str, absent: Any) -> Any:
        value, modules = self.scope.get(name, absent), _module_map()
        if isinstance(value, ModuleType):
            return modules.get(value.__name__, value)
        home = getattr(value, "__module__", "")
        return getattr(modules[home], value.__name__) if home in modules else value


class _Evaluator(_Generator):  # type: ignore[misc, valid-type]
    def __init__(self, semantic: Any) -> None:  # the base class would set up an IR builder
        self.semantic, self.builder = semantic, semantic.builder
        semantic.call = self.call_JitFunction
        self.is_gluon = self.visiting_arg_default_value = False
        self.jit_fn: Any = None
        self.gscope: Any = None
        self.lscope: dict[str, Any] = {}
        self.local_defs: dict[str, Any] = {}
        self.pending_annotations: dict[str, Any] = {}
        self.file_name, self.begin_line = "kernel", 0
        self.dereference_name = self._define_name_lookup()
        self.lines: list[tuple[Any, int]] = []
        """The function and line of each statement under way. An exception leaves them in place."""

    def source_line(self) -> str | None:
        for function, line in reversed(self.lines):
            if not function.fn.__code__.co_filename.startswith(_TRITON):
                return kernel_line(function, line)
        return None

    def visit(self, node: Any) -> Any:
        if node is None:
            return None
        visitor: Any = getattr(self, f"visit_{type(node).__name__}", self.generic_visit)
        return visitor(node)

    def visit_compound_statement(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.lines.append((self.jit_fn, statement.lineno))
            self.visit(statement)
            self.lines.pop()

    def call_Function(self, node: Any, function: Any, args: Any, kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(_plain(value), _JITFunction):
                self.semantic.combine_function = _plain(value)
        return super().call_Function(node, function, args, kwargs)

    def call_JitFunction(self, function: Any, args: Any, kwargs: Any, **_: Any) -> Any:
        bound = _plain(function).signature.bind(*args, **kwargs)
        bound.apply_defaults()
        caller, depth = (self.jit_fn, self.gscope, self.lscope), len(self.lines)
        self.jit_fn, self.gscope = _plain(function), _Globals(_plain(function))
        self.lscope = {name: _constant(value) for name, value in bound.arguments.items()}
        try:
            self.visit_compound_statement(_body(self.jit_fn.src))
        except _Return as returned:
            del self.lines[depth:]
            return returned.args[0]
        finally:
            self.jit_fn, self.gscope, self.lscope = caller
        return None

    def visit_Return(self, node: ast.Return) -> None:
        value = self.visit(node.value)
        if not _RETURNS_CONSTANTS and isinstance(_plain(value), int | float):
            value = self.semantic.to_tensor(value)
        raise _Return(value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        # A loop body is compiled once, but runs many times.
        if isinstance(node.target, ast.Name) and self.visit(node.annotation) is tl.constexpr:
            self.lscope.pop(node.target.id, None)
        return super().visit_AnnAssign(node)

    def holds(self, condition: Any) -> bool:
        if not isinstance(condition, tl.tensor):
            return bool(_plain(condition))
        if condition.handle.data.size != 1:
            raise BlockCondition("a condition must be a single value, not a block")
        return bool(self.semantic.cast(condition, tl.int1).handle.data.item())

    def visit_If(self, node: ast.If) -> None:
        self.visit_compound_statement(
            node.body if self.holds(self.visit(node.test)) else node.orelse
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        value = self.visit(node.body if self.holds(condition) else node.orelse)
        return self.semantic.to_tensor(value) if isinstance(condition, tl.tensor) else value

    def visit_While(self, node: ast.While) -> None:
        for _ in range(MOST_WHILE_ITERATIONS):
            condition = self.visit(node.test)
            if not self.holds(getattr(condition, "condition", condition)):
                return
            self.visit_compound_statement(node.body)
        raise Undecidable(
            f"a loop has run {MOST_WHILE_ITERATIONS} times; it may wait for another program, "
            "and the interpreter runs one at a time"
        )

    def visit_For(self, node: Any) -> None:
        kind = self.visit(node.iter.func)
        args = [self.visit(arg) for arg in node.iter.args]
        if kind is range:
            kind = tl.range
        if kind not in (tl.range, tl.static_range):
            raise TypeError("a loop must be over range, tl.range or tl.static_range")
        loop = kind(*args, **dict(self.visit(keyword) for keyword in node.iter.keywords))
        bounds = [self.semantic.to_tensor(end) for end in (loop.start, loop.end, loop.step)]
        dtype = tl.int1
        for bound in bounds:
            dtype = self.semantic.integer_promote_impl(dtype, bound.dtype)
        indices = range(*(bound.handle.data.item() for bound in bounds))
        if indices.step < 0 and isinstance(loop.step, tl.tensor):
            raise Undecidable("the compiler counts down only by a constant step")
        for done, index in enumerate(indices):
            if done == MOST_ITERATIONS:
                raise Undecidable(f"a loop has run {MOST_ITERATIONS} times")
            static = kind is tl.static_range
            value = tl.constexpr(index) if static else self.semantic.scalar_constant(index, dtype)
            self.lscope[node.target.id] = value
            self.visit_compound_statement(node.body)
