"""Verify torch.compile and FX graph passes.

Names load on first use, so that the pytest plugin and `vkpass --help` import no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vkpass.checkout import install_finder as _install_finder
from vkpass.results import (
    Finding,
    Report,
    Step,
    UsageError,
    Verdict,
    VerificationError,
    VkpassError,
)

if TYPE_CHECKING:
    from vkpass.auditing import audit
    from vkpass.capture.calling import on_module
    from vkpass.checks.compare.check import compare
    from vkpass.checks.compare.sweeps import boundary_sizes, checkpoint_weights, strided_rows
    from vkpass.checks.determinism.check import check_determinism, deterministic
    from vkpass.checks.memory.check import check_memory
    from vkpass.checks.rewrite.check import verify_rewrite
    from vkpass.checks.triton.check import check_triton
    from vkpass.differ import absent, count, diff, present
    from vkpass.fuzzing import fuzz
    from vkpass.guards.dispatcher import checked_dispatch
    from vkpass.guards.drift import pin_source
    from vkpass.integrations.vllm.backend import TestBackend
    from vkpass.integrations.vllm.context import vllm_context
    from vkpass.integrations.vllm.on_cpu import vllm_on_cpu
    from vkpass.integrations.vllm.whole_model import verify_vllm
    from vkpass.judging.trace import trace
    from vkpass.kernels import cpu_triton
    from vkpass.ranks.check import verify_ranks
    from vkpass.verifying import verify
    from vkpass.watching import watch

_install_finder()

_HOMES = {
    "auditing": ("audit",),
    "capture.calling": ("on_module",),
    "checks.compare.check": ("compare",),
    "checks.determinism.check": ("check_determinism", "deterministic"),
    "guards.dispatcher": ("checked_dispatch",),
    "guards.drift": ("pin_source",),
    "checks.memory.check": ("check_memory",),
    "checks.compare.sweeps": ("boundary_sizes", "checkpoint_weights", "strided_rows"),
    "judging.trace": ("trace",),
    "checks.rewrite.check": ("verify_rewrite",),
    "checks.triton.check": ("check_triton",),
    "differ": ("absent", "count", "diff", "present"),
    "fuzzing": ("fuzz",),
    "verifying": ("verify",),
    "ranks.check": ("verify_ranks",),
    "integrations.vllm.backend": ("TestBackend",),
    "integrations.vllm.context": ("vllm_context",),
    "integrations.vllm.on_cpu": ("vllm_on_cpu",),
    "integrations.vllm.whole_model": ("verify_vllm",),
    "watching": ("watch",),
    "kernels": ("cpu_triton",),
}

__all__ = [
    "Finding",
    "Report",
    "Step",
    "TestBackend",
    "UsageError",
    "Verdict",
    "VerificationError",
    "VkpassError",
    "absent",
    "audit",
    "boundary_sizes",
    "check_determinism",
    "check_memory",
    "check_triton",
    "checked_dispatch",
    "checkpoint_weights",
    "compare",
    "count",
    "cpu_triton",
    "deterministic",
    "diff",
    "fuzz",
    "on_module",
    "pin_source",
    "present",
    "strided_rows",
    "trace",
    "verify",
    "verify_ranks",
    "verify_rewrite",
    "verify_vllm",
    "vllm_context",
    "vllm_on_cpu",
    "watch",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # a type checker should still flag a misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("vkpass")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(import_module(f"vkpass.{home}"), name)
                return value
        raise AttributeError(f"module 'vkpass' has no attribute {name!r}")
