"""Finds connected components from runs, which are stretches of foreground along the last axis."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import nonzero_bits
from slabwise.runtime.buffers import contiguous

Ints = NDArray[np.int32]

_INTS, _NEW_INTS = ("int32", 1, "C", False), ("int32", 1, "C", True)
_BITS, _LONGS = ("uint64", 1, "C", False), ("int64", 1, "C", False)
_TABLE = ("int64", 2, "C", False)
_NEW_LONGS = ("int64", 1, "C", True)
_PARENTS = ("uint32", 1, "C", True)
_DE_BRUIJN = 0x03F79D71B4CB0A89
_BIT_NUMBERS = np.argsort([(_DE_BRUIJN << bit) % 2**64 >> 58 for bit in range(64)]).astype(np.int32)
_EVERY_OTHER_BIT, _EVERY_OTHER_PAIR, _EVERY_OTHER_NIBBLE, _EVERY_BYTE = (
    np.uint64(byte * 0x0101010101010101) for byte in (0x55, 0x33, 0x0F, 0x01)
)
NO_VALUES = np.empty(0, np.uint64)


class Runs(NamedTuple):
    """A block's foreground as runs, in C order.

    Run `n` covers the columns `firsts[n]` to `lasts[n]`, both included. Row `i` has the runs from
    `starts[i]` up to `starts[i + 1]`.
    """

    starts: Ints
    firsts: Ints
    lasts: Ints
    values: NDArray[np.uint64]
    """Each run's value, as bits. It is empty if all foreground counts as one value."""


def _pack(flags: Any, words: Any) -> None:
    length = flags.shape[1]
    for row in range(len(flags)):
        start = np.int64(flags.ctypes.data) + row * length
        for column in range(length >> 6):
            words[row, column] = nonzero_bits(start + 64 * column)
        rest, word = length & 63, np.uint64(0)
        if rest and (len(flags) - row) * length >= length - rest + 64:
            word = (
                nonzero_bits(start + length - rest) << np.uint64(64 - rest) >> np.uint64(64 - rest)
            )
        else:
            for bit in range(rest):
                word |= np.uint64(flags[row, length - rest + bit] != 0) << np.uint64(bit)
        words[row, length >> 6] = word


