"""Hands out the frames of a movie while it is being recorded."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any

from slabwise.array.core import Array
from slabwise.array.wrapping import from_reader
from slabwise.formats.following.arrivals import Arrivals
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.geometry.tuning import tuning
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.storage.locations import PathLike, StorageOptions

_FIRST_PAUSE_S = 0.002


def follow(
    source: PathLike,
    key: str | int | None = None,
    *,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
) -> Iterator[Array]:
    """Yields each frame of the first axis as a lazy array, from the first on, once it is whole.

    The source is a Zarr or OME-Zarr store, an HDF5 file that `record` or a writer in SWMR mode is
    adding to, or a folder or a glob in which a TIFF file arrives for each frame. It need not exist
    yet. The loop ends after `timeout` seconds without a new frame, and never if that is None.

    >>> import numpy as np, slabwise as sw
    >>> _ = sw.asarray(np.ones((2, 3, 3)), axes="tyx").save("followed.zarr", append="t")
    >>> [float(frame.sum()) for frame in sw.follow("followed.zarr", timeout=0)]
    [9.0, 9.0]
    """
    if not (timeout is None or (isinstance(timeout, numbers.Real) and timeout >= 0)):
        raise ValueError(f"timeout must be None, or a number of seconds from 0 up, not {timeout!r}")
    return _frames(Arrivals(source, key, storage_options), math.inf if timeout is None else timeout)


def _frames(arrivals: Arrivals, timeout: float) -> Iterator[Array]:
    done = 0
    while wait_for_more(arrivals, timeout):
        for number in range(done, done := arrivals.count):
            opened, index = arrivals.frame(number)
            array = Array(from_reader(*opened))
            yield array if index is None else array[index]
    arrivals.warn_of_rest()


def wait_for_more(arrivals: Arrivals, timeout: float) -> bool:
    """Returns whether more frames have become whole, which it waits `timeout` seconds for."""
    known, deadline, pause_s = arrivals.count, time.monotonic() + timeout, _FIRST_PAUSE_S
    while True:
        arrivals.look(is_last := time.monotonic() >= deadline)
        if arrivals.count > known or (is_last and not arrivals.is_settling):
            return arrivals.count > known
        time.sleep(pause_s := min(2 * pause_s, tuning.follow_pause_s))


class LiveMovie:
    """All the frames of a source that are whole so far, for a viewer whose slider grows."""

    array: Array
    """It is replaced by a longer one as frames arrive, once `watch` has been called."""

    def __init__(self, arrivals: Arrivals, level: int, stated: dict[str, Any]) -> None:
        """`arrivals` has a frame already. `stated` are arguments of `with_meta`."""
        self._arrivals, self._level, self._stated = arrivals, level, stated
        self._looks, self._is_closed = Prefetcher(), False
        self.error: Exception | None = None
        """What has ended the watching."""
        self._reopen()

    def _reopen(self) -> None:
        array = Array(from_reader(*self._arrivals.all_frames(self._level)))[: self._arrivals.count]
        array = array.with_meta(**self._stated)
        first, *others = array.axes or [None] * array.ndim
        is_time = first is None and "t" not in map(usual_name, others)
        self.array = array.with_meta(axes=["t", *others]) if is_time else array

    def watch(self, on_change: Callable[[], None] = lambda: None) -> None:
        """Looks for frames in the background. `on_change` is called there."""

        def look() -> None:
            try:
                self._arrivals.look()
                if self._arrivals.count > len(self.array):
                    self._reopen()
                    on_change()
            except Exception as error:
                self.error = error
                on_change()
            if not (self._is_closed or self.error):
                self._looks.add(self, [Request(None, look, tuning.live_view_pause_s)])

        self._looks.add(self, [Request(None, look)])

    def close(self) -> None:
        self._is_closed = True
