"""The operators whose kernels can lay out a result differently from their fakes.

Which of the two is right depends on the device, so a proof has to hold for both.
"""

from collections.abc import Sequence
from dataclasses import replace

from vkpass.prover.inference import Inferred, Result
from vkpass.prover.sizes import Size, Sizes, tidy
from vkpass.prover.traits import named
from vkpass.prover.values import Layout, substitute

_CONVOLUTIONS = named(
    "aten",
    """
    convolution _convolution convolution_backward conv2d conv3d conv_transpose2d conv_transpose3d
    """,
)
"""Their fakes ask the backend for the layout, and the meta device has no backend."""

KEEP_CHANNELS_LAST = _CONVOLUTIONS | named(
    "aten",
    """
    group_norm native_group_norm native_group_norm_backward batch_norm native_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional native_batch_norm_backward roll
    """,
)
"""Their kernels return channels-last if an operand is, and contiguous tensors otherwise."""

ALWAYS_CONTIGUOUS = frozenset({"aten._log_softmax_backward_data.default", "aten.pow.Scalar"})
"""The overloads whose kernels always return contiguous tensors."""


def as_the_kernel_returns(
    op: object, name: str, operands: Sequence[Layout], inferred: Inferred, sizes: Sizes
) -> Inferred:
    """`inferred` with the strides that torch's CPU kernel gives."""
    if name not in KEEP_CHANNELS_LAST and str(op) not in ALWAYS_CONTIGUOUS:
        return inferred
    if name in _CONVOLUTIONS and operands[0].device.type != "meta":
        return inferred
    keeps = name in KEEP_CHANNELS_LAST and any(_is_channels_last(o, sizes) for o in operands)

    def relaid(result: Result) -> Result:
        order = list(range(len(result.layout.shape)))
        if keeps and len(order) in (4, 5):
            order.append(order.pop(1))
        layout = result.layout._replace(strides=_packed(result.layout.shape, order))
        same = result.operand is not None or layout.physical() == result.layout.physical()
        return result if same else replace(result, layout=layout)

    return replace(inferred, results=substitute(inferred.results, Result, relaid))


def _is_channels_last(layout: Layout, sizes: Sizes) -> bool:
    if len(layout.shape) not in (4, 5):
        return False
    batch, channel, *spatial = map(sizes.hint, layout.strides)
    ascending = [channel, *reversed(spatial), batch]
    return 0 < channel < spatial[0] and ascending == sorted(ascending)


def _packed(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, tidy(step * shape[dim])
    return tuple(strides)
