"""Runs a plan on threads.

Each job starts its own threads and none outlives it, so a forked child inherits no pool. The
calling thread only waits, draws progress and receives Ctrl-C. The first error stops all workers.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Sequence

from slabwise.engine import ledger
from slabwise.engine.planner import Plan
from slabwise.engine.progress import Progress
from slabwise.engine.sinks import Sink
from slabwise.geometry.grids import cell_count, regions_of
from slabwise.geometry.regions import Region, crop, halves, shape_of, size_of
from slabwise.graph.buffers import allocate
from slabwise.graph.node import Cancelled, Run, Values
from slabwise.graph.schedule import Schedule

_TICK_S = 0.1
_PATIENCE_S = 0.5
"""How long Ctrl-C waits for a worker that is stuck in a slow read."""


Receivers = Sequence[tuple[Sink, int]]
"""Each sink, and how many of a plan's roots it takes, in their order."""


def execute(plan: Plan, receivers: Receivers, label: str) -> None:
    if not plan.roots[0].size:
        return
    for reader in plan.total.readers:
        reader.has_changed()
    job = _Pass(plan, receivers)
    with ledger.reserve(plan.working_bytes, plan.cache_bytes), contextlib.ExitStack() as files:
        files.enter_context(job.closing)
        for reader in plan.total.readers:
            files.enter_context(reader.reading())
        if cell_count(plan.grid) == 1:
            job.work()
        else:
            job.run_on_threads(label)
    for reader in plan.total.readers:
        if reader.has_changed():
            raise OSError(f"{reader.name} was changed while it was being read; try again")


class _Pass:
    def __init__(self, plan: Plan, receivers: Receivers) -> None:
        self._plan, self._receivers = plan, receivers
        self._run = plan.start()
        self.closing = self._run.closing
        if plan.device:
            self.closing.callback(plan.device.rest)
        self._run.zeros = [sink.zeros for sink, _ in receivers if sink.zeros is not None]
        self._regions = regions_of(plan.grid, plan.forecast.axis_order)
        self._lock = threading.Lock()
        self._done_size = 0
        self._errors: list[BaseException] = []

    def work(self) -> None:
        size = 0
        while True:
            with self._lock:
                self._done_size += size
                region = next(self._regions, None)
            if region is None:
                return
            outs = [sink.place(region) for sink, count in self._receivers for _ in range(count)]
            values = _fill_within(self._plan, region, outs, self._run, self._plan.schedule_bytes)
            for sink, count in self._receivers:
                sink.accept(region, values[:count], self._run)
                del values[:count]
            size = size_of(region)

    def _work_and_report(self, finished: threading.Event) -> None:
        try:
            self.work()
        except Cancelled:
            pass
        except BaseException as error:
            self._errors.append(error)
            self._run.cancelled = True
        finally:
            finished.set()

    def run_on_threads(self, label: str) -> None:
        root = self._plan.roots[0]
        # Events, since an interrupted `Thread.join` can take a running thread for a finished one.
        workers: list[tuple[threading.Thread, threading.Event]] = []
        try:
            for _ in range(self._plan.workers):
                # The copied context carries the caller's np.errstate.
                call = (self._work_and_report, finished := threading.Event())
                context = contextvars.copy_context()
                thread = threading.Thread(None, context.run, "slabwise", call, daemon=True)
                thread.start()
                workers.append((thread, finished))
            with Progress(label, max(root.nbytes, self._plan.total.used_bytes)) as progress:
                for thread, finished in workers:
                    while not finished.wait(_TICK_S):
                        progress.update(self._done_size / root.size)
                    thread.join()
        except BaseException:
            self._run.cancelled = True
            deadline = time.monotonic() + _PATIENCE_S
            for _, finished in workers:
                finished.wait(max(deadline - time.monotonic(), 0))
            raise
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()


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
