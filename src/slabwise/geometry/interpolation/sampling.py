"""How one axis is filtered and resampled, as tables in global coordinates.

An output is a weighted sum over a window of *virtual* positions, which may lie beyond the axis's
ends, where its `Border` folds them back. The weights of an output depend only on its global
position, and so every region gives the same bits as the whole array.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import Indices, IntArray, Stride, distinct, listed, windows_from
from slabwise.geometry.interpolation.splines import (
    OUTSIDE,
    Border,
    Floats,
    prefilter_kernel,
    spline_weights,
)
from slabwise.geometry.tuning import tuning

MODES = {
    "constant": "mirror",
    "grid-constant": "constant",
    "nearest": "nearest",
    "mirror": "mirror",
    "reflect": "reflect",
    "grid-mirror": "reflect",
    "wrap": "mirror",
    "grid-wrap": "wrap",
}
"""SciPy's modes of interpolation, each with the way in which it continues the samples."""
SCIPY_PADDING = 12
EDGE_TOLERANCE = 1e-6
"""In voxels. Only rounding puts a coordinate outside by so little."""
_LARGEST_REMEMBERED = 2**12
_SHORT_REFLECTED = 16
_MERGED_FROM_SCALE = 2.0


class Table(NamedTuple):
    """Output `i` is the sum of `weights[i]` times the input's `rows[i]`."""

    rows: IntArray
    weights: Floats


class Steps(NamedTuple):
    """What turns the values at `Sampling.request` into outputs. Each step may be None."""

    extension: IntArray | None
    """First, these rows are picked; `OUTSIDE` stands for the constant."""
    kernel: Floats | None
    """Then this is slid along them, wherever it fits."""
    table: Table | None
    outside: NDArray[np.bool_] | None
    """Last, these outputs become the constant."""


