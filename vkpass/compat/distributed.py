"""Process groups that reach no other process, and the private parts of `torch.distributed`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vkpass.compat import patched, require, vllm_groups
from vkpass.compat.core import FakeTensor, TorchDispatchMode, pytree
from vkpass.compat.fakes import faking, is_wrapper_subclass, static_fake_mode

_C10D = "torch.distributed.distributed_c10d"
_NATIVE = "torch._C._distributed_c10d"
_SYMMETRIC = "torch.distributed._symmetric_memory"
_TABLES = "_pg_map _pg_names _pg_group_ranks _pg_backend_config _tags_to_pg _pg_to_tag".split()  # noqa: SIM905
_DTENSOR = "torch.distributed.tensor"


class GroupState:
    """What torch and vLLM know in one process: its groups, and its rank in each.

    It starts with no group. Whatever was known before `active` is known again after it.
    """

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {name: {} for name in _TABLES}
        self._globals |= {"_group_count": 0, "_backend": None, "_default_pg_init_method": None}
        self._world = vars(require(f"{_C10D}:_World")())
        self._vllm: dict[str, Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        c10d, native = require(_C10D), require(_NATIVE)
        for name in c10d._pg_names.values():
            native._unregister_process_group(name)
        theirs = {name: vars(c10d).get(name) for name in self._globals}, dict(vars(c10d._world))
        vars(c10d).update(self._globals)
        vars(c10d._world).update(self._world)
        self._globals, self._world = theirs
        for group, name in c10d._pg_names.items():
            native._register_process_group(name, group)
        c10d._update_default_pg(c10d._world.default_pg)
        self._vllm = vllm_groups.swap(self._vllm)


def current_groups() -> dict[str, tuple[int, ...]]:
    """The members of each of this rank's groups, by name and in the order of creation."""
    names = require(f"{_C10D}:_pg_names")
    return {name: tuple(dist.get_process_group_ranks(group)) for group, name in names.items()}


@contextmanager
def simulating() -> Iterator[None]:
    """Make each new group a fake one, and let Inductor's passes take it for one with NVLink."""
    require("torch.testing._internal.distributed.fake_pg")  # This registers the backend.
    c10d, create = require(_C10D), require(f"{_C10D}:_new_process_group_helper")

    def create_fake(size: Any, rank: Any, ranks: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"backend_options": None, "device_id": None}
        return create(size, rank, ranks, dist.Backend("fake"), *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(require(f"{_SYMMETRIC}:_test_mode")())
        stack.enter_context(patched(c10d, "_new_process_group_helper", create_fake))
        stack.enter_context(patched(dist, "is_nccl_available", lambda: True))
        stack.enter_context(_traceable_collectives())
        stack.enter_context(vllm_groups.unconnected())
        stack.callback(forget_meshes)
        yield


@contextmanager
def _traceable_collectives() -> Iterator[None]:
    """Some of c10d's in-place ops, such as the coalesced ones, have no meta kernel to trace."""

    def kernel(results: int, buffers: Any, *_: Any, **__: Any) -> Any:
        work = require(f"{_NATIVE}:FakeWork")().boxed()
        return (None, work, (buffers, work))[results]

    with require("torch.library:_scoped_library")("c10d", "IMPL") as library:
        for name in _in_place_collectives():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "Meta"):
                results = len(getattr(torch.ops.c10d, name).default._schema.returns)
                library.impl(name, partial(kernel, results), "Meta")
        yield


@cache
def _in_place_collectives() -> list[str]:
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix("c10d::") for name in names if name.startswith("c10d::")]


def join_fake_world(rank: int, world_size: int) -> None:
    """Call this inside `simulating` and a new `GroupState`."""
    with patched(sys, "excepthook", sys.excepthook):  # torch would put the rank before each error
        dist.init_process_group("fake", rank=rank, world_size=world_size, store=dist.HashStore())


def forget_meshes() -> None:
    """DTensor caches by mesh, and the meshes of two ranks are equal, unlike their groups."""
    for clear in _dtensor_caches(len(sys.modules)):
        clear()
    if _DTENSOR in sys.modules:
        require(f"{_DTENSOR}.debug:_clear_sharding_prop_cache")()
        propagator = require(f"{_DTENSOR}:DTensor._op_dispatcher.sharding_propagator")
        for method in vars(type(propagator)).values():
            getattr(method, "cache_clear", lambda: None)()


@lru_cache(maxsize=1)
def _dtensor_caches(modules: int) -> list[Callable[[], None]]:
    """What clears each cache. The search is repeated only when the number of `modules` changes."""
    found = []
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith(_DTENSOR) else ():
            if key == "_planner_cache":
                found.append(value.clear)
            elif type(value).__name__ == "_lru_cache_wrapper":
                found.append(value.cache_clear)
    return found


@contextmanager
def group_use_noted() -> Iterator[list[None]]:
    """The list gains an item whenever code asks for the default group, as `get_rank` does."""
    world = require(f"{_C10D}:_World")
    uses: list[Any] = []
    original = world.default_pg

    def noting(self: Any) -> Any:
        uses.append(None)
        return original.fget(self)

    with patched(world, "default_pg", original.getter(noting)):
        yield uses


