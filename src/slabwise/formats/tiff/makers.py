"""Voxel sizes, stage positions and channel names, from where each maker puts them in a TIFF."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

from slabwise.formats.metadata.resolution import is_for_printing
from slabwise.formats.tiff import scanimage
from slabwise.formats.tiff.description import DESCENDING, Description, in_micrometres, pixel_axes
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.units import conversion, unit_name

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
_MICRO_MANAGER_TAG, _XMP_TAG = 51123, 700
_MICRO_MANAGER_TAGS_BYTES = 162
_GEO_UNITS = {9001: "meter", 9002: "foot"}
_GEOGRAPHIC, _PIXEL_IS_POINT = 2, 2


def _step(page: Any, name: str, unit: str | None) -> float:
    """By the resolution tag, or 0 if that is missing or only meant for a printer."""
    pixels, length = page.tags.valueof(f"{name.upper()}Resolution", (0, 0))
    step = float(length / pixels) if pixels else 0.0
    if step and unit_name(unit) in ("inch", "centimeter"):
        micrometres = step * (conversion(unit, "µm") or 0)
        if step == 1 or is_for_printing(micrometres, unit_name(unit) == "inch"):
            return 0.0
    return step


def from_tags(tiff: Any, series: Any) -> Description:
    page = series.keyframe
    if not (unit := _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit"))):
        return Description()
    return Description(pixel_axes(_step(page, "y", unit), _step(page, "x", unit), unit))


def _imagej(tiff: Any, series: Any) -> Description:
    return _from_imagej_fields(tiff.imagej_metadata, series.keyframe)


def _shaped(tiff: Any, series: Any) -> Description:
    """People give tifffile the fields of ImageJ, and leave out `imagej=True`."""
    fields = json.loads(series.keyframe.shaped_description)
    is_like_imagej = "unit" in fields or "finterval" in fields
    described = _from_imagej_fields(fields, series.keyframe) if is_like_imagej else Description()
    # tifffile writes a resolution of 1 where it was given none, and `unit` may be the values'.
    return Description([axis for axis in described.axes if axis.spacing != 1])


def _from_imagej_fields(fields: dict[str, Any], page: Any) -> Description:
    def unit(*keys: str) -> str | None:
        text = next((str(fields[key]) for key in keys if key in fields), None)
        return text and re.sub(r"\\u([0-9a-fA-F]{4})", lambda m: chr(int(m[1], 16)), text)

    tag_unit = _RESOLUTION_UNITS.get(page.tags.valueof("ResolutionUnit"))
    axes = [stated_axis("t", fields.get("finterval"), unit("tunit") or "second")]
    for name in "zyx":
        own_unit = unit(f"{name}unit", "unit")
        if name == "z":
            is_printed = unit_name(own_unit) in ("inch", "centimeter")
            axis = stated_axis(name, fields.get("spacing", 0 if is_printed else 1), own_unit)
        elif tag_unit and (own_unit is None or (tag_unit, own_unit) == ("cm", "um")):
            # In these two cases ImageJ itself goes by the tag's unit.
            axis = in_micrometres(name, _step(page, name, tag_unit), tag_unit)
        else:
            axis = stated_axis(name, _step(page, name, own_unit), own_unit)
        # ImageJ states the pixel at which its coordinates are zero.
        zero = stated_axis(name, origin=fields.get(f"{name}origin")).origin
        axes.append(replace(axis, origin=0.0 - zero * axis.spacing))
    return Description(axes)


def _micro_manager(tiff: Any, series: Any) -> Description:
    """Version 1 has the pixel size in the summary, and version 2 with each plane."""
    summary = (tiff.micromanager_metadata or {}).get("Summary", {})
    plane = series.keyframe.tags.valueof(_MICRO_MANAGER_TAG) or {}
    size = plane.get("PixelSizeUm") or plane.get("PixelSize_um") or summary.get("PixelSize_um")
    z_step = summary.get("z-step_um")
    axes = [*pixel_axes(size, size), in_micrometres("z", z_step)]
    if not summary.get("CustomIntervals_ms"):
        axes.append(stated_axis("t", summary.get("Interval_ms"), "ms"))
    keys = {name: f"{name.upper()}PositionUm" for name in "zyx"}
    positions = {name: (float(plane[key]), "µm") for name, key in keys.items() if plane.get(key)}
    odd_depths = DESCENDING if stated_axis("z", z_step).spacing < 0 else None
    return Description(axes, summary.get("ChNames", ()), positions, odd_depths)


def micro_manager_place(frame: Any) -> dict[str, float]:
    """Where the stage was for one plane, in micrometres. The plane may lie in another file."""
    import tifffile

    with tifffile.TiffFile(frame.parent.filehandle.path, is_mmstack=False) as tiff:
        # The index of the planes holds where their pixels begin, right after their tags.
        tiff.filehandle.seek(frame.offset or frame.dataoffsets[0] - _MICRO_MANAGER_TAGS_BYTES)
        plane = tifffile.TiffPage(tiff, 0).tags.valueof(_MICRO_MANAGER_TAG) or {}
    return {name: float(plane.get(f"{name.upper()}PositionUm") or 0) for name in "zyx"}


def _lsm(tiff: Any, series: Any) -> Description:
    fields = tiff.lsm_metadata
    axes = [in_micrometres(name, fields.get(f"VoxelSize{name.upper()}"), "m") for name in "zyx"]
    axes.append(stated_axis("t", fields.get("TimeIntervall"), "s"))
    return Description(axes, fields.get("ChannelColors", {}).get("ColorNames", ()))


def _stk(tiff: Any, series: Any) -> Description:
    fields = tiff.stk_metadata
    axes = [in_micrometres("z", fields.get("ZDistance", [0])[0])]
    if fields.get("SpatialCalibration"):
        unit = fields.get("CalibrationUnits") or "µm"
        axes += pixel_axes(fields.get("YCalibration"), fields.get("XCalibration"), unit)
    return Description(axes)


def _metaseries(tiff: Any, series: Any) -> Description:
    plane = tiff.metaseries_metadata["PlaneInfo"]
    if plane.get("spatial-calibration-state") in (False, "off"):
        return Description()
    height, width, unit = (plane[f"spatial-calibration-{key}"] for key in ("y", "x", "units"))
    stage = {name: plane.get(f"stage-position-{name}") for name in "yx"}
    positions = {name: (float(value), "µm") for name, value in stage.items() if value}
    return Description(pixel_axes(height, width, unit), positions=positions)


def _fluoview(tiff: Any, series: Any) -> Description:
    axes = []
    for name, _, origin, step, unit in tiff.fluoview_metadata["Dimensions"]:
        if name.lower() in ("x", "y", "z", "t", "time"):
            axes.append(stated_axis(name[0].lower(), step, unit, origin))
    return Description(axes)


def _sis(tiff: Any, series: Any) -> Description:
    fields = tiff.sis_metadata
    return Description(pixel_axes(fields["pixelsizey"], fields["pixelsizex"], "m"))


def _fei(tiff: Any, series: Any) -> Description:
    scan = tiff.fei_metadata.get("Scan") or tiff.fei_metadata["EScan"]
    return Description(pixel_axes(scan.get("PixelHeight"), scan.get("PixelWidth"), "m"))


def _zeiss_sem(tiff: Any, series: Any) -> Description:
    fields = tiff.sem_metadata
    _, size, unit = fields.get("ap_image_pixel_size") or fields["ap_pixel_size"]
    return Description(pixel_axes(size, size, unit))


def _eer(tiff: Any, series: Any) -> Description:
    height, width = (tiff.eer_metadata[f"sensorPixelSize.{key}"] for key in ("height", "width"))
    return Description(pixel_axes(height, width, "m"))


def _svs(tiff: Any, series: Any) -> Description:
    """The description is a heading and then fields, as in "Aperio ...|AppMag = 40|MPP = 0.25"."""
    size = float(re.findall(r"\|\s*MPP\s*=([^|]*)", series.keyframe.description)[-1])
    return Description(pixel_axes(size, size))


def _qpi(tiff: Any, series: Any) -> Description:
    """Each channel's page has a description of its own."""
    pages = [ElementTree.fromstring(page.aspage().description) for page in series]
    size = pages[0].findtext(".//PixelSizeMicrons")
    names = [page.findtext("Name") for page in pages]
    return Description([*from_tags(tiff, series).axes, *pixel_axes(size, size)], names)


