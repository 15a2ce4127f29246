"""Run ops on tensors of real numbers.

The program gets sealed tensors, so its Python code cannot depend on an element. Each op also runs
for real on the CPU tensors inside them. That gives the dtypes, shapes and aliasing of its results,
and the values of constants. The other elements of those tensors mean nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor

from vkpass.compat.core import pytree, storage_id
from vkpass.compat.dispatch import call_kernel, is_composite, is_written_in_python
from vkpass.compat.sealed_tensors import SealedTensor
from vkpass.numeric.running.machine import RunMode
from vkpass.ops import effects
from vkpass.ops.declarations import Declarations
from vkpass.reals import rules
from vkpass.reals.algebra import Algebra
from vkpass.reals.calls import Call, map_tensors
from vkpass.reals.memory import Memory, layout_of
from vkpass.reals.numbers import Range, Real
from vkpass.results import Undecidable
from vkpass.values.footprint import LIFTS, Footprint
from vkpass.values.tensors import is_strided, tensors_in, whole_storage

_CPU = torch.device("cpu")
_SHAPE_ONLY = frozenset(
    ["full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones"]
)
_DEPENDS_ON_DATA = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
_READS_STORAGE = "as_strided", "reshape_alias", "empty", "resize"
"""An op with such a word in its name depends on more than the elements of its operands."""
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_MULTIPLICATIONS_PER_ELEMENT = 256  # about as many as take the time of one elementwise result
_UNWRITTEN = count()


@dataclass
class Allowance:
    """How many elements a proof may compute in all."""

    limit: int
    spent: int = 0

    @property
    def is_spent(self) -> bool:
        return self.spent > self.limit

    def spend(self, elements: int) -> None:
        self.spent += elements
        if self.is_spent:
            raise Undecidable(f"the proof needs more than its limit of {self.limit:,} elements")


class Machine(RunMode):
    def __init__(self, algebra: Algebra, declarations: Declarations, allowance: Allowance) -> None:
        super().__init__()
        self.algebra, self.memory = algebra, Memory(algebra)
        self._declarations, self.allowance = declarations, allowance
        self.footprint = Footprint()
        """Takes back the tensors that the body of an op stores in the user's variables."""
        self.opened: set[str] = set()
        """The ops that ran as their Python body or their reference."""
        self.failure: Exception | None = None
        """The first error. It stands even if the body of an op catches it."""
        self.read_only: set[int] = set()
        """The storages of the graph's constants."""

    def seal(self, inner: Tensor, device: torch.device) -> Tensor:
        if not is_strided(inner) or inner.is_complex() or inner.is_neg():
            raise Undecidable("a tensor is not a plain tensor of real numbers")
        return SealedTensor(inner, device, self._leaked)

    def unseal(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, SealedTensor) or tensor.on_leak != self._leaked:
            raise Undecidable("it uses a tensor from outside its arguments")
        return tensor.wrapped

    def _leaked(self) -> NoReturn:
        error = Undecidable("it reaches memory directly, as a kernel does; give it a reference")
        self.failure = self.failure or error
        raise error

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            self.footprint.touch(())
            return self._dispatch(op, args, kwargs or {})
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not effects.is_operator(op):
            raise Undecidable(f"there is no rule for {op}")
        hidden = effects.is_collective(op) or self._declarations.is_stateful(op)
        if hidden or effects.draws_random(op, args, kwargs):
            raise Undecidable(f"{op} depends on more than its arguments")
        devices = [tensor.device for tensor in tensors_in((args, kwargs))]
        device = kwargs.get("device") or next((d for d in devices if d != _CPU), _CPU)
        if op in LIFTS and not isinstance(args[0], SealedTensor):
            if not args[0].untyped_storage().resizable():  # it shares a NumPy array's memory
                raise Undecidable("it uses an array from outside its arguments")
            return self.seal(args[0].to(_CPU, copy=True), device)
        reference = self._declarations.reference_for(op)
        if reference or effects.is_custom(op):
            if not (reference or is_written_in_python(op)):
                raise Undecidable(f"{op} is not written in Python; give it a reference")
            self.opened.add(str(op))
            with self:
                if reference:
                    return reference(*args, **kwargs)
                return call_kernel(op, device, args, kwargs)
        if op is torch.ops.aten.detach_.default:  # `torch.tensor` calls it in the body of an op
            return args[0]
        if op.namespace not in ("aten", "prims") or torch.Tag.inplace_view in op.tags:
            raise Undecidable(f"there is no rule for {op}")
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if effects.is_check(op):  # the judge looks for dropped checks separately
            return None
        sealed = {id(self.unseal(tensor)): tensor for tensor in tensors_in((args, kwargs))}
        args, kwargs = map_tensors(self.unseal, (args, kwargs))
        result = self._call(op, args, {**kwargs, "device": _CPU} if "device" in kwargs else kwargs)
        written = sealed if effects.declared_writes(op) else {}

        def sealed_result(inner: Tensor) -> Tensor:
            return written[id(inner)] if id(inner) in written else self.seal(inner, device)

        return map_tensors(sealed_result, result)

    def _call(self, op: Any, args: Any, kwargs: Any) -> Any:
        memory, bound = self.memory, effects.bind(op, args, kwargs)
        name = op.overloadpacket.__name__.removesuffix("_")
        operands = list(tensors_in(bound))
        if effects.is_view(op):
            views = op(*args, **kwargs)
            if not set(map(storage_id, tensors_in(views))) <= set(map(storage_id, operands)):
                raise Undecidable(f"{op} made a copy in place of a view")
            return views
        targets = list(tensors_in([bound[n] for n in effects.written_arguments(op, bound)]))
        if any(storage_id(target) in self.read_only for target in targets):
            raise Undecidable("it writes to a constant of the graph")
        self.allowance.spend(_work(name, bound, operands))
        if op in effects.ALLOCATORS:
            return self._unwritten(op(*args, **kwargs))
        if any(word in name for word in _READS_STORAGE):
            raise Undecidable(f"there is no rule for {op}")
        if (name in _SHAPE_ONLY and not targets) or all(map(memory.is_constant, operands)):
            return op(*args, **kwargs)
        _require_plain_call(op, name, bound, targets)
        for target in targets:
            memory.prepare_write(target)
        values = {id(tensor): memory.read(tensor) for tensor in operands}
        layouts = list(map(layout_of, targets))
        result = op(*args, **kwargs)
        results = targets or [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
        if not all(map(is_strided, results)) or layouts != list(map(layout_of, targets)):
            raise Undecidable(f"there is no rule for {op}")
        self.allowance.spend(sum(tensor.numel() for tensor in results))
        call = Call(self.algebra, op, name, bound, values, results)
        # Some prims share a name with an aten op, yet mean something else.
        is_known = op.namespace == "aten" or name in rules.CASTS
        meanings = (is_known and (call.by_rule() or call.as_move(memory))) or call.uninterpreted()
        for tensor, meaning in zip(results, meanings, strict=True):
            memory.write(tensor, meaning)
        return result

    def _unwritten(self, tensor: Tensor) -> Tensor:
        """New memory is equal to nothing else, and may hold NaN."""
        flat = whole_storage(tensor, tensor.dtype)
        whole_storage(tensor).zero_()
        residues = self.algebra.field.variable(("unwritten", next(_UNWRITTEN)), len(flat))
        self.memory.write(flat, Real(self.algebra, residues, range=Range.PARTIAL))
        return tensor


def _work(name: str, bound: Mapping[str, Any], operands: Sequence[Tensor]) -> int:
    """What a call costs besides its results."""
    if name in _PRODUCTS:
        left, right = operands[-2:] if "out" not in bound else operands[-3:-1]
        return left.numel() * right.shape[-1] // _MULTIPLICATIONS_PER_ELEMENT
    return prod(bound.get("size") or [0])


def _require_plain_call(op: Any, name: str, bound: dict[str, Any], targets: list[Tensor]) -> None:
    operands = list(tensors_in(bound))
    if name == "index":  # only a mask makes its shape depend on data
        depends = any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
    else:
        depends = not _DEPENDS_ON_DATA.isdisjoint(op.tags)
    if depends:
        raise Undecidable(f"{op} turns the values of a tensor into a size or a Python number")
    if not targets:
        if effects.aliased_arguments(op, bound):
            raise Undecidable(f"there is no rule for {op}")
        return
    target, written = targets[0], effects.declared_writes(op)
    is_out = written == ("out",) and {tensor.dtype for tensor in operands} <= rules.FLOATS
    if len(targets) > 1 or not (is_out or (written == ("self",) and target is bound["self"])):
        raise Undecidable(f"there is no rule for the writes of {op}")
    sharing = (tensor for tensor in operands if storage_id(tensor) == storage_id(target))
    if any(layout_of(tensor) != layout_of(target) for tensor in sharing):
        raise Undecidable(f"{op} writes to memory that it also reads")
    is_read = sum(storage_id(tensor) == storage_id(target) for tensor in operands) > 1
    if is_read and torch.Tag.pointwise not in op.tags and name != "copy":
        raise Undecidable(f"{op} writes to memory that it also reads")
