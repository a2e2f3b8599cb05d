"""Makes a DataFrame with the columns z, y, x and frame, from a file or from another DataFrame."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.storage.files import File
from slabwise.storage.locations import PathLike, named_path
from slabwise.tables import columns as naming
from slabwise.tables import stated
from slabwise.tables.data_rows import data_rows
from slabwise.tables.numbers import decimal_mark, to_column, to_numbers
from slabwise.tables.rows import HEADER_WITHIN_ROWS, Row, check_cells
from slabwise.tables.sheets import read_sheet

if TYPE_CHECKING:
    import pandas as pd


class Points(NamedTuple):
    """A file's points, and the text of each column that is neither a coordinate nor the frame."""

    table: pd.DataFrame
    texts: dict[str, Sequence[str]]


def read_with_texts(
    path: PathLike,
    columns: Mapping[str, str | None] | None,
    sheet: str | None,
    missing: str,
    axes: Sequence[str | None],
) -> Points:
    """Reads a file of points, with the arguments of `sw.read_points`."""
    import pandas as pd

    if missing not in ("raise", "drop"):
        raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}")
    file = File(named_path(path))
    chosen = {naming.plain_name(name) for name in (columns or {}).values() if name is not None}

    def is_header(cells: list[str]) -> bool:
        has_chosen = chosen <= set(map(naming.plain_name, cells))
        roles = {*naming.candidates(cells), *naming.makers_candidates(cells), *(columns or ())}
        return has_chosen and {"y", "x"} <= roles

    found = read_sheet(file, is_header, sheet)
    if (first := next(found.rows, None)) is None:
        raise ValueError(f"{file.name} is empty")
    header = [name.strip() for name in first[1]]
    header[0] = header[0].removeprefix("#").strip() or header[0]
    searched = f"{file.name}, whose header must be within the first {HEADER_WITHIN_ROWS} rows,"
    roles = naming.roles_in(header, columns, searched if found.may_hide_header else file.name, axes)
    units = naming.units_in(header, roles)
    if unit := naming.length_unit(found.unit or ""):
        units = {role: unit for role in roles if role != "frame"}
    rows = data_rows(list(found.rows), first[1], roles, units)
    numbers = [number for number, _ in rows]
    cells = _columns_of(rows, header, file.name)
    # Other columns may hold anything, such as lists, so they count only if these have no mark.
    own = [cells[place] for place in roles.values()]
    has_marks = any(mark in cell for column in own for cell in column for mark in ".,")
    mark = decimal_mark(own if has_marks else cells, found.delimiter)
    first_row = rows[0][1] if rows else []
    units = stated.units_in_a_column(header, first_row, roles) | units
    system = found.coordinate_system or stated.coordinate_system_in(header, first_row, roles)
    table, is_whole = {}, np.ones(len(rows), bool)
    for role, place in roles.items():
        table[role], is_text = to_numbers(cells[place], mark)
        is_whole &= np.isfinite(table[role])
        bad = is_text if missing == "drop" else ~np.isfinite(table[role])
        if bad.any():
            raise _bad_cell(file.name, numbers, header[place], cells[place], bad, is_text)
    texts: dict[str, Sequence[str]] = {}
    for place, name in enumerate(header):
        if place not in roles.values() and (name or any(map(str.strip, cells[place]))):
            number = found.column_numbers[place] if found.column_numbers else place + 1
            name = naming.unused_name(name or f"column {number}", table)
            table[name] = to_column(cells[place], mark)
            texts[name] = list(itertools.compress(cells[place], is_whole.tolist()))
    result = pd.DataFrame(table)[is_whole].reset_index(drop=True)
    result.attrs = _attrs(units, system)
    return Points(_finished(result, roles, np.array(numbers)[is_whole], file.name), texts)


def _bad_cell(
    name: str, numbers: list[int], column: str, cells: Sequence[str], bad: Any, is_text: Any
) -> ValueError:
    first, others = int(bad.argmax()), int(bad.sum()) - 1
    more = f" (and {others:,} more)" if others else ""
    if is_text[first]:
        return ValueError(
            f"row {numbers[first]}{more} of {name} has {cells[first][:40]!r} for {column}, "
            "which is no number"
        )
    return ValueError(
        f"row {numbers[first]}{more} of {name} has no finite value for {column}; fill it in, or "
        f"skip such rows with {spelled('drop missing')}"
    )


def _attrs(units: dict[str, str], system: str | None) -> dict[str, Any]:
    attrs = {"units": units, stated.COORDINATE_SYSTEM: system}
    return {name: value for name, value in attrs.items() if value}


