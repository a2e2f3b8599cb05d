"""The file that holds a cached array, or one piece of it.

It has the values in C order, or else their tiles, each in Blosc's LZ4 with a CRC-32C, and then a
table of where each tile starts and how long it is. It ends in a JSON footer, the footer's length
as eight little-endian bytes, and `SIGNATURE`, so a truncated file is never taken for a whole one.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.engine.computing import stream
from slabwise.geometry.grids import cell_region, overlaps, regular_grid
from slabwise.geometry.layouts import choose_chunks
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import (
    Box,
    Region,
    Shape,
    box_of,
    crop,
    region_of,
    shape_of,
    slab_shape,
)
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, Run, Values
from slabwise.runtime.buffers import contiguous, copy_rows
from slabwise.storage import compressors
from slabwise.storage.cache_folder import (
    FORMAT_VERSION,
    before_removal,
    mark_used,
    new_file,
    storing,
)

SIGNATURE = b"slabwise"
_FOOTER_BYTES = 2**10
_SLAB_BYTES = 2**20
_TILE_BYTES = 2**16
_TILE_OVERHEAD_BYTES = 64
_MOST_MAPPED = 128
"""Each mapping holds a file descriptor, and some systems allow a process only 256."""
_SWEEP_INTERVAL_S = 1.0


def largest_bytes(shape: Shape, dtype: np.dtype[Any], compresses: bool) -> int:
    tiles = math.prod(map(len, regular_grid(shape, _tiles_for(shape, dtype)))) if compresses else 0
    return math.prod(shape) * dtype.itemsize + tiles * _TILE_OVERHEAD_BYTES + _FOOTER_BYTES


def _tiles_for(shape: Shape, dtype: np.dtype[Any]) -> Shape:
    free = (None,) * len(shape)
    return choose_chunks(shape, dtype.itemsize, Meta.blank(len(shape)), "blocks", _TILE_BYTES, free)


class _Draft:
    def __init__(self, file: Any, node: Node, compresses: bool) -> None:
        self._file, self._lock, self._dtype = file, threading.Lock(), node.dtype
        self.tiles = _tiles_for(node.shape, node.dtype) if compresses and node.shape else None
        self.unit = self.tiles or slab_shape(node.shape, _SLAB_BYTES // node.dtype.itemsize)
        self._shape, self._grid = node.shape, regular_grid(node.shape, self.unit)
        self.places = np.zeros((*map(len, self._grid), 2) if self.tiles else 0, "<i8")
        self.end = 0 if self.tiles else node.nbytes

    def write(self, region: Region, values: Sequence[Values], run: Run) -> None:
        for cell, in_region, _ in overlaps(self._grid, region):
            run.check()
            data: Any = contiguous(crop(values[0], in_region)).reshape(-1)
            if self.tiles:
                data = compressors.encode_quickly(data)
                data = bytearray().join([data, compressors.checksum(data)])
                with self._lock:
                    start, self.end = self.end, self.end + len(data)
                self.places[cell] = start, len(data)
            else:
                corner = [part.first for part in cell_region(self._grid, cell)]
                start = int(np.ravel_multi_index(corner, self._shape)) if corner else 0
                start, data = start * self._dtype.itemsize, data.view(np.uint8)
            with self._lock, storing():
                self._file.seek(start)
                self._file.write(data)


def write_block(path: str, node: Node, compresses: bool) -> None:
    with new_file(path) as file:
        draft = _Draft(file, node, compresses)
        if draft.end and hasattr(os, "posix_fallocate"):
            # So that a full disk shows before anything is fetched.
            with storing():
                os.posix_fallocate(file.fileno(), 0, draft.end)
        needs = Constraints(draft.unit, fixed_bytes=2 * math.prod(draft.unit) * node.dtype.itemsize)
        stream(node, needs, draft.write, "caching")
        fields = {"version": FORMAT_VERSION, "bytes": node.nbytes, "end": draft.end}
        footer = json.dumps({**fields, "shape": node.shape, "tiles": draft.tiles}).encode()
        with storing():
            file.seek(draft.end)
            file.write(draft.places.tobytes() + footer + len(footer).to_bytes(8, "little"))
            file.write(SIGNATURE)


class Block:
    """A mapped file, whose pages all processes share. Raises `ValueError` if it is not whole."""

    def __init__(self, path: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        with open(path, "rb") as file:
            self.identity = _identity(os.fstat(file.fileno()))
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(data[-16:-8], "little")
        if data[-8:] != SIGNATURE or length > _FOOTER_BYTES:
            raise ValueError("it is truncated")
        footer = json.loads(data[-16 - length : -16])
        expected = [FORMAT_VERSION, list(shape), math.prod(shape) * dtype.itemsize]
        if [footer["version"], footer["shape"], footer["bytes"]] != expected:
            raise ValueError("it holds something else")
        self._bytes, self._dtype, self.values = np.frombuffer(data, np.uint8), dtype, None
        table = self._bytes[footer["end"] : -16 - length]
        if footer["end"] + len(table) + length + 16 != len(data):
            raise ValueError("a part of it is missing")
        if footer["tiles"]:
            self._grid = regular_grid(shape, footer["tiles"])
            self._places = table.view("<i8").reshape(*map(len, self._grid), 2)
        else:
            self.values = np.ndarray(shape, dtype, self._bytes[: -16 - length])

    def read_into(self, box: Box, out: Values) -> None:
        """Raises `Damaged` if a tile does not match its checksum."""
        if self.values is not None:
            copy_rows(crop(self.values, box), out)
            return
        for cell, in_box, in_tile in overlaps(self._grid, region_of(box)):
            start, length = self._places[cell].tolist()
            shape = shape_of(cell_region(self._grid, cell))
            data = compressors.decode("crc32c", self._bytes[start : start + length], None)
            data = compressors.decode("blosc", data, math.prod(shape) * self._dtype.itemsize)
            crop(out, in_box)[...] = crop(data.view(self._dtype).reshape(shape), box_of(in_tile))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_size


class _Mappings:
    """The blocks that this process used last. Threads may race here at no cost but a mapping."""

    def __init__(self) -> None:
        self._blocks: dict[str, Block] = {}
        self._swept_at = 0.0

    def use(self, path: str, shape: Shape, dtype: np.dtype[Any]) -> Block | None:
        """None if the file is missing or is not whole."""
        block = self._blocks.pop(path, None)
        try:
            # Reading a mapping whose file was since truncated would end the process.
            if block is None or block.identity != _identity(os.stat(path)):
                self._sweep()
                block = Block(path, shape, dtype)
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
            return None
        mark_used(path)
        self._blocks[path] = block
        return block

    def _sweep(self) -> None:
        """An evicted file takes up its room until the last mapping of it is gone."""
        paths = list(self._blocks)
        doomed = paths[: max(len(paths) + 1 - _MOST_MAPPED, 0)]
        if len(paths) < _MOST_MAPPED // 4 or time.monotonic() > self._swept_at + _SWEEP_INTERVAL_S:
            self._swept_at = time.monotonic()
            doomed += [path for path in paths if not os.path.exists(path)]
        for path in doomed:
            self._blocks.pop(path, None)

    def forget(self, path: str) -> None:
        self._blocks.pop(path, None)

    def drop(self) -> None:
        self._blocks = {}


mappings = _Mappings()
before_removal.append(mappings.forget)
