"""The state that a program touches outside its inputs: globals, class attributes and the like.

vkpass watches the operands of each op. A tensor that the run was not given and did not make is
such outside state. It is saved before the op uses it, and restored when the run ends.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from vkpass.compat.core import generator_id, no_dispatch_modes, storage_id
from vkpass.ops.origin import is_users_module
from vkpass.results import Undecidable
from vkpass.values import saving
from vkpass.values.holders import Holder, Variables
from vkpass.values.reachable import Reach, Scope
from vkpass.values.saving import SavedContents, SavedMemory, SavedValues, saved, undo_later
from vkpass.values.tensors import is_real, is_strided, tensors_in, view_like, whole_storage

LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
"""`torch.tensor` makes its result without an op, and then passes it to one of these."""

_COUNTERS = (int, float)
_FLAGS = (*_COUNTERS, bool, str, type(None), torch.dtype, torch.device)


@dataclass
class Touched:
    """One storage of outside state. It is held weakly, so that of a temporary tensor drops out."""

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
    """This frame and its callers are not part of the run."""
    cleanup: ExitStack
    own: dict[int, bool] = field(default_factory=dict)
    """The storages that the run was given or made, and whether each depends on an input."""
    touched: set[int] = field(default_factory=set)
    memory: SavedMemory = field(default_factory=SavedMemory)
    values: SavedValues = field(default_factory=SavedValues)
    contents: list[SavedContents] = field(default_factory=list)
    restored: list[SavedContents] = field(default_factory=list)
    """Those that have left `contents`, because their tensors have been restored."""
    removed_tensors: bool = False
    traced_state: bool = False
    generators: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    """For each generator that the run drew from, a function that gives its final state."""
    new_generators: set[int] = field(default_factory=set)
    """The generators that no earlier run drew from. This run may have created them."""

    def restore_tensors(self, contents: SavedContents) -> None:
        self.removed_tensors |= contents.restore_tensors()
        self.contents.remove(contents)
        self.restored.append(contents)


class Footprint:
    """What the runs of one program have touched so far."""

    def __init__(self) -> None:
        self.storages: WeakKeyDictionary[torch.UntypedStorage, Touched] = WeakKeyDictionary()
        self.stores_tensors = False
        """True once a run has stored a tensor in a variable or a container from outside."""
        self.is_traced = False
        """The model is compared with its trace, where a generator that it creates is a constant."""
        self._surroundings: list[Reach] = []
        self._holders: dict[Hashable, Holder] = {}
        """Those of the surroundings, once each: the functions of a library reach the same ones."""
        self._generators: dict[int, torch.Generator] = {}
        self._scanned: dict[int, CodeType] = {}  # Code that Dynamo made may not be hashable.
        self._run: _Run | None = None

    @property
    def _current(self) -> _Run:
        assert self._run is not None, "this works only inside `kept`"
        return self._run

    def surround(self, reach: Reach) -> None:
        """Save the containers of `reach` in every run, and name tensors by its paths."""
        self._surroundings.append(reach)
        for holder in reach.holders:
            self._holders.setdefault(holder.identity, holder)

    def include(self, tensors: Mapping[str, Tensor]) -> None:
        """Save these tensors in every run, whether or not an op is seen to use them."""
        for name, tensor in tensors.items():
            if is_real(tensor):
                self._entry(tensor, name)

    def name(self, tensor: Tensor) -> str | None:
        """What the user's code calls a tensor, if a run has touched its storage."""
        entry = self.storages.get(tensor.untyped_storage()) if is_real(tensor) else None
        return None if entry is None else _path_to(tensor, self._surroundings) or entry.name

    @contextmanager
    def kept(self) -> Iterator[None]:
        """One run. Whatever it touches and does not `own` is restored afterwards."""
        with saving.undoing() as cleanup:
            contents = SavedContents(self._holders.values())
            cleanup.callback(setattr, self, "_run", self._run)
            run = self._run = _Run(sys._getframe(2), cleanup, contents=[contents])
            for storage, entry in list(self.storages.items()):
                self._save(entry.tensor(storage))
            for generator in list(self._generators.values()):
                cleanup.callback(saved(generator))
            for reach in self._surroundings:
                run.values.save(reach, run.own, run.memory)
            cleanup.callback(self._restore, run, contents)
            yield

    def _restore(self, run: _Run, contents: SavedContents) -> None:
        run.restore_tensors(contents)
        written = run.memory.restore()
        for flat in written:
            self.storages[flat.untyped_storage()].written |= storage_id(flat) not in run.own
        run.values.restore()
        # A cache's length, or a flag that says a table is built, must go back with the tensors.
        if run.removed_tensors or run.traced_state or written:
            for each in run.restored:
                each.restore_scalars(_FLAGS if run.removed_tensors else _COUNTERS)
        for function in {f for reach in self._surroundings for f in reach.memoised}:
            saving.forget_fake_results(function)

    def note_traced_state(self) -> None:
        """Restore counters as after a write. A trace advances them, yet writes no real memory."""
        self._current.traced_state = True

    def own(self, value: Any, *, derived: bool = True) -> None:
        """Say that the run made the tensors in `value`, unless they are views of outside ones."""
        if run := self._run:
            for tensor in filter(is_real, tensors_in(value)):
                if (key := storage_id(tensor)) not in run.memory.storages:
                    run.own[key] = derived or run.own.get(key, False)

    def touch(self, operands: Any, op: Any = None) -> bool:
        """Call this before an op uses `operands`. True if one of them depends on an input.

        `op` is the custom op whose body is running, if any.
        """
        run, derived = self._run, False
        if run is None:
            return derived
        self._scan_frames(run)
        for tensor in filter(is_real, tensors_in(operands)):
            key = storage_id(tensor)
            derived |= run.own.get(key, False)
            if key not in run.own:
                entry = self._entry(tensor)
                entry.runs += key not in run.touched
                run.touched.add(key)
                self._save(tensor)
            if op is not None and key in run.memory.storages:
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

        def note_final_state() -> None:  # this runs before the generator is restored
            run.generators[key] = generator.get_state().clone

        undo_later(note_final_state)

    def generator_states(self) -> list[bytes]:
        return sorted(state().numpy().tobytes() for state in self._current.generators.values())

    def stored(self) -> dict[str, Tensor]:
        """The tensors that this run has put into outside containers, by path.

        A new entry that depends on no input is only a cached table, and is left out.
        """
        run, found = self._current, {}
        for contents in run.contents:
            self.stores_tensors |= any(contents.with_other_tensors())
            for path, old, new in contents.assigned():
                replaces = any(True for _ in tensors_in(old))
                for name, tensor in Reach.of({path: new}).tensors.items():
                    if is_strided(tensor) and (replaces or run.own.get(storage_id(tensor))):
                        found[name] = tensor
        return found | run.values.changed(run.own, run.memory)

    def missed_stores(self) -> bool:
        """True if this run found a container or a generator too late, so it has to be repeated."""
        return self._current.removed_tensors or bool(self._current.new_generators)

    def changed(self) -> Iterator[str]:
        """The names of what this run has written to or replaced so far."""
        run = self._current
        yield from (self.storages[flat.untyped_storage()].name for flat in run.memory.written())
        yield from run.memory.moved()
        yield from (path for contents in run.contents for path, _, _ in contents.assigned())

    def detached(self, values: Iterable[Any]) -> list[Any]:
        """`values`, with copies of the tensors that the end of the run will restore."""
        return self._current.memory.detached(values)

    def overwrite(self, original: Tensor, stand_in: Tensor) -> None:
        """Give an outside tensor the contents of its stand-in's storage, for this run."""
        self._entry(original)
        self._save(original)
        self._current.own[storage_id(original)] = True
        target, source = (whole_storage(t, t.dtype) for t in (original, stand_in))
        if len(target) != len(source):
            raise Undecidable(f"{self.name(original)} is state, which cannot take another size")
        # Memory that is mapped from a file may be read-only.
        if not saving.same_bytes(whole_storage(target), whole_storage(source.to(target.dtype))):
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
        run = self._current
        if storage_id(tensor) not in run.own:
            run.memory.save(tensor, self._entry(tensor).name, run.cleanup)

    def _scan_frames(self, run: _Run) -> None:
        """Save the variables of each of the user's functions, the first time that it is running."""
        for frame in _users_frames(run.root):
            if id(frame.f_code) not in self._scanned:
                self._scanned[id(frame.f_code)] = frame.f_code
                roots: dict[str, Any] = {"": Variables.of_frame(frame)}
                if "self" in frame.f_locals:
                    roots[type(frame.f_locals["self"]).__name__] = type(frame.f_locals["self"])
                reach = Reach.of(roots, Scope.SURROUNDINGS)
                self.surround(reach)
                run.contents.append(SavedContents(reach.holders))
                undo_later(partial(run.restore_tensors, run.contents[-1]))
                run.values.save(reach, run.own, run.memory)


def _users_frames(root: FrameType) -> list[FrameType]:
    frame: FrameType | None = sys._getframe()
    frames = []
    while frame is not None and frame is not root:
        if is_users_module(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _path_to(tensor: Tensor, reaches: Iterable[Reach]) -> str | None:
    """The path of the tensor itself, or else of another view of its storage."""
    known = [pair for reach in reaches for pair in reach.tensors.items() if is_real(pair[1])]
    views = [(path, other) for path, other in known if storage_id(other) == storage_id(tensor)]
    return next((path for path, other in views if other is tensor), views[0][0] if views else None)
