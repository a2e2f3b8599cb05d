"""Positions held as a bit mask with counts per block.

Twenty million rows take 2.8 MB, and any stretch of the selected ones is found without looking at
the others. Work on whole masks goes piece by piece, so no long list of positions is ever made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import (
    EMPTY,
    Indices,
    IntArray,
    Stride,
    distinct,
    is_contiguous,
    listed,
)
from slabwise.geometry.tuning import tuning

Bits = NDArray[np.uint8]
"""Packed with the first position in the lowest bit."""

BLOCK = 512
_WORDS = BLOCK // 64
_BITS_PER_LISTED = 64
_BLOCKS_AT_ONCE = 2**10


class Masked(Indices):
    """The set bits numbered `start` to `stop`, each plus `offset`."""

    __slots__ = ("_before", "_bits", "_offset", "_start", "_stop")

    def __init__(self, bits: Bits, before: IntArray, start: int, stop: int, offset: int) -> None:
        self._bits, self._before = bits, before
        self._start, self._stop, self._offset = start, stop, offset

    def __len__(self) -> int:
        return self._stop - self._start

    def _identity(self) -> tuple[int, ...]:
        return id(self._bits), self._start, self._stop, self._offset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Masked) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def at(self, position: int) -> int:
        return int(self._select(np.array([position]))[0])

    def _select(self, positions: IntArray) -> IntArray:
        """The values at ascending positions, found by unpacking only the blocks that hold them."""
        numbers = positions + self._start
        blocks = np.searchsorted(self._before, numbers, "right") - 1
        needed = distinct(blocks)
        values = np.empty(len(numbers), np.int64)
        for i in range(0, len(needed), _BLOCKS_AT_ONCE):
            group = needed[i : i + _BLOCKS_AT_ONCE]
            mine = slice(*np.searchsorted(blocks, [group[0], group[-1] + 1]))
            found = np.flatnonzero(unpacked(self._bits.reshape(-1, BLOCK // 8)[group]))
            counts = self._before[group + 1] - self._before[group]
            skipped = self._before[group + 1] - np.cumsum(counts)
            within = found[numbers[mine] - skipped[np.searchsorted(group, blocks[mine])]]
            values[mine] = group[within // BLOCK] * BLOCK + within % BLOCK
        return values + self._offset

    def part(self, start: int, stop: int) -> Indices:
        start, stop = self._start + start, min(self._start + stop, self._stop)
        if start >= stop:
            return EMPTY
        window = Masked(self._bits, self._before, start, stop, self._offset)
        return window if len(window) > tuning.listed_positions else listed(window.to_array())

    def pick(self, positions: Indices) -> Indices:
        if not len(positions):
            return EMPTY
        if is_contiguous(positions):
            return self.part(positions.first, positions.last + 1)
        return mapped(positions, self._select)

    def rank(self, values: IntArray) -> IntArray:
        places = np.minimum(np.maximum(values - self._offset, 0), 8 * len(self._bits) - 1)
        blocks = places // BLOCK
        words = self._bits.view("<u8").reshape(-1, _WORDS)[blocks]
        kept = (places[:, None] % BLOCK - 64 * np.arange(_WORDS)).clip(0, 64).astype(np.uint64)
        # NumPy defines a shift by the full width to give zero.
        within = np.bitwise_count(words << (np.uint64(64) - kept)).sum(axis=1, dtype=np.int64)
        ranks: IntArray = (self._before[blocks] + within - self._start).clip(0, len(self))
        return ranks

    def shifted(self, offset: int) -> Masked:
        return Masked(self._bits, self._before, self._start, self._stop, self._offset + offset)

    def scaled(self, factor: int, offset: int) -> Indices:
        return mapped(self, lambda values: values * factor + offset)

    def to_array(self) -> IntArray:
        first = int(self._before.searchsorted(self._start, "right")) - 1
        last = int(self._before.searchsorted(self._stop))
        if (last - first) * BLOCK > _BITS_PER_LISTED * len(self) + 2 * BLOCK:
            return self._select(np.arange(len(self)))
        found = np.flatnonzero(unpacked(self._bits[first * BLOCK // 8 : last * BLOCK // 8]))
        found += first * BLOCK + self._offset
        return found[self._start - self._before[first] :][: len(self)].astype(np.int64, copy=False)

    def flags(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each of `range(start, stop)`, whether it is one of our values."""
        flags = np.zeros(stop - start, bool)
        low, high = max(start, self.first), min(stop, self.last + 1)
        if low < high:
            first, last = low - self._offset, high - self._offset
            found = unpacked(self._bits[first // 8 : -(-last // 8)])
            flags[low - start : high - start] = found[first % 8 :][: high - low]
        return flags


def unpacked(bits: Bits) -> NDArray[np.bool_]:
    return np.unpackbits(bits.reshape(-1), bitorder="little").view(bool)


def blank_bits(length: int) -> Bits:
    """Room for `length` positions, in whole blocks, and ending in a bit that is never set."""
    return np.zeros((length // BLOCK + 1) * (BLOCK // 8), np.uint8)


def set_flags(bits: Bits, start: int, flags: NDArray[Any]) -> None:
    """Sets the bits from `start` on where `flags`, taken in C order, is true."""
    flags = flags.reshape(-1)
    if start % 8:
        flags = np.concatenate([np.zeros(start % 8, bool), flags])
    packed = np.packbits(flags, bitorder="little")
    bits[start // 8 :][: len(packed)] |= packed


def from_bits(bits: Bits, offset: int = 0) -> Indices:
    """The positions of the set bits, in whichever form is smallest. Keeps `bits`."""
    # The eight counts of a block are the bytes of one word, which is summed in three steps.
    counts = np.bitwise_count(bits.view("<u8")).view(np.uint64)
    low = np.uint64(0x00FF00FF00FF00FF)
    pairs = (counts & low) + ((counts >> np.uint64(8)) & low)
    before = np.zeros(len(pairs) + 1, np.int64)
    np.cumsum(
        (pairs * np.uint64(0x0001000100010001) >> np.uint64(48)).view(np.int64), out=before[1:]
    )
    total = int(before[-1])
    if not total:
        return EMPTY
    masked = Masked(bits, before, 0, total, offset)
    if masked.last - masked.first + 1 == total:
        return Stride(masked.first, masked.last + 1)
    if total <= max(tuning.listed_positions, 8 * len(bits) // _BITS_PER_LISTED):
        return listed(masked.to_array())
    return masked


def from_mask(mask: NDArray[np.bool_]) -> Indices:
    """The flat positions at which `mask` is true."""
    bits = blank_bits(mask.size)
    set_flags(bits, 0, mask)
    return from_bits(bits)


def pieces(indices: Indices) -> Iterator[IntArray]:
    for start in range(0, len(indices), tuning.listed_positions):
        yield indices.part(start, start + tuning.listed_positions).to_array()


def mapped(indices: Indices, function: Callable[[IntArray], IntArray]) -> Indices:
    """The set of `function`'s values on non-empty `indices`. It must be strictly monotonic."""
    low, high = sorted(function(np.array([i]))[0] for i in (indices.first, indices.last))
    results: Iterable[IntArray] = map(function, pieces(indices))
    if len(indices) <= max(tuning.listed_positions, (high - low) // _BITS_PER_LISTED):
        values = np.concatenate(list(results))
        return listed(values if values[0] == low else values[::-1].copy())
    bits = blank_bits(high - low + 1)
    for values in results:
        places = values - low
        np.add.at(bits, places >> 3, np.uint8(1) << (places & 7).astype(np.uint8))
    return from_bits(bits, int(low))
