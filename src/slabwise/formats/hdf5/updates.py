"""Appends to a dataset of an HDF5 file, or replaces a region of one.

The chunks are encoded into the draft, and copied into the file when all are there. An append is one
`Edit`. A region is several, since an edit holds the old bytes that it replaces in memory.
"""

from __future__ import annotations

import errno
import math
import os
import shutil
from typing import Any

import numpy as np

from slabwise.formats.container import Opened
from slabwise.formats.hdf5.attributes import is_saved_whole, read_log, write_log
from slabwise.formats.hdf5.editing import Edit
from slabwise.formats.hdf5.filters import DEFLATE, SHUFFLE, encoded_chunk
from slabwise.formats.hdf5.links import follow
from slabwise.formats.hdf5.reader import Hdf5Reader, open_file, reading
from slabwise.formats.hdf5.writer import DEFAULT_KEY, padded_chunk
from slabwise.formats.updating import Updatable, Update, UpdateLog
from slabwise.geometry.grids import cell_box, overlaps
from slabwise.geometry.regions import Box, Shape, crop, region_of
from slabwise.graph.node import Run, Values
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.counters import count
from slabwise.storage.files import File
from slabwise.storage.locks import between_updates
from slabwise.storage.staging import naming_failures

_MOST_HELD_BYTES = 2**23


class Hdf5Place(Updatable):
    """A dataset of a local HDF5 file."""

    def __init__(self, path: str, key: str) -> None:
        self.locked_path, self.key = path, key
        self.path = f"{path}/{key or DEFAULT_KEY}"

    def open(self) -> Opened | None:
        """Without a key, it is the file's only dataset, or else the one with our usual key."""
        return between_updates(self.locked_path, self._open)

    def _open(self) -> Opened | None:
        import h5py

        if not (os.path.isfile(self.locked_path) and h5py.is_hdf5(self.locked_path)):
            return None
        with reading(file := File(self.locked_path)) as root:
            key = self.key or (DEFAULT_KEY if DEFAULT_KEY in root or not len(root) else "")
            if key and follow(root, key, file.name) is None:
                return None
        reader, meta = open_file(file, key, 0)
        assert isinstance(reader, Hdf5Reader)
        self.reader, self.path = reader, reader.name
        return reader, meta

    def update(self, box: Box, shape: Shape) -> Update:
        return _Hdf5Update(self, box, shape)


class _Hdf5Update(Update):
    def __init__(self, place: Hdf5Place, box: Box, shape: Shape) -> None:
        reader = self._reader = place.reader
        super().__init__(place, box, reader.shape, shape, reader.chunks)
        self.encoding_bytes = 3 * math.prod(self.chunks) * item_bytes(reader.dtype)
        self.copies = 2
        self._dtype = reader.with_dataset(self._checked_dtype)
        shuffling = [SHUFFLE] if reader.dtype.itemsize > 1 else []
        self._compresses = reader.filters == (*shuffling, DEFLATE)
        self._is_direct = self._compresses or reader.filters == ()

    def _checked_dtype(self, dataset: Any) -> Any:
        remedy = "copy it with sw.open(...).save(...), and change the copy"
        if dataset.is_virtual or len(self._reader.paths) > 1 or dataset.dtype.shape:
            raise ValueError(f"{self.path} is not a plain dataset of its file; {remedy}")
        if any(most is not None and most < n for most, n in zip(dataset.maxshape, self._shape)):
            raise ValueError(
                f"{self.path} cannot grow to {self._shape}, since its maxshape is "
                f"{dataset.maxshape}; {remedy}"
            )
        return dataset.dtype

    def _encoded(self, values: Values) -> bytes:
        fill = np.asarray(self._reader.fill_value, self._dtype)
        return bytes(encoded_chunk(padded_chunk(values, self.chunks, fill), self._compresses))

    def _in_stored_type(self, values: Values) -> Any:
        if values.dtype.kind == "c" and self._dtype.names:
            # MATLAB keeps a complex number in two fields. A cast would give both the real part.
            return values.view(self._dtype)
        # Only a copy gets the dtype's metadata, by which h5py knows how to store dates.
        return values.astype(self._dtype)

    def stored_bytes(self, chunk: Values) -> int:
        return len(self._encoded(chunk)) if self._is_direct else chunk.nbytes

    def describe(self) -> str:
        return f"into {self.path}, which has chunks of {self.chunks}"

    def _write_chunks(self, box: Box, values: Values, run: Run) -> None:
        for cell, in_box, _ in overlaps(self._grid, region_of(box)):
            run.check()
            chunk = crop(values, in_box)
            self._hold(
                cell_box(self._grid, cell), self._encoded(chunk) if self._is_direct else chunk
            )

    def commit(self) -> None:
        self._take_turn()
        # Running out of room between two edits would leave a part of the region replaced.
        disk = shutil.disk_usage(self._draft.path)
        if not self.appends and disk.total and disk.free < self._held.size_bytes:
            with naming_failures(self.path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        pieces, is_done = iter(self._held), False
        while not is_done:
            with Edit() as edit:
                edit.start(self._locked_path, self.path, is_new=False)
                dataset = edit.root.get(self._reader.key)
                if not self._reader.is_as_opened(dataset):
                    raise self._changed_meanwhile()
                with naming_failures(self.path):
                    log = read_log(dataset) or UpdateLog.begin(
                        dataset.shape, is_saved_whole(dataset)
                    )
                    if self.appends:
                        dataset.resize(self._shape)
                    if is_done := self._copy(pieces, dataset, edit):
                        log = log.after(self._box, self._shape, self.appends)
                    write_log(dataset, log)
                edit.apply()

    def _copy(self, pieces: Any, dataset: Any, edit: Edit) -> bool:
        """Copies as many pieces as one edit may, and says whether those were the last."""
        for box, data in pieces:
            if isinstance(data, bytes):
                dataset.id.write_direct_chunk([part.start for part in box], data)
            else:
                dataset[(*box, ...)] = self._in_stored_type(data)
            edit.overlay.check()
            count(chunks_written=1, bytes_written=getattr(data, "nbytes", None) or len(data))
            if not self.appends and edit.overlay.held_bytes > _MOST_HELD_BYTES:
                return False
        return True

    def reopen(self) -> Opened:
        path, key = self._locked_path, self._reader.key
        return between_updates(path, lambda: open_file(File(path), key, 0))
