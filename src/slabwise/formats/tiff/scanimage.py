"""How ScanImage arranges its pages, by the settings that it stores with them.

Pages run through the saved channels, then the frames of a slice, then slices, then volumes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.tiff.description import FRAME, Description, in_micrometres, pixel_axes
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.regions import Shape


class Scan(NamedTuple):
    """The axes along which the pages of a ScanImage file are ordered."""

    axes: str
    """In tifffile's letters."""
    inner_shape: Shape
    """Of all axes but the first, which goes on until the scan is stopped."""
    flyback: int = 0
    """How many frames at the end of each volume show the focus on its way back."""
    skipped: int = 0
    """How many pages after each volume are flyback that has no place in `inner_shape`."""


def _settings(tiff: Any) -> dict[str, Any]:
    """Without the prefixes, such as "scanimage.SI5." and "SI.hRoiManager.", that versions vary."""
    import tifffile

    page = tiff.pages.first
    stored = (tiff.scanimage_metadata or {}).get("FrameData")
    text = page.software if page.software.startswith("SI.") else page.description
    stored = stored or tifffile.matlabstr2py(text)
    settings = {key.rpartition(".")[2]: value for key, value in stored.items()}
    return settings | {".".join(key.split(".")[-2:]): value for key, value in stored.items()}


def _first(settings: dict[str, Any], *names: str) -> float:
    """The first of these settings that is a number other than 0, or else 0."""
    values = (settings.get(name) for name in names)
    return next((v for v in values if isinstance(v, int | float) and v and math.isfinite(v)), 0)


def _saved_channels(settings: dict[str, Any]) -> list[int]:
    saved = settings.get("channelSave", settings.get("channelsSave"))
    count = int(_first(settings, "numberOfChannelsSave")) or 1
    return list(range(1, min(count, 64) + 1)) if saved is None else np.ravel(saved).tolist()


def _averaged(settings: dict[str, Any]) -> float:
    return _first(settings, "logAverageFactor", "acqNumAveragedFrames", "numAvgFramesSave") or 1


def _is_fast(settings: dict[str, Any]) -> bool:
    if "stackMode" in settings:
        return bool(settings["stackMode"] == "fast")
    return bool(settings.get("hFastZ.enable") or settings.get("fastZEnable"))


def scan_of(tiff: Any, pages: int) -> Scan | None:
    """None if the settings do not tell a movie from a stack."""
    settings = _settings(tiff)
    channels = len(_saved_channels(settings))
    slices = _first(settings, "actualNumSlices", "numSlices", "stackNumSlices", "numberOfZSlices")
    frames = _first(settings, "framesPerSlice", "acqNumFrames", "numberOfFrames")
    if slices == 1 or settings.get("hStackManager.enable") is False:
        return Scan("TC", (channels,))
    if not slices:
        return None if tiff.is_bigtiff else Scan("TC", (channels,))
    slices, frames, averaged = int(slices), int(frames) or 1, int(_averaged(settings))
    if not _is_fast(settings):
        if settings.get("framesPerSlice") == math.inf:
            return Scan(FRAME + "C", (channels,))
        repeats = max(frames // averaged, 1)
        if repeats > 1 and pages <= slices * repeats * channels:
            return Scan("ZTC", (repeats, channels))
        return Scan(f"TZ{FRAME}C", (slices, repeats, channels))
    stored = int(_first(settings, "numFramesPerVolumeWithFlyback", "numFramesPerVolume"))
    if 0 < stored < slices * frames:
        # The number of frames per slice is left over from a slow stack.
        frames = 1
    flyback = max(stored - slices * frames, 0)
    if frames % averaged or flyback % averaged:
        # An average then runs across slices or volumes.
        return Scan(FRAME + "C", (channels,))
    repeats, flyback = frames // averaged, flyback // averaged
    if repeats > 1:
        return Scan(f"TZ{FRAME}C", (slices, repeats, channels), skipped=flyback * channels)
    return Scan("TZC", (slices + flyback, channels), flyback)


def describe(tiff: Any, series: Any) -> Description:
    settings, page = _settings(tiff), series.keyframe
    z_step = _first(settings, "actualStackZStepSize", "stackZStepSize", "zStepSize")
    axes = []
    if settings.get("stackDefinition") != "arbitrary":
        axes.append(in_micrometres("z", z_step))
    if series.axes.startswith("TZ"):
        rate = _first(settings, "scanVolumeRate") if _is_fast(settings) else 0
    else:
        rate = _first(settings, "scanFrameRate", "frameRate") / _averaged(settings)
    axes.append(stated_axis("t", 1 / rate if rate else None, "s"))
    if np.shape(corners := settings.get("imagingFovUm", ())) == (4, 2):
        width, height = np.ptp(corners, axis=0)
        axes += pixel_axes(height / page.imagelength, width / page.imagewidth)
    names = dict(enumerate(np.ravel(settings.get("channelName", ())).tolist(), 1))
    return Description(axes, [names.get(number) for number in _saved_channels(settings)])
