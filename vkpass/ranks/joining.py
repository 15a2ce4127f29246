"""Join one graph of each rank into an ordinary graph, which has no collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from vkpass.capture.invocation import differentiable
from vkpass.compat import distributed
from vkpass.compat.core import pytree, storage_id
from vkpass.compat.fakes import faking
from vkpass.judging.judge import marked_internal
from vkpass.options import Options
from vkpass.ranks.builder import Builder
from vkpass.ranks.composites import Expander
from vkpass.ranks.doubts import Calls
from vkpass.ranks.exchanges import Exchanges, Flight, Stuck
from vkpass.ranks.inputs import JoinedInputs, Symbols
from vkpass.ranks.simulation import Rank, local
from vkpass.ranks.walking import Pausing, Walker, reseed
from vkpass.results import Finding, Label, Role, Undecidable, brief
from vkpass.values.example import Example
from vkpass.values.snapshot import CALLERS_OUTPUTS, OWN_CODE
from vkpass.values.tensors import is_strided


@dataclass
class Joined:
    module: GraphModule
    labels: list[tuple[int, Label]]
    """For each output, its rank and what that rank calls it."""
    structures: list[Any]
    """For each rank, the structure of what its graph returns."""
    races: list[Finding]
    written: set[int]
    """The shared inputs that a rank wrote. If there are any, the graph must be joined again."""
    blocking: bool
    builder: Builder
    awaited: list[set[int]]
    """For each rank, the inputs that it waits for before it uses them."""
    calls: Calls


@dataclass
class Joiner:
    """Joins several versions of the ranks' graphs over the same inputs."""

    ranks: Sequence[Rank]
    inputs: JoinedInputs
    symbols: Symbols
    fakes: Sequence[Any]
    options: Options
    dtensors: Sequence[Mapping[int, Any]]
    """For each rank, the inputs that its graph takes as DTensors."""
    equal_tangents: bool | None
    """What the user has declared, if anything."""
    _expanders: list[Expander] = field(init=False)

    def __post_init__(self) -> None:
        self._expanders = [Expander(rank, self.options.declarations) for rank in self.ranks]

    def original(self, modules: Sequence[GraphModule | None]) -> Joined:
        """In-place collectives wait at once, unless the original could not finish in that way."""
        try:
            return self._join(modules, True, ())
        except Stuck:
            return self._join(modules, False, ())

    def rewritten(self, modules: Sequence[GraphModule | None], original: Joined) -> Joined:
        """An input that the original waits for is in flight until this version waits for it."""
        return self._join(modules, original.blocking, original.awaited)

    def _join(
        self, modules: Sequence[GraphModule | None], blocking: bool, in_flight: Sequence[set[int]]
    ) -> Joined:
        """Raises `Stuck` if the ranks cannot all finish. A rank with no graph does nothing."""
        add = Builder(self.symbols.mode)
        exchanges, seed = Exchanges(add, len(self.ranks)), self.options.seed
        walkers = [Walker(add, exchanges, e, self.symbols, seed, blocking) for e in self._expanders]
        with faking(self.symbols.mode):
            given, kept = self._placeholders(add)
            for walker in walkers:
                walker.begin(given[walker.rank], in_flight[walker.rank] if in_flight else ())
            walks = {
                w.rank: self._walk(w, m, given[w.rank])
                for w, m in zip(walkers, modules, strict=True)
            }
            returned = _in_turn(walks, exchanges)
        if any(walker.draws for walker in walkers):  # the final state shows how often each drew
            add.graph.call_function(reseed, (seed, *(walker.draws for walker in walkers)))
        outputs: dict[tuple[int, Label], Any] = {}
        structures, internal = [], set()
        for rank, module in enumerate(modules):
            results, gradients = returned[rank]
            leaves, structure = pytree.tree_flatten(results)
            structures.append(structure)
            outputs |= {(rank, Label.output(i)): leaf for i, leaf in enumerate(leaves)}
            outputs |= {(rank, Label(Role.GRADIENT, name)): g for name, g in gradients.items()}
            internal |= {(rank, label) for label in marked_internal(module)} if module else set()
        outputs |= kept
        joined = add.module(list(outputs.values()))
        visible = [i for i, key in enumerate(outputs) if key not in internal]
        joined.graph.output_node().meta[CALLERS_OUTPUTS] = visible
        storages = set().union(*(walker.written for walker in walkers))
        written = {
            number
            for number, (fake, seats) in enumerate(
                zip(self.fakes, self.inputs.classes, strict=True)
            )
            if seats[1:] and is_strided(fake) and storage_id(fake) in storages
        }
        races = [race for walker in walkers for race in walker.races]
        awaited, calls = [walker.awaited for walker in walkers], exchanges.requests()
        labels = list(outputs)
        return Joined(joined, labels, structures, races, written, blocking, add, awaited, calls)

    def _placeholders(self, add: Builder) -> tuple[list[list[Any]], dict[tuple[int, Label], Node]]:
        """The nodes that each rank's graph takes, and the copies whose final values are results."""
        inputs, kept = self.inputs, {}
        given: list[list[Any]] = [[None] * len(example.values) for example in inputs.examples]
        nodes = [add.placeholder(inputs.name(i), fake) for i, fake in enumerate(self.fakes)]
        for number, (node, seats) in enumerate(zip(nodes, inputs.classes, strict=True)):
            for rank, position in seats:
                own = add(torch.ops.aten.clone.default, node) if number in inputs.copied else node
                given[rank][position], example = own, inputs.examples[rank]
                if own is not node and position not in example.donated:
                    kept[rank, Label(Role.UPDATED, example.names[position])] = own
        return given, kept

    def _walk(self, walker: Walker, module: GraphModule | None, inputs: list[Any]) -> Pausing:
        """What the graph returns, and its gradients by the name of the input."""
        if module is None:
            return (), {}
        if not (self.options.stage.before_autograd or OWN_CODE in module.meta):
            return (yield from walker.finish(((yield from walker.walk(module, inputs)), {})))
        example, dtensors = self.inputs.examples[walker.rank], self.dtensors[walker.rank]
        gradients = self.options.backward and self.options.stage.before_autograd
        call = _WholeCall(module, example, dtensors, walker.rank, gradients, self.equal_tangents)
        try:
            expansion = walker.expander.traced(call, inputs, {})
        except Exception as error:
            why = f"on rank {walker.rank}, the graph cannot be traced to aten ops: {brief(error)}"
            raise Undecidable(why) from error
        return (yield from walker.finish((yield from walker.inline(expansion))))


