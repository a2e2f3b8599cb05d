"""What a TIFF file says its values mean. They are always read as they are stored."""

from __future__ import annotations

import contextlib
import math
from typing import Any
from xml.etree import ElementTree

import numpy as np

from slabwise.formats.metadata.record import Json
from slabwise.formats.metadata.unapplied import warn_of_packing
from slabwise.geometry.messages.warning import warn

_MINISWHITE, _MINISBLACK, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_DECODED_TO_RGB = (6, 7, 33003, 33005, 33007, 34892)
"""The JPEG and JPEG 2000 compressions."""
_STRAIGHT_LINE = 0
_GDAL_NODATA = 42113
_MOST_COLOURS_KEPT = 256


def _decodes_to_rgb(page: Any) -> bool:
    is_converted = page.photometric == _YCBCR and page.compression in _DECODED_TO_RGB
    return bool(page.photometric == _RGB or is_converted)


def is_rgb(page: Any) -> bool:
    """A fourth sample that is not alpha, such as infrared, makes them plain channels."""
    has_alpha = page.samplesperpixel == 4 and page.extrasamples != (0,)
    return _decodes_to_rgb(page) and (page.samplesperpixel == 3 or has_alpha)


def value_attributes(tiff: Any, series: Any, path: str) -> Json:
    """The attributes that say what the values mean, most of which come with a warning.

    The first operation that changes the values drops them.
    """
    page = series.keyframe
    attrs = _photometric(tiff, page, path)
    if tiff.is_imagej and "cf" in tiff.imagej_metadata:
        attrs |= _imagej_calibration(tiff.imagej_metadata, path)
    if _GDAL_NODATA in page.tags and math.isfinite(page.nodata):
        attrs["nodata"] = np.asarray(page.nodata).item()
    if tiff.is_gdal:
        with contextlib.suppress(ElementTree.ParseError, TypeError, ValueError):
            attrs |= _gdal_packing(tiff.gdal_metadata)
    if series.transform:
        warn(
            f"{path} is a gel scan whose values are read as they are stored, without their scale "
            "or square; tifffile.imread applies those"
        )
    return attrs


def _photometric(tiff: Any, page: Any, path: str) -> Json:
    name = getattr(page.photometric, "name", str(page.photometric))
    # tifffile calls every mask MINISWHITE, and a page without the tag gets that too.
    is_stated = "PhotometricInterpretation" in page.tags and not (
        tiff.is_shaped and page.bitspersample == 1
    )
    if not is_stated or _decodes_to_rgb(page) or page.photometric == _MINISBLACK:
        return {}
    attrs: Json = {"photometric_interpretation": name}
    if page.photometric == _PALETTE:
        if np.ndim(colours := page.colormap) == 2 and colours.shape[1] <= _MOST_COLOURS_KEPT:
            attrs["palette"] = colours.T.tolist()
    elif page.photometric != _MINISWHITE:
        warn(f"{path} holds {name} values, which are read as they are stored, and are not RGB")
    elif not tiff.is_imagej and page.bitspersample != 1:
        # For ImageJ it is only an inverted lookup table.
        warn(
            f"{path} is MINISWHITE: its low values are white, and they are read as they are "
            "stored; to invert them, subtract them from the highest"
        )
    return attrs


def _imagej_calibration(fields: Json, path: str) -> Json:
    coefficients = [fields[f"c{i}"] for i in range(5) if f"c{i}" in fields]
    if len(coefficients) < 2:
        return {}
    if fields["cf"] == _STRAIGHT_LINE:
        warn_of_packing(path, "ImageJ calibration", coefficients[1], coefficients[0])
    else:
        warn(
            f"{path} has an ImageJ calibration function, and its values are read as they are "
            "stored; attrs['calibration'] has the function's number and coefficients"
        )
    unit = fields.get("vunit")
    return {"calibration": {"function": fields["cf"], "coefficients": coefficients, "unit": unit}}


def _gdal_packing(xml: str) -> Json:
    """One number, or one per band."""
    root, attrs = ElementTree.fromstring(xml), {}
    for role, name in (("scale", "scale_factor"), ("offset", "add_offset")):
        if values := [float(item.text or "") for item in root.iterfind(f"Item[@role='{role}']")]:
            attrs[name] = values if len(set(values)) > 1 else values[0]
    return attrs
