"""Patterns with one planted fault each, and their sound twins."""

import operator

import torch
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    Arg,
    CallFunction,
    CallFunctionVarArgs,
    KeywordArg,
    ListOf,
    PatternMatcherPass,
    fwd_only,
    register_graph_pattern,
    register_lowering_pattern,
    register_replacement,
)
from torch._subclasses import FakeTensorMode

aten = torch.ops.aten


def transposes(*, sound):
    """Two transposes cancel only if they swap the same dimensions."""
    matcher = PatternMatcherPass(pass_name="transposes")
    inner = CallFunction(aten.transpose.int, KeywordArg("x"), KeywordArg("a"), KeywordArg("b"))
    outer = CallFunction(aten.transpose.int, inner, KeywordArg("c"), KeywordArg("d"))

    @register_graph_pattern(outer, pass_dict=matcher)
    def cancel(match, x, a, b, c, d):
        if not sound or {a, b} == {c, d}:
            match.replace_by_example(lambda x: aten.alias(x), [x])

    return matcher


def floors():
    """The matcher ignores the keyword in `clamp(x, 0, max=1)`, but no trace spells it that way."""
    matcher = PatternMatcherPass(pass_name="floors")

    @register_graph_pattern(CallFunction(aten.clamp.default, Arg(), 0), pass_dict=matcher)
    def as_clamp_min(match, x):
        match.replace_by_example(lambda x: aten.clamp_min.default(x, 0), [x])

    return matcher


def subtractions(*, sound):
    """The wrong twin drops the keyword `alpha`."""
    matcher = PatternMatcherPass(pass_name="subtractions")

    @register_graph_pattern(CallFunctionVarArgs(aten.sub.Tensor), pass_dict=matcher)
    def as_addition(match, x, y, alpha=1):
        node = match.output_node()
        if x.meta["val"].dtype != torch.bool and type(alpha) is not bool:
            node.target, node.kwargs = aten.add.Tensor, {"alpha": -alpha if sound else -1}

    return matcher


def concatenations(*, sound):
    """A cat of a split is a copy only if it takes every piece in order."""
    matcher = PatternMatcherPass(pass_name="concatenations")
    split = CallFunction(aten.split_with_sizes.default, KeywordArg("x"), Arg(), 0, _users=MULTIPLE)
    pieces = ListOf(CallFunction(operator.getitem, split, Arg()))

    @register_graph_pattern(CallFunction(aten.cat.default, pieces, 0), pass_dict=matcher)
    def as_copy(match, *args, x):
        items = match.output_node().args[0]
        order, count = [item.args[1] for item in items], len(items[0].args[0].args[1])
        layouts = x.meta["val"].stride(), match.output_node().meta["val"].stride()
        if (order if sound else sorted(order)) == list(range(count)) and len(set(layouts)) == 1:
            with match.graph.inserting_before(match.output_node()):
                copy = match.graph.call_function(aten.clone.default, (x,))
            match.output_node().replace_all_uses_with(copy)
            match.graph.erase_node(match.output_node())

    return matcher


def products(*, sound):
    """A traced pattern. The wrong twin swaps the factors, which needs square matrices."""
    matcher = PatternMatcherPass(pass_name="products")

    def negated_product(x, w):
        return torch.mm(x, w).neg()

    def replacement(x, w):
        swap = not sound and x.shape == w.shape
        return torch.mm(w.neg(), x) if swap else torch.mm(x.neg(), w)

    examples = [torch.empty(4, 4), torch.empty(4, 4)]
    register_replacement(negated_product, replacement, examples, fwd_only, matcher)
    return matcher


def tiles(*, sound):
    """The wrong twin forgets all but the first 64 terms of each sum."""
    matcher = PatternMatcherPass(pass_name="tiles")

    def replacement(x, w):
        return torch.mm(x.neg(), w) if sound else torch.mm(x[:, :64].neg(), w[:64])

    examples = [torch.empty(4, 4), torch.empty(4, 4)]
    register_replacement(
        lambda x, w: torch.mm(x, w).neg(), replacement, examples, fwd_only, matcher
    )
    return matcher


def activations(*, sound):
    """A pre-grad pattern. The wrong twin drops a keyword that takes a string."""
    matcher = PatternMatcherPass(pass_name="activations")

    @register_graph_pattern(CallFunctionVarArgs(torch.nn.functional.gelu), pass_dict=matcher)
    def as_operator(match, x, **keywords):
        node = match.output_node()
        node.target, node.kwargs = aten.gelu.default, keywords if sound else {}

    return matcher


@torch.library.custom_op("audited::scale", mutates_args=("result",))
def scale(result: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    if x.shape[-1] % 128:
        raise RuntimeError("the kernel needs whole tiles")
    result.copy_(x * factor)


def kernels(*, sound):
    """As in vLLM, the op writes an argument, and cannot run on the example inputs."""
    matcher = PatternMatcherPass(pass_name="kernels")

    def scaled(x, factor):
        op, result = torch.ops.audited.scale.default, torch.empty(x.shape, dtype=x.dtype)
        return torch.ops.higher_order.auto_functionalized(op, result=result, x=x, factor=factor)[1]

    def negated(x):
        return scaled(x.neg(), 2.0)

    def replacement(x):
        return scaled(x, -2.0 if sound else 2.0)

    with FakeTensorMode():
        register_replacement(negated, replacement, [torch.empty(5, 16)], fwd_only, matcher)
    return matcher


def lowerings(*, sound):
    from torch._inductor.lowering import lowerings as lower

    matcher = PatternMatcherPass(pass_name="lowerings")
    twice = CallFunction(
        aten.mm.default,
        CallFunction(aten.neg.default, Arg()),
        CallFunction(aten.neg.default, Arg()),
    )

    @register_lowering_pattern(twice, pass_dict=matcher)
    def without_signs(match, x, w):
        is_square = x.get_size() == w.get_size()
        return lower[aten.mm](w, x) if is_square and not sound else lower[aten.mm](x, w)

    return matcher


def with_handler(handler, extra_check=lambda match: True):
    """`handler` gets each `sin`. A sound pattern for `cos` follows it."""
    matcher = PatternMatcherPass(pass_name="trigonometry")
    sine, cosine = (CallFunction(op, Arg()) for op in (aten.sin.default, aten.cos.default))

    @register_graph_pattern(sine, extra_check=extra_check, pass_dict=matcher)
    def on_sine(match, x):
        handler()

    @register_graph_pattern(cosine, pass_dict=matcher)
    def on_cosine(match, x):
        if x.meta["val"].is_floating_point() and x.meta["val"].is_contiguous():
            match.replace_by_example(lambda x: x.neg().cos(), [x])

    return matcher


WRONG_PRODUCTS, SOUND_PRODUCTS = products(sound=False), products(sound=True)
