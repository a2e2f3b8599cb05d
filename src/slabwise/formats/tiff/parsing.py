"""Has tifffile parse a file, with the metadata that another file may hold for it."""

from __future__ import annotations

import contextlib
import logging
import struct
import threading
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from slabwise.formats.tiff.checks import check_chain, check_claimed_planes
from slabwise.storage.files import MAX_HEADER_BYTES, Damaged, File, naming_damage

_PARSING_ERRORS = (
    *(ValueError, LookupError, RuntimeError, ArithmeticError, TypeError, AssertionError),
    *(struct.error, ElementTree.ParseError),
)
_CLASSIC_SIGNATURES = (b"II*\0", b"MM\0*")

_parsing = threading.local()


def _is_not_ours(record: logging.LogRecord) -> bool:
    """What tifffile would log while we parse a file, we raise or warn of ourselves."""
    return not getattr(_parsing, "depth", 0)


def damaged(file: File, problem: object) -> OSError:
    return OSError(f"{file.name} is damaged: {problem}")


@contextlib.contextmanager
def parsed(file: File, is_alone: bool = False) -> Iterator[tuple[File, Any]]:
    """Gives the file that holds the metadata, and its `TiffFile`.

    In a multi-file OME-TIFF that may be another file. With `is_alone`, all others are ignored.
    """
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
                raise damaged(file, error) from None
            except _PARSING_ERRORS as error:
                raise damaged(file, f"it is truncated or corrupt ({error})") from None
            yield file, tiff
    finally:
        _parsing.depth -= 1


def file_names(tiff: Any) -> list[str]:
    """The files in which the OME-XML says that its planes lie."""
    with contextlib.suppress(ElementTree.ParseError):
        uuids = ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}TiffData/{*}UUID")
        return list(dict.fromkeys(uuid.get("FileName", "") for uuid in uuids))
    return []


def _names_other_files(tiff: Any) -> bool:
    return "BinaryOnly" in tiff.ome_metadata or len(file_names(tiff)) > 1


def _without_old_name(tiff: Any) -> str | None:
    """The OME-XML of a single file that was renamed, and has no UUID to know itself by."""
    if "UUID>" not in tiff.ome_metadata or tiff.is_mmstack:
        return None
    if len(names := file_names(tiff)) != 1 or names == [tiff.filename]:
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


@contextlib.contextmanager
def naming_corruption(file: File) -> Iterator[None]:
    """tifffile parses most pages only when they are asked for."""
    try:
        yield
    except (RuntimeError, struct.error, IndexError) as error:
        raise damaged(file, f"it is truncated or corrupt ({error})") from None
