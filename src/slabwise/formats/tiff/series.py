"""Chooses a series, and arranges the pages of those that tifffile leaves apart or incomplete."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.container import no_such_key, several_arrays
from slabwise.formats.tiff import scanimage
from slabwise.formats.tiff.description import FRAME
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape

_WITHOUT_THUMBNAILS = ("shaped", "ome", "generic")
"""In other kinds, such as a slide scanner's, the first series is the image."""
_PLANNED = {"T": "Frames", "Z": "Slices", "C": "Channels"}


def choose_series(tiff: Any, key: str | int | None, name: str) -> tuple[int, Any]:
    """Its number, and the series."""
    if key is None and _is_appended(tiff.series):
        first, pages = tiff.series[0], [page for series in tiff.series for page in series]
        return 0, _series(first, pages, (len(tiff.series), *first.shape), "I" + first.axes)
    number = _number(tiff.series, key, name)
    series = tiff.series[number]
    if series.kind in ("mmstack", "ndtiff"):
        series = _without_unfinished(series, name)
    if series.kind == "mmstack" and series is tiff.series[number]:
        _warn_if_less_than_planned(tiff.micromanager_metadata["Summary"], series, name)
    is_scan = series.kind in ("scanimage", "generic") and tiff.pages.first.is_scanimage
    if is_scan and len(tiff.series) == 1:
        series = _as_scanned(tiff, series, name)
    return number, series


def _number(series: list[Any], key: str | int | None, name: str) -> int:
    keys = list(map(str, range(len(series))))
    if key is None:
        is_main = series[0].kind not in _WITHOUT_THUMBNAILS
        if not (is_main or all(other.keyframe.is_reduced for other in series[1:])):
            raise several_arrays(name, keys)
        if series[0].kind == "scn" and len(series) > 1:
            warn(
                f"{name} holds {len(series)} images, of which the first is usually an overview of "
                f"the slide; choose one with a key from 0 to {keys[-1]}"
            )
        return 0
    names = [each.name for each in series]
    if str(key) not in keys + names:
        raise no_such_key(name, key, keys)
    return keys.index(str(key)) if str(key) in keys else names.index(key)


def _series(like: Any, pages: list[Any], shape: Shape, axes: str) -> Any:
    """Without the axes of length 1, which only older versions of tifffile drop themselves."""
    import tifffile

    kept = [(length, letter) for length, letter in zip(shape, axes) if length > 1 or letter in "YX"]
    return tifffile.TiffPageSeries(
        pages,
        [length for length, _ in kept],
        like.dtype,
        "".join(letter for _, letter in kept),
        parent=like.parent,
        kind=like.kind,
        multifile=like.is_multifile,
    )


def _is_appended(series: list[Any]) -> bool:
    """Whether these are frames that tifffile was given one by one, and made a series each."""
    are_plain = all(
        each.kind == "shaped" and not (each.name or each.is_truncated or each.is_pyramidal)
        for each in series
    )
    kinds = {(each.keyframe.description, each.keyframe.hash) for each in series}
    return len(series) > 1 and are_plain and len(kinds) == 1


def _without_unfinished(series: Any, name: str) -> Any:
    """A run that was stopped lacks the end of its last frame, and all frames after it."""
    pages = list(series)
    is_present = np.array([page is not None for page in pages])
    if is_present.all():
        return series
    rank = len(series.shape) - len(series.keyframe.shape)
    is_present = is_present.reshape(series.shape[:rank])
    for axis in sorted(range(rank), key=lambda axis: series.axes[axis] != "T"):
        steps = np.moveaxis(is_present, axis, 0).reshape(series.shape[axis], -1)
        whole = int(np.argmin(steps.all(axis=1)))
        if whole and not steps[whole + 1 :].any():
            warn(
                f"{name} was stopped early, or one of its files is missing; only the {whole:,} "
                f"whole steps along {series.axes[axis].lower()} are read"
            )
            numbers = np.arange(len(pages)).reshape(is_present.shape).take(range(whole), axis)
            return _in_order_taken(series, pages, numbers)
    return series


def _in_order_taken(series: Any, pages: list[Any], numbers: NDArray[np.int64]) -> Any:
    """The pages that `numbers` arranges, with the axis that the microscope ran slowest first."""

    def distance(axis: int) -> float:
        steps = np.moveaxis(numbers, axis, -1).reshape(-1, numbers.shape[axis])[0]
        first, last = pages[steps[0]], pages[steps[-1]]
        is_apart = first.parent is not last.parent
        return math.inf if is_apart else last.dataoffsets[0] - first.dataoffsets[0]

    order = sorted(range(numbers.ndim), key=distance, reverse=True)
    numbers = numbers.transpose(order)
    axes = "".join(series.axes[axis] for axis in order) + series.keyframe.axes
    shape = (*numbers.shape, *series.keyframe.shape)
    return _series(series, [pages[i] for i in numbers.flat], shape, axes)


def _warn_if_less_than_planned(summary: dict[str, Any], series: Any, name: str) -> None:
    lengths = dict(zip(series.axes, series.shape))
    for letter, field in _PLANNED.items():
        if (found := lengths.get(letter, 1)) < int(summary.get(field, 1)):
            warn(
                f"{name} has {found:,} of the {summary[field]} {field.lower()} that were planned; "
                "unless it was stopped early, put its other files beside it"
            )
            return


def _as_scanned(tiff: Any, series: Any, name: str) -> Any:
    """tifffile takes volumes for slices, and in older files channels for frames."""
    scan = None
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        scan = scanimage.scan_of(tiff, len(series))
    if scan is None:
        return series
    pages, step = list(series), math.prod(scan.inner_shape) + scan.skipped
    whole = len(pages) // step if step else 0
    if not whole:
        warn(f"{name} has fewer pages than one step of its scan, so they are read as they come")
        page = series.keyframe
        return _series(series, pages, (len(pages), *page.shape), FRAME + page.axes)
    if scan.axes[0] == FRAME:
        warn(f"the settings in {name} do not tell its slices apart, so its frames are read in turn")
    if len(pages) > whole * step:
        warn(
            f"{name} was stopped early, or goes on in another file; only the {whole:,} whole "
            f"steps along {scan.axes[0].lower()} are read"
        )
    if scan.flyback:
        warn(
            f"the last {scan.flyback} slices of each volume in {name} are flyback frames; leave "
            "them out by slicing z"
        )
    if scan.skipped:
        warn(f"the flyback frames after each volume in {name} are left out")
    pages = [page for i, page in enumerate(pages[: whole * step]) if i % step < step - scan.skipped]
    shape = (whole, *scan.inner_shape, *series.keyframe.shape)
    return _series(series, pages, shape, scan.axes + series.keyframe.axes)
