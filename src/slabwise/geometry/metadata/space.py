"""What an array's axes mean, and how that follows its values.

Along every axis, position `i` lies at `origin + i * spacing`; a flipped axis therefore has a
negative spacing. The affine is kept as one world step per axis, so that it follows any view.

`Meta.spatial_axes` is the one place that decides which axes are space.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata import attributes
from slabwise.geometry.metadata.axis_names import NOT_SPACE, SPACE, usual_name

KINDS = ("image", "labels")

UNPLACED, COUNTED, STATED = range(3)
"""How much an axis knows of its place, which is its `authority`.

UNPLACED: it was added by broadcasting, or belongs to a NumPy operand.
COUNTED: its spacing and origin only count the positions of an array.
STATED: the user or a file has given them.
"""

Vector = tuple[float, ...]
ALONE = 0.5, 0.0
"""The last entry of `Axis.acquired` once the other sheared axis has been indexed away.

It is only a marker: every voxel meets its condition.
"""


class Fill(enum.Enum):
    """Fill values that are not numbers."""

    NULL = None
    """Zarr version 2's "no fill value", without which xarray would mask the zeros."""


@dataclass(frozen=True, slots=True)
class Axis:
    """One axis of an array: its name, its spacing and origin, and whether it is space."""

    name: str | None = None
    spacing: float = 1.0
    origin: float = 0.0
    unit: str | None = None
    world_step: Vector | None = None
    """The affine's column for this axis."""
    authority: int = field(default=COUNTED, compare=False)
    """Among operands, the first with the highest decides the spacing and the origin."""
    is_space: bool | None = None
    """What the user or the file has said. If None, the names decide."""
    is_chosen: bool = False
    """Whether it was the user who said so, with `spatial=`."""
    is_colour: bool = False
    """Whether its positions are red, green, blue and perhaps alpha, in that order."""
    is_on_stage: bool = field(default=False, compare=False)
    """Whether the origin is a microscope's stage position, which a mask often lacks."""
    cropped: float = field(default=0.0, compare=False)
    """How much of the origin comes from cropping and resampling, since it was last stated."""
    acquired: tuple[tuple[float, float], ...] = field(default=(), compare=False)
    """For the two axes that `deskew` has sheared: a start and a step for each pair of faces.

    A voxel was acquired if, for each pair, both axes' `start + i * step` add up to between 0 and 1.
    """

    @property
    def usual_name(self) -> str | None:
        """The name to compare with: "t" for "T" and "time"."""
        return usual_name(self.name)

    def without_place(self) -> Axis:
        """The same kind of axis, with no spacing, origin or unit."""
        return Axis(self.name, is_space=self.without_colour().is_space, is_chosen=self.is_chosen)

    def without_colour(self) -> Axis:
        """Colour samples in another order or number are no colours, and still not space."""
        if not self.is_colour:
            return self
        return replace(self, is_colour=False, is_space=bool(self.is_space))

    @property
    def is_calibrated(self) -> bool:
        return (self.spacing, self.origin, self.unit) != (1.0, 0.0, None)

    @property
    def has_spacing(self) -> bool:
        """A spacing of 1 counts if it was given."""
        return self.is_calibrated or self.authority == STATED


