"""Copy one rank's graph into the joined graph, and pause wherever the rank would wait."""

import operator
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from vkpass.compat.core import HigherOrderOperator, no_dispatch_modes, pytree, schema_of, storage_id
from vkpass.compat.distributed import unboxed
from vkpass.judging.effects import operators
from vkpass.ops.effects import bind, draws_random, is_collective, is_custom, is_operator
from vkpass.ops.nodes import effects_of, nodes_in, subgraphs
from vkpass.ops.ordering import may_communicate
from vkpass.ranks.builder import Builder, rank_of, storages
from vkpass.ranks.calls import READERS, UNWRAPS, WAITS, Pattern, Request, qualified
from vkpass.ranks.composites import COMPOSITES, Expander, Expansion
from vkpass.ranks.exchanges import Exchanges, Flight, Stuck
from vkpass.ranks.inputs import Symbols
from vkpass.results import Finding, Kind, Undecidable, brief
from vkpass.values.example import meta_twin
from vkpass.values.layouts import overlap
from vkpass.values.seeds import seed_generators
from vkpass.values.snapshot import attribute
from vkpass.values.tensors import is_strided, tensors_in, view_like

Pausing = Generator[Flight, None, Any]
"""Yields the flight that it waits for, until that has its results."""

_CALLS_ONE_GRAPH = {"control_deps": (1, 2), "invoke_subgraph": (0, 2)}
"""For each such higher-order op, the positions of its subgraph and of that graph's first input."""
_REAL_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
"""Fake tensors raise subclasses of these for what only they cannot do."""


@dataclass(frozen=True)
class Result:
    """A tensor that a flight returns. It has no node until the partners have made their calls."""

    flight: Flight
    position: int


def reseed(*numbers: int) -> None:
    """Comes before each draw, so that a rank's numbers do not depend on when the others draw."""
    seed_generators(hash(numbers) % 2**63)


