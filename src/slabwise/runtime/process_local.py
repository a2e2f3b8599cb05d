"""State that a forked child must not share with its parent.

A fork copies the memory but only the calling thread. A lock that another thread held stays locked
for ever in the child, and an open file or connection would be used by both processes.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_forks = 0
"""How many forks lie between the process that imported this module and this one."""


class ProcessLocal(Generic[Value]):
    """Holds one value per process, as `threading.local` does per thread.

    A process calls `factory` when it first needs its value. Threads that race may each call it,
    but all get the same result. A pickled or copied holder starts without a value.

    >>> import threading
    >>> lock = ProcessLocal(threading.Lock)
    >>> lock.get() is lock.get()
    True
    """

    __slots__ = ("_factory", "_values")

    def __init__(self, factory: Callable[[], Value]) -> None:
        self._factory = factory
        # A parent's value stays referenced, since closing it could need the parent's threads.
        self._values: dict[int, Value] = {}

    def get(self) -> Value:
        if _forks not in self._values:
            self._values.setdefault(_forks, self._factory())
        return self._values[_forks]

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._factory,)


def after_fork(action: Callable[[], object]) -> None:
    """Calls `action` in every forked child, before the child's own code runs.

    It is for what cannot wait for a first use, such as freeing inherited memory. `action` is kept
    for ever, so call this once, when a module is imported.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _count_fork() -> None:
    global _forks
    _forks += 1


after_fork(_count_fork)
