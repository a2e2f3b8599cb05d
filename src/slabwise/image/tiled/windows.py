"""Which axes a model's windows slide along, and the order in which it gets an array's axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.geometry.metadata.space import Meta
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import channel_axes, per_axis


def _channel_axis(meta: Meta, slid: Sequence[int]) -> int | None:
    """The axis named `c`, or of colours, or else an unnamed one next to the window's axes."""
    if channels := channel_axes(meta):
        return channels[0]
    spatial = meta.spatial_axes
    left = [i for i, a in enumerate(meta.axes) if i not in slid and (i in spatial or not a.name)]
    return left[-1] if left and not meta.axes[left[-1]].name else None


def _window_sizes(array: Expression, size: Any) -> dict[int, Any]:
    """The window's edge by axis. A short `size` is for the last spatial axes."""
    meta, spatial = array.meta, array.meta.spatial_axes
    if isinstance(size, Mapping):
        given = per_axis(array, "size", size)
    elif np.ndim(size) == 0:
        given = dict.fromkeys(spatial[-3:], size)
        meta.warn_of_mixing(axis for axis in given if array.shape[axis] > 1)
    elif len(size) <= len(spatial):
        given = per_axis(array, "size", size, spatial[len(spatial) - len(size) :])
    elif meta.axes_for(len(size)):
        given = per_axis(array, "size", size)
    else:
        raise ValueError(f"size has {len(size)} entries, and the array {len(spatial)} spatial axes")
    return given


class Arrangement(NamedTuple):
    """An array's axes, sorted into frames, channels, and those that windows slide along."""

    frames: list[int]
    channel: int | None
    slid: list[int]
    sizes: list[int]

    @classmethod
    def of(cls, array: Expression, size: Any) -> Arrangement:
        slid = sorted(given := _window_sizes(array, size))
        channel = _channel_axis(array.meta, slid)
        if not slid or channel in slid:
            raise ValueError(f"size must give the window along spatial axes, and is {size!r}")
        frames = [axis for axis in range(array.ndim) if axis != channel and axis not in slid]
        return cls(frames, channel, slid, [read.whole_number("size", given[i], 1) for i in slid])

    @property
    def order(self) -> list[int | None]:
        """The axes in the model's order. None stands for a missing axis of channels."""
        return [*self.frames, self.channel, *self.slid]

    def applied(self, array: Expression) -> Expression:
        """`array` with its axes in `order`. It gains an axis of channels if it has none."""
        array = rearranging.transpose(array, [axis for axis in self.order if axis is not None])
        return rearranging.expand_dims(array, len(self.frames)) if self.channel is None else array
