"""Appends to a local Zarr array or OME-Zarr image, or replaces a region of one.

Each file that the update touches is built anew in the draft, from the new values and from what the
old file holds beside them. When all are complete, on every level of a pyramid, they are renamed
into the store. An append's new shape is written last, so until then no reader sees its frames.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from slabwise.formats.container import Opened
from slabwise.formats.metadata.documents import encode_json
from slabwise.formats.updating import Updatable, Update, UpdateLog
from slabwise.formats.writer import PyramidLevel
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.attributes import placement
from slabwise.formats.zarr.consolidated import renew_summaries
from slabwise.formats.zarr.documents import Entry, keys_above, read_entry
from slabwise.formats.zarr.reading.growth import LOG, read_log
from slabwise.formats.zarr.reading.opening import level_entry, open_array
from slabwise.formats.zarr.reading.reader import ZarrReader
from slabwise.formats.zarr.writing import labels
from slabwise.formats.zarr.writing.chunk_files import ChunkFiles
from slabwise.formats.zarr.writing.display import FirstLimits
from slabwise.formats.zarr.writing.progress import is_saved_whole
from slabwise.formats.zarr.writing.staged_writes import StagedWrite
from slabwise.formats.zarr.writing.stored_layout import stored_layout
from slabwise.formats.zarr.writing.target import Target
from slabwise.geometry.coverage import common, whole_box, within
from slabwise.geometry.grids import cell_box, cell_region, cells_in
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Box, Shape, crop, region_of
from slabwise.graph.node import Run, Values
from slabwise.graph.nodes.binning import Binned
from slabwise.graph.nodes.sources import Source
from slabwise.graph.nodes.view import part_of
from slabwise.runtime.buffers import contiguous, item_bytes
from slabwise.storage.files import Bytes
from slabwise.storage.staging import flush, naming_failures, naming_late_failures, rename
from slabwise.storage.stamps import Stamp
from slabwise.storage.stores import Store, join

_NEW_DOCUMENT, _FIRST_LOG = "document", "first-log"
"""Files in the draft: the metadata with the new shape, and a log for an array that has none."""


class ZarrPlace(Updatable):
    """An array or a multiscale image in a local folder."""

    def __init__(self, target: Target) -> None:
        self.store, self.key = target.store, target.key
        self.path = self.locked_path = target.path

    def open(self) -> Opened | None:
        if (entry := read_entry(self.store, self.key)) is None:
            return None
        if not (entry.is_array or ome.is_image(entry)):
            raise ValueError(f"{self.path} is a group; give {spelled('target key')} in it")
        self.entry, self._first = entry, level_entry(entry, 0)
        self.is_pyramid = not entry.is_array
        reader, self.meta = open_array(self._first)
        return reader, self.meta

    def update(self, box: Box, shape: Shape) -> Update:
        return _ZarrUpdate(self, self._first, box, shape)


class _LevelUpdate(Update):
    """Builds the new files of one array, and then puts them in place."""

    def __init__(self, place: ZarrPlace, entry: Entry, box: Box, shape: Shape) -> None:
        old = open_array(entry)[0]
        if not isinstance(old, ZarrReader):
            raise ValueError(
                f"{entry.path} has an unusual grid of chunks, and cannot be changed in place; "
                "save a copy of it, and change that"
            )
        super().__init__(place, box, old.shape, shape, old.chunks)
        self._entry, self._old = entry, old
        self._layout = stored_layout(entry, old.spec, shape)
        self.encoding_bytes = 4 * math.prod(self.chunks) * item_bytes(old.dtype)
        self.has_turn = self.appends
        """Whether no other update can change the old files any more."""

    def stored_bytes(self, chunk: Values) -> int:
        encoding = self._layout.encoding
        padded = np.full(self.chunks, encoding.fill_value, encoding.dtype)
        padded[whole_box(chunk.shape)] = chunk
        return 0 if encoding.is_empty(padded) else sum(map(len, encoding.encode(padded)))

    def describe(self) -> str:
        shards = f" in shards of {self._layout.shards}" if self._layout.shards else ""
        return f"into {self.path}, which has chunks of {self.chunks}{shards}"

    def begin(self) -> None:
        super().begin()
        self._staged = StagedWrite(self._draft.path)
        self._files = ChunkFiles(self._layout, self._staged, "")

    def _write_chunks(self, box: Box, values: Values, run: Run) -> None:
        self._files.write(box, values, run)

    def _write_part(self, box: Box, values: Values) -> None:
        if not self.has_turn:
            self._hold(box, values)
            return
        (cell,), encoding = cells_in(self._grid, region_of(box)), self._layout.encoding
        place, chunk = cell_box(self._grid, cell), np.full(self.chunks, encoding.fill_value)
        # Beyond its shape, an old chunk may hold the frames of an append that was killed.
        kept = common(place, whole_box(self._old_shape))
        if kept and (old := self._old.read(cell)) is not None:
            chunk[within(kept, place)] = crop(old, within(kept, place))
        chunk[within(box, place)] = values
        chunk = contiguous(chunk, encoding.dtype)
        self._files.write_many({cell: [] if encoding.is_empty(chunk) else encoding.encode(chunk)})

    def _touched_files(self) -> Iterator[Shape]:
        return cells_in(self._layout.file_grid, region_of(self._box))

    def commit(self) -> None:
        """Completes the draft with the old values that share its files."""
        for box, values in self._held:
            self._write_part(box, values)
        new = tuple(
            range(part.start // edge, -(-part.stop // edge))
            for part, edge in zip(self._box, self.chunks)
        )
        for file in self._touched_files() if self._layout.shards else ():
            for cell in cells_in(self._grid, cell_region(self._layout.file_grid, file)):
                if not all(map(range.__contains__, new, cell)):
                    data = self._old.encoded(cell)
                    self._files.write_many({cell: [] if data is None else [data]})

    def written(self) -> Source:
        """The array as it is going to be, after `commit`."""
        keys = {self._layout.key(file) for file in self._touched_files()}
        store = _Patched(self._entry, self._staged.draft, keys)
        return Source(ZarrReader(replace(self._new_entry(), store=store)))

    def _new_entry(self) -> Entry:
        return replace(self._entry, document=self._entry.document | {"shape": list(self._shape)})

    def stage_documents(self, appends: bool) -> None:
        """Writes what else the update needs, so that a full disk stops it before any change.

        `appends` is said of the whole update: a coarser level may keep its shape in an append.
        """
        entry, draft = self._new_entry(), self._staged.draft
        if self.appends:
            attrs = {"attributes": entry.attrs} if entry.zarr_format == 3 else {}
            draft.put(_NEW_DOCUMENT, encode_json(entry.document | attrs, self.path))
        if (log := read_log(entry.store, entry.key)) is None:
            is_written = not appends and is_saved_whole(self._entry, self._old)
            log = UpdateLog.begin(self._old_shape, is_written)
            if not appends:
                draft.put(_FIRST_LOG, log.encode())
        draft.put(LOG, log.after(self._box, self._shape, appends).encode())
        for key in map(self._layout.key, self._touched_files()):
            new, old = self._staged.path_of(key), self._stored_path(key)
            # The old values are about to go, so their copies must outlast a power cut.
            if os.path.exists(old) and os.path.exists(new):
                flush(new)

    def _stored_path(self, key: str) -> str:
        return self._entry.store.locate(join(self._entry.key, key))

    def put_files_and_log(self, appends: bool) -> None:
        log = self._stored_path(LOG)
        if appends:
            # An open array must hear of an append before it meets a file that has changed.
            rename(self._staged.path_of(LOG), log)
            self._put_files()
            return
        # A follower must find a log before any new file, or it would judge by the values.
        if os.path.exists(first := self._staged.path_of(_FIRST_LOG)):
            rename(first, log)
        self._put_files()
        rename(self._staged.path_of(LOG), log)

    def _put_files(self) -> None:
        """A folder that the store lacks is moved whole, which is much faster than making it."""
        moved = None
        for key in map(self._layout.key, self._touched_files()):
            if moved and key.startswith(f"{moved}/"):
                continue
            if os.path.exists(self._staged.path_of(key)):
                above = itertools.accumulate(key.split("/")[:-1], join)
                moved = next((k for k in above if not os.path.isdir(self._stored_path(k))), key)
                rename(self._staged.path_of(moved), self._stored_path(moved))
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(self._stored_path(key))

    def put_document(self) -> None:
        if self.appends:
            entry = self._entry
            rename(self._staged.path_of(_NEW_DOCUMENT), entry.store.locate(entry.document_key))

    def reopen(self) -> Opened:
        entry = read_entry(self._entry.store, self._entry.key)
        assert entry
        return open_array(entry)


class _ZarrUpdate(_LevelUpdate):
    """The update of the first level, which also leads those of the coarser ones."""

    def __init__(self, place: ZarrPlace, entry: Entry, box: Box, shape: Shape) -> None:
        super().__init__(place, entry, box, shape)
        self._place, self._levels = place, list[_LevelUpdate]([self])
        self._image = None if place.entry.is_array else place.entry
        self._factors = _factors(self._image, shape, self._old_shape) if self._image else []
        self._limits = FirstLimits.of(self._image, place.meta, box, self._old.dtype)

    def write(self, box: Box, values: Values, run: Run) -> None:
        super().write(box, values, run)
        if self._limits:
            self._limits.see(within(self._box, self._padded_box), box, values)

    def pyramid_levels(self) -> Iterator[PyramidLevel]:
        self._take_turn()
        now = read_entry(self._entry.store, self._entry.key)
        if now is None or placement(now) != placement(self._entry):
            raise self._changed_meanwhile()
        self._entry, self.has_turn = now, True
        super().commit()
        is_discrete = self._place.meta.kind == "labels" or self._old.dtype.kind == "b"
        for number, (factors, shape) in enumerate(self._factors, 1):
            assert self._image
            below = self._levels[-1]
            parts = (slice(b.start // f, -(-b.stop // f)) for b, f in zip(below._box, factors))
            if (box := common(tuple(parts), whole_box(shape))) is None:
                return
            level = _LevelUpdate(self._place, level_entry(self._image, number), box, shape)
            level.has_turn = True
            self._cleanup.callback(level.abort)
            self._levels.append(level)
            node = Binned(below.written(), factors, shape, "mode" if is_discrete else "mean")
            yield PyramidLevel(level.padded(part_of(node, box)), level, f"level {number}")

    def commit(self) -> None:
        with naming_failures(self.path):
            for level in self._levels:
                level.stage_documents(self.appends)
        with _naming_partial_failures(self.path, self.appends):
            for level in self._levels:
                level.put_files_and_log(self.appends)
            # Once the first level shows the new frames, all the others have them.
            for level in reversed(self._levels):
                level.put_document()
        with naming_late_failures(self.path):
            has_limits = self._limits and self._limits.store()
            if self.appends or has_limits:
                renew_summaries(self._entry.store, keys_above(self._entry.key))
            if self.appends and not self._image:
                self._warn_of_coordinate()

    def _warn_of_coordinate(self) -> None:
        """xarray opens a group only if its arrays agree on the length of each dimension."""
        store, (group, _, own) = self._entry.store, self._entry.key.rpartition("/")
        for name, old, new in zip(self._place.meta.names or (), self._old_shape, self._shape):
            if own and name and name != own and old != new:
                entry = read_entry(store, join(group, name))
                if entry and entry.is_array and entry.document.get("shape") == [old]:
                    warn(
                        f"{self.path} is now longer than its coordinate {entry.path}; append to "
                        f"that first, and to each array along {name!r}, so that the group opens"
                    )


def _naming_partial_failures(path: str, appends: bool) -> contextlib.AbstractContextManager[None]:
    if appends:
        return naming_failures(path)
    return naming_failures(path, "a part of the region may be replaced, so repeat the call")


def _factors(image: Entry, shape: Shape, old: Shape) -> list[tuple[Shape, Shape]]:
    """For each coarser level, how much it shrinks the one below, and its shape after the update."""
    grows, found = [now != was for now, was in zip(shape, old)], []
    for below, level in itertools.pairwise(labels.levels_of(image)):
        factors = level.factors
        # A killed append can leave the coarser levels longer than the first.
        sizes = zip(below.shape, factors, level.shape, grows)
        if not all(n // f <= own <= -(-n // f) or (g and own > n // f) for n, f, own, g in sizes):
            raise ValueError(
                f"the levels of {image.path} do not shrink by whole factors, so they cannot be "
                "kept up to date; save a copy of it, and change that"
            )
        sizes = zip(shape, factors, level.shape, grows)
        found.append((factors, shape := tuple(-(-n // f) if g else own for n, f, own, g in sizes)))
    return found


class _Patched(Store):
    """A store in which some files of one array are those of a draft."""

    def __init__(self, entry: Entry, draft: Store, keys: set[str]) -> None:
        super().__init__(entry.store.path)
        self._store, self._start, self._draft = entry.store, join(entry.key, ""), draft
        self._keys = keys

    def _find(self, key: str) -> tuple[Store, str]:
        own = key.removeprefix(self._start)
        return (self._draft, own) if own in self._keys else (self._store, key)

    def read_stamped(self, key: str, limit: int, start: int | None) -> tuple[Bytes, Stamp] | None:
        store, key = self._find(key)
        return store.read_stamped(key, limit, start)

    def stamp(self, key: str, since: float = 0) -> Stamp | None:
        store, key = self._find(key)
        return store.stamp(key, since)

    def folders(self, key: str) -> list[str]:
        return self._store.folders(key)

    def usage(self, key: str) -> None:
        return None

    def guarded_path(self, key: str) -> str:
        return self._store.guarded_path(key)
