"""Joins what a TIFF file's descriptions and tags say into the axes of one series."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from slabwise.formats.metadata.record import Json, with_record
from slabwise.formats.metadata.unapplied import warn_of_orientation
from slabwise.formats.tiff import ome
from slabwise.formats.tiff.description import DESCENDING, FRAME, Description
from slabwise.formats.tiff.makers import makers_of
from slabwise.formats.tiff.values import is_rgb, value_attributes
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.describe import described
from slabwise.geometry.metadata.pyramids import Level
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Shape

_UNKNOWN_AXES = "IQ"
_PLACES = "RMJK"
"""tifffile's letters for stage positions: tile, mosaic, and a grid's column and row."""
_NOT_SPACE = _PLACES + "SAPHELV" + FRAME
"""Also sample, angle, phase, lifetime, wavelength, exposure and event."""
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError)


def read_meta(tiff: Any, series: Any, number: int, level: Any, path: str) -> tuple[Shape, Meta]:
    """A level's shape and metadata. Our own files keep the axes of length 1 that tifffile drops."""
    descriptions, record = _descriptions(tiff, series, number, path)
    shape, meta = tuple(level.shape), _joined(series, descriptions)
    samples = level.axes.find("S")
    depth = next(i for i, own in enumerate(series.levels) if own is level)
    is_described = not depth or record.get("halved_levels") == len(series.levels)
    if is_described and _still_holds(record, meta, tuple(series.shape)):
        shape = tuple(record["shape"])
        meta = with_record(Meta.blank(len(shape)), shape, record, path)
        samples = len(shape) - 1 if samples >= 0 else samples
        # Our own levels are exact halves, and so may reach a little beyond the first.
        rows = len(shape) - (3 if samples >= 0 else 2)
        factors = [2**depth if i in (rows, rows + 1) else 1 for i in range(len(shape))]
        shape, meta, _ = Level(shape, meta, shape).shrunk(factors)
    else:
        for axis, (whole, part) in enumerate(zip(series.shape, shape)):
            meta = meta.resampled(axis, whole / part, (whole / part - 1) / 2)
        _warn_of_positions(path, meta, descriptions)
    if samples >= 0 and is_rgb(level.keyframe):
        axes = list(meta.axes)
        axes[samples] = replace(axes[samples], is_colour=True)
        meta = replace(meta, axes=tuple(axes))
    warn_of_orientation(path, series.keyframe.tags.valueof("Orientation"))
    return shape, replace(meta, attrs={**value_attributes(tiff, series, path), **meta.attrs})


def _descriptions(tiff: Any, series: Any, number: int, path: str) -> tuple[list[Description], Json]:
    """The most trusted first, and our own record if there is one."""
    readers: list[Callable[[], Description]] = [
        functools.partial(maker, tiff, series) for maker in makers_of(tiff, number == 0)
    ]
    record: Json = {}
    if series.kind == "ome":
        root = ElementTree.fromstring(tiff.ome_metadata)
        images, record = ome.images_of(root), ome.record_of(root)
        if len(images) != len(tiff.series):
            # tifffile leaves out the images whose files are missing.
            images, number = [i for i in images if i.get("Name") == series.name], 0
        if len(images) in (1, len(tiff.series)):
            readers.insert(0, functools.partial(ome.describe, images[number]))
    elif tiff.pages.first.is_ome:
        is_unfit = tiff.is_ome and series.kind not in ("mmstack", "imagej", "shaped")
        if is_unfit:
            warn(
                f"the OME-XML in {path} does not fit its pages, and is not applied; give axes=, "
                "spacing= and units=",
                unless_given="spacing",
            )
        elif series.kind == "mmstack" or not tiff.is_ome:
            readers.insert(1 if tiff.is_mmstack else 0, functools.partial(_ome_sizes, tiff))
    descriptions = []
    for read in readers:
        # A maker's tag that lacks the fields we know is skipped, so the next one applies.
        with contextlib.suppress(*_MALFORMED):
            descriptions.append(read())
    return descriptions, record


