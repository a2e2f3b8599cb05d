"""The rows of text that every table reader returns, and the limits on a table's size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

MAX_TABLE_BYTES = 2**30
HEADER_WITHIN_ROWS = 100
MAX_CELLS_PER_STORED_CELL = 100
_FEW_CELLS = 2**20

Row = tuple[int, list[str]]
"""A row's number in the file, counted from 1, and its cells."""
HeaderTest = Callable[[list[str]], bool]


class Sheet(NamedTuple):
    """One table of a file, as text."""

    rows: Iterator[Row]
    """The header and the rows below it, without the empty ones."""
    unit: str | None = None
    delimiter: str | None = None
    coordinate_system: str | None = None
    may_hide_header: bool = False
    """Whether no header was found, and there are rows that were not searched."""
    column_numbers: Sequence[int] = ()
    """Each column's number in the file, counted from 1. It is given if empty ones were left out."""


def check_size(name: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise ValueError(
            f"{name} holds {size:,} bytes, and the limit for a table is {MAX_TABLE_BYTES:,}; "
            "split it"
        )


def check_cells(name: str, height: int, width: int, stored: int) -> None:
    """Refuses a table that is almost all empty cells.

    A file can leave those out, but each would take memory and time in a DataFrame.
    """
    if height * width > max(stored * MAX_CELLS_PER_STORED_CELL, _FEW_CELLS):
        raise ValueError(
            f"{name} spans {height:,} rows and {width:,} columns but holds only {stored:,} cells, "
            f"and the limit is 1 in {MAX_CELLS_PER_STORED_CELL}; delete the stray columns"
        )


def filled_in(name: str, rows: Sequence[Mapping[Any, str]], keys: Sequence[Any]) -> list[list[str]]:
    """The cells under these `keys`, with an empty one wherever a row has none."""
    check_cells(name, len(rows), len(keys), sum(map(len, rows)))
    return [[row.get(key, "") for key in keys] for row in rows]


def header_among(heads: dict[Any, list[Row]], is_header: HeaderTest) -> tuple[Any, int, bool]:
    """Finds the header. `heads` has the first rows for each delimiter, or for each sheet.

    Returns that key of `heads`, the header's position among its rows, and `Sheet.may_hide_header`.
    If no row passes `is_header`, the widest is taken.
    """
    rows = [(way, i, cells) for way, head in heads.items() for i, (_, cells) in enumerate(head)]
    # A title such as "x y positions" splits at its spaces too, so those count last.
    ranked = sorted(rows, key=lambda row: (row[0] == " ", -len(row[2]), row[1]))
    headers = [row for row in ranked if is_header(row[2])]
    way, start, _ = (headers or ranked or [(next(iter(heads)), 0, [])])[0]
    is_long = any(len(head) == HEADER_WITHIN_ROWS for head in heads.values())
    return way, start, is_long and not headers
