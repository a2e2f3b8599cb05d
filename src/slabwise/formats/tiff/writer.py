"""Writes OME-TIFF. We deflate strips or tiles on all threads, and tifffile files them in order."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter, bytes_of
from slabwise.formats.container import Opened
from slabwise.formats.metadata.record import as_json, to_record
from slabwise.formats.tiff.ome import OME_TYPES, ome_xml
from slabwise.formats.tiff.opening import open_file
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.grids import cell_count
from slabwise.geometry.placing import image_roles, in_roles
from slabwise.geometry.regions import Shape, even_edge
from slabwise.geometry.space import Meta
from slabwise.geometry.tuning import tuning
from slabwise.geometry.units import millimetres_in
from slabwise.graph.node import Values
from slabwise.runtime.counters import count
from slabwise.storage.compressors import deflate

_STRIP_BYTES = 2**18
_TILE_EDGE = 512
_WIDEST_STRIP = 4096
"""ImageJ's own reader knows no tiles, so only planes wider than this get them."""
_PAGE_OVERHEAD_BYTES = 512


def _roles(meta: Meta, colour: int | None) -> list[str]:
    """Colour samples are the channels, or "s" if there are channels beside them."""
    others = tuple(axis for i, axis in enumerate(meta.axes) if i != colour)
    roles = image_roles(replace(meta, axes=others))
    if colour is not None:
        roles.insert(colour, "s" if "c" in roles else "c")
    return roles


def _with_own_names(stored: Meta, given: Meta) -> Meta:
    """Wells or positions that OME can only call time keep their name in our record."""
    axes = list(stored.axes)
    for i, axis in enumerate(given.axes):
        is_other = axis.name and axis.usual_name not in tuple("tczyx")
        if is_other and i not in given.spatial_axes and axis.name not in (stored.names or ()):
            axes[i] = replace(axes[i], name=axis.name, is_space=False)
    return replace(stored, axes=tuple(axes))


def _resolution_tags(meta: Meta) -> dict[str, Any]:
    """tifffile's arguments for the readers that know no OME-XML."""
    steps = {a.name: abs(a.spacing) * (millimetres_in(a.unit) or 0) for a in meta.axes}
    if not all(1e-8 < steps[name] < 1e4 for name in "xy"):
        return {}
    return {"resolution": [10 / steps[name] for name in "xy"], "resolutionunit": "CENTIMETER"}


class TiffWriter(FileWriter):
    """Saves an array as an OME-TIFF file."""

    def __init__(self, path: str, request: SaveRequest) -> None:
        request.refuse("TIFF", "chunks", "shards", "access", "zarr_format")
        self._compresses = request.compresses("TIFF")
        self.copies, self.size_depends_on_values = 2, True
        if request.dtype.name not in OME_TYPES:
            raise request.unstorable("OME-TIFF")
        colour = request.colour_axis
        roles = _roles(request.meta, colour)
        if not {"y", "x"} <= set(roles) or 0 in request.shape:
            raise ValueError(
                "OME-TIFF stores planes of y and x, along at most t, c and z, and not the shape "
                f"{request.shape} with the axes {request.meta.names}; save it as .zarr"
            )
        last = "yx" if colour is None else "yx" + roles[colour]
        order = sorted(range(len(roles)), key=lambda axis: last.find(roles[axis]))
        shape = tuple(request.shape[axis] for axis in order)
        self._samples = 1 if colour is None else shape[-1]
        rows, columns = shape[-len(last) :][:2]
        self._is_tiled = columns > _WIDEST_STRIP and request.dtype != bool
        row_bytes = columns * self._samples * request.dtype.itemsize
        self._segment = even_edge(rows, _STRIP_BYTES // row_bytes), columns
        if self._is_tiled:
            self._segment = min(_TILE_EDGE, -(-rows // 16) * 16), _TILE_EDGE
        self._counting = len(shape) - len(last)
        chunks = (*[1] * self._counting, *self._segment, *shape[self._counting + 2 :])
        super().__init__(path, request, order, chunks)
        meta = in_roles(request.meta, roles).transposed(order)
        attrs = {name: as_json(name, value) for name, value in meta.attrs.items()}
        kept = _with_own_names(meta, request.meta.transposed(order))
        record = to_record(kept, axes=list(kept.names or ()), shape=list(shape), attrs=attrs)
        self._xml = ome_xml(meta, shape, OME_TYPES[request.dtype.name], self._samples, record)
        self._resolution = _resolution_tags(meta)

    def describe(self) -> str:
        pieces = f"{'tiles' if self._is_tiled else 'strips'} of {self._segment}"
        return f"OME-TIFF, {pieces}, compression {'gzip' if self._compresses else 'none'}"

    def begin(self) -> None:
        super().begin()
        self._pieces = self._new_pieces()

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        shape: Shape = chunk.shape[self._counting :]
        chunk = chunk.reshape(shape)
        if self._is_tiled and shape[:2] != self._segment:
            missing = [(0, edge - length) for edge, length in zip(self._segment, shape)]
            chunk = np.pad(chunk, missing + [(0, 0)] * (chunk.ndim - 2))
        data = bytes_of(np.packbits(chunk, axis=1) if chunk.dtype == bool else chunk)
        self._pieces.put(number, deflate(data) if self._compresses else data)

    def _finish(self) -> None:
        import tifffile

        planes = math.prod(self._shape[: self._counting])
        overhead = planes * _PAGE_OVERHEAD_BYTES + 16 * cell_count(self._grid) + len(self._xml)
        is_big = self._pieces.size + overhead > tuning.classic_tiff_bytes
        layout: dict[str, Any] = (
            {"tile": self._segment} if self._is_tiled else {"rowsperstrip": self._segment[0]}
        )
        with tifffile.TiffWriter(self._draft, bigtiff=is_big, byteorder="<", ome=False) as tiff:
            tiff.write(
                iter(self._pieces),
                shape=(planes, *self._shape[self._counting :]),
                dtype=self._dtype,
                photometric="rgb" if self._samples > 1 else "minisblack",
                compression="zlib" if self._compresses else None,
                description=self._xml,
                metadata=None,
                software="slabwise",
                **layout,
                **self._resolution,
            )
        count(bytes_written=os.path.getsize(self._draft))

    def reopen(self) -> Opened:
        return open_file(self._saved_file(), None, 0)
