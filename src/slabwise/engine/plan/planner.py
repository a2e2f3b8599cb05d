"""Cuts an array into regions that suit its sources, its target and the memory budget.

The search starts from the finest grid that cuts through no chunk of a source or of the target.
Regions that are too small to be worth their overhead are joined. Regions that do not fit in a
worker's share of the budget are halved, each time along the axis that adds the fewest reads. If
the smallest region does not fit, workers are dropped, and only then does planning fail.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.plan.halos import HaloSearch
from slabwise.engine.plan.reads import (
    Footprint,
    Forecast,
    axes_in_stream_order,
    footprint,
    forecast,
    with_gaps,
)
from slabwise.engine.run.cluster import Cluster, cluster_in_force
from slabwise.geometry.grids import (
    Grid,
    Partition,
    cell_count,
    cell_region,
    largest_shape,
    sample_cells,
)
from slabwise.geometry.regions import Shape, shape_of, whole
from slabwise.geometry.remedies import spelled
from slabwise.geometry.text import format_bytes
from slabwise.graph.node import Node, Run, natural_grid, walk
from slabwise.graph.schedule import Schedule
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.kernels.devices.device import Device
from slabwise.runtime import budget as budget
from slabwise.runtime.options import overriding, setting

TILE_SIZE = 2**19
_SMALLEST_SHARED_BYTES = 2**19
CHUNK_OVERHEAD_BYTES = 2**13
"""What finding and opening a chunk costs, in bytes that could be decoded meanwhile."""
_REGION_OVERHEAD_BYTES = 2**15
_REGIONS_PER_WORKER = 4
_HARMLESS_AMPLIFICATION = 1.05
_WITH_HALOS_AMPLIFICATION = 3
_MOSTLY_HALO = 2
_WORKERS_PARTS = (3 / 4, 1 / 3, 1 / 8)
"""How much of the budget to try giving to the workers. The rest is cache."""
_ALWAYS_CACHED_BYTES = 2**26
_SHORT_AXIS = 64


@dataclass(frozen=True)
class Plan:
    roots: tuple[Node, ...]
    grid: Grid
    workers: int
    tile_size: int
    schedule_bytes: int
    """A worker splits any region whose schedule would hold more than this."""
    working_bytes: int
    """What all workers hold together, outside the cache."""
    capacity_bytes: int
    """What that leaves for the cache."""
    cache_bytes: int
    """How much of the capacity the job will fill. With none, it keeps no chunk."""
    total: Footprint
    forecast: Forecast
    run_size: int
    halo_work: float = 0
    """The effort of all regions together, if the expression has halos."""
    device: Device | None = None
    cluster: Cluster | None = None
    """With one, `workers` and the bytes are those of a single task."""
    returned_bytes: int = 0
    """About what a task sends back for a region, beside any values."""

    @property
    def amplification(self) -> float:
        """How many times each chunk is read."""
        distinct = self.total.distinct.bytes
        return self.forecast.reads.bytes / distinct if distinct else 1.0

    @property
    def halo_growth(self) -> float:
        """How many times the whole array's work the regions take together; 0 without halos."""
        return self.halo_work / max(self.total.work, 1)

    @property
    def cost_bytes(self) -> float:
        """The time that reads, regions and halos take, in bytes that could be decoded in it."""
        overhead = cell_count(self.grid) * _REGION_OVERHEAD_BYTES
        return self.forecast.reads.bytes + overhead + self.halo_work

    def start(self) -> Run:
        return Run(self.run_size, self.tile_size, self.cache_bytes > 0, self.device)


