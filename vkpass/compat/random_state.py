"""Traces `get_rng_state` and `set_rng_state` as nodes. `checkpoint` calls them to repeat draws."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from vkpass.compat import patched
from vkpass.compat.core import no_dispatch_modes

_SEEDED = torch.Tag.nondeterministic_seeded  # The tag orders these nodes with the random ops.


def _generator(device_index: int) -> torch.Generator:
    """-1 stands for the CPU."""
    gpus = torch.cuda.default_generators
    return torch.default_generator if device_index < 0 else gpus[device_index]


@torch.library.custom_op("vkpass::get_rng_state", mutates_args=(), tags=(_SEEDED,))
def _get_state(device_index: int) -> Tensor:
    return _generator(device_index).get_state()


@torch.library.custom_op("vkpass::set_rng_state", mutates_args=(), tags=(_SEEDED,))
def _set_state(state: Tensor, device_index: int) -> None:
    _generator(device_index).set_state(state)


@_get_state.register_fake
def _(device_index: int) -> Tensor:
    with no_dispatch_modes():
        size = len(_generator(device_index).get_state())
    return torch.empty(size, dtype=torch.uint8, device="cpu")


_set_state.register_fake(lambda state, device_index: None)
_OPS = (torch.ops.vkpass.get_rng_state.default, torch.ops.vkpass.set_rng_state.default)


def _gpu(device: Any) -> int:
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


@contextmanager
def random_state_traced() -> Iterator[None]:
    get_state, set_state = _OPS
    with ExitStack() as stack:
        for owner, name, function in (
            (torch, "get_rng_state", partial(get_state, -1)),
            (torch, "set_rng_state", lambda state: set_state(state, -1)),
            (torch.cuda, "get_rng_state", lambda device="cuda": get_state(_gpu(device))),
            (torch.cuda, "set_rng_state", lambda s, device="cuda": set_state(s, _gpu(device))),
        ):
            stack.enter_context(patched(owner, name, function))
        yield


def drop_idle_random_state(graph: Graph) -> None:
    """Remove the nodes that get and set the random state, if the graph has no random op."""
    seeded = [node for node in graph.nodes if _SEEDED in getattr(node.target, "tags", ())]
    if all(node.target in _OPS for node in seeded):
        for node in reversed(seeded):
            if not node.users:
                graph.erase_node(node)
