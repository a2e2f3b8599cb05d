"""Reads the OME-XML that describes an OME-TIFF."""

from __future__ import annotations

import itertools
import math
from xml.etree.ElementTree import Element

import numpy as np

from slabwise.formats.metadata.record import OUR_KEY, Json, parse_record
from slabwise.formats.tiff.description import DESCENDING, Description
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import (
    conversion,
    unit_name,
)

_STEP_TOLERANCE = 0.1
"""How far, in steps, a plane may lie from its place in an evenly spaced series."""
SIZE_FIELDS = {
    "x": "PhysicalSizeX",
    "y": "PhysicalSizeY",
    "z": "PhysicalSizeZ",
    "t": "TimeIncrement",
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
        for name, field in SIZE_FIELDS.items()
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