@dataclass
class Walker:
    add: Builder
    exchanges: Exchanges
    expander: Expander
    symbols: Symbols
    seed: int
    blocking: bool
    """Whether c10d's in-place ops wait at once. A graph does not show where their waits were."""
    races: list[Finding] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    """The fake storages that the rank has written."""
    draws: int = 0
    awaited: set[int] = field(default_factory=set)
    """The positions of the inputs that the rank waits for before it uses them."""
    _inputs: Sequence[Any] = ()
    _flights: list[Flight] = field(default_factory=list)
    _phase: int = 0
    _fused: str | None = None
    _caller: Node | None = None

    @property
    def rank(self) -> int:
        return self.expander.rank.number

    def begin(self, inputs: Sequence[Any], in_flight: Iterable[int]) -> None:
        """An earlier graph, or the caller, may have started a collective that fills an input."""
        self._inputs = inputs
        for node in (inputs[position] for position in in_flight):
            request, text = Request(Pattern.RECEIVE, None, into=[node]), "an earlier collective"
            self._flights.append(Flight(self.expander.rank, node, request, None, [node], text=text))

    def finish(self, results: Any) -> Pausing:
        """The nodes of what a graph returns. Its caller may read those, and its inputs too."""
        results = yield from self._resolved(results)
        seen = [*pytree.tree_leaves(results), *self._inputs]
        for position, leaf in enumerate(seen):
            yield from self._touch("the caller", nodes_in(leaf), (), position)
        sends = (f for f in self._flights if f.request.pattern is Pattern.SEND)
        for number, send in enumerate(f for f in sends if not f.waits_when_used):
            how = f"nothing waits for {send.text}, so its buffer may be reused in flight"
            self._note_race(send, how, f"send {number}")
        return results

    def inline(self, expansion: Expansion) -> Pausing:
        leaves = yield from self.walk(expansion.module, expansion.inputs)
        return pytree.tree_unflatten(leaves, expansion.structure)

    def walk(self, module: GraphModule, inputs: Sequence[Any]) -> Pausing:
        values: dict[Node, Any] = {}
        remaining = iter(inputs)

        def load(argument: Any) -> Any:
            if isinstance(argument, torch.SymInt):
                return self.symbols.translated(self.rank, argument)
            return values[argument] if isinstance(argument, Node) else unboxed(argument)

        for node in module.graph.nodes:
            args, kwargs = map_aggregate((node.args, node.kwargs), load)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                value = unboxed(attribute(module, node.target))
                is_constant = isinstance(value, Tensor | GraphModule)
                values[node] = self.add.constant(value, self.rank) if is_constant else value
            else:
                values[node] = yield from self._guarded(module, node, args, kwargs)

    def _guarded(self, module: GraphModule, node: Node, args: Any, kwargs: Any) -> Pausing:
        try:
            return (yield from self._call(module, node, args, kwargs))
        except (Stuck, Undecidable):
            raise
        except Exception as error:
            target, where = node.target, f"on rank {self.rank}, {(self._caller or node).name}"
            is_known = qualified(target) in COMPOSITES or qualified(target) in READERS
            is_known |= is_operator(target) and not is_custom(target)
            if not is_known or type(error) not in _REAL_ERRORS:
                raise Undecidable(f"{where} cannot run on fake tensors: {brief(error)}") from error
            message = f"{where} raises {brief(error)}"
            raise Stuck(Finding(Kind.EXCEPTION, message, node=node.name)) from error

    def _call(self, module: GraphModule, node: Node, args: Any, kwargs: Any) -> Pausing:
        target: Any = node.target
        name = qualified(target)
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if name in WAITS or name in UNWRAPS:
            return (yield from self._wait([*args, *kwargs.values()][0]))
        if node.op == "call_method" and target == "wait" and args[0] is None:
            return None  # the `Work` of an in-place op
        args, kwargs = yield from self._resolved((args, kwargs))
        if name in READERS:
            return (yield from self._start(node, bind(target, args, kwargs)))
        if isinstance(target, HigherOrderOperator) and self._communicates(node):
            if target.name() not in _CALLS_ONE_GRAPH:
                raise Undecidable(f"a collective inside {target.name()} cannot be followed")
            graph, first = _CALLS_ONE_GRAPH[target.name()]
            return (yield from self.walk(self.add.value(args[graph]), args[first:]))
        if node.op == "call_module":
            target = attribute(module, target)
        elif node.op == "call_method":
            target = lambda own, *a, **k: getattr(own, str(node.target))(*a, **k)  # noqa: E731
        if expansion := self.expander.expand(node, target, args, kwargs):
            outer = self._fused, self._caller
            self._fused, self._caller = self._fused or expansion.fused, self._caller or node
            result = yield from self.inline(expansion)
            self._fused, self._caller = outer
            return result
        return (yield from self._copy(node, args, kwargs))

    def _communicates(self, node: Node) -> bool:
        called = operators(*subgraphs(node))
        if not any(map(is_custom, called)):
            return False
        is_cond = node.target is torch.ops.higher_order.cond
        with self.expander.rank.active():
            return any(map(is_collective if is_cond else may_communicate, called))

    def _copy(self, node: Node, args: Any, kwargs: Any) -> Pausing:
        does, operands = effects_of(node), nodes_in((args, kwargs))
        writes: Sequence[Node] = ()
        if does.writes:
            given = (node.args, node.kwargs)
            writes = _counterparts(given, (args, kwargs), does.writes)
        if self._flights and does.reads and not _reads_only_layouts(node, self.add.value(args)):
            yield from self._touch((self._caller or node).name, operands, writes)
        self.written.update(storage_id(t) for t in tensors_in(self.add.value(writes)))
        if draws_random(node.target, node.args, node.kwargs):
            self.draws += 1
            self.add.graph.call_function(reseed, (self.seed, self.rank, self.draws))
        self._set_origin(node)
        return self.add.like(node, args, kwargs, self.rank, self._phase)

    def _start(self, node: Node, arguments: dict[str, Any]) -> Pausing:
        op: Any = node.target
        flights: list[Flight] = []
        results: list[Any] = []
        for name, value in arguments.items():  # One node may give a whole list, as `split` does.
            if isinstance(value, Node) and isinstance(self.add.value(value), list | tuple):
                arguments[name] = self.add.items(value)
        for request in READERS[schema_of(op).name](arguments):
            yield from self._touch((self._caller or node).name, request.sent, request.into or ())
            self.written.update(map(storage_id, self.add.value(request.into or [])))
            flights.append(
                flight := Flight(self.expander.rank, self._caller or node, request, self._fused)
            )
            self._set_origin(node)
            self.exchanges.start(flight)
            self._phase += request.reduction is not None
            count = len(request.sent)
            results += (
                request.into
                if request.into is not None
                else map(Result, [flight] * count, range(count))
            )
        self._flights += flights
        if op.namespace != "c10d":
            several = schema_of(op).returns[0].type.kind() == "ListType"
            return results if several else results[0]
        for flight in flights:
            flight.waits_when_used = True
            if self.blocking:
                yield from self._land(flight)
        buffers = next(iter(arguments.values()))
        return (buffers, None) if len(schema_of(op).returns) == 2 else None

    def _set_origin(self, node: Node) -> None:
        meta = (self._caller or node).meta
        self.add.origin = {
            key: meta[key] for key in ("stack_trace", "nn_module_stack") if key in meta
        }

    def _wait(self, tensor: Any) -> Pausing:
        if isinstance(tensor, Result):
            yield from self._land(tensor.flight)
            return (yield from self._resolved(tensor))
        storage = storage_id(self.add.value(tensor))
        self.awaited.update(self._unused_inputs(storage))
        for flight in list(self._flights):
            is_send = flight.request.pattern is Pattern.SEND
            waited = flight.request.sent if is_send else _destinations(flight)
            if any(storage_id(each) == storage for each in self.add.value(waited)):
                yield from self._land(flight)
        return tensor

    def _unused_inputs(self, storage: int) -> Iterator[int]:
        sent = (tensor for flight in self._flights for tensor in flight.request.sent)
        if storage in self.written or storage in storages(sent):
            return
        for position, node in enumerate(self._inputs):
            if storage in storages(nodes_in(node)):
                own = (user for user in node.users if rank_of(user) == self.rank)
                if not any(effects_of(user).reads and storages([user]) for user in own):
                    yield position

    def _land(self, flight: Flight) -> Pausing:
        while flight.results is None:
            yield flight
        if flight in self._flights:
            self._flights.remove(flight)

    def _resolved(self, arguments: Any) -> Pausing:
        pending: list[Result] = []
        map_aggregate(arguments, lambda a: pending.append(a) if isinstance(a, Result) else None)
        for flight in (each.flight for each in pending):
            while flight.results is None and flight.request.pattern is not Pattern.SEND:
                yield flight

        def node_of(value: Any) -> Any:
            if not isinstance(value, Result):
                return value
            if value.flight.request.pattern is Pattern.SEND:  # it returns an empty tensor
                return self.add(torch.ops.aten.new_empty.default, value.flight.request.sent[0], [0])
            return (value.flight.results or [])[value.position]

        return map_aggregate(arguments, node_of) if pending else arguments

    def _touch(
        self, user: str, reads: Iterable[Node], writes: Iterable[Node], output: int | None = None
    ) -> Pausing:
        """Note each race with a flight. The walk then goes on as if the rank had waited."""
        for flight in list(self._flights):
            request = flight.request
            if request.copies and flight.results is None and self._overlap(writes, request.sent):
                request.sent = [self.add.copy(tensor) for tensor in request.sent]
            in_use = [*_destinations(flight), *(() if request.copies else request.sent)]
            if self._overlap(writes, in_use):
                how = f"writes to a buffer of {flight.text} while that is in flight"
            elif self._overlap(reads, _destinations(flight)):
                how = f"reads the result of {flight.text} before its wait_tensor"
            else:
                continue
            if not flight.waits_when_used:
                self._note_race(flight, f"{user} {how}", output)
            yield from self._land(flight)

    def _note_race(self, flight: Flight, how: str, left_to_caller: Hashable) -> None:
        """A race with the caller is no fault if the original has it too, as the caller may wait."""
        race = flight.finding(Kind.RACE, f"on rank {self.rank}, {how}")
        race.identity = Kind.RACE, self.rank, left_to_caller
        self.races.append(race)

    def _overlap(self, some: Iterable[Node], others: Sequence[Node]) -> bool:
        return any(
            storage_id(one) == storage_id(other) and _share_bytes(one, other)
            for one in filter(is_strided, tensors_in(self.add.value(list(some))))
            for other in self.add.value(others)
        )


