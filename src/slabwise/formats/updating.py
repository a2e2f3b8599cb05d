"""What a format must provide so that a stored array can be changed in place.

An *update* appends to an array, or replaces a region of it. It is a `Writer` like any other: it
builds its chunks in a draft, and the array changes only in `commit`.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.container import Opened
from slabwise.formats.writer import Writer
from slabwise.geometry.coverage import common, joined, whole_box, within
from slabwise.geometry.grids import cell_box, cells_in, regular_grid
from slabwise.geometry.regions import Box, Shape, crop, region_of, resized
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.concatenate import concatenate
from slabwise.graph.nodes.sources import blank
from slabwise.storage.locks import taking_turns, write_lock
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.staging import naming_failures

_MOST_BOXES = 256
_LOG_VERSION = 1


class UpdateLog(NamedTuple):
    """What the updates of an array have written, which its chunks alone do not tell.

    A store leaves out a chunk of zeros, so a dark frame looks like one that is yet to come. The log
    is only a hint for followers and for arrays that are open, and no value depends on it.
    """

    shape: Shape
    """The array's, once the latest update has ended."""
    begun_ns: int
    """When the log was begun, which tells an array from one that has taken its place."""
    boxes: tuple[Box, ...] = ()
    """Parts that are known to be written."""
    replaced_ns: int = 0
    """When a region was last replaced."""
    rewritten_ns: int = 0
    """When a region was last replaced that had been written before."""
    axis: int = 0
    """The axis that was last appended to."""

    @classmethod
    def begin(cls, shape: Shape, is_written: bool, axis: int = 0) -> UpdateLog:
        return cls(shape, time.time_ns(), (whole_box(shape),) if is_written else (), axis=axis)

    def after(self, box: Box, shape: Shape, appends: bool) -> UpdateLog:
        """The log once `box` is written. After an append, the whole array counts as written."""
        if appends:
            axis = next((i for i, part in enumerate(box) if part.start), self.axis)
            return self._replace(shape=shape, boxes=(whole_box(shape),), axis=axis)
        now, is_again = time.time_ns(), any(common(box, own) for own in self.boxes)
        return self._replace(
            shape=shape,
            boxes=tuple(joined(self.boxes, box, _MOST_BOXES)),
            replaced_ns=now,
            rewritten_ns=now if is_again else self.rewritten_ns,
        )

    def encode(self) -> bytes:
        boxes = [[(part.start, part.stop) for part in box] for box in self.boxes]
        return json.dumps({"version": _LOG_VERSION, **self._asdict(), "boxes": boxes}).encode()

    @classmethod
    def decode(cls, data: Any) -> UpdateLog | None:
        """None for a log that is missing, damaged, or of a later version."""
        with contextlib.suppress(TypeError, ValueError, KeyError):
            if (fields := json.loads(data))["version"] == _LOG_VERSION:
                boxes = (tuple(slice(int(a), int(b)) for a, b in box) for box in fields["boxes"])
                numbers = {name: int(fields[name]) for name in {*cls._fields} - {"shape", "boxes"}}
                return cls(tuple(map(int, fields["shape"])), boxes=tuple(boxes), **numbers)
        return None


class RegionWatch:
    """Tells an open reader, from its array's log, when a region has been replaced."""

    def __init__(self) -> None:
        self.opened_ns = time.time_ns()
        self.settled: int | None = None
        """For a follower, how many frames it reads. The others may still be written."""
        self._seen: tuple[int, int] | None = None

    def is_unsettled(self, stop: int) -> bool:
        """Whether a chunk or a file whose frames end at `stop` may still be written to."""
        return self.settled is not None and stop > self.settled

    def has_new_region(self, log: UpdateLog | None) -> bool:
        """Whether one was replaced since the last call. A follower expects gaps to be filled."""
        seen, now = self._seen, (log.replaced_ns, log.rewritten_ns) if log else (0, 0)
        self._seen, which = now, 0 if self.settled is None else 1
        # Another machine's clock may be behind, so ours counts only for the first call.
        return now[which] > self.opened_ns if seen is None else now[which] != seen[which]


