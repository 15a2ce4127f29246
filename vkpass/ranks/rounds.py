"""The graphs that the ranks run side by side, and the inputs that they really get.

A rank is captured alone, where a collective gives it no true values. So its later graphs, such as
the backward one, take their inputs from a replay in which the joined graphs give the answers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from vkpass.capture.capturing import Capture, CapturedGraph
from vkpass.capture.editing import History
from vkpass.compat import distributed
from vkpass.compat.core import pytree, storage_id
from vkpass.judging.judge import marked_internal
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.ops.observing import traced_value
from vkpass.ops.ordering import only_local_ops
from vkpass.options import Options
from vkpass.ranks.exchanges import Stuck
from vkpass.ranks.guessing import probably_replicated
from vkpass.ranks.inputs import JoinedInputs, Symbols
from vkpass.ranks.joining import Joined, Joiner
from vkpass.ranks.origins import Origins
from vkpass.ranks.simulation import Rank
from vkpass.results import Label, Role, Undecidable, brief
from vkpass.values.example import Example
from vkpass.values.sizes import DynamicSizes
from vkpass.values.snapshot import placeholders
from vkpass.values.tensors import copy_values, is_strided, same_bits

_MOST_CALLS = 256
TANGENTS = "tangents"
"""The name under which the gradients of a model's outputs can be declared."""


@dataclass
class RankCapture:
    rank: Rank
    capture: Capture
    declared: dict[str, bool]
    """By name, whether an input is declared to be equal on all ranks or to differ."""
    answers: list["_Answer"] = field(default_factory=list)
    origins: list[Hashable] = field(default_factory=list)
    """For each input of the graph that the replay has reached, how earlier graphs computed it."""


@dataclass
class _Answer:
    returned: Any
    inputs: list[Any]
    """As the call left them."""
    origins: list[Hashable]
    """For each result and then each input, its `Origins` number. None for an unwritten input."""
    visible: list[tuple[Tensor, Hashable]]
    """The results that the model's caller gets, with their origins."""


class _Reached(BaseException):
    """Stops a replay at the first call of a graph that has no answer yet."""


@dataclass
class Round:
    """One graph of each rank. A rank that has finished has None."""

    members: Sequence[RankCapture]
    graphs: Sequence[CapturedGraph | None]
    given: Sequence[Example]
    options: Options
    inputs: JoinedInputs = field(init=False)

    def __post_init__(self) -> None:
        self.dtensors = [
            {i: value for i, value in enumerate(example.values) if distributed.is_dtensor(value)}
            for example in self.given
        ]
        plain = [replace(e, values=[*map(_shard, e.values)]) for e in self.given]
        self._guessed = [
            probably_replicated(g.history.untouched) if g and not e.has_data else set()
            for g, e in zip(self.graphs, plain, strict=True)
        ]
        self._tangents = [_tangents(graph) for graph in self.graphs]
        self.inputs = JoinedInputs.of(plain, self._opinion, self._origin)

    def joiner(self, sizes: Sequence[DynamicSizes | None]) -> Joiner:
        if any(own and dtensors for own, dtensors in zip(sizes, self.dtensors, strict=True)):
            raise Undecidable("a graph that takes DTensors must have static sizes; use post_grad")
        symbols, ranks = Symbols(sizes), [member.rank for member in self.members]
        fakes = self.inputs.fakes(symbols, sizes)
        tangents = self.members[0].declared.get(TANGENTS)
        return Joiner(ranks, self.inputs, symbols, fakes, self.options, self.dtensors, tangents)

    def unshare(self, *joined: Joined) -> bool:
        """Give each rank its own memory for the shared inputs that were written, if any were."""
        written = set().union(*(each.written for each in joined))
        self.inputs = self.inputs.written(written)
        return bool(written)

    def answer(self) -> None:
        """Run the original graphs together, and tell each rank what its own returned."""
        modules = [graph.history.untouched if graph else None for graph in self.graphs]
        sizes = [DynamicSizes.of(module) if module else None for module in modules]
        try:
            while self.unshare(joined := self.joiner(sizes).original(modules)):
                pass
        except Stuck as stuck:
            raise Undecidable(f"before any pass, {stuck}") from None
        subject = GraphSubject(joined.module, self.options.declarations)
        with only_local_ops():
            outcome = subject.run(self.inputs.example().values, Conditions(self.options.seed))
        if outcome.error:
            raise Undecidable(f"the original cannot run here: {brief(outcome.error)}")
        origins = Origins(joined.module, self.inputs.keys())
        returned = zip(joined.labels, joined.module.graph.output_node().args[0], strict=True)  # type: ignore[arg-type]
        results = {
            key: (outcome.outputs.get(Label.output(position)), origins.of(node))
            for position, (key, node) in enumerate(returned)
        }
        given = zip(self.inputs.classes, outcome.inputs, placeholders(joined.module), strict=True)
        left = {
            seat: (value, origins.of(node) if origins.is_written(node) else None)
            for seats, value, node in given
            for seat in seats
        }
        for rank, (member, module) in enumerate(zip(self.members, modules, strict=True)):
            if module is None:
                continue
            labels = list(map(Label.output, range(joined.structures[rank].num_leaves)))
            inputs = [
                results.get((rank, Label(Role.UPDATED, name)), left[rank, position])
                for position, name in enumerate(self.given[rank].names)
            ]
            leaves, internal = [results[rank, label] for label in labels], marked_internal(module)
            visible: list[Any] = [results[rank, label] for label in labels if label not in internal]
            answer = _Answer(
                [value for value, _ in leaves],
                [value for value, _ in inputs],
                [origin for _, origin in (*leaves, *inputs)],
                [(value, origin) for value, origin in visible if is_strided(value)],
            )
            member.answers.append(answer)

    def _origin(self, rank: int, position: int) -> Hashable:
        origins = self.members[rank].origins
        return origins[position] if origins else None

    def _opinion(self, rank: int, position: int) -> Hashable:
        example, member = self.given[rank], self.members[rank]
        value, declared = example.values[position], member.declared.get(example.names[position])
        if position in self._tangents[rank]:
            declared = member.declared.get(TANGENTS)
        if declared is not None or (value.is_meta and position in self._guessed[rank]):
            return rank if declared is False else "all"
        if position not in self._tangents[rank]:
            return None
        # Every rank is given the same tangents. Real ones are equal only where the outputs are.
        own = self._outputs_like(member, value)
        others = (self._outputs_like(other, value) for other in self.members)
        return next(i for i, other in enumerate(others) if other == own) if own else rank

    @staticmethod
    def _outputs_like(member: RankCapture, tangent: Tensor) -> list[Hashable]:
        outputs = (output for answer in member.answers for output in answer.visible)
        return [origin for value, origin in outputs if value.shape == tangent.shape]


