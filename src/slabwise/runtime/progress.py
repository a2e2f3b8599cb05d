"""A progress bar with rate and time left, for work that lasts long enough to need one."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from slabwise.geometry.messages.text import format_bytes, printable
from slabwise.runtime.options import setting

DELAY_S = 0.5
_LOG_INTERVAL_S = 5.0


_is_quiet = contextvars.ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For jobs that are part of other work, or that nobody waits for."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


Observer = Callable[[str, float], None]
_observer = contextvars.ContextVar[Observer | None]("observer", default=None)


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Instead of a bar, `observer(label, fraction)` is called. By raising, it stops the job."""
    token = _observer.set(observer)
    try:
        with quietly():
            yield
    finally:
        _observer.reset(token)


class Progress:
    """Draws nothing, and imports nothing, until `DELAY_S` has passed."""

    def __init__(self, label: str, total_bytes: int, done: float = 0) -> None:
        """`done` is the fraction that an earlier run did, which says nothing of the rate."""
        self._label, self._total_bytes, self._done = printable(label), total_bytes, done
        self._started = time.monotonic()
        self._is_due, self._observer = not _is_quiet.get(), _observer.get()
        self._display: _Terminal | _Notebook | _Log | None = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._display:
            self._display.close()

    def update(self, fraction: float) -> None:
        if self._observer:
            self._observer(self._label, fraction)
        elapsed = time.monotonic() - self._started
        if self._is_due and elapsed >= DELAY_S:
            self._is_due = False
            self._display = _choose_display(self._label)
        if self._display:
            self._display.show(fraction, _figures(fraction, self._total_bytes, elapsed, self._done))


def _figures(fraction: float, total_bytes: int, elapsed_s: float, done: float) -> str:
    left, gained = "?", max(fraction - done, 0)
    if gained:
        left = str(datetime.timedelta(seconds=round(elapsed_s * (1 - fraction) / gained)))
    rate = format_bytes(gained * total_bytes / elapsed_s)
    return f"{fraction:.0%} of {format_bytes(total_bytes)}, {rate}/s, {left} left"


def is_wanted() -> bool:
    """Whether another program, which draws a bar of its own, should do so."""
    chosen = setting("progress")
    if chosen is False or _is_quiet.get() or sys.stderr is None:
        return False
    return chosen is True or _is_notebook() or sys.stderr.isatty()


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


def _choose_display(label: str) -> _Terminal | _Notebook | _Log | None:
    chosen = setting("progress")
    if chosen is False:
        return None
    if _is_notebook():
        return _Notebook(label)
    if sys.stderr is None:
        return None
    if sys.stderr.isatty():
        return _Terminal(label)
    return _Log(label) if chosen is True else None


class _Terminal:
    def __init__(self, label: str) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[figures]}"),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(label, total=1, figures="")
        self._bar.start()

    def show(self, fraction: float, figures: str) -> None:
        self._bar.update(self._task, completed=fraction, figures=figures, refresh=True)

    def close(self) -> None:
        self._bar.stop()


class _Notebook:
    """Plain HTML, which needs no widget extension."""

    def __init__(self, label: str) -> None:
        from IPython.display import display

        self._label = html.escape(label)
        self._handle: Any = display({"text/plain": label}, raw=True, display_id=True)

    def show(self, fraction: float, figures: str) -> None:
        bar = f'{self._label} <progress value="{fraction:.3f}"></progress> {figures}'
        self._handle.update({"text/html": bar, "text/plain": figures}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/html": "", "text/plain": ""}, raw=True)


class _Log:
    """A line now and then, for a batch job's log."""

    def __init__(self, label: str) -> None:
        self._label, self._due = label, 0.0

    def show(self, fraction: float, figures: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_INTERVAL_S
            print(f"{self._label}: {figures}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """The lines stay in the log."""
