"""Sums over each label of each frame, in one pass.

Each region gives a table of its own labels. They are merged in the order of the regions, so the
threads' timing does not change a bit.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.geometry.regions import Region, Shape
from slabwise.graph.barriers.passes import Constraints, Fold, Passes
from slabwise.graph.barriers.totals import fold_tiles
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.kernels.cpu.objects import measures, runs
from slabwise.runtime.buffers import contiguous

_BYTES_PER_VALUE = 24
_TABLES_AT_ONCE = 64


class Sums(NamedTuple):
    """The sums that measurements come from, with a row per label and frame.

    `kernels.cpu.objects.measures` describes the columns of `extents` and `intensities`.
    """

    frames: Values
    """A column per axis that is not spatial."""
    labels: Values
    extents: Values
    intensities: tuple[Values, ...]
    """For each image."""
    moments: tuple[Values, ...] = ()
    """About the corner of each bounding box: the labels' own, and then those of each image."""
    deviations: tuple[Values, ...] = ()
    """For each image, the sum of the squared distances from each label's mean."""


class Extras(NamedTuple):
    """Which `moments` and `deviations` a pass adds to its `Sums`. By default it adds none."""

    order: int = 0
    """Of the moments along each axis. With 0 there are none."""
    are_weighted: bool = False
    has_deviations: bool = False


_NO_EXTRAS = Extras()
_Tables = list[tuple[Shape, Sums]]
"""Each with the corner of its first region."""


def sum_labels(nodes: Sequence[Node], frame_rank: int, extras: Extras = _NO_EXTRAS) -> Passes[Sums]:
    """The nodes are the labels, and then any images. Their first `frame_rank` axes are frames.

    Rows come sorted by frame and then by label.
    """
    (labels, *images), shape, tiles = nodes, nodes[0].shape, None
    if any(extras) or any(image.dtype.kind == "f" for image in images):
        tiles = fold_tiles(shape, tuple(range(len(shape))), natural_grid(nodes))
    per_value = _BYTES_PER_VALUE + (8 if images else 0) + 64 // max(shape[-1], 1)
    rank = len(labels.shape) - frame_rank
    parts = yield Fold(
        nodes,
        functools.partial(_of_region, frame_rank, extras),
        # Only fixed tiles are joined in a fixed order.
        functools.partial(_joined, rank, extras) if tiles else operator.iadd,
        tiles,
        constraints=Constraints(bytes_per_value=per_value),
    )
    empty = Sums(
        np.empty((0, frame_rank), np.int64),
        np.empty(0, labels.dtype),
        np.empty((0, 1 + 3 * rank), np.int64),
        (np.empty((0, 3 + rank)),) * len(images),
        (np.empty((0, *[extras.order + 1] * rank)),) * _moment_count(extras, len(images)),
        (np.empty(0),) * (len(images) if extras.has_deviations else 0),
    )
    in_order = sorted(parts or (), key=lambda part: part[0])
    return _merged([empty, *(sums for _, sums in in_order)], rank, extras)


def _moment_count(extras: Extras, images: int) -> int:
    return 0 if not extras.order else 1 + images if extras.are_weighted else 1


def _joined(rank: int, extras: Extras, first: _Tables, second: _Tables) -> _Tables:
    """An object has a row in each tile that it crosses, so many tables are merged into one."""
    if len(tables := first + second) < _TABLES_AT_ONCE:
        return tables
    return [(tables[0][0], _merged([sums for _, sums in tables], rank, extras))]


def ranks_in_frames(frames: Values) -> Values:
    """For rows that are sorted by frame: how many of the same frame come before each."""
    rows, is_first = np.arange(len(frames)), (frames != np.roll(frames, 1, axis=0)).any(axis=1)
    return np.asarray(rows - np.maximum.accumulate(np.where(is_first, rows, 0)))


def _of_region(
    frame_rank: int, extras: Extras, region: Region, values: Sequence[Values], run: Run
) -> _Tables:
    """A table for each frame that has labels, with the region's corner."""
    corner, found = tuple(part.first for part in region), []
    for frame in np.ndindex(values[0].shape[:frame_rank]):
        run.check()
        start = np.add(corner[:frame_rank], frame, dtype=np.int64, casting="unsafe")
        if sums := sums_of_block(start, corner[frame_rank:], [v[frame] for v in values], extras):
            found.append((corner, sums))
    return found


