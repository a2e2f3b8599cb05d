"""Calls a function on many items, on several threads.

Each call starts its own threads, so a forked child inherits no pool. They are daemons, so that the
process can end while one is stuck in a slow read.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from slabwise.geometry.tuning import tuning
from slabwise.runtime.torch_modes import TorchModes

Item = TypeVar("Item")

_END = object()


class Cancelled(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


def for_each(
    function: Callable[[Item], object],
    items: Iterable[Item],
    threads: int,
    are_brief: bool = False,
    *,
    waiting: Callable[[], None] | None = None,
    stop: Callable[[], None] | None = None,
) -> None:
    """Calls `function` on each item, `threads` at a time, and raises the first error.

    The threads get the caller's context variables, such as `np.errstate`, and its PyTorch modes.
    If the calls `are_brief`, the caller's thread makes some too, as starting another takes time.
    Given `waiting`, it makes none, and calls `waiting()` every `tuning.tick_s` to show progress.

    After an error no call begins, and `stop()` is called once, so that the running calls can end
    early by raising `Cancelled`. They are waited for. After Ctrl-C, or an error from `waiting`,
    that wait lasts at most `tuning.interrupt_wait_s`.
    """
    if threads <= 1 and not (waiting or stop):
        for item in items:
            function(item)
        return
    threads = max(threads, 1)
    caller_works = not waiting and (are_brief or threads == 1)
    team = _Team(function, items, stop)
    try:
        team.start(threads - 1 if caller_works else threads)
        if caller_works:
            try:
                team.work()
            except (Exception, Cancelled) as error:
                team.fail(error)
        team.wait(waiting)
    except BaseException:
        team.abandon()
        raise
    if team.errors:
        raise team.pop_error()


class _Team:
    """The threads of one `for_each`, and what they share."""

    def __init__(
        self,
        function: Callable[[Any], object],
        items: Iterable[object],
        stop: Callable[[], None] | None,
    ) -> None:
        self._function, self._items, self._stop = function, iter(items), stop
        self._taking, self._stopping = threading.Lock(), threading.Lock()
        self._is_stopped = False
        # Events, since an interrupted `Thread.join` can take a running thread for a finished one.
        self._threads: list[tuple[threading.Thread, threading.Event]] = []
        self.errors: list[BaseException] = []

    def start(self, count: int) -> None:
        modes = TorchModes.of_this_thread()
        for _ in range(count):
            finished, context = threading.Event(), contextvars.copy_context()
            call = (self._work_and_report, modes, finished)
            thread = threading.Thread(None, context.run, "slabwise", call, daemon=True)
            thread.start()
            self._threads.append((thread, finished))

    def _work_and_report(self, modes: TorchModes, finished: threading.Event) -> None:
        try:
            with modes.entered():
                self.work()
        except BaseException as error:
            self.fail(error)
        finally:
            finished.set()

    def work(self) -> None:
        while not self._is_stopped:
            with self._taking:
                item = next(self._items, _END)
            if item is _END:
                return
            self._function(item)

    def fail(self, error: BaseException) -> None:
        self.errors.append(error)
        self._stop_once()

    def _stop_once(self) -> None:
        self._is_stopped = True
        if self._stop and self._stopping.acquire(blocking=False):
            self._stop()

    def wait(self, waiting: Callable[[], None] | None) -> None:
        for thread, finished in self._threads:
            # On Windows, a wait without a time limit does not notice Ctrl-C.
            while not finished.wait(tuning.tick_s):
                if waiting:
                    waiting()
            thread.join()

    def abandon(self) -> None:
        self._stop_once()
        deadline = time.monotonic() + tuning.interrupt_wait_s
        for _, finished in self._threads:
            finished.wait(max(deadline - time.monotonic(), 0))
        self.errors.clear()

    def pop_error(self) -> BaseException:
        """A stored error would keep itself, and the arrays in its frames, alive in a cycle."""
        errors, self.errors = self.errors, []
        # One thread's failure can cancel another thread before it is reported itself.
        return next((error for error in errors if not isinstance(error, Cancelled)), errors[0])
