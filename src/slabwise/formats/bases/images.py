"""The small protocol by which a module, ours or another package's, reads a format.

The module has `open_image(file, scene, level)`. If a file can hold several images, it also has
`scenes(file)`, which lists their names, and if they can be pyramids, `levels(file, scene)`.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.formats.container import (
    Container,
    Contents,
    Opened,
    check_level,
    no_such_key,
    only_key,
    refuse_key,
)
from slabwise.geometry.grids import cell_box, regular_grid
from slabwise.geometry.metadata.describe import restated
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Box, Shape, box_shape, check_shape, slab_shape
from slabwise.geometry.tuning import tuning
from slabwise.graph.reader import native
from slabwise.runtime.counters import count
from slabwise.storage.compressors import check_chunk
from slabwise.storage.files import File, naming_damage


class Image(Protocol):
    """One array of a file, as a format's `open_image` returns it.

    It must pickle, and be safe in threads and after a fork, so it holds no open file.
    It may also have `files`, which lists the other files that it reads, and `reading()`, a context
    manager that surrounds each pass.
    """

    shape: Shape
    dtype: Any
    chunks: Any
    """The shape that is decoded at once, or None if any box costs only its own bytes."""
    metadata: Any
    """The arguments of `Array.with_meta`, as a dict."""

    def read(self, box: Box) -> NDArray[Any]:
        """The values in a slice of each axis. With `chunks`, the box is one chunk."""


class ImageReader(FileReader):
    """Makes a `Reader` of an `Image`, and checks the shape and dtype of all that it gives."""

    def __init__(self, image: Image, file: File, format: str) -> None:
        check_shape(shape := tuple(map(operator.index, image.shape)))
        dtype, self.reads_parts = np.dtype(image.dtype), image.chunks is None
        chunks = image.chunks or slab_shape(shape, tuning.raw_chunk_bytes // max(dtype.itemsize, 1))
        if len(chunks) != len(shape):
            raise ValueError(f"the {format} reader gives {shape} the chunks {chunks}")
        chunks = tuple(max(min(edge, length), 1) for edge, length in zip(chunks, shape))
        check_chunk(chunks, dtype, file.name)
        files = [file, *getattr(image, "files", ())]
        super().__init__(files, dtype, regular_grid(shape, chunks), format)
        self._image = image

    def reading(self) -> contextlib.AbstractContextManager[object]:
        surround = getattr(self._image, "reading", contextlib.nullcontext)
        return surround()

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        box = cell_box(self.grid, chunk, part)
        with naming_damage(self.name):
            values = np.asarray(self._image.read(box))
        # A library may have read from a file that took this one's place.
        self.files[0].check()
        if (values.shape, native(values.dtype)) != (box_shape(box), self.dtype):
            raise ValueError(
                f"the {self.format} reader gave {values.dtype} {values.shape} for {box} of "
                f"{self.name}, where {self.dtype} {box_shape(box)} is expected"
            )
        count(chunks_read=1, bytes_read=values.nbytes)
        return values


def from_image(image: Image | Opened, file: File, format: str) -> Opened:
    """Our own modules may give a `Meta`, which says more than a dict, or a finished reader."""
    if isinstance(image, tuple):
        return image
    reader, meta = ImageReader(image, file, format), image.metadata
    if not isinstance(meta, Meta):
        meta = restated(Meta.blank(len(reader.shape)), reader.shape, **meta)
    return reader, meta


def _is_key(name: str) -> bool:
    return "\\" not in name and not {"", ".", ".."} & set(name.split("/"))


def keys_of(names: Sequence[str]) -> list[str]:
    """Scenes go by their names, unless those could be taken for each other, numbers or paths."""
    are_clear = len(set(names)) == len(names) and all(
        _is_key(name) and not name.removeprefix("-").isdecimal() for name in names
    )
    return list(names) if are_clear else list(map(str, range(len(names))))


def scene_number(name: str, names: Sequence[str], key: str | int | None) -> int:
    keys = keys_of(names)
    text = only_key(name, keys) if key is None or key == "" else str(key)
    if text.removeprefix("-").isdecimal() and -len(keys) <= int(text) < len(keys):
        return int(text) % len(keys)
    if names.count(text) == 1:
        return names.index(text)
    raise no_such_key(name, key, keys)


def open_scene(format: str, module: Any, file: File, key: str | int | None, level: int) -> Opened:
    with naming_damage(file.name):
        if hasattr(module, "scenes"):
            scene = scene_number(file.name, list(module.scenes(file)), key)
        else:
            refuse_key(file.name, key)
            scene = 0
        levels = module.levels(file, scene) if hasattr(module, "levels") else 1
        check_level(file.name, level, levels)
        return from_image(module.open_image(file, scene, level % levels), file, format)


class Scenes(Container):
    """A file's scenes, as a group."""

    def __init__(self, format: str, module: Any, file: File) -> None:
        self.name, self.format, self._file = file.name, format, file
        self._open = module.open_image
        with naming_damage(file.name):
            self._keys = keys_of(list(module.scenes(file)))

    def contents(self) -> Contents:
        return Contents(self._keys, {"": {}})

    def open(self, key: str) -> Opened:
        with naming_damage(self.name):
            image = self._open(self._file, self._keys.index(key), 0)
        return from_image(image, self._file, self.format)