def make_plan(roots: Sequence[Node], needs: Constraints) -> Plan:
    """A plan for nodes of one shape, under the settings in force."""
    if cluster := cluster_in_force():
        with overriding(cluster.settings):
            task = make_plan(roots, needs)
        if task.total.readers or cell_count(task.grid) > 1:
            returned = replace(needs, bytes_per_value=0).buffer_bytes(largest_shape(task.grid))
            return replace(task, cluster=cluster, returned_bytes=returned)
    search = _Search(tuple(roots), needs)
    workers = setting("workers")
    widest = None
    while workers:
        plan = search.best_plan(workers)
        if plan and not plan.forecast.rewinds:
            return search.with_less_halo(plan)
        # Fewer workers need less of a stream in the cache.
        widest = widest or plan
        workers = min(workers - 1, workers * 3 // 4)
    if widest:
        return widest
    for share_bytes in (search.room_bytes, search.last_resort_bytes):
        if (grid := search.grid_within(share_bytes, 1)) is not None:
            return search.plan(grid, 1, share_bytes)
    raise search.failure()


class _Search:
    def __init__(self, roots: tuple[Node, ...], needs: Constraints) -> None:
        self.roots, self.needs = roots, needs
        self.shape = roots[0].shape
        self.unit = needs.unit or (1,) * len(self.shape)
        self.budget_bytes = int(setting("memory"))
        self.room_bytes = (
            self.budget_bytes - budget.slack_bytes(self.budget_bytes) - budget.reserved_bytes()
        )
        # A job may always take what it must, even if jobs on other threads hold the budget.
        self.last_resort_bytes = self.budget_bytes + needs.grace_bytes
        self.total = footprint(roots, whole(self.shape))
        self.axis_order = axes_in_stream_order(roots, self.total)
        self.natural = natural_grid(roots)
        if self.total.readers:
            self.natural = tuple(
                Partition(self.shape[axis]) if cuts is None and self._shares_reads(axis) else cuts
                for axis, cuts in enumerate(self.natural)
            )
        self.decoding_bytes = max((r.decoding_bytes for r in self.total.readers), default=0)
        self.fixed_bytes = self.decoding_bytes + needs.fixed_bytes
        reads = self.total.summed
        self.work_bytes = max(
            sum(root.nbytes for root in roots), reads.bytes + reads.chunks * CHUNK_OVERHEAD_BYTES
        )
        tile_size = self.budget_bytes // setting("workers") // 512
        device = device_in_force()
        if device and not (needs.device_per_value or any(n.runs_on(device) for n in walk(roots))):
            device = None
        self.run = Run(self.total.largest_size, min(max(tile_size, 64), TILE_SIZE), False, device)
        has_halo = any(root.has_halo for root in roots)
        self._halos = HaloSearch(roots, self.unit) if has_halo else None
        self._peaks: dict[Shape, int] = {}

    def _shares_reads(self, axis: int) -> bool:
        """Whether a short axis stacks results of the same chunks, and so is best left uncut."""
        if not 1 < self.shape[axis] <= _SHORT_AXIS:
            return False
        region = list(whole(self.shape))
        region[axis] = region[axis].part(0, 1)
        first = footprint(self.roots, tuple(region)).distinct
        return first.bytes >= 0.9 * self.total.distinct.bytes

    def best_plan(self, workers: int) -> Plan | None:
        """Large regions cut through few chunks, and small ones leave more room for the cache."""
        best = None
        for part in _WORKERS_PARTS:
            share_bytes = int(self.room_bytes * part / workers)
            if (grid := self.grid_within(share_bytes, workers)) is None:
                break
            plan = self.plan(grid, workers, share_bytes)
            if best is None or plan.cost_bytes < best.cost_bytes:
                best = plan
            # With halos, smaller regions cost more in computing than they save in reading.
            if plan.amplification <= (_WITH_HALOS_AMPLIFICATION if self._halos else 1):
                break
        return best

    def with_less_halo(self, plan: Plan) -> Plan:
        """Fewer workers get larger regions, and so end sooner if regions are mostly halo."""
        while plan.workers > 1 and plan.halo_growth > _MOSTLY_HALO:
            fewer = self.best_plan(plan.workers // 2)
            if not fewer or fewer.forecast.rewinds:
                break
            if fewer.halo_work / fewer.workers >= plan.halo_work / plan.workers:
                break
            plan = fewer
        return plan

    def grid_within(self, share_bytes: int, workers: int) -> Grid | None:
        """The best grid whose regions fit in `share_bytes`."""
        if 0 in self.shape:
            return tuple(map(Partition, self.shape))
        if self.fixed_bytes > share_bytes:
            return None
        if self._halos:
            return self._halos.grid(lambda grid: self._fits(grid, share_bytes), workers)
        per_worker = self.work_bytes / (_REGIONS_PER_WORKER * workers)
        # A worker can only wait for as many chunks at once as its region holds.
        waited = (r.concurrency * r.chunk_bytes for r in self.total.readers if r.concurrency > 1)
        goal = max([self.needs.region_bytes, *waited])
        if not self.total.readers and self.needs.placed == (True,) and not self.roots[0].inputs:
            # Values that go straight to their place gain nothing from the processor's cache.
            goal *= 2
        if self.total.is_glimpse:
            # Its chunks may well be cached, and then little is left to hide a region's overhead.
            goal *= 4
        if self.run.device:
            # Each region waits for a round trip, and the device has no cache to suit.
            goal *= 2
        if workers > 1:
            goal = min(goal, max(int(per_worker), _SMALLEST_SHARED_BYTES))
        # Joining less keeps the cuts between chunks, where halving would cut through them.
        grid, joined_bytes = self._joined(goal), goal
        while (
            not self._fits(grid, share_bytes) and self._region_work(self._joined(0)) < joined_bytes
        ):
            joined_bytes //= 2
            grid = self._joined(joined_bytes)
        while True:
            must = not self._fits(grid, share_bytes)
            if not must and self._region_work(grid) <= 4 * goal:
                return grid
            smaller = self._halved(grid)
            if smaller is None:
                return None if must else grid
            if not must and not self._is_worth_halving(grid, smaller, workers):
                return grid
            grid = smaller

    def _region_work(self, grid: Grid) -> float:
        return self.work_bytes * math.prod(largest_shape(grid)) / math.prod(self.shape)

    def _joined(self, goal_bytes: int) -> Grid:
        if self.work_bytes <= goal_bytes:
            return tuple(map(Partition, self.shape))
        grid = [
            Partition.regular(length, unit) if natural is None else natural.on_multiples(unit)
            for natural, length, unit in zip(self.natural, self.shape, self.unit)
        ]
        for axis in reversed(self.axis_order):
            while len(grid[axis]) > 1 and self._region_work(tuple(grid)) * 1.5 < goal_bytes:
                grid[axis] = grid[axis].doubled()
        return tuple(grid)

    def _halved(self, grid: Grid) -> Grid | None:
        """Among equals the outermost axis is halved, which keeps rows long."""
        choices = []
        for axis, partition in enumerate(grid):
            if (smaller := partition.halved(self.unit[axis])) is not None:
                cost = self._cut_cost(axis, smaller) / self._cut_cost(axis, partition)
                choices.append((round(cost, 3), axis, (*grid[:axis], smaller, *grid[axis + 1 :])))
        return min(choices)[2] if choices else None

    def _cut_cost(self, axis: int, partition: Partition) -> float:
        """The factor by which these cuts multiply the reads, if nothing is cached."""
        natural = self.natural[axis]
        return 1 if natural is None else natural.refined_count(partition) / len(natural)

    def _is_worth_halving(self, grid: Grid, smaller: Grid, workers: int) -> bool:
        if math.prod(map(self._cut_cost, range(len(grid)), smaller)) <= _HARMLESS_AMPLIFICATION:
            return True
        # Workers that would otherwise idle can share chunks through the cache.
        fits_cache = self.total.distinct.cached_bytes <= self.room_bytes // 4
        return cell_count(grid) < workers and fits_cache

    def _fits(self, grid: Grid, share_bytes: int) -> bool:
        room = share_bytes - self.fixed_bytes - self._buffer_bytes(grid)
        return room >= 0 and self._schedule_bytes(grid) <= room and self._fits_device(grid)

    def _fits_device(self, grid: Grid) -> bool:
        device = self.run.device
        return not device or (
            self._device_bytes(grid) <= device.room_bytes
            and all(schedule.fits_device(self.run) for schedule in self._samples(grid))
        )

    def _device_bytes(self, grid: Grid) -> int:
        return self.needs.device_per_value * math.prod(largest_shape(grid))

    def _buffer_bytes(self, grid: Grid) -> int:
        is_shared = self.run.device is not None and self.run.device.shares_memory
        return self.needs.buffer_bytes(largest_shape(grid)) + is_shared * self._device_bytes(grid)

    def _samples(self, grid: Grid) -> Iterator[Schedule]:
        """Of the largest region and of a few others. Workers check each region again."""
        cells = {tuple(p.longest_cell() for p in grid), *sample_cells(grid, 2)}
        for region in (cell_region(grid, cell) for cell in cells if 0 not in self.shape):
            out = np.broadcast_to(np.False_, shape_of(region))
            outs = [out if is_placed else None for is_placed in self.needs.placed]
            yield Schedule(self.roots, region, outs)

    def _schedule_bytes(self, grid: Grid) -> int:
        key = tuple(map(len, grid))
        if key not in self._peaks:
            self._peaks[key] = max((s.peak_bytes(self.run) for s in self._samples(grid)), default=0)
        return self._peaks[key]

    def plan(self, grid: Grid, workers: int, share_bytes: int) -> Plan:
        total = self.total
        workers = min(workers, cell_count(grid))
        outside = self.fixed_bytes + self._buffer_bytes(grid)
        # Regions that were not sampled get some headroom before they are split.
        sampled = self._schedule_bytes(grid)
        spare = max(share_bytes - outside - sampled, 0)
        schedule_bytes = sampled + min(spare, max(sampled // 4, share_bytes // 64))
        working_bytes = workers * (outside + schedule_bytes)
        is_small = total.distinct.bytes <= _ALWAYS_CACHED_BYTES
        # A chunk that is being decoded into the cache is counted there, and not twice.
        credit = max((r.chunk_bytes for r in total.readers if not r.reads_parts), default=0)
        capacity_bytes = max(self.room_bytes - working_bytes + credit, 0)
        is_browsed = total.is_glimpse and not self.needs.is_passing
        is_wanted_again = is_small or is_browsed or self.needs.keeps_chunks
        inner = self.needs.inner_axes
        if not total.readers or (total.distinct.cached_bytes <= capacity_bytes and is_wanted_again):
            # The next request, such as a viewer's next plane, is likely to want these again.
            order = tuple(sorted(self.axis_order, key=inner.__contains__))
            expected = with_gaps(
                Forecast(total.distinct, order, capacity_bytes), self.roots, grid, total
            )
        else:
            expected = forecast(self.roots, grid, total, capacity_bytes, workers, inner)
            expected = replace(expected, cache_bytes=2 * expected.cache_bytes)
        cache_bytes = min(int(expected.cache_bytes), capacity_bytes) if total.readers else 0
        return Plan(
            self.roots,
            grid,
            workers,
            self.run.tile_size,
            schedule_bytes,
            working_bytes - (credit if cache_bytes else 0),
            capacity_bytes,
            cache_bytes,
            total,
            expected,
            total.largest_size * self.needs.repeats,
            self._halos.total_work(grid) if self._halos and 0 not in self.shape else 0,
            self.run.device,
        )

    def failure(self) -> MemoryError:
        smallest = tuple(map(Partition.regular, self.shape, self.unit))
        needed = self.fixed_bytes + self._buffer_bytes(smallest) + self._schedule_bytes(smallest)
        cause = f"an output chunk of {self.unit}" if self.needs.unit else "one value"
        if self.run.device and not self._fits_device(smallest):
            return MemoryError(
                f"working on {cause} takes more than a region may use on {self.run.device.name}, "
                f"which is {format_bytes(self.run.device.room_bytes)}; use the CPU"
            )
        if self.decoding_bytes * 2 >= needed:
            reader = max(self.total.readers, key=lambda reader: reader.decoding_bytes)
            cause = f"a {format_bytes(reader.chunk_bytes)} chunk of {reader.name}"
        return MemoryError(
            f"working on {cause} takes {format_bytes(needed)}, and the memory budget is "
            f"{format_bytes(self.budget_bytes)}; raise it with {spelled('memory')}"
        )
