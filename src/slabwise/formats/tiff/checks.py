"""Checks what tifffile would pass over in silence, or spend time and memory on without bound."""

from __future__ import annotations

import contextlib
import glob
import math
import os
from typing import Any
from xml.etree import ElementTree

import numpy as np

from slabwise.formats.tiff.ome import images_of
from slabwise.geometry.messages.warning import warn
from slabwise.storage.files import Damaged, File

MAX_ABSENT_PLANES = 2**22
"""tifffile makes a list with a place for every plane that a description claims."""
_TAIL_BYTES = 64


def check_chain(file: File, tiff: Any) -> None:
    """tifffile stops at a page that it cannot find, and returns the ones before it."""
    _check_no_circle(tiff.pages)
    end = tiff.pages.next_page_offset if len(tiff.pages) else None
    tiff.filehandle.seek(end or 0)
    if not end or tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise Damaged(f"it is truncated at {file.size:,} bytes, or its pages are corrupt")
    # Zeros read as the link that ends the pages, and as a last page with no tags or empty ones.
    tiff.filehandle.seek(max(end - tiff.tiff.tagsize, tiff.pages[-1].offset))
    if not any(tiff.filehandle.read(end - tiff.filehandle.tell())):
        raise Damaged("its last page ends in zeros, as after a copy that was interrupted")
    # OME-XML is usually written last.
    text = tiff.pages.first.tags.get("ImageDescription")
    if text and text.count > _TAIL_BYTES and text.valueoffset + text.count >= file.size - 1:
        tiff.filehandle.seek(file.size - _TAIL_BYTES)
        is_cut = not text.value or str(text.value).startswith("<")
        if is_cut and not any(tiff.filehandle.read(_TAIL_BYTES)):
            raise Damaged("its description ends in zeros, as after a copy that was interrupted")


def _check_no_circle(pages: Any) -> None:
    """Pages usually follow each other in the file, and only if they do not can they be a circle."""
    count, earlier = 128, 0
    with contextlib.suppress(IndexError):
        while True:
            offset = pages[count].offset
            if offset <= earlier and len({pages[i].offset for i in range(count)}) < count:
                raise Damaged("its pages link to each other in a circle")
            count, earlier = 2 * count, offset


def warn_if_unclosed(file: File, tiff: Any, series: Any) -> None:
    """tifffile writes the pages and the description of contiguous frames only when it closes."""
    if not (series.dataoffset and series.keyframe.software.startswith("tifffile")):
        return
    page = series.keyframe
    if series.is_multifile or page.subifds or page.index != len(tiff.pages) - 1:
        return
    tags = (*page.tags, *tiff.pages.first.tags)
    tag_ends = (tag.valueoffset + tag.valuebytecount for tag in tags)
    spare = file.size - max(series.dataoffset + series.nbytes, *tag_ends)
    if spare >= max(page.nbytes, _TAIL_BYTES):
        warn(
            f"{file.name} has {spare:,} bytes that no page refers to, so it seems to be half "
            "written, and its later planes are not read; open it when its writer has closed it"
        )


def check_claimed_planes(tiff: Any) -> None:
    claimed, present = 0, len(tiff.pages)
    if tiff.is_mmstack:
        claimed = _claimed_by_micro_manager(tiff)
    elif tiff.is_ndtiff:
        claimed = _claimed_by_index(os.path.join(tiff.filehandle.dirname, "NDTiff.index"))
    elif tiff.is_ome:
        with contextlib.suppress(ElementTree.ParseError):
            root = ElementTree.fromstring(tiff.ome_metadata)
            claimed = _claimed_by_ome(root)
            present = max(present, len(root.findall(".//{*}TiffData")))
    if claimed > present + MAX_ABSENT_PLANES:
        raise Damaged(
            f"it claims {claimed:,} planes and has {present:,}, and the limit for planes that "
            f"lie elsewhere is {MAX_ABSENT_PLANES:,}"
        )


def _claimed_by_ome(root: ElementTree.Element) -> int:
    total = 0
    for image in images_of(root):
        pixels = image.findall("{*}Pixels")[0]
        sizes = [abs(int(pixels.get(f"Size{letter}", 1))) for letter in "ZCT"]
        runs = pixels.findall("{*}TiffData")
        counts = [int(run.get("PlaneCount", run.get("NumPlanes", 0))) for run in runs]
        total += max(math.prod(sizes), *counts)
    steps = (
        (float(along.attrib["End"]) - float(along.attrib["Start"])) / float(along.get("Step", 1))
        for along in root.iterfind(".//{*}Modulo/*[@Start]")
    )
    return max([total, *map(int, steps)])


def _claimed_by_micro_manager(tiff: Any) -> int:
    """What was planned counts only if there are more files, in which tifffile looks for it."""
    fields = tiff.micromanager_metadata
    indices = fields["IndexMap"][:, :4].astype(np.int64)
    lengths = (np.ptp(indices, axis=0) + 1).tolist()
    prefix = glob.escape(tiff.filehandle.path.partition("_MMStack")[0])
    if tiff.filehandle.is_file and len(glob.glob(f"{prefix}_MMStack*.tif")) > 1:
        keys = "Channels", "Slices", "Frames", "Positions"
        planned = [int(fields["Summary"].get(key, 1)) for key in keys]
        lengths = np.maximum(planned, indices.max(axis=0) + 1).tolist()
    return int(math.prod(lengths))


def _claimed_by_index(path: str) -> int:
    import tifffile

    positions: dict[str, set[Any]] = {}
    for indices, *_ in tifffile.read_ndtiff_index(path):
        for axis, index in indices.items():
            positions.setdefault(axis, set()).add(index)
    return math.prod(
        max(found) - min(found) + 1 if isinstance(min(found), int) else len(found)
        for found in positions.values()
    )
