"""Regions, which are requested, and tiles, which are computed."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import Indices, IntArray, Stride, is_contiguous, listed, union

Shape = tuple[int, ...]
Region = tuple[Indices, ...]
"""The outer product of sorted positions along each axis."""
Box = tuple[slice, ...]

MAX_RANK = 32
MAX_SIZE = 2**62


def as_shape(lengths: Any) -> Shape:
    """One integer or several, as NumPy takes them for a shape, in a tuple of Python's integers."""
    return tuple(map(operator.index, lengths if np.ndim(lengths) else [lengths]))


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"the array has {len(shape)} axes, and the limit is {MAX_RANK}")
    if math.prod(max(length, 1) for length in shape) > MAX_SIZE:
        raise ValueError(f"shape {shape} holds more than the limit of 2**62 values")


def whole(shape: Shape) -> Region:
    return tuple(Stride(0, length) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def size_of(region: Region) -> int:
    return math.prod(map(len, region))


def box_of(region: Region) -> Box:
    """The smallest box that holds a non-empty region."""
    return tuple(slice(indices.first, indices.last + 1) for indices in region)


def region_of(box: Box) -> Region:
    return tuple(Stride(part.start, part.stop) for part in box)


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def crop(values: NDArray[Any], box: Box) -> NDArray[Any]:
    """`values[box]`, as a view even when it has no axes."""
    index: tuple[slice | EllipsisType, ...] = (*box, ...)
    return values[index]


def merged(a: Region, b: Region) -> Region | None:
    """One region that holds both, where it is less work than the two apart."""
    if any(i.last < j.first or j.last < i.first for i, j in zip(a, b)):
        return None
    if not all(map(is_contiguous, a + b)):
        return a if holds(a, b) else b if holds(b, a) else None
    both = tuple(Stride(min(i.first, j.first), max(i.last, j.last) + 1) for i, j in zip(a, b))
    return both if size_of(both) < size_of(a) + size_of(b) else None


def overlap(a: Region, b: Region) -> Region:
    """What two boxes have in common."""
    return tuple(Stride(max(i.first, j.first), min(i.last, j.last) + 1) for i, j in zip(a, b))


def holds(outer: Region, inner: Region) -> bool:
    """Whether all of a non-empty region lies in another."""
    for mine, theirs in zip(outer, inner):
        if theirs.first < mine.first or theirs.last > mine.last or len(theirs) > len(mine):
            return False
        if mine != theirs and not is_contiguous(mine):
            wanted = theirs.to_array()
            if (mine.rank(wanted + 1) == mine.rank(wanted)).any():
                return False
    return True


def places_in(outer: Region, inner: Region) -> list[slice | IntArray]:
    """An index for `select`, where `outer` holds `inner`."""
    return [
        slice(None)
        if o == i
        else (i.shifted(-o.first) if is_contiguous(o) else listed(o.rank(i.to_array()))).as_index()
        for o, i in zip(outer, inner)
    ]


def halves(region: Region, axis: int | None = None) -> list[tuple[Region, Box]]:
    """Two halves, each with its place in the whole. By default the longest axis is cut."""
    if axis is None:
        axis = max(range(len(region)), key=lambda i: len(region[i]))
    length = len(region[axis])
    return [
        (
            (*region[:axis], region[axis].part(start, stop), *region[axis + 1 :]),
            (*(slice(None),) * axis, slice(start, stop)),
        )
        for start, stop in ((0, length // 2), (length // 2, length))
    ]


def select(values: NDArray[Any], index: Sequence[slice | IntArray]) -> NDArray[Any]:
    """Outer indexing: a view if `index` holds only slices, else a copy."""
    values = crop(values, tuple(i if isinstance(i, slice) else slice(None) for i in index))
    for axis, positions in enumerate(index):
        if not isinstance(positions, slice):
            values = values.take(positions, axis=axis)
    return values


def slab_shape(shape: Shape, size: int) -> Shape:
    """A block of at most `size` values that is contiguous in C order and splits `shape` evenly."""
    block = []
    for length in reversed(shape):
        block.append(even_edge(length, size))
        size = size // block[-1] if block[-1] >= length else 1
    return tuple(reversed(block))


def enclosing_slab(first: int, last: int, shape: Shape) -> Region:
    """The smallest box that is contiguous in C order and holds two flat positions.

    >>> box_of(enclosing_slab(5, 9, (3, 4)))
    (slice(1, 3, None), slice(0, 4, None))
    """
    box, step = [], math.prod(shape)
    for length in shape:
        step //= length
        box.append(Stride(first // step, last // step + 1))
        first, last = (first % step, last % step) if len(box[-1]) == 1 else (0, step - 1)
    return tuple(box)


def grown(edges: Shape, shape: Shape, is_enough: Callable[[Shape], bool]) -> Shape:
    """`edges`, with the shortest doubled again and again, until they are enough or are `shape`."""
    while edges != shape and not is_enough(edges):
        axis = min(
            (i for i in range(len(shape))[::-1] if edges[i] < shape[i]), key=edges.__getitem__
        )
        edges = (*edges[:axis], min(2 * edges[axis], shape[axis]), *edges[axis + 1 :])
    return edges


def even_edge(length: int, longest: int) -> int:
    """The edge, at most `longest`, that cuts `length` into the fewest and most equal parts."""
    length = max(length, 1)
    return -(-length // -(-length // max(longest, 1)))


def tiles(shape: Shape, tile_shape: Shape) -> Iterator[Box]:
    """Boxes of `tile_shape` that cover `shape` in C order, cut short at the far edges."""
    return itertools.product(
        *(
            [slice(start, min(start + edge, length)) for start in range(0, length, edge)]
            for length, edge in zip(shape, tile_shape)
        )
    )


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


Bounds = tuple[tuple[int, int], ...]


def bounds_of(region: Region) -> Bounds:
    """The box that holds a non-empty region, as plain numbers that can be hashed and stored."""
    return tuple((indices.first, indices.last + 1) for indices in region)


def region_in(bounds: Bounds) -> Region:
    return tuple(Stride(*pair) for pair in bounds)


def enclosing(regions: Sequence[Region]) -> Region:
    """The smallest region that holds all of these."""
    return tuple(union(list(parts)) for parts in zip(*regions))
