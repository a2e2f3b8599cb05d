"""Keeps a file open while any pass or read of this process uses it, and no longer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from slabwise.runtime.process_local import ProcessLocal


class Shared:
    """A resource, such as an open file, that its first user opens and its last user closes.

    All threads share it. `make` gives a context manager for it, and must pickle.
    """

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._make, self._state = make, ProcessLocal(_State)

    @contextlib.contextmanager
    def using(self) -> Iterator[Any]:
        state = self._state.get()
        with state.lock:
            if not state.users:
                state.value = state.stack.enter_context(self._make())
            state.users += 1
        try:
            yield state.value
        finally:
            with state.lock:
                state.users -= 1
                if not state.users:
                    state.value = None
                    state.stack.close()


class _State:
    def __init__(self) -> None:
        self.lock, self.stack = threading.Lock(), contextlib.ExitStack()
        self.users = 0
        self.value: Any = None