def _scn(tiff: Any, series: Any) -> Description:
    """Each image's view gives its extent on the slide, in nanometres."""
    images = ElementTree.fromstring(tiff.scn_metadata).findall("{*}collection/{*}image")
    view = images[tiff.series.index(series)].findall("{*}view")[0].attrib
    height = float(view["sizeY"]) / series.keyframe.imagelength
    width = float(view["sizeX"]) / series.keyframe.imagewidth
    positions = {name: (float(view.get(f"offset{name.upper()}", 0)), "nm") for name in "yx"}
    return Description(pixel_axes(height, width, "nm"), positions=positions)


def _bif(tiff: Any, series: Any) -> Description:
    size = re.findall(rb'ScanRes="([^"]+)"', tiff.pages.first.tags.valueof(_XMP_TAG))[0]
    return Description(pixel_axes(size, size))


def _philips(tiff: Any, series: Any) -> Description:
    root = ElementTree.fromstring(tiff.philips_metadata)
    text = root.findtext(".//Attribute[@Name='DICOM_PIXEL_SPACING']", "")
    height, width = text.replace('"', "").split()
    return Description(pixel_axes(height, width, "mm"))


def _geotiff(tiff: Any, series: Any) -> Description:
    """North is usually up, so that the spacing along y is negative."""
    fields = tiff.geotiff_metadata
    if "ModelTransformation" in fields:
        (width, x_by_row, _, x), (y_by_column, height, _, y), *_ = fields["ModelTransformation"]
        if x_by_row or y_by_column:
            warn(
                f"{tiff.filename} has a ModelTransformation that turns or shears it, which is not "
                "applied; give spacing= and units=",
                unless_given="spacing",
            )
            return Description()
    else:
        width, height = fields["ModelPixelScale"][0], -fields["ModelPixelScale"][1]
        column, row, _, x, y, _ = fields.get("ModelTiepoint", [0] * 6)
        x, y = x - column * width, y - row * height
    if fields.get("GTRasterTypeGeoKey") != _PIXEL_IS_POINT:
        x, y = x + width / 2, y + height / 2
    is_geographic = fields.get("GTModelTypeGeoKey") == _GEOGRAPHIC
    unit = "degree" if is_geographic else _GEO_UNITS.get(fields.get("ProjLinearUnitsGeoKey"))
    return Description([stated_axis("y", height, unit, y), stated_axis("x", width, unit, x)])


