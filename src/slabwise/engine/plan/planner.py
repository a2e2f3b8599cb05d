"""Plans one pass within the memory budget: its tasks, its regions, their order and the workers.

`workers` is a ceiling. More workers each get less memory, and so smaller regions, which may read
the same chunks again or be mostly halo. The planner therefore tries fewer too, and takes the
fastest plan that does not read much more than the thriftiest one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from slabwise.engine.plan.cutting import HARMLESS_GROWTH, IDLE_GROWTH, MODEST_GROWTH, Cutter
from slabwise.engine.plan.footprint import footprint
from slabwise.engine.plan.forecast import Forecast, forecast, reads_apart, with_gaps
from slabwise.engine.plan.plan import Plan
from slabwise.geometry.grids import (
    Grid,
    Partition,
    cell_count,
    cell_region,
    largest_shape,
    middle_region,
    sample_cells,
)
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import Shape, shape_of, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.device_chains import placed_on
from slabwise.graph.node import Node, Run, walk
from slabwise.graph.nodes.view import region_view
from slabwise.graph.schedule import Schedule
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.runtime import budget
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.options import overriding, setting

TILE_SIZE = 2**19
_REGION_COST = 2**16
"""The Python around one region, which no two threads can run at once."""
_CALL_EFFORT = 64
"""A guess at what a user's function takes for one value."""
_STREAMED_GROWTH = 32
_EXTRA_READS = 1.5
_EXTRA_EFFORT = 3
_ALWAYS_CACHED_BYTES = 2**26
_MOST_RETURNED_BYTES = 2**25
_RESUMED_THREADS = 8
"""A save that resumes gets as many tasks as a cluster of this many threads would."""
_LARGEST_RESUMED_TASKS = 16


class Workers(Protocol):
    """What the planner must know of a cluster."""

    threads: int
    settings: dict[str, Any]


class Planner:
    """Plans the passes of one job, under the settings in force."""

    def __init__(self, cluster: Workers | None = None, resumes: bool = False) -> None:
        self._cluster, self._resumes = cluster, resumes
        self.held_bytes = 0
        """What the job holds between its passes."""

    @property
    def budget_bytes(self) -> int:
        """The budget of one task. On a cluster that is a part of its worker's budget."""
        return int(self._cluster.settings["memory"] if self._cluster else setting("memory"))

    def plan(self, roots: Sequence[Node], constraints: Constraints, workers: int = 0) -> Plan:
        """Plans a pass over nodes of one shape. `workers`, if given, overrides the setting."""
        if self._cluster:
            with overriding(self._cluster.settings):
                search = _Search(tuple(roots), constraints, 0)
                search.cut_tasks(self._cluster.threads, is_on_cluster=True)
                plan = search.best(1)
            if plan.total.cells or cell_count(plan.grid) > 1:
                return plan
        search = _Search(tuple(roots), constraints, self.held_bytes)
        if self._resumes:
            search.cut_tasks(_RESUMED_THREADS, is_on_cluster=False)
        return search.best(workers or setting("workers"))


def duration(plan: Plan, workers: int = 0) -> float:
    """About the time that a plan takes, in the unit of `Footprint.cost`."""
    shared = plan.forecast.reads.cost + plan.work + _CALL_EFFORT * plan.total.called_size
    return shared / (workers or plan.workers) + cell_count(plan.parts or plan.grid) * _REGION_COST


def _not_wasteful(plans: Sequence[Plan]) -> list[Plan]:
    """Drops the plans whose regions are so small that no saving in reads can pay for them."""
    least = min(duration(plan, 1) for plan in plans)
    return [plan for plan in plans if duration(plan, 1) <= _EXTRA_EFFORT * least]


