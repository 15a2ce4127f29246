"""What torch needs in a worker process. Importing this does not import torch."""

import os
import sys

from vkpass.compat import require

NO_AUTOGRAD_AFTER_FORK = "autograd's threading in combination with fork"
"""Part of the error that some builds raise in a forked process if its parent has used autograd."""


def prepare_worker() -> None:
    """Make torch safe to use in a new worker. Call this first; the changes are permanent."""
    torch = sys.modules.get("torch")
    if torch is None:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        return
    # OpenMP's threads do not survive a fork, and a parallel region would wait for them forever.
    torch.set_num_threads(1)
    if require("torch.cuda:_is_in_bad_fork")():
        # Dynamo saves the random state of any GPU that it sees, even for a model on the CPU.
        vars(torch.cuda).update(is_available=lambda: False, device_count=lambda: 0)


def gpu_is_broken() -> bool:
    """True after an error, such as an illegal access, that fails every later CUDA call."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
