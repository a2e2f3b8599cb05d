"""Small numbers that a dataset has in common with its workers."""

from __future__ import annotations

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
from typing import Any


def is_for_worker() -> bool:
    """Whether what is being pickled goes to a process that is being spawned."""
    # This function is not documented, but Python's own queues and locks decide by it.
    return multiprocessing.context.get_spawning_popen() is not None


class SharedCounts:
    """Counters in shared memory, so that forked and spawned workers see each change.

    Any other copy, such as one from `copy.deepcopy`, counts on its own.
    """

    def __init__(self, length: int) -> None:
        self.values: Any = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, length)

    def __getstate__(self) -> Any:
        return (self.values if is_for_worker() else self.values[:],)

    def __setstate__(self, state: Any) -> None:
        (self.values,) = state
        if isinstance(self.values, list):
            self.values = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, self.values)

    def is_first(self, number: int) -> bool:
        """True only the first time that any of the processes asks about this number."""
        self.values[number], before = 1, self.values[number]
        return not before
