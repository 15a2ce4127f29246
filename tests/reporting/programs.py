"""Programs with everything that is hard to store, each in two variants that differ in one way."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx


@torch.library.custom_op("vkpass_reporting::scale_", mutates_args=("x",))
def scale_(x: torch.Tensor, factor: float, label: str) -> None:
    x.mul_(factor)


def traced(fn, mode="fake"):
    return make_fx(fn, tracing_mode=mode)(torch.ones(4, 6))


def custom_op(variant, label="plain"):
    def fn(x):
        y = x.clone()
        scale_(y, 2.0 + variant, label)
        return y

    return traced(fn)


def functionalized(variant):
    def fn(x):
        op = torch.ops.vkpass_reporting.scale_.default
        return torch.ops.higher_order.auto_functionalized(op, x=x, factor=2.0, label="a")[1]

    return custom_op(0) if variant else traced(fn)


def dynamic_sizes(variant):
    return traced(lambda x: x.reshape(x.shape[0] * x.shape[1]) + x.shape[variant], "symbolic")


def subgraph(variant):
    inner = torch.cos if variant else torch.sin
    return traced(lambda x: torch.cond(x.sum() > 0, lambda y: inner(y), lambda y: y + 1, (x,)))


def constant(variant):
    return traced(lambda x: x * torch.tensor([1.0, 2, 3, 4, 5, 6 + variant]), "real")


def non_finite(variant):
    limit = float("inf") * (-1) ** variant
    return traced(lambda x: x.masked_fill(x > 0, float("nan")).clamp(max=limit))


def signed_zero(variant):
    return traced(lambda x: x + (-0.0 if variant else 0.0))


def order_of_writes(variant):
    def fn(x):
        early = None if variant else x.sin()
        scale_(x, 2.0, "plain")
        return x.sin() if variant else early

    return traced(fn)


def modules(variant):
    last = torch.nn.GELU() if variant else torch.nn.ReLU()
    return torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(6, 6), last))


def sample(variant):
    """Saved as samples/v1/graph.json, so it has to stay as it is."""

    def fn(x):
        y = x.sin().clamp(max=float("inf"))
        scale_(y, 2.0 + variant, "label")
        return torch.cond(y.sum() > 0, lambda z: z.cos(), lambda z: z + 1, (y,))

    torch.compiler.reset()  # or the sizes that an earlier `cond` saw would make these dynamic
    return traced(fn)


PROGRAMS = [
    custom_op,
    functionalized,
    dynamic_sizes,
    subgraph,
    constant,
    non_finite,
    signed_zero,
    order_of_writes,
    modules,
]
