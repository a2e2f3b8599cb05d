"""The common compressors and checksums, with the checks that their libraries leave out.

Each `decode` returns exactly `size` bytes or raises `Damaged`. Where the size is not known in
advance it is an `AtMost`, or None, for which `MAX_CHUNK_BYTES` is the limit.
"""

from __future__ import annotations

import bz2
import ctypes
import functools
import lzma
import math
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import Shape
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.chunks.reading import BLOSC_HEADER_BYTES
from slabwise.kernels.cpu.chunks.unshuffling import BYTE_SHUFFLE, SHUFFLES, has_planes, unshuffle
from slabwise.kernels.cpu.pointers import address_of, c_function
from slabwise.runtime.buffers import allocate, contiguous
from slabwise.storage import crc32c
from slabwise.storage.files import Bytes, Damaged

MAX_CHUNK_BYTES = 2**31 - 17
"""Blosc's limit, which we apply to every chunk."""
CHECKSUM_BYTES = 4
DEFLATE_LEVEL = 1
BLOSC_BLOCK_BYTES = 2**18
_QUICK_LEVEL = 5
_QUICK_BLOCK_BYTES = 2**15
"""Blosc takes two blocks from the heap in each call. Before version 2.38, glibc does not reuse such
aligned memory at once, so each thread keeps up to eight of those pairs outside the budget."""
_UNSHUFFLED_SIZES = range(2**14, 2**23)
"""Smaller chunks gain nothing, and larger ones would need too large a second buffer."""
_UNWRITTEN_MARK = 0xA7
_LZMA_MEMORY_BYTES = 2**26 + 2**22
"""Enough for the dictionary of xz's highest level, however small the chunk is."""
_ZSTD_GROWTH = 8
_SHORT_STREAMS = 64
_SHORTEST_STREAM_BYTES = 2**12


class AtMost(NamedTuple):
    """An upper limit on a decoded size, for data whose exact size is not known in advance."""

    limit: int


Size = int | AtMost | None


def limit_of(size: Size) -> int:
    if isinstance(size, AtMost):
        return min(size.limit, MAX_CHUNK_BYTES)
    return MAX_CHUNK_BYTES if size is None else size


def when_encoded(size: Size) -> AtMost:
    """An upper limit on the size of so many bytes after any compressor has encoded them."""
    return AtMost(2 * limit_of(size) + 2**16)


@functools.cache
def _numcodecs() -> Any:
    import numcodecs

    # Blosc's own pool would take a global lock, and does not survive a fork.
    numcodecs.blosc.use_threads = False
    return numcodecs


def isal() -> Any:
    """zlib's interface to ISA-L, which inflates twice and deflates four times as fast."""
    from isal import isal_zlib

    return isal_zlib


def deflate(data: Any, wbits: int = zlib.MAX_WBITS) -> bytes:
    """Compresses with ISA-L, to about the size that zlib's level 1 gives."""
    return bytes(isal().compress(data, DEFLATE_LEVEL, wbits))


def _number_at(data: Bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4].tobytes(), "little")


def check_chunk(chunks: Shape, dtype: np.dtype[Any], owner: str) -> None:
    if (size := math.prod(chunks) * dtype.itemsize) > MAX_CHUNK_BYTES:
        raise ValueError(
            f"{owner} has chunks of {chunks}, which hold {format_bytes(size)}, "
            f"and the limit is {format_bytes(MAX_CHUNK_BYTES)}"
        )


def check_size(found: int, size: Size) -> None:
    if isinstance(size, int) and found != size:
        raise Damaged(f"it decodes to {found:,} bytes where {size:,} are expected")
    if found > limit_of(size):
        raise Damaged(f"it decodes to more than the limit of {limit_of(size):,} bytes")


def _decode_blosc(data: Bytes, size: Size) -> Bytes:
    # Blosc trusts its header, and reads past the end of a truncated chunk.
    if len(data) < BLOSC_HEADER_BYTES or _number_at(data, 12) > len(data):
        raise Damaged(f"it is truncated at {len(data):,} bytes, or is not Blosc data")
    check_size(found := _number_at(data, 4), size)
    out = allocate((found,))
    (version, _, flags, item_bytes), block_bytes = data[:4].tolist(), _number_at(data, 8)
    suits = found in _UNSHUFFLED_SIZES and sys.byteorder == "little" and jit.is_worth_starting(0)
    if suits and has_planes(version, flags, item_bytes, found, block_bytes):
        planes, unflagged = allocate((found,)), allocate(data.shape)
        unflagged[:] = data
        unflagged[2] = flags & ~SHUFFLES
        _numcodecs().blosc.decompress(unflagged, planes)
        unshuffle(planes, block_bytes, item_bytes, out)
    elif found:
        _numcodecs().blosc.decompress(data, out)
    return out


