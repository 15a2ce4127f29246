"""Small ops for the pass tests, and a before/after check that uses none of vkpass's own."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from vkpass.compat.core import AUTO_FUNCTIONALIZED, AUTO_FUNCTIONALIZED_V2, storage_id

_library = torch.library.Library("pass_tests", "FRAGMENT")


def _define(schema, fake=lambda *args, **kwargs: None, tags=()):
    def register(kernel):
        name = kernel.__name__
        _library.define(name + schema, tags=tags)
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pass_tests::{name}", fake, lib=_library)
        return getattr(torch.ops.pass_tests, name).default

    return register


@_define("(Tensor(a!) x) -> ()")
def bump(x):
    x.add_(1)


@_define("(Tensor(a!) result, Tensor x) -> ()")
def add_total(result, x):
    """Reads `x` after a first write, so it shows when the two overlap."""
    result.add_(1)
    result.add_(x.sum())


@_define("(Tensor(a!) a, Tensor(b!) b) -> ()")
def bump_both(a, b):
    a.add_(1)
    b.mul_(2)


@_define("(Tensor(a!) x) -> (Tensor, Tensor)", lambda x: (x.new_empty(()), x.new_empty(x.shape)))
def bump_and_report(x):
    x.add_(1)
    return x.sum(), x.contiguous() * 2


@_define("(Tensor(a!)[] xs, Tensor(b!)? extra=None, *, float by=1.0) -> ()")
def bump_all(xs, extra=None, *, by=1.0):
    for x in [*xs, extra] if extra is not None else xs:
        x.add_(by)


@_define("(Tensor x) -> Tensor", lambda x: x.new_empty(()))
def remember(x):
    return x.sum()


@_define("(Tensor x) -> ()")
def log(x):
    pass


def v1(op, **arguments):
    return AUTO_FUNCTIONALIZED(op, **arguments)


def v2(op, **arguments):
    """Each mutable argument is a base of its own."""
    names = [a.name for a in op._schema.arguments if a.alias_info]
    bases = [arguments.pop(name) for name in names]
    indices = {f"_{name}_base_index": index for index, name in enumerate(names)}
    return AUTO_FUNCTIONALIZED_V2(op, **arguments, **indices, _all_bases=bases)


def grid(rows=4, columns=6, start=0):
    return torch.arange(start, start + rows * columns, dtype=torch.float32).view(rows, columns)


def copies(args):
    """With the same layouts, and the same memory shared."""
    storages = {storage_id(x): x.untyped_storage().clone() for x in args}
    layouts = ((x, (x.storage_offset(), x.shape, x.stride())) for x in args)
    return [x.new_empty(0).set_(storages[storage_id(x)], *layout) for x, layout in layouts]


def trace(function, *args, mode="fake"):
    return make_fx(function, tracing_mode=mode)(*copies(args))


def behaviour(function, args):
    inputs = copies(args)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        tensors = [*inputs, *(x for x in tree_leaves(function(*inputs)) if x is not None)]
        next_draw = torch.rand(()).item()
    storages = [storage_id(x) for x in tensors]
    return {
        "values": [repr(x.double().tolist()) for x in tensors],
        "layouts": [(x.dtype, x.shape, x.stride()) for x in tensors],
        "sharing": [storages.index(storage) for storage in storages],
        "next draw": next_draw,
    }


def apply(gm, args, *passes):
    """Run each pass, and check that the graph behaves as before and that its values are true."""
    expected = behaviour(gm, args)
    for graph_pass in passes:
        graph_pass(gm.graph)
        gm.graph.lint()
        gm.recompile()
        assert behaviour(gm, args) == expected, f"{graph_pass} gave\n{gm.code}"
    return gm


def after(function, args, *passes, mode="fake"):
    return apply(trace(function, *args, mode=mode), args, *passes)


def calls(gm):
    """The names of the graph's ops, without `getitem`."""
    targets = (node.target for node in gm.graph.nodes if node.op == "call_function")
    names = (target.__name__.partition(".")[0] for target in targets)
    return [name for name in names if name != "getitem"]


def leaves_alone(graph_pass, function, *args, mode="fake"):
    gm = trace(function, *args, mode=mode)
    before = gm.code
    graph_pass(gm.graph)
    gm.recompile()
    return gm.code == before