def _share_bytes(one: Tensor, other: Tensor) -> bool:
    """For two fakes of one storage, at their traced sizes."""
    if one is other:
        return True
    with no_dispatch_modes():
        twins = meta_twin([one, other], {})
        storage = torch.UntypedStorage(twins[0].untyped_storage().nbytes())  # never touched
        flat = torch.empty(0, dtype=torch.uint8).set_(storage)
        return overlap(*(view_like(flat, twin) for twin in twins))


def _destinations(flight: Flight) -> list[Node]:
    return flight.request.into or flight.results or []


def _counterparts(given: Any, made: Any, wanted: Sequence[Node]) -> list[Node]:
    """The nodes in `made` that stand where `given` has one of `wanted`."""
    if isinstance(given, Node):
        return list(nodes_in(made)) if given in wanted else []
    if isinstance(given, dict):
        given, made = list(given.values()), list(made.values())
    pairs = zip(given, made, strict=True) if isinstance(given, list | tuple) else ()
    return [node for pair in pairs for node in _counterparts(*pair, wanted)]


def _reads_only_layouts(node: Node, args: Any) -> bool:
    """True for a question about sizes, an op like `zeros_like`, and a `reshape` that is a view."""
    name = (qualified(node.target) or "").partition("aten::")[2]
    if name in ("reshape", "flatten"):
        return args[0].is_contiguous()
    return name.startswith(("sym_", "new_", "_assert_tensor")) or name.endswith("_like")
