"""Warns the user, and keeps other libraries' warnings from them, safely from any thread."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType

_overridden: ContextVar[frozenset[str]] = ContextVar("overridden", default=frozenset())
_given: ContextVar[set[Hashable] | None] = ContextVar("given", default=None)


def warn(message: str, *, unless_given: str | None = None, topic: Hashable = None) -> None:
    """A warning that points at the user's own line.

    `unless_given` names the argument of `sw.open`, such as "spacing", that is the remedy. `topic`
    tells it from others in a `warning_once` block, and is by default the line that warns.
    """
    frame: FrameType | None = sys._getframe(1)
    if frame and (given := _given.get()) is not None:
        topic = topic or (frame.f_code.co_filename, frame.f_lineno)
        if topic in given:
            return
        given.add(topic)
    if unless_given in _overridden.get():
        return
    level = 2
    while frame and frame.f_globals.get("__name__", "").startswith(("slabwise.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def overriding(arguments: Iterable[str]) -> Iterator[None]:
    """Leaves out the warnings whose remedy is one of these arguments, which the user has given."""
    token = _overridden.set(frozenset(arguments))
    try:
        yield
    finally:
        _overridden.reset(token)


@contextlib.contextmanager
def warning_once(given: set[Hashable]) -> Iterator[None]:
    """Gives each warning once among all blocks that share `given`, as for the files of a stack."""
    token = _given.set(given)
    try:
        yield
    finally:
        _given.reset(token)


class _WhereIgnored:
    """Stands where a filter has its pattern, and matches inside `ignoring_warnings` blocks."""

    def __init__(self) -> None:
        self.is_inside = ContextVar("is_inside", default=False)
        # `match(message)` gives that variable's value without running Python code. Otherwise
        # another thread could remove a filter in the middle of a search, which would skip the next.
        self.match = functools.partial(next, iter(self.is_inside.get, None))


def _filters_in_force() -> list[object]:
    """On free-threaded Python, a `catch_warnings` block has a list that is not the module's."""
    getter = getattr(warnings, "_get_filters", None)
    return getter() if getter else warnings.filters  # type: ignore[return-value]


@contextlib.contextmanager
def ignoring_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignores the warnings of this thread and of the jobs that it starts, and no others.

    `warnings.catch_warnings` replaces the process's filters, so that two threads whose blocks
    overlap leave one's filter in force for good. This adds one filter, and removes that very one.
    """
    where = _WhereIgnored()
    entry = ("ignore", where, category, None, 0)
    filters = _filters_in_force()
    token = where.is_inside.set(True)
    try:
        filters.insert(0, entry)
        yield
    finally:
        where.is_inside.reset(token)
        # `resetwarnings` may have emptied the list.
        with contextlib.suppress(ValueError):
            filters.remove(entry)
