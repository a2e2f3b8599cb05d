"""Exact percentiles in bounded memory.

Values are mapped to unsigned keys in the same order. Each pass counts the next digit of the keys
that share their leading digits with a wanted rank, until those are known or few enough to sort.
That is one pass for 8 and 16 bits, two for 32, and at most four for 64; more under a tight budget.
Small frames are simply sorted.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.statistics.accumulators import count_values
from slabwise.array.statistics.counting import fits_counters
from slabwise.array.statistics.frames import Accumulator, Procedure, per_frame, state_room_bytes
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Region, Shape
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Passes
from slabwise.graph.barriers.reduction import reduced_shape
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.gather import in_any_order

_LARGEST_STATE_BYTES = 2**22
_LARGEST_SORTED_BYTES = 2**17
_MANY_FRAMES = 8
"""From this many on, small frames are read whole and sorted together.

Fewer frames are collected piece by piece, since a small frame may come from much of a source.
"""
_DIGIT_BITS = 16
_FILTERS: dict[str, Callable[[Values], Values]] = {
    "nan": lambda values: values == values,
    "nonfinite": np.isfinite,
}


def _to_keys(values: Values) -> Values:
    keys = values.view(f"u{values.itemsize}")
    top = keys.dtype.type(1 << (8 * values.itemsize - 1))
    if values.dtype.kind == "f":
        negative = (values.view(f"i{values.itemsize}") >> (8 * values.itemsize - 1)).view(
            keys.dtype
        )
        return np.asarray(keys ^ (negative | top))
    return keys ^ top if values.dtype.kind == "i" else keys


def _from_keys(keys: Values, dtype: np.dtype[Any]) -> Values:
    top = keys.dtype.type(1 << (8 * dtype.itemsize - 1))
    if dtype.kind == "f":
        return np.where(keys & top, keys ^ top, ~keys).view(dtype)
    return (keys ^ top if dtype.kind == "i" else keys).view(dtype)


class _Percentiles:
    """The procedure for one frame. `skip` is None, or names the values that do not count."""

    def __init__(self, node: Node, size: int, q: Any, skip: str | None, room_bytes: int) -> None:
        self._dtype, self._job_size, self._size, self._q = node.dtype, node.size, size, q
        self._room_bytes = room_bytes
        self._skips = skip is not None
        self.is_small = size * node.dtype.itemsize <= min(room_bytes, _LARGEST_SORTED_BYTES)
        self.result_dtype = np.asarray(np.percentile(np.zeros(1, node.dtype), q)).dtype
        # On most processors, NumPy sorts narrower values without vector instructions.
        self.sorted_dtype = np.dtype(f"{node.dtype.kind}{max(node.dtype.itemsize, 4)}")
        self._is_counted = _FILTERS[skip or "nan"] if node.dtype.kind == "f" else None

    def __call__(self) -> Procedure:
        if self.is_small:
            keys = yield from self._sorted_keys(np.zeros(1, "u1"), 0)
            if self._gives_nan(len(keys)):
                return self._nan()
            found = _from_keys(keys[self._ranks(len(keys))], self._dtype)
            return self._between(found, len(keys))
        if fits_counters(self._dtype):
            values, counts = yield from count_values(self._dtype, self._job_size)
            found = values[np.searchsorted(np.cumsum(counts), self._ranks(self._size), "right")]
            return self._between(found, self._size)
        return (yield from self._by_digits())

    def of_whole_frames(
        self, axes: Shape, region: Region, values: Sequence[Values], run: Run
    ) -> list[tuple[list[Values], Values]]:
        """Where the region's frames lie, and their percentiles. It sorts them all at once."""
        frames = np.moveaxis(values[0], axes, range(-len(axes), 0))
        frames = frames.astype(self.sorted_dtype, order="C").reshape(-1, self._size)
        counts = np.full(len(frames), self._size)
        if self._is_counted and not (is_counted := self._is_counted(frames)).all():
            counts, frames[~is_counted] = is_counted.sum(1), np.nan
        frames.sort()
        found = np.empty((len(frames), *np.shape(self._q)), self.result_dtype)
        for count in np.unique(counts).tolist():
            rows = np.flatnonzero(counts == count)
            if self._gives_nan(count):
                found[rows] = self._nan()
            else:
                neighbours = frames[np.ix_(rows, self._ranks(count))].astype(self._dtype)
                found[rows] = self._between(neighbours, count)
        places = [np.zeros(1, int) if i in axes else p.to_array() for i, p in enumerate(region)]
        return [(places, found.reshape((*map(len, places), *np.shape(self._q))))]

    def _by_digits(self) -> Procedure:
        width = 8 * self._dtype.itemsize
        prefixes, known, count = np.zeros(1, f"u{self._dtype.itemsize}"), 0, 0
        while known < width:
            slots = np.unique(prefixes)
            room_bits = (self._room_bytes // (8 * len(slots))).bit_length() - 1
            bits = max(min(room_bits, _DIGIT_BITS, width - known), 1)
            part = functools.partial(self._count_digits, slots, known, bits)
            counts = yield Accumulator(part, operator.iadd, is_last=bits == width)
            if not known:
                if self._gives_nan(count := int(counts.sum())):
                    return self._nan()
                ranks = self._ranks(count)
                prefixes = np.zeros(len(ranks), prefixes.dtype)
            # Ranks count within all the slots together, which are in order.
            ends = np.cumsum(counts)
            bins = np.searchsorted(ends, ranks, "right")
            prefixes = prefixes << bits | (bins & ((1 << bits) - 1)).astype(prefixes.dtype)
            kept, places = np.unique(bins, return_inverse=True)
            ranks = ranks - ends[bins] + np.cumsum(counts[kept])[places]
            known += bits
            if known < width and counts[kept].sum() * self._dtype.itemsize <= self._room_bytes:
                prefixes = (yield from self._sorted_keys(np.unique(prefixes), known))[ranks]
                break
        return self._between(_from_keys(prefixes, self._dtype), count)

    def _matching(self, slots: Values, known: int, values: Values) -> tuple[Values, Any]:
        """The keys that count and start with one of `slots`, and the number of each one's slot."""
        if self._is_counted and not (is_counted := self._is_counted(values)).all():
            values = values[is_counted]
        keys = _to_keys(values)
        if not known:
            return keys, 0
        leading = keys >> (8 * keys.itemsize - known)
        matches = np.isin(leading, slots, kind="sort")
        return keys[matches], np.searchsorted(slots, leading[matches])

    def _count_digits(self, slots: Values, known: int, bits: int, values: Values) -> Values:
        keys, numbers = self._matching(slots, known, values)
        digits = (keys >> (8 * keys.itemsize - known - bits)).astype(np.intp)
        if known:
            digits = digits & ((1 << bits) - 1) | numbers << bits
        return np.bincount(digits, minlength=len(slots) << bits)

    def _sorted_keys(self, slots: Values, known: int) -> Procedure:
        parts = yield Accumulator(
            lambda values: [self._matching(slots, known, values)[0].copy()],
            operator.iadd,
            not known,
        )
        return np.sort(np.concatenate(parts))

    def _gives_nan(self, count: int) -> bool:
        return not count or (count < self._size and not self._skips)

    def _nan(self) -> Values:
        return np.asarray(np.percentile(np.array([np.nan], self._dtype), self._q))

    def _places(self, count: int) -> Values:
        return np.asarray((count - 1) * np.true_divide(self._q, 100))

    def _ranks(self, count: int) -> IntArray:
        below = np.floor(self._places(count)).astype(np.int64).reshape(-1)
        return np.minimum(np.stack([below, below + 1], -1), count - 1).reshape(-1)

    def _between(self, neighbours: Values, count: int) -> Values:
        """NumPy interpolates between each two neighbours, so that the rounding is its own."""
        places = self._places(count)
        weights = (places - np.floor(places)).reshape(-1)
        # A Python number takes on the values' precision, and an array does not.
        shares = weights.tolist() if type(self._q) in (int, float) else [*map(np.array, weights)]
        found = np.empty((*neighbours.shape[:-1], len(shares)), self.result_dtype)
        for i, share in enumerate(shares):
            found[..., i] = np.quantile(neighbours[..., 2 * i : 2 * i + 2], share, axis=-1)
        return found.reshape(neighbours.shape[:-1] + places.shape)


def check_percentiles(array: Expression, q: Any) -> None:
    if array.dtype.kind not in "iuf" or array.dtype.itemsize > 8:
        raise TypeError(f"percentiles need real numbers of up to 64 bits, not {array.dtype}")
    np.percentile(np.zeros(1, array.dtype), q)


def percentiles_along(
    nodes: Sequence[Node], context: Context, axes: Shape, q: Any, skip: str | None
) -> Passes[Values]:
    """Keeps `axes` with length one, and has the axes of `q` last."""
    (node,) = nodes
    size = math.prod(node.shape[axis] for axis in axes)
    if not size:
        raise ValueError(f"an empty array has no percentiles; the shape is {node.shape}")
    room_bytes = min(state_room_bytes(), _LARGEST_STATE_BYTES)
    start = _Percentiles(node, size, q, skip, room_bytes)
    shape = reduced_shape(node.shape, axes) + np.shape(q)
    if start.is_small and node.size >= _MANY_FRAMES * size:
        unit = tuple(length if axis in axes else 1 for axis, length in enumerate(node.shape))
        limits = Constraints(unit, bytes_per_value=start.sorted_dtype.itemsize + 2 + 64 // size)
        sort = functools.partial(start.of_whole_frames, axes)
        results = np.empty(shape, start.result_dtype)
        for places, found in (yield Fold(nodes, sort, operator.iadd, constraints=limits)):
            results[np.ix_(*places)] = found
        return results
    counters_bytes = 8 << _DIGIT_BITS if size > 2**14 else 0
    state_bytes = min(room_bytes, max(size * node.dtype.itemsize, counters_bytes))
    results = yield from per_frame(nodes, context, axes, start, state_bytes)
    return np.array(list(results.flat), start.result_dtype).reshape(shape)


def compute_percentiles(node: Node, axes: Shape, q: Any, skip: str | None) -> Values:
    """Runs `percentiles_along` now."""
    passes = functools.partial(percentiles_along, axes=axes, q=q, skip=skip)
    return np.asarray(run_passes(in_any_order([node], axes), passes, "percentiles"))


def frame_axes(array: Expression, per: Any) -> Shape:
    """The axes that a statistic is taken over: all but those that `per` names."""
    kept = () if per is None else array.axis_numbers(per)
    return tuple(axis for axis in range(array.ndim) if axis not in kept)


def whole_percentile(a: Any, q: Any, per: Any, skip: str | None) -> Any:
    array, q = to_expression(a), np.asarray(q) if is_lazy(q) else q
    check_percentiles(array, q)
    values = compute_percentiles(array.node, frame_axes(array, per), q, skip)
    if per is None:
        return values.reshape(np.shape(q))[()]
    return np.moveaxis(values, range(array.ndim), range(-array.ndim, 0))


@explaining_keywords
def percentile(a: Any, q: Any, *, per: Any = None) -> Any:
    """`np.percentile` of the whole array, exactly, computed now in bounded memory.

    With `per="t"` each frame gets its own, in an array that broadcasts against `a`. Several `q`
    give a first axis, as in NumPy. A NaN in the values gives NaN.

    >>> import slabwise as sw
    >>> movie = sw.asarray([[1, 2, 4], [10, 20, 40]], axes="tx")
    >>> sw.percentile(movie, 50), sw.percentile(movie, 50, per="t").tolist()
    (np.float64(7.0), [[2.0], [20.0]])
    """
    return whole_percentile(a, q, per, None)
