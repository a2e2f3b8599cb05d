"""Keeps BLAS to one thread for each call while our own workers multiply matrices.

Its threads would compete with the workers, which doubled the time of a Gram matrix.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from slabwise.runtime.process_local import ProcessLocal

_owner = ProcessLocal(threading.Lock)


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The limit holds for the whole process, so of jobs that overlap only the first one sets it.

    threadpoolctl ignores an attempt to lift it from another thread than the one that set it.
    """
    with contextlib.ExitStack() as stack:
        if _owner.get().acquire(blocking=False):
            stack.callback(_owner.get().release)
            stack.enter_context(_libraries().limit(limits=1))
        yield
