"""Adds to each row of measurements the point that its label was drawn from."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.geometry.metadata.units import symbol
from slabwise.tables.columns import ROLES, column_for_axis, plain_name, unused_name
from slabwise.tables.ids import label_ids
from slabwise.tables.stated import CENTROID_UNIT, COORDINATE_SYSTEM, UNIT
from slabwise.tables.tables import Points


def with_centroid_unit(table: Any) -> Any:
    """Adds a column with the centroids' unit, if they have one, since CSV cannot hold attrs."""
    has_centroids = any(name.startswith("centroid") for name in table)
    if not has_centroids or not (units := table.attrs.get("units")):
        return table
    return table.assign(**{CENTROID_UNIT: _unit_cell(list(units.values()))})


def _unit_cell(units: list[str]) -> str:
    # "um" reads the same in whatever encoding a spreadsheet assumes.
    symbols = [(symbol(unit) or unit).replace("µ", "u") for unit in units]
    return symbols[0] if len(set(symbols)) == 1 else ", ".join(symbols)


def with_points(table: Any, points: Points, ids: Any, id_offset: int, frame: int | None) -> Any:
    """Adds the columns of `points` to the measurements in `table`, matching rows by label.

    `ids`, `id_offset` and `frame` must be those that `sw.balls` was given.
    """
    import pandas as pd

    own = points.table
    labels = label_ids(ids, id_offset, own, len(own))
    # The measurements start with a column for each axis that is not space.
    leading = list(table)[: list(table).index("label")]
    matches = {name: column_for_axis(list(own), name) for name in leading if name != "channel"}
    shared = {name: match for name, match in matches.items() if match is not None}
    keys = list(zip(*(_positions(own[match]) for match in shared.values()), labels.tolist()))
    is_chosen = frame is None or "frame" not in own or own["frame"].to_numpy() == frame
    drawn = np.flatnonzero(np.broadcast_to(is_chosen, len(own)))
    row_of = {keys[row]: row for row in drawn.tolist()}
    if len(row_of) < len(drawn):
        hint = "" if shared else "; if the labels are a movie, name its axes, as in --axes tyx"
        raise ValueError(
            f"several points have the same {' and '.join([*shared, 'label'])}, so rows cannot be "
            f"matched{hint}"
        )
    wanted = list(zip(*(table[name].tolist() for name in (*shared, "label"))))
    if unknown := [key for key in wanted if key not in row_of]:
        raise ValueError(
            f"some labels, such as {unknown[0][-1]}, have no point in the table; check --ids and "
            "--id-offset"
        )
    rows = np.array([row_of[key] for key in wanted], np.intp)
    columns = {name: table[name].to_numpy() for name in table}
    for name, values in _carried(points).items():
        if name not in shared:
            taken = columns.keys() | own.columns
            free = unused_name(f"{name}_of_point", taken) if name in columns else name
            columns[free] = values[rows]
    return pd.DataFrame(columns)


def _positions(column: Any) -> Any:
    import pandas as pd

    return pd.to_numeric(column, errors="coerce").round().tolist()


def _carried(points: Points) -> dict[str, Any]:
    """The columns to copy from `points`.

    These are the coordinates as numbers, their unit and system, and all the others as typed.
    """
    own = points.table
    columns = {role: own[role].to_numpy() for role in ROLES if role in own}
    stated = {COORDINATE_SYSTEM: own.attrs.get(COORDINATE_SYSTEM)}
    if units := own.attrs.get("units"):
        stated[UNIT] = _unit_cell([units.get(role, "unknown") for role in "zyx" if role in own])
    for name, cells in points.texts.items():
        columns[name] = np.array([cell.strip() for cell in cells], object)
    for name, text in stated.items():
        if text and plain_name(name) not in map(plain_name, own):
            columns[name] = np.full(len(own), text, object)
    return columns
