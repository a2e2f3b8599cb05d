"""Makes a reader of one series of a TIFF file, whose planes may lie in several files."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from slabwise.formats.bases.raw import RawReader
from slabwise.formats.container import Container, Contents, Opened, check_level
from slabwise.formats.tiff.checks import warn_if_unclosed
from slabwise.formats.tiff.makers import micro_manager_place
from slabwise.formats.tiff.metadata import read_meta
from slabwise.formats.tiff.pages import PageReader, pages_of
from slabwise.formats.tiff.parsing import damaged, file_names, naming_corruption, parsed
from slabwise.formats.tiff.series import choose_series
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import Reader
from slabwise.storage.files import File

_TAG_BYTES = 2**11
_SPARSE = ("ome", "mmstack", "ndtiff")
"""These kinds of series have None for each plane that they lack."""


def open_file(file: File, key: str | int | None, level: int, is_alone: bool = False) -> Opened:
    """With `is_alone`, a file of a multi-file OME-TIFF gives only its own pages."""
    with parsed(file, is_alone) as (file, tiff):
        with naming_corruption(file):
            number, series = choose_series(tiff, key, file.name)
        check_level(file.name, level, len(series.levels))
        with naming_corruption(file):
            _check_declared(file, tiff, series)
            warn_if_unclosed(file, tiff, series)
            shape, meta = read_meta(tiff, series, number, series.levels[level], file.name)
            return _reader(file, tiff, series.levels[level], shape), meta


def stage_positions(file: File) -> tuple[int, list[dict[str, float]]] | None:
    """Micro-Manager's axis of positions if there is one, and where the stage was for each."""
    with parsed(file) as (file, tiff), naming_corruption(file):
        series = choose_series(tiff, None, file.name)[1]
        if series.kind != "mmstack" or (axis := series.axes.find("R")) < 0:
            return None
        step = math.prod(series.shape[axis + 1 :]) // series.keyframe.size
        return axis, [micro_manager_place(series[n * step]) for n in range(series.shape[axis])]


def _check_declared(file: File, tiff: Any, series: Any) -> None:
    """Where the data is less than its description says, tifffile drops the description.

    That is right for a plane that another program cut from a stack, and wrong for a truncated file.
    """
    first, declared = tiff.pages.first, 1
    if series.kind in ("generic", "uniform") and series.dtype and tiff.is_imagej:
        declared = (tiff.imagej_metadata or {}).get("images", 1)
    elif series.kind == "shaped" and series.keyframe is first and first.size:
        size = math.prod(tiff.shaped_metadata[0]["shape"])
        declared = size // first.size if size > series.size else 1
    if not isinstance(declared, int) or declared <= len(tiff.pages):
        return
    if file.size - first.dataoffsets[0] > len(tiff.pages) * (first.nbytes + _TAG_BYTES):
        raise damaged(file, f"it is truncated at {file.size:,} bytes, short of {declared:,} planes")
    warn(
        f"{file.name} says that it has {declared:,} planes, and has {len(tiff.pages):,}; "
        "it may be truncated"
    )


def _reader(file: File, tiff: Any, series: Any, shape: Shape) -> Reader:
    keyframe = series.keyframe
    if keyframe.dtype is None or not math.prod(shape):
        raise ValueError(f"{file.name} holds no values of a type that NumPy has")
    kind = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF"}.get(series.kind, "TIFF")
    codec = getattr(keyframe.compression, "name", str(keyframe.compression)).lower()
    name = f"{kind}, {'uncompressed' if codec == 'none' else codec}"
    if not series.is_multifile and keyframe.parent is tiff and (start := series.dataoffset):
        return RawReader([file], name, start, shape, np.dtype(tiff.byteorder + keyframe.dtype.char))
    if len(series) > len(keyframe.parent.pages) and not (
        series.is_multifile or series.kind in _SPARSE
    ):
        raise damaged(file, f"it is truncated, short of the {len(series):,} planes that it claims")
    frames = list(series)
    if missing := sum(frame is None for frame in frames):
        _blame_other_files(file, tiff)
        raise damaged(file, f"it is truncated, and lacks {missing:,} of {len(frames):,} planes")
    files = {
        parent: file if parent is tiff and not series.is_multifile else File(parent.filehandle.path)
        for parent in dict.fromkeys(frame.parent for frame in frames)
    }
    pages = pages_of(frames, [files[frame.parent] for frame in frames])
    return PageReader([file, *files.values()], name, shape, pages)


def _blame_other_files(file: File, tiff: Any) -> None:
    """Raises for the first file of a multi-file OME-TIFF that is missing or damaged."""
    if not tiff.is_ome or len(names := file_names(tiff)) < 2:
        return
    if file.concurrency > 1:
        raise ValueError(f"{file.name} is one of several files of an OME-TIFF; download them all")
    for name in names:
        try:
            other = file.sibling(name)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error}, and {file.name} needs its planes") from None
        with parsed(other, is_alone=True):
            pass


def open_if_whole(file: File, paths: list[str], key: str | int | None, level: int) -> Opened | None:
    """The image of several files that `file` is part of, if `paths` are no more than its files."""
    with parsed(file, is_alone=True) as (_, tiff):
        is_part = "OME" in tiff.pages.first.description[-10:] and not tiff.is_ome
        if not (is_part or tiff.is_mmstack or tiff.is_ndtiff):
            return None
    with parsed(file) as (_, tiff):
        if (series := tiff.series[0]).kind in ("mmstack", "ndtiff"):
            names = {page.parent.filename for page in series if page is not None}
            if len(names) < 2:
                return None
        else:
            names = set(file_names(tiff))
    listed = {os.path.basename(path) for path in paths}
    has_others = any(
        os.path.exists(os.path.join(os.path.dirname(file.path), n)) for n in names - listed
    )
    return open_file(file, key, level) if listed <= names and not has_others else None


class TiffSeries(Container):
    """The series of a TIFF file, as a group whose keys are their numbers."""

    format = "TIFF"

    def __init__(self, file: File) -> None:
        self._file, self.name = file, file.name
        with parsed(file) as (_, tiff):
            self._keys = list(map(str, range(len(tiff.series))))

    def contents(self) -> Contents:
        return Contents(self._keys, {"": {}})

    def open(self, key: str) -> Opened:
        return open_file(self._file, key, 0)


def open_container(file: File, key: str) -> Container:
    if key:
        raise ValueError(f"{file.name} has no groups, so it takes no key here")
    return TiffSeries(file)
