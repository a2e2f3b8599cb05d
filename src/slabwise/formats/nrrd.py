"""NRRD, attached or detached. pynrrd parses the header's fields, and we read the values."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.container import Opened, check_level, refuse_key
from slabwise.formats.files import Damaged, File, naming_damage
from slabwise.formats.headers import TextReader, data_file, header_lines
from slabwise.formats.raw import RawReader, StreamReader
from slabwise.formats.record import broken
from slabwise.geometry.placing import affine_of, placed, stated_axis
from slabwise.geometry.regions import Shape
from slabwise.geometry.space import Meta
from slabwise.geometry.units import millimetres_in
from slabwise.graph.reader import Reader

_TYPES = {
    "i1": ("signed char", "int8"),
    "u1": ("uchar", "unsigned char", "uint8"),
    "i2": ("short", "signed short", "int16"),
    "u2": ("ushort", "unsigned short", "uint16"),
    "i4": ("int", "signed int", "int32"),
    "u4": ("uint", "unsigned int", "uint32"),
    "i8": ("longlong", "long long", "signed long long", "int64"),
    "u8": ("ulonglong", "unsigned long long", "uint64"),
    "f4": ("float",),
    "f8": ("double",),
}
_STREAMS = {"gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TEXTS = ("ascii", "text", "txt", "hex")
_SPATIAL_KINDS = ("domain", "space", "none", "???")


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    import nrrd

    refuse_key(file.name, key)
    check_level(file.name, level)
    lines, attrs, end = [], {}, None
    for line, position in header_lines(file):
        if not line.strip():
            end = position
            break
        name, separator, value = line.partition(":=")
        if separator and ": " not in name and not line.startswith("#"):
            attrs[name] = value
        elif line.replace(" ", "").lower().startswith("datafile:list"):
            data_file(file, "LIST")
        else:
            lines.append(line)
    if end is None and not any(line.replace(" ", "").startswith("datafile:") for line in lines):
        raise OSError(f"{file.name} is damaged: it is truncated within its header")
    try:
        # The specification lets a field's name be written with or without its spaces.
        fields = {k.replace(" ", ""): v for k, v in nrrd.read_header(lines).items()}
        shape, dtype = tuple(map(int, fields["sizes"][::-1])), _dtype(fields)
        meta = replace(_meta_of(fields, len(shape)), attrs=attrs)
        encoding = fields["encoding"].lower()
    except KeyError as error:
        raise broken(file.name, f"it lacks the field {error}") from None
    except (nrrd.NRRDError, ValueError, IndexError, TypeError) as error:
        raise broken(file.name, error) from None
    files = [file, data_file(file, fields["datafile"])] if "datafile" in fields else [file]
    start = end if end and len(files) == 1 else 0
    return _reader(files, start, fields, encoding, shape, dtype), meta


def _dtype(fields: dict[str, Any]) -> np.dtype[Any]:
    name = fields["type"].removesuffix("_t")
    names = (name, name.removesuffix(" int"))
    code = next((c for n in names for c, known in _TYPES.items() if n in known), None)
    if code is None:
        raise ValueError(f"its type {fields['type']!r} is not a number")
    if code[1] == "1" or fields["encoding"].lower() in _TEXTS[:3]:
        return np.dtype(code)
    if fields["endian"] not in ("little", "big"):
        raise ValueError(f"endian must be 'little' or 'big', not {fields['endian']!r}")
    return np.dtype(("<" if fields["endian"] == "little" else ">") + code)


def _reader(
    files: list[File],
    start: int,
    fields: dict[str, Any],
    encoding: str,
    shape: Shape,
    dtype: np.dtype[Any],
) -> Reader:
    data, name = files[-1], f"NRRD, {encoding}"
    for _, (_, after) in zip(range(fields.get("lineskip", 0)), header_lines(data, start)):
        start = after
    skipped, size = fields.get("byteskip", 0), math.prod(shape) * dtype.itemsize
    if encoding not in ("raw", *_STREAMS, *_TEXTS):
        raise ValueError(f"{files[0].name} has the encoding {encoding!r}, which NRRD does not know")
    if skipped == -1 and encoding == "raw":
        skipped = max(data.size - size - start, 0)
    elif skipped == -1 and _STREAMS.get(encoding) == "gzip":
        # A gzip file ends with its content's size, less any whole 4 GiB.
        with naming_damage(data.name):
            if data.size < 4:
                raise Damaged("it is truncated")
            skipped = (int(data.read(data.size - 4, 4).view("<u4")[0]) - size) % 2**32
    if encoding in _STREAMS:
        codec = _STREAMS[encoding]
        return StreamReader(files, name, skipped, shape, dtype, codec=codec, offset=start)
    if skipped < 0:
        raise broken(files[0].name, f"its byte skip is {skipped}")
    if encoding == "raw":
        return RawReader(files, name, start + skipped, shape, dtype)
    return TextReader(files, name, start + skipped, shape, dtype, encoding == "hex")


def _meta_of(fields: dict[str, Any], rank: int) -> Meta:
    """The header lists axes fastest first, and so does this until its last line."""

    def per_axis(name: str) -> list[Any]:
        values = list(fields.get(name, [None] * rank))
        if len(values) != rank:
            raise ValueError(f"it has {len(values)} {name} for {rank} axes")
        return values

    steps = [None if s is None or np.isnan(s).any() else s for s in per_axis("spacedirections")]
    kinds = [(kind or "none").lower() for kind in per_axis("kinds")]
    is_spatial = [
        step is not None if "spacedirections" in fields else kind in _SPATIAL_KINDS
        for step, kind in zip(steps, kinds)
    ]
    unit = next(iter(fields.get("spaceunits", ())), "mm" if "spacedirections" in fields else None)
    names, axes, columns = _names(is_spatial, kinds), [], []
    for name, step, spacing, own_unit, origin in zip(
        names, steps, per_axis("spacings"), per_axis("units"), per_axis("axismins")
    ):
        spacing = spacing if step is None else np.linalg.norm(step)
        axes.append(stated_axis(name, spacing, own_unit if step is None else unit, origin))
        if name in tuple("xyz"):
            size = millimetres_in(axes[-1].unit) or 1
            plain = np.eye(3)["xyz".index(name)] * axes[-1].spacing
            columns.append((plain if step is None else np.asarray(step)[:3]) * size)
    meta = Meta(tuple(axes[::-1]))
    if len(columns) < 2 or None in names or "axismins" in fields:
        return meta
    corner = np.asarray(fields.get("spaceorigin", [0, 0, 0]))[:3] * (millimetres_in(unit) or 1)
    affine = affine_of(columns[::-1], np.nan_to_num(corner))
    return placed(meta, np.diag([*_signs(fields.get("space", "")), 1]) @ affine)


def _names(is_spatial: list[bool], kinds: list[str]) -> list[str | None]:
    """Components come first, and what follows the spatial axes is time unless it says otherwise."""
    names: list[str | None] = []
    for spatial, kind in zip(is_spatial, kinds):
        is_time = kind == "time" or (kind in (*_SPATIAL_KINDS, "list") and "x" in names)
        choices = "xyzt" if spatial else "tc" if is_time else "ct"
        names.append(next((name for name in choices if name not in names), None))
    return names


def _signs(space: str) -> tuple[int, int, int]:
    """What turns the file's coordinates into RAS. With no space named, ITK takes them for LPS."""
    words = space.lower().split("-")
    initials = "".join(word[:1] for word in words) if len(words) > 1 else words[0]
    return {"ras": (1, 1, 1), "las": (-1, 1, 1)}.get(initials[:3], (-1, -1, 1))
