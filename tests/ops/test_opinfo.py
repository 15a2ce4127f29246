"""What real kernels write, alias and draw on torch's OpInfo samples, against what vkpass says."""

import inspect
import warnings
from collections import Counter
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.fx import Graph

from vkpass.compat import optional, patched, require
from vkpass.compat.core import TorchDispatchMode, pytree, schema_of, storage_id
from vkpass.ops import effects, observing, undeclared
from vkpass.ops.nodes import effects_of

SAMPLES = 3
CALLS_OF_EACH = 8
LARGEST = 1 << 12


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    # The import would otherwise freeze the flags of `torch.backends` for all later tests.
    with patched(torch.backends, "disable_global_flags", lambda: None):
        return require("torch.testing._internal.common_methods_invocations:op_db")


def strided(value):
    leaves = pytree.tree_leaves(value)
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.layout == torch.strided]


def contents(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone()


def as_node(target, args, kwargs):
    """A node for this call, and the tensor behind each of its operands."""
    graph, tensors = Graph(), {}

    def placeholder(tensor):
        node = graph.placeholder(f"x{len(tensors)}")
        node.meta["val"] = tensors[node] = tensor
        return node

    args, kwargs = pytree.tree_map_only(torch.Tensor, placeholder, (tuple(args), dict(kwargs)))
    return graph.call_function(target, args, kwargs), tensors


def run(target, args, kwargs, misses):
    """Make the call, and add to `misses` each effect that `effects_of` did not foresee."""
    node, tensors = as_node(target, args, kwargs)
    said = effects_of(node)
    operands = [t for t in strided((args, kwargs)) if t.untyped_storage().nbytes()]
    before, stream = [contents(t) for t in operands], torch.get_rng_state()
    storages = [storage_id(t) for t in operands]
    writable, shared = (
        {storage_id(t) for t in strided([tensors[n] for n in nodes])}
        for nodes in (said.writes, said.aliases)
    )
    result = target(*args, **kwargs)
    pairs = zip(operands, before, strict=True)
    written = {storage_id(t) for t, old in pairs if not torch.equal(contents(t), old)}
    returned = {storage_id(t) for t in strided(result) if t.numel()}
    facts = {
        "writes": written - writable,
        "aliases": returned.intersection(storages) - shared,
        "reads": not said.reads and returned.difference(storages),
        "draws": not said.ordered and not torch.equal(stream, torch.get_rng_state()),
    }
    name = str(target) if effects.is_operator(target) else target.__name__
    misses.update(f"{name} {fact}" for fact, missed in facts.items() if missed)
    return result


class EveryOperator(TorchDispatchMode):
    def __init__(self, misses):
        super().__init__()
        self.misses, self.seen = misses, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen[op] += 1
        if self.seen[op] > CALLS_OF_EACH:
            return op(*args, **(kwargs or {}))
        return run(op, args, kwargs or {}, self.misses)


def calls(infos, count):
    for info in infos:
        if torch.float32 in info.supported_dtypes("cpu"):
            # `sample_inputs` inspects the stack on each call, which takes far longer than the ops.
            for sample in islice(info.sample_inputs_func(info, "cpu", torch.float32, False), count):
                args = (sample.input, *sample.args)
                if all(tensor.numel() <= LARGEST for tensor in strided(args)):
                    yield info, args, sample.kwargs


def check(infos, count=SAMPLES):
    """The misses, the operators that were reached, and the functions that were called."""
    misses, functions = set(), set()
    mode = EveryOperator(misses)
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        for info, args, kwargs in calls(infos, count):
            public = optional(f"torch:{info.name}") or optional(f"torch:Tensor.{info.name}")
            for function in filter(inspect.isroutine, (public, info.inplace_variant)):
                with suppress(RuntimeError, TypeError, ValueError, IndexError):  # not its sample
                    with mode:
                        function(*args, **kwargs)
                    run(function, args, kwargs, misses)
                    functions.add(function)
    return misses, mode.seen, functions


def test_no_kernel_or_function_does_more_than_is_said(op_db):
    misses, operators, functions = check(op_db)
    assert not misses
    assert len(operators) > 400 and len(functions) > 400


@pytest.mark.parametrize(
    ("sampled", "row", "miss"),
    [
        ("native_batch_norm", "aten::native_batch_norm", "aten.native_batch_norm.default writes"),
        ("unsafe_split", "aten::unsafe_split", "aten.unsafe_split.Tensor aliases"),
    ],
)
def test_a_row_that_is_missing_from_the_table_is_noticed(op_db, monkeypatch, sampled, row, miss):
    known = effects._row
    monkeypatch.setattr(
        effects,
        "_row",
        lambda op: undeclared.Undeclared() if schema_of(op).name == row else known(op),
    )
    monkeypatch.setattr(observing, "_observed", {})
    monkeypatch.setattr(effects, "is_view", effects.is_view.__wrapped__)
    assert miss in check([info for info in op_db if info.name == sampled], count=8)[0]
