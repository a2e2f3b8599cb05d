"""What a DICOM file says its values stand for, and the size of its pixels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.dicom.fields import Fields, Vector

COLOURS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
"""pydicom gives all of these as red, green and blue."""

_KEPT_FIELDS = ("Modality", "SeriesDescription", "DoseGridScaling", "DoseUnits")
"""Nothing that identifies a patient is carried into what gets saved."""
_SPACINGS = (
    *("PixelSpacing", "ImagerPixelSpacing"),
    *("ImagePlanePixelSpacing", "NominalScannedPixelSpacing"),
)
_CENTIMETRES = 3
"""The code of that unit in an ultrasound region."""


class Meaning(NamedTuple):
    """The attributes that say what a file's values mean, and the warnings to give about them."""

    attrs: dict[str, Any]
    notes: list[str]
    """What the file states and we do not apply, each with its remedy."""


def meaning_of(dataset: Any, frames: list[Fields]) -> Meaning:
    fields = frames[0]
    kept = {name: fields.get(name) for name in _KEPT_FIELDS if fields.get(name)}
    attrs: dict[str, Any] = {
        name: float(value) if isinstance(value, float) else str(value)
        for name, value in kept.items()
    }
    notes = []
    colours = fields.get("PhotometricInterpretation")
    if colours not in (None, "MONOCHROME2", *COLOURS):
        attrs["photometric_interpretation"] = str(colours)
        notes.append(_colour_note(dataset, colours, attrs))
    if fields.get("ModalityLUTSequence"):
        notes.append(
            "its modality lookup table is not applied; pydicom.pixels.apply_modality_lut does that"
        )
    if fields.get("SegmentationType") == "FRACTIONAL":
        attrs["calibration"] = {"slope": 1 / (fields.number("MaximumFractionalValue") or 255)}
        notes.append("its fractions are not scaled; multiply by the slope in attrs['calibration']")
    calibrations = [_real_world_map(frame) for frame in frames]
    if any(found is not None for found in calibrations):
        remedy = "pydicom gives it as RealWorldValueMappingSequence"
        if calibrations[0] and all(found == calibrations[0] for found in calibrations):
            attrs["calibration"] = calibrations[0]
            remedy = "multiply by the slope in attrs['calibration'], and add its intercept"
        notes.append(f"its map to real-world values is not applied; {remedy}")
    return Meaning(attrs, notes)


def _colour_note(dataset: Any, colours: str, attrs: dict[str, Any]) -> str:
    from pydicom.pixels import apply_color_lut

    if colours == "MONOCHROME1":
        return (
            "it is MONOCHROME1, so its low values are meant to be white, and they are left as "
            "stored; to invert them, use a.max() - a"
        )
    if colours != "PALETTE COLOR":
        return f"its samples are {colours}, and are left as stored; convert them to get RGB"
    try:
        indices = np.arange(2 ** min(dataset.BitsStored, 16), dtype=np.uint16)
        attrs["palette"] = apply_color_lut(indices, dataset).tolist()
    except (ValueError, AttributeError, LookupError, TypeError):
        return "its values are indices into a palette that cannot be read, and not brightness"
    return (
        "its values are indices into a palette, and not brightness; for the colours, use "
        "np.array(a.attrs['palette'])[a.compute()]"
    )


def _real_world_map(fields: Fields) -> dict[str, Any] | None:
    """From our values to real ones. None if they are the same, and empty if it is not one line."""
    maps = fields.get("RealWorldValueMappingSequence")
    if not maps:
        return None
    own = Fields(maps[:1])
    line = own.hint("RealWorldValueSlope") + own.hint("RealWorldValueIntercept")
    if len(line) != 2:
        return {}
    # The map starts from the stored values, and ours are rescaled.
    slope = line[0] / (fields.number("RescaleSlope") or 1)
    intercept = line[1] - slope * fields.number("RescaleIntercept")
    if math.isclose(slope, 1, rel_tol=1e-4) and abs(intercept) <= 1e-4 * abs(line[1]):
        return None
    unit = Fields((own.get("MeasurementUnitsCodeSequence") or [])[:1]).get("CodeValue")
    return {"slope": slope, "intercept": intercept, "unit": unit and str(unit)}


class PixelSize(NamedTuple):
    """The size of a pixel as a file states it, and any warning to give about that size."""

    spacing: Vector | None = None
    """Between rows, and between columns."""
    unit: str | None = "mm"
    note: str = ""


def pixel_size_of(fields: Fields) -> PixelSize:
    for keyword in _SPACINGS:
        if (spacing := fields.numbers(keyword, 2)) is None or not spacing.all():
            continue
        factor = (*fields.hint("EstimatedRadiographicMagnificationFactor"), 1)[0]
        if keyword != "ImagerPixelSpacing" or factor == 1:
            return PixelSize(spacing)
        note = (
            f"its spacing is that at the detector, where the patient appears {factor:g} times as "
            "large; for sizes in the patient, divide by that and pass it as spacing="
        )
        return PixelSize(spacing, note=note)
    if regions := fields.get("SequenceOfUltrasoundRegions"):
        return _ultrasound_size([Fields([region]) for region in regions])
    ratio = fields.hint("PixelAspectRatio")
    if len(ratio) == 2 and min(ratio) > 0 and ratio[0] != ratio[1]:
        return PixelSize(np.divide(ratio, ratio[1]), unit=None)
    return PixelSize()


def _ultrasound_size(regions: list[Fields]) -> PixelSize:
    """Each region of the picture has its own scale. That of a Doppler trace is not a length."""
    sizes: set[tuple[float, ...]] = set()
    for region in regions:
        units = region.hint("PhysicalUnitsYDirection") + region.hint("PhysicalUnitsXDirection")
        steps = region.hint("PhysicalDeltaY") + region.hint("PhysicalDeltaX")
        if units == (_CENTIMETRES, _CENTIMETRES) and len(steps) == 2:
            sizes.add(steps)
        elif any(units):
            sizes.add(())
    if len(sizes) == 1 and all(sizes):
        return PixelSize(10 * np.abs(sizes.pop()))
    note = (
        "no one pixel size holds for all of its ultrasound regions, so it has none; crop it to "
        "one region, and pass that one's as spacing="
    )
    return PixelSize(note=note if any(sizes) else "")
