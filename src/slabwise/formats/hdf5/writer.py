"""Writes a dataset into a new HDF5 file, or beside the others in an existing one.

Chunks are shuffled and deflated on our threads, and h5py only files them.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import threading
from typing import Any

import numpy as np

from slabwise.formats.container import Opened
from slabwise.formats.hdf5.attributes import to_attributes
from slabwise.formats.hdf5.handles import opened, unreadable
from slabwise.formats.hdf5.overlay import PAGE_BYTES, Overlay
from slabwise.formats.hdf5.reader import open_file
from slabwise.formats.writer import SaveRequest, Writer, edges
from slabwise.geometry import layouts
from slabwise.geometry.grids import cell_box, overlaps, regular_grid
from slabwise.geometry.regions import Box, crop, region_of
from slabwise.geometry.space import Fill
from slabwise.graph.node import Cancelled, Run, Values
from slabwise.runtime.buffers import allocate, contiguous, is_all, item_bytes
from slabwise.runtime.counters import count
from slabwise.storage.compressors import DEFLATE_LEVEL, check_chunk, deflate
from slabwise.storage.files import File
from slabwise.storage.locks import open_as_only_writer, write_lock
from slabwise.storage.names import check_key
from slabwise.storage.staging import StagedFile, already_there, naming_failures

DEFAULT_KEY = "data"
_NEVER = "so it is never replaced; choose another name"


class Hdf5Writer(Writer):
    """Saves an array as one dataset of an HDF5 file."""

    def __init__(self, path: str, key: str, request: SaveRequest) -> None:
        import h5py

        request.refuse("HDF5", "shards", "zarr_format")
        self._file_path, self._key, self._request = path, key or DEFAULT_KEY, request
        check_key(self._key)
        self.path, self._staged = f"{path}/{self._key}", StagedFile(path)
        shape, dtype = request.shape, request.dtype
        try:
            self._dtype = h5py.string_dtype() if dtype.kind == "T" else dtype.newbyteorder("<")
            stored = h5py.h5t.py_create(self._dtype, logical=True)
        except (TypeError, ValueError):
            raise request.unstorable("HDF5") from None
        self._is_chunked = bool(shape) and 0 not in shape
        self._is_direct = self._is_chunked and stored.dtype == dtype and not dtype.hasobject
        self._compresses = request.compresses("HDF5") and self._is_direct
        size = layouts.SHARDED_CHUNK_BYTES
        self.chunks = layouts.choose_chunks(
            shape, item_bytes(dtype), request.meta, request.access, size, request.source_grid
        )
        if request.chunks is not None:
            wanted = edges("chunks", request.chunks, shape)
            self.chunks = tuple(min(edge, max(n, 1)) for edge, n in zip(wanted, shape))
        check_chunk(self.chunks, dtype, self.path)
        self.encoding_bytes = 3 * math.prod(self.chunks) * item_bytes(dtype)
        self._grid, self._attrs = regular_grid(shape, self.chunks), to_attributes(request.meta)
        self._fill = np.zeros((), dtype)
        if dtype.kind in "biuf" and not any(
            request.meta.fill_value is v for v in (None, Fill.NULL)
        ):
            self._fill[...] = request.meta.fill_value
        self._lock, self._cleanup = threading.Lock(), contextlib.ExitStack()
        self._dataset: Any = None
        self._is_committed = False

    def stored_bytes(self, chunk: Values) -> int:
        data = self._encoded(chunk) if self._is_direct else chunk
        return 0 if data is None else int(data.nbytes)

    def describe(self) -> str:
        compression = "gzip" if self._compresses else "none"
        return f"HDF5 dataset {self._key!r}, chunks of {self.chunks}, compression {compression}"

    def _adds_to_file(self) -> bool:
        """Raises if the key may not be written. A file that holds nothing else is made anew."""
        import h5py

        path, overwrite = self._file_path, self._request.overwrite
        if not os.path.exists(path) or (overwrite and os.path.isfile(path) and not File(path).size):
            return False
        if not h5py.is_hdf5(path):
            raise FileExistsError(f"{path} exists and is not an HDF5 file, {_NEVER}")
        with opened(File(path)) as item:
            is_alone = not item.userblock_size
            for name in self._key.split("/"):
                if not isinstance(item, h5py.Group):
                    raise ValueError(f"cannot save inside {path}{item.name}, which is not a group")
                if isinstance(item.get(name, getlink=True), h5py.ExternalLink):
                    raise ValueError(f"cannot save through {name!r}, a link out of {path}")
                is_alone &= len(item) == 1 and not len(item.attrs)
                if (item := item.get(name)) is None:
                    return True
            if not isinstance(item, h5py.Dataset):
                raise FileExistsError(f"{self.path} exists and is a group, {_NEVER}")
        if not overwrite:
            raise already_there(self.path)
        return not is_alone

    def begin(self) -> None:
        import h5py

        self._cleanup.enter_context(write_lock(self._file_path))
        self._adds = self._adds_to_file()
        self._first_seen = File(self._file_path) if os.path.exists(self._file_path) else None
        with naming_failures(self.path):
            self._overlay = self._existing_file() if self._adds else self._new_file()
        try:
            self._root = h5py.File(self._overlay, "r+" if self._adds else "w")
        except OSError as error:
            raise unreadable(self._file_path, error) from None
        self._cleanup.callback(self._close)
        if self._adds:
            # HDF5 now says where its content ends. Beyond that lies only a killed save's rubbish.
            self._root.flush()
            self._overlay.protected_bytes = min(self._overlay.protected_bytes, self._overlay.size)
        settings: dict[str, Any] = {"chunks": self.chunks} if self._is_chunked else {}
        if self._compresses:
            shuffles = self._dtype.itemsize > 1
            settings |= {
                "compression": "gzip",
                "compression_opts": DEFLATE_LEVEL,
                "shuffle": shuffles,
            }
        if self._dtype.kind in "biuf":
            settings["fillvalue"] = self._fill
        self._dataset = self._root.create_dataset(
            None, self._request.shape, self._dtype, **settings
        )
        self._dataset.attrs.update(self._attrs)

    def _new_file(self) -> Overlay:
        self._cleanup.callback(self._staged.discard)
        self._output = self._cleanup.enter_context(io.FileIO(self._staged.path, "x+"))
        # With the superblock held back, the draft is no HDF5 file until it is complete.
        return Overlay(self._output, PAGE_BYTES)

    def _existing_file(self) -> Overlay:
        try:
            self._output = file = self._cleanup.enter_context(open_as_only_writer(self._file_path))
        except BlockingIOError:
            raise OSError("the file is open for writing; close it first") from None
        size = os.fstat(file.fileno()).st_size
        self._cleanup.callback(lambda: self._is_committed or file.truncate(size))
        return Overlay(file, size)

    def write(self, box: Box, values: Values, run: Run) -> None:
        for cell, in_region, _ in overlaps(self._grid, region_of(box)):
            run.check()
            chunk, place = crop(values, in_region), cell_box(self._grid, cell)
            if self._is_direct and (data := self._encoded(chunk)) is None:
                continue
            with self._lock, naming_failures(self.path):
                if self._dataset is None:
                    raise Cancelled
                if self._is_direct:
                    self._dataset.id.write_direct_chunk([part.start for part in place], data)
                else:
                    self._dataset[(*place, ...)] = data = chunk.astype(self._dtype)
                self._overlay.check()
            count(chunks_written=1, bytes_written=data.nbytes)

    def _encoded(self, chunk: Values) -> Any:
        """None for a chunk that is all fill value."""
        if chunk.shape != self.chunks:
            padded = allocate(self.chunks, self._dtype)
            padded[...] = self._fill
            crop(padded, tuple(map(slice, chunk.shape)))[...] = chunk
            chunk = padded
        values = contiguous(chunk, self._dtype).reshape(-1)
        if is_all(values, self._fill):
            return None
        data = values.view(np.uint8)
        if not self._compresses:
            return data
        planes = allocate((self._dtype.itemsize, len(values)))
        for byte, plane in enumerate(planes):
            plane[...] = data[byte :: len(planes)]
        return memoryview(deflate(planes))

    def commit(self) -> None:
        with naming_failures(self.path):
            if self._root.get(self._key, getlink=True) is not None:
                del self._root[self._key]
            self._root[self._key] = self._dataset
            self._close()
            runs = self._overlay.prepare(has_old_content=self._adds)
        if self._adds:
            if not os.path.samestat(os.fstat(self._output.fileno()), os.stat(self._file_path)):
                raise OSError(f"{self._file_path} was replaced during the save; try again")
        elif self._first_seen != (
            File(self._file_path) if os.path.exists(self._file_path) else None
        ):
            raise FileExistsError(f"{self._file_path} was written to during the save; try again")
        self._is_committed = True
        with naming_failures(self.path):
            self._overlay.apply(runs)
            self._output.close()
        if not self._adds:
            self._staged.commit()

    def _close(self) -> None:
        with self._lock:
            self._dataset = None
            try:
                self._root.close()
            except (OSError, RuntimeError):
                self._overlay.check()
                raise

    def abort(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._cleanup.close()

    def reopen(self) -> Opened:
        return open_file(File(self._file_path), self._key, 0)
