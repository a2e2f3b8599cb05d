"""Merges the states of a fold, in whatever order its regions are finished.

Whole numbers give the same total in any order. Floats do not, so their fold has fixed tiles, which
are numbered in C order and merged as a binary tree: 0 with 1, 2 with 3, then those two, and so on.
A state waits here only until its partner arrives, and no worker ever waits for another.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from slabwise.geometry.grids import NaturalGrid, Partition, coarsened
from slabwise.geometry.regions import Bounds, Region, Shape, bounds_of, crop
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values


def fold_tiles(shape: Shape, axes: Shape, natural: NaturalGrid) -> NaturalGrid:
    """Tiles that follow the chunks along `axes`, and leave the other axes free to be cut."""
    most = tuning.fold_tile_size
    grid = [cuts or Partition.regular(length, 1) for cuts, length in zip(natural, shape)]
    for axis in axes:
        while math.prod(grid[i].longest for i in axes) > most and (half := grid[axis].halved()):
            grid[axis] = half
    # Small tiles grow, so that each is worth a call.
    grown = coarsened(tuple(grid), most)
    return tuple(cuts if axis in axes else None for axis, cuts in enumerate(grown))


def largest_tile_size(tiles: NaturalGrid) -> int:
    return math.prod(cuts.longest for cuts in tiles if cuts)


class Partial(NamedTuple):
    """A state, and what it covers."""

    target: Bounds
    """The part of the result that it belongs to."""
    level: int
    number: int
    """It covers the tiles from `number << level` on, and `1 << level` of them."""
    size: int
    """How many positions along the folded axes that makes."""
    state: Any


class Folding(NamedTuple):
    """The parts of a `Fold` that every worker needs."""

    shape: Shape
    axes: Shape
    tiles: NaturalGrid | None
    partial: Callable[[Region, Sequence[Values], Run], Any]
    merge: Callable[[Any, Any], Any]

    @property
    def tile_count(self) -> int:
        return math.prod(len(cuts) for cuts in self.tiles or () if cuts)

    def partials(self, region: Region, values: Sequence[Values], run: Run) -> Iterator[Partial]:
        """One for each tile of a region, which is contiguous along the folded axes."""
        axes = self.axes
        target = tuple((0, 1) if i in axes else pair for i, pair in enumerate(bounds_of(region)))
        cuts = [(self.tiles and self.tiles[i]) or Partition(self.shape[i]) for i in axes]
        for pieces in itertools.product(*(p.split(region[i]) for p, i in zip(cuts, axes))):
            run.check()
            part, box, number = list(region), [slice(None)] * len(region), 0
            for axis, partition, (cell, stretch, _) in zip(axes, cuts, pieces):
                part[axis], box[axis] = region[axis].part(stretch.start, stretch.stop), stretch
                number = number * len(partition) + cell
            state = self.partial(tuple(part), [crop(v, tuple(box)) for v in values], run)
            yield Partial(target, 0, number, math.prod(len(part[i]) for i in axes), state)


class Totals:
    """Takes states from any thread. Each complete one goes to `deliver`, or else stays here."""

    def __init__(
        self, folding: Folding, deliver: Callable[[Partial, Run], None] | None = None
    ) -> None:
        self._folding, self._deliver, self._count = folding, deliver, folding.tile_count
        self._size = math.prod(folding.shape[axis] for axis in folding.axes)
        self._waiting: dict[tuple[Bounds, int, int], Partial] = {}
        self._lock = threading.Lock()

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        for partial in self._folding.partials(region, values, run):
            self.put(partial, run)

    def put(self, partial: Partial, run: Run) -> None:
        is_ordered = self._folding.tiles is not None
        while partial.size < self._size:
            target, level, number, size, state = partial
            if is_ordered and (number ^ 1) << level >= self._count:
                partial = Partial(target, level + 1, number // 2, size, state)
                continue
            with self._lock:
                other = self._waiting.pop((target, level, number ^ 1 if is_ordered else 0), None)
                if other is None:
                    self._waiting[target, level, number] = partial
                    return
            first, second = (other, partial) if other.number <= number else (partial, other)
            state = self._folding.merge(first.state, second.state)
            level = level + 1 if is_ordered else 0
            partial = Partial(target, level, number // 2, size + other.size, state)
        if self._deliver:
            self._deliver(partial, run)
        else:
            self._waiting[partial[:3]] = partial

    def finish(self) -> list[Partial]:
        """What is left here, which another `Totals` can take."""
        return list(self._waiting.values())

    def close(self) -> None:
        self._waiting.clear()
