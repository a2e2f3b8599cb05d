"""What one kind of metadata in a TIFF file says about a series."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import conversion

FRAME = "#"
"""Stands among tifffile's letters for an axis of repeated frames, for which it has none."""
DESCENDING = "descend"


@dataclass(frozen=True)
class Description:
    """The axes, channel names and stage position that one kind of TIFF metadata states."""

    axes: Sequence[Axis] = ()
    """By name, in any order. The series need not have them all."""
    channel_names: Sequence[Any] = ()
    positions: Mapping[str, tuple[float, str | None]] = field(default_factory=dict)
    """Where the stage was for the first plane, with the unit, by the axis's name."""
    odd_depths: str | None = None
    """What the planes' depths do that the z axis does not show, such as `DESCENDING`."""


def in_micrometres(name: str, step: Any, unit: str = "µm") -> Axis:
    axis = stated_axis(name, step, unit)
    if not (factor := conversion(axis.unit, "µm")):
        return axis
    return replace(axis, spacing=float(f"{abs(axis.spacing) * factor:.12g}"), unit="micrometer")


def pixel_axes(height: Any, width: Any, unit: str = "µm") -> list[Axis]:
    return [in_micrometres("y", height, unit), in_micrometres("x", width, unit)]
