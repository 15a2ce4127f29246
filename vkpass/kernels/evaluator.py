"""Runs a launch on a CPU, by executing the IR that Triton's front end makes of the kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from vkpass.compat import require
from vkpass.compat.core import no_dispatch_modes
from vkpass.compat.triton_compiler import KernelIR, error_source, kernel_ir, specialisation
from vkpass.compat.triton_launches import KernelCall
from vkpass.compat.triton_nodes import default_target, is_rejected_config
from vkpass.kernels import accesses, arithmetic, blocks, control, formats, tiles
from vkpass.kernels.batch import PROGRAMS, Access, Batch, Kernel, Launch
from vkpass.kernels.bounds import LaneError, LaunchMemory
from vkpass.kernels.ir import read_functions
from vkpass.results import KernelFault, Undecidable, VkpassError, brief

_CompilationError = require("triton.compiler.errors:CompilationError")

PURE_RULES = arithmetic.RULES | blocks.RULES | tiles.PURE_RULES
EFFECT_RULES = control.RULES | accesses.RULES | tiles.RULES

BATCH_LANES = 1 << 17
"""The lanes of a batch's widest value. More would not fit the processor's cache."""
MOST_PROGRAMS_IN_Y_AND_Z = 65535


class KernelError(RuntimeError):
    """The kernel raised, as it would when compiled for a GPU."""

    def __init__(self, message: str, source: str | None) -> None:
        super().__init__(message)
        self.source = source


def interpret(
    call: KernelCall,
    programs: Sequence[int] | None = None,
    *,
    in_turn: bool | None = None,
    observer: Callable[[Access], None] | None = None,
    kernel: Kernel | None = None,
    memory: LaunchMemory | None = None,
) -> None:
    """Run the programs at these positions of the grid, or all. See `KernelCall.program`.

    With `in_turn`, each ends before the next starts, and otherwise they run in batches. By default
    they take turns only if they may wait for each other. `kernel` can give the call's IR with
    other rules, and `memory` can stand in for its tensors.
    """
    kernel = kernel or kernel_of(call)
    if memory is None and max(call.grid[1:]) > MOST_PROGRAMS_IN_Y_AND_Z and min(call.grid) > 0:
        raise KernelError(
            f"kernel {call.name} has the grid {call.grid}, but CUDA allows at most "
            f"{MOST_PROGRAMS_IN_Y_AND_Z} programs along its second and third axis",
            None,
        )
    casts = not kernel.op_names.isdisjoint(("tt.bitcast", "tt.int_to_ptr"))
    launch = Launch(call, kernel, memory or LaunchMemory(call, casts_pointers=casts), observer)
    programs = range(math.prod(call.grid)) if programs is None else programs
    in_turn = may_wait(kernel) if in_turn is None else in_turn
    size = 1 if in_turn else max(1, BATCH_LANES // kernel.widest)
    with no_dispatch_modes(), np.errstate(all="ignore"):
        try:
            arguments = _arguments(launch)
            for start in range(0, len(programs), size):
                positions = np.fromiter(programs[start : start + size], np.int64)
                batch = Batch(launch, len(positions), kernel.constants)
                batch[PROGRAMS] = positions
                batch.run(kernel.body, arguments)
        except Exception as error:
            raise _located(error, launch) from error


def kernel_of(call: KernelCall) -> Kernel:
    """The call's IR, ready to run. Raises `KernelError` if the compiler rejects the kernel."""
    if call.kernel.is_gluon():
        raise Undecidable(f"the interpreter cannot run the Gluon kernel {call.name}")
    try:
        return _prepared(kernel_ir(call))
    except _CompilationError as error:
        cause = error
        while type(cause) is _CompilationError and cause.__cause__ is not None:
            cause = cause.__cause__
        if is_rejected_config(cause):
            raise cause from None
        reason = getattr(cause, "error_message", None) or brief(cause)
        source = error_source(call.kernel, error)
        raise KernelError(f"kernel {call.name} raised {reason} ({source})", source) from error


@lru_cache(maxsize=512)
def _prepared(ir: KernelIR) -> Kernel:
    try:
        functions = read_functions(ir.text)
    except (ValueError, LookupError) as error:
        version = require("triton:__version__")
        raise Undecidable(
            f"vkpass cannot read the IR of Triton {version} ({brief(error)}); upgrade vkpass, "
            "or install an older Triton"
        ) from error
    flushing = arithmetic.FLUSHING_RULES if ir.flushes_subnormals else {}
    return Kernel(functions, PURE_RULES | flushing, EFFECT_RULES)


@lru_cache(maxsize=512)
def may_wait(kernel: Kernel) -> bool:
    """In a batch, a lock would never come free: its holder would wait for the others."""
    polls = any("atomic" in op.name or op.flag("isVolatile") for op in kernel.ops)
    return "scf.while" in kernel.op_names and polls


def _located(error: Exception, launch: Launch) -> Exception:
    name, row = launch.call.name, 0
    if isinstance(error, LaneError):
        row, error = error.row, error.error
    op, programs = launch.failure or (None, np.zeros(1, int))
    source = launch.source(op) if op else None
    program = launch.call.program(int(programs[min(row, len(programs) - 1)]))
    if isinstance(error, KernelFault):
        return type(error)(f"kernel {name}, program {program}, {error}", source)
    if isinstance(error, control.FailedAssertion):
        return KernelError(f"kernel {name} raised {brief(error)} ({source})", source)
    if isinstance(error, VkpassError):
        return Undecidable(f"kernel {name} needs a GPU: {error} ({source})")
    return Undecidable(
        f"kernel {name} compiles, but the interpreter raised {brief(error)} ({source})"
    )


def _arguments(launch: Launch) -> list[Any]:
    call = launch.call
    kinds = [kind for kind, _ in specialisation(call, default_target())]
    named = zip(call.arguments.items(), kinds, strict=True)
    values = [x for (name, value), kind in named for x in _flat(launch.memory, name, value, kind)]
    return [
        value if kind.inner else formats.rounded(np.array([value]), kind.element)
        for value, kind in zip(values, launch.kernel.body["^bb0"].types, strict=True)
    ]


def _flat(memory: LaunchMemory, name: str, value: Any, kind: Any) -> Iterator[Any]:
    """The IR's arguments for one of the kernel's. `kind` is Triton's name for its type."""
    if isinstance(kind, tuple):
        for position, member in enumerate(zip(value, kind, strict=True)):
            yield from _flat(memory, f"{name}[{position}]", *member)
    elif kind.startswith("tensordesc"):
        base, layout = np.array([memory.pointer_to(name)]), (*value.shape, *value.strides)
        tf32 = getattr(value, "round_f32_to_tf32", False)
        yield tiles.descriptor(base, layout, nan=value.padding == "nan", tf32=tf32)
        yield from layout
    elif kind.startswith("*") and isinstance(value, int):
        yield memory.pointers_from(np.array([value]).astype(np.int64))
    elif kind.startswith("*"):
        yield np.array([memory.pointer_to(name)])
    elif kind != "constexpr":
        yield value
