"""Fast sums and counts of small integers and booleans, which NumPy first copies to a wider type."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled

_NARROW_RUN = 2**15
"""So many 16-bit values cannot overflow 32 bits, and narrow sums fill vector registers better."""


def _sum_rows(values: Any, out: Any) -> None:
    for i in range(values.shape[0]):
        row, total = values[i], 0
        for start in range(0, row.shape[0], _NARROW_RUN):
            run, subtotal = row[start : start + _NARROW_RUN], np.int32(0)
            for k in range(run.shape[0]):
                subtotal = np.int32(subtotal + np.int32(run[k]))
            total += int(subtotal)
        out[i] = total


def can_sum(values: NDArray[Any], axes: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether each sum is over one contiguous run of narrow integers."""
    is_narrow = values.dtype.kind in "biu" and values.itemsize <= 2
    are_last = bool(axes) and axes == tuple(range(values.ndim - len(axes), values.ndim))
    is_wide = dtype.kind in "iu" and dtype.itemsize == 8
    return is_narrow and is_wide and are_last and values.flags.c_contiguous


def sum_block(values: NDArray[Any], axes: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`values.sum(axes, dtype, keepdims=True)`, for arguments that `can_sum` accepts."""
    kept = values.shape[: axes[0]]
    rows = (values.view(np.uint8) if values.dtype == bool else values).reshape(math.prod(kept), -1)
    out = np.empty(len(rows), np.int64)
    compiled(_sum_rows, (rows.dtype.name, 2, "C", False), ("int64", 1, "C", True))(rows, out)
    return out.view(dtype).reshape(kept + (1,) * len(axes))


def _count(codes: Any, counts: Any) -> None:
    for k in range(codes.shape[0]):
        counts[codes[k]] += 1


def count_codes(codes: NDArray[Any]) -> NDArray[np.int64]:
    """How often each value of a contiguous uint8 or uint16 array occurs."""
    counts = np.zeros(1 << (8 * codes.itemsize), np.int64)
    compiled(_count, (codes.dtype.name, 1, "C", False), ("int64", 1, "C", True))(codes, counts)
    return counts