def _packed(flags: NDArray[Any]) -> NDArray[np.uint64]:
    """A bit per byte, with each row in whole words and at least one bit to spare."""
    rows = contiguous(flags).view(np.uint8).reshape(-1, flags.shape[-1])
    words = np.empty((len(rows), rows.shape[1] // 64 + 1), np.uint64)
    compiled(_pack, ("uint8", 2, "C", False), ("uint64", 2, "C", True))(rows, words)
    return words


def _bit_number(word: Any) -> Any:
    """Of the lowest bit that is set."""
    lowest = word & (~word + np.uint64(1))
    return _BIT_NUMBERS[lowest * np.uint64(_DE_BRUIJN) >> np.uint64(58)]


def _bit_count(word: Any) -> Any:
    """Adds up pairs, nibbles and bytes. A loop over the bits would end at an unforeseen time."""
    word -= word >> np.uint64(1) & _EVERY_OTHER_BIT
    word = (word & _EVERY_OTHER_PAIR) + (word >> np.uint64(2) & _EVERY_OTHER_PAIR)
    word = (word + (word >> np.uint64(4))) & _EVERY_OTHER_NIBBLE
    return np.int64(word * _EVERY_BYTE >> np.uint64(56))


def _list_runs(
    inside: Any, same: Any, is_joined: bool, starts: Any, firsts: Any, lasts: Any
) -> int:
    """Returns the number of runs. If `firsts` is empty, it only counts them."""
    one, begun, ended = np.uint64(1), 0, 0
    for row in range(inside.shape[0]):
        starts[row], carry = begun, np.uint64(0)
        for column in range(inside.shape[1]):
            word = inside[row, column]
            before, carry = word << one | carry, word >> np.uint64(63)
            # A bit for each value that goes on from the one before it.
            follows = word & before if is_joined else np.uint64(0)
            if len(same):
                follows &= same[row, column]
            begins, stops = word ^ follows, before ^ follows
            if not len(firsts):
                begun += _bit_count(begins)
                continue
            while begins:
                firsts[begun] = 64 * column + _bit_number(begins)
                begins, begun = begins & (begins - one), begun + 1
            while stops:
                lasts[ended] = 64 * column + _bit_number(stops) - 1
                stops, ended = stops & (stops - one), ended + 1
    starts[inside.shape[0]] = begun
    return begun


def find_runs(values: NDArray[Any], by_value: bool, is_joined: bool = True) -> Runs:
    """The runs of non-zero values.

    With `by_value`, a run also ends where the value changes. Without `is_joined`, each voxel is a
    run of its own.
    """
    inside = _packed(values if values.dtype.kind in "biu" and values.itemsize == 1 else values != 0)
    same = inside[:0]
    if by_value and is_joined:
        is_same = np.zeros(values.shape, bool)
        np.equal(values[..., 1:], values[..., :-1], out=is_same[..., 1:])
        same = _packed(is_same)
    words = ("uint64", 2, "C", False)
    kernel = compiled(_list_runs, words, words, "bool", _NEW_INTS, _NEW_INTS, _NEW_INTS)
    starts = np.empty(len(inside) + 1, np.int32)
    count = kernel(inside, same, is_joined, starts, starts[:0], starts[:0])
    # A ragged store would copy two views of one array.
    firsts, lasts = np.empty(count, np.int32), np.empty(count, np.int32)
    if count:
        kernel(inside, same, is_joined, starts, firsts, lasts)
    if not by_value:
        return Runs(starts, firsts, lasts, NO_VALUES)
    rows = np.repeat(np.arange(len(inside)), np.diff(starts))
    found = values.reshape(-1, values.shape[-1])[rows, firsts]
    bits = (
        found.astype(float).view(np.uint64) if found.dtype.kind == "f" else found.astype(np.uint64)
    )
    return Runs(starts, firsts, lasts, bits)


def _connect(
    starts: Any,
    firsts: Any,
    lasts: Any,
    values: Any,
    shape: Any,
    offsets: Any,
    labels: Any,
    begun: Any,
    position: Any,
) -> None:
    rank, by_value = len(shape), len(values) > 0
    for row in range(len(starts) - 1):
        begin, end = np.uint32(starts[row]), np.uint32(starts[row + 1])
        for i in range(begin, end):
            labels[i] = i
        for offset in offsets if begin < end else offsets[:0]:
            other, least, greatest = 0, offset[rank], offset[rank + 1]
            for axis in range(rank):
                at = position[axis] + offset[axis]
                other = other * shape[axis] + at if other >= 0 and 0 <= at < shape[axis] else -1
            if other < 0:
                continue
            j, stop = np.uint32(starts[other]), np.uint32(starts[other + 1])
            for i in range(begin, end):
                low, high = firsts[i] + least, lasts[i] + greatest
                while j < stop and lasts[j] < low:
                    j = np.uint32(j + 1)
                k = j
                while k < stop and firsts[k] <= high:
                    if not by_value or values[i] == values[k]:
                        a, b = np.uint32(labels[i]), np.uint32(labels[k])
                        while labels[a] != a:
                            a = np.uint32(labels[a])
                        while labels[b] != b:
                            labels[b] = labels[np.uint32(labels[b])]
                            b = np.uint32(labels[b])
                        # The earlier run is the root, so a root is its component's first run.
                        labels[a] = labels[b] = labels[i] = labels[k] = min(a, b)
                    k = np.uint32(k + 1)
        for axis in range(rank - 1, -1, -1):
            position[axis] += 1
            if position[axis] < shape[axis]:
                break
            position[axis] = 0
    count = 0
    for row in range(len(starts) - 1):
        begun[row] = count
        for i in range(np.uint32(starts[row]), np.uint32(starts[row + 1])):
            if labels[i] == i:
                labels[i] = count
                count += 1
            else:
                labels[i] = labels[np.uint32(labels[i])]
    begun[len(starts) - 1] = count


def connect(
    runs: Runs, row_shape: tuple[int, ...], offsets: NDArray[np.int64]
) -> tuple[Ints, Ints]:
    """Each run's component, numbered from 0 in C order, and how many begin before each row.

    Each row of `offsets` is the step to an earlier neighbouring row. Its last two entries are the
    least and the greatest step along that row to a neighbour: -1 and 1 if diagonals touch.
    """
    labels, begun = np.empty_like(runs.firsts), np.empty_like(runs.starts)
    kernel = compiled(
        _connect, _INTS, _INTS, _INTS, _BITS, _LONGS, _TABLE, _NEW_INTS, _NEW_INTS, _NEW_LONGS
    )
    shape = np.array(row_shape, np.int64)
    kernel(*runs, shape, offsets, labels, begun, np.zeros_like(shape))
    return labels, begun


def _touching(
    starts: Any, firsts: Any, lasts: Any, values: Any, labels: Any,
    their_starts: Any, their_firsts: Any, their_lasts: Any, their_values: Any, their_labels: Any,
    rows: Any, shift: int, least: int, greatest: int, out: Any,
) -> int:  # fmt: skip
    n, by_value = 0, len(values) > 0
    for pair in range(rows.shape[1]):
        j, stop = their_starts[rows[1, pair]], their_starts[rows[1, pair] + 1]
        for i in range(starts[rows[0, pair]], starts[rows[0, pair] + 1]):
            while j < stop and their_lasts[j] + shift < firsts[i] + least:
                j += 1
            k = j
            while k < stop and their_firsts[k] + shift <= lasts[i] + greatest:
                is_new = n == 0 or out[0, n - 1] != labels[i] or out[1, n - 1] != their_labels[k]
                if is_new and (not by_value or values[i] == their_values[k]):
                    out[0, n], out[1, n] = labels[i], their_labels[k]
                    n += 1
                k += 1
    return n


def touching(
    mine: tuple[Runs, Ints],
    theirs: tuple[Runs, Ints],
    rows: NDArray[np.int64],
    shift: int,
    reach: tuple[int, int],
) -> Ints:
    """The pairs of labels whose runs touch across two blocks, as an array with two rows.

    `rows` pairs rows of the first block with rows of the second, whose columns start `shift`
    further along. `reach` is the least and the greatest step along a row to a neighbour.
    """
    counts = sum(
        int((r.starts[i + 1] - r.starts[i]).sum()) for (r, _), i in zip((mine, theirs), rows)
    )
    # Overlapping pairs are fewer than the runs, and each run can reach two more.
    out = np.empty((2, 3 * counts), np.int32)
    side = (_INTS, _INTS, _INTS, _BITS, _INTS)
    kernel = compiled(_touching, *side, *side, _TABLE, *["int64"] * 3, ("int32", 2, "C", True))
    return out[:, : kernel(*mine[0], mine[1], *theirs[0], theirs[1], rows, shift, *reach, out)]


def _unite(parents: Any, pairs: Any) -> None:
    for n in range(pairs.shape[1]):
        a, b = pairs[0, n], pairs[1, n]
        while parents[a]:
            above = parents[a] - 1
            parents[a] = parents[above] or parents[a]
            a = above
        while parents[b]:
            above = parents[b] - 1
            parents[b] = parents[above] or parents[b]
            b = above
        if a != b:
            parents[max(a, b)] = min(a, b) + 1


def unite(parents: NDArray[np.uint32], pairs: NDArray[np.int64]) -> None:
    """Merges the sets of each pair in a union-find table.

    An entry of `parents` is 0 for a root, and otherwise 1 plus a smaller member of the same set.
    """
    compiled(_unite, _PARENTS, _TABLE)(parents, pairs)


def _number(parents: Any, start: int, stop: int, count: int) -> int:
    for i in range(start, stop):
        if parents[i]:
            parents[i] = parents[parents[i] - 1]
        else:
            count += 1
            parents[i] = count
    return count


def number(parents: NDArray[np.uint32], start: int, stop: int, count: int) -> int:
    """Replaces each entry by its set's number, going on from `count`, and returns the last."""
    return int(compiled(_number, _PARENTS, "int64", "int64", "int64")(parents, start, stop, count))


def _paint(
    starts: Any,
    firsts: Any,
    lasts: Any,
    labels: Any,
    rows: Any,
    low: int,
    size: int,
    out: Any,
    places: Any,
    clears: bool,
) -> None:
    for n in range(len(rows)):
        line = out[places[n] : places[n] + size]
        for x in range(size if clears else 0):
            line[x] = 0
        for i in range(np.uint32(starts[rows[n]]), np.uint32(starts[rows[n] + 1])):
            label = labels[i]
            for x in range(
                np.uint32(max(firsts[i] - low, 0)), np.uint32(min(max(lasts[i] + 1 - low, 0), size))
            ):
                line[x] = label


def paint(
    runs: Runs,
    labels: Ints,
    rows: NDArray[np.int64],
    low: int,
    size: int,
    out: Ints,
    places: NDArray[np.int64],
    clears: bool,
) -> None:
    """Draws `size` positions of each of `rows`, from `low` on, at `places` in `out`."""
    kernel = compiled(_paint, *[_INTS] * 4, _LONGS, "int64", "int64", _NEW_INTS, _LONGS, "bool")
    kernel(*runs[:3], labels, rows, low, size, out, places, clears)
