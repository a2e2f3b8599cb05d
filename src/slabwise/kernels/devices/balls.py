"""Sorts balls into the bins of a block, and draws the bins that have any."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import ranges
from slabwise.kernels.cpu.objects.balls import Floats, Shapes
from slabwise.kernels.devices.device import type_name
from slabwise.kernels.devices.session import GROUP_SIZE, DeviceArray, Session

_GROUPS_PER_BIN = 4
_BYTES_PER_ENTRY = 32
_MOST_ENTRIES = 2**19


def _entries(shape: tuple[int, ...]) -> int:
    """The most table entries that one batch of balls may take. A single ball always fits."""
    depth, height, width = shape
    bins = -(-depth // 4) * -(-height // 4) * -(-width // 16)
    return max(min(depth * height * width // 16, _MOST_ENTRIES), bins + sum(shape) + 2)


def bytes_needed(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """The device memory that `draw` takes for a result of this shape: frames, z, y and x."""
    nearest_bytes = 0 if dtype.kind == "b" else 8
    per_voxel = shape[0] * dtype.itemsize + nearest_bytes
    return per_voxel * math.prod(shape[1:]) + _BYTES_PER_ENTRY * _entries(shape[1:])


def draw(
    session: Session,
    positions: list[Floats],
    steps: Floats,
    frames: Sequence[Iterable[Shapes]],
    dtype: np.dtype[Any],
    check: Callable[[], None],
) -> DeviceArray:
    """Does what `cpu.balls.draw` does, for each frame's batches of balls."""
    shape, has_ids = tuple(map(len, positions)), dtype.kind != "b"
    edges = np.array([1, 16, 16] if (is_flat := shape[0] == 1) else [4, 4, 16])
    program = session.program("balls.c", OUT=type_name(dtype), HAS_IDS=has_ids)
    result = session.empty((len(frames), *shape), dtype)
    nearest = session.empty(shape if has_ids else (0,), np.uint64)
    session.launch(program, "clear", result.size, result, result.size)
    for frame, batches in enumerate(frames):
        for shapes in (part for batch in batches for part in _split(batch, edges, shape)):
            check()
            bins, members = _binned(shapes.boxes, edges, shape)
            boxes, scaled, plain = _distances(shapes, positions, steps)
            # The host then holds the tables of only one batch.
            session.finish()
            tables = [
                *(session.upload(table, np.int32) for table in (bins, members, boxes)),
                *map(session.upload, (scaled, plain if has_ids else plain[:0], shapes.limits)),
                session.upload(shapes.ids, dtype),
            ]
            items = GROUP_SIZE * _GROUPS_PER_BIN * len(bins)
            session.launch(program, "draw", items, *tables, nearest, result, *shape, is_flat, frame)
            del tables
    return result


def _bins_of(boxes: NDArray[np.int64], edges: NDArray[np.int64]) -> tuple[Any, Any]:
    """Each box's first bin, and how many it reaches into, along each axis."""
    firsts = boxes[..., 0] // edges
    return firsts, (boxes[..., 1] - 1) // edges + 1 - firsts


def _split(shapes: Shapes, edges: NDArray[np.int64], shape: tuple[int, ...]) -> Iterator[Shapes]:
    sizes = _bins_of(shapes.boxes, edges)[1].prod(1) + np.diff(shapes.boxes).sum((1, 2)) + 2
    ends, start = np.cumsum(sizes), 0
    while start < len(ends):
        room = ends[start] - sizes[start] + _entries(shape)
        stop = max(int(np.searchsorted(ends, room, "right")), start + 1)
        yield Shapes._make(column[start:stop] for column in shapes)
        start = stop


def _counting(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For the counts [2, 3], returns the owners [0, 0, 1, 1, 1] and the ranks [0, 1, 0, 1, 2]."""
    return np.repeat(np.arange(len(counts)), counts), ranges(0, counts)


def _binned(
    boxes: NDArray[np.int64], edges: NDArray[np.int64], shape: tuple[int, ...]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    firsts, counts = _bins_of(boxes, edges)
    balls, rest = _counting(counts.prod(axis=1))
    places: list[Any] = []
    for axis in (2, 1, 0):
        rest, offsets = np.divmod(rest, counts[balls, axis])
        places.insert(0, firsts[balls, axis] + offsets)
    keys: Any = np.ravel_multi_index(places, tuple(-(-np.array(shape) // edges)))
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    corners = [place[order[starts]] * edge for place, edge in zip(places, edges)]
    return np.column_stack([*corners, starts, np.r_[starts[1:], len(keys)]]), balls[order]


def _distances(
    shapes: Shapes, positions: list[Floats], steps: Floats
) -> tuple[NDArray[np.int64], Floats, Floats]:
    """Squared distances along each axis, scaled by the radius and plain, rounded as on the CPU."""
    lows, lengths = shapes.boxes[..., 0].T, np.diff(shapes.boxes)[..., 0].T
    scaled, plain = [], []
    for axis in range(3):
        balls, offsets = _counting(lengths[axis])
        away = positions[axis][lows[axis, balls] + offsets] - shapes.centres[balls, axis]
        away *= steps[axis]
        with np.errstate(over="ignore", under="ignore"):
            scaled.append(np.square(away / shapes.radii[balls, axis]))
            plain.append(np.square(away))
    begins = np.cumsum(lengths).reshape(lengths.shape) - lengths
    boxes = np.stack([lows.T, lengths.T, begins.T], axis=-1)
    return boxes, np.concatenate(scaled), np.concatenate(plain)
