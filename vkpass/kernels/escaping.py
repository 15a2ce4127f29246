"""Finds address tables that point outside a call's arguments, and so cannot be relocated."""

import gc
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from vkpass.kernels.addresses import Span, address_candidates
from vkpass.values.example import describe


def escaping_table(tensors: Mapping[str, torch.Tensor]) -> str | None:
    """An error message if one of `tensors` holds the address of a tensor that is not among them.

    A run on copies would write to that tensor of the user's, and nothing would compare it.
    """
    for name, table in tensors.items():
        outside = address_candidates([table])
        outside = _claim(outside, tensors.values())[0]
        if outside.size:
            unclaimed, pool = _claim(outside, gc.get_objects())
            if not unclaimed.size:  # otherwise these are just large numbers
                return (
                    f"{name} holds the address of a tensor {describe(pool)} that is not among the "
                    "arguments; pass that tensor too, so that it can be copied and compared"
                )
    return None


def _claim(addresses: np.ndarray, values: Iterable[object]) -> tuple[np.ndarray, object]:
    """The addresses that lie in none of `values`, and one value that some do lie in."""
    claimant = None
    for value in values:
        if not addresses.size:
            break
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            continue
        try:
            span = Span.of("", value)  # type: ignore[arg-type]
        except (RuntimeError, NotImplementedError):  # it has no storage
            continue
        first, last = np.searchsorted(addresses, (span.start, span.end))
        if span.start and first < last:
            addresses, claimant = np.delete(addresses, slice(first, last)), value
    return addresses, claimant