@dataclass(frozen=True, eq=False, slots=True)
class Meta:
    """An array's metadata: its axes, its place in space, and what its values mean."""

    axes: tuple[Axis, ...]
    kind: str = "image"
    channel_names: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fill_value: Any = None
    """What the source stores for an unwritten chunk, while the values are still the source's."""
    world_corner: Vector | None = None
    """The affine's translation, or None if there is no affine."""
    spare_steps: tuple[Vector, ...] = ()
    """The affine's columns for spatial axes that the array lacks."""
    warned_of: set[str] = field(default_factory=set, repr=False)
    """The doubtful axes that the user has heard of. Arrays made from this one share the set."""

    @classmethod
    def blank(cls, rank: int) -> Meta:
        return cls((Axis(),) * rank)

    @property
    def names(self) -> tuple[str | None, ...] | None:
        names = tuple(axis.name for axis in self.axes)
        return names if any(names) else None

    @property
    def has_blank_axes(self) -> bool:
        """Whether its axes have no name and no place, as those of a wrapped NumPy array."""
        return all(axis == Axis() for axis in self.axes)

    @property
    def is_plain(self) -> bool:
        """Whether it says nothing of place or kind, as for a NumPy array among the operands."""
        return self.kind == "image" and all(
            axis.authority == UNPLACED and not axis.name for axis in self.axes
        )

    @property
    def usual_names(self) -> tuple[str | None, ...]:
        return tuple(axis.usual_name for axis in self.axes)

    def find(self, name: str) -> int | None:
        """The axis of that very name, or else the first whose name means the same."""
        names, usual = self.names or (), self.usual_names
        if name in names:
            return names.index(name)
        return usual.index(usual_name(name)) if usual_name(name) in usual else None

    def axis_number(self, axis: Any) -> int:
        """An axis given by its number, which may be negative, or by its name."""
        if not isinstance(axis, str):
            return int(np.lib.array_utils.normalize_axis_index(axis, len(self.axes)))
        if (found := self.find(axis)) is None:
            names = self.names
            remedy = f"the axes are {names}" if names else f"name them with {spelled('axes')}"
            raise ValueError(f"no axis is named {axis!r}; {remedy}")
        return found

    def axis_numbers(self, axes: Any) -> tuple[int, ...]:
        """One axis or several, as distinct numbers. None means all."""
        if axes is None:
            return tuple(range(len(self.axes)))
        if isinstance(axes, str) and self.find(axes) is None:
            # "zy" and "z, y" are short for two axes, and "sample" is a slip.
            parts = [name.strip() for name in axes.split(",")] if "," in axes else list(axes)
            axes = parts if "," in axes or None not in map(self.find, parts) else [axes]
        numbers = tuple(map(self.axis_number, axes if np.ndim(axes) else [axes]))
        if len(set(numbers)) < len(numbers):
            raise ValueError(f"repeated axis in {axes}")
        return numbers

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        """The axes that are space.

        What the user or the file has said comes first, and then the names. Any other axis is
        space, unless three are known already or the user has listed them.
        """
        known = [_is_known_as_space(axis) for axis in self.axes]
        lengths = sum(bool(k) or a.usual_name in SPACE for k, a in zip(known, self.axes))
        otherwise = lengths < 3 and not any(axis.is_chosen for axis in self.axes)
        return tuple(i for i, k in enumerate(known) if (otherwise if k is None else k))

    @property
    def doubtful_axes(self) -> tuple[int, ...]:
        """The axes beside y and x that are space only because we do not know their names."""
        if not {"y", "x"} <= set(self.usual_names):
            return ()
        named = (i for i in self.spatial_axes if self.axes[i].name)
        return tuple(i for i in named if _is_known_as_space(self.axes[i]) is None)

    def warn_of_mixing(self, axes: Iterable[int]) -> None:
        """To be called by an operation that mixes values along `axes` because they are space."""
        doubtful = self.doubtful_axes
        for name in (self.axes[i].name or "" for i in axes if i in doubtful):
            if name not in self.warned_of:
                self.warned_of.add(name)
                sure = tuple(self.axes[i].name for i in self.spatial_axes if i not in doubtful)
                warn(
                    f"the axis {name!r} is taken for space, so values are mixed along it. To keep "
                    f"them apart, {spelled('list spatial', sure, ','.join(map(str, sure)))}; "
                    "if it is space, list it there too"
                )

    def axes_for(self, count: int) -> tuple[int, ...] | None:
        """The axes that `count` values are meant for, or None if that many fit no choice.

        The choices are the spatial axes, all axes, and all but those named "t" and "c".
        """
        others = tuple(i for i, axis in enumerate(self.axes) if axis.name not in ("t", "c"))
        choices = self.spatial_axes, tuple(range(len(self.axes))), others, self.affine_axes
        return next((axes for axes in choices if len(axes) == count), None)

    @property
    def affine_axes(self) -> tuple[int, ...]:
        """The axes that have a column in the affine, or would have one.

        These are the spatial axes, and any length that `spatial=` has left out.
        """
        spatial = self.spatial_axes
        found = tuple(
            i
            for i, axis in enumerate(self.axes)
            if i in spatial or axis.world_step or axis.usual_name in SPACE
        )
        is_crowded = len(found) > 3 and self.world_corner is not None
        return tuple(i for i in found if self.axes[i].world_step) if is_crowded else found

    @property
    def affine(self) -> NDArray[np.float64] | None:
        if self.world_corner is None:
            return None
        spare = list(self.spare_steps)
        steps = [self.axes[i].world_step or spare.pop(0) for i in self.affine_axes]
        affine = np.eye(4)
        affine[:3] = np.transpose([*steps, *spare, self.world_corner])
        return affine

    def without_affine(self) -> Meta:
        axes = tuple(replace(axis, world_step=None) for axis in self.axes)
        return replace(self, axes=axes, world_corner=None, spare_steps=())

    def without_acquired(self) -> Meta:
        """For content that has moved on its grid, or comes from elsewhere."""
        if not any(axis.acquired for axis in self.axes):
            return self
        return replace(self, axes=tuple(replace(axis, acquired=()) for axis in self.axes))

    def with_new_values(self) -> Meta:
        """For values that were computed from these: without what described the stored ones."""
        return replace(self, fill_value=None).without_attrs(attributes.describes_values)

    def without_place_attrs(self) -> Meta:
        """For another grid: without the attributes that give the old voxel size or offset."""
        return self.without_attrs(attributes.gives_voxel_size, attributes.gives_offset)

    def without_attrs(self, *kinds: Callable[[Any, Any], bool]) -> Meta:
        return replace(self, attrs=attributes.without(self.attrs, *kinds)) if self.attrs else self

    def with_other_positions(self, axis: int) -> Meta:
        """For an axis whose positions have changed, and are no longer those channels."""
        axes = (*self.axes[:axis], self.axes[axis].without_colour(), *self.axes[axis + 1 :])
        names = None if axis == self.find("c") else self.channel_names
        return replace(self, axes=axes, channel_names=names)

    def moved(self, offsets: Sequence[float]) -> Meta:
        """With the first voxel at position `offsets` of this array."""
        if not any(offsets):
            return self
        corner = self.world_corner
        for axis, offset in zip(self.axes, offsets):
            if corner is not None and axis.world_step is not None:
                corner = tuple(c + offset * s for c, s in zip(corner, axis.world_step))
        meta = replace(self, axes=tuple(map(_moved, self.axes, offsets)), world_corner=corner)
        return meta.without_attrs(attributes.gives_offset)

    def resampled(self, axis: int, step: float, start: float, spacing: float = 0) -> Meta:
        """With voxel `i` of an axis at this array's `start + i * step`.

        `spacing` is the new one, where the caller knows it more exactly than by multiplying.
        """
        meta = self.moved([start if i == axis else 0 for i in range(len(self.axes))])
        if step != 1:
            meta = meta.without_place_attrs()
        changed = _stretched(meta.axes[axis], step)
        changed = replace(changed, spacing=float(spacing or changed.spacing))
        return replace(meta, axes=(*meta.axes[:axis], changed, *meta.axes[axis + 1 :]))

    def transposed(self, order: Sequence[int]) -> Meta:
        """For writers, which reorder the axes without making a view."""
        if list(order) == sorted(order):
            return self
        meta = replace(self, axes=tuple(self.axes[i] for i in order))
        return meta.without_attrs(attributes.follows_axis_order)

    def viewed(self, index_map: IndexMap) -> Meta:
        ranges = [selection.as_range() for selection in index_map.selections]
        meta = self.moved([steps[0] if steps else 0 for steps in ranges])
        if any(steps is None and axis.world_step for steps, axis in zip(ranges, meta.axes)):
            meta = meta.without_affine()
        if any(steps is None or steps.step != 1 for steps in ranges):
            meta = meta.without_place_attrs()
        if index_map.view_axes != tuple(range(len(index_map.shape))):
            meta = meta.without_attrs(attributes.follows_axis_order)
        if None in index_map.view_axes and index_map.shape:
            meta = meta.settled()
        axes = [Axis(authority=UNPLACED)] * len(index_map.shape)
        spare, channel_names = meta.spare_steps, None
        for axis, view_axis, steps in zip(meta.axes, index_map.view_axes, ranges):
            if view_axis is None:
                spare += (axis.world_step,) if axis.world_step else ()
                continue
            if steps not in (range(3), range(4)):
                axis = axis.without_colour()
            # Unevenly spaced positions have no spacing.
            axes[view_axis] = (
                axis.without_place() if steps is None else _stretched(axis, steps.step)
            )
        sheared = [(a, view) for a, view in zip(meta.axes, index_map.view_axes) if a.acquired]
        kept = [view for _, view in sheared if view is not None and axes[view].acquired]
        if len(kept) == 1 and (dropped := [a for a, view in sheared if view is None]):
            pairs = zip(axes[kept[0]].acquired, dropped[0].acquired)
            acquired = (*((start + other, step) for (start, step), (other, _) in pairs), ALONE)
            axes[kept[0]] = replace(axes[kept[0]], acquired=acquired)
        if self.channel_names and (channel := self.find("c")) is not None:
            picked = index_map.selections[channel].to_array()
            is_kept = index_map.view_axes[channel] is not None
            channel_names = tuple(self.channel_names[i] for i in picked) if is_kept else None
        return replace(meta, axes=tuple(axes), spare_steps=spare, channel_names=channel_names)

    def settled(self) -> Meta:
        """Records which axes are not space, so that dropping other axes cannot change that.

        For example, an "angle" beside z, y and x is not space, and must not become so without z.
        """
        spatial = self.spatial_axes
        axes = (
            axis
            if i in spatial or _is_known_as_space(axis) is not None
            else replace(axis, is_space=False)
            for i, axis in enumerate(self.axes)
        )
        return replace(self, axes=tuple(axes))


def _is_known_as_space(axis: Axis) -> bool | None:
    """None if nothing about the axis itself tells."""
    if axis.is_space is not None:
        return axis.is_space
    if axis.is_colour or axis.usual_name in NOT_SPACE:
        return False
    return True if axis.world_step or axis.usual_name in SPACE else None


def _moved(axis: Axis, offset: float) -> Axis:
    if not offset:
        return axis
    length = offset * axis.spacing
    acquired = tuple((start + offset * step, step) for start, step in axis.acquired)
    return replace(
        axis, origin=axis.origin + length, cropped=axis.cropped + length, acquired=acquired
    )


def _stretched(axis: Axis, factor: float) -> Axis:
    if factor == 1:
        return axis
    step = axis.world_step and tuple(factor * s for s in axis.world_step)
    acquired = tuple((start, own * factor) for start, own in axis.acquired)
    return replace(axis, spacing=axis.spacing * factor, world_step=step, acquired=acquired)
