"""The state that a program touches outside its inputs: globals, class attributes and the like.

It is found by watching the operands of each op, saved before the first op uses it, and put back
when the run ends.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy
import torch
from torch import Tensor

from vkpass.compat.core import FakeTensor, generator_id, no_dispatch_modes, storage_id
from vkpass.compat.tracing import place_of, tensor_untouched
from vkpass.ops.origin import is_users_module
from vkpass.results import Undecidable
from vkpass.values.lending import (
    GENERATORS,
    Contents,
    forget_fake_results,
    saved,
    undo_later,
    undoing,
)
from vkpass.values.reachable import Reach, Scope, Variables
from vkpass.values.tensors import is_strided, tensors_in, view_like, whole_storage

LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
"""`torch.tensor` makes its result with no op, and then shows it to one of these."""

_COUNTERS = (int, float)
_FLAGS = (*_COUNTERS, bool, str, type(None), torch.dtype, torch.device)


@dataclass
class Touched:
    """One storage from outside. It is not kept alive, so a temporary tensor drops out."""

    name: str
    original: "ref[Tensor]"
    layout: Tensor
    """A meta tensor with the layout of the original."""
    device: torch.device
    runs: int = 0
    written: bool = False
    ops: set[Any] = field(default_factory=set)
    """The custom ops that touched it."""

    def tensor(self, storage: torch.UntypedStorage) -> Tensor:
        original = self.original()
        if original is not None and original.untyped_storage() is storage:
            return original
        flat = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
        return view_like(flat, self.layout)


@dataclass
class _Run:
    root: FrameType
    """The frames from here outwards are not part of the run."""
    stack: ExitStack
    contents: list[Contents]
    own: dict[int, bool] = field(default_factory=dict)
    """The storages that the run was given or made, and whether each depends on an input."""
    memory: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each saved storage, and a copy of its bytes."""
    objects: dict[int, tuple[Tensor, str, Any]] = field(default_factory=dict)
    """Each saved tensor, with its name and its place in memory."""
    arrays: dict[int, tuple[str, numpy.ndarray, numpy.ndarray]] = field(default_factory=dict)
    """Each saved NumPy array, with its path and a copy."""
    named: dict[int, tuple[str, Tensor, Tensor, bool]] = field(default_factory=dict)
    """Each tensor that the code can name, with its path, its `.data` and `requires_grad`.

    No op shows an assignment to either of those.
    """
    ended: list[Contents] = field(default_factory=list)
    """The contents whose tensors have been put back, the latest to be saved first."""
    took_tensors_out: bool = False
    traced_state: bool = False
    touched: set[int] = field(default_factory=set)
    generators: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    """For each generator that the run drew from, the state that it left it in."""
    new_generators: set[int] = field(default_factory=set)
    """The generators that no earlier run drew from. This run may have created them."""


