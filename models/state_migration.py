"""Recurrent state moved between blocks, by a kernel that finds its pools in tables of addresses.

A request's row of the block table maps columns to blocks. With a token bias b, the convolution
window comes from the source block, shifted by b, and the temporal state from the block b columns
after the source. Nothing moves when the source column is negative or is the destination.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

LAYERS = 3
COLUMNS = 5
WINDOW = 4
CHANNELS = 96
TEMPORAL = (4, 16, 16)


class State(NamedTuple):
    """One pool of each kind for each layer, and the address of each pool."""

    conv: list[torch.Tensor]
    temporal: list[torch.Tensor]
    conv_addresses: torch.Tensor
    temporal_addresses: torch.Tensor


@triton.jit
def copy_span(source, destination, count, TILE: tl.constexpr):
    offsets = tl.arange(0, TILE)
    values = tl.load(source + offsets, mask=offsets < count)
    tl.store(destination + offsets, values, mask=offsets < count)


@triton.jit
def migrate_kernel(
    ConvAddresses, TemporalAddresses, BlockTable, Sources, Destinations, Biases, table_stride,
    WINDOW: tl.constexpr, CHANNELS: tl.constexpr, TEMPORAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    request, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source, destination = tl.load(Sources + request), tl.load(Destinations + request)
    if source < 0 or source == destination:
        return
    bias = tl.load(Biases + request)
    blocks = BlockTable + request * table_stride
    target = tl.load(blocks + destination).to(tl.int64)

    # The state moves as integers, which keeps every bit of it.
    conv = tl.load(ConvAddresses + layer).to(tl.pointer_type(tl.int16))
    window = conv + (tl.load(blocks + source).to(tl.int64) * WINDOW + bias) * CHANNELS
    copy_span(window, conv + target * WINDOW * CHANNELS, (WINDOW - bias) * CHANNELS, TILE)

    temporal = tl.load(TemporalAddresses + layer).to(tl.pointer_type(tl.int32))
    state = temporal + tl.load(blocks + source + bias).to(tl.int64) * TEMPORAL
    copy_span(state, temporal + target * TEMPORAL, TEMPORAL, TILE)


def migrate(
    state: State,
    block_table: torch.Tensor,
    sources: torch.Tensor,
    destinations: torch.Tensor,
    biases: torch.Tensor,
) -> None:
    _, window, channels = state.conv[0].shape
    temporal = state.temporal[0].stride(0)
    migrate_kernel[(len(sources), len(state.conv))](
        state.conv_addresses, state.temporal_addresses,
        block_table, sources, destinations, biases, block_table.stride(0),
        WINDOW=window, CHANNELS=channels, TEMPORAL=temporal,
        TILE=triton.next_power_of_2(max(window * channels, temporal)),
    )  # fmt: skip


def reference(
    state: State,
    block_table: torch.Tensor,
    sources: torch.Tensor,
    destinations: torch.Tensor,
    biases: torch.Tensor,
) -> None:
    moves = (values.tolist() for values in (block_table, sources, destinations, biases))
    for blocks, source, destination, bias in zip(*moves, strict=True):
        if source < 0 or source == destination:
            continue
        for conv, temporal in zip(state.conv, state.temporal, strict=True):
            conv[blocks[destination], : conv.shape[1] - bias] = conv[blocks[source], bias:]
            temporal[blocks[destination]] = temporal[blocks[source + bias]]


def inputs(requests: int, bias: int, *, device: str = "cpu") -> tuple[Any, ...]:
    """Inputs with shuffled blocks, one of them unused. In every four requests, two do not move."""
    blocks = requests * COLUMNS + 1
    noise = partial(torch.randn, blocks, device=device)
    conv = [noise(WINDOW, CHANNELS, dtype=torch.bfloat16) for _ in range(LAYERS)]
    temporal = [noise(*TEMPORAL) for _ in range(LAYERS)]
    tables = [
        torch.tensor([pool.data_ptr() for pool in pools], dtype=torch.int64, device=device)
        for pools in (conv, temporal)
    ]
    block_table = torch.randperm(blocks)[1:].view(requests, COLUMNS)
    moves = torch.tensor([(0, 4), (2, 3), (-1, 2), (1, 1)])[torch.arange(requests) % 4]
    indices = (block_table, moves[:, 0], moves[:, 1], torch.full((requests,), bias))
    return State(conv, temporal, *tables), *(
        t.to(device, torch.int32).contiguous() for t in indices
    )


def build(*, device: str = "cpu") -> dict[str, Any]:
    """A kernel that moves recurrent state through address tables, against plain indexing."""
    return {
        "reference": reference,
        "candidate": migrate,
        "args": partial(inputs, device=device),
        "sweep": {"requests": [1, 4, 16], "bias": [0, 1, 2]},
        "exact": True,
    }