def _finished(table: pd.DataFrame, roles: Mapping[str, int], rows: Any, name: str) -> pd.DataFrame:
    frames = table["frame"].to_numpy(float) if "frame" in roles else np.zeros(0)
    if (odd := (frames % 1 != 0) | (np.abs(frames) >= 2.0**63)).any():
        raise ValueError(
            f"row {rows[odd.argmax()]} of {name} has {table['frame'][odd].iloc[0]} as its frame, "
            "which is no whole number below 2**63; choose another column, or none, with "
            f"{spelled('no column', 'frame')}"
        )
    for role in roles:
        if table[role].dtype != (dtype := np.int64 if role == "frame" else float):
            table[role] = table[role].to_numpy(dtype)
    return table


def read_table(path: PathLike) -> pd.DataFrame:
    """Any table. One that has coordinates is read as `read_points` reads it."""
    import pandas as pd

    file = File(named_path(path))
    found = read_sheet(file, naming.has_points, None)
    if (first := next(found.rows, None)) is None:
        raise ValueError(f"{file.name} is empty")
    if naming.has_points(header := [name.strip() for name in first[1]]):
        return read_with_texts(path, None, None, "raise", ()).table
    rows = [first, *found.rows]
    # A title fills less than half of its row.
    heads = enumerate(cells for _, cells in rows[:HEADER_WITHIN_ROWS])
    start = next((i for i, own in heads if 2 * sum(map(bool, own)) >= len(header)), 0)
    header = [name.strip() for name in rows[start][1]]
    cells = _columns_of(rows[start + 1 :], header, file.name)
    mark, table = decimal_mark(cells, found.delimiter), dict[str, Any]()
    for number, (name, column) in enumerate(zip(header, cells), 1):
        if name or any(map(str.strip, column)):
            name = name or f"column {number}"
            free = naming.unused_name(name, table) if name in table else name
            table[free] = to_column(column, mark)
    return pd.DataFrame(table)


def _columns_of(rows: list[Row], header: list[str], name: str) -> list[Sequence[str]]:
    for number, cells in rows:
        if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"row {number} of {name} has {len(cells)} cells, and the header has {len(header)}"
            )
    check_cells(name, len(rows), len(header), sum(len(cells) for _, cells in rows))
    transposed = itertools.zip_longest(header, *(cells for _, cells in rows), fillvalue="")
    return [column[1:] for column in itertools.islice(transposed, len(header))]


def points_from(
    source: Any, columns: Mapping[str, str | None] | None, axes: Sequence[str | None]
) -> pd.DataFrame:
    """The points in a file or a DataFrame, for an array with these `axes`."""
    if isinstance(source, str | os.PathLike):
        return read_with_texts(source, columns, None, "raise", axes).table
    return standardized(source, columns, axes)


def standardized(
    table: pd.DataFrame, columns: Mapping[str, str | None] | None, axes: Sequence[str | None] = ()
) -> pd.DataFrame:
    """A copy of a DataFrame, with the column names that `read_points` would give."""
    import pandas as pd

    in_index = naming.candidates(table.index.names).keys() - naming.candidates(table.columns).keys()
    table = table.reset_index(allow_duplicates=True) if in_index else table
    names = list(table.columns)
    roles = naming.roles_in(names, columns, "the table", table.attrs.get("axes") or axes)
    found: dict[str, Any] = {}
    for role, place in roles.items():
        found[role] = pd.to_numeric(table.iloc[:, place], errors="coerce").to_numpy(
            float, na_value=np.nan
        )
        if (bad := ~np.isfinite(found[role])).any():
            raise ValueError(
                f"row {table.index[bad.argmax()]} of the table has "
                f"{table.iloc[bad.argmax(), place]!r} for {names[place]}, which is no finite number"
            )
    for place, name in enumerate(names):
        if place not in roles.values():
            found[naming.unused_name(name, found)] = table.iloc[:, place].array
    first_row = [table.iat[0, place] for place in range(len(names))] if len(table) else []
    units = stated.units_in_a_column(names, first_row, roles)
    if isinstance(kept := table.attrs.get("units"), dict):
        units |= {usual_name(str(axis)) or "": unit for axis, unit in kept.items()}
    system = table.attrs.get(stated.COORDINATE_SYSTEM)
    result = pd.DataFrame(found, table.index)
    result.attrs = _attrs(
        units | naming.units_in(names, roles),
        system or stated.coordinate_system_in(names, first_row, roles),
    )
    return _finished(result, roles, table.index, "the table")
