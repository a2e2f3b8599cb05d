"""Finds a rank, such as the median, in each window of a flat array, with only minima and maxima.

A network is a fixed list of such steps, so it works on many windows at once in vector registers.
It sorts each column of the window, and merges the columns in pairs by Batcher's odd-even method.
Two things keep it short. Steps that cannot affect the wanted rank are dropped. And a window shares
columns with its neighbours, so a step that differs from another only by a shift is done once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.cpu.filters.windows import Flat
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import use_wide_vectors
from slabwise.kernels.cpu.strides import aligned_empty

_ROW_BYTES = 1536
"""Long enough to hide a step's overhead, and short enough for the rows to stay in the cache."""
_NUMPY_ROW_BYTES = 2**15
_MARGIN_BYTES = 64
MINIMUM, MAXIMUM, BOTH = range(3)
"""The last is a minimum whose next step is the maximum of the same wires."""

Wire = tuple[int, int]
"""A row of values by its number, and how far it is shifted."""


class Network(NamedTuple):
    """The steps that find one rank in a window.

    They work on `rows` rows of scratch space, the first of which hold the window's lines.
    """

    steps: Flat
    """For each: its kind, the row that it writes, and the two wires that it reads."""
    rows: int
    result: Wire
    width: int


class _Builder:
    def __init__(self, lines: int) -> None:
        self._lines = lines
        self.pairs: dict[tuple[Wire, Wire], int] = {}
        """What is compared. The minimum is the row of that number, and the maximum the next."""

    def _ordered(self, a: Wire, b: Wire) -> list[Wire]:
        shift = min(a[1], b[1])
        pair = (a[0], a[1] - shift), (b[0], b[1] - shift)
        low = self.pairs.setdefault(pair, self._lines + 2 * len(self.pairs))
        return [(low, shift), (low + 1, shift)]

    def _merged(self, a: list[Wire], b: list[Wire]) -> list[Wire]:
        if not (a and b):
            return a or b
        if len(a) == len(b) == 1:
            return self._ordered(a[0], b[0])
        even, odd = self._merged(a[::2], b[::2]), self._merged(a[1::2], b[1::2])
        pairs = list(map(self._ordered, odd, even[1:]))
        inner = [wire for pair in pairs for wire in pair]
        return [even[0], *inner, *odd[len(pairs) :], *even[len(pairs) + 1 :]]

    def merged(self, lists: Sequence[list[Wire]]) -> list[Wire]:
        """Merges sorted lists. Halves of equal length are shifted copies, and share their steps."""
        if len(lists) <= 1:
            return lists[0] if lists else []
        half = len(lists) // 2
        return self._merged(self.merged(lists[:half]), self.merged(lists[half:]))


