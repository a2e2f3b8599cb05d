"""The one memory budget of the process, shared by running jobs, idle buffers and caches.

A pass plans as if it were alone. Its workers then ask for their memory region by region, and wait
while other jobs hold it. Caches get whatever the running passes leave.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from slabwise.geometry.tuning import tuning
from slabwise.runtime.buffers import pool
from slabwise.runtime.options import setting, sharers
from slabwise.runtime.process_local import ProcessLocal

_POLL_S = 0.05


class _Task:
    is_running = True


_task = contextvars.ContextVar[_Task | None]("task", default=None)


def _is_nested() -> bool:
    """Whether this code runs for a task that has not ended.

    On free-threaded Python a new thread inherits the context variables of the one that starts it.
    So a pool that is first used in a task keeps that task's context for good.
    """
    task = _task.get()
    return task is not None and task.is_running


class Cache(Protocol):
    """Holds what can be dropped at any time, in whatever part of the budget is free."""

    held_bytes: int

    def resize(self, capacity_bytes: int) -> None: ...


caches: list[Cache] = []


class _State:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.accounts: set[Account] = set()
        self.waiting: dict[object, tuple[int, float]] = {}
        """For each worker that waits: the bytes that it wants, and since when."""
        self.granted_bytes = 0
        self.last_progress = time.monotonic()


_state = ProcessLocal(_State)


def _total_bytes() -> int:
    """On a cluster's worker, `memory` is the share of one of its tasks."""
    return int(setting("memory")) * sharers()


def _without_slack(budget_bytes: int) -> int:
    """Less what the buffer pool may keep idle."""
    return budget_bytes - min(int(budget_bytes * tuning.idle_share), tuning.most_idle_bytes)


def held_bytes() -> int:
    """What the running jobs keep between their passes."""
    return sum(account.held_bytes for account in list(_state.get().accounts))


def _taken_bytes() -> int:
    return sum(a.held_bytes + a.working_bytes for a in list(_state.get().accounts))


def room_bytes(own_held_bytes: int) -> int:
    """What a pass may plan with. A job that runs inside another gets only what that leaves."""
    memory = int(setting("memory"))
    taken = _taken_bytes() - (sharers() - 1) * memory if _is_nested() else 0
    return _without_slack(memory) - max(taken, own_held_bytes)


def rebalance() -> None:
    """Fits the caches and the buffer pool to what the running jobs leave."""
    total = _total_bytes()
    pool.slack_bytes = total - _without_slack(total)
    room = _without_slack(total) - _taken_bytes()
    # A streaming job fills only as much of the cache as it can use, and keeps what is there.
    wanted = max((a.cache_bytes for a in list(_state.get().accounts)), default=room)
    for cache in caches:
        cache.resize(min(room, max(wanted * sharers(), cache.held_bytes)))
    pool.trim(pool.slack_bytes)


class Account:
    """One job's or one pass's part of the budget, for the length of a `with` block."""

    def __init__(self, workers: int = 0, worker_bytes: int = 0, cache_bytes: int = 0) -> None:
        self.held_bytes, self.cache_bytes = 0, cache_bytes
        self.working_bytes = 0
        """What its workers hold together, from the moment that the first one starts."""
        self._workers, self._worker_bytes, self._running = workers, worker_bytes, 0
        self._limit_bytes = _without_slack(_total_bytes())
        # The outer job waits for a nested one, which therefore must never wait for the outer.
        self._is_nested, self._was_stuck = _is_nested(), False

    def __enter__(self) -> Account:
        _state.get().accounts.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _state.get().accounts.discard(self)
        rebalance()

    @contextlib.contextmanager
    def task(self, check: Callable[[], None]) -> Iterator[None]:
        """Holds one worker's memory, once that is free. `check` may raise to end the wait."""
        state = _state.get()
        token = _task.set(task := _Task())
        is_granted = False
        try:
            with state.changed:
                if state.waiting or not self._fits(state):
                    self._wait(state, check)
                state.granted_bytes += self._worker_bytes
                self._running += 1
                is_granted = True
            if not self.working_bytes:
                self.working_bytes = max(self._workers * self._worker_bytes, 1)
                rebalance()
            yield
        finally:
            task.is_running = False
            _task.reset(token)
            if is_granted:
                with state.changed:
                    state.granted_bytes -= self._worker_bytes
                    self._running -= 1
                    state.last_progress = time.monotonic()
                    state.changed.notify_all()

    def _fits(self, state: _State) -> bool:
        wanted = state.granted_bytes + self._worker_bytes
        return not state.granted_bytes or wanted + held_bytes() <= self._limit_bytes

    def _wait(self, state: _State, check: Callable[[], None]) -> None:
        ticket, since = object(), time.monotonic()
        state.waiting[ticket] = self._worker_bytes, since
        try:
            while not (self._may_overdraw(state, since) or self._is_next(state, ticket)):
                check()
                state.changed.wait(_POLL_S)
        finally:
            del state.waiting[ticket]
            state.changed.notify_all()

    def _is_next(self, state: _State, ticket: object) -> bool:
        """Small requests go first, so that a viewer stays alive, but none is passed over for long.

        A request that is overdue holds up the others only while tasks keep ending.
        """
        now = time.monotonic()
        overdue = now - tuning.patience_s if now - state.last_progress < tuning.patience_s else 0

        def rank(other: object) -> tuple[int, float]:
            size_bytes, since = state.waiting[other]
            return 0 if since < overdue else size_bytes, since

        return self._fits(state) and min(state.waiting, key=rank) is ticket

    def _may_overdraw(self, state: _State, since: float) -> bool:
        """Whether to run one task at a time, although the budget is taken.

        A job that a user's function starts on threads of its own may not be seen to be nested. It
        shows only in that no task ends. Slow tasks look the same, so the patience keeps doubling.
        """
        if self._running:
            return False
        if not (self._is_nested or self._was_stuck):
            stuck = sum(account._was_stuck for account in list(state.accounts))
            idle_s = time.monotonic() - max(state.last_progress, since)
            self._was_stuck = idle_s > tuning.patience_s * 2**stuck
        return self._is_nested or self._was_stuck
