"""Overlaps calls that mostly wait, as requests over a network do."""

from __future__ import annotations

import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def for_each(
    function: Callable[[Item], object], items: Iterable[Item], threads: int, are_brief: bool = False
) -> None:
    """Calls `function` on each item, `threads` at a time, and stops at the first error.

    If the calls `are_brief`, the caller's thread is one of those, as starting another takes time.
    The other threads get the caller's context variables, such as `np.errstate`.
    """
    if threads <= 1:
        for item in items:
            function(item)
        return
    pending, lock = iter(items), threading.Lock()
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors:
                with lock:
                    taken = list(itertools.islice(pending, 1))
                if not taken:
                    return
                function(taken[0])
        except BaseException as error:
            errors.append(error)

    # Daemons, so that Ctrl-C need not wait for a request to time out.
    helpers = [
        threading.Thread(None, contextvars.copy_context().run, "slabwise", [work], daemon=True)
        for _ in range(threads - are_brief)
    ]
    try:
        for helper in helpers:
            helper.start()
        if are_brief:
            work()
        for helper in helpers:
            helper.join()
    except BaseException as error:
        errors.insert(0, error)
    if errors:
        raise errors[0]
