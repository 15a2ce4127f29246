"""Stacks that are too large to run, and rewrites of them, for the tests of regions."""

import torch
from torch import nn

aten = torch.ops.aten

WIDE = 2048
"""Four layers of this width are more than the check would run whole."""


class Layer(nn.Module):
    def __init__(self, body, width):
        super().__init__()
        self.body = body
        self.linear = nn.Linear(width, width, bias=False)

    def forward(self, x):
        return self.body(self.linear(x))


class Stack(nn.Module):
    def __init__(self, body, layers, width):
        super().__init__()
        self.layers = nn.ModuleList(Layer(body, width) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stack(body, *, layers=5, width=WIDE, tokens=4, device="meta", dtype=torch.float32):
    with torch.random.fork_rng(devices=[]), torch.device(device):
        torch.default_generator.manual_seed(0)
        model = Stack(body, layers, width).to(dtype).requires_grad_(False)
        return model, (torch.randn(tokens, width, dtype=dtype),)


def rms_norm(x, eps=1e-5):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def replacing(target, make, only=None):
    """A pass that swaps calls of `target` for `make(call, *args)`. `only` picks one of them."""

    def rewrite(graph):
        def call(op, *args, **kwargs):
            return graph.call_function(op, args, kwargs)

        nodes = list(graph.find_nodes(op="call_function", target=target))
        for node in nodes if only is None else [nodes[only]]:
            with graph.inserting_before(node):
                node.replace_all_uses_with(make(call, *node.args))
            graph.erase_node(node)

    return rewrite


def wrong_epsilon(number):
    """A pass that changes the epsilon of one of the shipped decoder's norms."""

    def set_epsilon(graph):
        [node for node in graph.nodes if "eps" in node.kwargs][number].update_kwarg("eps", 1e-6)

    return set_epsilon


@torch.library.custom_op("regions_test::blocked_silu", mutates_args=())
def _blocked_silu(x: torch.Tensor, skips: bool) -> torch.Tensor:
    """With `skips`, a kernel for many tokens forgets the rows past the last whole block."""
    result = x * x.sigmoid()
    if skips and len(x) > 200:
        result[len(x) // 64 * 64 :] = 0
    return result


_blocked_silu.register_fake(lambda x, skips: torch.empty_like(x))
blocked_silu = torch.ops.regions_test.blocked_silu.default