def unboxed(value: Any) -> Any:
    """The group or the reduction behind an argument of a c10d op. Anything else as it is."""
    value = getattr(value, "real_obj", value)
    if not isinstance(value, torch.ScriptObject):
        return value
    kind = value._type().qualified_name().rpartition(".")[2]
    if kind == "ReduceOp":
        return dist.ReduceOp.RedOpType(value.op()).name.lower()  # type: ignore[attr-defined]
    return dist.ProcessGroup.unbox(value) if kind == "ProcessGroup" else value


def group_named(name: str) -> Any:
    return require(f"{_NATIVE}:_resolve_process_group")(name)


def symmetric_fallback(name: str) -> Callable[..., Any]:
    """torch's own definition of a fused product of `symm_mem`, in functional collectives."""
    return lambda *args, **kwargs: require(f"{_SYMMETRIC}:_{name}_fallback")(*args, **kwargs)


def is_dtensor(value: Any) -> bool:
    return _DTENSOR in sys.modules and isinstance(value, sys.modules[_DTENSOR].DTensor)


def local_part(value: Any) -> Any:
    """The shard that a DTensor holds, outside autograd. Anything else as it is."""
    return value._local_tensor if is_dtensor(value) else value


def shard_number(dtensor: Any) -> int:
    """A number that this rank shares only with those that hold the same part of the DTensor."""
    mesh, number = dtensor.device_mesh, 0
    for dim, placement in enumerate(dtensor.placements):
        if not (placement.is_replicate() or placement.is_partial()):
            number = number * mesh.size(dim) + mesh.get_local_rank(dim)
    return number


def distributed_like(example: Any, local: Tensor) -> Any:
    """A DTensor with the mesh and placements of `example`. Its gradient is the local one."""
    if local.requires_grad and not torch.is_grad_enabled():
        local = local.detach()  # or torch warns that the DTensor and its shard disagree
    same = str(local.shape) == str(example._local_tensor.shape)
    layout = {"shape": example.shape, "stride": example.stride()} if same else {}
    return type(example).from_local(local, example.device_mesh, example.placements, **layout)


def is_faking(arguments: Any = ()) -> bool:
    """True if an op with these arguments would run on fake tensors."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(mode) or any(isinstance(v, FakeTensor) for v in pytree.tree_leaves(arguments))


def _zeros_for(op: Any, args: Any, kwargs: Any) -> Any:
    """What the op's fake kernel says that it returns, filled with zeros."""

    def zeros(fake: Tensor) -> Tensor:
        options = {"dtype": fake.dtype, "device": fake.device}
        return torch.empty_strided(fake.shape, fake.stride(), **options).zero_()  # type: ignore[arg-type]

    with faking(mode := static_fake_mode()):
        args, kwargs = pytree.tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
        results = op(*args, **kwargs)
    return pytree.tree_map_only(Tensor, zeros, results)


class Muted(TorchDispatchMode):
    """Sends each of torch's collectives to a fake group of the same size, and not to the user's.

    Any other op that may communicate does not run, as it could have a connection of its own.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(
        self, is_collective: Callable[[Any], bool], may_communicate: Callable[[Any], bool]
    ) -> None:
        super().__init__()
        self._is_collective, self._may_communicate = is_collective, may_communicate
        self._twins: dict[str, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper_subclass, pytree.tree_leaves(args))) and not is_faking():
            return NotImplemented  # so that this mode sees what the DTensor calls
        # A trace sends nothing, and has to record the user's own group.
        if self._is_collective(op) and not is_faking(args):
            names = (argument.name for argument in op._schema.arguments)
            args = [self._muted(name, value) for name, value in zip(names, args, strict=False)]
        elif self._may_communicate(op) and not is_faking((args, kwargs)):
            return _zeros_for(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))

    def __exit__(self, *details: Any) -> None:
        for name in self._twins:
            require(f"{_NATIVE}:_unregister_process_group")(name)
        self._twins.clear()
        super().__exit__(*details)

    def _muted(self, parameter: str, value: Any) -> Any:
        if parameter not in ("group_name", "process_group"):
            return value
        group = group_named(value) if isinstance(value, str) else unboxed(value)
        name = f"vkpass muted {group.group_name}"
        if name not in self._twins:
            self._twins[name] = twin = dist.ProcessGroup(
                dist.HashStore(), group.rank(), group.size()
            )
            fake = require(f"{_NATIVE}:FakeProcessGroup")._create_internal(twin.rank(), twin.size())
            for device in ("cpu", "cuda"):
                twin._register_backend(torch.device(device), twin.BackendType.CUSTOM, fake)
            twin._set_default_backend(twin.BackendType.CUSTOM)
            require(f"{_NATIVE}:_register_process_group")(name, twin)
        return name if parameter == "group_name" else self._twins[name].boxed()
