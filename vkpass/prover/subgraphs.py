"""Higher-order ops with no rule of their own, such as loops and flex attention.

The prover assumes only that such an op is a function of its subgraphs and operands. It may write
every operand, and it must keep its order among all other effects.
"""

from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from vkpass.compat.core import CLONED_ARGUMENTS_KEY
from vkpass.prover.inference import Result
from vkpass.prover.machine import Machine, OpaqueCall, Stream
from vkpass.prover.opaque import materialise
from vkpass.prover.values import Refusal, Tensor, members, signature, substitute

# Their fakes run nothing but their subgraphs, and their results are new tensors.
_OPAQUE = frozenset(
    """
    while_loop scan associative_scan map_impl flex_attention flex_attention_backward out_dtype
    run_and_save_rng_state run_with_rng_state graphsafe_run_with_rng_state
    """.split()  # noqa: SIM905
)


def call_with_subgraphs(
    machine: Machine, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if op.name() == "invoke_subgraph":
        return machine.run(args[0], args[2:])
    if op.name() not in _OPAQUE:
        raise Refusal(f"{op} is not modelled")
    session, arguments = machine.session, (tuple(args), kwargs)
    operands: list[Tensor] = []
    coded = substitute(arguments, GraphModule, lambda module: [session.number(_code(module))])
    head = session.number((op, signature(coded, operands)))
    key = ("subgraphs", head)
    if key not in session.memo:
        session.memo[key] = session.inference.infer(lambda a: op(*a[0], **a[1]), arguments)
    inferred = session.memo[key]
    aliases = any(result.operand is not None for result in members(inferred.results, Result))
    if aliases or inferred.relaid or inferred.data_dependent:
        raise Refusal(f"{op} returns a view, or a size that depends on data")
    everything = range(len(operands))
    call = OpaqueCall(
        str(op), head, everything, everything, sees_offsets=True, advances=tuple(Stream)
    )
    return materialise(machine, inferred.results, machine.perform(call, operands), operands)


def _code(module: GraphModule) -> Hashable:
    """Equal for subgraphs that make the same calls in the same order."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def line(node: Node) -> Hashable:
        target: Any = None if node.op == "placeholder" else node.target
        if node.op in ("get_attr", "call_module"):
            value = attrgetter(target)(module)
            if isinstance(value, torch.Tensor) or node.op == "call_module":
                raise Refusal("a subgraph holds a tensor constant or a submodule")
            target = _code(value) if isinstance(value, GraphModule) else signature(value, [])
        arguments = (node.args, node.kwargs, node.meta.get(CLONED_ARGUMENTS_KEY))
        numbered = substitute(arguments, Node, lambda operand: ("%", numbers[operand]))
        return node.op, target, signature(numbered, [])

    return tuple(map(line, module.graph.nodes))
