"""Parses a DICOM file up to its pixels, and reads one frame of those."""

from __future__ import annotations

import io
import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.raw import DEFLATE_INFLATION
from slabwise.formats.dicom.codecs import check_frame, decoder_for
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.regions import Shape
from slabwise.runtime.counters import count
from slabwise.storage.files import MAX_HEADER_BYTES, Damaged, File, Handle, naming_damage
from slabwise.storage.inflate import Stream, head_of

PYDICOM_ERRORS = (ValueError, LookupError, RuntimeError, EOFError, struct.error, zlib.error)

_PIXEL_KEYWORDS = {0x10: "PixelData", 0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData"}
_PIXEL_TYPES = (b"OB", b"OW", b"OF", b"OD", b"UN")
_PIXEL_GROUP = 0x7FE0
_UNDEFINED_LENGTH = 2**32 - 1
_RLE_INFLATION = 64
_TRUSTED_FRAMES = 1024
"""A compressed file that declares more has its frames counted, at the cost of a read each."""


@dataclass(frozen=True, eq=False)
class Pixels:
    """The pixel data of one file."""

    file: File
    start: int
    size: int
    syntax: Any
    options: dict[str, Any]
    deflated_from: int | None
    """Where the file's deflate stream begins, if it has one. `start` then counts in its content."""

    @property
    def shape(self) -> Shape:
        rows, columns, samples = (self.options[n] for n in ("rows", "columns", "samples_per_pixel"))
        return (rows, columns) if samples == 1 else (rows, columns, samples)

    @property
    def dtype(self) -> np.dtype[Any]:
        is_float = self.options["pixel_keyword"] != "PixelData"
        kind = "f" if is_float else "ui"[self.options["pixel_representation"]]
        return np.dtype(f"{kind}{max(self.options['bits_allocated'] // 8, 1)}")

    @property
    def frame_count(self) -> int:
        return int(self.options["number_of_frames"])

    def read(self, index: int) -> NDArray[Any]:
        # pydicom warns of every frame that bends the standard.
        with naming_damage(self.file.name), self._opened() as handle, ignoring_warnings():
            try:
                handle.seek(self.start)
                values = self._decoded(handle, index)
            except PYDICOM_ERRORS as error:
                problem = " ".join(str(error).split())
                raise Damaged(f"its pixels are truncated or corrupt ({problem})") from None
        count(chunks_read=1, bytes_read=min(self.size, self.file.size) // self.frame_count)
        return np.asarray(values)

    def _opened(self) -> io.BufferedReader:
        if self.deflated_from is None:
            return BoundedReader(self.file.open(), self.file.size)
        end = self.start + self.size
        # A stream that ends with the pixels would inflate all that follows them, however long.
        stream = Stream(self.file, self.deflated_from, end + 1, "raw", is_counted=False)
        return BoundedReader(Handle(self.file.name, end, stream.read), end)

    def _decoded(self, handle: io.BufferedReader, index: int) -> Any:
        from pydicom import encaps

        decoder = decoder_for(self.syntax)
        if self.syntax.is_encapsulated:
            options = dict(self.options)
            offsets = options.pop("extended_offsets", None)
            data = encaps.get_frame(
                handle, index, number_of_frames=self.frame_count, extended_offsets=offsets
            )
            check_frame(data, self.syntax, self.shape, self.dtype)
            options["number_of_frames"] = 1
            return decoder.as_array(encaps.encapsulate([data]), index=0, **options)[0]
        if self.options["bits_allocated"] != 1:
            return decoder.as_array(handle, index=index, **self.options)[0]
        # pydicom reads a byte too few of some frames that begin in the middle of one.
        size = math.prod(self.shape)
        first_byte, first_bit = divmod(index * size, 8)
        handle.seek(self.start + first_byte)
        packed = np.frombuffer(handle.read(math.ceil((first_bit + size) / 8)), np.uint8)
        return np.unpackbits(packed, bitorder="little")[first_bit:][:size].reshape(self.shape)


class BoundedReader(io.BufferedReader):
    """pydicom asks for as many bytes as an element claims, and Python would set that many aside."""

    def __init__(self, raw: io.RawIOBase, size: int) -> None:
        super().__init__(raw, 2**10)
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))


