"""Floods one tile of a watershed, by a rule whose result does not depend on any order.

A voxel's cost is the level to which the water must rise to reach it, and then the number of steps
since that level last rose. A marker's level is its own height. Every other voxel has a *parent*,
the neighbour of least cost, or on a tie the first of those in C order. It takes that one's label.

Costs only ever fall. So a flood can go on from an earlier one, once more is known of the voxels
around the tile, and it then visits only what changes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray
from slabwise.kernels.cpu.jit import on_arrays
from slabwise.runtime.buffers import allocate

UNREACHED, MARKER = -1, -2
"""Special values of `Water.parents`, which otherwise numbers the offset from a voxel's parent."""
MAX_NEIGHBOURS = 2**15 - 1
_LOW_BITS = 2**32 - 1


class Water(NamedTuple):
    """The state of a flood.

    Each array has an entry for each voxel of the mask: first the tile's own in C order, and then
    some from around the tile.
    """

    labels: NDArray[Any]
    levels: NDArray[Any]
    steps: NDArray[Any]
    parents: NDArray[Any]


def _number(flags: Any, slots: Any) -> None:
    count = 0
    for i in range(np.uint64(len(flags))):
        slots[i] = count if flags[i] else -1
        count += 1 if flags[i] else 0


def slots_of(flags: NDArray[np.bool_]) -> NDArray[np.int32]:
    """For each voxel of a contiguous mask, flat: its number among the true ones, or -1."""
    slots = allocate((flags.size,), np.dtype(np.int32))
    on_arrays(_number, [flags.reshape(-1).view(np.uint8)], [slots])
    return slots


def _descend(
    slots: Any, offsets: Any, heights: Any, labels: Any, parents: Any, below: Any, is_seed: Any
) -> None:
    for place in range(len(slots)):
        own = slots[place]
        if own >= 0:
            lowest, way, lower = heights[np.uint64(own)], UNREACHED, -1
            for k in range(len(offsets) - 1, -1, -1):
                slot = slots[np.uint64(place - offsets[k])]
                height = heights[np.uint64(slot if slot >= 0 else own)]
                is_lower = height < lowest
                lowest, way, lower = (
                    min(height, lowest),
                    k if is_lower else way,
                    slot if is_lower else lower,
                )
            own = np.uint64(own)
            parents[own], below[own] = (MARKER, -1) if labels[own] else (way, lower)
    for own in range(np.uint64(len(below))):
        end: Any = own
        while below[end] >= 0:
            end = np.uint64(below[end])
        at: Any = own
        while at != end:
            labels[at], parents[at] = labels[end], parents[at] if labels[end] else UNREACHED
            lower = below[at]
            below[at], at = -1, np.uint64(lower)
    for place in range(len(slots)):
        if slots[place] >= 0 and parents[np.uint64(slots[place])] == UNREACHED:
            for offset in offsets:
                slot = slots[np.uint64(place + offset)]
                if slot >= 0 and labels[np.uint64(slot)]:
                    is_seed[np.uint64(place + offset)] = 1


def descend(slots: NDArray[np.int32], offsets: IntArray, water: Water) -> IntArray:
    """Begins a flood, in which only the markers have labels and each level is a voxel's height.

    Where the steepest way down leads to a marker, it is the way of the parents, and needs no heap.
    That settles most voxels. It gives the seeds from which `flood` reaches the others.
    """
    below, is_seed = allocate(water.levels.shape, slots.dtype), np.zeros(len(slots), bool)
    written = water.labels, water.parents, below, is_seed.view(np.uint8)
    on_arrays(_descend, [slots, offsets, water.levels], written)
    return np.flatnonzero(is_seed)


def _is_less(level: float, code: Any, other_level: float, other_code: Any) -> Any:
    """A code is a voxel's steps, and in its low bits the voxel's place."""
    return (level < other_level) | ((level == other_level) & (code < other_code))


def _code(steps: Any, place: Any) -> Any:
    return np.uint64(steps) << np.uint64(32) | np.uint64(place)


def _push(levels: Any, codes: Any, size: Any, level: float, code: Any) -> None:
    at = np.uint64(size)
    while at:
        above = (at - np.uint64(1)) >> np.uint64(1)
        if not _is_less(level, code, levels[above], codes[above]):
            break
        levels[at], codes[at], at = levels[above], codes[above], above
    levels[at], codes[at] = level, code


