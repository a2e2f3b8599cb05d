"""Reads any stretch of a gzip, zlib or raw deflate stream.

Such a stream can only be inflated from its start. So the inflater's state is kept at intervals,
and where recent reads ended: reading in order inflates everything once, and going back costs at
most one interval. The checksum is verified by any read that reaches the end.
"""

from __future__ import annotations

import functools
import os
import threading
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from slabwise.formats.files import Bytes, Damaged, stamp_of
from slabwise.graph.buffers import allocate
from slabwise.graph.counters import count

GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
RAW = -zlib.MAX_WBITS
_MAX_CHECKPOINTS = 128
"""Each holds about 40 kB."""
_SHORTEST_INTERVAL = 2**20
_CURSORS = 4
_INPUT_BYTES = 2**17
_OUTPUT_BYTES = 2**19


@dataclass(frozen=True)
class Stream:
    """Deflated data that starts at `offset` of a file and inflates to at least `size` bytes."""

    path: str
    offset: int
    size: int
    wbits: int = GZIP_OR_ZLIB
    crc: int | None = None
    """What the CRC-32 must be, for a raw stream, which has none of its own."""
    is_counted: bool = True
    """False where the caller counts what it reads."""

    def read(self, start: int, length: int) -> Bytes:
        return _index(self, stamp_of(self.path), os.getpid()).read(start, length)


@dataclass
class _Cursor:
    position: int
    file_position: int
    inflater: Any
    crc: int = 0

    def copy(self) -> _Cursor:
        return replace(self, inflater=self.inflater.copy())


class _Index:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._interval = max(stream.size // _MAX_CHECKPOINTS, _SHORTEST_INTERVAL)
        self._checkpoints = [_Cursor(0, stream.offset, zlib.decompressobj(stream.wbits))]
        self._recent: list[_Cursor] = []
        self._lock = threading.Lock()

    def read(self, start: int, length: int) -> Bytes:
        out = allocate((length,))
        # One at a time, since a second reader would inflate the first one's stretch again.
        with self._lock, open(self._stream.path, "rb", buffering=0) as file:
            known = (c for c in self._checkpoints + self._recent if c.position <= start)
            cursor = max(known, key=lambda c: c.position).copy()
            try:
                while cursor.position < start + length:
                    at = cursor.position - start
                    piece = self._advance(cursor, file, -at if at < 0 else length - at)
                    if at >= 0:
                        out[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
                if cursor.position >= self._stream.size:
                    self._verify(cursor.copy(), file)
            except zlib.error as error:
                raise Damaged(f"its compressed data is corrupt ({error})") from None
            self._recent = [*self._recent[1 - _CURSORS :], cursor]
        return out

    def _advance(self, cursor: _Cursor, file: BinaryIO, wanted: int) -> bytes:
        """Inflates up to `wanted` more bytes."""
        if cursor.inflater.eof:
            # A gzip file may be several streams in a row.
            cursor.inflater = zlib.decompressobj(self._stream.wbits)
        file.seek(cursor.file_position)
        data = file.read(min(_INPUT_BYTES, wanted + 512))
        piece: bytes = cursor.inflater.decompress(data, min(wanted, _OUTPUT_BYTES))
        if not (data or piece or cursor.inflater.eof):
            raise Damaged(f"it is cut short, after {cursor.position:,} bytes of content")
        left = cursor.inflater.unused_data or cursor.inflater.unconsumed_tail
        cursor.file_position += len(data) - len(left)
        cursor.position += len(piece)
        if self._stream.is_counted:
            count(bytes_read=len(data) - len(left))
        if self._stream.crc is not None:
            cursor.crc = zlib.crc32(piece, cursor.crc)
        if cursor.position >= self._checkpoints[-1].position + self._interval:
            self._checkpoints.append(cursor.copy())
        return piece

    def _verify(self, cursor: _Cursor, file: BinaryIO) -> None:
        while not cursor.inflater.eof:
            self._advance(cursor, file, _OUTPUT_BYTES)
        if self._stream.crc not in (None, cursor.crc):
            raise Damaged("its checksum does not match")


@functools.lru_cache(maxsize=8)
def _index(stream: Stream, stamp: Hashable, process_id: int) -> _Index:
    return _Index(stream)
