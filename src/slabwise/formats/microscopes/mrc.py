"""MRC and CCP4 maps. mrcfile knows the header's fields, and we read the values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.bases.raw import RawReader, StreamReader, content_head
from slabwise.formats.container import Opened
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.runtime.extras import require
from slabwise.storage.files import Damaged, File
from slabwise.storage.inflate import GZIP_MAGIC

HEADER_BYTES = 1024
_IMOD_FIELDS, _IMOD_STAMP = slice(152, 160), 1146047817
_IMOD_SIGNED, _IMOD_USUAL_ORIGIN, _IMOD_HALF_BYTES = 1, 4, 16
_RGB, _LAST_MODE = 16, 101
_MOST_SECTIONS = 2**24
_OF_SEPARATE_PICTURES = (".mrcs", ".st", ".ali")


def _header(file: File, head: bytes) -> Any:
    """Many programs write a wrong stamp, so the byte order is the one in which the sizes fit."""
    fields = require("mrcfile.dtypes", "microscopes", f"reading {file.name}").HEADER_DTYPE
    if len(head) < HEADER_BYTES:
        raise Damaged("it is truncated within its header, or is no MRC file")
    for order in "<>":
        header = np.frombuffer(head, fields.newbyteorder(order)).view(np.recarray)[0]
        sizes, axes = (header.nx, header.ny, header.nz), (header.mapc, header.mapr, header.maps)
        fits = min(sizes) > 0 and max(sizes) < _MOST_SECTIONS and 0 <= header.mode <= _LAST_MODE
        if fits and sorted(axes) in ([1, 2, 3], [0, 0, 0]):
            return header
    raise ValueError(f"{file.name} is not an MRC file, or its header is corrupt")


def open_image(file: File, scene: int, level: int) -> Opened:
    is_gzip = file.head(2) == GZIP_MAGIC and file.name.lower().endswith(".gz")
    head = content_head(file, HEADER_BYTES, is_gzip)
    header = _header(file, head)
    from mrcfile import utils

    order = header.dtype["mode"].byteorder
    stamp, flags = np.frombuffer(head[_IMOD_FIELDS], header.dtype["mode"]).tolist()
    is_imod = stamp == _IMOD_STAMP
    try:
        dtype = np.dtype("u1") if header.mode == _RGB else utils.dtype_from_mode(header.mode)
        if is_imod and flags & _IMOD_HALF_BYTES and header.mode == 0:
            raise ValueError("it has two values in each byte")
        shape = utils.data_shape_from_header(header)
    except (ValueError, ZeroDivisionError) as error:
        raise ValueError(
            f"cannot read {file.name} ({error}); convert it with `newstack -mode 1`"
        ) from None
    # Before MRC2014 made bytes signed, IMOD and the cameras' programs wrote unsigned ones.
    is_old = not header.nversion and header.dmax > np.iinfo("i1").max
    if header.mode == 0 and (not flags & _IMOD_SIGNED if is_imod else is_old):
        dtype = np.dtype("u1")
    meta = _meta_of(file.name, header, len(shape), is_imod and not flags & _IMOD_USUAL_ORIGIN)
    if header.mode == _RGB:
        shape, meta = (*shape, 3), replace(meta, axes=(*meta.axes, Axis("c", is_colour=True)))
    make, name = (StreamReader, "MRC, gzip") if is_gzip else (RawReader, "MRC")
    start = HEADER_BYTES + int(header.nsymbt)
    return make([file], name, start, shape, dtype.newbyteorder(order)), meta


def _meta_of(name: str, header: Any, rank: int, negates_origin: bool) -> Meta:
    """The values and the start indices follow the axis map. The cell and the origin are x, y, z."""
    numbers = [header.mapc, header.mapr, header.maps] if header.mapc else [1, 2, 3]
    origin = np.array(header.origin.tolist(), float) * (-1 if negates_origin else 1)
    axes = []
    for number, start in zip(numbers, (header.nxstart, header.nystart, header.nzstart)):
        letter = "xyz"[number - 1]
        intervals = np.float32(header[f"m{letter}"])
        step = float(header.cella[letter] / intervals) if intervals > 0 else 0
        first = origin[number - 1] if origin.any() else start * step
        axes.append(stated_axis(letter, step, "angstrom", first))
    if name.lower().endswith(_OF_SEPARATE_PICTURES):
        axes[2] = Axis(axes[2].name, is_space=False)
    axes.append(Axis(is_space=False))
    attrs = {}
    if not set(angles := header.cellb.tolist()) <= {0, 90}:
        attrs["cell_angles"] = list(angles)
        warn(
            f"the axes of {name} meet at {', '.join(f'{angle:g}' for angle in angles)} degrees, "
            "which is not applied; attrs['cell_angles'] has them"
        )
    return Meta(tuple(axes[:rank][::-1]), attrs=attrs)
