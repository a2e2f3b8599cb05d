"""The properties of objects that follow from sums, with scikit-image's names and definitions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import conversion
from slabwise.graph.node import Values
from slabwise.image.objects.label_sums import Extras, Sums
from slabwise.kernels.cpu.objects.measures import add_moved

SHAPES = ("area", "centroid", "bbox")
INTENSITIES = (
    "intensity_mean",
    "intensity_min",
    "intensity_max",
    "intensity_sum",
    "centroid_weighted",
)
_SIZES = ("num_pixels", "area_bbox", "extent", "equivalent_diameter_area", "centroid_local")
_OF_INERTIA = (
    *("inertia_tensor", "inertia_tensor_eigvals", "axis_major_length", "axis_minor_length"),
    *("eccentricity", "orientation"),
)
_MOMENTS = ("moments", "moments_central", "moments_normalized")
_WEIGHTED = ("moments_weighted", "moments_weighted_central", "moments_weighted_normalized")
OF_IMAGES = (*INTENSITIES, "intensity_std", "centroid_weighted_local", *_WEIGHTED)
FROM_SUMS = (*SHAPES, *_SIZES, *_OF_INERTIA, *_MOMENTS, *OF_IMAGES)
_RANKS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_OF_INERTIA, *_MOMENTS, *_WEIGHTED), (1, 2, 3)),
    **dict.fromkeys(("axis_major_length", "axis_minor_length"), (2, 3)),
    **dict.fromkeys(("eccentricity", "orientation"), (2,)),
}
"""The numbers of spatial axes for which a property is defined, if it is not for all."""


def extras_for(names: Sequence[str], rank: int) -> Extras:
    """What the pass must add up for these properties. It raises for one that `rank` rules out."""
    for name in names:
        if rank not in (ranks := _RANKS.get(name, (rank,))):
            listed = " or ".join(map(str, ranks))
            raise ValueError(f"{name} needs {listed} spatial axes, and the labels have {rank}")
    wanted = set(names)
    order = 3 if wanted & {*_MOMENTS, *_WEIGHTED} else 2 if wanted & {*_OF_INERTIA} else 0
    return Extras(order, bool(wanted & {*_WEIGHTED}), "intensity_std" in wanted)


def voxel_edges(axes: Sequence[Axis]) -> Values:
    """The voxel's size along each axis, in the unit of the last axis that has one."""
    unit = next((axis.unit for axis in reversed(axes) if axis.unit), None)
    return np.array([abs(axis.spacing) * (conversion(axis.unit, unit) or 1.0) for axis in axes])


def _voxel_volume(axes: Sequence[Axis]) -> float:
    """The voxels of a tilted CT are sheared, and so smaller than the product of their edges."""
    volume = math.prod(voxel_edges(axes).tolist())
    if not all(axis.world_step and any(axis.world_step) for axis in axes):
        return volume
    steps = np.array([axis.world_step for axis in axes])
    directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
    share = math.sqrt(max(np.linalg.det(directions @ directions.T), 0))
    return volume if math.isclose(share, 1, rel_tol=1e-7) else volume * share


