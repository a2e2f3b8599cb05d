"""Lays a mask over an array whose grid may be another, as a thumbnail's is over a slide.

Each voxel of the array takes the mask's value at its centre, and is outside where there is none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.array.routines.indexing import getitem, oindex
from slabwise.array.routines.joining import pad
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.indices import IntArray
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import STATED, Axis
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Shape
from slabwise.image.arguments import channel_axes

_STRAIGHT = 1e-4
_SAME_SHAPE = 0.1
"""How much the proportions of a thumbnail, which are rounded, may differ from its image's."""
_PLAUSIBLE_SHARES = 0.5, 16
"""How much of an array a mask may cover, from its corner on and in its proportions."""
_TIE = 1e-6
"""A centre that lies on the border of two of the mask's voxels belongs to the later one."""


class Overlay(NamedTuple):
    """A mask with the axes of an array, and where its voxels lie there."""

    values: Expression
    edges: list[IntArray]
    """Along each axis, the array's first voxel in each of the mask's, and then the end."""
    shape: Shape
    """The shape of the array, not of the mask."""

    def rearranged(self, order: Sequence[int | None]) -> Overlay:
        """The overlay with its axes in `order`, where None stands for a new axis."""
        values = rearranging.transpose(self.values, [axis for axis in order if axis is not None])
        values = rearranging.expand_dims(
            values, [i for i, axis in enumerate(order) if axis is None]
        )
        edges = [np.arange(2) if axis is None else self.edges[axis] for axis in order]
        return Overlay(values, edges, tuple(1 if i is None else self.shape[i] for i in order))

    def as_mask(self) -> Overlay:
        """True where the mask is neither zero nor NaN, which some programs write outside a mask."""
        values = self.values
        if values.dtype.kind == "f":
            values = elementwise.nan_to_num(values)
        return self._replace(values=elementwise.astype(values, bool))

    def on_grid(self) -> Expression:
        """Its values on the array's grid. An axis along which they never change has length 1."""
        values, index = self.values, list[Any]()
        for axis, (edges, length) in enumerate(zip(self.edges, self.shape)):
            if edges.tolist() == [0, length] or np.array_equal(edges, np.arange(length + 1)):
                index.append(slice(None))
                continue
            if edges[0] > 0 or edges[-1] < length:
                values = pad(values, [(0, 1 if i == axis else 0) for i in range(values.ndim)])
            found = np.searchsorted(edges, np.arange(length), "right") - 1
            index.append(np.where(found < 0, len(edges) - 1, found))
        return from_node(oindex(values, tuple(index)).node)


def overlay(mask: Any, array: Expression) -> Overlay:
    """Lays `mask` where its metadata says. Without any, it covers the array's extent."""
    mask = to_expression(mask)
    if mask.dtype.kind not in "biuf" or not mask.node.size:
        raise TypeError(f"a mask must hold booleans or numbers, and is {mask.dtype} {mask.shape}")
    partners = _partners(mask, array)
    places = _places(mask, array, partners)
    flips, edges = [slice(None)] * mask.ndim, []
    for axis, (own, length) in enumerate(zip(partners, array.shape)):
        if own is None:
            edges.append(np.array([0, length]))
            continue
        start, step = places.get(axis, (0, length / mask.shape[own]))
        borders = start + step * np.arange(mask.shape[own] + 1)
        if step < 0:
            flips[own], borders = slice(None, None, -1), borders[::-1]
        edges.append(np.ceil(borders - 0.5 - _TIE).clip(0, length).astype(np.int64))
    if array.node.size and any(own[0] == own[-1] for own in edges):
        warn("by its spacing and origin, the mask lies wholly beside the array, and covers nothing")
    values = from_node(getitem(mask, tuple(flips)).node)
    values = getitem(values, tuple(slice(None) if i in partners else 0 for i in range(mask.ndim)))
    kept = sorted(own for own in partners if own is not None)
    order = [None if own is None else kept.index(own) for own in partners]
    bare = Overlay(values, [np.arange(2)] * values.ndim, values.shape)
    return Overlay(bare.rearranged(order).values, edges, array.shape)


def _partners(mask: Expression, array: Expression) -> list[int | None]:
    """For each axis of the array, the matching axis of the mask, or None."""
    meta, every = array.meta, list(range(array.ndim))
    channels, spatial = channel_axes(meta), list(meta.spatial_axes)
    if all(mask.meta.names or [None]) and all(meta.names or [None]):
        partners = [mask.meta.find(str(axis.name)) for axis in meta.axes]
    else:
        choices = [spatial, [i for i in every if i not in channels], every, spatial[-mask.ndim :]]
        meant = next((axes for axes in choices if len(axes) == mask.ndim), [])
        partners = [meant.index(axis) if axis in meant else None for axis in every]
    for axis, own in enumerate(partners):
        lengths = (1,) if axis in channels else (1, array.shape[axis])
        if own is not None and axis not in spatial and mask.shape[own] not in lengths:
            partners[axis] = None
    if odd := [i for i, length in enumerate(mask.shape) if i not in partners and length > 1]:
        raise ValueError(
            f"the mask's axis {mask.meta.axes[odd[0]].name or odd[0]} does not fit the array: the "
            f"mask has the shape {mask.shape}, and the array {array.shape} with the axes "
            f"{meta.names}. A mask has no channels, so join them, as with .any(axis=...)"
        )
    return partners


