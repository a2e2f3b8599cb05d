"""HDF5's filters: undoes and applies the common ones without h5py's lock, and checks the others."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from slabwise.geometry.regions import Box, Shape
from slabwise.graph.node import Values
from slabwise.runtime.buffers import allocate
from slabwise.runtime.extras import require
from slabwise.storage import compressors
from slabwise.storage.files import Bytes, Damaged

DEFLATE, SHUFFLE, _FLETCHER32 = 1, 2, 3
_COMPRESSORS = {DEFLATE: "zlib", 307: "bz2", 32001: "blosc", 32004: "hdf5-lz4", 32015: "zstd"}
H5PY_ERRORS = (OSError, RuntimeError, KeyError)


def undo_filters(
    codes: tuple[int, ...], skipped: int, data: Bytes, size: int, itemsize: int
) -> Bytes:
    """A chunk's `size` plain bytes. `skipped` has a bit for each filter that was not applied."""
    for position, code in reversed(list(enumerate(codes))):
        if skipped >> position & 1:
            continue
        if code == _FLETCHER32:
            data = compressors.decode("fletcher32", data, None)
        elif code == SHUFFLE:
            compressors.check_size(len(data), size)
            data = _unshuffled(data, itemsize)
        else:
            data = compressors.decode(_COMPRESSORS[code], data, size)
    compressors.check_size(len(data), size)
    return data


def encoded_chunk(row: Values, compresses: bool) -> Any:
    """The stored bytes of a flat chunk, which are shuffled and deflated if it `compresses`."""
    data = row.view(np.uint8)
    if not compresses:
        return data
    planes = allocate((row.itemsize, len(row)))
    for byte, plane in enumerate(planes):
        plane[...] = data[byte :: len(planes)]
    return memoryview(compressors.deflate(planes))


def refuse_inflating(dataset: Any, box: Box) -> None:
    """HDF5's own filters inflate a chunk to whatever size it has, so try it within a limit."""
    codes = [code for code, *_ in _filters(dataset)]
    if not _COMPRESSORS.keys() & set(codes):
        return
    if (stored := stored_chunk(dataset, tuple(part.start for part in box))) is None:
        return
    skipped, data = stored[0], np.frombuffer(stored[1], np.uint8)
    # Twice the size leaves room for strings, whose references have 16 bytes where h5py counts 8.
    limit = compressors.when_encoded(math.prod(dataset.chunks) * dataset.id.get_type().get_size())
    for position, code in reversed(list(enumerate(codes))):
        if skipped >> position & 1:
            continue
        if code == _FLETCHER32:
            data = data[: -compressors.CHECKSUM_BYTES]
        elif code not in _COMPRESSORS:
            return
        else:
            data = compressors.decode(_COMPRESSORS[code], data, limit)


def stored_chunk(dataset: Any, corner: Shape) -> tuple[int, bytes] | None:
    """Which filters were skipped, and the bytes. None only if HDF5 says that there are none."""
    try:
        stored: tuple[int, bytes] = dataset.id.read_direct_chunk(corner)
        return stored
    except (*H5PY_ERRORS, MemoryError, SystemError) as error:
        # For a dataset without any chunk, h5py may try to allocate a huge or a negative size.
        # Asking searches the whole index, so it is the last resort.
        with contextlib.suppress(*H5PY_ERRORS):
            is_said = type(error) is RuntimeError and "storage is not allocated" in str(error)
            if is_said or dataset.id.get_chunk_info_by_coord(corner).byte_offset is None:
                return None
        raise read_failure(error) from None


def read_failure(error: Exception) -> Exception:
    """An error of h5py's means damage, unless memory ran out or our own file object raised it."""
    if isinstance(error, MemoryError) or str(error).startswith("cannot read"):
        return error
    return Damaged(f"it is truncated or corrupt ({error})")


def _unshuffled(data: Bytes, itemsize: int) -> Bytes:
    out = allocate((len(data) // itemsize, itemsize))
    for byte, plane in enumerate(data.reshape(itemsize, -1)):
        out[:, byte] = plane
    return out.reshape(-1)


def _filters(dataset: Any) -> list[tuple[Any, ...]]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(i) for i in range(settings.get_nfilters())]


def filter_names(dataset: Any) -> list[str]:
    return [
        name.decode(errors="replace").partition(";")[0][:40] or str(code)
        for code, _, _, name in _filters(dataset)
    ]


def own_filters(dataset: Any, name: str) -> tuple[int, ...] | None:
    """The filters' codes if we can undo them all, and the result is laid out as NumPy's."""
    import h5py

    codes = tuple(code for code, *_ in _filters(dataset))
    is_plain = dataset.chunks and dataset.dtype.kind in "biufc"
    is_plain = is_plain and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    rest = codes[1:] if codes[:1] == (SHUFFLE,) else codes
    rest = rest[:-1] if rest[-1:] == (_FLETCHER32,) else rest
    if is_plain and len(rest) <= 1 and set(rest) <= _COMPRESSORS.keys():
        return codes
    load_filters(dataset, name)
    return None


def load_filters(dataset: Any, name: str) -> None:
    import h5py

    for (code, *_), shown in zip(_filters(dataset), filter_names(dataset)):
        if not h5py.h5z.filter_avail(code):
            require("hdf5plugin", "hdf5plugin", f"the filter {shown!r} of {name}")
            if not h5py.h5z.filter_avail(code):
                raise ValueError(f"{name} needs the HDF5 filter {code} ({shown}), which is unknown")
