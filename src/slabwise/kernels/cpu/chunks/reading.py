"""Reads, checks, decodes and places many chunks of a local store in one call, without the GIL.

If anything is wrong with a chunk, the kernel skips it and reports 0 bytes read. The caller then
reads that chunk in the ordinary way, which tells an absent chunk from a damaged one.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray
from slabwise.kernels.cpu.chunks.placing import FROM_CHUNK, Placement
from slabwise.kernels.cpu.chunks.unshuffling import SHUFFLES, has_planes, unshuffle_at
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.pointers import DATA_OFFSET, c_function, call, pointer
from slabwise.runtime.buffers import MADV_POPULATE_WRITE, allocate

# Each chunk has a row with these fields. The last five are reported.
_ARRAY, _IS_PART, START, LENGTH, READ_BYTES, FILE_BYTES, INODE, MODIFIED_NS, CHANGED_NS = range(9)
_FIELDS = 9

_SYSTEM = ("open", "statx", "pread", "close", "clock_gettime", "madvise")
_OPEN, _STATX, _PREAD, _CLOSE, _CLOCK, _ADVISE, _CHECKSUM, _DECOMPRESS = range(8)
_NONE, _BLOSC, _ZSTD = range(3)
_COMPRESSORS = {
    "blosc": (_BLOSC, "numcodecs.blosc", "blosc_decompress_ctx"),
    "zstd": (_ZSTD, "numcodecs.zstd", "ZSTD_decompress"),
}
CRC32C = ("google_crc32c._crc32c", "crc32c_value")
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_AT_EMPTY_PATH, _STATX_WANTED = 0x1000, 0x3C0
"""Flags of `statx`. The second asks for the inode, the size, the mtime and the ctime."""
_MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)
_TURN_NS = 50_000_000
"""The kernel returns after about this long, so that a slow file system does not delay Ctrl-C."""
_POPULATED_BYTES = 2**16
BLOSC_HEADER_BYTES = 16


class Codecs(NamedTuple):
    """How chunks are stored, and the C functions that read them."""

    compressor: int
    functions: IntArray


@functools.cache
def codecs_for(names: tuple[str, ...]) -> Codecs | None:
    """The functions for Zarr's codecs, which are named in the order of decoding.

    It returns None if the kernel cannot decode those, or cannot run on this system.
    """
    functions, checksum = [c_function("", name) for name in _SYSTEM], 0
    if names[:1] == ("crc32c",):
        functions.append(checksum := c_function(*CRC32C))
        names = names[1:]
    compressor, decompress = _NONE, 0
    if names:
        if len(names) > 1 or names[0] not in _COMPRESSORS:
            return None
        compressor, *source = _COMPRESSORS[names[0]]
        functions.append(decompress := c_function(*source))
    if not all(functions):
        return None
    return Codecs(compressor, np.array([*functions[: len(_SYSTEM)], checksum, decompress]))


def _fetch(functions: Any, path: Any, row: Any, data: Any, room: int) -> Any:
    """Reads one chunk's bytes to `data`, and gives their number, or 0."""
    file = np.int32(call(functions[_OPEN], path, _OPEN_FLAGS))
    if file < 0:
        return 0
    # The status lies after an empty path. Its layout is the same on every kind of Linux.
    pointer(data, np.int64)[0] = length = 0
    status = pointer(data + 8, np.int64)
    failed = np.int32(call(functions[_STATX], file, data, _AT_EMPTY_PATH, _STATX_WANTED, data + 8))
    if not failed and status[0] & _STATX_WANTED == _STATX_WANTED:
        expected = row[FILE_BYTES], row[INODE], row[MODIFIED_NS]
        row[INODE], row[FILE_BYTES] = status[4], status[5]
        row[CHANGED_NS] = status[12] * 10**9 + (status[13] & 0xFFFFFFFF)
        row[MODIFIED_NS] = status[14] * 10**9 + (status[15] & 0xFFFFFFFF)
        length = row[LENGTH] if row[_IS_PART] else row[FILE_BYTES]
        if row[_IS_PART] and expected != (row[FILE_BYTES], row[INODE], row[MODIFIED_NS]):
            length = 0
        is_sane = 0 < length <= room and row[START] >= 0
        if not is_sane or call(functions[_PREAD], file, data, length, row[START]) != length:
            length = 0
    call(functions[_CLOSE], file)
    return length