class Updatable(ABC):
    """The place of an array that can be appended to, or have a region replaced."""

    path: str
    locked_path: str
    """The file or folder whose write lock a save to this place takes."""
    is_pyramid = False
    """It is known after `open`."""

    @abstractmethod
    def open(self) -> Opened | None:
        """The array as it is now, or None if there is none yet."""

    @abstractmethod
    def update(self, box: Box, shape: Shape) -> Update:
        """Writes `box` of the array that `open` gave, which then has `shape`."""


class Update(Writer):
    """Writes one box of a stored array. Its boxes count from the first chunk that the box touches.

    An append runs under the write lock, which its caller holds. Regions are computed side by side
    without one, and take turns to commit.
    """

    def __init__(self, place: Updatable, box: Box, old: Shape, shape: Shape, chunks: Shape) -> None:
        """`old` is the array's shape before the update."""
        self.path, self._locked_path, self.chunks = place.path, place.locked_path, chunks
        self._box, self._old_shape, self._shape = box, old, shape
        self._grid = regular_grid(shape, chunks)
        self._padded_box = tuple(slice(b.start // e * e, b.stop) for b, e in zip(box, chunks))
        self._whole_chunks = tuple(
            slice(-(-b.start // e) * e, n if b.stop == n else b.stop // e * e)
            for b, e, n in zip(box, chunks, shape)
        )
        self._cleanup = contextlib.ExitStack()

    @property
    def appends(self) -> bool:
        return self._shape != self._old_shape

    def padded(self, node: Node) -> Node:
        """The box's values, after zeros that reach back to the start of their first chunk."""
        for axis, part in enumerate(within(self._box, self._padded_box)):
            node = concatenate(
                [blank(resized(node.shape, axis, part.start), node.dtype), node], axis
            )
        return node

    def begin(self) -> None:
        with naming_failures(self.path):
            self._draft = ScratchFolder(os.path.dirname(self._locked_path), is_hidden=True)
            self._cleanup.callback(self._draft.remove)
            self._held = self._cleanup.enter_context(_Held(os.path.join(self._draft, "held")))

    def write(self, box: Box, values: Values, run: Run) -> None:
        corner = [part.start for part in self._padded_box]
        box = tuple(slice(part.start + i, part.stop + i) for part, i in zip(box, corner))
        if (whole := common(box, self._whole_chunks)) is not None:
            self._write_chunks(whole, crop(values, within(whole, box)), run)
        for cell in cells_in(self._grid, region_of(box)) if whole != box else ():
            part = common(cell_box(self._grid, cell), self._box)
            if part and not common(part, self._whole_chunks):
                run.check()
                self._write_part(part, crop(values, within(part, box)))

    @abstractmethod
    def _write_chunks(self, box: Box, values: Values, run: Run) -> None:
        """Takes whole chunks, in the array's own coordinates."""

    def _write_part(self, box: Box, values: Values) -> None:
        """Takes a part of one chunk. Another job may change the rest of it until we commit."""
        self._hold(box, values)

    def _hold(self, box: Box, data: Any) -> None:
        with naming_failures(self.path):
            self._held.put(box, data)

    def _take_turn(self) -> None:
        """Waits for the other updates, and keeps them out until `abort`."""
        self._cleanup.enter_context(taking_turns(self._locked_path))
        self._cleanup.enter_context(write_lock(self._locked_path))

    def _changed_meanwhile(self) -> OSError:
        return OSError(f"{self.path} was resized or replaced during the save; try again")

    def abort(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._cleanup.close()


class _Held:
    """Pieces of an update that wait in its draft, which only this user can read."""

    def __init__(self, path: str) -> None:
        self._path, self._count, self._lock = path, 0, threading.Lock()
        self._files = contextlib.ExitStack()

    def __enter__(self) -> _Held:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    def put(self, box: Box, data: Any) -> None:
        data = np.ascontiguousarray(data) if isinstance(data, np.ndarray) and data.ndim else data
        with self._lock:
            if not self._count:
                self._file = self._files.enter_context(open(self._path, "w+b"))  # noqa: SIM115
            pickle.dump((box, data), self._file, pickle.HIGHEST_PROTOCOL)
            self._count += 1

    @property
    def size_bytes(self) -> int:
        return self._file.seek(0, os.SEEK_END) if self._count else 0

    def __iter__(self) -> Iterator[tuple[Box, Any]]:
        if self._count:
            self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))
