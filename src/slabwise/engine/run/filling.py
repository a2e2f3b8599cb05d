"""Fills one region of a plan, in smaller parts if it does not fit the budget or the device."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import replace

from slabwise.engine.plan.plan import Plan
from slabwise.geometry.grids import regions_of
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import Box, Region, box_of, crop, halves, shape_of, size_of
from slabwise.graph.node import Run, Values
from slabwise.graph.schedule import Schedule
from slabwise.kernels.devices.session import DeviceMemoryError
from slabwise.runtime.buffers import allocate
from slabwise.runtime.options import setting

_LEAST_DEVICE_BYTES = 2**18
"""A device that has less than this to spare would be slower than any CPU."""
_WORTH_HALVING = 0.9


def fill_region(
    plan: Plan, region: Region, outs: Sequence[Values | None], run: Run
) -> list[Values]:
    """The values of each of the plan's roots, in `outs` where given."""
    if not plan.parts:
        return _fill_within(plan, region, outs, run, plan.schedule_bytes)
    values = _allocated(plan, region, outs)
    for part in regions_of(plan.parts, plan.forecast.axis_order, region):
        box = box_of(tuple(own.shifted(-outer.first) for own, outer in zip(part, region)))
        _fill_within(plan, part, [crop(out, box) for out in values], run, plan.schedule_bytes)
    return values


def _allocated(plan: Plan, region: Region, outs: Sequence[Values | None]) -> list[Values]:
    pairs = zip(plan.roots, outs)
    return [allocate(shape_of(region), root.dtype) if out is None else out for root, out in pairs]


def _fill_within(
    plan: Plan, region: Region, outs: Sequence[Values | None], run: Run, room_bytes: int
) -> list[Values]:
    """A region may need more memory than the planner's samples did, or than the device has free."""
    schedule = Schedule(plan.roots, region, outs)
    is_tiny = all(size_of(step.region) <= run.tile_size // 8 for step in schedule.steps)
    if is_tiny or size_of(region) == 1 or schedule.peak_bytes(run) <= room_bytes:
        if not run.device:
            return schedule.evaluate(run)
        needed_bytes = schedule.device_bytes(run)
        is_crowded = needed_bytes > run.device_room_bytes
        parts = _device_halves(plan, region, needed_bytes, run) if is_crowded else None
        if not parts and (values := _on_device(schedule, plan, needed_bytes, run)):
            return values
        if not (parts := parts or _device_halves(plan, region, needed_bytes, run)):
            return _last_resort(schedule, plan, needed_bytes, run)
    else:
        parts = halves(region)
    values = _allocated(plan, region, outs)
    room_bytes -= sum(own.nbytes for own, out in zip(values, outs) if out is None)
    room_bytes = max(room_bytes, plan.schedule_bytes // 4)
    for half, box in parts:
        _fill_within(plan, half, [crop(out, box) for out in values], run, room_bytes)
    return values


def _on_device(schedule: Schedule, plan: Plan, needed_bytes: int, run: Run) -> list[Values] | None:
    """None if the device runs out of memory. The job's later regions are then smaller too."""
    assert run.device
    try:
        return schedule.evaluate(run, plan.resident)
    except DeviceMemoryError as error:
        # The frames hold the arrays that the chain had made.
        traceback.clear_frames(error.__traceback__)
    run.device_room_bytes = min(run.device_room_bytes, _WORTH_HALVING * needed_bytes)
    run.device.rest(0)
    return None


def _device_halves(
    plan: Plan, region: Region, needed_bytes: int, run: Run
) -> list[tuple[Region, Box]] | None:
    """The halves that need least on the device. None if halos or whole lines leave no gain."""

    def most_bytes(parts: list[tuple[Region, Box]]) -> int:
        return max(Schedule(plan.roots, half).device_bytes(run) for half, _ in parts)

    choices = [halves(region, axis) for axis, part in enumerate(region) if len(part) > 1]
    if needed_bytes <= _LEAST_DEVICE_BYTES or not choices:
        return None
    best = min(choices, key=most_bytes)
    return best if most_bytes(best) <= _WORTH_HALVING * needed_bytes else None


def _last_resort(schedule: Schedule, plan: Plan, needed_bytes: int, run: Run) -> list[Values]:
    """For a region that cannot shrink any more. The other workers may hold what it needs."""
    assert run.device
    if values := _on_device(schedule, plan, needed_bytes, replace(run, takes_whole_device=True)):
        return values
    if setting("device") == "auto":
        return schedule.evaluate(replace(run, device=None))
    raise MemoryError(
        f"{run.device.name} ({run.device.model}) is out of memory, even for a region that takes "
        f"{format_bytes(needed_bytes)}; end other programs that use it, or give {spelled('cpu')}"
    )