def network(window: tuple[tuple[bool, ...], ...], rank: int) -> Network:
    """Builds the network for a rank. `window` has a flag for each voxel, line by line."""
    builder = _Builder(lines := len(window))
    columns = [
        builder.merged([[(line, shift)] for line, counts in enumerate(column) if counts])
        for shift, column in enumerate(zip(*window))
    ]
    result, pairs = builder.merged(columns)[rank], list(builder.pairs)
    last_use = {result[0]: -1}
    for made in reversed(range(lines, lines + 2 * len(pairs))):
        for used, _ in pairs[(made - lines) // 2] if made in last_use else ():
            last_use.setdefault(used, made)
    places, free, steps = {line: line for line in range(lines)}, list[int](), []
    rows = lines
    for made in sorted(row for row in last_use if row >= lines):
        (a, a_shift), (b, b_shift) = pairs[(made - lines) // 2]
        places[made] = free.pop() if free else rows
        rows = max(rows, places[made] + 1)
        kind = MAXIMUM if (made - lines) % 2 else BOTH if made + 1 in last_use else MINIMUM
        steps.append((kind, places[made], places[a], a_shift, places[b], b_shift))
        free += (places[used] for used in {a, b} if last_use[used] == made)
    table = np.array(steps, np.int64).reshape(-1, 6)
    return Network(table, rows, (places[result[0]], result[1]), len(window[0]))


def _select(
    line: Any, offsets: Any, steps: Any, result: int, length: int, valid: int, stride: int,
    work: Any, out: Any,
) -> None:  # fmt: skip
    use_wide_vectors()
    for start in range(0, len(out), valid):
        for k in range(len(offsets)):
            given, row = line[start + offsets[k] :], work[k * stride :]
            for i in range(min(length, len(given))):
                row[i] = given[i]
        k = 0
        while k < len(steps):
            to = np.uint64(steps[k, 1] * stride)
            a = np.uint64(steps[k, 2] * stride + steps[k, 3])
            b = np.uint64(steps[k, 4] * stride + steps[k, 5])
            if steps[k, 0] == BOTH:
                other, k = np.uint64(steps[k + 1, 1] * stride), k + 1
                for n in range(np.uint64(length)):
                    x, y = work[a + n], work[b + n]
                    work[to + n], work[other + n] = x if x < y else y, x if x > y else y
            elif steps[k, 0] == MAXIMUM:
                for n in range(np.uint64(length)):
                    x, y = work[a + n], work[b + n]
                    work[to + n] = x if x > y else y
            else:
                for n in range(np.uint64(length)):
                    x, y = work[a + n], work[b + n]
                    work[to + n] = x if x < y else y
            k += 1
        found, place = work[result:], out[start : start + valid]
        for i in range(len(place)):
            place[i] = found[i]


def _row_lengths(net: Network, itemsize: int, row_bytes: int) -> tuple[int, int]:
    """How many values a step makes, and how far apart rows lie, so that shifted wires fit."""
    margin = -(-net.width * itemsize // _MARGIN_BYTES) * _MARGIN_BYTES
    length = max(row_bytes, 8 * margin)
    return length // itemsize, (length + margin) // itemsize


def working_bytes(net: Network, itemsize: int) -> int:
    return net.rows * _row_lengths(net, itemsize, _ROW_BYTES)[1] * itemsize


def select(line: Flat, offsets: Flat, net: Network, out: Flat, compiles: bool) -> None:
    """Writes the network's result for each window of `line`, which may hold no NaN, to `out`.

    `offsets` say where the lines of the first window begin.
    """
    # NumPy needs longer rows, and may take as much room for them as the array does.
    row_bytes = _ROW_BYTES if compiles else min(_NUMPY_ROW_BYTES, line.nbytes // net.rows & -64)
    length, stride = _row_lengths(net, line.itemsize, row_bytes)
    work, valid = aligned_empty((net.rows * stride,), line.dtype), length - net.width + 1
    # What lies past the valid part of a row is computed too, and subnormal floats could be slow.
    work[...] = 0
    result = net.result[0] * stride + net.result[1]
    if compiles:
        given, written = ((line.dtype.name, 1, "C", is_written) for is_written in (False, True))
        tables = ("int64", 1, "C", False), ("int64", 2, "C", False)
        kernel = compiled(_select, given, *tables, *["int64"] * 4, written, written)
        kernel(line, offsets, net.steps, result, length, valid, stride, work, out)
        return
    rows = work.reshape(-1, stride)
    steps = [
        (
            np.maximum if kind == MAXIMUM else np.minimum,
            rows[a, i:][:length],
            rows[b, j:][:length],
            to,
        )
        for kind, to, a, i, b, j in net.steps.tolist()
    ]
    for start in range(0, len(out), valid):
        for row, offset in zip(rows, offsets):
            values = line[start + offset :][:length]
            row[: len(values)] = values
        for pick, first, second, to in steps:
            pick(first, second, out=rows[to, :length])
        place = out[start : start + valid]
        place[...] = work[result : result + len(place)]
