"""NRRD, attached or detached. pynrrd parses the header's fields, and we read the values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.bases.raw import RawReader, StreamReader
from slabwise.formats.bases.text_values import TextReader
from slabwise.formats.container import Opened, check_level, refuse_key
from slabwise.formats.metadata.headers import data_file, header_lines
from slabwise.formats.metadata.record import broken
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.axis_names import NOT_SPACE, SPACE, usual_name
from slabwise.geometry.metadata.placing import affine_of, placed, stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in, seconds_in
from slabwise.geometry.regions import MAX_RANK, Shape
from slabwise.graph.reader import Reader
from slabwise.storage.files import Damaged, File, naming_damage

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
_COLOUR_KINDS = ("rgb-color", "rgba-color")
_OTHER_FIELDS = {
    "centers": "string list",
    "spaceunits": "quoted string list",
    "spacedirections": "double vector list",
    "spaceorigin": "double vector",
    "measurementframe": "double matrix",
}
"""Spellings that the specification allows and pynrrd does not know."""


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
        header = nrrd.read_header(lines, _OTHER_FIELDS)
        fields = {name.replace(" ", ""): value for name, value in header.items()}
        shape, dtype = tuple(map(int, fields["sizes"][::-1])), _dtype(fields)
        if len(shape) > MAX_RANK:
            raise ValueError(f"it has {len(shape):,} axes, and the limit is {MAX_RANK}")
        # 3D Slicer describes each segment of a segmentation.
        is_labels = "Segment0_ID" in attrs or file.name.lower().endswith((".seg.nrrd", ".seg.nhdr"))
        kind = "labels" if is_labels else "image"
        meta = _meta_of(fields, len(shape))
        attrs |= _calibration(fields, dtype, file.name)
        if len(meta.spatial_axes) < len(shape):
            attrs |= _measurement_frame(fields, file.name)
        meta = replace(meta, kind=kind, attrs=attrs)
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


def _per_axis(fields: dict[str, Any], name: str, rank: int) -> list[Any]:
    values = list(fields.get(name, [None] * rank))
    if len(values) != rank:
        raise ValueError(f"it has {len(values)} {name} for {rank} axes")
    return values


def _meta_of(fields: dict[str, Any], rank: int) -> Meta:
    """The header lists axes fastest first, and so does this until it makes the `Meta`."""
    steps = [
        None if step is None or np.isnan(step).any() else np.asarray(step)
        for step in _per_axis(fields, "spacedirections", rank)
    ]
    kinds = list(map(_kind, _per_axis(fields, "kinds", rank), _per_axis(fields, "labels", rank)))
    # Coordinates after the third are not space. The fourth is time.
    kinds = ["time" if s is not None and s[3:].any() else k for s, k in zip(steps, kinds)]
    is_spatial = [
        step is not None and kind != "time"
        if "spacedirections" in fields
        else kind in _SPATIAL_KINDS
        for step, kind in zip(steps, kinds)
    ]
    units = list(fields.get("spaceunits", ())) or ["mm" if "spacedirections" in fields else None]
    sizes_mm = np.array([millimetres_in(unit) or 1 for unit in (units + units[:1] * 2)[:3]])
    corner = np.nan_to_num(np.pad(np.asarray(fields.get("spaceorigin", []), float), (0, MAX_RANK)))
    names, axes, columns = _names(is_spatial, kinds), [], []
    for name, kind, step, axis in zip(names, kinds, steps, _ruled_axes(fields, rank)):
        if step is not None and kind == "time" and len(step) > 3:
            i = 3 + int(np.abs(step[3:]).argmax())
            axis = stated_axis(None, step[i], next(iter(units[i:]), None), corner[i])
        elif step is not None and name in SPACE:
            column = np.pad(step, (0, 3))[:3] * sizes_mm
            axis = stated_axis(None, np.linalg.norm(column) / sizes_mm[0], units[0], axis.origin)
            columns.append(column)
        elif step is not None:
            axis = stated_axis(None, np.linalg.norm(step), seconds_in(axis.unit) and axis.unit)
        elif name in SPACE:
            size_mm = millimetres_in(axis.unit) or 1
            columns.append(np.eye(3)["xyz".index(name)] * axis.spacing * size_mm)
        axis = replace(axis, name=name, is_colour=name == "c" and kind in _COLOUR_KINDS)
        axes.append(axis if name else replace(axis, is_space=False))
    meta = Meta(tuple(axes[::-1]))
    if len(columns) < 2 or ("axismins" in fields and "spacedirections" not in fields):
        return meta
    affine = affine_of(columns[::-1], corner[:3] * sizes_mm)
    return placed(meta, np.diag([*_signs(fields.get("space", "")), 1]) @ affine)


def _kind(kind: str | None, label: str | None) -> str:
    """A label such as "time" or "channel" tells more than a kind that fits any axis."""
    kind = (kind or "none").lower()
    if kind in (*_SPATIAL_KINDS, "list") and usual_name(label) in NOT_SPACE:
        return {"t": "time", "c": "vector"}.get(usual_name(label) or "", "list")
    return kind


def _ruled_axes(fields: dict[str, Any], rank: int) -> Iterator[Axis]:
    """From the fields of a file without directions. Its ends are cells' edges, or else nodes."""
    centring = "centers" if "centers" in fields else "centerings"
    names = ("sizes", "spacings", "units", "axismins", "axismaxs", centring)
    for size, spacing, unit, low, high, centre in zip(*(_per_axis(fields, n, rank) for n in names)):
        is_node = str(centre).lower() == "node"
        spacing, low, high = np.array([spacing, low, high], float)
        if np.isnan(spacing):
            spacing = (high - low) / max(size - 1 if is_node else size, 1)
        yield stated_axis(None, spacing, unit, low if is_node else low + np.nan_to_num(spacing) / 2)


