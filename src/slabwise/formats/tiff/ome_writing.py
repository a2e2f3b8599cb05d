"""Makes the OME-XML for an OME-TIFF that is being saved."""

from __future__ import annotations

import itertools
import json
import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from slabwise.formats.metadata.record import OUR_KEY, Json
from slabwise.formats.tiff.ome import SIZE_FIELDS
from slabwise.geometry.messages.text import printable
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import (
    millimetres_in,
    seconds_in,
    symbol,
)
from slabwise.geometry.regions import Shape

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_MOST_PLANES_PLACED = 2**14
"""In a file of more planes, only the first states its position."""
OME_TYPES = {
    **{name: name for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")},
    "float32": "float",
    "float64": "double",
    "bool": "bit",
    "complex64": "complex",
    "complex128": "double-complex",
}


def _unit_to_write(axis: Axis) -> str | None:
    """OME's symbol for it. With no unit stated, OME would take a number for micrometres."""
    unit = axis.unit or (axis.world_step and "millimeter") or None
    return symbol(unit) if (seconds_in if axis.name == "t" else millimetres_in)(unit) else None


def _add_planes(pixels: Element, meta: Meta, lengths: dict[str, int]) -> None:
    """Gives each plane the position of its first pixel, where stitching programs look for it."""
    placed = [a for a in meta.axes if a.name in tuple("zyx") and a.origin and _unit_to_write(a)]
    if not placed:
        return
    count = math.prod(lengths.values())
    indices = itertools.product(*map(range, lengths.values()))
    for index in itertools.islice(indices, count if count <= _MOST_PLANES_PLACED else 1):
        at = dict.fromkeys("tczyx", 0) | dict(zip(lengths, index))
        fields = {f"The{name.upper()}": str(at[name]) for name in "ztc"}
        for axis in placed:
            name = axis.name or ""
            fields[f"Position{name.upper()}"] = repr(axis.origin + at[name] * axis.spacing)
            fields[f"Position{name.upper()}Unit"] = _unit_to_write(axis) or ""
        ElementTree.SubElement(pixels, "Plane", fields)


def ome_xml(meta: Meta, shape: Shape, type_name: str, samples: int, record: Json) -> bytes:
    """`meta` names every axis by its role, in the order of the file."""
    names = [axis.name or "" for axis in meta.axes]
    lengths = dict.fromkeys("tczyx", 1) | dict(zip(names, shape))
    planes = names[: names.index("y")]
    channels = lengths["c"] if "c" in planes else 1
    lengths = {name: lengths[name] for name in "tczyx"} | {"c": channels}
    order = "xy" + "".join(planes[::-1]) + "".join(name for name in "zct" if name not in planes)
    fields = {"ID": "Pixels:0", "DimensionOrder": order.upper(), "Type": type_name}
    fields |= {f"Size{name.upper()}": str(length) for name, length in lengths.items()}
    fields["SizeC"] = str(channels * samples)
    for name, axis in zip(names, meta.axes):
        if name in SIZE_FIELDS and (unit := _unit_to_write(axis)):
            fields[SIZE_FIELDS[name]], fields[f"{SIZE_FIELDS[name]}Unit"] = (
                repr(abs(axis.spacing)),
                unit,
            )
        elif name in SIZE_FIELDS and axis.spacing != 1 and name != "t":
            fields[SIZE_FIELDS[name]], fields[f"{SIZE_FIELDS[name]}Unit"] = (
                repr(abs(axis.spacing)),
                "pixel",
            )
    root = ElementTree.Element("OME", xmlns=_SCHEMA, Creator=OUR_KEY)
    image = ElementTree.SubElement(root, "Image", ID="Image:0")
    pixels = ElementTree.SubElement(image, "Pixels", fields, Interleaved=str(samples > 1).lower())
    for i in range(channels):
        channel = {"ID": f"Channel:0:{i}", "SamplesPerPixel": str(samples)}
        if meta.channel_names and "c" in planes:
            channel["Name"] = printable(meta.channel_names[i])
        ElementTree.SubElement(pixels, "Channel", channel)
    count = math.prod(lengths[name] for name in planes)
    ElementTree.SubElement(pixels, "TiffData", IFD="0", PlaneCount=str(count))
    _add_planes(pixels, meta, {name: lengths[name] for name in planes})
    ElementTree.SubElement(image, "AnnotationRef", ID="Annotation:0")
    notes = ElementTree.SubElement(root, "StructuredAnnotations")
    note = ElementTree.SubElement(notes, "MapAnnotation", ID="Annotation:0")
    entry = ElementTree.SubElement(ElementTree.SubElement(note, "Value"), "M", K=OUR_KEY)
    entry.text = json.dumps(record)
    # TIFF's text is ASCII, so other characters become references.
    return b'<?xml version="1.0" encoding="UTF-8"?>' + bytes(ElementTree.tostring(root, "us-ascii"))