class Footprint:
    """What the runs of one program have touched so far."""

    def __init__(self) -> None:
        self.storages: WeakKeyDictionary[torch.UntypedStorage, Touched] = WeakKeyDictionary()
        self.stores_tensors = False
        """True once a run has stored a tensor in a variable or a container from outside."""
        self.is_traced = False
        """The model is compared with its trace, where a generator that it creates is a constant."""
        self._surroundings: list[Reach] = []
        self._generators: dict[int, torch.Generator] = {}
        self._scanned: set[CodeType] = set()
        self._run: _Run | None = None

    def surround(self, reach: Reach) -> None:
        """Guard the containers of `reach` in every run, and take names from it."""
        self._surroundings.append(reach)

    def include(self, tensors: Mapping[str, Tensor]) -> None:
        """Guard these tensors in every run, whether or not an op is seen to use them."""
        for name, tensor in tensors.items():
            if _is_real(tensor):
                self._entry(tensor, name)

    def name(self, tensor: Tensor) -> str | None:
        """What the user's code calls a tensor, if a run has touched its storage."""
        entry = self.storages.get(tensor.untyped_storage()) if _is_real(tensor) else None
        return None if entry is None else _path_to(tensor, self._surroundings) or entry.name

    @contextmanager
    def kept(self) -> Iterator[None]:
        """One run. Whatever it touches and does not `own` is put back afterwards."""
        with undoing() as stack:
            contents = Contents(h for reach in self._surroundings for h in reach.holders)
            stack.callback(setattr, self, "_run", self._run)
            self._run = _Run(sys._getframe(2), stack, [contents])
            for storage, entry in list(self.storages.items()):
                self._save(entry.tensor(storage))
            for generator in list(self._generators.values()):
                stack.callback(saved(generator))
            for reach in self._surroundings:
                self._save_values_in(reach)
            stack.callback(self._end, self._run, contents)
            yield

    def _end(self, run: _Run, contents: Contents) -> None:
        self._restore_tensors(contents)
        wrote = self._restore_memory()
        for _, tensor, data, required in run.named.values():
            if storage_id(tensor) != storage_id(data):
                tensor.data = data
            if tensor.is_leaf and tensor.requires_grad != required:
                tensor.requires_grad = required
        for _, array, old in reversed(run.arrays.values()):
            if _has_changed(array, old):
                numpy.copyto(array, old)
        # A flag that says a table is built, or the length of a cache, has to go back with it.
        if run.took_tensors_out or run.traced_state or wrote:
            for each in run.ended:
                each.restore_plain(_FLAGS if run.took_tensors_out else _COUNTERS)
        for function in {f for reach in self._surroundings for f in reach.memoised}:
            forget_fake_results(function)

    def _restore_tensors(self, contents: Contents) -> None:
        assert self._run is not None
        self._run.took_tensors_out |= contents.restore_tensors()
        self._run.contents.remove(contents)
        self._run.ended.append(contents)

    def note_traced_state(self) -> None:
        """A trace writes to no real memory, but it does advance the counters that go with it."""
        assert self._run is not None
        self._run.traced_state = True

    def own(self, value: Any, *, derived: bool = True) -> None:
        """Say that the run made the tensors in `value`, unless they are views of outside ones."""
        if run := self._run:
            for tensor in filter(_is_real, tensors_in(value)):
                if (key := storage_id(tensor)) not in run.memory:
                    run.own[key] = derived or run.own.get(key, False)

    def touch(self, operands: Any, op: Any = None) -> bool:
        """Call this before an op uses `operands`. True if one of them depends on an input.

        `op` is the custom op whose body is running, if any.
        """
        run, derived = self._run, False
        if run is None:
            return derived
        self._scan_frames(run)
        for tensor in filter(_is_real, tensors_in(operands)):
            key = storage_id(tensor)
            derived |= run.own.get(key, False)
            if key not in run.own:
                entry = self._entry(tensor)
                entry.runs += key not in run.touched
                run.touched.add(key)
                self._save(tensor)
            if op is not None and key in run.memory:
                self._entry(tensor).ops.add(op)
        return derived

    def include_generator(self, generator: torch.Generator) -> None:
        """Say that a generator outlives the call, so that its final state is a result."""
        self._generators.setdefault(generator_id(generator), generator)

    def draws_from(self, generator: torch.Generator, op: Any = None) -> None:
        """Call this before an op uses a generator that it was given. `op` is as for `touch`.

        A generator that the call creates for itself is no state. No op shows its creation, so a
        generator counts as state only once a second run draws from it.
        """
        run, key = self._run, generator_id(generator)
        if run is None or key in run.generators or key in run.new_generators:
            return
        undo_later(saved(generator))
        is_known = key in self._generators
        self.include_generator(generator)
        if not (is_known or (self.is_traced and op is None)):
            run.new_generators.add(key)
            return
        run.generators[key] = self._generators[key].get_state

        def note_final_state() -> None:  # before the end of a lending puts the generator back
            run.generators[key] = generator.get_state().clone

        undo_later(note_final_state)

    def generator_states(self) -> list[bytes]:
        assert self._run is not None
        return sorted(state().numpy().tobytes() for state in self._run.generators.values())

    def stored(self) -> dict[str, Tensor]:
        """The tensors that this run has put into containers from outside, by path.

        A new entry that depends on no input is only a cached table, and is left out.
        """
        assert self._run is not None
        found: dict[str, Tensor] = {}
        for contents in self._run.contents:
            for holder, held in contents.with_other_tensors():
                self.stores_tensors, before = True, dict(held)
                for path, key, value in holder.paths():
                    new = {} if before.get(key) is value else Reach.of({path: value}).tensors
                    replaces = any(True for _ in tensors_in(before.get(key)))
                    found |= {
                        name: tensor
                        for name, tensor in new.items()
                        if is_strided(tensor)
                        and (replaces or self._run.own.get(storage_id(tensor)))
                    }
        for path, tensor, data, _ in self._run.named.values():
            if storage_id(tensor) != storage_id(data):
                found[path] = tensor
        lasting = [flat for key, (flat, _) in self._run.memory.items() if key in self._run.own]
        for path, array, old in self._run.arrays.values():
            if _has_changed(array, old) and not _lies_in(array, lasting):
                with no_dispatch_modes():
                    found[path] = torch.from_numpy(array.copy())
        return found

    def missed_stores(self) -> bool:
        """True if this run discovered a container or a generator, and only another can judge it."""
        assert self._run is not None
        return self._run.took_tensors_out or bool(self._run.new_generators)

    def changed(self) -> Iterator[str]:
        """The names of what this run has written to or replaced so far."""
        assert self._run is not None
        for flat, old in self._run.memory.values():
            if not _same_bytes(flat, old):
                yield self.storages[flat.untyped_storage()].name
        for tensor, name, place in self._run.objects.values():
            if place_of(tensor) != place:
                yield name
        for contents in self._run.contents:
            for holder, held in contents.with_other_tensors():
                before = dict(held)
                yield from (p for p, key, value in holder.paths() if before.get(key) is not value)

    def detached(self, values: Iterable[Any]) -> list[Any]:
        """`values`, with copies of those whose memory the end of the run will put back."""
        assert self._run is not None
        memory, copies = self._run.memory, {}

        def moved(tensor: Tensor) -> Tensor:
            if (key := storage_id(tensor)) not in copies:
                copies[key] = whole_storage(tensor).clone()
            return view_like(copies[key], tensor)

        with no_dispatch_modes():
            return [moved(v) if _is_real(v) and storage_id(v) in memory else v for v in values]

    def overwrite(self, original: Tensor, stand_in: Tensor) -> None:
        """Give an outside tensor the contents of its stand-in's storage, for this run."""
        assert self._run is not None
        self._entry(original)
        self._save(original)
        self._run.own[storage_id(original)] = True
        target, source = (whole_storage(t, t.dtype) for t in (original, stand_in))
        if len(target) != len(source):
            raise Undecidable(f"{self.name(original)} is state, which cannot take another size")
        # Memory that is mapped from a file may not take a write at all.
        if not _same_bytes(whole_storage(target), whole_storage(source.to(target.dtype))):
            target.copy_(source)

    def _entry(self, tensor: Tensor, name: str | None = None) -> Touched:
        storage = tensor.untyped_storage()
        if storage not in self.storages:
            with no_dispatch_modes():
                flat = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
                layout = view_like(flat, tensor)
            name = name or self._find_name(tensor)
            self.storages[storage] = Touched(name, ref(tensor), layout, tensor.device)
        return self.storages[storage]

    def _find_name(self, tensor: Tensor) -> str:
        if path := _path_to(tensor, self._surroundings):
            return path
        for frame in _users_frames(self._run.root) if self._run else ():
            if path := _path_to(tensor, [Reach.of(frame.f_locals, Scope.SURROUNDINGS)]):
                return path
        return f"outside tensor {len(self.storages) + 1}"

    def _save(self, tensor: Tensor) -> None:
        run = self._run
        assert run is not None
        if storage_id(tensor) in run.own:
            return
        with no_dispatch_modes():
            if id(tensor) not in run.objects:
                run.objects[id(tensor)] = tensor, self._entry(tensor).name, place_of(tensor)
                run.stack.enter_context(tensor_untouched(tensor))
            if storage_id(tensor) not in run.memory:
                flat = whole_storage(tensor)
                run.memory[storage_id(tensor)] = flat, flat.clone()

    def _restore_memory(self) -> bool:
        """True if some had changed. The oldest copy goes last, as storages may share memory."""
        assert self._run is not None
        changed = False
        for key, (flat, old) in reversed(self._run.memory.items()):
            if not _same_bytes(flat, old):
                changed = True
                self.storages[flat.untyped_storage()].written |= key not in self._run.own
                with no_dispatch_modes():
                    flat.copy_(old)
        return changed

    def _save_values_in(self, reach: Reach) -> None:
        run = self._run
        assert run is not None
        for path, value in reach.values.items():
            if isinstance(value, GENERATORS):
                undo_later(saved(value))
            if _is_real(value) and value.is_leaf and storage_id(value) not in run.own:
                with no_dispatch_modes():
                    run.named.setdefault(id(value), (path, value, value.data, value.requires_grad))
            is_new = _is_own_array(value) and id(value) not in run.arrays
            if is_new and not _lies_in(value, [flat for flat, _ in run.memory.values()]):
                run.arrays[id(value)] = path, value, value.copy()

    def _scan_frames(self, run: _Run) -> None:
        """Guard the variables of each function of the user's, once it is seen to run."""
        for frame in _users_frames(run.root):
            if frame.f_code not in self._scanned:
                self._scanned.add(frame.f_code)
                roots: dict[str, Any] = {"": Variables.of_frame(frame)}
                if "self" in frame.f_locals:
                    roots[type(frame.f_locals["self"]).__name__] = type(frame.f_locals["self"])
                reach = Reach.of(roots, Scope.SURROUNDINGS)
                self._surroundings.append(reach)
                run.contents.append(Contents(reach.holders))
                undo_later(partial(self._restore_tensors, run.contents[-1]))
                self._save_values_in(reach)


