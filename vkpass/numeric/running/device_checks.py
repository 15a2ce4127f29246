"""Check on the host what a GPU kernel would assert on the device.

On a CPU an index that is out of range raises an exception. On a GPU it fails an assertion, after
which every CUDA call of the process fails. So such a call must never be launched.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vkpass.compat.core import no_dispatch_modes, pytree
from vkpass.ops.effects import bind, is_operator
from vkpass.values.tensors import is_strided, tensors_in

Bounds = Iterator[tuple[Tensor, int, int]]
"""Index tensors, each with its lowest valid value and the first value that is too high."""


def _along_dim(a: Mapping[str, Any], *, wraps: bool = False) -> Bounds:
    size = a["self"].size(a["dim"]) if a["self"].dim() else 1
    yield a["index"], -size * wraps, size


def _advanced(a: Mapping[str, Any]) -> Bounds:
    dim = 0
    for index in a["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield index, -a["self"].size(dim), a["self"].size(dim)
        dim += index.dim() if is_mask else 1


def _flat(a: Mapping[str, Any]) -> Bounds:
    yield a["index"], -a["self"].numel(), a["self"].numel()


def _rows(a: Mapping[str, Any]) -> Bounds:
    yield a["indices"], 0, a["weight" if "weight" in a else "self"].size(0)
    if "offsets" in a:
        yield a["offsets"], 0, a["indices"].numel() + 1
        yield a["offsets"].diff(), 0, a["indices"].numel() + 1


def _classes(a: Mapping[str, Any]) -> Bounds:
    if not (target := a["target"]).is_floating_point():
        classes = a["self"].size(1 if a["self"].dim() > 1 else 0)
        yield target[target != a["ignore_index"]], 0, classes


# Keyed by op name, without leading and trailing underscores. These ops often index weights or
# caches, which are too large to copy to the host, so only their indices are checked.
_RULES: dict[str, Callable[..., Bounds]] = {
    "gather scatter scatter_add scatter_reduce": _along_dim,
    "index_select index_add index_copy index_reduce": _along_dim,
    "index_fill": partial(_along_dim, wraps=True),
    "index index_put index_put_impl unsafe_index unsafe_index_put": _advanced,
    "take put": _flat,
    "embedding embedding_bag embedding_bag_forward_only embedding_renorm": _rows,
    "nll_loss nll_loss_nd nll_loss_forward nll_loss_backward cross_entropy_loss": _classes,
    "nll_loss2d nll_loss2d_forward nll_loss2d_backward": _classes,
}
_BOUNDS = {name: rule for names, rule in _RULES.items() for name in names.split()}
# These assert something else about their operands. They are first run on copies on the host.
_TRIED_ON_HOST = frozenset(
    {"assert_async", "functional_assert_async", "bernoulli", "multinomial", "poisson"}
    | {"binary_cross_entropy", "multi_margin_loss", "multilabel_margin_loss_forward"}
    | {"masked_scatter", "max_unpool2d", "max_unpool3d", "one_hot", "repeat_interleave"}
    | {"take_along_dim", "embedding_dense_backward", "segment_reduce"}
)


def check_before_launch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise, as a CPU would, if a built-in op would fail an assertion on a GPU."""
    if _asserting_name(op):
        tensors = list(tensors_in((args, kwargs)))
        if not all(t.is_cpu or t.is_meta for t in tensors) and all(map(is_strided, tensors)):
            check_operands(op, args, kwargs)


def check_operands(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    with no_dispatch_modes(), torch.no_grad():
        if _asserting_name(op) in _TRIED_ON_HOST:
            _try_on_host(op, args, kwargs)
        for index, low, end in index_bounds(op, args, kwargs):
            for value in map(int, index.aminmax() if index.numel() else ()):
                if not low <= value < end:
                    raise IndexError(f"{op}: index {value} is not in [{low}, {end})")


def index_bounds(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bounds:
    if rule := _BOUNDS.get(_asserting_name(op) or ""):
        yield from rule(bind(op, args, kwargs))


@cache
def _asserting_name(op: Any) -> str | None:
    if not is_operator(op) or op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__.strip("_")
    return name if name in _BOUNDS or name in _TRIED_ON_HOST else None


def _try_on_host(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    def on_the_host(value: Any) -> Any:
        if isinstance(value, Tensor):
            narrow = value.is_floating_point() and value.element_size() < 4
            return value.to("cpu", torch.float32 if narrow else value.dtype, copy=True)
        return None if isinstance(value, torch.Generator) else value

    args, kwargs = pytree.tree_map(on_the_host, (list(args), dict(kwargs)))
    with torch.random.fork_rng([]):
        op(*args, **kwargs)