class _Search:
    """Tries numbers of workers and shares of the budget for one pass."""

    def __init__(self, roots: tuple[Node, ...], constraints: Constraints, held_bytes: int) -> None:
        self._roots, self._constraints, self._shape = roots, constraints, roots[0].shape
        self._budget_bytes, self._room_bytes = int(setting("memory")), budget.room_bytes(held_bytes)
        self._cutter = Cutter(roots, constraints, self._room_bytes // 4)
        self._total = total = self._cutter.total
        self._tasks: Grid | None = None
        self._is_on_cluster = False
        self._decoding_bytes = max((reader.decoding_bytes for reader in total.cells), default=0)
        self._fixed_bytes = self._decoding_bytes + constraints.fixed_bytes
        self._result_cache_bytes = self._shared_bytes = 0
        if total.cached_size:
            caching = [node for node in walk(roots) if node.caches_results]
            share_bytes = int(self._budget_bytes * tuning.result_cache_share)
            self._shared_bytes = min(share_bytes, 2 * sum(node.nbytes for node in caching))
            self._result_cache_bytes = self._shared_bytes // len(caching)
        self._device = device = device_in_force()
        if device and not constraints.device_per_value:
            self._device = device if placed_on(device, walk(roots)) else None
        self._peaks: dict[Shape, int] = {}

    def cut_tasks(self, threads: int, is_on_cluster: bool) -> None:
        largest_bytes = tuning.task_bytes * (1 if is_on_cluster else _LARGEST_RESUMED_TASKS)
        returned = min(int(self._budget_bytes * tuning.returned_share) + 1, _MOST_RETURNED_BYTES)
        self._tasks = self._constraints.tasks or self._cutter.tasks(
            threads, largest_bytes, returned, IDLE_GROWTH if is_on_cluster else MODEST_GROWTH
        )
        self._constraints = replace(self._constraints, placed=())
        self._is_on_cluster = is_on_cluster
        self._shared_bytes += min(self._cutter.returned_bytes(self._tasks), 2 * returned)

    def best(self, workers: int) -> Plan:
        plans = []
        while workers:
            if plan := self._plan_for(workers):
                plans.append(plan)
                if self._is_efficient(plan):
                    break
            workers = min(workers - 1, workers * 3 // 4)
        if not plans:
            return self._last_resort()
        plans = _not_wasteful(plans)
        least = min(plan.amplification for plan in plans)
        limit = max(min(_EXTRA_READS * least, tuning.most_amplification), HARMLESS_GROWTH * least)
        return min((plan for plan in plans if plan.amplification <= limit), key=duration)

    def _is_efficient(self, plan: Plan) -> bool:
        """Whether fewer workers could gain nothing."""
        is_cramped = plan.workers * plan.worker_bytes > self._room_bytes // 16
        is_overhead = 2 * cell_count(plan.grid) * _REGION_COST > duration(plan)
        wastes = plan.amplification > HARMLESS_GROWTH or plan.halo_growth > MODEST_GROWTH
        return not (wastes or (is_cramped and is_overhead))

    def _plan_for(self, workers: int) -> Plan | None:
        """Large regions cut through few chunks, and small ones leave more room for the cache."""
        plans, room_bytes = [], self._room_bytes - self._shared_bytes
        kept_bytes = self._total.distinct.cached_bytes if self._constraints.keeps_chunks else 0
        most_bytes = room_bytes - kept_bytes if 4 * kept_bytes <= 3 * room_bytes else room_bytes
        for share in tuning.workers_shares:
            plan = self._plan_within(int(min(room_bytes * share, most_bytes) / workers), workers)
            if plan is None:
                break
            plans.append(plan)
            if plan.amplification <= (MODEST_GROWTH if self._cutter.has_halo else 1):
                break
        if not plans:
            return None
        return min(_not_wasteful(plans), key=lambda p: (round(p.amplification, 1), duration(p)))

    def _last_resort(self) -> Plan:
        """One worker may take all that there is, even if an outer job holds the budget."""
        graces = sorted({self._constraints.grace_bytes >> shift for shift in range(5)})
        for share_bytes in (self._room_bytes, *(self._budget_bytes + more for more in graces)):
            if plan := self._plan_within(share_bytes - self._shared_bytes, 1):
                return plan
        if self._device and setting("device") == "auto":
            self._device, self._peaks = None, {}
            return self.best(1 if self._is_on_cluster else setting("workers"))
        raise self._failure()

    def _goal_bytes(self) -> int:
        """How much work a region should be, if it has no halo."""
        total, constraints = self._total, self._constraints
        # A worker can only wait for as many chunks at once as its region holds.
        waited = (r.concurrency * r.chunk_bytes for r in total.cells if r.concurrency > 1)
        goal = max([constraints.region_bytes, *waited])
        nodes = walk(self._roots) if all(constraints.placed or [False]) else []
        if any(node.streams for node in nodes) and all(n.streams or n.returns_view for n in nodes):
            goal *= _STREAMED_GROWTH
        elif len(nodes) == 1 and not total.cells:
            # Values that go straight to their place gain little from the processor's cache.
            goal *= 2
        elif total.is_partial_read:
            # Its chunks may well be cached, and then little is left to hide a region's overhead.
            goal *= 4
        # On a device each region waits for a round trip, and there is no cache to suit.
        return 2 * goal if self._device else goal

    def _run_for(self, workers: int) -> Run:
        tile_size = (self._budget_bytes >> (workers - 1).bit_length()) // 512
        return Run(
            self._total.largest_size, min(max(tile_size, 64), TILE_SIZE), False, self._device
        )

    def _fits(self, share_bytes: int, run: Run, grid: Grid) -> bool:
        room = share_bytes - self._outside_bytes(grid)
        return room >= 0 and self._peak_bytes(grid, run) <= room and self._fits_device(grid, run)

    def _fits_device(self, grid: Grid, run: Run) -> bool:
        if not self._device:
            return True
        chained = (schedule.device_bytes(run) for schedule in self._schedules(grid))
        return max([self._device_bytes(grid), *chained]) <= self._device.room_bytes

    def _device_bytes(self, grid: Grid) -> int:
        return self._constraints.device_per_value * math.prod(largest_shape(grid))

    def _outside_bytes(self, grid: Grid) -> int:
        """What a worker holds beside its schedule."""
        regions = self._regions_of(grid)
        held = self._fixed_bytes + self._buffer_bytes(regions, regions is not grid)
        is_shared = self._device is not None and self._device.shares_memory
        return held + self._device_bytes(grid) if is_shared else held

    def _buffer_bytes(self, regions: Grid, has_parts: bool) -> int:
        shape = largest_shape(regions)
        filled = sum(item_bytes(root.dtype) for root in self._roots) if has_parts else 0
        return self._constraints.buffer_bytes(shape) + filled * math.prod(shape)

    def _grid_within(self, share_bytes: int, run: Run, workers: int) -> Grid | None:
        """The regions, or their parts if not even one of a fold's tiles can be filled in one go."""
        fits, goal_bytes = functools.partial(self._fits, share_bytes, run), self._goal_bytes()
        if 0 in self._shape:
            return tuple(map(Partition, self._shape))
        if self._fixed_bytes > share_bytes:
            return None
        if (settled := self._constraints.grid) is not None:
            return settled if fits(settled) else None
        grid = self._cutter.regions(self._tasks, fits, workers, goal_bytes)
        if grid is not None or not self._constraints.tiles:
            return grid

        def leaves_room(regions: Grid) -> bool:
            return 3 * self._buffer_bytes(regions, True) <= 2 * (share_bytes - self._fixed_bytes)

        regions = self._cutter.regions(self._tasks, leaves_room, workers, goal_bytes)
        return regions and self._cutter.parts(regions, fits, goal_bytes)

    def _regions_of(self, grid: Grid) -> Grid:
        """The grid itself, unless its cells are parts of a fold's tiles."""
        if not self._constraints.tiles:
            return grid
        regions = tuple(map(Partition.common, grid, self._cutter.finest))
        return grid if cell_count(regions) == cell_count(grid) else regions

    def _schedules(self, grid: Grid) -> Iterator[Schedule]:
        """Of the largest region and of a few others. Workers check each region again."""
        cells = {tuple(p.longest_cell() for p in grid), *sample_cells(grid, 2)}
        for region in (cell_region(grid, cell) for cell in cells if 0 not in self._shape):
            out = np.broadcast_to(np.False_, shape_of(region))
            outs = [out if is_placed else None for is_placed in self._constraints.placed]
            yield Schedule(self._roots, region, outs)

    def _peak_bytes(self, grid: Grid, run: Run) -> int:
        key = (run.tile_size, *map(len, grid))
        if key not in self._peaks:
            self._peaks[key] = max((s.peak_bytes(run) for s in self._schedules(grid)), default=0)
        return self._peaks[key]

    def _plan_within(self, share_bytes: int, workers: int) -> Plan | None:
        """The plan if each worker may hold `share_bytes`, or None if no region fits in that."""
        run, total = self._run_for(workers), self._total
        if (grid := self._grid_within(share_bytes, run, workers)) is None:
            return None
        workers = min(workers, cell_count(regions := self._regions_of(grid)))
        outside, sampled = self._outside_bytes(grid), self._peak_bytes(grid, run)
        # Regions that were not sampled get some headroom before they are split.
        spare = max(share_bytes - outside - sampled, 0)
        schedule_bytes = sampled + min(spare, max(sampled // 4, share_bytes // 64))
        working_bytes = workers * (outside + schedule_bytes) + self._shared_bytes
        # A chunk that is being decoded into the cache is counted there, and not twice.
        credit = max((r.chunk_bytes for r in total.cells if not r.reads_parts), default=0)
        capacity_bytes = max(self._room_bytes - working_bytes + credit, 0)
        keeps_all = total.distinct.cached_bytes <= capacity_bytes and self._is_wanted_again
        expected = max(
            (
                self._forecast(cells, capacity_bytes, workers, keeps_all or not total.cells)
                for cells in ([grid] if regions is grid else [regions, grid])
            ),
            key=lambda found: found.reads.bytes,
        )
        cache_bytes = min(int(expected.cache_bytes), capacity_bytes) if total.cells else 0
        found, count = self._cutter.sample(grid) if self._cutter.has_halo else (total, 1)
        return Plan(
            roots=self._roots,
            grid=regions,
            parts=None if regions is grid else grid,
            tasks=self._tasks,
            task_order=self._inner_last(self._cutter.axis_order),
            forecast=expected,
            total=total,
            work=count * found.work,
            workers=workers,
            budget_bytes=self._budget_bytes,
            worker_bytes=(working_bytes - (credit if cache_bytes else 0)) // workers,
            schedule_bytes=schedule_bytes,
            capacity_bytes=capacity_bytes,
            cache_bytes=cache_bytes,
            keeps_all_chunks=keeps_all,
            tile_size=run.tile_size,
            result_cache_bytes=self._result_cache_bytes,
            overlaps=count * found.cached_size > 1.001 * total.cached_size,
            device=self._device,
            is_on_cluster=self._is_on_cluster,
            resident=self._constraints.resident,
        )

    @property
    def _is_wanted_again(self) -> bool:
        """Whether the next request, such as a viewer's next plane, is likely to want the chunks."""
        total, constraints = self._total, self._constraints
        is_browsed = total.is_partial_read and not constraints.no_cache_hint
        is_small = total.distinct.bytes <= _ALWAYS_CACHED_BYTES
        return is_small or is_browsed or constraints.keeps_chunks

    def _inner_last(self, order: Sequence[int]) -> Shape:
        return tuple(sorted(order, key=self._constraints.inner_axes.__contains__))

    def _forecast(self, grid: Grid, capacity_bytes: int, workers: int, keeps_all: bool) -> Forecast:
        roots, total, tasks = self._roots, self._total, self._tasks
        inner = self._constraints.inner_axes
        if keeps_all:
            reads = total.distinct
            if tasks and self._is_on_cluster:
                reads = reads_apart(roots, tasks, total)
            order = self._inner_last(self._cutter.axis_order)
            return with_gaps(Forecast(reads, order, capacity_bytes), roots, grid, total)
        if not tasks or cell_count(tasks) == 1:
            expected = forecast(roots, grid, total, capacity_bytes, workers, inner)
        else:
            # Each task reads for itself, and as the one in the middle does.
            task = middle_region(tasks)
            parts = [region_view(root, task) for root in roots]
            own = footprint(parts, whole(parts[0].shape))
            inside = tuple(map(Partition.seen_through, grid, task))
            expected = forecast(parts, inside, own, capacity_bytes, workers, inner)
            again = max(expected.reads.bytes / max(own.distinct.bytes, 1), 1)
            expected = replace(expected, reads=reads_apart(roots, tasks, total) * again)
        return replace(expected, cache_bytes=2 * expected.cache_bytes)

    def _failure(self) -> MemoryError:
        unit, run = self._constraints.unit, self._run_for(1)
        smallest = self._constraints.grid or self._cutter.units
        needed = self._outside_bytes(smallest) + self._peak_bytes(smallest, run)
        cause = f"an output chunk of {unit}" if unit else "one value"
        if self._device and not self._fits_device(smallest, run):
            return MemoryError(
                f"working on {cause} takes more than a region may use on {self._device.name}, "
                f"which is {format_bytes(self._device.room_bytes)}; use the CPU"
            )
        if self._decoding_bytes * 2 >= needed:
            reader = max(self._total.cells, key=lambda reader: reader.decoding_bytes)
            cause = f"a {format_bytes(reader.chunk_bytes)} chunk of {reader.name}"
        return MemoryError(
            f"working on {cause} takes {format_bytes(needed + self._shared_bytes)}, and the memory "
            f"budget is {format_bytes(self._budget_bytes)}; raise it with {spelled('memory')}"
        )
