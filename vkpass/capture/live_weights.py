"""The weights of a given model that are inputs of its flat graphs.

Both graphs get the same tensor for such a weight, so no comparison of graphs shows what a pass did
to the weight itself. Any such change has to be found here.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from vkpass.compat.tracing import write_count
from vkpass.ops.layers import weights_of
from vkpass.results import Undecidable
from vkpass.values.layouts import sharing_pairs, view_key
from vkpass.values.snapshot import attribute, attribute_paths
from vkpass.values.tensors import is_strided, same_tensor_contents

_NO_COMMON_STATE = (
    "which the model writes or trains, so the two programs have no common state to compare; to "
    "check inference, call eval() on the model and give backward=False"
)


class _Copy(NamedTuple):
    position: int
    tensor: Tensor
    writes: int


@dataclass
class LiveWeights:
    tensors: Sequence[Tensor]
    paths: Mapping[str, int]
    trained: Collection[int] = ()
    """The positions of those whose gradients are compared."""
    _copies: dict[Any, _Copy] = field(default_factory=dict)
    _shared: set[frozenset[int | None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        for position, tensor in enumerate(self.tensors):
            self._copies[view_key(tensor)] = _Copy(position, tensor, write_count(tensor))

    def copied(self, original: Tensor, copy: Tensor) -> None:
        if is_strided(original) and (known := self._copies.get(view_key(original))):
            self._copies[view_key(copy)] = _Copy(known.position, copy, write_count(copy))

    def position(self, path: str, tensor: Any) -> int | None:
        """Which of them a module holds at `path`: the same tensor, or a copy under its name."""
        if not (self.tensors and is_strided(tensor)):
            return None
        known = self._copies.get(view_key(tensor))
        if tensor.is_meta:
            if known.writes != write_count(known.tensor) if known else path in self.paths:
                raise Undecidable(f"the pass changed {path}, which has no values to compare")
            return known.position if known else None
        position = known.position if known else self.paths.get(path)
        if position is None:  # The pass may have wrapped a copy of the module in another.
            return self.position(path.partition(".")[2], tensor) if "." in path else None
        if not same_tensor_contents(tensor.detach(), self.tensors[position].detach()):
            raise Undecidable(f"the pass changed {path}, {_NO_COMMON_STATE}")
        if position in self.trained and not tensor.requires_grad:
            raise Undecidable(f"the pass froze {path}, {_NO_COMMON_STATE}")
        return position

    def start(self, module: GraphModule) -> None:
        """Note what shares memory with them before any pass."""
        self._shared = set(self._sharing(module)[1])

    def check_sharing(self, module: GraphModule) -> None:
        """Raise if one of them shares memory with other tensors than it did at the start."""
        held, shared = self._sharing(module)
        first: dict[int | None, tuple[str, Any]] = {}
        changed = [paths for pair, paths in shared.items() if pair not in self._shared]
        for path, (position, tensor) in held.items():
            other, view = first.setdefault(position, (path, view_key(tensor)))
            if position is not None and view != view_key(tensor):
                changed.append((other, path))
        for pair in self._shared - shared.keys():
            if None not in pair and pair <= first.keys():
                changed.append(tuple(first[position][0] for position in pair))
        if changed:
            names = " and ".join(changed[0])
            raise Undecidable(
                f"the pass changed whether {names} share memory, one of {_NO_COMMON_STATE}"
            )

    def _sharing(
        self, module: GraphModule
    ) -> tuple[dict[str, tuple[int | None, Tensor]], dict[frozenset[int | None], tuple[str, ...]]]:
        """The position of each tensor that the graph uses, and the positions that overlap."""
        has_data = any(not tensor.is_meta for tensor in self.tensors)
        used = dict(_used_tensors(module)) if has_data else {}
        held = {path: (self.position(path, tensor), tensor) for path, tensor in used.items()}
        pairs = {frozenset(held[path][0] for path in pair): pair for pair in sharing_pairs(used)}
        return held, {pair: paths for pair, paths in pairs.items() if len(pair) == 2}


def _used_tensors(module: GraphModule) -> Iterator[tuple[str, Tensor]]:
    for path in attribute_paths(module.graph):
        value = attribute(module, path)
        inner = weights_of(value) if isinstance(value, nn.Module) else {}
        named = {path: value, **{f"{path}.{name}": tensor for name, tensor in inner.items()}}
        yield from ((name, tensor) for name, tensor in named.items() if is_strided(tensor))