def _decode_lz4(data: Bytes, size: Size) -> Bytes:
    check_size(found := _number_at(data, 0), size)
    _numcodecs().lz4.decompress(data, out := allocate((found,)))
    return out


def _decode_bare_lz4(data: Bytes, size: Size) -> Bytes:
    """A block without the size that numcodecs puts before it."""
    return _decode_lz4(np.concatenate([np.array([size], "<u4").view(np.uint8), data]), size)


def _decode_hdf5_lz4(data: Bytes, size: Size) -> Bytes:
    """The framing of HDF5's LZ4 filter: the total, the block size, and blocks with their sizes."""
    check_size(total := int.from_bytes(data[:8].tobytes()), size)
    block, position, out = int.from_bytes(data[8:12].tobytes()), 12, allocate((total,))
    for start in range(0, total, block):
        place = out[start : start + block]
        length = int.from_bytes(data[position : position + 4].tobytes())
        body, position = data[position + 4 : position + 4 + length], position + 4 + length
        if len(body) != length or not length:
            raise Damaged(f"it is truncated at {len(data):,} bytes")
        if length != len(place):
            body = decode("bare-lz4", body, len(place))
        place[:] = body
    return out


def _decode_zstd(data: Bytes, size: Size) -> Bytes:
    if not (isinstance(size, int) and size):
        return _decode_zstd_within(data, size)
    # The library does not say how much it wrote. If our mark is gone, it wrote to the end.
    out = allocate((size,))
    out[-1] = _UNWRITTEN_MARK
    _numcodecs().zstd.decompress(data, out)
    if out[-1] == _UNWRITTEN_MARK:
        check_size(len(_numcodecs().zstd.decompress(data)), size)
    return out


def _decode_zstd_within(data: Bytes, size: Size) -> Bytes:
    """Decodes zstd of unknown size, with a buffer that grows until it is large enough.

    A frame need not state its size. Unlike numcodecs, imagecodecs says how much it wrote.
    """
    import imagecodecs

    limit, room = limit_of(size), _ZSTD_GROWTH * len(data) + 2**16
    while True:
        try:
            out = allocate((min(room, limit),))
            decoded = imagecodecs.zstd_decode(data.data, out=out.data)  # type: ignore[arg-type]
        except imagecodecs.ZstdError as error:
            if "too small" not in str(error):
                raise
            if room >= limit:
                raise Damaged(f"it decodes to more than {limit:,} bytes") from None
            room *= _ZSTD_GROWTH
        else:
            check_size(len(decoded), size)
            return out[: len(decoded)]


def _decode_streams(start: Callable[[], Any], data: Bytes, size: Size) -> Bytes:
    """Decodes gzip, zlib, bzip2 or xz. The data may be several streams in a row."""
    limit, pieces, filled, rest = limit_of(size), list[bytes](), 0, data.data
    # Each stream costs a copy of all that follows it.
    while len(pieces) < _SHORT_STREAMS + filled // _SHORTEST_STREAM_BYTES:
        stream = start()
        pieces.append(stream.decompress(rest, limit + 1 - filled))
        if (filled := filled + len(pieces[-1])) > limit:
            raise Damaged(f"it decodes to more than {limit:,} bytes")
        if not stream.eof:
            raise Damaged(f"it is truncated at {len(data):,} bytes")
        rest = stream.unused_data
        if not any(rest):
            check_size(filled, size)
            return np.frombuffer(b"".join(pieces), np.uint8)
    raise Damaged(
        f"it has more than the limit of {len(pieces):,} streams in a row that hold almost nothing"
    )


def _stream_decoder(start: Callable[[], Any]) -> Callable[[Bytes, Size], Bytes]:
    return functools.partial(_decode_streams, start)


