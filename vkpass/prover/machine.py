"""Symbolic execution of one graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.immutable_collections import immutable_list

from vkpass.ops.declarations import Declarations
from vkpass.prover.inference import Inference
from vkpass.prover.memory import Memory
from vkpass.prover.sizes import SYMBOLIC
from vkpass.prover.terms import UNDEFINED, Term
from vkpass.prover.values import PLAIN, Refusal, Tensor, substitute
from vkpass.results import brief

_AS_THEY_ARE = PLAIN | {bool, float}
_LOADED = (Node, torch.Tensor, *SYMBOLIC)


class Stream(Enum):
    """A kind of state outside tensors. Its value is the term of the last call that changed it."""

    RANDOM = "the random stream"
    ORDERED = "the sequence of stateful ops and collectives"
    HIDDEN = "the sequence of ops that are called for a side effect"
    CHECKS = "the sequence of run-time checks"


class OpaqueCall(NamedTuple):
    """A call that the prover treats as an unknown function, with its reads and writes."""

    name: str
    head: Hashable
    reads: Sequence[int]
    """The positions of the operands whose values it may read, the written ones among them."""
    writes: Sequence[int] = ()
    sees_offsets: bool = False
    advances: tuple[Stream, ...] = ()
    foreign: bool = False
    """True for code from outside torch, which might have state that nobody declared."""


@dataclass
class Session:
    """What the two graphs of one proof share."""

    memory: Memory
    inference: Inference
    declarations: Declarations
    exact: bool
    dispatch: Callable[["Machine", Any, Sequence[Any], Mapping[str, Any]], Any]
    literal_keywords: tuple[Any, ...]
    """The targets whose keyword arguments are descriptions, not values."""
    kernel_strides: bool = False
    """Where a kernel and its fake disagree on the strides of a result, follow the kernel."""
    strides_disagree: bool = False
    """True once there was such a disagreement."""
    split_symbols: set[Any] = field(default_factory=set)
    """The symbols in the sizes that an op such as `split` cuts into chunks."""
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """A cache of results that depend only on layouts. Each rule has its own key prefix."""
    relied_on: dict[str, set[str]] = field(default_factory=dict)
    """Assumptions, each with the names that it is about."""
    _numbers: dict[Hashable, int] = field(default_factory=dict)

    def number(self, description: Hashable) -> int:
        """A small integer that stands for a large key, and is cheaper to hash."""
        return self._numbers.setdefault(description, len(self._numbers))

    def rely_on(self, assumption: str, *names: str) -> None:
        self.relied_on.setdefault(assumption, set()).update(names)


class Machine:
    def __init__(self, session: Session, constant: Callable[[str, torch.Tensor], Tensor]) -> None:
        self.session = session
        self.memory = session.memory
        self.terms = session.memory.terms
        self.sizes = session.memory.sizes
        self.constant = constant
        self.streams = {stream: self.terms.apply(stream) for stream in Stream}
        self.node: Node | None = None
        self.calls: dict[tuple[Hashable, Term], Node | None] = {}
        """Every computation, used or not, with the `cond` branch that it is in."""
        self.history: list[tuple[str | None, Term]] = []
        """The stateful and the custom calls, in order. Only a custom call has a name here."""
        self.detaches = False
        self._paths: dict[int, str] = {}

    def run(self, program: GraphModule | Graph, inputs: Sequence[Any]) -> Any:
        graph = program if isinstance(program, Graph) else program.graph
        module = graph.owning_module if isinstance(program, Graph) else program
        placeholders = graph.find_nodes(op="placeholder")
        if len(placeholders) != len(inputs):
            raise Refusal(f"it takes {len(placeholders)} inputs, not {len(inputs)}")
        values: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
        dispatch, caller = self.session.dispatch, self.node

        def load(argument: Any) -> Any:
            kind = type(argument)
            if kind is Node:
                return values[argument]
            if kind in _AS_THEY_ARE:
                return argument
            if kind is immutable_list:
                return [item if type(item) is int else load(item) for item in argument]
            return substitute(argument, _LOADED, load_member)

        def load_member(member: Any) -> Any:
            if isinstance(member, Node):
                return values[member]
            if isinstance(member, torch.Tensor):
                return self.constant(f"<literal {id(member)}>", member)
            return self.sizes.adopt(member)

        for node in graph.nodes:
            self.node = node
            try:
                if node.op in ("call_function", "call_method"):
                    args = [load(argument) for argument in node.args]
                    kwargs = node.kwargs
                    if kwargs and node.target not in self.session.literal_keywords:
                        kwargs = {name: load(argument) for name, argument in kwargs.items()}
                    values[node] = dispatch(self, node.target, args, kwargs)
                elif node.op == "call_module":
                    layer = self._attribute(module, str(node.target))
                    values[node] = dispatch(self, layer, load(node.args), load(node.kwargs))
                elif node.op == "get_attr":
                    values[node] = self._attribute(module, str(node.target))
                elif node.op == "output":
                    self.node = caller
                    return load(node.args[0])
            except Exception as error:
                refusal = error if isinstance(error, Refusal) else Refusal(brief(error))
                refusal.node = node.name  # Outer graphs overwrite this with their own node.
                raise refusal from None
        raise Refusal("it has no output")

    def _attribute(self, module: Any, path: str) -> Any:
        value = attrgetter(path)(module)
        path = self._paths.get(id(module), "") + path
        if isinstance(value, torch.nn.Module):
            self._paths.setdefault(id(value), f"{path}.")
        return self.constant(path, value) if isinstance(value, torch.Tensor) else value

    def member(self, module: torch.nn.Module, name: str, tensor: torch.Tensor) -> Tensor:
        """The constant for a tensor in a module that the graph has named."""
        return self.constant(self._paths[id(module)] + name, tensor)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.session.dispatch(self, target, args, kwargs)

    def perform(self, call: OpaqueCall, operands: Sequence[Tensor]) -> Term:
        """Make an uninterpreted call: read its operands, write those it writes, return its term."""
        memory, terms, head = self.memory, self.terms, call.head
        children = [memory.read(operands[i]) for i in call.reads]
        for slot, child in enumerate(children):
            # Uninitialised memory is free to change only in a buffer that this call writes.
            if child.kind is UNDEFINED and call.reads[slot] not in call.writes:
                children[slot] = terms.apply("garbage", (), child.length)
        if call.sees_offsets:
            head = (head, *[operand.offset for operand in operands])
        if call.writes and (pairs := memory.overlaps(operands, call.writes)):
            head = (head, *[(i, j, operands[j].offset - operands[i].offset) for i, j in pairs])
        if call.advances:
            children += [self.streams[stream] for stream in call.advances]
        if call.foreign:
            children.append(self.streams[Stream.HIDDEN])
        term = terms.apply(head, tuple(children))
        self.calls.setdefault((memory.branch, term), self.node)
        for stream in call.advances:
            self.streams[stream] = term
        if call.advances == (Stream.CHECKS,):
            memory.log.append(None)
        elif Stream.ORDERED in call.advances:
            memory.log.append((Stream.ORDERED, term))
        if call.foreign or call.advances:
            self.history.append((call.name if call.foreign else None, term))
        for i in call.writes:
            length = memory.place(operands[i].layout).count
            memory.write(operands[i], terms.apply(("written", i), (term,), length))
        return term
