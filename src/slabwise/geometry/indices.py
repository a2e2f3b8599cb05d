"""Strictly increasing positions along one axis.

Every request that travels through an expression is one `Indices` per axis. Because they are
sorted and unique, the part that falls into a chunk is a contiguous stretch, which `rank` finds
without listing the rest.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]


class Indices(ABC):
    """An immutable, strictly increasing sequence of integers."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def at(self, position: int) -> int:
        """The value at a non-negative position."""

    @abstractmethod
    def part(self, start: int, stop: int) -> Indices:
        """The values at positions `start` to `stop`."""

    @abstractmethod
    def pick(self, positions: Indices) -> Indices:
        """The values at the given positions."""

    @abstractmethod
    def rank(self, values: IntArray) -> IntArray:
        """For each value, how many of ours are smaller."""

    @abstractmethod
    def shifted(self, offset: int) -> Indices:
        """Every value plus `offset`."""

    @abstractmethod
    def to_array(self) -> IntArray: ...

    def scaled(self, factor: int, offset: int) -> Indices:
        """Every value times `factor`, plus `offset`; in reverse order if `factor` is negative."""
        return listed(self.to_array()[:: 1 if factor > 0 else -1] * factor + offset)

    def count_below(self, value: int) -> int:
        return int(self.rank(np.array([value]))[0])

    def as_index(self) -> slice | IntArray:
        """What NumPy needs to select these positions."""
        return self.to_array()

    def as_list(self) -> list[int]:
        return list(self.to_array().tolist())

    @property
    def first(self) -> int:
        return self.at(0)

    @property
    def last(self) -> int:
        return self.at(len(self) - 1)


class Stride(Indices):
    """Evenly spaced values, which cost the same however many there are."""

    __slots__ = ("values",)

    def __init__(self, start: int, stop: int, step: int = 1) -> None:
        values = range(start, stop, step)
        # A lone value has no step; giving it step 1 lets it count as contiguous.
        self.values = values if len(values) > 1 else range(start, start + len(values))

    def __len__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stride) and self.values == other.values

    def __hash__(self) -> int:
        return hash(self.values)

    def __repr__(self) -> str:
        return f"Stride({self.values.start}, {self.values.stop}, {self.step})"

    @property
    def step(self) -> int:
        return self.values.step

    def at(self, position: int) -> int:
        return self.values[position]

    def part(self, start: int, stop: int) -> Stride:
        values = self.values[start:stop]
        return Stride(values.start, values.stop, values.step)

    def pick(self, positions: Indices) -> Indices:
        if isinstance(positions, Stride):
            values = self.values[positions.as_index()]
            return Stride(values.start, values.stop, values.step)
        if self.step == 1:
            return positions.shifted(self.values.start)
        return positions.scaled(self.step, self.values.start)

    def rank(self, values: IntArray) -> IntArray:
        below = -((self.values.start - values) // self.step)
        return np.minimum(np.maximum(below, 0), len(self))

    def count_below(self, value: int) -> int:
        values = self.values
        return min(max(-((values.start - value) // values.step), 0), len(values))

    def shifted(self, offset: int) -> Stride:
        return Stride(self.values.start + offset, self.values.stop + offset, self.step)

    def to_array(self) -> IntArray:
        return np.arange(len(self), dtype=np.int64) * self.step + self.values.start

    def as_list(self) -> list[int]:
        return list(self.values)

    def as_index(self) -> slice:
        values = self.values
        return slice(values.start, values.stop, values.step) if values else slice(0, 0, 1)


class Listed(Indices):
    """Values held one by one. Make them with `listed`, which spots even spacing."""

    __slots__ = ("values",)

    def __init__(self, values: IntArray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listed) and np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return hash((len(self), self.first, self.last))

    def at(self, position: int) -> int:
        return int(self.values[position])

    def part(self, start: int, stop: int) -> Indices:
        return listed(self.values[start:stop])

    def pick(self, positions: Indices) -> Indices:
        return listed(self.values[positions.as_index()])

    def rank(self, values: IntArray) -> IntArray:
        return np.searchsorted(self.values, values).astype(np.int64, copy=False)

    def shifted(self, offset: int) -> Listed:
        return Listed(self.values + offset) if offset else self

    def to_array(self) -> IntArray:
        return self.values


EMPTY = Stride(0, 0)


def listed(values: IntArray) -> Indices:
    """Strictly increasing `values` in their cheapest form."""
    if not len(values):
        return EMPTY
    first, last = int(values[0]), int(values[-1])
    step = int(values[1]) - first if len(values) > 1 else 1
    if last - first == step * (len(values) - 1) and (step == 1 or (np.diff(values) == step).all()):
        return Stride(first, last + 1, step)
    return Listed(values)


def is_contiguous(indices: Indices) -> bool:
    return isinstance(indices, Stride) and indices.step == 1


def distinct(ascending: IntArray) -> IntArray:
    """The distinct values of a sorted array."""
    return ascending[np.flatnonzero(np.diff(ascending, prepend=ascending[:1] - 1))]


def ranges(starts: IntArray | int, counts: IntArray) -> IntArray:
    """`range(start, start + count)` for each pair, end to end.

    >>> ranges([10, 20], np.array([2, 3]))
    array([10, 11, 20, 21, 22])
    """
    return np.asarray(
        np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
    )


def windows_from(starts: IntArray, width: int) -> IntArray:
    """The distinct positions in windows that begin at the ascending `starts`."""
    return ranges(starts, np.minimum(np.diff(starts, append=starts[-1] + width), width))


def union(parts: list[Indices]) -> Indices:
    if all(part == parts[0] for part in parts[1:]):
        return parts[0]
    if all(len(part) and is_contiguous(part) for part in parts):
        first, last = min(part.first for part in parts), max(part.last for part in parts)
        # Long stretches that overlap or touch are joined without listing their positions.
        if max(part.first for part in parts) <= min(part.last for part in parts) + 1:
            return Stride(first, last + 1)
    return listed(distinct(np.sort(np.concatenate([part.to_array() for part in parts]))))
