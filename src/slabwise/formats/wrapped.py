"""Reads from other libraries' arrays: anything with `shape`, `dtype` and slicing."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import threading
from collections.abc import Coroutine
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.grids import Grid, Partition, cell_box, regular_grid
from slabwise.geometry.indices import listed
from slabwise.geometry.regions import Box, Shape, box_shape, check_shape, slab_shape
from slabwise.graph.reader import Reader, native
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.counters import count
from slabwise.runtime.process_local import ProcessLocal
from slabwise.storage.files import removed

_PIECE_BYTES = 2**22
_CONCURRENT_LIBRARIES = ("dask", "h5py", "tensorstore", "zarr")
_TENSORSTORE_DOCUMENTS = {
    "zarr": ".zarray",
    "zarr2": ".zarray",
    "zarr3": "zarr.json",
    "n5": "attributes.json",
    "neuroglancer_precomputed": "info",
}
_RANDOM_KEY = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")


def library_of(value: object) -> str:
    """The package that defines `value`'s type, found without importing anything."""
    return type(value).__module__.partition(".")[0]


class WrappedReader(Reader):
    """Reads another library's array: in whole chunks if it has `chunks`, or else as requested."""

    def __init__(self, source: Any, *, concurrent: bool = False) -> None:
        if library_of(source) == "tensorstore" and any(source.origin):
            # A slice of a TensorStore keeps the indices that it had in the whole.
            source = source.translate_to[0]
        try:
            shape = tuple(map(operator.index, source.shape))
        except TypeError:
            raise ValueError(f"the shape {source.shape} is not known; compute it first") from None
        check_shape(shape)
        dtype = np.dtype(getattr(source.dtype, "numpy_dtype", source.dtype))
        grid = _declared_grid(source, shape)
        self.reads_parts = grid is None
        if grid is None:
            grid = regular_grid(shape, slab_shape(shape, _PIECE_BYTES // item_bytes(dtype)))
        super().__init__(f"{library_of(source)}.{type(source).__name__}", dtype, grid)
        self.source = source
        self._is_concurrent = concurrent or library_of(source) in _CONCURRENT_LIBRARIES
        self._lock = ProcessLocal(threading.Lock)
        self._is_stored = library_of(source) == "zarr" or (
            library_of(source) == "tensorstore" and _has_metadata(source)
        )
        self._parts = None
        if library_of(source) == "h5py":
            from slabwise.formats.hdf5.parts import Parts

            path = source.file.filename
            self._parts = Parts(path, source, path + (source.name or ""))
            self.paths = (os.path.realpath(path) + (source.name or ""), *self._parts.paths)
        self.origin = _origin(source)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        box = cell_box(self.grid, chunk, part)
        # An unknown object may seek in one shared file.
        with contextlib.nullcontext() if self._is_concurrent else self._lock.get():
            piece = self.source[box]
            if library_of(piece) == "dask":
                piece = piece.compute(scheduler="synchronous")
            if isinstance(piece, np.ma.MaskedArray) and np.ma.is_masked(piece):
                raise TypeError(f"{self.name} gave masked values; fill them first")
            # Copied, because the object may reuse its buffer and the cache freezes ours.
            values = np.asarray(piece).copy()
        if values.shape != box_shape(box) or not _fits(values.dtype, self.dtype):
            raise ValueError(
                f"{self.name} gave {values.dtype} {values.shape} for {box}, "
                f"where its dtype and shape promise {self.dtype} {box_shape(box)}"
            )
        # These libraries give fill values for a store that is gone, as for an absent chunk.
        may_be_absent = self._is_stored and _begins_with_fill(values, self.source.fill_value)
        if may_be_absent and not _has_metadata(self.source):
            raise removed(f"the store of this {self.name}")
        if self._parts and self._parts.paths:
            self._parts.check(box)
        count(chunks_read=1, bytes_read=values.nbytes)
        return values


def _begins_with_fill(chunk: NDArray[Any], fill_value: Any) -> bool:
    first, fill = chunk.flat[0], np.zeros((), chunk.dtype) if fill_value is None else fill_value
    return bool(np.all(first == fill) or np.any(first != first))


def wait_for_zarr(call: Coroutine[Any, Any, Any]) -> Any:
    """The result of a call to one of zarr's asynchronous stores.

    A store's connections belong to zarr's own event loop, which only this private function reaches.
    """
    from zarr.core.sync import sync

    return sync(call)


def _has_metadata(array: Any) -> bool:
    """Whether the store of an array of zarr's or tensorstore's holds its metadata now."""
    if library_of(array) == "zarr":
        name = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        return wait_for_zarr((array.store_path / name).get()) is not None
    document = array.kvstore and _TENSORSTORE_DOCUMENTS.get(array.spec().to_json()["driver"])
    return bool(document) and array.kvstore.read(document).result().state != "missing"


def _origin(source: Any) -> str:
    """What tells an array from others of its kind, and is the same in another process."""
    if library_of(source) == "dask":
        is_random = any(_RANDOM_KEY.search(str(name)) for name in source.dask.layers)
        return "" if is_random else str(source.name)
    return str(getattr(source, "store_path", "")) if library_of(source) == "zarr" else ""


def _fits(found: np.dtype[Any], declared: np.dtype[Any]) -> bool:
    return declared.hasobject or bool(np.can_cast(native(found), declared))


def _declared_grid(source: Any, shape: Shape) -> Grid | None:
    try:
        chunks = source.chunks
    except (AttributeError, NotImplementedError):
        chunks = getattr(source, "read_chunk_sizes", None)
    if not isinstance(chunks, tuple | list) or len(chunks) != len(shape):
        return None
    grid = []
    for length, edges in zip(shape, chunks):
        if isinstance(edges, tuple | list):
            cuts = np.unique(np.cumsum(edges, dtype=np.int64))
            grid.append(Partition(length, listed(cuts[(cuts > 0) & (cuts < length)])))
        else:
            grid.append(Partition.regular(length, max(int(edges), 1)))
    return tuple(grid)
