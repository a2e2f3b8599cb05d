"""Puts arrays into one frame, whose axes they share by name.

The frame's axes are in the order t, z, y, x, after any others, and those that are space come last.
The first array that states an axis's unit decides it. An array with no geometry of its own takes
that of the frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.geometry.metadata.units import conversion

AXIS_ORDER = ("c", "t", "z", "y", "x")


class Frame:
    """The axes that all the arrays in one view have between them, matched by name."""

    def __init__(self, arrays: Sequence[Expression]) -> None:
        """`arrays` come from `naming.with_names`."""
        self.axes: dict[str, Axis] = {}
        self.lengths: dict[str, int] = {}
        self.spatial = {str(a.meta.axes[i].name) for a in arrays for i in a.meta.spatial_axes}
        for array in arrays:
            for axis, length in zip(array.meta.axes, array.shape):
                known = self.axes.get(name := str(axis.name))
                if name != "c" and (
                    known is None or _inherits_geometry(known, self.lengths[name], axis, length)
                ):
                    self.axes[name], self.lengths[name] = axis, length
        self.names = sorted(
            self.axes,
            key=lambda n: (n in self.spatial, AXIS_ORDER.index(n) if n in AXIS_ORDER else -1),
        )

    def axis_for(self, axis: Axis, length: int = 0) -> Axis:
        """An array's own axis, in the frame's unit."""
        base = self.axes[str(axis.name)]
        spacing, origin = axis.spacing, axis.origin
        if axis.unit:
            factor = _size_of(axis.unit, base.unit)
            spacing, origin = spacing * factor, origin * factor
        elif _inherits_geometry(axis, length, base, base_length := self.lengths[str(axis.name)]):
            if length == base_length:
                return Axis(axis.name, base.spacing, base.origin, base.unit)
            spacing, origin = spacing * base.spacing, base.origin + origin * base.spacing
        return Axis(axis.name, spacing, origin, base.unit)

    def spanning(self, name: str) -> Axis:
        """An axis of one voxel that reaches as far as the frame does."""
        base, length = self.axes[name], self.lengths[name]
        middle = base.origin + base.spacing * (length - 1) / 2
        return Axis(name, abs(base.spacing) * length, middle, base.unit)

    def anatomy(self, name: str) -> int | None:
        """The world axis nearest to an axis: 0 is to the right, 1 to the front, and 2 upwards."""
        step = self.axes[name].world_step
        return None if step is None else int(np.argmax(np.abs(step)))

    def shown_order(self) -> list[str]:
        """The names, ending with the axis that runs down a picture and the one that runs across."""
        *others, down, across = self.names
        is_swapped = (self.anatomy(down) or 0) < (self.anatomy(across) or 0)
        return [*others, across, down] if is_swapped else self.names

    def is_forwards(self, name: str) -> bool:
        """Whether coordinates are to rise down or across a picture.

        A picture follows the first array's indices. A patient is shown as radiologists expect:
        head and face up, and their left on the right.
        """
        axis, world = self.axes[name], self.anatomy(name)
        is_reversed = axis.world_step is not None and axis.world_step[world or 0] > 0
        return (axis.spacing > 0) != is_reversed

    def do_indices_rise(self, name: str) -> bool:
        """Whether the frame's indices, rather than its coordinates, rise down or across."""
        return self.is_forwards(name) == (self.axes[name].spacing > 0)

    def names_from(self, own: Sequence[str | None]) -> list[str]:
        """napari repeats a layer along the leading axes that it lacks, but along no others."""
        return self.names[min(self.names.index(name) for name in own if name in self.names) :]

    def aligned(self, array: Expression) -> Expression:
        """An array without channels, with the frame's axes in the frame's order."""
        own = list(array.meta.names or ())
        names = self.names_from(own)
        result = rearranging.transpose(array, [own.index(name) for name in names if name in own])
        result = rearranging.expand_dims(result, [i for i, n in enumerate(names) if n not in own])
        axes = [
            self.axis_for(axis, length) if name in own else self.spanning(name)
            for name, axis, length in zip(names, result.meta.axes, result.shape)
        ]
        axes = [replace(axis, is_space=axis.name in self.spatial) for axis in axes]
        return replace(result, meta=Meta(tuple(axes), array.meta.kind))


def unaligned(names: Sequence[str | None], meta: Meta, array: Expression) -> Expression:
    """Undoes `Frame.aligned` for an array that had these axis names, and gives it `meta`."""
    shown = list(array.meta.names or ())
    array = rearranging.squeeze(array, tuple(i for i, n in enumerate(shown) if n not in names))
    kept = [name for name in shown if name in names]
    return replace(rearranging.transpose(array, list(map(kept.index, names))), meta=meta)


def _inherits_geometry(axis: Axis, length: int, other: Axis, other_length: int) -> bool:
    """Whether `axis` states no geometry of its own, and so is measured in voxels of `other`."""
    if axis.unit or (axis.authority == STATED and axis.is_calibrated):
        return False
    is_outranked = other.authority == STATED or not axis.is_calibrated
    return bool(other.unit) or (length == other_length and other.is_calibrated and is_outranked)


def _size_of(unit: str, other: str | None) -> float:
    if (factor := conversion(unit, other)) is None and unit != other:
        raise ValueError(f"one axis is in both {unit} and {other}; use {spelled('units')}")
    return factor or 1.0
