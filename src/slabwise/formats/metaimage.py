"""MetaImage: .mha, or .mhd beside its values. Only ITK has a parser, so the header is read here."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabwise.formats.bases.raw import RawReader, StreamReader
from slabwise.formats.bases.text_values import TextReader
from slabwise.formats.container import Opened, check_level, refuse_key
from slabwise.formats.metadata.headers import data_file, header_lines
from slabwise.formats.metadata.record import broken
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata import attributes
from slabwise.geometry.metadata.placing import LPS_TO_RAS, affine_of, placed, stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import MAX_RANK, Shape
from slabwise.graph.reader import Reader
from slabwise.storage.files import File, naming_damage
from slabwise.storage.inflate import GZIP_MAGIC

_TYPES = {
    "CHAR": "i1",
    "SHORT": "i2",
    "INT": "i4",
    "LONG": "i4",
    "LONG_LONG": "i8",
    "UCHAR": "u1",
    "USHORT": "u2",
    "UINT": "u4",
    "ULONG": "u4",
    "ULONG_LONG": "u8",
    "FLOAT": "f4",
    "DOUBLE": "f8",
}
_SPELLINGS = {
    "Offset": ("Origin", "Offset", "Position"),
    "TransformMatrix": ("TransformMatrix", "Rotation", "Orientation"),
    "BinaryDataByteOrderMSB": ("BinaryDataByteOrderMSB", "ElementByteOrderMSB"),
}
"""Where a file has several, ITK takes the first of these."""
_STRUCTURE = {
    *("ObjectType", "NDims", "DimSize", "ElementType", "ElementNumberOfChannels", "HeaderSize"),
    *("BinaryData", "BinaryDataByteOrderMSB", "CompressedData", "CompressedDataSize"),
    *("TransformMatrix", "Offset", "CenterOfRotation", "AnatomicalOrientation"),
    *("ElementSpacing", "ElementSize", "ElementDataFile", "DistanceUnits"),
}

Fields = dict[str, str]


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    refuse_key(file.name, key)
    check_level(file.name, level)
    fields, end = _read_header(file)
    try:
        if len(sizes := tuple(map(int, fields["DimSize"].split()))) > MAX_RANK:
            raise ValueError(f"it has {len(sizes)} axes, and the limit is {MAX_RANK}")
        channels = int(fields.get("ElementNumberOfChannels", 1))
        shape = (*sizes[::-1], channels) if channels != 1 else sizes[::-1]
        code = _TYPES.get(fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY"))
        if code is None:
            raise ValueError(f"its ElementType {fields['ElementType']!r} is not a number")
        dtype = np.dtype((">" if _is_true(fields.get("BinaryDataByteOrderMSB")) else "<") + code)
        skipped, meta = int(fields.get("HeaderSize", 0)), _meta_of(fields, len(sizes), channels)
    except KeyError as error:
        raise broken(file.name, f"it lacks the field {error}") from None
    except ValueError as error:
        raise broken(file.name, error) from None
    is_local = fields["ElementDataFile"].upper() == "LOCAL"
    files = [file] if is_local else [file, data_file(file, fields["ElementDataFile"])]
    start = skipped if skipped > 0 else end if is_local else 0
    if skipped == -1 and not _is_true(fields.get("CompressedData")):
        start = max(files[-1].size - math.prod(shape) * dtype.itemsize, start)
    _warn_of_unapplied(fields, file.name)
    return _reader(files, fields, start, shape, dtype), meta


def _read_header(file: File) -> tuple[Fields, int]:
    fields = {}
    for line, position in header_lines(file):
        name, _, value = map(str.strip, line.partition("="))
        if value:
            fields[name] = value
        if "ElementDataFile" in fields:
            for usual, spellings in _SPELLINGS.items():
                if found := [fields.pop(each) for each in spellings if each in fields]:
                    fields[usual] = found[0]
            return fields, position
    raise OSError(f"{file.name} is damaged: it is truncated, or its header has no ElementDataFile")


def _warn_of_unapplied(fields: Fields, name: str) -> None:
    """Warns of a scale for the values, and of an orientation in letters. ITK ignores both too."""
    if scales := [field for field, value in fields.items() if attributes.scales(field, value)]:
        warn(f"{name}: its values are left as stored; apply {' and '.join(scales)} from attrs")
    # The letters name the side at which each axis starts, so RAI is the usual LPS.
    letters = fields.get("AnatomicalOrientation", "").strip("?")
    if "TransformMatrix" not in fields and not "RAI".startswith(letters[:3]):
        warn(
            f"{name}: its AnatomicalOrientation {letters} is not applied, since it has no "
            "TransformMatrix; if it matters, give the orientation with .with_meta(affine=)"
        )


def _is_true(text: str | None) -> bool:
    return bool(text) and str(text)[0] in "Tt1"


def _reader(
    files: list[File], fields: Fields, start: int, shape: Shape, dtype: np.dtype[Any]
) -> Reader:
    if not _is_true(fields.get("BinaryData", "True")):
        return TextReader(files, "MetaImage, text", start, shape, dtype.newbyteorder("="))
    if not _is_true(fields.get("CompressedData")):
        return RawReader(files, "MetaImage", start, shape, dtype)
    with naming_damage(files[-1].name):
        codec = "gzip" if files[-1].read(start, 2).tobytes() == GZIP_MAGIC else "zlib"
    return StreamReader(files, f"MetaImage, {codec}", 0, shape, dtype, codec=codec, offset=start)


def _meta_of(fields: Fields, rank: int, channels: int) -> Meta:
    def numbers(name: str, default: Any) -> Any:
        values = np.array(fields[name].split(), float) if name in fields else np.ravel(default)
        if len(values) < np.size(default):
            raise ValueError(f"its {name} has {len(values)} numbers for {rank} axes")
        return values[: np.size(default)].reshape(np.shape(default))

    spacing = numbers("ElementSpacing", numbers("ElementSize", np.ones(rank)))
    origin, directions = numbers("Offset", np.zeros(rank)), numbers("TransformMatrix", np.eye(rank))
    unit = fields.get("DistanceUnits", "").strip("?") or "mm"
    # The PLUS toolkit and 3D Slicer record a film, with a time stamp for each frame.
    is_film = rank == 3 and "Seq_Frame0000_Timestamp" in fields
    names: list[str | None] = [*("xyt" if is_film else "xyzt"), *[None] * rank]
    axes = [
        stated_axis(name, step, unit if name in tuple("xyz") else None, start)
        for name, step, start in zip(names, spacing, origin)
    ]
    attrs = {name: value for name, value in fields.items() if name not in _STRUCTURE}
    meta = Meta((*axes[::-1], Axis("c")) if channels != 1 else tuple(axes[::-1]), attrs=attrs)
    if rank < 2:
        return meta
    size_mm, count = millimetres_in(unit) or 1, 2 if is_film else 3
    steps = [row[:3] * axis.spacing * size_mm for row, axis in zip(directions[:count], axes)]
    return placed(meta, LPS_TO_RAS @ affine_of(steps[::-1], origin[:3] * size_mm))
