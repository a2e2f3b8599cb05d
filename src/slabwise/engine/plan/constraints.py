"""What the receivers of a pass's regions ask of its plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slabwise.geometry.regions import Shape

REGION_BYTES = 2**23
"""Work enough to hide a region's overhead, and small enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Constraints:
    unit: Shape | None = None
    """Regions must be made of whole blocks of this shape."""
    bytes_per_value: int = 0
    """What a receiver holds while it works on a region, beside the region's values."""
    fixed_bytes: int = 0
    grace_bytes: int = 0
    """How far a lone worker may exceed the budget: the cost of a layout that we chose."""
    region_bytes: int = REGION_BYTES
    partials: tuple[tuple[Shape, int], ...] = ()
    """For each reduction: its axes, and the bytes that it holds per value of a region's result."""
    inner_axes: Shape = ()
    """These must vary fastest, so that each part of a reduction is finished before the next."""
    placed: tuple[bool, ...] = ()
    """For each root, whether its receiver has a place for the values. By default none has."""
    keeps_chunks: bool = False
    """Whether a later pass will read the same chunks."""
    is_passing: bool = False
    """Whether the rest of the chunks that it glimpses is unlikely to be wanted soon."""
    repeats: int = 1
    """How many such jobs are to come, among which starting the compiler is shared."""
    device_per_value: int = 0
    """What a receiver that uses the device holds on it, in bytes."""

    def buffer_bytes(self, shape: Shape) -> int:
        """What the receivers hold for a region of this shape."""
        partial_bytes = sum(
            size * math.prod(n for axis, n in enumerate(shape) if axis not in axes)
            for axes, size in self.partials
        )
        return math.prod(shape) * self.bytes_per_value + partial_bytes


def combined(needs: Sequence[Constraints]) -> Constraints:
    """The needs of receivers that take each region in turn. At most one has a unit."""
    return Constraints(
        next((n.unit for n in needs if n.unit), None),
        max(n.bytes_per_value for n in needs),
        max(n.fixed_bytes for n in needs),
        max(n.grace_bytes for n in needs),
        max(n.region_bytes for n in needs),
        tuple(partial for n in needs for partial in n.partials),
        max((n.inner_axes for n in needs), key=len),
        is_passing=all(n.is_passing for n in needs),
        repeats=max(n.repeats for n in needs),
        device_per_value=max(n.device_per_value for n in needs),
    )