def _ome_sizes(tiff: Any) -> Description:
    """For pages that are only a part of what the OME-XML describes."""
    image = ome.images_of(ElementTree.fromstring(tiff.pages.first.description))[0]
    return Description(ome.describe(image).axes)


def _plain_axes(series: Any) -> list[Axis]:
    """Colour samples are channels, unless there are both."""
    letters = series.axes if "C" in series.axes else series.axes.replace("S", "C")
    # Without Y and X, the letters are a user's own, and H is more likely a height than a lifetime.
    not_space = _NOT_SPACE if {"Y", "X"} <= set(letters) else ""
    if series.kind in ("ome", "ndtiff"):
        not_space += "Q"
    return [
        Axis(
            None if letter in _UNKNOWN_AXES or letters.count(letter) > 1 else _name(letter),
            is_space=False if letter in not_space else None,
        )
        for letter in letters
    ]


def _name(letter: str) -> str:
    return "frame" if letter == FRAME else letter.lower()


def _joined(series: Any, descriptions: list[Description]) -> Meta:
    stated = [axis for description in descriptions for axis in description.axes]
    axes = [
        next((other for other in stated if other.name == axis.name and other.has_spacing), axis)
        for axis in _plain_axes(series)
    ]
    meta = Meta(tuple(axes))
    stage = next((description for description in descriptions if description.positions), None)
    if stage and not set(_PLACES) & set(series.axes):
        meta = _on_the_stage(meta, stage)
    channels = [length for length, axis in zip(series.shape, axes) if axis.name == "c"]
    for description in descriptions:
        if all(names := description.channel_names) and [len(names)] == channels:
            return described(meta, tuple(series.shape), channel_names=names)
    return meta


def _on_the_stage(meta: Meta, stage: Description) -> Meta:
    """A position that cannot be an origin, for want of a unit or a step, becomes an attribute."""
    axes, left = list(meta.axes), {}
    for name, (position, unit) in stage.positions.items():
        if (i := meta.find(name)) is None:
            continue
        factor = conversion(unit, axes[i].unit)
        if factor and not (name == "z" and stage.odd_depths == DESCENDING):
            axes[i] = replace(axes[i], origin=position * factor, is_on_stage=True)
        else:
            left[name] = position
    return replace(meta, axes=tuple(axes), attrs={"stage_position": left} if left else {})


def _warn_of_positions(path: str, meta: Meta, descriptions: list[Description]) -> None:
    """One warning for all that the axes do not show of where the planes were taken."""
    odd = next(filter(None, (each.odd_depths for each in descriptions)), None)
    unapplied = {}
    if left := meta.attrs.get("stage_position"):
        unapplied["origin"] = f"the stage_position {left}"
    if odd and meta.find("z") is not None:
        unapplied["spacing"] = f"depths that {odd}"
    if unapplied:
        warn(
            f"{path} states {' and '.join(unapplied.values())}, which its axes do not show; "
            f"give {'= and '.join(unapplied)}= in the order of the array's axes",
            unless_given=list(unapplied)[-1],
        )


def _still_holds(record: Json, meta: Meta, shape: Shape) -> bool:
    """Other programs carry our record along when they crop, calibrate or move an image."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        ours = [i for i, length in enumerate(record["shape"]) if length != 1]
        theirs = [i for i, length in enumerate(shape) if length != 1]
        if [record["shape"][i] for i in ours] != [shape[i] for i in theirs]:
            return False
        rank = len(record["shape"])
        steps, origins = record.get("spacing", [1] * rank), record.get("origin", [0] * rank)
        return all(
            math.isclose(abs(steps[i]), axis.spacing)
            and (not axis.origin or math.isclose(origins[i], axis.origin))
            for i, axis in zip(ours, (meta.axes[i] for i in theirs))
            if axis.unit
        )
    return False
