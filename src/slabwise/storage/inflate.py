"""Reads any range of bytes from a gzip, zlib, raw deflate, bzip2 or LZMA stream.

Such a stream can only be inflated from its start. So we keep the inflaters where recent reads
ended, and reading in order inflates everything once.

ISA-L inflates twice as fast as zlib, but cannot copy its state. A stream that is read backwards
therefore gets zlib, whose state we copy at intervals. Going back then costs at most one interval.

Any read that reaches the end verifies the checksum.
"""

from __future__ import annotations

import bz2
import functools
import io
import lzma
import threading
import zlib
from dataclasses import dataclass, replace
from typing import Any

from slabwise.runtime.buffers import allocate
from slabwise.runtime.counters import count
from slabwise.runtime.process_local import ProcessLocal
from slabwise.storage.compressors import isal
from slabwise.storage.files import Bytes, Damaged, File

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS, "raw": -zlib.MAX_WBITS}
GZIP_MAGIC = b"\x1f\x8b"
_MAX_CHECKPOINTS = 128
"""Each holds about 40 kB."""
_SHORTEST_INTERVAL = 2**20
_CURSORS = 4
_FAST_STARTS = 2
_INPUT_BYTES = 2**18
_OUTPUT_BYTES = 2**19
MAX_SURPLUS_BYTES = 2**26
"""How much is inflated beyond the values, only to reach the checksum."""


@dataclass(frozen=True)
class Stream:
    """Compressed data that starts at `offset` of a file and inflates to at least `size` bytes."""

    file: File
    offset: int
    size: int
    codec: str = "gzip"
    crc: int | None = None
    """What the CRC-32 must be, for a raw stream, which has none of its own."""
    is_counted: bool = True
    """False where the caller counts what it reads."""
    preamble: bytes = b""
    """The header of an LZMA stream, where the file holds it in another form."""

    def read(self, start: int, length: int) -> Bytes:
        return _index_of(self).read(start, length)

    def nearest(self, start: int) -> int:
        """Where inflating would begin for a read from `start`, once current reads are done."""
        return _index_of(self).nearest(start)


def head_of(file: File, offset: int, codec: str, length: int) -> bytes:
    """The first `length` bytes of a stream's content, or all of it if it is shorter."""
    stream = Stream(file, offset, length, codec, is_counted=False)
    cursor, head = _Cursor(0, offset, _inflater(stream, is_fast=False)), b""
    with file.open() as handle:
        while len(head) < length and not _is_exhausted(stream, cursor):
            head += _advance(stream, cursor, handle, length - len(head))
    return head


@dataclass(eq=False)
class _Cursor:
    """An inflater, and how far it has come in the content and in the file."""

    position: int
    file_position: int
    inflater: Any
    crc: int = 0

    def copy(self) -> _Cursor:
        return replace(self, inflater=self.inflater.copy())


def _inflater(stream: Stream, is_fast: bool) -> Any:
    if stream.codec == "bzip2":
        return bz2.BZ2Decompressor()
    if stream.codec == "lzma":
        inflater = lzma.LZMADecompressor(lzma.FORMAT_ALONE)
        try:
            inflater.decompress(stream.preamble)
        except lzma.LZMAError as error:
            raise Damaged(f"its compressed data is corrupt ({error})") from None
        return inflater
    return (isal() if is_fast else zlib).decompressobj(_WINDOW_BITS[stream.codec])


def _is_exhausted(stream: Stream, cursor: _Cursor) -> bool:
    is_single = stream.codec in ("raw", "zlib", "lzma")
    return bool(cursor.inflater.eof and (is_single or cursor.file_position >= stream.file.size))


