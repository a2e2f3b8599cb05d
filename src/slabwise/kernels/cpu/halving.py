"""The means of blocks of two by two pixels, which nearly every level of a pyramid is made of."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu import jit


def _halve(values: Any, parities: Any, out: Any) -> None:
    samples = np.uint64(out.shape[3])
    one, two = np.uint64(1), np.uint64(2)
    for plane in range(out.shape[0]):
        for y in range(out.shape[1]):
            upper, lower, row = values[plane, 2 * y], values[plane, 2 * y + 1], out[plane, y]
            parity = np.uint64(parities[plane]) + np.uint64(y)
            for sample in range(samples):
                for x in range(np.uint64(out.shape[2])):
                    left = two * x
                    total = np.uint64(upper[left, sample]) + np.uint64(upper[left + one, sample])
                    total += np.uint64(lower[left, sample]) + np.uint64(lower[left + one, sample])
                    row[x, sample] = (total + one + ((parity + sample + x) & one)) >> two


def halved(values: NDArray[Any], parities: NDArray[np.uint8]) -> NDArray[Any]:
    """`values` are unsigned, with the axes plane, row, column and sample.

    A tie goes up where the sum of the three last indices and of the plane's parity is odd.
    """
    planes, rows, columns, samples = values.shape
    out = np.empty((planes, rows // 2, columns // 2, samples), values.dtype)
    jit.on_arrays(_halve, [np.ascontiguousarray(values), parities], [out])
    return out
