"""How much memory is free for a check."""

from contextlib import suppress
from pathlib import Path

import torch

_IF_UNKNOWN = 16 << 30


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        usable = min(free + torch.cuda.memory_reserved(device), allowed)
        return usable - torch.cuda.memory_allocated(device)
    known = []
    with suppress(OSError, KeyError):
        known.append(_table("/proc/meminfo")["MemAvailable:"] << 10)
    with suppress(OSError, KeyError, ValueError):  # A container may have a lower limit.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        known.append(limit - _table("/sys/fs/cgroup/memory.stat")["anon"])
    return min(known, default=_IF_UNKNOWN)


def _table(path: str) -> dict[str, int]:
    rows = map(str.split, Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
