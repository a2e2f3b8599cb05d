"""Saves a picture as a PNG, or each plane of an array as one, in a folder of their own."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter
from slabwise.formats.container import Opened
from slabwise.formats.paths import open_path
from slabwise.formats.writer import SaveRequest, Writer
from slabwise.geometry.regions import Box, Shape
from slabwise.graph.node import Run, Values
from slabwise.runtime.counters import count
from slabwise.storage.locks import write_lock
from slabwise.storage.staging import StagedFolder, already_there, naming_failures

_FIELD = re.compile(r"\{([A-Za-z_]\w*)(?::0?(\d)d)?\}")


def png_writer(path: str, request: SaveRequest) -> Writer:
    """Each field in the name, as in "frames/t{t}.png", stands for the axis of that name."""
    request.refuse("PNG", "chunks", "shards", "access", "zarr_format", "compression")
    if request.dtype.name not in ("uint8", "uint16"):
        raise TypeError(
            f"PNG stores uint8 or uint16, and not {request.dtype}; convert the values with "
            "sw.window, or with .astype"
        )
    names = list(dict.fromkeys(name for name, _ in _FIELD.findall(os.path.basename(path))))
    counted, colour = list(request.meta.axis_numbers(names)), request.colour_axis
    plane = [i for i in range(len(request.shape)) if i not in counted and i != colour]
    samples = [] if colour is None or colour in counted else [colour]
    if len(plane) != 2 or 0 in request.shape:
        raise ValueError(
            f"a PNG holds one plane, and the array has the shape {request.shape} and the axes "
            f"{request.meta.names}; name each other axis in the target, as in 'frames/t{{t}}.png'"
        )
    if [request.meta.usual_names[i] for i in plane] == ["x", "y"]:
        plane.reverse()
    order = [*counted, *plane, *samples]
    return _Series(path, request, order, names) if names else _Picture(path, request, order)


def _encoded(plane: Values) -> bytes:
    import imagecodecs

    return bytes(imagecodecs.png_encode(np.ascontiguousarray(plane), level=3))


class _Picture(FileWriter):
    def __init__(self, path: str, request: SaveRequest, order: list[int]) -> None:
        super().__init__(path, request, order, tuple(request.shape[axis] for axis in order))

    def describe(self) -> str:
        return "PNG"

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        self._data = _encoded(chunk)

    def _finish(self) -> None:
        self._write_at(0, self._data)

    def reopen(self) -> Opened:
        return open_path(self.path, None, 0)


class _Series(Writer):
    """The whole folder is replaced, so that no picture of an earlier series stays among the new."""

    def __init__(self, path: str, request: SaveRequest, order: list[int], names: list[str]) -> None:
        self.path, self._pattern = os.path.split(path)
        self._request, self._order, self._names = request, order, names
        self.chunks = tuple(
            1 if i in order[: len(names)] else n for i, n in enumerate(request.shape)
        )
        self.encoding_bytes = 3 * math.prod(self.chunks) * request.dtype.itemsize
        self._staged, self._cleanup = StagedFolder(self.path), contextlib.ExitStack()

    def stored_bytes(self, chunk: Values) -> int:
        return len(_encoded(chunk.transpose(self._order)[(0,) * len(self._names)]))

    def describe(self) -> str:
        return f"{math.prod(self._request.shape) // math.prod(self.chunks):,} PNG files"

    def _check(self) -> None:
        found = os.listdir(self.path) if os.path.exists(self.path) else []
        pattern = r"\d+".join(map(re.escape, _FIELD.split(self._pattern)[::3]))
        others = [name for name in found if not re.fullmatch(pattern, name)]
        if others := [name for name in others if name != ".DS_Store"]:
            raise FileExistsError(
                f"{self.path} holds other files, such as {others[0]!r}, so it is never replaced; "
                "give the pictures a folder of their own"
            )
        if found and not self._request.overwrite:
            raise already_there(self.path)

    def begin(self) -> None:
        self._cleanup.enter_context(write_lock(self.path))
        self._check()
        with naming_failures(self.path):
            self._staged.create()

    def _name(self, index: list[int]) -> str:
        def filled(field: re.Match[str]) -> str:
            number = self._names.index(field[1])
            widest = len(str(self._request.shape[self._order[number]] - 1))
            return str(index[number]).zfill(int(field[2] or widest))

        return _FIELD.sub(filled, self._pattern)

    def write(self, box: Box, values: Values, run: Run) -> None:
        planes, starts = values.transpose(self._order), [box[axis].start for axis in self._order]
        for index in np.ndindex(planes.shape[: len(self._names)]):
            run.check()
            name = self._name([own + start for own, start in zip(index, starts)])
            with naming_failures(self.path):
                size = Path(self._staged.path, name).write_bytes(_encoded(planes[index]))
            count(chunks_written=1, bytes_written=size)

    def commit(self) -> None:
        self._check()
        self._staged.commit(replace=True)

    def abort(self) -> None:
        with self._cleanup:
            self._staged.discard()

    def reopen(self) -> Opened:
        return open_path(os.path.join(self.path, self._pattern), None, 0)