def _advance(stream: Stream, cursor: _Cursor, file: io.RawIOBase, wanted: int) -> bytes:
    """Inflates up to `wanted` more bytes."""
    truncated = Damaged(f"it is truncated, after {cursor.position:,} bytes of content")
    if _is_exhausted(stream, cursor):
        raise truncated
    if cursor.inflater.eof:
        # A file may be several streams in a row.
        cursor.inflater = _inflater(stream, not hasattr(cursor.inflater, "copy"))
    inflater, data = cursor.inflater, b""
    if getattr(inflater, "needs_input", True):
        file.seek(cursor.file_position)
        data = file.read(min(_INPUT_BYTES, wanted + 512)) or b""
    try:
        piece: bytes = inflater.decompress(data, min(wanted, _OUTPUT_BYTES))
    except (zlib.error, isal().error, lzma.LZMAError, OSError) as error:
        raise Damaged(f"its compressed data is corrupt ({error})") from None
    if not (data or piece or inflater.eof) and cursor.file_position >= stream.file.size:
        raise truncated
    left = inflater.unused_data if inflater.eof else getattr(inflater, "unconsumed_tail", b"")
    cursor.file_position += len(data) - len(left)
    cursor.position += len(piece)
    if stream.is_counted:
        count(bytes_read=len(data) - len(left))
    if stream.crc is not None:
        cursor.crc = isal().crc32(piece, cursor.crc)
    return piece


class _Index:
    """The cursors of one stream, from which later reads can go on."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._interval = max(stream.size // _MAX_CHECKPOINTS, _SHORTEST_INTERVAL)
        self._checkpoints: list[_Cursor] = []
        self._recent: list[_Cursor] = []
        self._starts = 0
        self._front = 0
        """Where the read under way began, or else where the last one ended."""
        self._lock = threading.Lock()

    def nearest(self, start: int) -> int:
        known = [self._front, *(c.position for c in self._recent + self._checkpoints)]
        return max((position for position in known if position <= start), default=0)

    def read(self, start: int, length: int) -> Bytes:
        out, stream = allocate((length,)), self._stream
        # One at a time, since a second reader would inflate the first one's stretch again.
        with self._lock, stream.file.open() as file:
            self._front = start
            cursor = self._cursor_before(start)
            while cursor.position < start + length:
                at = cursor.position - start
                piece = _advance(stream, cursor, file, -at if at < 0 else length - at)
                if at >= 0:
                    out.data[at : at + len(piece)] = piece
                last = self._checkpoints[-1].position if self._checkpoints else 0
                if hasattr(cursor.inflater, "copy") and cursor.position >= last + self._interval:
                    self._checkpoints.append(cursor.copy())
            if cursor.position < stream.size:
                self._recent = [*self._recent[1 - _CURSORS :], cursor]
            else:
                self._verify(cursor, file)
            self._front = cursor.position
        return out

    def _cursor_before(self, start: int) -> _Cursor:
        known = (c for c in self._recent + self._checkpoints if c.position <= start)
        best = max(known, key=lambda cursor: cursor.position, default=None)
        if best is None:
            self._starts += 1
            inflater = _inflater(self._stream, self._starts <= _FAST_STARTS)
            return _Cursor(0, self._stream.offset, inflater)
        if best not in self._recent:
            return best.copy()
        self._recent.remove(best)
        return best

    def _verify(self, cursor: _Cursor, file: io.RawIOBase) -> None:
        stream = self._stream
        while not cursor.inflater.eof and cursor.position < stream.size + MAX_SURPLUS_BYTES:
            if _advance(stream, cursor, file, _OUTPUT_BYTES) and stream.crc is not None:
                raise Damaged(f"it holds more than the {stream.size:,} bytes that it states")
        if stream.crc not in (None, cursor.crc):
            raise Damaged("its checksum does not match")
        if not self._checkpoints:
            self._starts = 0


_indexes = ProcessLocal(lambda: functools.lru_cache(maxsize=64)(_Index))
_indexes_lock = ProcessLocal(threading.Lock)


def _index_of(stream: Stream) -> _Index:
    # `lru_cache` alone could give two threads an index each.
    with _indexes_lock.get():
        return _indexes.get()(stream)
