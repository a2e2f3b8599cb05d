"""Small kernels that convert rows of values, for other kernels to call by their address.

A larger kernel then computes in one dtype, and is compiled once for all the dtypes around it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import use_wide_vectors
from slabwise.kernels.cpu.pointers import pointer, prefetch

_CAST, _TRUNCATE, _ROUND = range(3)
_ROWS_AHEAD = 4


def limits_of(dtype: np.dtype[Any]) -> tuple[float, float, float]:
    """How to round to `dtype`: what to add away from zero, and the lowest and highest values."""
    if dtype.kind == "f":
        return 0.0, -math.inf, math.inf
    if dtype.kind == "b":
        return 0.5, 0.0, 1.0
    limits = np.iinfo(dtype)
    # The largest 64-bit integers are no floats, and converting the next one up is undefined.
    return 0.5, float(limits.min), float(np.nextafter(float(limits.max) + 1, 0))


def rounded(value: float, half: float, low: float, high: float) -> float:
    """To be truncated: halves then go away from zero, the rest saturates, and NaN becomes 0."""
    if low == 0:
        value += half
    else:
        value = value + np.copysign(half, value) if value == value else 0.0
    value = value if value > low else low
    return value if value < high else high


@functools.cache
def _moving(given: np.dtype[Any], wanted: np.dtype[Any], how: int) -> Callable[..., None]:
    given_type, wanted_type, (half, low, high) = given.type, wanted.type, limits_of(wanted)
    given_bytes, wanted_bytes = given.itemsize, wanted.itemsize

    def _move(
        source: int, source_step: int, target: int, target_step: int, rows: int, count: int
    ) -> None:
        def converted(value: Any) -> Any:
            if how == _CAST:
                return wanted_type(value)
            return wanted_type(
                np.int32(rounded(value, half, low, high) if how == _ROUND else value)
            )

        use_wide_vectors()
        if source_step == count * given_bytes and target_step == count * wanted_bytes:
            rows, count = 1, rows * count
        for row in range(rows):
            if row + _ROWS_AHEAD < rows:
                if source_step > count * given_bytes:
                    prefetch(source + (row + _ROWS_AHEAD) * source_step, count * given_bytes)
                if target_step > count * wanted_bytes:
                    prefetch(target + (row + _ROWS_AHEAD) * target_step, count * wanted_bytes)
            values = pointer(source + row * source_step, given_type)
            out = pointer(target + row * target_step, wanted_type)
            for j in range(count):
                out[j] = converted(values[j])

    return _move


def mover(given: np.dtype[Any], wanted: np.dtype[Any], rounds: bool = False) -> int:
    """The address of a kernel that takes `(source, step, target, step, rows, count)`.

    It moves `rows` rows of `count` adjacent values. The steps between rows are in bytes. Floats
    become integers of up to 32 bits, by truncating and wrapping, or as by `rounded`.
    """
    how = _CAST
    if given.kind == "f" and wanted.kind != "f":
        how = _ROUND if rounds else _TRUNCATE
    return compiled(_moving(given, wanted, how), *["int64"] * 6).address
