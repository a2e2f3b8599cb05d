"""Shares the memory budget between running jobs, idle buffers and the chunk cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Protocol

from slabwise.runtime.buffers import pool
from slabwise.runtime.options import setting, sharers

_MAX_SLACK_BYTES = 2**26


class Cache(Protocol):
    """Holds what can be dropped at any time, in whatever part of the budget is free."""

    held_bytes: int

    def resize(self, capacity_bytes: int) -> None: ...


caches: list[Cache] = []
# Per running job: the bytes that its workers hold, and how large it wants the cache to be.
_jobs: dict[object, tuple[int, int]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_jobs.clear)


def slack_bytes(budget_bytes: int) -> int:
    """What the buffer pool may keep idle."""
    return min(budget_bytes // 16, _MAX_SLACK_BYTES)


def reserved_bytes() -> int:
    """Of this job's budget. What a cluster's other tasks hold comes out of theirs first."""
    return max(_held_bytes() - (sharers() - 1) * int(setting("memory")), 0)


def _held_bytes() -> int:
    return sum(working for working, _ in list(_jobs.values()))


@contextlib.contextmanager
def reserve(working_bytes: int, cache_bytes: int) -> Iterator[None]:
    """Shrinks the cache to make room for a job's workers."""
    job = object()
    try:
        _jobs[job] = working_bytes, cache_bytes
        rebalance()
        yield
    finally:
        _jobs.pop(job, None)
        rebalance()


def rebalance() -> None:
    budget_bytes = setting("memory") * sharers()
    pool.slack_bytes = slack_bytes(budget_bytes)
    room = budget_bytes - pool.slack_bytes - _held_bytes()
    # A streaming job fills only as much of the cache as it can use, and keeps what is there.
    wanted = max((wanted for _, wanted in list(_jobs.values())), default=room)
    for cache in caches:
        cache.resize(min(room, max(wanted * sharers(), cache.held_bytes)))
    pool.trim(pool.slack_bytes)
