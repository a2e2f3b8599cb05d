"""Turns a tile of RGB pixels into the three planes of float32 that a network takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from slabwise.kernels.cpu import jit


def _split(pixels: Any, row_step: Any, out: Any) -> None:
    for y in range(out.shape[1]):
        row, red, green, blue = pixels[y * row_step[0] :], out[0, y], out[1, y], out[2, y]
        for x in range(np.uint64(out.shape[2])):
            at = np.uint64(3) * x
            red[x], green[x], blue[x] = row[at], row[at + np.uint64(1)], row[at + np.uint64(2)]


def copy_tile(values: NDArray[Any], out: NDArray[np.float32], job_size: int) -> None:
    """`out[...] = values`, which NumPy does slowly if a pixel's colours lie side by side."""
    is_rgb = values.dtype == np.uint8 and values.ndim == 3 and len(values) == 3 and values.size
    is_rgb = is_rgb and values.strides[::2] == (1, 3) and values.strides[1] > 0
    if not (is_rgb and out.flags.c_contiguous and jit.is_worth_starting(job_size)):
        out[...] = values
        return
    (_, rows, columns), step = values.shape, values.strides[1]
    pixels = as_strided(values, ((rows - 1) * step + 3 * columns,), (1,))
    jit.on_arrays(_split, [pixels, np.array([step])], [out])