def _decode_lzma(
    data: Bytes, size: Size, format: int = lzma.FORMAT_AUTO, filters: Any = None
) -> Bytes:
    limit = limit_of(size)
    settings: dict[str, Any] = {"memlimit": max(_LZMA_MEMORY_BYTES, 2 * limit)}
    if format == lzma.FORMAT_RAW:
        # A dictionary that holds the whole chunk is as good as any larger one.
        smaller = {"dict_size": max(limit, 2**12)}
        settings = {
            "filters": [f | smaller if f.get("dict_size", 0) > limit else f for f in filters]
        }
    return _decode_streams(lambda: lzma.LZMADecompressor(format, **settings), data, size)


def checksum(data: Any) -> bytes:
    # google-crc32c takes no memoryview, which older codecs return.
    data = np.frombuffer(data, np.uint8) if isinstance(data, memoryview) else data
    return int(crc32c.fastest()(data)).to_bytes(CHECKSUM_BYTES, "little")


def _decode_crc32c(data: Bytes, size: Size) -> Bytes:
    body = data[:-CHECKSUM_BYTES]
    if checksum(body) != data[-CHECKSUM_BYTES:].tobytes():
        raise Damaged("its checksum does not match")
    check_size(len(body), size)
    return body


def _decode_fletcher32(data: Bytes, size: Size) -> Bytes:
    if len(data) <= CHECKSUM_BYTES:
        raise Damaged(f"it is truncated at {len(data):,} bytes")
    check_size(len(data) - CHECKSUM_BYTES, size)
    _numcodecs().Fletcher32().decode(data)
    return data[:-CHECKSUM_BYTES]


DECODERS: dict[str, Callable[[Bytes, Size], Bytes]] = {
    "blosc": _decode_blosc,
    "lz4": _decode_lz4,
    "zstd": _decode_zstd,
    "gzip": _stream_decoder(lambda: isal().decompressobj(16 + zlib.MAX_WBITS)),
    "zlib": _stream_decoder(lambda: isal().decompressobj()),
    "bz2": _stream_decoder(bz2.BZ2Decompressor),
    "crc32c": _decode_crc32c,
}
"""By the names that Zarr gives them."""
_ALL_DECODERS: dict[str, Callable[..., Bytes]] = DECODERS | {
    "xz": _decode_lzma,
    "fletcher32": _decode_fletcher32,
    "bare-lz4": _decode_bare_lz4,
    "hdf5-lz4": _decode_hdf5_lz4,
}


def decode(name: str, data: Bytes, size: Size, **settings: Any) -> Bytes:
    try:
        return _ALL_DECODERS[name](data, size, **settings)
    except (RuntimeError, ValueError, OSError, lzma.LZMAError, isal().error) as error:
        raise Damaged(f"{name} cannot decode it ({error})") from None


def encode_blosc(
    values: NDArray[Any], inner: str, level: int, shuffle: int, block_bytes: int = BLOSC_BLOCK_BYTES
) -> bytes | memoryview:
    """`values` must be typed, because Blosc shuffles by their item size."""
    if address := c_function("numcodecs.blosc", "blosc_compress_ctx"):
        # Large `bytes` between Blosc's own buffers fragment the heap, which breaks the budget.
        values, out = contiguous(values), allocate((values.nbytes + BLOSC_HEADER_BYTES,))
        compress = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 10)(address)
        given = level, shuffle, values.itemsize, values.nbytes, address_of(values)
        length = compress(*given, address_of(out), len(out), inner.encode(), block_bytes, 1)
        if length > 0:
            return out[:length].data
    blosc = _numcodecs().blosc
    return bytes(blosc.compress(values, inner.encode(), level, shuffle, block_bytes))


def encode_strings(values: NDArray[Any]) -> Bytes:
    return np.frombuffer(_numcodecs().VLenUTF8().encode(values.astype(object)), np.uint8)


def encode_quickly(values: NDArray[Any]) -> bytes | memoryview:
    """Compresses contiguous values with Blosc's LZ4, which is faster than a disk."""
    words = values.reshape(-1).view(f"u{math.gcd(values.itemsize, 8)}")
    return encode_blosc(words, "lz4", _QUICK_LEVEL, BYTE_SHUFFLE, _QUICK_BLOCK_BYTES)
