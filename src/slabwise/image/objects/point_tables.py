"""`sw.read_points`: the tables that `sw.balls` draws, as DataFrames."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from slabwise.array.migration_hints import explaining_keywords
from slabwise.storage.locations import PathLike
from slabwise.tables.tables import read_with_texts

if TYPE_CHECKING:
    import pandas as pd


@explaining_keywords
def read_points(
    path: PathLike,
    *,
    columns: Mapping[str, str | None] | None = None,
    sheet: str | None = None,
    missing: str = "raise",
    axes: Sequence[str | None] = "zyx",
) -> pd.DataFrame:
    """A table of points from CSV, TSV, xlsx, TrackMate's XML or 3D Slicer's fcsv.

    Its first columns are `z`, `y`, `x` and `frame`, as far as the file has them, and the others
    follow under their own names. `columns`, such as {"x": "XM"}, chooses where the names do not
    tell. A row without a coordinate raises, unless `missing="drop"`. Numbers are as in the file; if
    it states physical units, they are in the result's `attrs["units"]`, and RAS or LPS is in
    `attrs["coordinate_system"]`. `axes` is the order that `centroid-0`, `centroid-1` and so on
    count. Long integers stay exact, and a column with a cell such as 007 stays text.

    >>> import pathlib, slabwise as sw
    >>> _ = pathlib.Path("spots.csv").write_text("ID;X;Y\\n7;1,5;2\\n")
    >>> sw.read_points("spots.csv")
         y    x  ID
    0  2.0  1.5   7
    """
    return read_with_texts(path, columns, sheet, missing, axes).table