def _names(is_spatial: list[bool], kinds: list[str]) -> list[str | None]:
    """Components come first, and what follows the spatial axes is time unless it says otherwise."""
    names: list[str | None] = []
    for i, (spatial, kind) in enumerate(zip(is_spatial, kinds)):
        is_time = kind == "time" or (kind in (*_SPATIAL_KINDS, "list") and "x" in names)
        choices = "xyzt" if spatial else "tc" if is_time else "ct"
        if kind != "time" and "time" in kinds[i:]:
            choices = choices.replace("t", "")
        names.append(next((name for name in choices if name not in names), None))
    return names


def _calibration(fields: dict[str, Any], dtype: np.dtype[Any], name: str) -> dict[str, Any]:
    """The attribute that undoes a quantisation, which is said and not applied."""
    low, high = fields.get("oldmin", math.nan), fields.get("oldmax", math.nan)
    if dtype.kind not in "iu" or not math.isfinite(high - low):
        return {}
    warn(
        f"{name}: its values were quantised from between {low:g} and {high:g}, and are left as "
        "stored; multiply by the slope in attrs['calibration'], and add its intercept"
    )
    # The range was cut into one bin for each integer, which stands for its bin's centre.
    slope = (high - low) / 2 ** (8 * dtype.itemsize)
    return {"calibration": {"slope": slope, "intercept": low + (0.5 - np.iinfo(dtype).min) * slope}}


def _measurement_frame(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """The attribute that turns components into the file's space, which is said and not applied."""
    frame = fields.get("measurementframe")
    if frame is None or np.allclose(frame, np.eye(len(frame)), atol=1e-3):
        return {}
    warn(
        f"{name}: its vectors, tensors or gradients are left in their own frame; the rows of "
        "attrs['measurement frame'] are that frame's axes in the file's space"
    )
    return {"measurement frame": frame.tolist()}


def _signs(space: str) -> tuple[int, int, int]:
    """What turns the file's coordinates into RAS. With no space named, ITK takes them for LPS."""
    words = space.lower().split("-")
    initials = "".join(word[:1] for word in words) if len(words) > 1 else words[0]
    return {"ras": (1, 1, 1), "las": (-1, 1, 1)}.get(initials[:3], (-1, -1, 1))
