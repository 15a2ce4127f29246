"""Recognising that an allocation failed."""

import torch

# On a CPU, torch raises a plain RuntimeError, so only the message identifies it.
_CPU_FAILURES = ("can't allocate memory", "not enough memory", "std::bad_alloc")


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _CPU_FAILURES)
