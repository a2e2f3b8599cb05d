"""Reads a file's cells as text. It may be CSV in any dialect, TrackMate's XML, or xlsx."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from xml.etree import ElementTree

from slabwise.storage.files import File
from slabwise.storage.text import decoded
from slabwise.tables.rows import (
    HEADER_WITHIN_ROWS,
    HeaderTest,
    Row,
    Sheet,
    check_size,
    filled_in,
    header_among,
)
from slabwise.tables.workbooks import read_workbook

_HEADER_WITHIN_CHARACTERS = 2**20
_DELIMITERS = (",", ";", "\t", "|", " ")
_END = "\uffff"
"""This is appended to the text. If it ends up inside a cell, a quote was left open."""
_SLICER_COLUMNS = re.compile(r"#\s*columns\s*=\s*")
_COORDINATE_SYSTEM = re.compile(r"#\s*CoordinateSystem\s*=\s*(\w+)", re.I)
_COORDINATE_SYSTEMS = {"0": "RAS", "RAS": "RAS", "1": "LPS", "LPS": "LPS"}


def read_sheet(file: File, is_header: HeaderTest, sheet: str | None) -> Sheet:
    """The file's rows from the header on. If none passes `is_header`, a wide early one is taken."""
    check_size(file.name, file.size)
    data = file.head(file.size)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, file.name, is_header, sheet)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{file.name} is an old or locked Excel file; save it as .xlsx or .csv")
    text = decoded(data, file.name).rstrip("\x1a")
    if re.match(r"\s*<(\?xml|TrackMate|Tracks)", text):
        return _from_trackmate(text, file.name)
    if "\0" in text:
        raise ValueError(f"{file.name} is not a table: it is neither text nor xlsx")
    return _from_csv(text, file.name, is_header)


def _from_csv(text: str, name: str, is_header: HeaderTest) -> Sheet:
    top = text[:_HEADER_WITHIN_CHARACTERS]
    heads = {
        d: list(itertools.islice(_csv_rows(top, d, ""), HEADER_WITHIN_ROWS)) for d in _DELIMITERS
    }
    delimiter, start, may_hide_header = header_among(heads, is_header)
    rows: Iterator[Row] = itertools.islice(_csv_rows(text, delimiter, name), start, None)
    firsts = [cells[0] for _, cells in heads[delimiter][: start + 1]]
    if firsts and _SLICER_COLUMNS.match(firsts[-1]):
        rows = _with_slicer_header(list(rows))
    stated = [match[1].upper() for match in map(_COORDINATE_SYSTEM.match, firsts) if match]
    system = _COORDINATE_SYSTEMS.get(stated[0]) if stated else None
    return Sheet(rows, None, delimiter, system, may_hide_header)


def _with_slicer_header(rows: list[Row]) -> Iterator[Row]:
    """3D Slicer's header is a comment, and version 5 adds two columns that it does not name."""
    number, (first, *others) = rows[0]
    header = [_SLICER_COLUMNS.sub("", first), *others]
    if header[-1] == "associatedNodeID":
        header += ["", ""]
    return iter([(number, header), *rows[1:]])


def _csv_rows(text: str, delimiter: str, name: str) -> Iterator[Row]:
    """The rows that are not empty. With an empty `name`, as for a trial, errors only end them."""
    reader = csv.reader(
        io.StringIO(f"{text}\n{_END}", newline=""), delimiter=delimiter, skipinitialspace=True
    )
    try:
        before = 0
        for cells in reader:
            if cells and cells[-1].endswith(_END):
                if name and cells != [_END]:
                    raise ValueError(
                        f"row {before + 1} of {name} opens a quote that is never closed"
                    )
                return
            before = reader.line_num
            if "".join(cells).strip():
                yield reader.line_num, cells
    except csv.Error as error:
        if name:
            raise ValueError(f"{name} cannot be read at row {reader.line_num}: {error}") from None


def _from_trackmate(text: str, name: str) -> Sheet:
    """The spots that passed TrackMate's filters, each with its track."""
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"{name} is truncated, or is not valid XML ({error})") from None
    if root.tag == "Tracks":
        unit = root.get("spaceUnits")
        spots = [
            {**spot.attrib, "TRACK_ID": str(number)}
            for number, track in enumerate(root.iterfind("particle"))
            for spot in track.iterfind("detection")
        ]
    elif (model := root.find("Model")) is not None:
        unit = model.get("spatialunits")
        tracks = {
            edge.get(end): track.get("TRACK_ID", "")
            for track in model.iterfind("AllTracks/Track")
            for edge in track.iterfind("Edge")
            for end in ("SPOT_SOURCE_ID", "SPOT_TARGET_ID")
        }
        visible = (
            s for s in model.iterfind("AllSpots/*/Spot") if s.get("VISIBILITY") not in ("0", "0.0")
        )
        spots = [{**spot.attrib, "TRACK_ID": tracks.get(spot.get("ID"), "")} for spot in visible]
    else:
        raise ValueError(f"{name} is XML, but not TrackMate's")
    header = list(dict.fromkeys(key for spot in spots for key in spot)) or [
        "POSITION_X",
        "POSITION_Y",
    ]
    return Sheet(enumerate([header, *filled_in(name, spots, header)]), unit)
