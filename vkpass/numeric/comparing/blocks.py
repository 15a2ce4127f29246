"""Row-by-row distances between the runs of one result, computed in blocks to save memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vkpass.numeric.comparing.metrics import CHUNK, distance
from vkpass.numeric.elements import as_pairs, as_real

POOLED_WIDTH = 64
# In these dtypes, correct library kernels differ by several ulps. A real fault is far larger.
_LEAST_ROUNDING = {torch.float32: 1e-6, torch.float64: 1e-12}

Norm = Callable[[Tensor], Tensor]


def l2(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1)


def peak(rows: Tensor) -> Tensor:
    return rows.amax(1)


def flat(tensor: Tensor) -> Tensor:
    return as_pairs(tensor).reshape(-1)


class Runs:
    """One result from up to four runs: each side in its own dtypes and in float64.

    Rows run along the last dimension. Short ones are joined until they suffice for statistics.
    """

    def __init__(
        self,
        reference: Tensor,
        candidate: Tensor,
        oracle: Tensor,
        wide: Tensor | None = None,
        defined: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`oracle` and `wide` are the float64 runs of the reference and of the candidate.

        The oracle is taken as the true result. Give `dtype` if the reference has been converted.
        """
        self.dtype, self.shape = dtype or reference.dtype, as_pairs(reference).shape
        self.reference, self.candidate, self.oracle = map(flat, (reference, candidate, oracle))
        self.wide, self.defined = (None if t is None else flat(t) for t in (wide, defined))
        last = min(self.shape[-1], CHUNK) if self.shape else 1
        self.width = last * -(-POOLED_WIDTH // last)
        self._only = Block(self, slice(None)) if len(self.reference) <= CHUNK else None

    def _blocks(self) -> Iterator["Block"]:
        step = self.width * max(1, CHUNK // self.width)
        for start in range(0, len(self.reference), step):
            yield Block(self, slice(start, start + step))

    def each_row(self, measure: Callable[["Block"], Tensor]) -> Tensor:
        if self._only:
            return measure(self._only)
        return torch.cat([measure(block) for block in self._blocks()])

    def each_element(self, measure: Callable[["Block"], Tensor]) -> Tensor:
        return self.each_row(measure).flatten()[: len(self.reference)].view(self.shape)

    def distance(self, norm: Norm, left: Tensor, right: Tensor) -> Tensor:
        """For each row, how far apart two further runs of this tensor are."""
        left, right = flat(left), flat(right)
        return self.each_row(lambda block: norm(block.gap(block.cut(left), block.cut(right))))

    def norms(self, norm: Norm) -> "Norms":
        def measure(b: Block) -> Tensor:
            rounding = b.half_ulp, b.reference_rounding, b.candidate_rounding
            parts = (b.size, *rounding, b.error, b.native_gap, b.wide_gap)
            return torch.stack([norm(part) for part in parts], dim=1)

        return Norms(*self.each_row(measure).unbind(1))


@dataclass(frozen=True)
class Norms:
    """For each row, a norm of the `Block` property of the same name."""

    size: Tensor
    half_ulp: Tensor
    reference_rounding: Tensor
    candidate_rounding: Tensor
    error: Tensor
    native_gap: Tensor
    wide_gap: Tensor


class Block:
    """Some rows in float64. Distances are zero where a value is undefined or not finite."""

    def __init__(self, runs: Runs, span: slice) -> None:
        self._dtype, self._width, self._span = runs.dtype, runs.width, span
        self.reference, self.candidate = self.cut(runs.reference), self.cut(runs.candidate)
        self.oracle = self.cut(runs.oracle)
        self.wide = self.candidate if runs.wide is None else self.cut(runs.wide)
        self._defined = None if runs.defined is None else self.cut(runs.defined)
        finite = self.reference.isfinite() & self.candidate.isfinite() & self.oracle.isfinite()
        self._finite = self.where_defined(finite)
        self.all_finite = bool(self._finite.all())

    def cut(self, flattened: Tensor) -> Tensor:
        part = as_real(flattened[self._span])
        if missing := -len(part) % self._width:
            part = torch.cat([part, part.new_zeros(missing)])
        return part.reshape(-1, self._width)

    def where_defined(self, mask: Tensor) -> Tensor:
        return mask if self._defined is None else mask & self._defined

    def _where_finite(self, values: Tensor) -> Tensor:
        return values if self.all_finite else torch.where(self._finite, values, 0)

    def gap(self, left: Tensor, right: Tensor) -> Tensor:
        return self._where_finite(distance(left, right)).nan_to_num_(0, 0, 0)

    @cached_property
    def size(self) -> Tensor:
        return self._where_finite(self.oracle.double().abs())

    @cached_property
    def half_ulp(self) -> Tensor:
        if not self.reference.is_floating_point():
            return torch.zeros_like(self.size)
        info = torch.finfo(self._dtype)
        rounding = _LEAST_ROUNDING.get(self._dtype.to_real(), info.eps / 2)
        return self.size.clamp(min=info.smallest_normal) * rounding

    @cached_property
    def reference_rounding(self) -> Tensor:
        return self.gap(self.reference, self.oracle)

    @cached_property
    def candidate_rounding(self) -> Tensor:
        return self.gap(self.candidate, self.wide)

    @cached_property
    def error(self) -> Tensor:
        """The candidate's distance from the oracle."""
        return self.gap(self.candidate, self.oracle)

    @cached_property
    def native_gap(self) -> Tensor:
        return self.gap(self.candidate, self.reference)

    @cached_property
    def wide_gap(self) -> Tensor:
        return self.gap(self.wide, self.oracle)
