"""The state of a worker that vLLM's layers expect: process groups and a workspace."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from vllm.distributed import parallel_state
from vllm.platforms import current_platform
from vllm.v1.worker import workspace as workspaces


@contextmanager
def one_rank() -> Iterator[None]:
    """Groups of one rank, unless there are groups already. It needs a current config."""
    with ExitStack() as stack:
        if not parallel_state.model_parallel_is_initialized():
            if not torch.distributed.is_initialized():
                stack.callback(parallel_state.destroy_distributed_environment)
            store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            parallel_state.init_distributed_environment(
                1, 0, store, 0, current_platform.dist_backend
            )
            parallel_state.initialize_model_parallel(1, 1)
            stack.callback(parallel_state.destroy_model_parallel)
        yield


@contextmanager
def workspace() -> Iterator[None]:
    with ExitStack() as stack:
        if not workspaces.is_workspace_manager_initialized():
            workspaces.init_workspace_manager(torch.device(current_platform.device_type))
            stack.callback(workspaces.reset_workspace_manager)
        yield
