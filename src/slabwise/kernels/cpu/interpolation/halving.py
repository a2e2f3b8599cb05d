"""The means of blocks of two by two pixels, which nearly every level of a pyramid is made of."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu import jit


def _halve(values: Any, parities: Any, ties: Any, sizes: Any, means: Any, out: Any) -> None:
    """First takes the mean at every column, since only that loop can use vectors."""
    samples = np.uint64(sizes[3])
    count = np.uint64(out.shape[2]) // samples
    one, two = np.uint64(1), np.uint64(2)
    for plane in range(out.shape[0]):
        for y in range(out.shape[1]):
            upper, lower, flat = values[plane, 2 * y], values[plane, 2 * y + 1], out[plane, y]
            tie = ties[(parities[plane] + y) & 1]
            upper_right, lower_right = upper[samples:], lower[samples:]
            for i in range(np.uint64(len(upper_right))):
                total = np.uint32(upper[i]) + np.uint32(lower[i]) + np.uint32(tie[i])
                means[i] = np.uint32(total + upper_right[i] + lower_right[i]) >> np.uint32(2)
            if samples == 3:
                for x in range(count):
                    to = np.uint64(3) * x
                    at = two * to
                    flat[to], flat[to + one], flat[to + two] = (
                        means[at],
                        means[at + one],
                        means[at + two],
                    )
            else:
                for sample in range(samples):
                    for x in range(count):
                        flat[x * samples + sample] = means[two * x * samples + sample]


@functools.lru_cache(8)
def _ties(columns: int, samples: int) -> Any:
    """What is added before dividing by four, in even rows and in odd ones."""
    row, column, sample = np.indices((2, columns, samples))
    return (1 + (row + column // 2 + sample) % 2).astype(np.uint8).reshape(2, -1)


def halved(values: NDArray[Any], parities: NDArray[np.uint8]) -> NDArray[Any]:
    """The rounded mean of each block of two rows and two columns.

    `values` are unsigned, with the axes plane, row, column and sample. A mean that ends in .5 is
    rounded up where its row, column and sample and the plane's parity add up to an odd number.
    """
    planes, rows, columns, samples = values.shape
    out = np.empty((planes, rows // 2, columns // 2, samples), values.dtype)
    flat = np.ascontiguousarray(values).reshape(planes, rows, -1)
    given = flat, parities, _ties(columns, samples), np.array(values.shape)
    jit.on_arrays(_halve, given, [np.empty_like(flat[0, 0]), out.reshape(planes, rows // 2, -1)])
    return out
