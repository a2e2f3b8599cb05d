"""Writes OME-TIFF. We compress strips or tiles on all threads, and tifffile files them in order."""

from __future__ import annotations

import math
import operator
import os
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter, bytes_of, number_of
from slabwise.formats.container import Opened
from slabwise.formats.metadata.record import as_json, to_record
from slabwise.formats.tiff.levels import Levels
from slabwise.formats.tiff.ome_writing import OME_TYPES, ome_xml
from slabwise.formats.tiff.opening import open_file
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.grids import cell_count
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import counted
from slabwise.geometry.metadata.placing import image_roles, in_roles
from slabwise.geometry.metadata.pyramids import MAX_LEVELS
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Shape, even_edge
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.runtime.budget import Account
from slabwise.runtime.counters import count
from slabwise.runtime.options import setting
from slabwise.storage.compressors import deflate

_STRIP_BYTES = 2**18
_TILE_EDGE = 512
_WIDEST_STRIP = 4096
"""ImageJ's own reader knows no tiles, so only planes wider than this get them."""
_PAGE_OVERHEAD_BYTES = 512
_USUAL_QUALITY = 90
_FULL_COLOUR_QUALITY = 90
"""Below this quality, colour is stored at half the resolution, as other writers of JPEG do."""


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


def _jpeg_quality(request: SaveRequest) -> int | None:
    if request.compression != "jpeg":
        request.refuse(f"the compression {request.compression!r}", "quality")
        return None
    if request.meta.kind == "labels" or request.dtype == bool:
        raise ValueError(
            "JPEG changes values, and so would turn labels or a mask into others; leave the "
            "compression out"
        )
    if request.dtype != np.uint8:
        raise ValueError(
            f"JPEG stores only uint8, and not {request.dtype}; leave the compression out, or scale "
            "the values with sw.window first"
        )
    if request.colour_axis is not None and request.shape[request.colour_axis] == 4:
        raise ValueError("JPEG has no alpha channel; keep only the first three, with [..., :3]")
    quality = _USUAL_QUALITY if request.quality is None else request.quality
    if isinstance(quality, bool) or quality not in range(1, 101):
        raise ValueError(
            f"{spelled('quality')} must be a whole number from 1 to 100, not {quality!r}"
        )
    return int(quality)


