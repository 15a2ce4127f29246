"""`vllm_on_cpu`: the real vLLM takes its CUDA paths, and its tensors are on the CPU."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from vkpass.compat import around, patched, require
from vkpass.compat.import_hooks import once_imported
from vkpass.integrations.vllm import hub
from vkpass.integrations.vllm.driver import driver_optional
from vkpass.kernels import cpu_triton
from vkpass.results import UnsupportedVersion, UsageError, brief

DEFAULT_CAPABILITY = 90
_CURE = "install the CUDA wheel for Linux in an environment of its own: pip install vllm==0.36.0"

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # stdout may carry a report
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM opens a socket to learn its own address
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_DEEP_GEMM": "0",  # DeepGEMM compiles its kernels for the GPU that it finds
}

_REPLACED: dict[str, dict[str, Callable[..., Any]]] = {
    # FlashInfer compiles or downloads its kernels.
    "vllm.utils.flashinfer": {
        "has_flashinfer": lambda: False,
        "has_nvidia_artifactory": lambda: False,
    },
    # The reference for the fused all-reduce needs no shared memory between GPUs.
    "vllm.distributed.device_communicators.flashinfer_all_reduce": {
        "get_fi_ar_workspace": lambda **_: True,
        "get_fi_ar_quant_workspace": lambda **_: True,
    },
    # A new process would have no platform, so vLLM has to inspect a model class in this one.
    "vllm.model_executor.models.registry": {"_run_in_subprocess": lambda function: function()},
}

_patches = ExitStack()  # They last as long as the process, as vLLM's choice of a platform does.
_capability: int | None = None


def vllm_on_cpu(capability: int | tuple[int, int] | None = None) -> None:
    """Make vLLM act as on a GPU of this compute capability, such as 90 (the default) or (10, 0).

    Call it before anything imports vLLM. It lasts for the process, and a second call does
    nothing. On a machine with a GPU it changes nothing, so the real kernels run.
    """
    global _capability
    wanted = None if capability is None else _checked(capability)
    if _capability is not None:
        if wanted not in (None, _capability):
            raise UsageError(
                f"vLLM already acts as compute capability {_capability}; use a new process "
                f"for {wanted}"
            )
        return
    if "vllm" not in sys.modules and find_spec("vllm") is None:
        raise UsageError(f"vLLM is not installed; {_CURE}")
    if torch.cuda.is_available():
        _check_real_gpu(wanted)
        return
    _check_not_too_late()
    with ExitStack() as stack:
        try:
            _install(wanted or DEFAULT_CAPABILITY, stack)
        except (ImportError, AttributeError, OSError, UnsupportedVersion) as error:
            version = getattr(sys.modules.get("vllm"), "__version__", "")
            raise UsageError(
                f"vllm_on_cpu cannot handle this vLLM {version}, with torch {torch.__version__} "
                f"({brief(error)}); {_CURE}"
            ) from error
        _patches.push(stack.pop_all())
    _capability = wanted or DEFAULT_CAPABILITY


def pretended_capability() -> int | None:
    """The compute capability that vLLM has been told, or None if its platform is its own."""
    return _capability


def _checked(capability: Any) -> int:
    number = capability
    if isinstance(capability, tuple) and [type(part) for part in capability] == [int, int]:
        number = capability[0] * 10 + capability[1]
    if type(number) is not int or not 75 <= number < 200:
        raise UsageError(
            f"a compute capability should be 75 or more, such as 90 or (10, 0), not {capability!r}"
        )
    return number


def _check_real_gpu(wanted: int | None) -> None:
    major, minor = torch.cuda.get_device_capability()
    if wanted not in (None, major * 10 + minor):
        raise UsageError(
            f"this machine's GPU has compute capability {major}{minor}, not {wanted}; to run on "
            "the CPU, set CUDA_VISIBLE_DEVICES to the empty string"
        )


def _check_not_too_late() -> None:
    if getattr(sys.modules.get("vllm.platforms"), "_current_platform", None) is not None:
        raise UsageError(
            "vllm_on_cpu() was called too late, as vLLM has already chosen its platform; call it "
            "before the first import of vLLM, or use --vllm, or pytest --vkpass-vllm"
        )


def _install(capability: int, stack: ExitStack) -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM swaps Triton for a placeholder
    hub.go_offline()
    for module, functions in _REPLACED.items():
        stack.enter_context(once_imported(module, _replacing(functions)))
    pair = divmod(capability, 10)
    stack.enter_context(patched(torch.cuda, "get_device_capability", lambda device=None: pair))
    # vLLM asks for NCCL by default, and falls back to gloo where that is missing.
    stack.enter_context(around(torch.distributed, "is_backend_available", _available_on_cpu))
    set_device = torch.set_default_device

    def set_default_device(call: Callable[[], None], device: Any) -> None:
        on_cpu = device is not None and torch.device(device).type in ("cuda", "cpu")
        set_device(None if on_cpu else device)

    stack.enter_context(around(torch, "set_default_device", set_default_device))
    with driver_optional():
        platform = import_module("vkpass.integrations.vllm.platform").CudaOnCpu
        platform.capability = pair
        stack.enter_context(patched(require("vllm.platforms"), "_current_platform", platform()))
        platform.import_kernels()
        import_module("vllm.vllm_flash_attn")
    stack.enter_context(cpu_triton())
    import_module("vkpass.integrations.vllm.references").register()
    atexit.register(_patches.pop_all)  # so that no generator is closed while Python shuts down


def _available_on_cpu(call: Callable[[], bool], backend: str) -> bool:
    return backend != "nccl" and call()


def _replacing(functions: dict[str, Callable[..., Any]]) -> Callable[[ModuleType], None]:
    return lambda module: vars(module).update(functions)
