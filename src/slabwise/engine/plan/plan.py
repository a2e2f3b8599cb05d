"""The plan of one pass. Threads, a save that resumes and a cluster all run it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from slabwise.engine.plan.footprint import Footprint
from slabwise.engine.plan.forecast import Forecast
from slabwise.geometry.grids import Grid, regions_of
from slabwise.geometry.regions import Region, Shape, whole
from slabwise.graph.node import Node, Run
from slabwise.kernels.devices.device import Device


@dataclass(frozen=True)
class Plan:
    """A worker fills one region at a time. A task is a box of regions that is recorded or sent.

    On a cluster, `workers` and the amounts of memory are those of a single task.
    """

    roots: tuple[Node, ...]
    grid: Grid
    parts: Grid | None
    """A finer grid, if a region is a fold's tile that cannot be filled in one go."""
    tasks: Grid | None
    """None if the pass neither resumes nor runs on a cluster, and so is one task."""
    task_order: Shape
    forecast: Forecast
    total: Footprint
    work: float
    """The effort of all regions together, which halos make larger than the total's."""
    workers: int
    budget_bytes: int
    worker_bytes: int
    """What one worker holds, outside the chunk cache."""
    schedule_bytes: int
    """A worker splits any region whose schedule would hold more than this."""
    capacity_bytes: int
    """What the workers leave for the chunk cache."""
    cache_bytes: int
    """How much of the capacity the pass will fill. With none, it keeps no chunk."""
    keeps_all_chunks: bool
    tile_size: int
    result_cache_bytes: int
    overlaps: bool
    device: Device | None
    is_on_cluster: bool = False
    resident: tuple[bool, ...] = ()
    """For each root, whether its sink takes values that are on the device."""

    @property
    def amplification(self) -> float:
        """How many times each chunk is read."""
        distinct = self.total.distinct.bytes
        return self.forecast.reads.bytes / distinct if distinct else 1.0

    @property
    def halo_growth(self) -> float:
        """How many times the whole array's work the regions take together."""
        return self.work / max(self.total.work, 1)

    def task_regions(self) -> Iterator[Region]:
        if self.tasks is None:
            return iter([whole(self.roots[0].shape)])
        return regions_of(self.tasks, self.task_order)

    def regions(self, task: Region) -> Iterator[Region]:
        return regions_of(self.grid, self.forecast.axis_order, task)

    def start(self) -> Run:
        """The `Run` that the nodes of this pass are given."""
        return Run(
            size=self.total.largest_size,
            tile_size=self.tile_size,
            keeps_chunks=self.cache_bytes > 0,
            device=self.device,
            result_cache_bytes=self.result_cache_bytes,
            overlaps=self.overlaps,
            device_room_bytes=self.device.room_bytes if self.device else 0,
        )
