"""Reading and restoring torch's global settings, which a pass might change."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from vkpass.compat import optional, require
from vkpass.compat.inductor_config import inductor_settings

THREADS = "number of threads"


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _flag(name: str) -> _Setting | None:
    """Use the accessors in `torch._C`: the public ones object to a mix of old and new flags."""
    read, write = (optional(f"torch._C:_{verb}_{name}") for verb in ("get", "set"))
    return _Setting(read, write) if read and write else None


def _default_device() -> torch.device | None:
    context = getattr(require("torch:_GLOBAL_DEVICE_CONTEXT"), "device_context", None)
    return context and context.device


def _determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _for(subject: Any, read: Callable[..., Any], write: Callable[..., Any]) -> _Setting:
    return _Setting(functools.partial(read, *subject), functools.partial(write, *subject))


def _reduced_precision(dtype: str) -> _Setting:
    """Newer versions hold a pair of flags here."""
    read, write = (
        require(f"torch._C:_{verb}_cublas_allow_{dtype}_reduced_precision_reduction")
        for verb in ("get", "set")
    )
    return _Setting(read, lambda old: write(*old) if isinstance(old, tuple) else write(old))


_FLAGS = """
    float32_matmul_precision cudnn_allow_tf32 cudnn_enabled cudnn_benchmark cudnn_deterministic
    mkldnn_enabled mkldnn_deterministic cublas_allow_fp16_accumulation
    deterministic_fill_uninitialized_memory math_sdp_allow_fp16_bf16_reduction
""".split()  # noqa: SIM905
_PRECISIONS = [
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
]
_PRECISION = [require(f"torch._C:_{verb}_fp32_precision_{verb}ter") for verb in ("get", "set")]
_cuda = torch.backends.cuda

# In this order, since `float32_matmul_precision` also sets the precision of each backend.
_SETTINGS: dict[str, _Setting] = {
    "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": _Setting(_default_device, torch.set_default_device),
    "grad mode": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "determinism": _Setting(
        _determinism, lambda old: torch.use_deterministic_algorithms(old[0], warn_only=old[1])
    ),
    "anomaly detection": _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda old: torch.set_anomaly_enabled(*old),
    ),
    THREADS: _Setting(torch.get_num_threads, torch.set_num_threads),
    **{
        f"{device} autocast{part}": _for([device], read, write)
        for device in ("cpu", "cuda")
        for part, read, write in (
            ("", torch.is_autocast_enabled, torch.set_autocast_enabled),
            (" dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    },
    **{
        f"{kernel} attention": _Setting(
            getattr(_cuda, f"{kernel}_sdp_enabled"), getattr(_cuda, f"enable_{kernel}_sdp")
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{f"{dtype} reductions": _reduced_precision(dtype) for dtype in ("fp16", "bf16")},
    **{name: setting for name in _FLAGS if (setting := _flag(name))},
    **{f"float32 precision ({' '.join(key)})": _for(key, *_PRECISION) for key in _PRECISIONS},
}


def _read(setting: _Setting) -> Any:
    try:
        return setting.read()
    except RuntimeError:  # torch refuses to read an old precision flag that newer ones contradict.
        return ...


def read_settings() -> dict[str, Any]:
    """The value of each setting that can be read, by name."""
    values = {name: _read(setting) for name, setting in _SETTINGS.items()}
    return {name: value for name, value in values.items() if value is not ...}


def write_settings(values: Mapping[str, Any]) -> list[str]:
    """Apply the result of `read_settings`. Returns the names of the settings that differed."""
    changed = []
    for name, value in values.items():
        if _read(_SETTINGS[name]) != value:
            _SETTINGS[name].write(value)
            changed.append(name)
    return changed


@contextmanager
def settings_kept() -> Iterator[list[str]]:
    """Restore torch's settings on exit. The yielded list then names those that had changed."""
    previous, changed = read_settings(), list[str]()
    with inductor_settings({}):
        try:
            yield changed
        finally:
            changed += write_settings(previous)