def sums_of_block(
    frame: Values, corner: Shape, blocks: list[Values], extras: Extras = _NO_EXTRAS
) -> Sums | None:
    """The sums of one frame's labels and images, which begin at `corner`. None without labels."""
    labels, *images = blocks
    found = runs.find_runs(labels, by_value=True)
    if not len(found.firsts):
        return None
    numbers, slots = _distinct(found.values.astype(labels.dtype))
    if numbers[0] < 0:
        raise ValueError(f"labels cannot be negative, and one is {numbers[0]}")
    rows = (
        np.indices(labels.shape[:-1]).reshape(labels.ndim - 1, -1).T
        if labels.ndim > 1
        else np.empty((1, 0))
    )
    row_places = np.ascontiguousarray(rows + corner[:-1], np.int64)
    where = found, slots, len(numbers), row_places, corner[-1]
    plain = [_as_rows(image) for image in images]
    intensities = tuple(measures.intensities(*where, image) for image in plain)
    extents = measures.extents(*where)
    corners = extents[:, 1 + labels.ndim : 1 + 2 * labels.ndim]
    moments = tuple(
        measures.moments(found, slots, row_places, corner[-1], corners, extras.order, image)
        for image in [None, *plain][: _moment_count(extras, len(plain))]
    )
    deviations = tuple(
        measures.deviations(found, slots, table[:, 2] / extents[:, 0], image)
        for table, image in zip(intensities if extras.has_deviations else (), plain)
    )
    frames = np.tile(frame, (len(numbers), 1))
    return Sums(frames, numbers, extents, intensities, moments, deviations)


def _as_rows(image: Values) -> Values:
    """The image as contiguous rows, in a dtype that the kernels take."""
    dtype = np.dtype("f4") if image.dtype.name in ("bool", "float16") else None
    return contiguous(image, dtype).reshape(-1, image.shape[-1])


def _distinct(values: Values) -> tuple[Values, Values]:
    """`np.unique` with its inverse, without sorting where the values lie close together."""
    low, high = int(values.min()), int(values.max())
    if low < 0 or high - low > 4 * len(values):
        numbers, slots = np.unique(values, return_inverse=True)
        return numbers, slots.astype(np.int64, copy=False)
    offsets = (values - values.dtype.type(low)).astype(np.int64)
    is_present = np.zeros(high - low + 1, bool)
    is_present[offsets] = True
    numbers = np.flatnonzero(is_present).astype(values.dtype) + values.dtype.type(low)
    return numbers, (np.cumsum(is_present) - 1).take(offsets)


def _merged(parts: list[Sums], rank: int, extras: Extras) -> Sums:
    frames, labels = (np.concatenate([part[i] for part in parts]) for i in (0, 1))
    order = np.lexsort((labels, *frames.T[::-1]))
    frames, labels = frames[order], labels[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (labels[1:] != labels[:-1]) | (frames[1:] != frames[:-1]).any(axis=1)
    starts = np.flatnonzero(is_first)

    def reduced(tables: list[Values], ufuncs: Sequence[np.ufunc]) -> Values:
        out = np.empty((len(starts), len(ufuncs)), tables[0].dtype, order="F")
        for column, ufunc in enumerate(ufuncs if len(starts) else ()):
            values = np.concatenate([table[:, column] for table in tables])[order]
            out[:, column] = ufunc.reduceat(values, starts)
        return out

    ways = [*[np.add] * (1 + rank), *[np.minimum] * rank, *[np.maximum] * rank]
    extents = reduced([part.extents for part in parts], ways)
    with np.errstate(invalid="ignore"):
        intensities = tuple(
            reduced(list(tables), [np.minimum, np.maximum, *[np.add] * (1 + rank)])
            for tables in zip(*(part.intensities for part in parts))
        )
    count, rows = len(starts), np.empty(len(order), np.int64)
    rows[order] = np.cumsum(is_first) - 1
    moments = tuple(np.zeros((count, *[extras.order + 1] * rank)) for _ in parts[0].moments)
    deviations = tuple(np.zeros(count) for _ in parts[0].deviations)
    merged = Sums(frames[starts], labels[starts], extents, intensities, moments, deviations)
    ends = np.cumsum([len(part.labels) for part in parts])
    for part, own in zip(parts if any(extras) else (), np.split(rows, ends[:-1])):
        _add_extras(part, own, merged, rank)
    return merged


def _add_extras(part: Sums, rows: Values, merged: Sums, rank: int) -> None:
    """Adds a part's moments and deviations to its `rows` of the table that holds all else."""
    corners, counts = slice(1 + rank, 1 + 2 * rank), part.extents[:, 0]
    offsets = part.extents[:, corners] - merged.extents[rows, corners]
    for own, total in zip(part.moments, merged.moments):
        measures.add_moved(own, offsets, rows, total)
    with np.errstate(invalid="ignore", over="ignore"):
        for image, (own, total) in enumerate(zip(part.deviations, merged.deviations)):
            means = merged.intensities[image][rows, 2] / merged.extents[rows, 0]
            total[rows] += own + counts * (part.intensities[image][:, 2] / counts - means) ** 2
