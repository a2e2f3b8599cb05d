"""The properties that need an object's own voxels. scikit-image computes them from crops.

Neighbouring objects are read together, in boxes that fit the budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.computing import compute_nodes
from slabwise.geometry.indices import IntArray
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import Box, box_shape, grown
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.view import part_of
from slabwise.image.objects.label_sums import Sums
from slabwise.runtime.extras import require
from slabwise.runtime.options import setting

OF_IMAGES = ("image_intensity", "intensity_median", "moments_weighted_hu")
FROM_CROPS = (
    *("area_convex", "area_filled", "solidity", "euler_number", "feret_diameter_max", "perimeter"),
    *("perimeter_crofton", "moments_hu", "image", "image_convex", "image_filled", "coords"),
    *("coords_scaled", "slice", *OF_IMAGES),
)
_WORKING_BYTES = 24
"""For each voxel of a box, beside its values."""


class Crops:
    """Measures the properties `names`, and the user's `functions`, on a crop round each object."""

    def __init__(
        self,
        names: Sequence[str],
        functions: Sequence[Callable[..., Any]],
        spacing: Values,
        has_channels: bool,
    ) -> None:
        purpose = f"measuring {names[0] if names else 'extra_properties'}"
        if len(spacing) not in (2, 3):
            raise ValueError(f"{purpose} needs 2 or 3 spatial axes, and there are {len(spacing)}")
        self._table = require("skimage.measure", "regionprops", purpose).regionprops_table
        self._names, self._functions = names, functions
        self._spacing, self._has_channels = spacing, has_channels

    def _measured(self, numbers: Values, images: Sequence[Values]) -> dict[str, Values]:
        image = np.stack(images, -1) if self._has_channels else next(iter(images), None)
        settings = {"extra_properties": self._functions or None, "spacing": self._spacing}
        return dict(self._table(numbers, image, self._names, **settings))

    def columns(self, nodes: Sequence[Node], sums: Sums) -> dict[str, Values]:
        """`nodes` are the labels and the channels, with the frames' axes first."""
        rank, parts, order = len(self._spacing), [], []
        voxel_bytes = _WORKING_BYTES + sum(2 * node.dtype.itemsize for node in nodes)
        for rows, box in _batches(sums, nodes[0].shape[-rank:], voxel_bytes):
            frame = tuple(slice(i, i + 1) for i in sums.frames[rows[0]].tolist())
            values = compute_nodes([part_of(node, frame + box) for node in nodes])
            labels, *images = (own.reshape(box_shape(box)) for own in values)
            wanted, numbers = sums.labels[rows], np.zeros(labels.shape, np.int32)
            found = labels[is_object := labels != 0]
            ranks = np.minimum(np.searchsorted(wanted, found), len(rows) - 1)
            numbers[is_object] = np.where(wanted[ranks] == found, ranks + 1, 0)
            parts.append(self._moved(self._measured(numbers, images), box))
            order.append(rows)
        if not parts:
            labels, *images = (np.zeros((1,) * rank, node.dtype) for node in nodes)
            return self._measured(labels, images)
        if any(len(own) != len(rows) for part, rows in zip(parts, order) for own in part.values()):
            raise OSError("the labels changed while they were measured; keep them with .persist()")
        if any(part.keys() != parts[0].keys() for part in parts):
            raise ValueError("each of extra_properties must give one shape for all objects")
        places = np.argsort(np.concatenate(order))
        return {name: np.concatenate([part[name] for part in parts])[places] for name in parts[0]}

    def _moved(self, columns: dict[str, Values], box: Box) -> dict[str, Values]:
        """With positions that count from the frame's corner, and not from the box's."""
        corner = np.array([part.start for part in box])
        for name, shift in ("coords", corner), ("coords_scaled", corner * self._spacing):
            for own in columns.get(name, ()):
                own += shift
        for row, slices in enumerate(columns.get("slice", ())):
            pairs = zip(slices, corner.tolist())
            columns["slice"][row] = tuple(slice(own.start + n, own.stop + n) for own, n in pairs)
        return columns


def _batches(
    sums: Sums, shape: tuple[int, ...], voxel_bytes: int
) -> Iterator[tuple[IntArray, Box]]:
    """The rows of some objects of one frame, ascending, and a box that holds them."""
    lows, highs = np.split(sums.extents[:, 1 + len(shape) :], 2, axis=1)
    budget_bytes = int(setting("memory"))
    size = min(budget_bytes * tuning.block_share / voxel_bytes, tuning.crop_batch_size)
    edges = grown((1,) * len(shape), shape, lambda edges: math.prod(edges) >= size)
    # An object that is larger than a cell is a batch of its own.
    alone = np.where((highs - lows > edges).any(axis=1), np.arange(1, len(lows) + 1), 0)
    keys = np.column_stack([sums.frames, lows // np.maximum(edges, 1), alone])
    rows = np.lexsort(keys.T[::-1])
    for batch in np.split(rows, np.flatnonzero(np.diff(keys[rows], axis=0).any(axis=1)) + 1):
        if not len(batch):
            return
        box = tuple(map(slice, lows[batch].min(axis=0).tolist(), highs[batch].max(axis=0).tolist()))
        if (needed := math.prod(box_shape(box)) * voxel_bytes) > budget_bytes:
            raise MemoryError(
                f"the box round the label {sums.labels[batch[0]]} takes {format_bytes(needed)}, "
                f"and the memory budget is {format_bytes(budget_bytes)}; "
                f"raise it with {spelled('memory')}"
            )
        yield batch, box