def _in_turn(walks: dict[int, Pausing], exchanges: Exchanges) -> dict[int, Any]:
    """Let each rank go on until it waits, for as long as any can. Returns what each returned."""
    returned: dict[int, Any] = {}
    waiting: dict[int, Flight] = {}

    def can_go_on(rank: int) -> bool:
        return rank not in returned and (rank not in waiting or waiting[rank].results is not None)

    while ready := list(filter(can_go_on, walks)):
        for rank in ready:
            try:
                waiting[rank] = next(walks[rank])
            except StopIteration as finished:
                returned[rank] = finished.value
                waiting.pop(rank, None)
    exchanges.check_finished(list(waiting.values()))
    return returned


@dataclass
class _WholeCall:
    """A graph from before autograd, to be traced with its DTensors and its backward pass."""

    module: GraphModule
    example: Example
    dtensors: Mapping[int, Any]
    rank: int
    gradients: bool
    equal_tangents: bool | None

    def __call__(self, *inputs: Any) -> tuple[Any, dict[str, Tensor]]:
        example, wanted, given = self.example, {}, list(inputs)
        with (
            torch.set_grad_enabled(self.gradients),
            torch.autograd.set_multithreading_enabled(False),
        ):
            for position, value in enumerate(example.values):
                if self.gradients and differentiable([value]):
                    given[position] = inputs[position].detach().requires_grad_()
                    wanted[example.names[position]] = given[position]
            for position, whole in self.dtensors.items():
                given[position] = distributed.distributed_like(whole, given[position])
            results = self.module.meta.get(OWN_CODE, Interpreter(self.module).run)(*given)
            outputs = differentiable(pytree.tree_leaves(results))
            tangents = [self._tangent(number, output) for number, output in enumerate(outputs)]
            found: Sequence[Any] = [None] * len(wanted)
            if outputs and wanted:
                found = torch.autograd.grad(
                    local(outputs), [*wanted.values()], tangents, allow_unused=True
                )
            return local(results), {
                name: (torch.zeros_like(value) if grad is None else grad).contiguous().clone()
                for (name, value), grad in zip(wanted.items(), found, strict=True)
            }

    def _tangent(self, number: int, output: Tensor) -> Tensor:
        """Irregular values of any size. They differ between ranks, except between replicas."""
        part = 0 if self.equal_tangents else self.rank
        if self.equal_tangents is None and distributed.is_dtensor(output):
            part = distributed.shard_number(output)
        output = distributed.local_part(output)
        steps = torch.arange(output.numel(), device=output.device) * 7919 + 31 * number
        codes = (steps + 613 * part) % 4093 - 2046
        return (codes.to(torch.float32) / 1024).to(output.dtype).view(output.shape)
