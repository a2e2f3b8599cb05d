"""Cuts regions for expressions with halos, where every cut adds work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from slabwise.engine.plan.reads import footprint
from slabwise.geometry.grids import Grid, Partition, cell_count, largest_shape, middle_region
from slabwise.geometry.regions import Shape, size_of
from slabwise.graph.node import Node

_DECODING_WEIGHT = 0.1
"""Of a decoded byte against a computed value. Most chunks that are asked for again are cached."""
_SMALLEST_SHARED_WORK = 2**17
_SMALL_WORK = 2**24
_LARGE_WORK = 2**25
_REGIONS_PER_WORKER = 4


class HaloSearch:
    """Halves the whole array again and again, each time along the axis that adds the least work.

    It stops once the regions fit, unless a cut is cheap enough for what it gains: work for an idle
    worker, an even end, or buffers that stay in the processor's cache.
    """

    def __init__(self, roots: Sequence[Node], unit: Shape) -> None:
        self._roots, self._unit = roots, unit
        self._works: dict[Shape, tuple[float, float]] = {}

    def grid(self, fits: Callable[[Grid], bool], workers: int) -> Grid | None:
        grid = tuple(map(Partition, self._roots[0].shape))
        while True:
            must, (one, total) = not fits(grid), self._work(grid)
            if not must and one <= _SMALLEST_SHARED_WORK:
                return grid
            choices = [
                (round(self._work(smaller)[1] / total, 3), axis, smaller)
                for axis, partition in enumerate(grid)
                if (halved := partition.halved(self._unit[axis])) is not None
                for smaller in [(*grid[:axis], halved, *grid[axis + 1 :])]
            ]
            if not choices:
                return None if must else grid
            growth, _, smaller = min(choices)
            if not must and growth > _worthwhile_growth(cell_count(grid), one, workers):
                return grid
            grid = smaller

    def total_work(self, grid: Grid) -> float:
        return self._work(grid)[1]

    def _work(self, grid: Grid) -> tuple[float, float]:
        """Of a region in the middle, and of all of them."""
        key = (*map(len, grid), *largest_shape(grid))
        if key not in self._works:
            region = middle_region(grid)
            found = footprint(self._roots, region)
            one = found.work + _DECODING_WEIGHT * found.summed.bytes
            self._works[key] = one, one * math.prod(p.length for p in grid) / size_of(region)
        return self._works[key]


def _worthwhile_growth(regions: int, work: float, workers: int) -> float:
    if regions < workers:
        return 1.6
    if work > _LARGE_WORK or (workers > 1 and regions < _REGIONS_PER_WORKER * workers):
        return 1.08
    return 1.02 if work > _SMALL_WORK else 0
