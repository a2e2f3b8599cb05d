"""B-splines of orders 0 to 5, and the ways in which an axis continues beyond its ends."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray

Floats = NDArray[np.float64]

MAX_ORDER = 5
OUTSIDE = -1
"""In place of a position: the constant beyond the border."""
_PREFILTER_TAIL, _PRECISE_TAIL = 1e-10, 1e-15
_GAUSSIAN_REACH = 4.0
"""In sigmas, as SciPy's `truncate` is by default."""


def spline_weights(fractions: Floats, order: int) -> Floats:
    """The weights of `order + 1` neighbours, for points `fractions` past a knot."""
    weights = [np.ones_like(fractions)]
    for degree in range(1, order + 1):
        padded: list[Any] = [0.0, *weights, 0.0]
        weights = [
            ((fractions + degree - k) * padded[k] + (k + 1 - fractions) * padded[k + 1]) / degree
            for k in range(degree + 1)
        ]
    return np.stack(weights, -1)


@functools.cache
def spline_polynomials(order: int) -> Floats:
    """For each neighbour, its weight as a polynomial in the fraction, highest power first."""
    fractions = np.linspace(0, 1, order + 1)
    found = np.linalg.solve(np.vander(fractions), spline_weights(fractions, order))
    # They are whole multiples of this.
    return np.ascontiguousarray(np.rint(found.T * math.factorial(order)) / math.factorial(order))


@functools.cache
def prefilter_kernel(order: int, is_precise: bool = False) -> Floats:
    """The filter that turns samples into spline coefficients, cut where its tail is negligible.

    SciPy's recursive filter has the same response. Cutting it makes each coefficient depend on a
    fixed neighbourhood, so that any region gives the same bits, and a NaN stays local.
    """
    sampled = spline_weights(np.array(0.5 * (1 - order % 2)), order)[: order + 1 - order % 2]
    poles = [pole for pole in np.roots(sampled).real if abs(pole) < 1]
    tail = _PRECISE_TAIL if is_precise else _PREFILTER_TAIL
    radius = math.ceil(math.log(tail) / math.log(max(map(abs, poles))))
    distances = np.abs(np.arange(-2 * radius, 2 * radius + 1))
    kernel = functools.reduce(lambda a, b: np.convolve(a, b, "same"), (p**distances for p in poles))
    kernel = kernel[radius:-radius]
    return np.asarray((kernel + kernel[::-1]) / (2 * kernel.sum()))


def gaussian_kernel(sigma: float) -> Floats:
    radius = int(_GAUSSIAN_REACH * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.asarray(kernel / kernel.sum())


@dataclass(frozen=True)
class Border:
    """An axis of `length` that goes on as `mode` says, in the names of SciPy's filters.

    With `padding`, it does so only that far, and is then reflected, or for a constant mirrored.
    That is what SciPy's spline prefilter does for the modes that it has no formula for.
    """

    length: int
    mode: str
    padding: int = 0

    def fold(self, positions: IntArray) -> IntArray:
        """The position that each one repeats, or `OUTSIDE`."""
        if self.padding:
            outer = "reflect" if self.mode == "nearest" else "mirror"
            padded = Border(self.length + 2 * self.padding, outer)
            positions = padded.fold(positions + self.padding) - self.padding
        length = self.length
        if self.mode == "constant":
            return np.where((positions >= 0) & (positions < length), positions, OUTSIDE)
        if self.mode == "nearest" or length == 1:
            return np.clip(positions, 0, length - 1)
        if self.mode == "wrap":
            return positions % length
        period = 2 * length if self.mode == "reflect" else 2 * length - 2
        positions = positions % period
        mirrored = (period - 1 if self.mode == "reflect" else period) - positions
        return np.where(positions < length, positions, mirrored)
