"""Fills one region of a plan, within its memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from slabwise.engine.plan.planner import Plan
from slabwise.geometry.regions import Region, crop, halves, shape_of, size_of
from slabwise.graph.node import Run, Values
from slabwise.graph.schedule import Schedule
from slabwise.runtime import budget as budget
from slabwise.runtime.buffers import allocate


@contextlib.contextmanager
def working(plan: Plan, run: Run) -> Iterator[None]:
    """Holds the plan's memory and its sources' files."""
    with budget.reserve(plan.working_bytes, plan.cache_bytes), run.closing:
        if run.device:
            run.closing.callback(run.device.rest)
        for reader in plan.total.readers:
            run.closing.enter_context(reader.reading())
        yield


def fill_region(
    plan: Plan, region: Region, outs: Sequence[Values | None], run: Run
) -> list[Values]:
    return _fill_within(plan, region, outs, run, plan.schedule_bytes)


def _fill_within(
    plan: Plan, region: Region, outs: Sequence[Values | None], run: Run, room_bytes: int
) -> list[Values]:
    """A region's values, made in parts if it needs more memory than the planner's samples did."""
    schedule = Schedule(plan.roots, region, outs)
    is_tiny = all(size_of(step.region) <= run.tile_size // 8 for step in schedule.steps)
    fits = is_tiny or schedule.peak_bytes(run) <= room_bytes
    if size_of(region) == 1 or (fits and (not run.device or schedule.fits_device(run))):
        return schedule.evaluate(run)
    values = []
    for root, out in zip(plan.roots, outs):
        values.append(allocate(shape_of(region), root.dtype) if out is None else out)
        room_bytes -= root.result_bytes(region) if out is None else 0
    room_bytes = max(room_bytes, plan.schedule_bytes // 4)
    for half, box in halves(region):
        _fill_within(plan, half, [crop(out, box) for out in values], run, room_bytes)
    return values
