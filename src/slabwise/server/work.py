"""Runs the requests' computations on threads: the newest first, and equal ones once.

Each served thing has its own queue and threads, so that an image stays alive while its labels wait
for a barrier. Work that nobody waits for is cancelled, unless it has reached a barrier, which the
next request would have to begin again. All methods are called on the server's event loop.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from slabwise.engine.prepared import LABEL
from slabwise.geometry.messages.text import printable
from slabwise.runtime.options import setting
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.runtime.progress import DELAY_S, observed
from slabwise.runtime.threads import Cancelled

Result = TypeVar("Result")

_MOST_THREADS = 8
_FAILURES_KEPT = 20
_LONGEST_MESSAGE = 2000
PATIENCE_S = 1.0
"""After this long, a client that can ask again is told to, if a barrier holds it up."""


class Refusal(Exception):
    """A request that gets an HTTP status and a plain reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, printable(reason[:_LONGEST_MESSAGE])


@dataclass(eq=False)
class _Work:
    name: str
    function: Callable[[], object]
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    """It gets the result, or a `Refusal`, or `Cancelled`."""
    waiters: int = 1
    started: float | None = None
    label: str = LABEL
    fraction: float = 0
    has_met_barrier: bool = False


class Workers:
    """The computations of one server, with their progress and their failures."""

    def __init__(self) -> None:
        self._queues = collections.defaultdict[str, Prefetcher](Prefetcher)
        self._works: dict[Hashable, _Work] = {}
        self._failures = collections.Counter[tuple[str, str]]()
        self._is_closed = False

    async def run(
        self,
        name: str,
        key: Hashable,
        function: Callable[[], Result],
        hung_up: Awaitable[object],
        can_retry: bool,
    ) -> Result:
        """The result of `function`, or of another with the same `key`, for the thing `name`.

        `hung_up` ends when the client has gone. A browser has only six connections to a server,
        so one that `can_retry` does not keep its own while a barrier runs.
        """
        gone = asyncio.ensure_future(hung_up)
        try:
            while True:
                outcome = await self._wait(self._join(name, key, function), gone, can_retry)
                if isinstance(outcome, Refusal):
                    raise Refusal(outcome.status, outcome.reason)
                # It may have been cancelled just before this request came to share it.
                if not isinstance(outcome, Cancelled):
                    result: Result = outcome
                    return result
        finally:
            gone.cancel()

    async def _wait(self, work: _Work, gone: asyncio.Future[Any], can_retry: bool) -> Any:
        try:
            while True:
                ends = [work.outcome, gone]
                await asyncio.wait(ends, timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
                if work.outcome.done():
                    return work.outcome.result()
                if gone.done():
                    raise Refusal(499, "the client has hung up")
                others = self._works.values()
                if can_retry and any(w.has_met_barrier for w in others if w.name == work.name):
                    raise Refusal(503, f"{work.name} is still being computed; ask again")
        finally:
            work.waiters -= 1

    def _join(self, name: str, key: Hashable, function: Callable[[], object]) -> _Work:
        if self._is_closed:
            raise Refusal(503, "the server is closing")
        if work := self._works.get((name, key)):
            work.waiters += 1
            return work
        self._works[name, key] = work = _Work(name, function)
        do = functools.partial(self._do, key, work, asyncio.get_running_loop())
        threads = max(min(int(setting("workers")), _MOST_THREADS), 1)
        self._queues[name].add(None, [Request(key, do, is_urgent=True)], threads)
        return work

    def _do(self, key: Hashable, work: _Work, loop: asyncio.AbstractEventLoop) -> None:
        """On a thread."""

        def observe(label: str, fraction: float) -> None:
            if self._is_closed or not (work.waiters or work.has_met_barrier):
                raise Cancelled
            work.label, work.fraction = label, fraction
            work.has_met_barrier |= label != LABEL

        outcome: object
        try:
            observe(LABEL, 0)
            work.started = time.monotonic()
            with observed(observe):
                outcome = work.function()
        # A user's function may raise anything, even `SystemExit`.
        except BaseException as error:
            outcome = error
        # The loop may have been closed meanwhile.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._end, key, work, outcome)

    def _end(self, key: Hashable, work: _Work, outcome: object) -> None:
        del self._works[work.name, key]
        if isinstance(outcome, BaseException) and not isinstance(outcome, Refusal | Cancelled):
            outcome = self.failed(work.name, outcome)
        if not work.outcome.done():
            work.outcome.set_result(outcome)

    def failed(self, name: str, error: BaseException) -> Refusal:
        """Notes an error for the page, and logs its traceback the first time."""
        text = "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        refusal = Refusal(500, text)
        self._failures[failure := (name, refusal.reason)] += 1
        if self._failures[failure] == 1:
            logging.getLogger("slabwise").error("serving %r failed", name, exc_info=error)
        if len(self._failures) > _FAILURES_KEPT:
            del self._failures[next(iter(self._failures))]
        return refusal

    def status(self) -> dict[str, Any]:
        """For each thing, the progress of its longest work, and the recent failures."""
        now, running = time.monotonic(), {}
        for work in sorted(self._works.values(), key=lambda work: work.fraction):
            if work.started and now - work.started > DELAY_S:
                seconds = round(now - work.started)
                running[work.name] = {"label": work.label, "fraction": work.fraction, "s": seconds}
        return {
            "running": [{"name": name, **progress} for name, progress in sorted(running.items())],
            "failures": [
                {"name": name, "reason": reason, "count": count}
                for (name, reason), count in self._failures.items()
            ],
        }

    def close(self) -> None:
        """Answers all who wait. What runs is cancelled when it next reports progress."""
        self._is_closed = True
        for work in self._works.values():
            if not work.outcome.done():
                work.outcome.set_result(Refusal(503, "the server is closing"))
