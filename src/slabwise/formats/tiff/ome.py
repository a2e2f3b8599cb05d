"""Reads and writes the OME-XML that describes an OME-TIFF."""

from __future__ import annotations

import itertools
import json
import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from slabwise.formats.metadata.record import OUR_KEY, Json, parse_record
from slabwise.formats.tiff.description import DESCENDING, Description
from slabwise.geometry.messages.text import printable
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import (
    conversion,
    millimetres_in,
    seconds_in,
    symbol,
    unit_name,
)
from slabwise.geometry.regions import Shape

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_MOST_PLANES_PLACED = 2**14
"""In a file of more planes, only the first states its position."""
_STEP_TOLERANCE = 0.1
"""How far, in steps, a plane may lie from its place in an evenly spaced series."""
_SIZES = {"x": "PhysicalSizeX", "y": "PhysicalSizeY", "z": "PhysicalSizeZ", "t": "TimeIncrement"}
OME_TYPES = {
    **{name: name for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")},
    "float32": "float",
    "float64": "double",
    "bool": "bit",
    "complex64": "complex",
    "complex128": "double-complex",
}


def images_of(root: Element) -> list[Element]:
    """Those that have planes in a TIFF file."""
    return [i for i in root.iterfind("{*}Image") if i.find("{*}Pixels/{*}TiffData") is not None]


def describe(image: Element) -> Description:
    pixels = image.findall("{*}Pixels")[0]
    planes = pixels.findall("{*}Plane")
    measured = {"z": _measured(planes, "z", "PositionZ"), "t": _measured(planes, "t", "DeltaT")}
    axes = [
        stated_axis(name, pixels.get(field), pixels.get(f"{field}Unit", _default_unit(name)))
        for name, field in _SIZES.items()
    ]
    axes += [stated_axis(a.name, abs(a.spacing), a.unit) for a in measured.values() if a]
    stages = [(label, "") for label in image.iterfind("{*}StageLabel")]
    stages += [(plane, "Position") for plane in planes if not any(_indices(plane))]
    positions = {}
    for (stage, prefix), name in itertools.product(stages, "zyx"):
        field = prefix + name.upper()
        if position := stated_axis(name, origin=stage.get(field)).origin:
            positions[name] = position, unit_name(stage.get(f"{field}Unit", "µm"))
    names = [channel.get("Name") for channel in pixels.iterfind("{*}Channel")]
    stated = next(axis for axis in axes if axis.name == "z")
    return Description(axes, names, positions, _odd_depths(planes, stated, measured["z"]))


def _odd_depths(planes: list[Element], stated: Axis, measured: Axis | None) -> str | None:
    """Depths that are all the same are those of a stage that stood while a piezo moved."""
    indices, depths = _along(planes, "z", "PositionZ")
    if len(set(depths)) < 2:
        return None
    if depths[-1] < depths[0]:
        return DESCENDING
    if not _even_step(indices, depths):
        return "are unevenly spaced"
    if measured and (factor := conversion(measured.unit, stated.unit)):
        step = measured.spacing * factor
        if not math.isclose(step, stated.spacing, rel_tol=_STEP_TOLERANCE):
            return f"lie {step:g} apart, against its PhysicalSizeZ of {stated.spacing:g}"
    return None


def _default_unit(name: str) -> str:
    return "s" if name == "t" else "µm"


def _indices(plane: Element) -> list[int]:
    return [int(plane.get(f"The{letter}", 0)) for letter in "TCZ"]


def _along(planes: list[Element], name: str, field: str) -> tuple[list[int], list[float]]:
    """The indices along one axis, and a field's values there, with the other axes at 0."""
    found = {}
    for plane in planes:
        indices = _indices(plane)
        index = indices.pop("tcz".index(name))
        if field in plane.attrib and not any(indices):
            found[index] = float(plane.attrib[field])
    return sorted(found), [found[index] for index in sorted(found)]


def _even_step(indices: list[int], values: list[float]) -> float:
    """0 if the steps are uneven."""
    step = (values[-1] - values[0]) / (indices[-1] - indices[0])
    even = values[0] + step * np.subtract(indices, indices[0])
    return step if np.allclose(values, even, 0, _STEP_TOLERANCE * abs(step)) else 0


def _measured(planes: list[Element], name: str, field: str) -> Axis | None:
    """The step between the planes' own depths or times, if it is even."""
    indices, values = _along(planes, name, field)
    if len(values) < 2 or not (step := _even_step(indices, values)):
        return None
    unit = next(p.get(f"{field}Unit", _default_unit(name)) for p in planes if field in p.attrib)
    return stated_axis(name, f"{step:.12g}", unit) if unit_name(unit) else None


def record_of(root: Element) -> Json:
    texts = (item.text for item in root.iterfind(".//{*}M") if item.get("K") == OUR_KEY)
    return parse_record(next(texts, None)) if len(images_of(root)) == 1 else {}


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
        if name in _SIZES and (unit := _unit_to_write(axis)):
            fields[_SIZES[name]], fields[f"{_SIZES[name]}Unit"] = repr(abs(axis.spacing)), unit
        elif name in _SIZES and axis.spacing != 1 and name != "t":
            fields[_SIZES[name]], fields[f"{_SIZES[name]}Unit"] = repr(abs(axis.spacing)), "pixel"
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