def _is_own_array(value: Any) -> bool:
    """A NumPy array of numbers that can be written, and is no view of a tensor or of a file."""
    if type(value) is not numpy.ndarray or isinstance(value.base, Tensor):
        return False
    return value.flags.writeable and value.dtype.kind in "biufc"


def _has_changed(array: numpy.ndarray, old: numpy.ndarray) -> bool:
    return array.shape == old.shape and array.tobytes() != old.tobytes()


def _lies_in(array: numpy.ndarray, storages: Iterable[Tensor]) -> bool:
    start = array.ctypes.data
    spans = ((flat.data_ptr(), flat.data_ptr() + len(flat)) for flat in storages if flat.is_cpu)
    return any(low < start + array.nbytes and start < high for low, high in spans)


def _is_real(value: Any) -> bool:
    return is_strided(value) and not isinstance(value, FakeTensor)


def _same_bytes(left: Tensor, right: Tensor) -> bool:
    with no_dispatch_modes():
        return left.is_meta or torch.equal(left, right)


def _users_frames(root: FrameType) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    frames = []
    while frame is not None and frame is not root:
        if is_users_module(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    return iter(frames)


def _path_to(tensor: Tensor, reaches: Iterable[Reach]) -> str | None:
    """The path of the tensor itself, or else of another view of its storage."""
    known = [pair for reach in reaches for pair in reach.tensors.items() if _is_real(pair[1])]
    views = [(path, other) for path, other in known if storage_id(other) == storage_id(tensor)]
    return next((path for path, other in views if other is tensor), views[0][0] if views else None)
