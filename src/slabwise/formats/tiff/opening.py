"""Parses a TIFF file and the files that belong to it, and makes a reader of one series."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np

from slabwise.formats.bases.raw import RawReader
from slabwise.formats.container import Container, Contents, Opened, check_level
from slabwise.formats.tiff.checks import check_chain, check_claimed_planes, warn_if_unclosed
from slabwise.formats.tiff.makers import micro_manager_place
from slabwise.formats.tiff.metadata import read_meta
from slabwise.formats.tiff.pages import PageReader, pages_of
from slabwise.formats.tiff.series import choose_series
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import Reader
from slabwise.storage.files import MAX_HEADER_BYTES, Damaged, File, naming_damage

_PARSING_ERRORS = (
    *(ValueError, LookupError, RuntimeError, ArithmeticError, TypeError, AssertionError),
    *(struct.error, ElementTree.ParseError),
)
_CLASSIC_SIGNATURES = (b"II*\0", b"MM\0*")
_TAG_BYTES = 2**11
_SPARSE = ("ome", "mmstack", "ndtiff")
"""These kinds of series have None for each plane that they lack."""

_parsing = threading.local()


def _is_not_ours(record: logging.LogRecord) -> bool:
    """What tifffile would log while we parse a file, we raise or warn of ourselves."""
    return not getattr(_parsing, "depth", 0)


def _damaged(file: File, problem: object) -> OSError:
    return OSError(f"{file.name} is damaged: {problem}")


@contextlib.contextmanager
def _parsed(file: File, is_alone: bool = False) -> Iterator[tuple[File, Any]]:
    """The file that holds the metadata, which in a multi-file OME-TIFF may be another, parsed."""
    import tifffile

    logging.getLogger("tifffile").addFilter(_is_not_ours)
    _parsing.depth = getattr(_parsing, "depth", 0) + 1
    try:
        with contextlib.ExitStack() as stack:

            def parse(file: File, **settings: Any) -> Any:
                handle = stack.enter_context(file.buffered())
                # tifffile would look at three pages, and take all others to be like them. In
                # ScanImage's classic files it would guess where they lie, and miss the last.
                settings["is_uniform"] = False
                if handle.peek(4)[:4] in _CLASSIC_SIGNATURES:
                    settings["is_scanimage"] = False
                tiff = stack.enter_context(tifffile.TiffFile(handle, **settings))
                with naming_damage(file.name):
                    check_chain(file, tiff)
                return tiff

            try:
                tiff = parse(file)
                if tiff.is_mmstack and is_alone:
                    # tifffile looks for the other files by this one's name.
                    tiff = parse(file, name="alone.tif", is_ome=False)
                elif tiff.is_ome and is_alone and _names_other_files(tiff):
                    tiff = parse(file, is_ome=False)
                elif tiff.is_ome and (master := _metadata_file(tiff, file)):
                    if master.head(2) in (b"II", b"MM"):
                        tiff = parse(file := master)
                    else:
                        tiff = parse(file, omexml=master.head(MAX_HEADER_BYTES).decode("utf-8-sig"))
                elif tiff.is_ome and (xml := _without_old_name(tiff)):
                    tiff = parse(file, omexml=xml)
                check_claimed_planes(tiff)
                if not tiff.series:
                    raise Damaged("it has no page with an image")
            except Damaged as error:
                raise _damaged(file, error) from None
            except _PARSING_ERRORS as error:
                raise _damaged(file, f"it is truncated or corrupt ({error})") from None
            yield file, tiff
    finally:
        _parsing.depth -= 1


def _file_names(tiff: Any) -> list[str]:
    with contextlib.suppress(ElementTree.ParseError):
        uuids = ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}TiffData/{*}UUID")
        return list(dict.fromkeys(uuid.get("FileName", "") for uuid in uuids))
    return []


def _names_other_files(tiff: Any) -> bool:
    return "BinaryOnly" in tiff.ome_metadata or len(_file_names(tiff)) > 1


def _without_old_name(tiff: Any) -> str | None:
    """The OME-XML of a single file that was renamed, and has no UUID to know itself by."""
    if "UUID>" not in tiff.ome_metadata or tiff.is_mmstack:
        return None
    if len(names := _file_names(tiff)) != 1 or names == [tiff.filename]:
        return None
    root = ElementTree.fromstring(tiff.ome_metadata)
    if "UUID" in root.attrib:
        return None
    for planes in root.iterfind(".//{*}TiffData"):
        del planes[:]
    return ElementTree.tostring(root, "unicode")


def _metadata_file(tiff: Any, file: File) -> File | None:
    if "BinaryOnly" not in tiff.ome_metadata:
        return None
    pointer = ElementTree.fromstring(tiff.ome_metadata).find("{*}BinaryOnly")
    return None if pointer is None else file.sibling(pointer.attrib["MetadataFile"])


def open_file(file: File, key: str | int | None, level: int, is_alone: bool = False) -> Opened:
    """With `is_alone`, a file of a multi-file OME-TIFF gives only its own pages."""
    with _parsed(file, is_alone) as (file, tiff):
        with _naming_corruption(file):
            number, series = choose_series(tiff, key, file.name)
        check_level(file.name, level, len(series.levels))
        with _naming_corruption(file):
            _check_declared(file, tiff, series)
            warn_if_unclosed(file, tiff, series)
            shape, meta = read_meta(tiff, series, number, series.levels[level], file.name)
            return _reader(file, tiff, series.levels[level], shape), meta


def stage_positions(file: File) -> tuple[int, list[dict[str, float]]] | None:
    """Micro-Manager's axis of positions if there is one, and where the stage was for each."""
    with _parsed(file) as (file, tiff), _naming_corruption(file):
        series = choose_series(tiff, None, file.name)[1]
        if series.kind != "mmstack" or (axis := series.axes.find("R")) < 0:
            return None
        step = math.prod(series.shape[axis + 1 :]) // series.keyframe.size
        return axis, [micro_manager_place(series[n * step]) for n in range(series.shape[axis])]


