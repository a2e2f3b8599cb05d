"""Appends an expression to a stored array, or writes it into a region of one."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.engine.save.saving import save_node
from slabwise.formats.container import Opened
from slabwise.formats.updating import Updatable, Update
from slabwise.geometry.coverage import whole_box
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.geometry.metadata.units import conversion, unit_name
from slabwise.geometry.regions import Box, Shape, box_shape, resized

_SPACING_TOLERANCE = 1e-6


def first_part(array: Expression, axis: Any) -> tuple[Expression, int]:
    """What a new store begins with, and the axis along which it grows.

    An array that has names, but not that of time, is the first frame of a movie.
    """
    is_time = isinstance(axis, str) and usual_name(axis) == "t"
    if is_time and array.meta.names and array.meta.find(axis) is None:
        array = _with_new_axis(array, 0, Axis(axis))
    return array, array.axis_number(axis)


def _with_new_axis(array: Expression, position: int, axis: Axis) -> Expression:
    array = rearranging.expand_dims(array, position)
    axes = (*array.meta.axes[:position], axis, *array.meta.axes[position + 1 :])
    return replace(array, meta=replace(array.meta, axes=axes))


def appending(
    array: Expression, place: Updatable, stored: Expression, axis: Any
) -> tuple[Expression, Update | None]:
    """The values to write, and their writer unless there are none."""
    if not isinstance(axis, str) and array.meta.names and array.ndim == stored.ndim:
        axis = array.meta.names[array.axis_number(axis)] or axis
    elif isinstance(axis, str) and not stored.meta.names and array.ndim == stored.ndim:
        axis = array.axis_number(axis)
    number = stored.axis_number(axis)
    if number == stored.meta.find("c") and (stored.meta.channel_names or place.is_pyramid):
        raise ValueError(f"the channels of {place.path} have names or colours, and cannot grow")
    is_frame = array.ndim == stored.ndim - 1
    array = _arranged(array, stored, [number] if is_frame else [], place.path)
    check_appendable(array, stored, number, place.path)
    old = stored.shape
    shape = resized(old, number, old[number] + array.shape[number])
    box = (
        *whole_box(old[:number]),
        slice(old[number], shape[number]),
        *whole_box(old[number + 1 :]),
    )
    if not array.node.size and shape != old:
        raise ValueError(f"cannot append frames without any values to {place.path}")
    return array, place.update(box, shape) if array.node.size else None


def check_appendable(array: Expression, stored: Expression, axis: int, path: str) -> None:
    frame, wanted = (own.shape[:axis] + own.shape[axis + 1 :] for own in (array, stored))
    if frame != wanted:
        raise ValueError(
            f"cannot append frames of the shape {frame} to {path}, whose frames have {wanted}"
        )
    _check_alike(array, stored, whole_box(stored.shape), path)


def replacing(
    array: Expression, place: Updatable, stored: Expression, region: Any
) -> tuple[Expression, Update | None]:
    """As `appending`, for a region."""
    box, dropped = _box_of(region, stored, place.path)
    array = _arranged(array, stored, dropped if array.ndim < stored.ndim else [], place.path)
    if array.shape != box_shape(box):
        raise ValueError(
            f"the region of {place.path} has the shape {box_shape(box)}, and the array has "
            f"{array.shape}"
        )
    _check_alike(array, stored, box, place.path)
    return array, place.update(box, stored.shape) if array.node.size else None


def run(array: Expression, update: Update | None, unchanged: Opened) -> Opened:
    if update is None:
        return unchanged
    save_node(update.padded(array.node), update)
    return update.reopen()


def _box_of(region: Any, stored: Expression, path: str) -> tuple[Box, list[int]]:
    """The box, and the axes that the region gives a single position of."""
    items: list[Any] = [slice(None)] * stored.ndim
    if isinstance(region, Mapping):
        for name, item in region.items():
            items[stored.axis_number(name)] = item
    else:
        given = list(region) if isinstance(region, tuple) else [region]
        at = next((i for i, item in enumerate(given) if item is ...), len(given))
        before, after = given[:at], given[at + 1 :]
        if len(before) + len(after) > stored.ndim or not stored.ndim:
            raise IndexError(f"the region {region!r} has more axes than {path}, of {stored.shape}")
        items = [*before, *items[len(before) + len(after) :], *after]
    box = tuple(
        _part(item, length, stored.shape, path) for item, length in zip(items, stored.shape)
    )
    return box, [axis for axis, item in enumerate(items) if not isinstance(item, slice)]


def _part(item: Any, length: int, shape: Shape, path: str) -> slice:
    """One axis of a region, as a slice that must lie within `length`.

    NumPy would cut a longer slice short in silence, and so hide a job that was given a wrong part.
    """
    try:
        ends = (item.start, item.stop) if isinstance(item, slice) else (item, item)
        start, stop = (end if end is None else operator.index(end) for end in ends)
        is_plain = item.step in (None, 1) if isinstance(item, slice) else start is not None
    except TypeError:
        is_plain = False
    if not is_plain or isinstance(item, bool):
        raise ValueError(f"a region is made of integers and of slices without a step, not {item!r}")
    start, stop = (
        usual if end is None else end + length if end < 0 else end
        for end, usual in ((start, 0), (stop, length))
    )
    stop = stop if isinstance(item, slice) else start + 1
    if not 0 <= start <= stop <= length:
        raise IndexError(
            f"the region's {start}:{stop} lies beyond {path}, which has the shape {shape}; "
            f"to make it longer, use {spelled('append')}"
        )
    return slice(start, stop)


def _arranged(array: Expression, stored: Expression, lacking: list[int], path: str) -> Expression:
    """`array` with its axes in the stored order. Those that it is `lacking` get a length of 1."""
    if array.ndim + len(lacking) != stored.ndim:
        raise ValueError(
            f"an array of the shape {array.shape} does not fit {path}, which has {stored.shape}"
        )
    wanted = [name for i, name in enumerate(stored.meta.usual_names) if i not in lacking]
    own = list(array.meta.usual_names)
    strange, free = set(own) - set(wanted), set(wanted) - set(own)
    # OME-Zarr renames the axes that it does not know, so that wells become "t".
    is_renamed = len(strange) == len(free) == 1 and free <= {*"tcz"} and not strange & {*"tczyx"}
    if is_renamed and all(own):
        own[own.index(strange.pop())] = free.pop()
    if all(own) and sorted(map(str, own)) == sorted(map(str, wanted)) and own != wanted:
        array = rearranging.transpose(array, [own.index(name) for name in wanted])
    elif any(a and b and a != b for a, b in zip(own, wanted)):
        raise ValueError(
            f"the array has the axes {array.meta.names}, and {path} has {stored.meta.names}; "
            f"rename them with {spelled('axes')}"
        )
    for axis in lacking:
        array = _with_new_axis(array, axis, Axis())
    return array


def _check_alike(array: Expression, stored: Expression, box: Box, path: str) -> None:
    """Raises if the dtype, spacing or channels differ. What `array` does not state may differ."""
    is_mask = array.dtype == bool and stored.dtype == np.uint8 and stored.meta.kind == "labels"
    if array.dtype != stored.dtype and not is_mask:
        raise TypeError(
            f"the array has the dtype {array.dtype}, and {path} has {stored.dtype}; convert it "
            f'with .astype("{stored.dtype}")'
        )
    for number, (own, theirs) in enumerate(zip(array.meta.axes, stored.meta.axes)):
        if theirs.usual_name != "c" and not _has_spacing_of(own, theirs):
            raise ValueError(
                f"along {theirs.name or f'axis {number}'}, the array's spacing is {_step(own)} and "
                f"that of {path} is {_step(theirs)}; resample it, or use {spelled('spacing')}"
            )
    _check_channels(array.meta, stored.meta, box, path)


def _check_channels(own: Meta, stored: Meta, box: Box, path: str) -> None:
    if not (own.channel_names and stored.channel_names) or (axis := stored.find("c")) is None:
        return
    if own.channel_names != (names := stored.channel_names[box[axis]]):
        raise ValueError(f"the array has the channels {own.channel_names}, and {path} has {names}")


def _has_spacing_of(own: Axis, stored: Axis) -> bool:
    if own.spacing == 1 and not own.unit and own.authority != STATED:
        return True
    factor = conversion(own.unit, stored.unit)
    if not factor and own.unit and unit_name(own.unit) != unit_name(stored.unit):
        return False
    return math.isclose(own.spacing * (factor or 1), stored.spacing, rel_tol=_SPACING_TOLERANCE)


def _step(axis: Axis) -> str:
    return f"{axis.spacing:g} {axis.unit or ''}".strip()