def _places(
    mask: Expression, array: Expression, partners: list[int | None]
) -> dict[int, tuple[float, float]]:
    """Where the mask begins, and its step, in the array's voxels. Empty if it does not say."""
    spatial = array.meta.spatial_axes
    pairs = [
        (axis, own) for axis, own in enumerate(partners) if own is not None and axis in spatial
    ]
    axes = [(array.meta.axes[axis], mask.meta.axes[own]) for axis, own in pairs]
    if mask.meta.affine is not None and array.meta.affine is not None:
        return _by_affines(mask, array, pairs)
    if not _is_comparable(axes):
        _warn_if_transposed(
            [mask.shape[own] for _, own in pairs], [array.shape[a] for a, _ in pairs]
        )
        return {}
    places = {}
    for (axis, _), (theirs, own) in zip(pairs, axes):
        factor = conversion(own.unit, theirs.unit) or 1
        step = own.spacing * factor / theirs.spacing
        # A mask that was drawn elsewhere has the voxel size, but not the stage's position.
        stage = theirs.origin - theirs.cropped if theirs.is_on_stage and not own.origin else 0
        centre = (own.origin * factor + stage - theirs.origin) / theirs.spacing
        places[axis] = centre + 0.5 - step / 2, step
    lengths = [(mask.shape[own], array.shape[axis]) for axis, own in pairs]
    _warn_if_out_of_scale([*places.values()], lengths)
    return places


def _warn_if_out_of_scale(
    places: list[tuple[float, float]], lengths: list[tuple[int, int]]
) -> None:
    """Programs write a resolution of their own into a thumbnail that has none."""
    shares = [step * own / max(theirs, 1) for (_, step), (own, theirs) in zip(places, lengths)]
    is_at_corner = all(abs(start) <= max(step, 1) for start, step in places)
    if not (len(shares) > 1 and is_at_corner and min(shares) > 0):
        return
    is_far_off = not _PLAUSIBLE_SHARES[0] <= shares[0] <= _PLAUSIBLE_SHARES[1]
    if is_far_off and np.ptp(np.log(shares)) < _SAME_SHAPE and lengths[0][0] < lengths[0][1]:
        warn(
            f"by its spacing, the mask is {shares[0]:.3g} times as wide as the array, whose "
            "proportions it has; if it covers all of the array, pass it as a NumPy array"
        )


def _is_comparable(axes: list[tuple[Axis, Axis]]) -> bool:
    """Whether the array's and the mask's coordinates, in each pair, count the same thing."""
    is_stated = [any(own.unit or own.authority == STATED for own in side) for side in zip(*axes)]
    if not axes or not any(own.has_spacing for _, own in axes):
        return False
    # Some formats must state a spacing, and say 1 where they know none.
    if any(theirs.unit for theirs, _ in axes) and not any(own.is_calibrated for _, own in axes):
        return False
    if is_stated[0] == is_stated[1]:
        return True
    if is_stated[0]:
        warn(
            "the mask was cropped or resized, and has no spacing, so it is taken to cover the "
            "array's extent; give it its place first, with sw.asarray(mask, like=...)"
        )
    return is_stated[1] and not any(own.unit for _, own in axes)


def _warn_if_transposed(own: list[int], theirs: list[int]) -> None:
    def skew(lengths: list[int]) -> float:
        return float(np.ptp(np.log(np.divide(lengths, np.maximum(theirs, 1)))))

    if len(own) > 1 and skew(own[::-1]) < _SAME_SHAPE < skew(own) / 2:
        warn(
            f"the mask of {tuple(own)} is stretched over {tuple(theirs)}, which it would fit "
            "better transposed; if it is, say which axis is which with axes="
        )


def _by_affines(
    mask: Expression, array: Expression, pairs: list[tuple[int, int]]
) -> dict[int, tuple[float, float]]:
    """`_places` for two arrays with affines. Each pair is an axis of the array and of the mask."""
    assert array.meta.affine is not None
    matrix, places = np.linalg.solve(array.meta.affine, mask.meta.affine), {}  # type: ignore[arg-type]
    for axis, own in pairs:
        row = matrix[array.meta.affine_axes.index(axis)]
        step = row[mask.meta.affine_axes.index(own)]
        if np.abs(row[:3]).sum() - abs(step) > _STRAIGHT * np.abs(row[:3]).sum():
            raise ValueError(
                "by their affines, the mask's axes do not run along the array's; put it on that "
                "grid first, with sw.resample(mask, like=array)"
            )
        places[axis] = row[3] + 0.5 - step / 2, step
    return places
