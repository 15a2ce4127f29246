"""vLLM's process groups, for ranks that share one process. Nothing here imports vLLM."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from vkpass.compat import patched, require
from vkpass.compat.import_hooks import once_imported

_STATE = "vllm.distributed.parallel_state"
_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator"


def swap(own: dict[str, Any]) -> dict[str, Any]:
    """Give vLLM these globals, or no groups if there are none. Returns the ones that it had."""
    if (module := sys.modules.get(_STATE)) is None:
        return own
    groups = (name for name, kind in module.__annotations__.items() if "Coordinator" in str(kind))
    blank: dict[str, Any] = dict.fromkeys([*groups, "_NODE_COUNT"])
    blank |= {"_groups": {}, "_group_name_counter": {}}
    previous = {name: vars(module).get(name) for name in blank}
    vars(module).update(blank | own)
    return previous


def torch_name(name: str) -> str | None:
    """The name in torch of the group that vLLM has registered under `name`, if it has."""
    registry = getattr(sys.modules.get(_STATE), "_groups", {})
    coordinator = registry[name]() if name in registry else None
    return coordinator and coordinator.device_group.group_name


@contextmanager
def unconnected() -> Iterator[None]:
    """A group that vLLM makes in this block opens no socket, shared memory or NCCL library."""

    def on_one_node(group: Any, source_rank: int = 0) -> list[bool]:
        return [True] * group.size()

    def install(module: ModuleType) -> None:
        create = module.GroupCoordinator.__init__

        def create_plain(self: Any, *args: Any, **kwargs: Any) -> None:
            off = dict.fromkeys(("use_device_communicator", "use_message_queue_broadcaster"), False)
            create(self, *args[:3], **kwargs | off)
            base = require(f"{_COMMUNICATOR}:DeviceCommunicatorBase")
            own = base(self.cpu_group, self.device, self.device_group, self.unique_name)
            own.all_reduce = partial(_on_a_copy, own.all_reduce)
            self.device_communicator = own

        stack.enter_context(patched(module.GroupCoordinator, "__init__", create_plain))
        stack.enter_context(patched(module, "in_the_same_node_as", on_one_node))

    with ExitStack() as stack, once_imported(_STATE, install):
        yield


def _on_a_copy(all_reduce: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """The plain communicator works in place, and the schema of `vllm.all_reduce` does not."""
    return all_reduce(tensor.clone())
