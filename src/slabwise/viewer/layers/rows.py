"""The rows of a table of objects, which are shown when the pointer rests on an object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.tables.columns import column_for_axis


class Rows:
    """Finds an object's row by its label, and by its frame or well if the table has those."""

    def __init__(self, table: Any, frame_axes: dict[int, str]) -> None:
        """`frame_axes` names the layer's axes that are not space, by their numbers."""
        columns = {axis: column_for_axis(list(table), name) for axis, name in frame_axes.items()}
        self._table = table
        self._axes = [axis for axis, column in columns.items() if column is not None]
        self._keys = [table[columns[axis]].to_numpy() for axis in self._axes]

    def describe(self, label: int, voxel: Sequence[int]) -> list[str]:
        """A line for each column, or a remark if the object has no row or several."""
        rows = np.flatnonzero((self._table["label"] == label).fillna(False))
        for axis, keys in zip(self._axes, self._keys):
            rows = rows[keys[rows] == voxel[axis]]
        if len(rows) != 1:
            return [f"{len(rows) or 'no'} rows in the table"]
        # A row is taken column by column, since pandas would turn its integers into floats.
        cells = ((name, column.iloc[rows[0]]) for name, column in self._table.items())
        return [f"{name}: {cell_text(cell)}" for name, cell in cells if name != "label"]


def cell_text(cell: Any) -> str:
    return f"{cell:.7g}" if isinstance(cell, float | np.floating) else str(cell)