class Properties:
    """Turns `Sums` into the columns of `measure`.

    Each property is a method, whose result has a first axis of objects and perhaps a last one of
    channels.
    """

    def __init__(self, sums: Sums, axes: Sequence[Axis]) -> None:
        self._sums, self._rank, self._volume = sums, len(axes), _voxel_volume(axes)
        self._counts = sums.extents[:, 0]
        self._totals, self._lows, self._highs = np.split(sums.extents[:, 1:], 3, axis=1)
        self._origins, self._steps = np.transpose([(axis.origin, axis.spacing) for axis in axes])
        self._edges = voxel_edges(axes)
        self._powers = np.indices(sums.moments[0].shape[1:]) if sums.moments else np.empty(0)

    def num_pixels(self) -> Any:
        return self._counts

    def area(self) -> Any:
        return self._counts * self._volume

    def area_bbox(self) -> Any:
        return (self._highs - self._lows).prod(axis=1, dtype=float) * self._volume

    def extent(self) -> Any:
        return self.area() / self.area_bbox()

    def equivalent_diameter_area(self) -> Any:
        return (2 * self._rank * self.area() / math.pi) ** (1 / self._rank)

    def bbox(self) -> Any:
        return np.hstack([self._lows, self._highs])

    def centroid(self) -> Any:
        return self._origins + self._steps * (self._totals / self._counts[:, None])

    def centroid_local(self) -> Any:
        counts = self._counts[:, None]
        return self._edges * ((self._totals - self._lows * counts) / counts)

    def _of_channels(self, column: int | slice) -> Any:
        return np.stack([table[:, column] for table in self._sums.intensities], axis=-1)

    def intensity_min(self) -> Any:
        return self._of_channels(0)

    def intensity_max(self) -> Any:
        return self._of_channels(1)

    def intensity_sum(self) -> Any:
        return self._of_channels(2)

    def intensity_mean(self) -> Any:
        return self.intensity_sum() / self._counts[:, None]

    def intensity_std(self) -> Any:
        return np.sqrt(np.stack(self._sums.deviations, axis=-1) / self._counts[:, None])

    def _weighted_voxels(self) -> Any:
        return self._of_channels(slice(3, None)) / self.intensity_sum()[:, None]

    def centroid_weighted(self) -> Any:
        return self._origins[:, None] + self._steps[:, None] * self._weighted_voxels()

    def centroid_weighted_local(self) -> Any:
        return self._edges[:, None] * (self._weighted_voxels() - self._lows[..., None])

    def _scaled(self, moments: Values) -> Any:
        return moments * math.prod(edge**own for edge, own in zip(self._edges, self._powers))

    def _central(self, moments: Values) -> Any:
        firsts = moments[(slice(None), *np.eye(self._rank, dtype=int))]
        totals = moments.reshape(len(moments), self._powers[0].size)[:, 0]
        central = np.zeros(moments.shape)
        add_moved(moments, -firsts / totals[:, None], np.arange(len(moments)), central)
        return self._scaled(central)

    def _normalized(self, central: Values) -> Any:
        orders, totals = self._powers.sum(axis=0), central[(slice(None), *[slice(1)] * self._rank)]
        found = central / self._edges.min() ** orders / totals ** (orders / self._rank + 1)
        return np.where(orders < 2, np.nan, found)

    def moments(self) -> Any:
        return self._scaled(self._sums.moments[0])

    def moments_central(self) -> Any:
        return self._own_central

    def moments_normalized(self) -> Any:
        return self._normalized(self._own_central)

    def moments_weighted(self) -> Any:
        return np.stack([self._scaled(own) for own in self._sums.moments[1:]], axis=-1)

    def moments_weighted_central(self) -> Any:
        return np.stack([self._central(own) for own in self._sums.moments[1:]], axis=-1)

    def moments_weighted_normalized(self) -> Any:
        return np.stack([self._normalized(self._central(m)) for m in self._sums.moments[1:]], -1)

    @functools.cached_property
    def _own_central(self) -> Any:
        return self._central(self._sums.moments[0])

    def inertia_tensor(self) -> Any:
        ones, diagonal = np.eye(self._rank, dtype=int), np.arange(self._rank)
        seconds = self._own_central[(slice(None), *(ones[:, None] + ones[:, :, None]))]
        tensors, squares = -seconds, seconds[:, diagonal, diagonal]
        tensors[:, diagonal, diagonal] = squares.sum(axis=1, keepdims=True) - squares
        return tensors / self._counts[:, None, None]

    @functools.cached_property
    def _eigenvalues(self) -> Any:
        return np.maximum(np.linalg.eigvalsh(self.inertia_tensor()), 0)[:, ::-1]

    def inertia_tensor_eigvals(self) -> Any:
        return self._eigenvalues

    def _axis_length(self, is_major: bool) -> Any:
        """Of the ellipse or the ellipsoid with the same second moments."""
        largest, smallest = self._eigenvalues[:, 0], self._eigenvalues[:, -1]
        if self._rank == 2:
            return 4 * np.sqrt(largest if is_major else smallest)
        spread = largest - smallest if is_major else smallest - largest
        return np.sqrt(np.maximum(10 * (self._eigenvalues[:, 1] + spread), 0))

    def axis_major_length(self) -> Any:
        return self._axis_length(True)

    def axis_minor_length(self) -> Any:
        return self._axis_length(False)

    def eccentricity(self) -> Any:
        largest, smallest = self._eigenvalues.T
        return np.where(largest > 0, np.sqrt(1 - smallest / largest), 0)

    def orientation(self) -> Any:
        a, b, _, c = self.inertia_tensor().reshape(-1, 4).T
        return np.where(a == c, np.where(b < 0, 1, -1) * np.pi / 4, np.arctan2(-2 * b, c - a) / 2)

    def columns(self, name: str, has_channels: bool) -> dict[str, Values]:
        """A property's columns, by the suffix of their names, such as "-0"."""
        with np.errstate(invalid="ignore", divide="ignore"):
            values = getattr(self, name)()
        values = values[..., 0] if name in OF_IMAGES and not has_channels else values
        rows = np.ascontiguousarray(np.moveaxis(values, 0, -1))
        return {
            "".join(f"-{i}" for i in place): rows[place] for place in np.ndindex(rows.shape[:-1])
        }