def _decode_blosc(function: int, data: Any, length: int, size: int, spare: Any, out: int) -> Any:
    """Gives the address of the values, or 0. Without `out`, that is `data` or `spare`."""
    header, numbers = pointer(data, np.uint8), pointer(data, np.int32)
    # Blosc trusts its header, and reads past the end of a truncated chunk.
    if length < BLOSC_HEADER_BYTES or not 0 < numbers[3] <= length or numbers[1] != size:
        return 0
    item_bytes, block_bytes = int(header[3]), int(numbers[2])
    is_shuffled = has_planes(int(header[0]), int(header[2]), item_bytes, size, block_bytes)
    decoded = out if out and not is_shuffled else spare
    if is_shuffled:
        header[2] &= ~SHUFFLES
    if np.int32(call(function, data, decoded, size, 1)) != size:
        return 0
    if is_shuffled:
        decoded = out if out else data
        unshuffle_at(spare, decoded, size, block_bytes, item_bytes)
    return decoded


def _read(
    functions: Any,
    compressor: int,
    paths: Any,
    cells: Any,
    rows: Any,
    first: int,
    buffers: Any,
    size: int,
    place: int,
    layout: int,
) -> Any:
    """Begins with chunk `first`, and returns the number of the chunk that it did not begin."""
    data, spare = np.int64(buffers[0].ctypes.data), np.int64(buffers[1].ctypes.data)
    path, clock, deadline = 0, pointer(spare, np.int64), 0
    for i in range(len(rows)):
        name = np.int64(paths.ctypes.data) + path
        while paths[path]:
            path += 1
        path += 1
        if i < first:
            continue
        call(functions[_CLOCK], _MONOTONIC, spare)
        now = clock[0] * 10**9 + clock[1]
        if i == first:
            deadline = now + _TURN_NS
        elif now > deadline:
            return i
        row = rows[i]
        length = stored_bytes = _fetch(functions, name, row, data, buffers.shape[1])
        if functions[_CHECKSUM]:
            length -= 4
            if length <= 0:
                continue
            checksum = np.uint32(call(functions[_CHECKSUM], data, length))
            if checksum != pointer(data + length, np.uint32)[0]:
                continue
        out = pointer(row[_ARRAY] + DATA_OFFSET, np.int64)[0] if row[_ARRAY] else 0
        if out and size >= _POPULATED_BYTES:
            call(functions[_ADVISE], out, size, MADV_POPULATE_WRITE)
        chunk: Any = 0
        if compressor == _BLOSC:
            chunk = _decode_blosc(functions[_DECOMPRESS], data, length, size, spare, out)
        elif compressor == _ZSTD:
            target = out if out else spare
            chunk = (
                target if call(functions[_DECOMPRESS], target, size, data, length) == size else 0
            )
        elif length == size:
            chunk, values = out if out else data, pointer(data, np.uint8)
            for j in range(size if out else 0):
                pointer(out, np.uint8)[j] = values[j]
        if chunk:
            call(place, layout, cells[i].ctypes.data, chunk, FROM_CHUNK)
            row[READ_BYTES] = stored_bytes
    return len(rows)


def read_chunks(
    codecs: Codecs,
    size: int,
    paths: bytes,
    spans: IntArray | None,
    versions: IntArray | None,
    cells: IntArray,
    placement: Placement,
    kept: Sequence[NDArray[Any]],
    check: Callable[[], None],
) -> IntArray:
    """Places the chunks of `cells`, which decode to `size` bytes, and gives a row for each.

    `paths` has one for each chunk, and a zero byte after each. Unless chunks are whole files,
    `spans` has their starts and lengths, and `versions` the size, inode and time of modification
    that their files must have. The first chunks are also decoded into `kept`.
    """
    rows = np.zeros((len(cells), _FIELDS), np.int64)
    if spans is not None and versions is not None:
        rows[:, _IS_PART], rows[:, START : LENGTH + 1] = 1, spans
        rows[:, FILE_BYTES : MODIFIED_NS + 1] = versions
    if kept:
        rows[: len(kept), _ARRAY] = [*map(id, kept)]
    kernel = compiled(
        _read,
        *(("int64", 1, "C", False), "int64", ("uint8", 1, "C", False), ("int64", 2, "C", False)),
        *(("int64", 2, "C", True), "int64", ("uint8", 2, "C", True), "int64", "int64", "int64"),
    )
    # No compressor adds more than this to a chunk. The rows begin on cache lines.
    buffers = allocate((2, (size + size // 128 + 2**10) // 64 * 64))
    names, done = np.frombuffer(paths, np.uint8), 0
    while done < len(cells):
        check()
        arguments = names, cells, rows, done, buffers, size, placement.kernel, placement.layout
        done = kernel(codecs.functions, codecs.compressor, *arguments)
    return rows
