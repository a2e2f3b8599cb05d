"""Tables of points as napari layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from napari import layers

from slabwise.array.expression import Expression
from slabwise.geometry.space import STATED, Axis, Meta
from slabwise.geometry.units import UNKNOWN_UNIT, symbol, unit_name
from slabwise.geometry.warning import warn
from slabwise.graph.sources import InMemory
from slabwise.tables.columns import column_for_axis
from slabwise.tables.stated import COORDINATE_SYSTEM
from slabwise.viewer.alignment import Frame

_POINTS_ACROSS = 60


def placement(axes: Sequence[Axis]) -> dict[str, Any]:
    return {
        "scale": [axis.spacing for axis in axes],
        "translate": [axis.origin for axis in axes],
        "axis_labels": [axis.name or str(i) for i, axis in enumerate(axes, -len(axes))],
        "units": [unit_name(axis.unit) if symbol(axis.unit) else None for axis in axes],
    }


def placed_as(array: Expression, state: Mapping[str, Any]) -> Expression:
    """Gives an array whose axes have no names the placement in a layer's `state`."""
    if array.meta.names:
        return array
    labels = [str(label) for label in state["axis_labels"]]
    names = [name if name.isalpha() and labels.count(name) == 1 else None for name in labels]
    units = [unit_name(str(unit)) if symbol(str(unit)) else None for unit in state["units"]]
    steps = zip(names, map(float, state["scale"]), map(float, state["translate"]), units)
    return replace(array, meta=Meta(tuple(Axis(*step, authority=STATED) for step in steps)))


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


def points_layer(name: str, table: Any, frame: Frame) -> Any:
    """Coordinates count the frame's voxels, unless the table states their unit."""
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
    return layers.Points(
        coordinates,
        name=name,
        features=table.drop(columns=list(columns.values()))
        .rename(columns=str)
        .reset_index(drop=True),
        size=max(max(frame.lengths[axis] for axis in names[-2:]) / _POINTS_ACROSS, 1),
        face_color="transparent",
        border_color="yellow",
        border_width=0.15,
        visible=False,
        **placement(axes),
    )
