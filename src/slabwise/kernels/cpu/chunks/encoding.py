"""Cuts out, compresses and checksums many chunks in one call, without the GIL."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray
from slabwise.kernels.cpu.chunks.placing import TO_CHUNK, Placement
from slabwise.kernels.cpu.chunks.reading import BLOSC_HEADER_BYTES, CRC32C
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.pointers import c_function, call, pointer
from slabwise.runtime.buffers import allocate

ADDED_BYTES = BLOSC_HEADER_BYTES + 4
"""The most that Blosc and a checksum add to a chunk."""
_COMPRESS, _CHECKSUM, _COMPARE, _LEVEL, _SHUFFLE, _BLOCK_BYTES, _SKIPS = range(7)


class Blosc(NamedTuple):
    """Blosc's settings."""

    compressor: str
    level: int
    shuffle: int
    block_bytes: int


def settings_for(blosc: Blosc, has_checksum: bool, skips_empty: bool) -> IntArray | None:
    """What `encode_chunks` needs to know, or None if this system lacks a function."""
    compress = c_function("numcodecs.blosc", "blosc_compress_ctx")
    checksum = c_function(*CRC32C) if has_checksum else 0
    if not compress or (has_checksum and not checksum):
        return None
    return np.array([compress, checksum, c_function("", "memcmp"), *blosc[1:], skips_empty])


def _encode(
    settings: Any,
    compressor: Any,
    fill: Any,
    cells: Any,
    whole_cells: Any,
    place: int,
    layout: int,
    chunk: Any,
    out: Any,
    lengths: Any,
) -> None:
    size, item_bytes = len(chunk), len(fill)
    values, end = np.int64(chunk.ctypes.data), np.int64(out.ctypes.data)
    for i in range(len(cells)):
        is_padded = False
        for axis in range(len(whole_cells)):
            is_padded |= cells[i, axis] >= whole_cells[axis]
        if is_padded:
            for j in range(item_bytes):
                chunk[j] = fill[j]
            done = item_bytes
            while done < size:
                rest = pointer(values + done, np.uint8)
                for j in range(np.uint64(min(done, size - done))):
                    rest[j] = chunk[j]
                done *= 2
        call(place, layout, cells[i].ctypes.data, values, TO_CHUNK)
        compare, lengths[i] = settings[_COMPARE], 0
        if (
            settings[_SKIPS]
            and not np.int32(call(compare, values, fill.ctypes.data, item_bytes))
            and not np.int32(call(compare, values, values + item_bytes, size - item_bytes))
        ):
            continue
        written = call(
            settings[_COMPRESS], settings[_LEVEL], settings[_SHUFFLE], item_bytes, size, values,
            end, size + BLOSC_HEADER_BYTES, compressor.ctypes.data, settings[_BLOCK_BYTES], 1,
        )  # fmt: skip
        length = np.int64(np.int32(written))
        if length <= 0:
            lengths[i] = -1
            return
        if settings[_CHECKSUM]:
            pointer(end + length, np.uint32)[0] = call(settings[_CHECKSUM], end, length)
            length += 4
        lengths[i] = length
        end += length


def encode_chunks(
    settings: IntArray,
    compressor: str,
    fill_value: NDArray[Any],
    size: int,
    cells: IntArray,
    whole_cells: IntArray,
    placement: Placement,
) -> tuple[NDArray[np.uint8], list[int]]:
    """Encodes the chunks of `cells`, and returns their bytes end to end, and their lengths.

    Each chunk has `size` bytes before it is encoded. One that is skipped has the length 0.
    `whole_cells` says, for each axis, how many cells lie wholly in the array and need no padding.
    """
    numbers, text = ("int64", 1, "C", False), ("uint8", 1, "C", False)
    kernel = compiled(
        _encode,
        *(numbers, text, text, ("int64", 2, "C", False), numbers, "int64", "int64"),
        *(("uint8", 1, "C", True), ("uint8", 1, "C", True), ("int64", 1, "C", True)),
    )
    out, lengths = allocate((len(cells) * (size + ADDED_BYTES),)), np.zeros(len(cells), np.int64)
    name, fill = (
        np.frombuffer(data, np.uint8)
        for data in (compressor.encode() + b"\0", fill_value.tobytes())
    )
    where = cells, whole_cells, placement.kernel, placement.layout
    kernel(settings, name, fill, *where, allocate((size,)), out, lengths)
    if -1 in (found := lengths.tolist()):
        raise RuntimeError(f"Blosc could not compress a chunk of {size:,} bytes with {compressor}")
    return out, found