class TiffWriter(FileWriter):
    """Saves an array as an OME-TIFF file."""

    def __init__(self, path: str, request: SaveRequest) -> None:
        request.refuse("TIFF", "chunks", "shards", "access", "zarr_format")
        self._quality = _jpeg_quality(request)
        self._compresses = bool(self._quality) or request.compresses("TIFF", "jpeg")
        levels = 1 if request.levels is None else operator.index(request.levels)
        if not 1 <= levels <= MAX_LEVELS:
            raise ValueError(f"levels must be from 1 to {MAX_LEVELS}, not {levels}")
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
        is_wide = columns > _WIDEST_STRIP and request.dtype != bool
        self._is_tiled = is_wide or request.levels is not None or bool(self._quality)
        row_bytes = columns * self._samples * request.dtype.itemsize
        self._segment = even_edge(rows, _STRIP_BYTES // row_bytes), columns
        if self._is_tiled:
            self._segment = min(_TILE_EDGE, -(-rows // 16) * 16), _TILE_EDGE
        self._counting = len(shape) - len(last)
        chunks = (*[1] * self._counting, *self._segment, *shape[self._counting + 2 :])
        super().__init__(path, request, order, chunks)
        is_discrete = request.meta.kind == "labels" or request.dtype == bool
        method = "mode" if is_discrete else "mean"
        self._levels = Levels(shape, request.dtype, chunks, self._counting, levels, method)
        meta = in_roles(request.meta, roles).transposed(order)
        attrs = {name: as_json(name, value) for name, value in meta.attrs.items()}
        kept = _with_own_names(meta, request.meta.transposed(order))
        record = to_record(kept, axes=list(kept.names or ()), shape=list(shape), attrs=attrs)
        record |= {"halved_levels": levels} if levels > 1 else {}
        self._xml = ome_xml(meta, shape, OME_TYPES[request.dtype.name], self._samples, record)
        self._resolution = _resolution_tags(meta)

    def describe(self) -> str:
        pieces = f"{'tiles' if self._is_tiled else 'strips'} of {self._segment}"
        count = len(self._levels.shapes)
        levels = (
            f", {counted(count, 'level')} down to {self._levels.shapes[-1]}" if count > 1 else ""
        )
        compression = "gzip" if self._compresses else "none"
        return f"OME-TIFF{levels}, {pieces}, compression {'jpeg' if self._quality else compression}"

    def stored_bytes(self, chunk: Values) -> int:
        if not self._quality:
            return super().stored_bytes(chunk)
        return len(self._encoded(chunk.transpose(self._order)))

    def begin(self) -> None:
        super().begin()
        self._pieces = [self._new_pieces(grid) for grid in self._levels.grids]
        if len(self._pieces) > 1:
            account = self._cleanup.enter_context(Account())
            account.held_bytes = int(setting("memory") * tuning.waiting_tile_share)
            self._levels.hold_up_to(account.held_bytes)

    def _take(self, cell: Shape, chunk: Values, run: Run) -> None:
        for level, own, tile in self._levels.completed_by(cell, chunk, run):
            self._pieces[level].put(number_of(own, self._levels.grids[level]), self._encoded(tile))

    @property
    def _subsampling(self) -> tuple[int, int]:
        return (2, 2) if (self._quality or 0) < _FULL_COLOUR_QUALITY else (1, 1)

    def _encoded(self, chunk: Values) -> Any:
        shape: Shape = chunk.shape[self._counting :]
        chunk = chunk.reshape(shape)
        if self._is_tiled and shape[:2] != self._segment:
            missing = [(0, edge - length) for edge, length in zip(self._segment, shape)]
            # A step to black would ring into the last pixels of a JPEG.
            mode: Any = "edge" if self._quality else "constant"
            chunk = np.pad(chunk, missing + [(0, 0)] * (chunk.ndim - 2), mode)
        if self._quality:
            import imagecodecs

            subsampling = self._subsampling if self._samples > 1 else None
            return imagecodecs.jpeg8_encode(chunk, self._quality, subsampling=subsampling)
        data = bytes_of(np.packbits(chunk, axis=1) if chunk.dtype == bool else chunk)
        return deflate(data) if self._compresses else data

    def _finish(self) -> None:
        import tifffile

        planes, levels = math.prod(self._shape[: self._counting]), self._levels
        tables = planes * _PAGE_OVERHEAD_BYTES * len(levels.grids) + len(self._xml)
        tables += 16 * sum(map(cell_count, levels.grids))
        is_big = sum(own.size for own in self._pieces) + tables > tuning.classic_tiff_bytes
        with tifffile.TiffWriter(self._draft, bigtiff=is_big, byteorder="<", ome=False) as tiff:
            for number, (pieces, shape) in enumerate(zip(self._pieces, levels.shapes)):
                shape = planes, *shape[self._counting :]
                tiff.write(iter(pieces), shape=shape, dtype=self._dtype, **self._tags(number))
        count(bytes_written=os.path.getsize(self._draft))

    def _tags(self, level: int) -> dict[str, Any]:
        """tifffile's arguments. The coarser levels are SubIFDs of the first, as OME-TIFF says."""
        tags: dict[str, Any] = {"metadata": None, "software": "slabwise"}
        tags |= {"tile": self._segment} if self._is_tiled else {"rowsperstrip": self._segment[0]}
        tags["photometric"] = "rgb" if self._samples > 1 else "minisblack"
        tags["compression"] = "jpeg" if self._quality else "zlib" if self._compresses else None
        if self._quality and self._samples > 1:
            tags |= {"photometric": "ycbcr", "subsampling": self._subsampling}
        if self._resolution:
            resolution = [per_unit / 2**level for per_unit in self._resolution["resolution"]]
            tags |= self._resolution | {"resolution": resolution}
        if level:
            return tags | {"subfiletype": 1}
        return tags | {"description": self._xml, "subifds": len(self._pieces) - 1 or None}

    def reopen(self) -> Opened:
        return open_file(self._saved_file(), None, 0)
