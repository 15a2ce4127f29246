"""The pass swaps in an autotuned Triton kernel that scales blocks of attention heads in place. Its
mask compares a head's place within the block with the total number of heads, so a last, partial
block runs on into the next token. Only the configs whose block does not divide the head count are
wrong, and the first config is not among them. A spare row takes the last token's overrun."""

import torch
import triton
import triton.language as tl

SOURCE = "https://github.com/NVIDIA/Megatron-LM/issues/7103"
KIND = "value"
CONFIG = {}
DYNAMIC = False

Tensor = torch.Tensor


@triton.autotune([triton.Config({"BLOCK": n}) for n in (1, 2, 4)], ["heads"], restore_value=["Q"])
@triton.jit
def _modulate(Q, Table, heads, WIDTH: tl.constexpr, WHOLE: tl.constexpr, BLOCK: tl.constexpr):
    token, first = tl.program_id(0), tl.program_id(1) * BLOCK
    lane, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    valid = (first + lane if WHOLE else lane) < heads
    place = Q + (token * heads + first + lane) * WIDTH + column
    factor = tl.load(Table + token * WIDTH + column)
    tl.store(place, tl.load(place, mask=valid, other=0) * factor, mask=valid)


@torch.library.custom_op("head_blocks::modulate", mutates_args=())
def modulate(q: Tensor, table: Tensor, whole_index: bool) -> Tensor:
    tokens, heads, width = q.shape
    work = q.new_zeros(tokens + 1, heads, width)
    work[:tokens] = q

    def grid(config):
        return tokens, triton.cdiv(heads, config["BLOCK"])

    _modulate[grid](work, table.contiguous(), heads, width, whole_index)
    return work[:tokens].clone()


modulate.register_fake(lambda q, table, whole_index: q.new_empty(q.shape))


def _program(heads):
    def model(q, table):
        return q * table

    torch.manual_seed(0)
    return model, (torch.randn(2, heads, 8), torch.randn(2, 1, 8))


def build():
    return _program(heads=6)


def build_benign():
    return _program(heads=4)


def witness():
    """Leaves the tuner only the widest block, as if that had been the fastest."""
    del _modulate.configs[:-1]
    return build()


def _swap(graph, whole_index):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        q, table = (getattr(arg, "meta", {}).get("val") for arg in node.args)
        if not all(isinstance(t, Tensor) and t.dtype == torch.float32 for t in (q, table)):
            continue
        if q.dim() != 3 or q.shape[2] != 8 or table.shape != (q.shape[0], 1, 8):
            continue
        if node.meta["val"].is_contiguous():
            node.target = torch.ops.head_blocks.modulate.default
            node.args = (*node.args, whole_index)


def faulty(graph):
    _swap(graph, whole_index=False)


def sound(graph):
    _swap(graph, whole_index=True)