def _scanimage(tiff: Any, series: Any) -> Description:
    """The tags come first, because the field of view does not hold for a scan of several parts."""
    described = scanimage.describe(tiff, series)
    return replace(described, axes=[*from_tags(tiff, series).axes, *described.axes])


_Maker = Callable[[Any, Any], Description]
_OF_EVERY_SERIES: dict[str, _Maker] = {"imagej": _imagej, "shaped": _shaped, "scn": _scn}
_OF_THE_FIRST_SERIES: dict[str, _Maker] = {
    "micromanager": _micro_manager,
    "ndtiff": _micro_manager,
    "lsm": _lsm,
    "stk": _stk,
    "metaseries": _metaseries,
    "fluoview": _fluoview,
    "sis": _sis,
    "fei": _fei,
    "sem": _zeiss_sem,
    "eer": _eer,
    "svs": _svs,
    "qpi": _qpi,
    "bif": _bif,
    "philips": _philips,
    "geotiff": _geotiff,
}
"""By tifffile's names for them. The other series are thumbnails and labels, at other scales."""


def makers_of(tiff: Any, is_first_series: bool) -> list[_Maker]:
    """The functions that describe a series from this file's tags, the most trusted first."""
    known = _OF_THE_FIRST_SERIES | _OF_EVERY_SERIES if is_first_series else _OF_EVERY_SERIES
    makers = [maker for flag, maker in known.items() if getattr(tiff, f"is_{flag}", False)]
    if tiff.pages.first.is_scanimage:
        makers.append(_scanimage)
    if tiff.is_mmstack or tiff.is_ndtiff:
        # The rest is there only for other programs, and is filled in even without a calibration.
        return [_micro_manager]
    return makers if tiff.is_imagej else [*makers, from_tags]
