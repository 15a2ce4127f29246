"""A reference and a candidate as two functions of one list of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from vkpass import kernels
from vkpass.capture.example import Example
from vkpass.capture.invocation import Invocation, label_outputs
from vkpass.capture.reachable import Reach
from vkpass.capture.tensors import is_plain, same_bits
from vkpass.compat.triton_compiler import writes_unseen
from vkpass.numeric.structure import AFTER_THE_CALL
from vkpass.numeric.subjects import CallSubject
from vkpass.ops.declarations import Declarations


class Sides:
    """The inputs are the arguments, and what each side holds in a module or a closure.

    Two held tensors are one input if they are the same tensor, or have the same name and bits.
    """

    def __init__(
        self,
        reference: Any,
        candidate: Any,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        declarations: Declarations,
    ) -> None:
        first, second = (Invocation(side, args, kwargs) for side in (reference, candidate))
        given = first.example(declarations)
        values, names = list(given.values), list(given.names)
        positions: list[int] = []
        for name, tensor in zip(second.names, second.tensors, strict=True):
            position = _counterpart(name, tensor, given, second.tensors)
            if position is None:
                position = len(values)
                values.append(tensor)
                names.append(f"the candidate's {name}")
            positions.append(position)
        self.example = replace(given, values=values, names=names)

        self.unpaired = set(range(len(given.values))) ^ set(positions)
        if self.unpaired:
            # One side's tensor may be derived from another, as a packed weight is.
            arguments = set(map(id, Invocation(lambda *_, **__: None, args, kwargs).tensors))
            held = frozenset(i for i, value in enumerate(values) if id(value) not in arguments)
            if kernels.address_tables(values):  # either side may reach any of them
                self.unpaired = set()
            self.example = replace(self.example, pinned=held, donated=given.donated | self.unpaired)

        self.reference = Side(first, range(len(given.values)), declarations)
        self.candidate = Side(second, positions, declarations)


def _counterpart(name: str, tensor: Tensor, given: Example, own: list[Tensor]) -> int | None:
    for position, value in enumerate(given.values):
        if value is tensor:
            return position
    if name not in given.names:
        return None
    position = given.names.index(name)
    namesake = given.values[position]
    if any(namesake is other for other in own) or not (is_plain(namesake) and is_plain(tensor)):
        return None
    return (
        position if namesake.stride() == tensor.stride() and same_bits(namesake, tensor) else None
    )


class Side(CallSubject):
    def __init__(
        self, invocation: Invocation, positions: Sequence[int], declarations: Declarations
    ) -> None:
        super().__init__(self._call, declarations)
        self._invocation, self._positions = invocation, positions
        self._launches: dict[Any, kernels.KernelCall] = {}
        self.error: Exception | None = None
        """The last one that a call raised."""
        self.returned_something = False
        named = dict(zip(invocation.argument_names, invocation.args, strict=True))
        leaves = Reach.of({**named, **invocation.kwargs}).leaves.items()
        self._arrays = {p: a for p, a in leaves if isinstance(a, np.ndarray) and a.flags.writeable}

    def _call(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        saved = {path: array.copy() for path, array in self._arrays.items()}
        try:
            with kernels.stops_kept(), kernels.around_launches(self._remember):
                results = self._invocation.call([tensors[i] for i in self._positions])
        except Exception as error:
            self.error = error
            raise
        finally:  # a NumPy argument is not copied, so keep what was written and then undo it
            changed = {p: a for p, a in self._arrays.items() if a.tobytes() != saved[p].tobytes()}
            written = {p + AFTER_THE_CALL: label_outputs(a)["output"] for p, a in changed.items()}
            for path, array in changed.items():
                array[...] = saved[path]
        results.update(written)
        self.returned_something |= any(value is not None for value in results.values())
        return results

    @contextmanager
    def _remember(self, call: kernels.KernelCall) -> Iterator[None]:
        yield
        if call.written_elsewhere or call.kernel not in self._launches:
            self._launches[call.kernel] = call

    def hidden_writers(self) -> list[str]:
        """The kernels that it launched which write through stored addresses."""
        return [
            call.name
            for call in self._launches.values()
            if (call.written_elsewhere if call.interpreted else writes_unseen(call))
        ]
