"""Writes ImageJ's own kind of TIFF, a hyperstack, which opens there without Bio-Formats."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter
from slabwise.formats.container import Opened
from slabwise.formats.tiff.opening import open_file
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.messages.warning import ignoring_warnings, warn
from slabwise.geometry.metadata.placing import image_roles
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import (
    conversion,
    millimetres_in,
    seconds_in,
    symbol,
    unit_name,
)
from slabwise.geometry.regions import Shape
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Values
from slabwise.storage.staging import naming_failures

_ORDER = "tzcyxs"
_SIGNATURE = b"II*\0"
_PAGE_OVERHEAD_BYTES = 256


class ImageJWriter(FileWriter):
    """Its values are one uncompressed run, so ImageJ can also open it as a virtual stack."""

    def __init__(self, path: str, request: SaveRequest) -> None:
        request.refuse("ImageJ's TIFF", "chunks", "shards", "access", "zarr_format")
        if request.compression not in ("auto", "none", None):
            raise ValueError("ImageJ's TIFF is never compressed; for that, save as .ome.tif")
        if request.dtype.name not in ("uint8", "uint16", "int16", "float32"):
            raise request.unstorable("ImageJ's TIFF", '"float32"')
        colour = request.colour_axis
        is_rgb = colour is not None and request.dtype == np.uint8 and request.shape[colour] == 3
        axes = tuple(a for i, a in enumerate(request.meta.axes) if not (is_rgb and i == colour))
        roles = image_roles(replace(request.meta, axes=axes))
        if is_rgb and colour is not None:
            roles.insert(colour, "s")
        if not {"y", "x"} <= set(roles) or 0 in request.shape:
            raise ValueError(
                "ImageJ stores planes of y and x, along at most t, z and c, and not the shape "
                f"{request.shape} with the axes {request.meta.names}; save it as .zarr"
            )
        super().__init__(
            path, request, sorted(range(len(roles)), key=lambda i: _ORDER.find(roles[i]))
        )
        self._axes = {roles[i]: request.meta.axes[i] for i in self._order}
        if request.meta.names and any(
            a.usual_name != role for role, a in self._axes.items() if role != "s"
        ):
            warn(f"ImageJ has only t, z, c, y and x, so {request.meta.names} become {tuple(roles)}")
        if request.meta.affine is not None or min(a.spacing for a in self._axes.values()) < 0:
            warn("ImageJ has no place for an orientation, so only the voxel size is kept")

    def describe(self) -> str:
        return "ImageJ's TIFF, uncompressed"

    def _calibration(self) -> tuple[tuple[float, float], dict[str, Any]]:
        """ImageJ has one unit for all lengths, and counts an origin in pixels, backwards."""
        unit = unit_name(self._axes["x"].unit) if millimetres_in(self._axes["x"].unit) else None
        # A TIFF's resolution is a ratio of two 32-bit numbers.
        if unit and not 1e-4 < abs(self._axes["x"].spacing) < 1e4:
            size_mm = abs(self._axes["x"].spacing) * (millimetres_in(unit) or 1)
            unit = "nanometer" if size_mm < 1e-5 else "micrometer" if size_mm < 1 else "millimeter"
        fields: dict[str, Any] = {"axes": "".join(self._axes).upper()}
        steps = {}
        for name in (name for name in "zyx" if name in self._axes):
            axis = self._axes[name]
            steps[name] = abs(axis.spacing) * (conversion(axis.unit, unit) or 1)
            fields |= {f"{name}origin": -axis.origin / axis.spacing} if axis.origin else {}
        if unit:
            fields["unit"] = {"micrometer": "micron", "angstrom": "angstrom"}.get(
                unit, symbol(unit)
            )
        if self._axes.get("z", Axis()).has_spacing:
            fields["spacing"] = steps["z"]
        if seconds := seconds_in((time := self._axes.get("t", Axis())).unit):
            fields["finterval"] = abs(time.spacing) * seconds
        if "c" in self._axes and "s" not in self._axes:
            fields["mode"] = "composite"
        return (1 / steps["x"], 1 / steps["y"]), fields

    def begin(self) -> None:
        import tifffile

        super().begin()
        resolution, fields = self._calibration()
        planes = math.prod(n for name, n in zip(self._axes, self._shape) if name in "tzc")
        size = math.prod(self._shape) * self._dtype.itemsize + planes * _PAGE_OVERHEAD_BYTES
        with naming_failures(self.path), ignoring_warnings():
            found = tifffile.imwrite(
                self._draft,
                shape=self._shape,
                dtype=self._dtype,
                byteorder="<",
                imagej=True,
                # Past 4 GB only the first plane has a page, as when ImageJ itself saves.
                truncate=size > tuning.classic_tiff_bytes,
                photometric="rgb" if "s" in self._axes else "minisblack",
                resolution=resolution,
                metadata=fields,
                returnoffset=True,
            )
            self._write_at(0, bytes(len(_SIGNATURE)))
        assert found is not None
        self._start = found[0]

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        self._write_run(self._start, cell, chunk)

    def _finish(self) -> None:
        self._write_at(0, _SIGNATURE)

    def reopen(self) -> Opened:
        return open_file(self._saved_file(), None, 0)
