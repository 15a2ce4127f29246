"""One set of inputs for a graph or a call, with what is known about each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.compat.core import storage_id
from vkpass.compat.shapes import expression_of, shape_env_of, traced_values
from vkpass.ops.declarations import Declarations, Domain, is_under
from vkpass.ops.observing import traced_value
from vkpass.values.sizes import Assignment, DynamicSizes
from vkpass.values.snapshot import placeholders

_GUESSED_SIZE = 2  # for a size that depends on data


@dataclass(frozen=True)
class Example:
    """Never write to `values`. Every run gets copies of them."""

    values: Sequence[Any]
    names: Sequence[str]
    weights: frozenset[int] = frozenset()
    """The positions of parameters and buffers."""
    donated: frozenset[int] = frozenset()
    domains: Mapping[int, Domain] = field(default_factory=dict)
    sizes: DynamicSizes | None = None
    pinned: frozenset[int] = frozenset()
    """The inputs that keep their given values in every trial."""
    origins: Mapping[int, torch.Tensor] = field(default_factory=dict)
    """The user's own tensor behind each value that is a copy."""

    def with_state(self, tensors: Sequence[tuple[str, Any]], declared: Declarations) -> "Example":
        """This example, followed by some named tensors from outside the arguments."""
        added = dict(enumerate((name for name, _ in tensors), start=len(self.values)))
        donated = {i for i, path in added.items() for n in declared.donated if is_under(path, n)}
        domains = {
            position: domain
            for position, path in added.items()
            for name, domain in declared.domains.items()
            if is_under(path, name)
        }
        sizes = self.sizes
        return replace(
            self,
            values=[*self.values, *(tensor for _, tensor in tensors)],
            names=[*self.names, *added.values()],
            weights=self.weights.union(added),
            donated=self.donated | donated,
            domains={**self.domains, **domains},
            sizes=sizes and replace(sizes, inputs=[*sizes.inputs, *[None] * len(added)]),
        )

    @property
    def has_data(self) -> bool:
        return not any(isinstance(value, torch.Tensor) and value.is_meta for value in self.values)

    @classmethod
    def without_data(cls, module: GraphModule, at: Assignment | None = None) -> "Example":
        """Meta tensors with the layouts and aliasing that the placeholders were traced with."""
        nodes = placeholders(module)
        storages: dict[int, torch.UntypedStorage] = {}
        values = [meta_twin(traced_value(node), storages, at) for node in nodes]
        return cls(values, [node.name for node in nodes])


def meta_twin(
    value: Any, storages: dict[int, torch.UntypedStorage], at: Assignment | None = None
) -> Any:
    """A meta tensor like a fake one, at its traced sizes or those in `at`. Aliasing is kept."""
    if isinstance(value, list | tuple):
        return [meta_twin(item, storages, at) for item in value]
    if isinstance(value, torch.SymInt):
        return traced_size(value, at)
    if not isinstance(value, torch.Tensor):
        return value
    nbytes = traced_size(value.untyped_storage().nbytes(), at)
    storage = storages.setdefault(storage_id(value), torch.UntypedStorage(nbytes, device="meta"))
    sizes, strides = ([traced_size(n, at) for n in part] for part in (value.shape, value.stride()))
    twin = torch.empty(0, dtype=value.dtype, device="meta")
    return twin.set_(storage, traced_size(value.storage_offset(), at), sizes, strides)


def traced_size(size: Any, at: Assignment | None = None) -> int:
    """The value that a size had in the trace. Unlike `int`, this adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    known = expression_of(size).xreplace({**traced_values(shape_env_of(size)), **(at or {})})
    symbols = getattr(known, "free_symbols", ())
    return int(known.xreplace(dict.fromkeys(symbols, _GUESSED_SIZE)) if symbols else known)


def describe(value: Any) -> str:
    """A value in a few words: "bfloat16[8, 64]"."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dtype = str(value.dtype).removeprefix("torch.")
    text = f"{dtype}{list(value.shape)}"
    if value.layout == torch.strided and not value.is_contiguous():
        text += f" strides {list(value.stride())}"
    return text