@dataclass(frozen=True, eq=False)
class Sampling:
    """Output `i` of `length` lies at `(i + before) * scale + after` on the input's axis."""

    border: Border
    length: int
    scale: float = 1.0
    before: float = 0.0
    after: float = 0.0
    order: int = 0
    mode: str = ""
    """SciPy's mode of interpolation, for what it does to coordinates before the border applies."""
    kernel: Floats | None = None
    """A filter of odd length that is applied before interpolating."""
    merges: bool = False
    """Whether to put the kernel into the table, which pays where few of its results are used."""
    coefficients: Floats | None = field(default=None, repr=False)
    """In place of `kernel`, a matrix that gives a short axis's spline coefficients."""
    tolerance: float = EDGE_TOLERANCE
    """A coordinate that is outside by no more than this counts as inside."""

    @property
    def radius(self) -> int:
        return 0 if self.kernel is None else len(self.kernel) // 2

    @property
    def reach(self) -> int:
        """How far the prefilter looks."""
        return self.radius if self.coefficients is None else self.border.length

    @property
    def changes_samples(self) -> bool:
        """Whether SciPy gives other values than the input's at the input's own positions."""
        return self.order > 1 and self.kernel is None

    @property
    def width(self) -> int:
        """How many virtual positions one output needs."""
        return self.order + 1 + 2 * self.radius

    @property
    def taps(self) -> int:
        """How many weights one output has in its table, unless there are `coefficients`."""
        return self.width if self.merges else self.order + 1

    def span(self, outputs: Indices) -> int:
        """A bound on the virtual positions that `outputs` need together."""
        reach = int(abs(self.scale) * (outputs.last - outputs.first)) + self.width + 1
        return min(len(outputs) * self.width, reach)

    @property
    def only_copies(self) -> bool:
        return self.width == 1 and self.coefficients is None

    def _coordinates(self, outputs: IntArray) -> tuple[Floats, NDArray[np.bool_] | None]:
        at = (outputs + self.before) * self.scale + self.after
        last, padding, outside = self.border.length - 1, self.border.padding, None
        if self.mode in ("constant", "wrap"):
            outside = (at < -self.tolerance) | (at > last + self.tolerance)
            if self.mode == "wrap":
                # A whole number of laps below the start is the end, and above the end the start.
                wrapped = np.where(at < 0, last - -at % max(last, 1), at % max(last, 1))
                at, outside = np.where(outside, wrapped, at), None
            at = np.clip(at, 0, last)
        elif self.mode == "nearest":
            at = np.clip(at, -(padding or self.width), last + (padding or self.width))
        elif self.mode == "grid-constant":
            reach = padding or self.width
            outside, at = (at < -reach) | (at > last + reach), np.clip(at, -reach, last + reach)
        elif self.order == 0 and self.mode == "mirror" and last:
            # Which way a tie goes depends on the side of the mirror.
            rest = at % (2 * last)
            at = np.where(rest >= last + (at > 0), 2 * last - rest, rest)
        elif self.order == 0 and self.border.mode == "reflect":
            rest = at % (2 * last + 2)
            at = np.where(rest >= last + 1, 2 * last + 1 - rest, rest)
        return at, outside if outside is not None and outside.any() else None

    def _knots(self, at: Floats) -> tuple[IntArray, Floats]:
        """The first of each output's interpolated positions, and how far it is past a knot."""
        shifted = at if self.order % 2 else at + 0.5
        below = np.floor(shifted)
        return below.astype(np.int64) - self.order // 2, shifted - below

    def _virtual(self, firsts: IntArray) -> IntArray:
        """All positions in the windows, in order."""
        return windows_from(np.sort(firsts) - self.radius, self.width)

    def request(self, outputs: Indices) -> Indices:
        """The input's positions that `outputs` need."""
        return (_remembered_request if self._is_small(outputs) else Sampling._request)(
            self, outputs
        )

    def steps(self, outputs: Indices) -> Steps:
        return (_remembered_steps if self._is_small(outputs) else Sampling._steps)(self, outputs)

    def _is_small(self, outputs: Indices) -> bool:
        return len(outputs) * self.taps <= _LARGEST_REMEMBERED

    def _request(self, outputs: Indices) -> Indices:
        size = self.border.length
        if self.coefficients is not None:
            return Stride(0, size)
        if len(outputs) * self.width > tuning.listed_samples:
            return self.bounds(outputs)
        firsts = self._knots(self._coordinates(outputs.to_array())[0])[0]
        low, high = int(firsts.min()) - self.radius, int(firsts.max()) - self.radius + self.width
        is_gapless = np.abs(np.diff(firsts)).max(initial=0) <= self.width
        if is_gapless and low >= 0 and high <= size:
            return Stride(low, high)
        folded = self.border.fold(np.arange(low, high) if is_gapless else self._virtual(firsts))
        inside = distinct(np.sort(folded[folded != OUTSIDE]))
        return listed(inside) if len(inside) else Stride(0, 1)

    def bounds(self, outputs: Indices) -> Stride:
        """A range that holds all that a long request needs, found without listing it."""
        size = self.border.length
        ends = (np.array([outputs.first, outputs.last]) + self.before) * self.scale + self.after
        low, high = math.floor(ends.min()) - self.width, math.ceil(ends.max()) + self.width
        wraps = "wrap" in (self.mode, self.border.mode) and (low < 0 or high >= size)
        if wraps or self.coefficients is not None:
            return Stride(0, size)
        # What lies beyond one end is folded back no further than it sticks out.
        low, high = min(low, 2 * size - 2 - high, size - 1), max(high, -low, 0)
        return Stride(max(low, 0), min(high + 1, size))

    def _steps(self, outputs: Indices) -> Steps:
        at, outside = self._coordinates(outputs.to_array())
        firsts, fractions = self._knots(at)
        weights = spline_weights(fractions, self.order)
        if self.coefficients is not None:
            known = self.coefficients[self.border.fold(_windows(firsts, self.order + 1))]
            weights = (weights[..., None] * known).sum(axis=1)
            return Steps(None, None, Table(_windows(0 * firsts, known.shape[-1]), weights), outside)
        virtual, kernel = self._virtual(firsts), self.kernel
        folded = self.border.fold(virtual)
        extension = np.where(folded == OUTSIDE, OUTSIDE, self.request(outputs).rank(folded))
        if kernel is not None and self.merges:
            merged = np.zeros((len(firsts), self.width))
            for k in range(self.order + 1):
                merged[:, k : k + len(kernel)] += weights[:, k, None] * kernel
            weights, kernel = merged, None
        rows = _windows(np.searchsorted(virtual, firsts - self.radius), weights.shape[1])
        if kernel is None and (extension != OUTSIDE).all():
            return Steps(None, None, Table(extension[rows], weights), outside)
        is_all = rows.size == len(virtual) - 2 * self.radius and (np.diff(rows[:, 0]) == 1).all()
        table = None if is_all and weights.shape[1] == 1 else Table(rows, weights)
        return Steps(extension, kernel, table, outside)


# The planner and the regions of a grid ask for the same few stretches again and again.
_remembered_request = functools.lru_cache(maxsize=256)(Sampling._request)
_remembered_steps = functools.lru_cache(maxsize=32)(Sampling._steps)


def _windows(firsts: IntArray, width: int) -> IntArray:
    return np.add.outer(firsts, np.arange(width))


def interpolation(
    size: int,
    length: int,
    mapping: tuple[float, ...],
    order: int,
    mode: str,
    *,
    prefilter: bool = True,
    blur: Floats | None = None,
    dtype: np.dtype[Any] | None = None,
) -> Sampling:
    """SciPy's interpolation of an axis of `size`. `mapping` is scale, before and after.

    The prefilter is longer for a result whose `dtype` has the precision of a float64.
    """
    is_precise = dtype is not None and dtype.char in "dD"
    border, kernel, coefficients = Border(size, MODES[mode]), blur, None
    if prefilter and order > 1:
        kernel = prefilter_kernel(order, is_precise)
        if blur is not None:
            kernel = np.convolve(kernel, blur)
        elif border.mode in ("nearest", "constant"):
            border = Border(size, border.mode, SCIPY_PADDING)
        elif border.mode == "reflect" and size < _SHORT_REFLECTED * (2 if is_precise else 1):
            # SciPy's filter starts up inexactly here, and we are to give its answer.
            from scipy.ndimage import spline_filter1d

            kernel, coefficients = None, spline_filter1d(np.eye(size), order, 0, mode="reflect")
    scale, before, after = mapping
    merges = abs(scale) >= _MERGED_FROM_SCALE
    return Sampling(border, length, scale, before, after, order, mode, kernel, merges, coefficients)
