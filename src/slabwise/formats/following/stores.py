"""The whole frames of a Zarr array or an HDF5 dataset that is still being written.

Our own writers say what they have written, in their `UpdateLog`. Others may enlarge the array
first, and leave out chunks of zeros, so their frames are judged by their values:

- A frame with values in each of its chunks, up to its far edges, is whole.
- Frames are taken to be written in order. So once a frame has any values, the earlier ones are
  whole, however dark they are. A block of frames is written in any order, so this holds only after
  a moment.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import time
from typing import Any

import numpy as np

from slabwise.formats.container import Opened
from slabwise.formats.hdf5 import attributes
from slabwise.formats.hdf5.reader import Hdf5Reader
from slabwise.formats.paths import Key, open_path
from slabwise.formats.updating import UpdateLog
from slabwise.formats.zarr.documents import read_entry
from slabwise.formats.zarr.reading.growth import read_log
from slabwise.formats.zarr.reading.reader import ZarrReader
from slabwise.formats.zarr.writing.progress import is_saved_whole, stored_length
from slabwise.geometry.coverage import uncovered, whole_box, within
from slabwise.geometry.grids import cell_box, cells_in
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape, crop, region_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Values
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import contiguous, is_all
from slabwise.storage.locations import StorageOptions

_Growing = ZarrReader | Hdf5Reader
_FRAMES_PER_LOOK = 4
"""So few that the chunks which a look has decoded are still cached when they are wanted."""


class CannotFollow(TypeError):
    """The source is of a kind that does not grow."""


class _Filled(enum.Enum):
    NOTHING = enum.auto()
    SOME_CHUNKS = enum.auto()
    EACH_CHUNK = enum.auto()
    TO_THE_EDGES = enum.auto()


class StoredFrames:
    """Counts the whole frames of one array, which it opens anew at each `look`."""

    def __init__(self, source: str, key: Key, options: StorageOptions) -> None:
        self._source, self._key, self._options = source, key, options
        self.count = 0
        self._opened: tuple[_Growing, Meta] | None = None
        self._log: UpdateLog | None = None
        self._checked_shape: Shape | None = None
        self._promised: tuple[int, float] | None = None
        """How many frames are going to count as whole, and from when."""

    def look(self, is_last: bool) -> None:
        reader, log = self._reopen()
        if self.count == (length := reader.shape[0]):
            return
        if log is None and self._checked_shape != reader.shape:
            self._checked_shape = reader.shape
            log = UpdateLog.begin(reader.shape, True) if _is_saved_whole(reader) else None
        if log:
            left = uncovered((slice(self.count, length), *whole_box(reader.shape[1:])), log.boxes)
            self.count = min((box[0].start for box in left), default=length)
            # Jobs fill their regions in any order, and a part of a frame may look like all of it.
            if log.shape[0] >= length:
                return
        if sys.platform == "win32" and isinstance(reader, ZarrReader) and reader.concurrency == 1:
            warn(
                f"on Windows, following {reader.name} can make its writer fail, since a file that "
                "is being read cannot be replaced; sw.record tries again, and zarr does not"
            )
        count = self.count
        self._count_earlier_frames(reader, is_last)
        for number in range(self.count, min(self.count + _FRAMES_PER_LOOK, length)):
            if _filled(reader, number) is not _Filled.TO_THE_EDGES:
                break
            self.count += 1
        # Our first region may have come in the middle of this look.
        if log is None and _log_of(reader):
            self.count, self._promised = count, None

    def _reopen(self) -> tuple[_Growing, UpdateLog | None]:
        reader, meta = open_path(self._source, self._key, 0, self._options)
        if not (isinstance(reader, _Growing) and reader.shape):
            raise CannotFollow(
                f"{reader.name} cannot be followed; only a Zarr array or an HDF5 dataset with axes "
                "can, or a folder of TIFF files"
            )
        if (log := _log_of(reader)) and log.axis:
            raise CannotFollow(
                f"{reader.name} cannot be followed, since it grows along "
                f"{meta.axes[log.axis].name or f'axis {log.axis}'}, which is not its first axis"
            )
        if self.count and not self._is_continued(reader, log):
            raise OSError(f"{reader.name} was replaced while it was being followed")
        self._opened, self._log = (reader, meta), log
        return reader, log

    def _is_continued(self, new: _Growing, log: UpdateLog | None) -> bool:
        assert self._opened
        old = self._opened[0]
        if (old.shape[1:], old.dtype) != (new.shape[1:], new.dtype) or new.shape[0] < self.count:
            return False
        if self._log:
            return log is not None and log.begun_ns == self._log.begun_ns
        return old.stored_identity == new.stored_identity

    def _count_earlier_frames(self, reader: _Growing, is_last: bool) -> None:
        now = time.monotonic()
        if self._promised and now >= self._promised[1]:
            self.count, self._promised = max(self.count, self._promised[0]), None
        if self._promised and not is_last:
            return
        for number in reversed(range(self.count, _stored_length(reader))):
            if (filled := _filled(reader, number)) is not _Filled.NOTHING:
                count = number if filled is _Filled.SOME_CHUNKS else number + 1
                if is_last:
                    self.count = count
                elif count > self.count:
                    self._promised = count, now + tuning.follow_settling_s
                return

    def frame(self, number: int) -> tuple[Opened, int]:
        return self.all_frames(0), number

    def all_frames(self, level: int) -> Opened:
        assert self._opened
        opened = open_path(self._source, self._key, level, self._options) if level else self._opened
        if isinstance(opened[0], _Growing):
            opened[0].settle(self.count)
        return opened

    def warn_of_rest(self) -> None:
        if self._opened is None:
            return
        reader = self._opened[0]
        later = reversed(range(self.count, _stored_length(reader)))
        if any(_filled(reader, number) is not _Filled.NOTHING for number in later):
            warn(
                f"{reader.name} is left out from frame {self.count} on, which is partly or wholly "
                "empty, and so may not be written yet; if it is, read it with sw.open"
            )


def _log_of(reader: _Growing) -> UpdateLog | None:
    log = read_log(reader.store, reader.key) if isinstance(reader, ZarrReader) else reader.log
    fits = log and (log.shape[1:] == reader.shape[1:] or 0 < log.axis < len(reader.shape))
    return log if fits else None


def _is_saved_whole(reader: _Growing) -> bool:
    if isinstance(reader, Hdf5Reader):
        return reader.with_dataset(attributes.is_saved_whole)
    entry = read_entry(reader.store, reader.key)
    return bool(entry and is_saved_whole(entry, reader))


def _stored_length(reader: _Growing) -> int:
    """No frame from this one on has a chunk."""
    if isinstance(reader, ZarrReader):
        return stored_length(reader)

    def length(dataset: Any) -> int:
        if not (dataset.chunks and (count := dataset.id.get_num_chunks())):
            return 0
        return int(dataset.id.get_chunk_info(count - 1).chunk_offset[0] + dataset.chunks[0])

    return min(reader.with_dataset(length), reader.shape[0])


def _filled(reader: Reader, number: int) -> _Filled:
    frame = (slice(number, number + 1), *whole_box(reader.shape[1:]))
    found, far_edges = set(), set(range(1, len(frame)))
    for cell in cells_in(reader.grid, region_of(frame)):
        box, values = cell_box(reader.grid, cell), None
        # A file that is still being written seems damaged.
        with contextlib.suppress(OSError):
            values = reader.cached(cell, keep=True)
        if values is None:
            found.add(False)
            continue
        values = crop(values, within((frame[0], *box[1:]), box))
        is_empty = _is_fill(values, reader)
        # A chunk of one frame was written for that frame, even if it is dark.
        found.add(not is_empty or reader.chunks[0] == 1)
        for axis in [axis for axis in far_edges if box[axis].stop == frame[axis].stop]:
            if not _is_fill(values.take([-1], axis), reader):
                far_edges.remove(axis)
    if found != {True}:
        return _Filled.SOME_CHUNKS if True in found else _Filled.NOTHING
    return _Filled.EACH_CHUNK if far_edges else _Filled.TO_THE_EDGES


def _is_fill(values: Values, reader: Reader) -> bool:
    fill = np.asarray(reader.fill_value, reader.dtype)
    if reader.dtype.hasobject:
        return bool((values == fill).all())
    return is_all(contiguous(values, reader.dtype).reshape(-1), fill)
