"""The pass removes clones of intermediate values as redundant copies. One of them is the
contiguous() call that packs a column slice for a kernel that assumes packed rows, and
without it the kernel reads the padding columns. A clone that changes strides must stay
unless its readers accept any layout."""

import torch

SOURCE = "https://github.com/vllm-project/vllm/pull/44574"
KIND = "layout"
CONFIG = {}
DYNAMIC = False

aten = torch.ops.aten
WIDTH, PADDED_WIDTH = 24, 32


@torch.library.custom_op(
    "clone_packing::scale_rows", mutates_args=(), tags=(torch.Tag.flexible_layout,)
)
def scale_rows(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    rows, cols = x.shape
    return x.as_strided((rows, cols), (cols, 1)) * gain  # addresses row i at i * cols


@scale_rows.register_fake
def _(x, gain):
    return x.new_empty(x.shape)


def _program(consumer, operand):
    def model(x, projection, operand):
        return consumer((x @ projection)[:, :WIDTH].contiguous(), operand)

    return model, (torch.randn(8, 16), torch.randn(16, PADDED_WIDTH), operand)


def build():
    torch.manual_seed(0)
    return _program(scale_rows, torch.ones(WIDTH))


def build_benign():
    torch.manual_seed(0)
    return _program(torch.mm, torch.randn(WIDTH, 16))


def _remove_clones(graph, allowed):
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        if all(allowed(user) for user in node.users):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def faulty(graph):
    _remove_clones(graph, lambda user: user.op != "output")


def sound(graph):
    _remove_clones(graph, lambda user: user.target is aten.mm.default)


def witness():
    return build()