def rounds(members: Sequence[RankCapture], options: Options) -> Iterator[Round]:
    """Each distinct round, in the order in which they run."""
    captures = [member.capture for member in members]
    is_one_graph = not options.stage.uses_dynamo and not any(c.graphs[1:] for c in captures)
    replays = all(capture.example.has_data for capture in captures) and not is_one_graph
    seen = set()
    for number in count():
        if number > _MOST_CALLS:
            raise Undecidable(f"the model calls compiled graphs more than {_MOST_CALLS} times")
        calls = [_next_call(m) if replays else _captured_call(m.capture, number) for m in members]
        graphs = [graph for graph, _ in calls]
        if not any(graphs):
            return
        current = Round(members, graphs, [example for _, example in calls], options)
        # A graph that has passed on equal inputs may still be wrong on others.
        modules = tuple(graph and graph.history.untouched for graph in graphs)
        if (key := (modules, *map(tuple, current.inputs.classes))) not in seen:
            seen.add(key)
            yield current
        if replays:
            current.answer()


def _captured_call(capture: Capture, number: int) -> tuple[CapturedGraph | None, Example]:
    if number >= len(capture.graphs):
        return None, Example([], [])
    graph = capture.graphs[number]
    return graph, graph.example or Example.without_data(graph.history.untouched)


def _next_call(member: RankCapture) -> tuple[CapturedGraph | None, Example]:
    capture, answers = member.capture, enumerate(member.answers)
    capture.is_replayed = True
    origins: dict[int, list[Hashable]] = defaultdict(list)
    alive = []  # so that no other storage gets the id of a known one

    def execute(module: GraphModule, inputs: Sequence[Any]) -> Any:
        number, answer = next(answers, (0, None))
        if answer is None:
            member.origins = [tuple(origins.get(_storage(value), ())) for value in inputs]
            raise _Reached(module, capture.runtime.copy(inputs))
        for value, left in zip(map(distributed.local_part, inputs), answer.inputs, strict=True):
            if is_strided(value) and not same_bits(value, left):
                value.data.copy_(left)
        leaves, structure = pytree.tree_flatten(module.graph.output_node().args[0])
        given = zip(placeholders(module), inputs, strict=True)
        # A forward graph hands objects, such as a device mesh, on to its backward graph.
        objects = {node: value for node, value in given if not isinstance(value, Tensor)}
        values = [
            objects[node] if node in objects else _as_traced(node, value, capture)
            for node, value in zip(leaves, copy_values(answer.returned), strict=True)
        ]
        for value, origin in zip((*values, *inputs), answer.origins, strict=True):
            if origin is not None and (storage := _storage(value)):
                origins[storage].append((number, origin))
                alive.append(value)
        returned = pytree.tree_unflatten(values, structure)
        return list(returned) if isinstance(returned, list) else returned

    try:
        with member.rank.active(), capture.footprint.kept():
            capture.run(capture.runtime.copy(capture.example.values), execute, final=False)
    except _Reached as reached:
        module, values = reached.args
        known = (graph for graph in capture.graphs if graph.history.untouched is module)
        # No pass gets the halves of a joint graph.
        graph = next(known, None) or CapturedGraph(History("half", module, module, [], {}))
        return graph, replace(graph.example or Example.without_data(module), values=values)
    except Exception as error:
        raise Undecidable(
            f"on rank {member.rank.number}, the Python between two graphs acts differently once "
            f"the collectives have their true results ({brief(error)}); remove the graph break"
        ) from error
    return None, Example([], [])


def _storage(value: Any) -> int:
    """0 for what has none."""
    return storage_id(local) if is_strided(local := distributed.local_part(value)) else 0


def _as_traced(node: Any, value: Any, capture: Capture) -> Any:
    """Before autograd, Dynamo guards on whether a value is a DTensor and requires a gradient."""
    traced = traced_value(node) if isinstance(node, Node) else None
    if not (capture.stage.before_autograd and isinstance(traced, Tensor)):
        return value
    value = value.requires_grad_().clone() if traced.requires_grad else value
    return distributed.distributed_like(traced, value) if distributed.is_dtensor(traced) else value


def _tangents(graph: CapturedGraph | None) -> set[int]:
    """Both AOTAutograd and vkpass's own tracer give the tangents this name."""
    nodes = placeholders(graph.history.untouched) if graph else []
    return {position for position, node in enumerate(nodes) if node.name.startswith("tangent")}


def _shard(value: Any) -> Any:
    if not distributed.is_dtensor(value):
        return value
    return distributed.local_part(value).detach().requires_grad_(value.requires_grad)
