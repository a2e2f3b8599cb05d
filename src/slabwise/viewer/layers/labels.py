"""The layer for labels: it can be painted on, and shows the row of the object under the pointer."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.wrapping import to_expression
from slabwise.viewer.layers.painting import PaintedPlanes
from slabwise.viewer.layers.placement import placed_as
from slabwise.viewer.layers.rows import Rows
from slabwise.viewer.napari_patches import PaintableLabels


class Labels(PaintableLabels):
    """Our labels layer. It must be named `Labels`, since napari tells layers apart by that."""

    rows: Rows | None = None

    def __init__(self, data: Any, **settings: Any) -> None:
        super().__init__(data, **settings)
        self.bind_key("M", _select_unused_label)

    @property
    def _expression(self) -> Expression:
        """Lets every function of slabwise take the layer."""
        return with_edits(*self.as_layer_data_tuple()[:2])

    def describe_object(self, position: Any, **view: Any) -> list[str] | None:
        if self.rows is None:
            return None
        label = self.get_value(position, **view)
        if not (label := label[1] if isinstance(label, tuple) else label):
            return []
        voxel = self.world_to_data(position) if view.get("world") else position
        return self.rows.describe(label, np.round(voxel).astype(int).tolist())


def with_edits(data: Any, state: dict[str, Any]) -> Expression:
    """The data of a labels layer as it is now, with the axes and the geometry that it came with."""
    finest = data[0] if state["multiscale"] else data
    if isinstance(finest, PaintedPlanes) and finest.shape == finest.painting.original.shape:
        return finest.painting.result()
    return placed_as(to_expression(finest), state)


def _select_unused_label(layer: Labels) -> None:
    """napari does this only for NumPy arrays."""
    layer.selected_label = int(Array(layer._expression).max()) + 1
