"""Runs a plan on a cluster. A task is a run of the plan's regions.

It returns only what the sinks need of them. The driver takes that in the plan's order, and once,
however often the task ran.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from slabwise.engine.plan.planner import Plan
from slabwise.engine.run.cluster import Cluster
from slabwise.engine.run.filling import fill_region, working
from slabwise.engine.run.sinks import Digest, Digested, Receivers
from slabwise.geometry.grids import cell_count, regions_of
from slabwise.geometry.regions import shape_of
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.runtime.buffers import allocate
from slabwise.runtime.progress import Progress

_TASKS_PER_THREAD = 4
_TASK_BYTES = 2**28
_LARGEST_RESULT_BYTES = 2**25


class _Wish(NamedTuple):
    """A sink, as a worker knows it."""

    roots: int
    has_places: bool
    digest: Digest | None


def dispatch(cluster: Cluster, plan: Plan, receivers: Receivers, label: str) -> None:
    wishes = [
        _Wish(roots, sink.has_places, sink.digest if isinstance(sink, Digested) else None)
        for sink, roots in receivers
    ]
    count, size = cell_count(plan.grid), max(plan.total.used_bytes, plan.roots[0].nbytes)
    step = _regions_per_task(plan, wishes, size, cluster.threads)
    task = functools.partial(_task, replace(plan, cluster=None, device=None), wishes)
    tasks = (range(start, min(start + step, count)) for start in range(0, count, step))
    run, done = plan.start(), 0
    with Progress(label, size) as progress:
        found = cluster.results(
            label, plan.roots, task, tasks, lambda: progress.update(done / count)
        )
        with contextlib.closing(found):
            for numbers, results in found:
                regions = regions_of(plan.grid, plan.forecast.axis_order, numbers)
                for region, result in zip(regions, results):
                    for (sink, _), parts in zip(receivers, result):
                        if isinstance(sink, Digested):
                            for part in parts:
                                sink.take(region, part, run)
                        elif (place := sink.place(region)) is None:
                            sink.accept(region, parts, run)
                        else:
                            place[...] = parts[0]
                done = numbers.stop


def _regions_per_task(plan: Plan, wishes: Sequence[_Wish], size: int, threads: int) -> int:
    count = cell_count(plan.grid)
    returned = plan.returned_bytes * count
    if not all(wish.digest for wish in wishes):
        returned += sum(root.nbytes for root in plan.roots)
    room = min(_LARGEST_RESULT_BYTES, (plan.capacity_bytes + plan.working_bytes) // 8)
    tasks = max(_TASKS_PER_THREAD * threads, size // _TASK_BYTES, returned // max(room, 1))
    return max(count // tasks, 1)


def _task(plan: Plan, wishes: Sequence[_Wish], numbers: range) -> list[list[list[Any]]]:
    """For each region and each sink: the digest's parts, or else the values."""
    run, results = plan.start(), []
    run.device = device_in_force()
    are_placed = [wish.has_places for wish in wishes for _ in range(wish.roots)]
    with working(plan, run):
        for region in regions_of(plan.grid, plan.forecast.axis_order, numbers):
            outs = [
                allocate(shape_of(region), root.dtype) if is_placed else None
                for root, is_placed in zip(plan.roots, are_placed)
            ]
            values, result = fill_region(plan, region, outs, run), []
            for wish in wishes:
                own, values = values[: wish.roots], values[wish.roots :]
                result.append(list(wish.digest(region, own, run)) if wish.digest else own)
            results.append(result)
    return results
