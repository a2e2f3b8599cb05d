"""Which samples of an axis lie around a coordinate, under each of SciPy's modes of interpolation.

Positions here are *virtual*: they may lie a little beyond the axis's ends, where it goes on as
its `Border` says.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np

from slabwise.geometry.interpolation.splines import Floats

CLAMP, MIRROR, REFLECT, WRAP, GRID_WRAP = range(5)
_KINDS = {
    "mirror": MIRROR,
    "reflect": REFLECT,
    "grid-mirror": REFLECT,
    "wrap": WRAP,
    "grid-wrap": GRID_WRAP,
}
_FARTHEST = 2.0**50
"""A coordinate beyond this has lost its fraction, and counts as outside."""
_SLACK = 1e-6
"""The kernel adds in another order than the bounds do, and so may round to another knot."""


class Folding(NamedTuple):
    """A coordinate is folded onto an axis of `size`, and then clamped from `low` to `high`."""

    kind: int
    size: int
    low: float
    high: float
    least: float
    most: float
    """Unless it lies from `least` to `most` before that, its value is the constant."""

    def windows(self, lows: Floats, highs: Floats, order: int) -> tuple[Floats, Floats]:
        """The first and the last position that ranges of coordinates need, which reach inside."""
        lows, highs = (np.clip(ends, -_FARTHEST, _FARTHEST) for ends in (lows, highs))
        lows, highs = lows - _SLACK - 1e-15 * abs(lows), highs + _SLACK + 1e-15 * abs(highs)
        if self.kind == WRAP:
            laps = np.floor(lows / (last := self.size - 1))
            is_cut = laps != np.floor(highs / last)
            lows, highs = np.where(is_cut, 0, lows % last), np.where(is_cut, last, highs % last)
        elif self.kind in (MIRROR, REFLECT):
            lows, highs = self._reflected(lows, highs, order)
        half = 0.5 * (1 - order % 2)
        firsts, lasts = (np.floor(np.clip(e, self.low, self.high) + half) for e in (lows, highs))
        return firsts - order // 2, lasts - order // 2 + order

    def _reflected(self, lows: Floats, highs: Floats, order: int) -> tuple[Floats, Floats]:
        """A range that meets a mirror reaches up to it, and the kernel turns a little later."""
        edge = 0.5 if self.kind == REFLECT else 0.0
        length, ends = self.size - 1 + 2 * edge, np.array([lows, highs]) + edge
        first, last = np.floor(ends / length)
        folded = length - np.abs(ends % (2 * length) - length) - edge
        near_start, near_end = folded.min(axis=0), folded.max(axis=0)
        meets_start = (last - first > 1) | ((last > first) & (last % 2 == 0))
        meets_end = (last - first > 1) | ((last > first) & (last % 2 == 1))
        if edge or order == 0:
            meets_start, meets_end = (
                meets_start | (near_start < 0),
                meets_end | (near_end > length - 1.5),
            )
        return np.where(meets_start, self.low, near_start), np.where(meets_end, self.high, near_end)


def folding(size: int, order: int, mode: str, padding: int, tolerance: float) -> Folding:
    """`padding` is that of the axis's `Border`. `tolerance` widens what "constant" calls inside."""
    kind, last, far = _KINDS.get(mode, CLAMP), size - 1.0, _FARTHEST
    if mode == "constant":
        return Folding(CLAMP, size, 0, last, -tolerance, last + tolerance)
    if kind == CLAMP:
        reach = padding or (order + 1) // 2 + 1
        if mode == "nearest":
            reach = reach if order > 1 else 0
            return Folding(CLAMP, size, -reach, last + reach, -np.inf, np.inf)
        return Folding(CLAMP, size, -reach, last + reach, -reach, last + reach)
    if size == 1:
        return Folding(CLAMP, size, 0, 0, -far, far)
    if kind == GRID_WRAP:
        return Folding(kind, size, -sys.float_info.max, sys.float_info.max, -far, far)
    if kind == REFLECT:
        return Folding(kind, size, -1, size, -far, far)
    return Folding(kind, size, 0, size if kind == MIRROR and order == 0 else last, -far, far)
