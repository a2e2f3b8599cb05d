"""Running sums across rows, where NumPy's own loop goes down one column after another."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import NDArray

from slabwise.kernels.cpu import jit


def _add_rows(values: Any) -> None:
    for block in range(values.shape[0]):
        for number in range(1, values.shape[1]):
            earlier, row = values[block, number - 1], values[block, number]
            for i in range(len(row)):
                row[i] += earlier[i]


def add_up(values: NDArray[Any], axis: int) -> None:
    """Replaces contiguous integers by their running sums, which wrap around as NumPy's do."""
    shape = math.prod(values.shape[:axis]), values.shape[axis], -1
    jit.on_arrays(_add_rows, [], [values.reshape(shape).view(f"u{values.itemsize}")])