def _pop(levels: Any, codes: Any, size: int) -> None:
    """`size` is the new one. The hole sinks to the bottom, which takes no branch."""
    one, at, end = np.uint64(1), np.uint64(0), np.uint64(size)
    while at + at + one < end:
        left, right = at + at + one, at + at + one + one
        child = left + np.uint64(_is_less(levels[right], codes[right], levels[left], codes[left]))
        levels[at], codes[at], at = levels[child], codes[child], child
    _push(levels, codes, at, levels[end], codes[end])


def _has_news(
    place: int, slots: Any, offsets: Any, heights: Any, labels: Any, levels: Any, steps: Any,
    parents: Any,
) -> bool:  # fmt: skip
    """Whether a seed would change a neighbour now. If not, it will not once costs have fallen."""
    own = np.uint64(slots[place])
    level, code = levels[own], _code(steps[own], place)
    for k in range(len(offsets)):
        there = place + offsets[k]
        if not (0 <= there < len(slots) and 0 <= slots[np.uint64(there)] < len(heights)):
            continue
        slot = np.uint64(slots[np.uint64(there)])
        if parents[slot] == UNREACHED:
            return True
        if parents[slot] == k:
            rises = heights[slot] > level
            is_same = levels[slot] == max(heights[slot], level) and labels[slot] == labels[own]
            if not (is_same and steps[slot] == (0 if rises else steps[own] + 1)):
                return True
        elif parents[slot] != MARKER:
            before = there - offsets[parents[slot]]
            other = np.uint64(slots[before])
            if _is_less(level, code, levels[other], _code(steps[other], before)):
                return True
    return False


def _flood(
    slots: Any, offsets: Any, seeds: Any, heights: Any, labels: Any, levels: Any, steps: Any,
    parents: Any, heap_levels: Any, heap_codes: Any, are_told: Any,
) -> int:  # fmt: skip
    """Each voxel enters the heap at most once, since the first parent that it takes is its last."""
    size = changes = 0
    for place in seeds:
        if _has_news(place, slots, offsets, heights, labels, levels, steps, parents):
            own = np.uint64(slots[place])
            _push(heap_levels, heap_codes, size, levels[own], _code(steps[own], place))
            size += 1
    while size:
        level, code, size = heap_levels[0], heap_codes[0], size - 1
        _pop(heap_levels, heap_codes, size)
        place = np.int64(code & np.uint64(_LOW_BITS))
        own = np.uint64(slots[place])
        for k in range(len(offsets)):
            there = place + offsets[k]
            if not 0 <= there < len(slots) or slots[np.uint64(there)] < 0:
                continue
            slot = np.uint64(slots[np.uint64(there)])
            parent = parents[slot]
            is_dearer = _is_less(level, code, levels[slot], _code(steps[slot], 0))
            if parent == MARKER or not (parent == UNREACHED or is_dearer):
                continue
            if slot >= len(heights):
                are_told[slot - np.uint64(len(heights))] |= own < len(heights)
                continue
            if parent != UNREACHED:
                before = there - offsets[parent]
                other = np.uint64(slots[before])
                if _is_less(levels[other], _code(steps[other], before), level, code):
                    continue
            rises = heights[slot] > level
            new_level, new_steps = heights[slot] if rises else level, 0 if rises else steps[own] + 1
            is_same = levels[slot] == new_level and steps[slot] == new_steps
            if parent == UNREACHED or not (is_same and labels[slot] == labels[own]):
                labels[slot], levels[slot], steps[slot] = labels[own], new_level, new_steps
                _push(heap_levels, heap_codes, size, new_level, _code(new_steps, there))
                size, changes = size + 1, changes + 1
            parents[slot], changes = k, changes + (1 if k != parent else 0)
    return changes


def flood(
    slots: NDArray[np.int32],
    offsets: IntArray,
    seeds: IntArray,
    heights: NDArray[Any],
    water: Water,
) -> tuple[bool, NDArray[np.bool_]]:
    """Spreads `water` from the `seeds`, over the tile's own voxels, which have `heights`.

    Seeds and offsets are positions in `slots`, which covers the tile and a border of one voxel.
    It returns whether the tile changed, and which of the voxels around it may change in turn.
    """
    count = len(water.labels)
    heap = [allocate((count + 1,), np.dtype(kind)) for kind in (heights.dtype, np.uint64)]
    are_told = np.zeros(count - len(heights), bool)
    given, written = (slots, offsets, seeds, heights), (*water, *heap, are_told.view(np.uint8))
    return on_arrays(_flood, given, written) > 0, are_told
