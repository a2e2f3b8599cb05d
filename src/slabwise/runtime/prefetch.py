"""Fetches, on background threads, what is likely to be needed soon.

A fetch leaves its result in a cache, where the code that needs it looks anyway. So its errors are
dropped: they come again, and are raised, if the result is ever needed.
"""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slabwise.geometry.tuning import tuning
from slabwise.runtime.progress import observed
from slabwise.runtime.threads import Cancelled


class Request(NamedTuple):
    """Asks a `Prefetcher` to call `fetch` once `delay_s` has passed."""

    key: Hashable
    """Names what is fetched, so that a later request for the same thing does not cancel it."""
    fetch: Callable[[], object]
    delay_s: float = 0
    is_urgent: bool = False
    """Whether it goes before all requests that were made earlier.

    So that none waits for ever, every other turn goes to the oldest, once that is overdue.
    """


@dataclass(eq=False)
class _Task:
    owner: object
    request: Request
    due: float
    is_stale: bool = False

    def stop_if_stale(self, label: str, fraction: float) -> None:
        if self.is_stale:
            raise Cancelled


class Prefetcher:
    """A queue of requests, served in the order in which they are due.

    Each request has an owner, such as a layer in the viewer. The threads end when the queue is
    empty. Keep a prefetcher in a `ProcessLocal`, since a forked child does not get its threads.
    """

    def __init__(self, is_awaited: bool = False) -> None:
        """A program does not end before the requests of one that `is_awaited` are done."""
        self._is_daemon = not is_awaited
        self._queued: list[_Task] = []
        self._running: set[_Task] = set()
        self._changed, self._threads = threading.Condition(), 0
        self._is_oldest_s_turn = False

    def add(self, owner: object, requests: Sequence[Request], threads: int = 1) -> None:
        """Queues the requests. `threads` limits how many threads serve all owners together."""
        with self._changed:
            now = time.monotonic()
            for request in requests:
                task = _Task(owner, request, -now if request.is_urgent else now + request.delay_s)
                bisect.insort(self._queued, task, key=lambda queued: queued.due)
                if self._threads < threads:
                    # Counted first, since Ctrl-C can interrupt `start` after the thread has begun.
                    self._threads += 1
                    self._start_thread()
            self._changed.notify_all()

    def _start_thread(self) -> None:
        # It serves all owners, and free-threaded Python would give it the context of this one.
        run, is_daemon = contextvars.Context().run, self._is_daemon
        threading.Thread(target=run, args=[self._work], name="slabwise", daemon=is_daemon).start()

    def replace(self, owner: object, requests: Sequence[Request], needed: Hashable = None) -> None:
        """As `add`, but first drops the owner's earlier requests.

        One that is running is cancelled when it next reports progress, unless its key is among the
        new ones, or is `needed`: the key of what the caller is about to wait for.
        """
        keys = {needed, *(request.key for request in requests)}
        with self._changed:
            self._queued = [task for task in self._queued if task.owner is not owner]
            for task in self._running:
                if task.owner is owner:
                    task.is_stale = task.request.key not in keys
            self.add(owner, requests)

    def flush(self) -> None:
        """Makes all requests due now, and waits until they are done."""
        with self._changed:
            now = time.monotonic()
            for task in self._queued:
                task.due = min(task.due, now)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._threads)

    def _work(self) -> None:
        while task := self._take():
            with contextlib.suppress(Exception, Cancelled), observed(task.stop_if_stale):
                task.request.fetch()
            with self._changed:
                self._running.remove(task)

    def _next(self) -> int:
        """The place in the queue of the task to begin. An urgent one is due at minus its time."""
        self._is_oldest_s_turn = not self._is_oldest_s_turn
        oldest = bisect.bisect_left(self._queued, 0.0, key=lambda task: task.due) - 1
        if oldest < 0 or not self._is_oldest_s_turn:
            return 0
        return oldest if time.monotonic() + self._queued[oldest].due > tuning.patience_s else 0

    def _take(self) -> _Task | None:
        """Waits until a task is due. None ends the thread."""
        with self._changed:
            while self._queued:
                if (left_s := self._queued[0].due - time.monotonic()) <= 0:
                    self._running.add(task := self._queued.pop(self._next()))
                    return task
                self._changed.wait(left_s)
            self._threads -= 1
            self._changed.notify_all()
            return None
