"""Tells an array that has only grown from one that was changed, for a reader that is open.

An append rewrites the metadata, and the last chunks or shards if they had room left. Neither
changes a value within the shape that the reader knows.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import replace

from slabwise.formats.updating import RegionWatch, UpdateLog
from slabwise.formats.zarr.attributes import placement
from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.reading.spec import ArraySpec, chunk_key
from slabwise.geometry.regions import Shape
from slabwise.storage.files import MAX_HEADER_BYTES, Damaged
from slabwise.storage.stores import FolderStore, Store, join

LOG = ".slabwise-updates"


def read_log(store: Store, key: str) -> UpdateLog | None:
    with contextlib.suppress(Damaged, PermissionError):
        if (data := store.read(join(key, LOG), MAX_HEADER_BYTES)) is not None:
            return UpdateLog.decode(data.tobytes())
    return None


class Growth:
    """Knows the array as it was opened, and along which axes it has grown since."""

    def __init__(self, entry: Entry, spec: ArraySpec) -> None:
        self._store, self._key, self._placement = entry.store, entry.key, placement(entry)
        self._shape = spec.shape
        self._edges = spec.shards or spec.chunks
        first = chunk_key(spec.key_prefix, spec.key_separators[0], (0,) * len(spec.shape))
        self._first_key, self.folder = join(entry.key, first), self._folder_number()
        self.regions = RegionWatch()
        self._grown_axes: set[int] = set()

    def __setstate__(self, state: dict[str, object]) -> None:
        """Another machine may give the folder another number."""
        vars(self).update(state, folder=None)

    def _folder_number(self) -> int | None:
        with contextlib.suppress(OSError):
            if isinstance(self._store, FolderStore):
                return os.stat(self._store.locate(self._key)).st_ino
        return None

    def accept(self, entry: Entry) -> bool:
        """Whether this metadata only makes the array longer. Raises if it is another array's."""
        shape = tuple(entry.document.get("shape", ()))
        as_opened = replace(entry, document=entry.document | {"shape": list(self._shape)})
        is_alike = placement(as_opened) == self._placement and len(shape) == len(self._shape)
        if is_alike and shape == self._shape:
            return False
        longer = [now > own for now, own in zip(shape, self._shape) if now != own]
        if not (is_alike and longer == [True] and self._is_same_store()):
            raise OSError(f"{entry.path} was replaced after it was opened; open it again")
        self._note(shape)
        return True

    def _is_same_store(self) -> bool:
        if self.folder not in (None, self._folder_number()):
            return False
        if read_log(self._store, self._key):
            return True
        # A folder that is removed and made again often gets its old number.
        first = self._store.stamp(self._first_key, time.monotonic())
        is_rewritten = first and (not first.written_ns or first.written_ns > self.regions.opened_ns)
        has_room = any(edge > length for edge, length in zip(self._edges, self._shape))
        return not is_rewritten or (has_room and self._store.has_cheap_stamps)

    def _note(self, shape: Shape) -> None:
        self._grown_axes |= {i for i, (a, b) in enumerate(zip(shape, self._shape)) if a > b}

    def explains(self, key: str) -> bool:
        """Whether this file may have changed only because the array has grown."""
        cell = re.findall(r"\d+", key.removeprefix(self._key))
        ends = [(int(i) + 1) * edge for i, edge in zip(cell, self._edges)]
        if ends and self.regions.is_unsettled(ends[0]):
            return True
        with_room = {axis for axis, end in enumerate(ends) if end > self._shape[axis]}
        # An append announces its shape in the log, before it touches any file.
        if with_room and not with_room & self._grown_axes:
            if log := read_log(self._store, self._key):
                self._note(log.shape)
            if entry := read_entry(self._store, self._key):
                self._note(tuple(entry.document.get("shape", ())))
        return bool(with_room & self._grown_axes)

    def has_new_region(self) -> bool:
        """Whether a region was replaced since the last call, which a look at few files can miss."""
        is_worth_asking = self._grown_axes or self._store.has_cheap_stamps
        log = read_log(self._store, self._key) if is_worth_asking else None
        return self.regions.has_new_region(log)
