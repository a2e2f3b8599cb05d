"""Runs a plan on threads.

Each job starts its own threads and none outlives it, so a forked child inherits no pool. The
calling thread only waits, draws progress and receives Ctrl-C. The first error stops all workers.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Sequence

from slabwise.engine import ledger
from slabwise.engine.planner import Plan
from slabwise.engine.progress import Progress
from slabwise.engine.sinks import Sink
from slabwise.geometry.grids import cell_count, regions_of
from slabwise.geometry.regions import Region, crop, halves, size_of
from slabwise.graph.node import Cancelled, Run, Values
from slabwise.graph.schedule import Schedule

_TICK_S = 0.1
_PATIENCE_S = 0.5
"""How long Ctrl-C waits for a worker that is stuck in a slow read."""


def execute(plan: Plan, sinks: Sequence[Sink], label: str) -> None:
    """Fills each of the plan's roots into its sink."""
    if not plan.roots[0].size:
        return
    for reader in plan.total.readers:
        reader.has_changed()
    job = _Job(plan, sinks)
    with ledger.reserve(plan.working_bytes, plan.cache_bytes):
        if cell_count(plan.grid) == 1:
            job.work()
        else:
            job.run_on_threads(label)
    for reader in plan.total.readers:
        if reader.has_changed():
            raise OSError(f"{reader.name} was changed while it was being read; try again")


class _Job:
    def __init__(self, plan: Plan, sinks: Sequence[Sink]) -> None:
        self._plan, self._sinks = plan, sinks
        self._run = plan.start()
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
            outs = [sink.place(region) for sink in self._sinks]
            fill_within(self._plan, region, outs, self._run)
            for sink in self._sinks:
                sink.accept(region, outs.pop(0), self._run)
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
            with Progress(label, root.nbytes) as progress:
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


def fill_within(plan: Plan, region: Region, outs: Sequence[Values], run: Run) -> None:
    """Fills a region, in parts if it needs more memory than the planner's samples did."""
    schedule = Schedule(plan.roots, region, outs)
    if size_of(region) <= run.tile_size or schedule.peak_bytes(run) <= plan.schedule_bytes:
        schedule.evaluate(run)
        return
    for half, box in halves(region):
        fill_within(plan, half, [crop(out, box) for out in outs], run)
