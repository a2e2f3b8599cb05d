"""Tables of points as napari layers."""

from __future__ import annotations

from typing import Any

from napari import layers

from slabwise.viewer.alignment import Frame
from slabwise.viewer.coordinates import placed_points
from slabwise.viewer.layers.placement import placement

_POINTS_ACROSS = 60


def points_layer(name: str, table: Any, frame: Frame) -> Any:
    coordinates, axes, columns = placed_points(name, table, frame)
    return layers.Points(
        coordinates,
        name=name,
        features=table.drop(columns=columns).rename(columns=str).reset_index(drop=True),
        size=max(max(frame.lengths[str(axis.name)] for axis in axes[-2:]) / _POINTS_ACROSS, 1),
        face_color="transparent",
        border_color="yellow",
        border_width=0.15,
        visible=False,
        **placement(axes),
    )
