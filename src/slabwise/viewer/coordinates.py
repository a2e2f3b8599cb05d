"""Finds where the points of a table lie in a view's frame."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from slabwise.array.expression import Expression
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.geometry.metadata.units import UNKNOWN_UNIT, unit_name
from slabwise.graph.node import Values
from slabwise.graph.nodes.sources import InMemory
from slabwise.tables.columns import column_for_axis
from slabwise.tables.stated import COORDINATE_SYSTEM
from slabwise.viewer.alignment import Frame


class Placed(NamedTuple):
    """A table's points, with a row for each and a column for each of `axes`."""

    coordinates: Values
    """They count the voxels of those axes."""
    axes: list[Axis]
    columns: list[str]
    """The table's columns that they were taken from."""


def _columns(table: Any) -> dict[str, str]:
    """By axis, of a table as `read_points` gives it."""
    return {role.replace("frame", "t"): role for role in ("frame", "z", "y", "x") if role in table}


def _axis_of(table: Any, name: str) -> Axis:
    return Axis(name, unit=unit_name(table.attrs.get("units", {}).get(name)))


def space_of(table: Any) -> Expression:
    """An empty array that holds the points, for a view that has no image."""
    columns = _columns(table)
    shape = [int(table[column].abs().max()) + 1 if len(table) else 1 for column in columns.values()]
    axes = (Axis(name, unit=_axis_of(table, name).unit, authority=STATED) for name in columns)
    return Expression(InMemory(np.broadcast_to(False, shape)), Meta(tuple(axes)))


def placed_points(name: str, table: Any, frame: Frame) -> Placed:
    """The table's coordinates count the frame's voxels, unless it states their unit."""
    columns = _columns(table)
    if system := table.attrs.get(COORDINATE_SYSTEM):
        warn(
            f"{name} has {system} coordinates, which are shown as if they went along the axes; to "
            f'see their place, view sw.balls(..., like=image, coords="{system.lower()}")'
        )
    for axis, column in columns.items():
        if axis not in frame.names and (axis in "yx" or table[column].nunique() > 1):
            raise ValueError(
                f"{name} has points along {axis}, and the images have the axes "
                f"{', '.join(frame.names)}; choose some of its rows, or drop the column {column!r}"
            )
    # Without its column, a well would show the points of all wells.
    for axis in frame.names:
        column = column_for_axis(list(table), axis)
        if axis not in columns and column is not None and table[column].dtype.kind in "iuf":
            columns[axis] = column
    names = frame.names_from(list(columns))
    coordinates, axes = np.zeros((len(table), len(names))), []
    for number, axis in enumerate(names):
        axes.append(base := frame.axes[axis] if axis in columns else frame.spanning(axis))
        if axis in columns:
            own, values = _axis_of(table, axis), table[columns[axis]].to_numpy(float)
            if own.unit not in (None, UNKNOWN_UNIT) and not base.unit:
                raise ValueError(
                    f"{name} is in {own.unit}, and the images state no unit along {axis}; give "
                    "them spacing= and units="
                )
            if own.unit:
                factor = 1 if own.unit == UNKNOWN_UNIT else frame.axis_for(own).spacing
                values = (values * factor - base.origin) / base.spacing
            coordinates[:, number] = values
    return Placed(coordinates, axes, list(columns.values()))
