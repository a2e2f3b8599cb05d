"""Runs a plan on threads.

Each pass starts its own threads, so a forked child inherits no pool. Unless there is only one
region, the calling thread only waits, draws progress and receives Ctrl-C. The first error stops all
workers.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator, Sequence

from slabwise.engine.plan.planner import Plan
from slabwise.engine.run.dispatching import dispatch
from slabwise.engine.run.filling import fill_region, working
from slabwise.engine.run.sinks import Receivers
from slabwise.geometry.grids import cell_count, regions_of
from slabwise.geometry.regions import size_of
from slabwise.graph.node import Cancelled
from slabwise.graph.reader import Reader
from slabwise.runtime.progress import Progress
from slabwise.runtime.torch_modes import TorchModes

_TICK_S = 0.1
_PATIENCE_S = 0.5
"""How long Ctrl-C waits for a worker that is stuck in a slow read."""


def execute(plan: Plan, receivers: Receivers, label: str) -> None:
    if not plan.roots[0].size:
        return
    with unchanged(plan.total.readers):
        if plan.cluster:
            dispatch(plan.cluster, plan, receivers, label)
            return
        job = _Pass(plan, receivers)
        with working(plan, job.run):
            if cell_count(plan.grid) == 1:
                job.work()
            else:
                job.run_on_threads(label)


@contextlib.contextmanager
def unchanged(readers: Sequence[Reader]) -> Iterator[None]:
    before = [reader.replacements() for reader in readers]
    yield
    for reader, count in zip(readers, before):
        if reader.replacements() != count:
            raise OSError(f"{reader.name} was changed while it was being read; try again")


class _Pass:
    def __init__(self, plan: Plan, receivers: Receivers) -> None:
        self._plan, self._receivers = plan, receivers
        self.run = plan.start()
        self.run.zeros = [sink.zeros for sink, _ in receivers if sink.zeros is not None]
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
            values = fill_region(self._plan, region, outs, self.run)
            for sink, count in self._receivers:
                sink.accept(region, values[:count], self.run)
                del values[:count]
            size = size_of(region)

    def _work_and_report(self, finished: threading.Event, modes: TorchModes) -> None:
        try:
            with modes.entered():
                self.work()
        except Cancelled:
            pass
        except BaseException as error:
            self._errors.append(error)
            self.run.cancelled = True
        finally:
            finished.set()

    def run_on_threads(self, label: str) -> None:
        root, modes = self._plan.roots[0], TorchModes.of_this_thread()
        # Events, since an interrupted `Thread.join` can take a running thread for a finished one.
        workers: list[tuple[threading.Thread, threading.Event]] = []
        try:
            for _ in range(self._plan.workers):
                # The copied context carries the caller's np.errstate.
                call = (self._work_and_report, finished := threading.Event(), modes)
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
            self.run.cancelled = True
            deadline = time.monotonic() + _PATIENCE_S
            for _, finished in workers:
                finished.wait(max(deadline - time.monotonic(), 0))
            raise
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()