class _InflatedHeader(io.BytesIO):
    """The content of a deflated file, inflated only about as far as it is read."""

    def __init__(self, file: File, offset: int) -> None:
        super().__init__()
        self.offset, self._file, self._inflated = offset, file, 0

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        end = position + (size or 0)
        if end > MAX_HEADER_BYTES:
            raise Damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        if end > self._inflated:
            self._inflated = min(max(2 * end, 2**14), MAX_HEADER_BYTES)
            self.seek(0)
            self.write(head_of(self._file, self.offset, "raw", self._inflated))
            self.seek(position)
        return super().read(size)


def read_header(file: File) -> tuple[Any, Pixels | None]:
    """pydicom's dataset, and the pixels if there are any."""
    import pydicom

    with BoundedReader(file.open(), file.size) as handle:
        if file_meta := _meta_if_deflated(handle):
            content = _InflatedHeader(file, handle.tell())
            dataset = pydicom.filereader.read_dataset(
                content, False, True, stop_when=lambda tag, *_: tag >> 16 == _PIXEL_GROUP
            )
            dataset.file_meta = pydicom.dataset.FileMetaDataset(file_meta)
            return dataset, _find_pixels(file, content, dataset, content.offset)
        dataset = pydicom.dcmread(handle, stop_before_pixels=True, force=True)
        return dataset, _find_pixels(file, handle, dataset, None)


def _meta_if_deflated(handle: io.BufferedReader) -> Any:
    """`dcmread` would inflate such a file whole, whatever that came to."""
    from pydicom import filereader, uid

    deflated = uid.DeflatedExplicitVRLittleEndian
    if deflated.encode() not in handle.peek():
        return None
    filereader.read_preamble(handle, True)
    meta = filereader.read_dataset(handle, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") == deflated:
        return meta
    handle.seek(0)
    return None


def _find_pixels(
    file: File, handle: io.BufferedIOBase, dataset: Any, deflated_from: int | None
) -> Pixels | None:
    from pydicom import uid
    from pydicom.pixels import as_pixel_options

    (is_implicit, is_little), element = dataset.original_encoding, handle.read(8)
    if "Rows" not in dataset or not element:
        return None
    syntax = dataset.file_meta.get("TransferSyntaxUID") or (
        uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    )
    decoder_for(syntax)
    options = as_pixel_options(dataset, pixel_keyword="PixelData")
    options["number_of_frames"] = max(int(options["number_of_frames"]), 1)
    # Some files say that they name each element's type, and do not.
    is_implicit = is_implicit or element[4:6] not in _PIXEL_TYPES
    element += b"" if is_implicit else handle.read(4)
    if len(element) < 8:
        raise Damaged(f"it is truncated at {file.size:,} bytes, before its pixels")
    order = "<" if is_little else ">"
    group, number = struct.unpack(f"{order}HH", element[:4])
    (size,), start = struct.unpack(f"{order}I", element[-4:]), handle.tell()
    if group != _PIXEL_GROUP or number not in _PIXEL_KEYWORDS:
        raise Damaged("it is truncated, or has no pixels")
    options["pixel_keyword"] = _PIXEL_KEYWORDS[number]
    if not is_implicit:
        options["pixel_vr"] = element[4:6].decode("ascii", "replace")
    if size == _UNDEFINED_LENGTH:
        size = file.size - start
    file.require(start + size if deflated_from is None else size // DEFLATE_INFLATION)
    pixels = Pixels(file, start, size, syntax, options, deflated_from)
    _check_claims(pixels, handle)
    return pixels


def _check_claims(pixels: Pixels, handle: Any) -> None:
    """Raises if the file cannot hold the frames that it declares."""
    from pydicom import encaps, uid

    frames, syntax = pixels.frame_count, pixels.syntax
    if 0 in pixels.shape:
        raise Damaged(f"it declares frames of the shape {pixels.shape}")
    if frames > pixels.file.size:
        raise Damaged("it declares more frames than it has bytes")
    bits = frames * math.prod(pixels.shape) * pixels.options["bits_allocated"]
    if syntax == uid.RLELossless:
        bits //= _RLE_INFLATION
    elif syntax.is_encapsulated:
        bits = 0
    elif pixels.options.get("photometric_interpretation") == "YBR_FULL_422":
        bits = bits * 2 // 3
    if bits > 8 * pixels.size:
        raise Damaged(f"its pixels are truncated at {pixels.size:,} bytes")
    if syntax.is_encapsulated and frames > _TRUSTED_FRAMES:
        listed = len(encaps.parse_basic_offsets(handle))
        listed = listed or len(pixels.options.get("extended_offsets", [b""])[0]) // 8
        if (found := listed or encaps.parse_fragments(handle)[0]) < frames:
            raise Damaged(f"it declares {frames:,} frames, and has only {found:,}")
