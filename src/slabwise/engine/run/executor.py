"""Runs a plan, on threads or on a cluster.

Threads take one region after another, also across tasks. Unless there is only one region, the
calling thread only waits, draws progress and receives Ctrl-C. A cluster is sent whole tasks.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from slabwise.engine.plan.plan import Plan
from slabwise.engine.run.cluster import Cluster
from slabwise.engine.run.filling import fill_region
from slabwise.engine.run.sinks import Collector, Opener, Sink, TaskLog
from slabwise.geometry.grids import cell_count
from slabwise.geometry.regions import Region, size_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values, walk
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.runtime import blas
from slabwise.runtime.budget import Account
from slabwise.runtime.progress import Progress
from slabwise.runtime.threads import for_each


def execute(
    plan: Plan, sinks: Sequence[Sink], label: str, log: TaskLog, cluster: Cluster | None
) -> None:
    """Runs the tasks that `log` does not have."""
    root, named = plan.roots[0], sinks[0].tasks
    tasks = (
        task for task in (plan.task_regions() if named is None else named) if not log.has(task)
    )
    size = root.size if named is None else sum(map(size_of, named))
    done_size, lock = log.done * size, threading.Lock()

    def advance(region: Region) -> None:
        nonlocal done_size
        with lock:
            done_size += size_of(region)

    def finish(task: Region, results: Sequence[Any], run: Run) -> None:
        with lock:
            # First, since a sink may reuse the memory of what it takes.
            log.add(task, results)
            for sink, result in zip(sinks, results):
                sink.take(task, result, run)

    def show() -> None:
        progress.update(min(done_size / size, 1))

    items = ((task, [sink.argument(task) for sink in sinks]) for task in tasks)
    widths = [len(sink.inputs) for sink in sinks]
    with Progress(label, max(root.nbytes, plan.total.used_bytes), log.done) as progress:
        if cluster and plan.is_on_cluster:
            openers, run = [sink.open for sink in sinks], plan.start()
            work = functools.partial(_run_task, replace(plan, device=None), widths, openers)
            with contextlib.closing(cluster.results(label, plan.roots, work, items, show)) as found:
                for (task, _), results in found:
                    finish(task, results, run)
                    advance(task)
            return
        is_single = cell_count(plan.grid) == 1 or (named is not None and len(named) == 1)
        workers = _Workers(plan, widths, advance, None if is_single else show)
        if plan.tasks is None and named is None:
            workers.fill_places(tasks, sinks)
        else:
            workers.run_tasks(items, [sink.open for sink in sinks], finish)


Item = tuple[Region, Sequence[Any]]
"""A task, and each sink's argument for it."""


def _run_task(plan: Plan, widths: Sequence[int], openers: Sequence[Opener], item: Item) -> Any:
    """On a cluster's worker."""
    found: list[Sequence[Any]] = []
    workers = _Workers(replace(plan, device=device_in_force()), widths, lambda _: None, None)
    workers.run_tasks([item], openers, lambda task, results, run: found.append(results))
    return found[0]


class _Workers:
    """The threads of one pass. It holds their part of the budget, and their sources' files."""

    def __init__(
        self,
        plan: Plan,
        widths: Sequence[int],
        advance: Callable[[Region], None],
        waiting: Callable[[], None] | None,
    ) -> None:
        """`widths` says how many roots each sink takes. Without `waiting` no thread is started."""
        self._plan, self._widths, self._advance, self._waiting = plan, widths, advance, waiting
        self._run = plan.start()
        self._account = Account(plan.workers, plan.worker_bytes, plan.cache_bytes)

    def _each(self, function: Callable[[Any], None], items: Iterable[Any]) -> None:
        plan, run = self._plan, self._run
        with self._account, run.closing:
            if run.device:
                run.closing.callback(run.device.rest)
            for reader in plan.total.readers:
                run.closing.enter_context(reader.reading())
            if self._waiting:
                if plan.workers > 1 and any(node.uses_blas for node in walk(plan.roots)):
                    run.closing.enter_context(blas.one_thread())
                if plan.total.stream_bytes:
                    function, items = _Convoy(function, plan.workers, run).work, enumerate(items)
                for_each(function, items, plan.workers, waiting=self._waiting, stop=run.cancel)
            else:
                for_each(function, items, 1)

    def _fill(self, region: Region, outs: Sequence[Values | None], takers: Sequence[Any]) -> None:
        plan, run = self._plan, self._run
        with self._account.task(run.check):
            values = fill_region(plan, region, outs, run)
            for taker, width in zip(takers, self._widths):
                taker.add(region, values[:width], run)
                del values[:width]
        self._advance(region)

    def fill_places(self, tasks: Iterable[Region], sinks: Sequence[Sink]) -> None:
        """Hands each region straight to the sinks."""

        def work(region: Region) -> None:
            self._fill(region, [sink.place(region) for sink in sinks for _ in sink.inputs], sinks)

        self._run.zeros = [sink.zeros for sink in sinks if sink.zeros is not None]
        self._each(work, (region for task in tasks for region in self._plan.regions(task)))

    def run_tasks(
        self,
        items: Iterable[Item],
        openers: Sequence[Opener],
        finish: Callable[[Region, Sequence[Any], Run], None],
    ) -> None:
        """The thread that fills a task's last region finishes the task."""
        left: dict[Region, int] = {}
        under_way: dict[Region, list[Collector]] = {}
        lock = threading.Lock()

        def close(task: Region) -> None:
            for collector in under_way.pop(task, ()):
                collector.close()

        def regions() -> Iterator[tuple[Region, Region]]:
            for task, arguments in items:
                under_way[task] = [open(task, own) for open, own in zip(openers, arguments)]
                left[task] = size_of(task)
                yield from ((task, region) for region in self._plan.regions(task))

        def work(item: tuple[Region, Region]) -> None:
            task, region = item
            self._fill(region, [None] * len(self._plan.roots), collectors := under_way[task])
            with lock:
                left[task] -= size_of(region)
                if left[task]:
                    return
                del left[task]
            finish(task, [collector.finish() for collector in collectors], self._run)
            close(task)

        try:
            self._each(work, regions())
        finally:
            for task in list(under_way):
                close(task)


class _Convoy:
    """Lets no item begin until those at least `length` places before it have ended.

    A stream's chunks wait in the cache for the worker that wants them. If the others ran far ahead
    of a slow one, they would push its chunks out, and the stream would have to begin again.
    """

    def __init__(self, function: Callable[[Any], None], length: int, run: Run) -> None:
        self._function, self._length, self._run = function, length, run
        self._oldest, self._ended = 0, set[int]()
        self._changed = threading.Condition()

    def work(self, numbered: tuple[int, Any]) -> None:
        number, item = numbered
        with self._changed:
            while number >= self._oldest + self._length:
                self._run.check()
                self._changed.wait(tuning.tick_s)
        self._function(item)
        with self._changed:
            self._ended.add(number)
            while self._oldest in self._ended:
                self._ended.remove(self._oldest)
                self._oldest += 1
            self._changed.notify_all()
