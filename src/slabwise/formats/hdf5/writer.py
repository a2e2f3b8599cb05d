"""Writes a dataset into a new HDF5 file, or beside the others in an existing one.

Chunks are shuffled and deflated on our threads, and h5py only files them.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from typing import Any

import numpy as np

from slabwise.formats.container import Opened
from slabwise.formats.hdf5.attributes import mark_as_saved_whole, to_attributes, write_log
from slabwise.formats.hdf5.editing import Edit
from slabwise.formats.hdf5.filters import encoded_chunk
from slabwise.formats.hdf5.handles import opened
from slabwise.formats.hdf5.reader import open_file
from slabwise.formats.updating import UpdateLog
from slabwise.formats.writer import SaveRequest, Writer, edges
from slabwise.geometry import layouts
from slabwise.geometry.grids import cell_box, overlaps, regular_grid
from slabwise.geometry.metadata.space import Fill
from slabwise.geometry.regions import Box, Shape, crop, region_of, resized
from slabwise.graph.node import Run, Values
from slabwise.runtime.buffers import allocate, contiguous, is_all, item_bytes
from slabwise.runtime.counters import count
from slabwise.runtime.threads import Cancelled
from slabwise.storage.compressors import DEFLATE_LEVEL, check_chunk
from slabwise.storage.files import File
from slabwise.storage.locks import write_lock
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
        growing = request.growing_axis
        self._is_chunked = bool(shape) and (0 not in shape[1:] or growing is not None)
        self._is_direct = self._is_chunked and stored.dtype == dtype and not dtype.hasobject
        self._compresses = request.compresses("HDF5") and self._is_direct
        self.chunks = request.usual_chunks(layouts.SHARDED_CHUNK_BYTES)
        if request.chunks is not None:
            wanted = edges("chunks", request.chunks, shape)
            most = shape if growing is None else resized(shape, growing, wanted[growing])
            self.chunks = tuple(min(edge, max(n, 1)) for edge, n in zip(wanted, most))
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

    @property
    def leaves_out_zeros(self) -> bool:
        return self._is_direct and not any(self._fill.tobytes())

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
        self._cleanup.enter_context(write_lock(self._file_path))
        self._adds = self._adds_to_file()
        self._first_seen = File(self._file_path) if os.path.exists(self._file_path) else None
        if not self._adds:
            self._cleanup.callback(self._staged.discard)
        self._edit = self._cleanup.enter_context(Edit())
        self._edit.start(
            self._file_path if self._adds else self._staged.path, self.path, not self._adds
        )
        self._cleanup.callback(self._end_writing)
        settings: dict[str, Any] = {}
        if self._is_chunked:
            # Without a limit to its shape, it can be appended to.
            settings = {"chunks": self.chunks, "maxshape": (None,) * len(self.chunks)}
        if self._compresses:
            shuffles = self._dtype.itemsize > 1
            settings |= {
                "compression": "gzip",
                "compression_opts": DEFLATE_LEVEL,
                "shuffle": shuffles,
            }
        if self._dtype.kind in "biuf":
            settings["fillvalue"] = self._fill
        self._dataset = self._edit.root.create_dataset(
            None, self._request.shape, self._dtype, **settings
        )
        self._dataset.attrs.update(self._attrs)
        if (axis := self._request.growing_axis) is not None:
            write_log(self._dataset, UpdateLog.begin(self._request.shape, True, axis))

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
                self._edit.overlay.check()
            count(chunks_written=1, bytes_written=data.nbytes)

    def _encoded(self, chunk: Values) -> Any:
        """None for a chunk that is all fill value."""
        chunk = padded_chunk(chunk, self.chunks, self._fill.astype(self._dtype))
        return None if is_all(chunk, self._fill) else encoded_chunk(chunk, self._compresses)

    def commit(self) -> None:
        root = self._edit.root
        with naming_failures(self.path):
            if root.get(self._key, getlink=True) is not None:
                del root[self._key]
            root[self._key] = self._dataset
            mark_as_saved_whole(root[self._key])
        self._end_writing()
        now = File(self._file_path) if os.path.exists(self._file_path) else None
        if not self._adds and self._first_seen != now:
            raise FileExistsError(f"{self._file_path} was written to during the save; try again")
        self._edit.apply()
        if not self._adds:
            self._staged.commit()

    def _end_writing(self) -> None:
        with self._lock:
            self._dataset = None

    def abort(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._cleanup.close()

    def reopen(self) -> Opened:
        return open_file(File(self._file_path), self._key, 0)


def padded_chunk(values: Values, chunks: Shape, fill_value: Values) -> Values:
    """A whole chunk in the dtype of `fill_value`, as one row."""
    if values.shape != chunks:
        padded = allocate(chunks, fill_value.dtype)
        padded[...] = fill_value
        crop(padded, tuple(map(slice, values.shape)))[...] = values
        values = padded
    return contiguous(values, fill_value.dtype).reshape(-1)
