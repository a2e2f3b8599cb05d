"""Saves a picture or a volume as MRC2014."""

from __future__ import annotations

import math

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter
from slabwise.formats.container import Opened
from slabwise.formats.microscopes.mrc import HEADER_BYTES, open_image
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import image_roles
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.runtime.extras import require

_MODES = {"int8": 0, "int16": 1, "float32": 2, "uint16": 6, "float16": 12}
_VERSION = 20141


class MrcWriter(FileWriter):
    """The format has no unsigned bytes, so those and masks are widened, as mrcfile does."""

    def __init__(self, path: str, request: SaveRequest) -> None:
        self._fields = require("mrcfile.dtypes", "microscopes", "saving as MRC").HEADER_DTYPE
        request.refuse("MRC", "chunks", "shards", "access", "zarr_format", "compression")
        roles = image_roles(request.meta)
        if 0 in request.shape or sorted(roles) not in (["x", "y"], ["x", "y", "z"]):
            raise ValueError(
                f"MRC stores the axes z, y and x, and not the shape {request.shape} with the axes "
                f"{request.meta.names}; select one frame or channel, or save as .zarr"
            )
        stored = {"uint8": "uint16", "bool": "int8"}.get(request.dtype.name, request.dtype.name)
        if stored not in _MODES:
            raise request.unstorable("MRC", '"float32"')
        order = sorted(range(len(roles)), key=lambda axis: roles[axis], reverse=True)
        super().__init__(path, request, order)
        self._dtype = np.dtype(stored).newbyteorder("<")
        self._axes = [request.meta.axes[axis] for axis in order]
        self.encoding_bytes += 16 * math.prod(self.chunks)
        self._summaries: dict[int, tuple[float, ...]] = {}
        if request.meta.affine is not None or min(axis.spacing for axis in self._axes) < 0:
            warn("MRC has no place for an orientation, so only the voxel size and origin are kept")

    def describe(self) -> str:
        return f"MRC, mode {_MODES[self._dtype.name]}"

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        self._write_run(HEADER_BYTES, cell, chunk)
        with np.errstate(all="ignore"):
            mean, variance = chunk.mean(dtype=float), chunk.var(dtype=float)
        self._summaries[number] = chunk.size, float(chunk.min()), float(chunk.max()), mean, variance

    def _finish(self) -> None:
        header = np.zeros((), self._fields.newbyteorder("<"))
        lengths, axes = (*self._shape[::-1], 1), self._axes[::-1]
        for name, length in zip("xyz", lengths):
            header[f"n{name}"] = header[f"m{name}"] = length
        for name, length, axis in zip("xyz", lengths, axes):
            # A size of 0 says that it is not known.
            factor = conversion(axis.unit or "angstrom", "angstrom") if axis.has_spacing else 0
            header["cella"][name] = abs(axis.spacing) * length * (factor or 0)
            header["origin"][name] = axis.origin * (factor or 0)
        sizes, lows, highs, means, variances = np.transpose(
            [*map(self._summaries.get, sorted(self._summaries))]
        )
        with np.errstate(all="ignore"):
            mean = np.average(means, weights=sizes)
            spread = math.sqrt(np.average(variances + (means - mean) ** 2, weights=sizes))
        # Values in this order say that they are not known.
        found = (
            (lows.min(), highs.max(), mean, spread) if math.isfinite(spread) else (0, -1, -2, -1)
        )
        fields = dict(zip(("dmin", "dmax", "dmean", "rms"), found))
        fields |= {"mode": _MODES[self._dtype.name], "ispg": len(axes) - 2, "nversion": _VERSION}
        fields |= {"mapc": 1, "mapr": 2, "maps": 3, "cellb": (90, 90, 90)}
        for name, value in {**fields, "map": b"MAP ", "machst": (0x44, 0x44, 0, 0)}.items():
            header[name] = value
        self._write_at(0, header.tobytes())

    def reopen(self) -> Opened:
        return open_image(self._saved_file(), 0, 0)
