"""Fetches coming subjects on background threads.

They run in the process that cuts the patches. Those of a parent could hold a lock at the moment
when it forks its workers.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable

from slabwise.runtime.progress import quietly


class _Ahead:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waiting: collections.deque[Callable[[], object]] = collections.deque()
        self._lock, self._threads = threading.Lock(), 0

    def submit(self, fetch: Callable[[], object], most_threads: int) -> None:
        with self._lock:
            self._waiting.append(fetch)
            if self._threads < most_threads:
                self._threads += 1
                threading.Thread(target=self._work, name="slabwise", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                fetch = self._waiting.popleft()
            # The error comes again, and is raised, when the subject's turn comes.
            with contextlib.suppress(Exception), quietly():
                fetch()


ahead = _Ahead()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ahead.reset)
