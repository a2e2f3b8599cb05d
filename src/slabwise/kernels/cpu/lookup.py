"""Looks values up in a table of 256 or 65,536 entries."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled


def _look_up(table: Any, codes: Any, out: Any) -> None:
    for i in range(codes.shape[0]):
        for j in range(codes.shape[1]):
            code_row, out_row = codes[i, j], out[i, j]
            for k in range(code_row.shape[0]):
                out_row[k] = table[code_row[k]]


def can_look_up(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize in (1, 2, 4, 8)


def look_up(table: NDArray[Any], codes: NDArray[Any], out: NDArray[Any]) -> None:
    """`out[...] = table[codes]`, for unsigned `codes` and a table with an entry for every code."""
    # Moving bits needs no type, which keeps the signatures few and admits float16.
    bits = f"uint{8 * table.itemsize}"
    kernel = compiled(
        _look_up, (bits, 1, "C", False), (codes.dtype.name, 3, "A", False), (bits, 3, "A", True)
    )
    for code_block, out_block in _as_blocks(codes, out.view(bits)):
        kernel(table.view(bits), code_block, out_block)


def _as_blocks(a: NDArray[Any], b: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Matching three-axis views that cover two arrays of one shape, with rows as long as can be."""
    a, b = a.squeeze(), b.squeeze()
    shape = list(a.shape[:1])
    for axis in range(1, a.ndim):
        if all(x.strides[axis - 1] == x.strides[axis] * x.shape[axis] for x in (a, b)):
            shape[-1] *= a.shape[axis]
        else:
            shape.append(a.shape[axis])
    shape = [1] * (3 - len(shape)) + shape
    a, b = a.reshape(shape), b.reshape(shape, copy=False)
    for index in np.ndindex(*shape[:-3]):
        yield a[index], b[index]
