"""Cuts an array into tasks and regions, by halving it along the axis where that costs least."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from slabwise.engine.plan.footprint import Footprint, footprint
from slabwise.engine.plan.forecast import axes_in_stream_order, reads_apart
from slabwise.geometry.grids import (
    Grid,
    Partition,
    cell_count,
    largest_shape,
    middle_region,
    regular_grid,
)
from slabwise.geometry.regions import Shape, size_of, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, natural_grid

_SHORT_AXIS = 64
_PER_WORKER = 4
"""How many regions or tasks each worker should get, so that all end at about the same time."""
_CACHED_READING_WEIGHT = 0.1
"""Most of the chunks that halos ask for again are found in the cache."""
_SMALL_WORK, _LARGE_WORK = 2**26, 2**27
HARMLESS_GROWTH = 1.05
MODEST_GROWTH = 1.25
IDLE_GROWTH = 1.6
"""How much a cut may add to the cost, if it gives an idle worker something to do."""


class Cutter:
    """Finds the grids of tasks and of regions for one pass, within its constraints."""

    def __init__(self, roots: tuple[Node, ...], constraints: Constraints, cache_bytes: int) -> None:
        """`cache_bytes` is how much chunk cache the pass can count on."""
        self._cache_bytes = cache_bytes
        self.roots, self.constraints, self.shape = roots, constraints, roots[0].shape
        self.units = regular_grid(self.shape, constraints.unit or (1,) * len(self.shape))
        self.finest = tuple(map(Partition.common, self.units, constraints.tiles or self.units))
        """Where regions may be cut. The parts of a tile may be cut at any of `units`."""
        self.total = footprint(roots, whole(self.shape))
        self.has_halo = any(root.has_halo for root in roots)
        self.axis_order = axes_in_stream_order(roots, self.total)
        self._uncut = tuple(map(Partition, self.shape))
        self._bytes = max(sum(root.nbytes for root in roots), self.total.summed.cost)
        self._samples: dict[Shape, tuple[Footprint, float]] = {}
        self._natural = tuple(
            Partition(self.shape[axis]) if cuts is None and self._shares_reads(axis) else cuts
            for axis, cuts in enumerate(natural_grid(roots))
        )

    def _shares_reads(self, axis: int) -> bool:
        """Whether a short axis stacks results of the same chunks, and so is best left uncut."""
        if not (self.total.cells and 1 < self.shape[axis] <= _SHORT_AXIS):
            return False
        region = list(whole(self.shape))
        region[axis] = region[axis].part(0, 1)
        first = footprint(self.roots, tuple(region)).distinct
        return first.bytes >= 0.9 * self.total.distinct.bytes

    def sample(self, grid: Grid) -> tuple[Footprint, float]:
        """The footprint of a cell in the middle, and how many such cells the array holds."""
        if cell_count(grid) == 1:
            return self.total, 1
        key = (*map(len, grid), *largest_shape(grid))
        if key not in self._samples:
            region = middle_region(grid)
            count = math.prod(self.shape) / size_of(region)
            self._samples[key] = footprint(self.roots, region), count
        return self._samples[key]

    def _cost(self, grid: Grid) -> float:
        found, count = self.sample(grid)
        return count * found.cost(_CACHED_READING_WEIGHT if self.has_halo else 1)

    def _cell_bytes(self, grid: Grid) -> float:
        return self._bytes * math.prod(largest_shape(grid)) / math.prod(self.shape)

    def _halvings(self, grid: Grid, finest: Grid, between_chunks: bool = False) -> Iterator[Grid]:
        """Outer axes come first, and so win a tie, which keeps rows long."""
        for axis, (cuts, natural) in enumerate(zip(grid, self._natural)):
            halved = None
            if between_chunks and natural is not None:
                halved = cuts.halved(natural.common(finest[axis]))
            if (halved := halved or cuts.halved(finest[axis])) is not None:
                yield (*grid[:axis], halved, *grid[axis + 1 :])

    def _cheapest(self, choices: Sequence[Grid], cost: Callable[[Grid], float]) -> Grid:
        if len(choices) == 1:
            return choices[0]
        least = min(map(cost, choices))
        return next(grid for grid in choices if cost(grid) <= 1.001 * least)

    def returned_bytes(self, tasks: Grid) -> int:
        """What one task sends back."""
        shape = largest_shape(tasks)
        values_bytes = self.constraints.returned_per_value * math.prod(shape)
        return values_bytes + self.constraints.state_bytes(shape)

    def tasks(
        self, threads: int, largest_bytes: int, most_returned_bytes: int, idle_growth: float
    ) -> Grid:
        """Boxes of whole files that have little work in common, since each may run alone.

        One above `largest_bytes` is cut even if it then shares its chunks, which a spill mends.
        While there are fewer tasks than `threads`, they may cost `idle_growth` times the whole.
        """
        wanted = self._bytes / (_PER_WORKER * threads)
        goal = max(min(wanted, tuning.task_bytes), tuning.smallest_task_bytes)
        files, grid = self.constraints.files, self._uncut
        finest = regular_grid(self.shape, files) if files else self.finest

        def cost(grid: Grid) -> float:
            found, count = self.sample(grid)
            return count * (found.cost(1) + self.returned_bytes(grid)) * self._computing(grid)

        def is_allowed(grid: Grid, smaller: Grid) -> bool:
            returned = self.returned_bytes(grid)
            limit = idle_growth if cell_count(grid) < threads else MODEST_GROWTH
            returns_less = self.returned_bytes(smaller) < returned
            excess = returned / most_returned_bytes if returns_less else 0
            if excess > 1 or (files and self._cell_bytes(grid) > largest_bytes):
                return excess > 4 or self._computing(smaller) <= IDLE_GROWTH
            is_wanted = self._cell_bytes(grid) > goal and self._computing(smaller) <= limit
            return is_wanted and self._reading(smaller) <= limit

        while 0 not in self.shape and (
            self._cell_bytes(grid) > goal or self.returned_bytes(grid) > most_returned_bytes
        ):
            choices = list(self._halvings(grid, finest, between_chunks=True))
            while choices and not is_allowed(grid, smaller := self._cheapest(choices, cost)):
                choices = [other for other in choices if other is not smaller]
            if not choices:
                break
            grid = smaller
        return tuple(map(Partition.refined, grid, self.constraints.breaks or grid))

    def _reading(self, grid: Grid) -> float:
        """How many times the whole array's reads the cells take, if they share no cache."""
        once = max(self.total.distinct.bytes, self.total.stream_bytes, 1)
        return reads_apart(self.roots, grid, self.total).bytes / once

    def _computing(self, grid: Grid) -> float:
        """How many times the whole array's work the cells take, or its calls of user functions."""
        if not self.has_halo:
            return 1
        (found, count), total = self.sample(grid), self.total
        return count * max(found.work / total.work, found.called_size / max(total.called_size, 1))

    def regions(
        self, tasks: Grid | None, fits: Callable[[Grid], bool], workers: int, goal_bytes: int
    ) -> Grid | None:
        """The best grid whose cells fit, and lie within the tasks. None if none fits."""
        return self._cut(tasks, self.finest, fits, workers, goal_bytes)

    def parts(self, regions: Grid, fits: Callable[[Grid], bool], goal_bytes: int) -> Grid | None:
        """Cuts regions further, and also through a fold's tiles."""
        return self._cut(regions, self.units, fits, 1, goal_bytes)

    def _cut(
        self,
        outer: Grid | None,
        finest: Grid,
        fits: Callable[[Grid], bool],
        workers: int,
        goal_bytes: int,
    ) -> Grid | None:
        """Finds a grid that has all the cuts of `outer`, and only cuts of `finest`.

        Without halos it starts from chunks that are joined up to `goal_bytes`, and with them from
        whole cells, since every cut then adds work.
        """
        grid = outer or self._uncut
        if not self.has_halo:
            if workers > 1:
                shared = self._bytes / (_PER_WORKER * workers)
                goal_bytes = min(goal_bytes, max(int(shared), tuning.smallest_shared_bytes))
            grid = self._joined(outer, finest, fits, goal_bytes)
        if not (fits(grid) or fits(finest)):
            return None
        while not ((does_fit := fits(grid)) and self._is_small(grid, goal_bytes)):
            if not (choices := list(self._halvings(grid, finest))):
                return grid if does_fit else None
            smaller = self._cheapest(choices, self._cost)
            if does_fit and self._cost(smaller) > self._cost(grid) * self._allowed(grid, workers):
                break
            grid = smaller
        return grid

    def _joined(
        self, outer: Grid | None, finest: Grid, fits: Callable[[Grid], bool], goal_bytes: float
    ) -> Grid:
        """Joining less keeps the cuts between chunks, where halving would cut through them."""
        finest = tuple(map(Partition.common, finest, self._natural))
        while True:
            cuts = list(self._uncut if self._bytes <= goal_bytes else finest)
            for axis in reversed(self.axis_order):
                while len(cuts[axis]) > 1 and self._cell_bytes(tuple(cuts)) * 1.5 < goal_bytes:
                    cuts[axis] = cuts[axis].doubled()
            grid = tuple(map(Partition.refined, cuts, outer)) if outer else tuple(cuts)
            if fits(grid) or self._cell_bytes(finest) >= goal_bytes:
                return grid
            goal_bytes /= 2

    def _is_small(self, grid: Grid, goal_bytes: int) -> bool:
        if self.has_halo:
            return self._cost(grid) / self.sample(grid)[1] <= tuning.smallest_shared_work
        return self._cell_bytes(grid) <= 4 * goal_bytes

    def _allowed(self, grid: Grid, workers: int) -> float:
        """How much cost one more cut may add, for an even end or for the processor's cache."""
        regions = cell_count(grid)
        if regions < tuning.least_regions:
            return math.inf
        if not self.has_halo:
            # Workers that would otherwise idle can share chunks through the cache.
            is_shared = regions < workers and self.total.distinct.cached_bytes <= self._cache_bytes
            return math.inf if is_shared else HARMLESS_GROWTH
        if regions < workers:
            return IDLE_GROWTH
        work = self._cost(grid) / self.sample(grid)[1]
        if work > _LARGE_WORK or (workers > 1 and regions < _PER_WORKER * workers):
            return 1.08
        return 1.02 if work > _SMALL_WORK else 0
