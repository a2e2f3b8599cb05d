"""Tells the rows that hold points from further headers, comments and totals."""

from __future__ import annotations

import numpy as np

from slabwise.geometry.metadata.units import millimetres_in
from slabwise.tables.columns import length_unit
from slabwise.tables.numbers import MISSING, to_numbers
from slabwise.tables.rows import Row

_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average", "median")
"""What people call the rows that they add below a table."""
_IMAGEJ_SUMMARY = ("mean", "sd", "min", "max")
_MOST_HEADER_ROWS = 3
"""How many more may follow the first. TrackMate adds a long name, a short name and a unit."""


def data_rows(
    rows: list[Row], header: list[str], roles: dict[str, int], units: dict[str, str]
) -> list[Row]:
    """Drops further header rows, comments and closing totals. Units in them go into `units`."""
    headers = [header]
    for _, cells in rows[:_MOST_HEADER_ROWS]:
        own = {role: cells[place].strip() for role, place in roles.items() if place < len(cells)}
        is_named = len(own) == len(roles) and all(own[role] for role in own if role != "frame")
        is_named &= not any(own[role].casefold() in MISSING for role in own if role != "frame")
        if not is_named or any(np.isfinite(to_numbers(cells, mark)[0]).any() for mark in ".,"):
            break
        headers.append(cells)
        for role, text in own.items():
            unit = length_unit(text)
            if role != "frame" and unit and (text[0] in "([" or millimetres_in(unit)):
                units[role] = unit
    kept = []
    for number, cells in rows:
        if cells in headers or (cells[0].startswith("#") and not "".join(cells[1:]).strip()):
            continue
        kept.append((number, cells))
    return _without_totals(kept)


def _without_totals(rows: list[Row]) -> list[Row]:
    """Drops the rows at the end that sum up the table, such as "Total".

    A word such as "max" could also be a spot's kind, so it counts only in ImageJ's whole summary.
    """

    def title(row: Row) -> str:
        texts = (cell.strip(" :").casefold() for cell in row[1][:2])
        return next((text for text in texts if text and not text.isdigit()), "")

    if tuple(map(title, rows[-len(_IMAGEJ_SUMMARY) :])) == _IMAGEJ_SUMMARY:
        del rows[-len(_IMAGEJ_SUMMARY) :]
    while len(rows) > 1 and (last := title(rows[-1])) in _SUMMARIES:
        if last in map(title, rows[:-1]):
            break
        rows.pop()
    return rows
