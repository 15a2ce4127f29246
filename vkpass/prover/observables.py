"""Everything that a caller can observe of a symbolic run, and the comparison of two of those."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vkpass.prover.boundary import Constants, Inputs
from vkpass.prover.machine import Machine, Stream
from vkpass.prover.sizes import Size, tidy
from vkpass.prover.terms import Refinement, Term
from vkpass.prover.values import Refusal, Storage, Tensor, as_lists, members, signature, substitute

Event = tuple[str, Term] | None
"""A write that the caller can see, as a name and a new value, or None for a run-time check."""


@dataclass
class Observables:
    machine: Machine
    facts: dict[str, tuple[Hashable, str]]
    """Facts that must not change, by description. Each comes with its text for a message."""
    terms: dict[str, Term]
    """What must be equal wherever it was defined before the pass."""
    writes_constants: bool
    events: list[Event]


def observe(
    machine: Machine,
    returned: Any,
    inputs: Inputs,
    values: list[Any],
    names: list[str],
    donated: Collection[int],
    constants: Constants,
) -> Observables:
    """Collect what a caller can observe. `values` are the inputs after the graph has run."""
    memory = machine.memory
    if constants.relaid() or any(values[i].layout != view[0] for i, view in inputs.views.items()):
        raise Refusal("it changes the shape or strides of an input or a constant")
    terms = {stream.value: term for stream, term in machine.streams.items()}
    # For each storage that the caller can reach: its identity, its name and its base offset.
    homes: dict[Storage, tuple[Hashable, str, Size]] = {}
    for group in inputs.groups:
        if not all(i in donated for i in group):
            storage, name = values[group[0]].storage, f"input {names[group[0]]}"
            homes[storage] = group[0], name, 0
            terms[f"the final value of {name}"] = storage.content
    written = [storage for storage in constants.identities if storage in memory.written]
    for storage in written:
        terms[f"the final value of constant {constants.identities[storage][0]}"] = storage.content
    reachable: dict[Hashable, str] = {
        Stream.ORDERED: "the state of a stateful op or a collective",
        **{storage: name for storage, (_, name, _) in homes.items()},
        **{storage: f"constant {constants.identities[storage][0]}" for storage in written},
    }
    seen = (event for event in memory.log if event is None or event[0] in reachable)
    events = [event and (reachable[event[0]], event[1]) for event in seen]

    structure = signature(as_lists(substitute(returned, Tensor, lambda tensor: Tensor)), [])
    facts = {"the structure of the outputs, or a scalar among them": (structure, "")}
    for position, output in enumerate(members(returned, Tensor)):
        name, storage = f"output {position}", output.storage
        terms[f"the value of {name}"] = memory.read(output)
        facts[f"the layout of {name}"] = output.layout.physical(), str(output.layout)
        if storage not in homes and storage in constants.identities:
            constant, identity = constants.identities[storage]
            homes[storage] = (position, identity), f"constant {constant}", 0
        if storage in homes:
            home, owner, start = homes[storage]
            shift = tidy(output.offset - start)
            facts[f"the memory of {name}"] = (home, shift), f"that of {owner} from byte {shift}"
        else:
            homes[storage] = name, name, output.offset
            facts[f"the memory of {name}"] = None, "its own"
    return Observables(machine, facts, terms, bool(written), events)


def compare(before: Observables, after: Observables) -> bool:
    """Raise `Refusal` unless `after` refines `before`. True if it defines undefined memory."""
    for what, (fact, wording) in before.facts.items():
        new_fact, new_wording = after.facts[what]
        if fact != new_fact:
            change = f": it was {wording}, and is {new_wording}" if wording else ""
            raise Refusal(f"{what} may differ{change}")
    for what in before.terms.keys() ^ after.terms.keys():
        raise Refusal(f"{what} may differ")
    refinement = Refinement()
    refined = any(term is not after.terms[what] for what, term in before.terms.items())
    for what, term in before.terms.items() if refined else ():
        if trail := refinement.mismatch(term, after.terms[what]):
            raise _refusal(f"{what} may differ", after.machine, [new for _, new in trail])
    images = refinement.images
    known = {(branch, images.get(term)) for branch, term in before.machine.calls} if images else ()
    for call in after.machine.calls:
        if call not in before.machine.calls and call not in known:
            raise _refusal("the pass adds a call, which might raise", after.machine, [call[1]])
    if name := written_too_early(before.events, after.events, images):
        raise Refusal(f"{name} is now written before a run-time check that used to guard it")
    _note_purity(before.machine, after.machine, images)
    return refined


def _refusal(reason: str, machine: Machine, trail: list[Term]) -> Refusal:
    """A refusal that names the innermost call on the path to the difference."""
    nodes = {term: node for (_, term), node in machine.calls.items()}
    last = trail[-1].children[:1] if trail[-1] not in nodes else ()
    blamed = next((nodes[term] for term in (*last, *reversed(trail)) if term in nodes), None)
    refusal = Refusal(reason)
    refusal.node = blamed.name if blamed else None
    return refusal


PURE_OPS = "these ops keep no state outside their arguments (the pass drops, merges or moves calls)"


def _note_purity(before: Machine, after: Machine, images: dict[Term, Term]) -> None:
    """Assume that the custom calls which the pass dropped, merged or moved are pure."""
    old = [(name, images.get(term, term)) for name, term in before.history]
    new = list(after.history)
    for _ in range(2):  # the common end, and then the common start
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        old.reverse()
        new.reverse()
    if names := [name for name, _ in old + new if name]:
        before.session.rely_on(PURE_OPS, *names)


def written_too_early(
    before: Sequence[Event], after: Sequence[Event], images: Mapping[Term, Term]
) -> str | None:
    """The name of a value that is now written before a check that used to come first, if any.

    A write may move after a check, as in functionalization: a failed check then changes less.
    """
    reached: set[tuple[str, Term]] = set()
    for old, new in zip(_between_checks(before), _between_checks(after), strict=False):
        reached.update((name, images.get(term, term)) for name, term in old)
        for name, term in dict(new).items():
            if (name, term) not in reached:
                return name
    return None


def _between_checks(events: Sequence[Event]) -> Iterator[list[tuple[str, Term]]]:
    """The writes that lead up to each check."""
    writes: list[tuple[str, Term]] = []
    for event in events:
        if event is None:
            yield writes
            writes = []
        else:
            writes.append(event)
