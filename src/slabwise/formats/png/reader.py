"""PNG, through imagecodecs. A picture is one chunk. A palette is applied, except to labels."""

from __future__ import annotations

import contextlib
import io
import struct
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.formats.container import Opened, check_level, refuse_key
from slabwise.formats.metadata.resolution import is_for_printing
from slabwise.formats.metadata.unapplied import warn_of_orientation
from slabwise.geometry.grids import regular_grid
from slabwise.geometry.messages.warning import ignoring_warnings, warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Box, Shape
from slabwise.runtime.counters import count
from slabwise.storage.compressors import check_chunk
from slabwise.storage.files import Damaged, File, naming_damage

INDICES = "indices"
"""The key for a picture's indices into its palette. One without a palette is read as usual."""
_SIGNATURE_BYTES = 8
_INDEXED = 3
_SAMPLES = {0: 1, 2: 3, _INDEXED: 3, 4: 2, 6: 4}
"""By colour type."""
_MAX_SECTIONS = 10_000
_USED_SECTIONS = (b"tRNS", b"PLTE", b"pHYs", b"eXIf", b"acTL")
_MAX_SECTION_BYTES = 2**16
_ORIENTATION = 274


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    if key != INDICES:
        refuse_key(file.name, key)
    check_level(file.name, level)
    with naming_damage(file.name):
        width, height, bits, colour = struct.unpack(">IIBB", file.read(16, 10).data)
        if colour not in _SAMPLES or not width or not height:
            raise Damaged("its header is corrupt")
        sections = _sections(file)
    gives_indices = colour == _INDEXED and key == INDICES
    has_added_alpha = b"tRNS" in sections and _SAMPLES[colour] in (1, 3)
    samples = _SAMPLES[colour] + 1 if has_added_alpha else _SAMPLES[colour]
    samples = 1 if gives_indices else samples
    shape = (height, width) if samples == 1 else (height, width, samples)
    reader = PngReader(file, shape, np.dtype("u2" if bits == 16 else "u1"), gives_indices)
    channels = (Axis("c", is_colour=length >= 3) for length in shape[2:])
    meta = Meta((*_pixel_axes(sections.get(b"pHYs", b"")), *channels))
    _warn_of_unapplied(file.name, sections)
    if gives_indices:
        palette = sections.get(b"PLTE", b"")
        colours = [list(palette[i : i + 3]) for i in range(0, len(palette), 3)]
        meta = replace(meta, attrs={"palette": colours})
    return reader, meta


def _sections(file: File) -> dict[bytes, bytes]:
    """The start of each section that we use, by its type. These come before the pixels."""
    sections, position = {}, _SIGNATURE_BYTES
    for _ in range(_MAX_SECTIONS):
        length, kind = struct.unpack(">I4s", file.read(position, 8).data)
        if kind == b"IDAT":
            break
        if kind in _USED_SECTIONS:
            sections[kind] = bytes(file.read(position + 8, min(length, _MAX_SECTION_BYTES)))
        position += length + 12
    return sections


def _pixel_axes(section: bytes) -> list[Axis]:
    """From pHYs, which has the pixels per unit along x and y, and then 1 if that is the metre."""
    counts = struct.unpack(">II", section[:8])[::-1] if section[8:] == b"\1" else (0, 0)
    if not all(counts) or any(is_for_printing(1e6 / n, is_in_inches=True) for n in counts):
        return [Axis("y"), Axis("x")]
    return [stated_axis(name, 1e6 / n, "µm") for name, n in zip("yx", counts)]


def _warn_of_unapplied(name: str, sections: dict[bytes, bytes]) -> None:
    if (frames := int.from_bytes(sections.get(b"acTL", b"")[:4], "big")) > 1:
        warn(
            f"{name} is an animation of {frames:,} frames, and only its first picture is read; "
            "imagecodecs.apng_decode reads them all"
        )
    if b"eXIf" in sections:
        from PIL import Image

        exif = Image.Exif()
        with ignoring_warnings(), contextlib.suppress(SyntaxError, struct.error):
            exif.load(sections[b"eXIf"])
        warn_of_orientation(name, exif.get(_ORIENTATION))


def _decode_indices(data: bytes) -> NDArray[Any]:
    """imagecodecs always applies a palette. `Image.open` would refuse a large picture."""
    from PIL.PngImagePlugin import PngImageFile

    try:
        return np.asarray(PngImageFile(io.BytesIO(data)))
    except (OSError, SyntaxError) as error:
        raise ValueError(error) from None


class PngReader(FileReader):
    """Decodes a whole picture, into its colours or into its indices into a palette."""

    def __init__(self, file: File, shape: Shape, dtype: np.dtype[Any], gives_indices: bool) -> None:
        check_chunk(shape, dtype, file.name)
        super().__init__([file], dtype, regular_grid(shape, shape), "PNG")
        self._gives_indices = gives_indices

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        import imagecodecs

        file = self.files[0]
        decode: Any = _decode_indices if self._gives_indices else imagecodecs.png_decode
        with naming_damage(self.name):
            data = file.head(file.size)
            try:
                values: NDArray[Any] = decode(data)
            except (RuntimeError, ValueError) as error:
                raise Damaged(f"it is truncated or corrupt ({error})") from None
            if (values.shape, values.dtype) != (self.shape, self.dtype):
                raise Damaged(f"it decodes to {values.shape}, and its header says {self.shape}")
        count(chunks_read=1, bytes_read=file.size)
        return values