@contextlib.contextmanager
def _naming_corruption(file: File) -> Iterator[None]:
    """tifffile parses most pages only when they are asked for."""
    try:
        yield
    except (RuntimeError, struct.error, IndexError) as error:
        raise _damaged(file, f"it is truncated or corrupt ({error})") from None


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
        raise _damaged(
            file, f"it is truncated at {file.size:,} bytes, short of {declared:,} planes"
        )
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
        raise _damaged(file, f"it is truncated, short of the {len(series):,} planes that it claims")
    frames = list(series)
    if missing := sum(frame is None for frame in frames):
        _blame_other_files(file, tiff)
        raise _damaged(file, f"it is truncated, and lacks {missing:,} of {len(frames):,} planes")
    files = {
        parent: file if parent is tiff and not series.is_multifile else File(parent.filehandle.path)
        for parent in dict.fromkeys(frame.parent for frame in frames)
    }
    pages = pages_of(frames, [files[frame.parent] for frame in frames])
    return PageReader([file, *files.values()], name, shape, pages)


def _blame_other_files(file: File, tiff: Any) -> None:
    """Raises for the first file of a multi-file OME-TIFF that is missing or damaged."""
    if not tiff.is_ome or len(names := _file_names(tiff)) < 2:
        return
    if file.concurrency > 1:
        raise ValueError(f"{file.name} is one of several files of an OME-TIFF; download them all")
    for name in names:
        try:
            other = file.sibling(name)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error}, and {file.name} needs its planes") from None
        with _parsed(other, is_alone=True):
            pass


def open_if_whole(file: File, paths: list[str], key: str | int | None, level: int) -> Opened | None:
    """The image of several files that `file` is part of, if `paths` are no more than its files."""
    with _parsed(file, is_alone=True) as (_, tiff):
        is_part = "OME" in tiff.pages.first.description[-10:] and not tiff.is_ome
        if not (is_part or tiff.is_mmstack or tiff.is_ndtiff):
            return None
    with _parsed(file) as (_, tiff):
        if (series := tiff.series[0]).kind in ("mmstack", "ndtiff"):
            names = {page.parent.filename for page in series if page is not None}
            if len(names) < 2:
                return None
        else:
            names = set(_file_names(tiff))
    listed = {os.path.basename(path) for path in paths}
    has_others = any(
        os.path.exists(os.path.join(os.path.dirname(file.path), n)) for n in names - listed
    )
    return open_file(file, key, level) if listed <= names and not has_others else None


class TiffSeries(Container):
    format = "TIFF"

    def __init__(self, file: File) -> None:
        self._file, self.name = file, file.name
        with _parsed(file) as (_, tiff):
            self._keys = list(map(str, range(len(tiff.series))))

    def contents(self) -> Contents:
        return Contents(self._keys, {"": {}})

    def open(self, key: str) -> Opened:
        return open_file(self._file, key, 0)


def open_container(file: File, key: str) -> Container:
    if key:
        raise ValueError(f"{file.name} has no groups, so it takes no key here")
    return TiffSeries(file)
