"""JPEG and BMP, through Pillow, as micro-CT scanners and cameras write them."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageMode
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile

from slabwise.formats.metadata.unapplied import warn_of_orientation
from slabwise.geometry.messages.warning import ignoring_warnings, warn
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Box
from slabwise.storage.files import Damaged, File


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    """`Image.open` would refuse a large picture."""
    make: Any = BmpImageFile if file.head(2) == b"BM" else JpegImageFile
    with file.buffered() as handle, ignoring_warnings():
        try:
            yield make(handle)
        except (OSError, SyntaxError, ValueError, struct.error) as error:
            raise Damaged(f"it is truncated or corrupt ({error})") from None


class _Picture:
    """A picture is one chunk. A palette that is not grey is left unapplied, as in a TIFF."""

    def __init__(self, file: File) -> None:
        with _opened(file) as picture:
            mode, (width, height) = ImageMode.getmode(picture.mode), picture.size
            orientation = picture.getexif().get(ExifTags.Base.Orientation)
            colours = picture.getpalette() if picture.mode == "P" else None
        samples = (len(mode.bands),) if len(mode.bands) > 1 else ()
        self._file, self.dtype = file, np.dtype(mode.typestr)
        self.shape = self.chunks = (height, width, *samples)
        channels = [Axis("c", is_colour=mode.mode.startswith("RGB"))] if samples else []
        attrs = {"palette": np.reshape(colours, (-1, 3)).tolist()} if colours else {}
        self.metadata = Meta((Axis("y"), Axis("x"), *channels), attrs=attrs)
        warn_of_orientation(file.name, orientation)
        if mode.mode == "CMYK":
            warn(f"the colours of {file.name} are CMYK, and are not converted to RGB")

    def read(self, box: Box) -> NDArray[Any]:
        with _opened(self._file) as picture:
            values = np.asarray(picture)
        # Pillow's true is 255.
        return values.view(np.uint8) != 0 if self.dtype == bool else values


def open_image(file: File, scene: int, level: int) -> _Picture:
    return _Picture(file)
