"""Copies strided arrays on a device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.devices.device import storing
from slabwise.kernels.devices.session import DeviceArray, Session


def can_copy(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and dtype.itemsize in (1, 2, 4, 8)


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which values are copied, so that one kernel serves all of that size."""
    return np.dtype(f"u{dtype.itemsize}")


def assign(session: Session, target: DeviceArray, source: DeviceArray) -> None:
    """`target[...] = source`. Floats that become integers are rounded and saturated."""
    if source.dtype == target.dtype:
        source, target = (own.view(bits_of(own.dtype)) for own in (source, target))
    program = session.program("copying.c", **storing(source.dtype, target.dtype, rounds=True))
    axes = [own for own in zip(target.shape, source.strides, target.strides) if own[0] > 1]
    sizes = len(axes), target.size, source.start, target.start
    session.launch(program, "copy", target.size, source, target, session.upload(axes, "i4"), *sizes)


def fill(session: Session, target: DeviceArray, value: NDArray[Any] | float) -> None:
    constant = session.upload(value, target.dtype)
    assign(session, target, constant.rearranged((), target.shape))


def dense(session: Session, array: DeviceArray, dtype: np.dtype[Any] | None = None) -> DeviceArray:
    """`array` in C order and in `dtype`, copied only if need be."""
    dtype = array.dtype if dtype is None else dtype
    if array.is_dense and dtype == array.dtype:
        return array
    assign(session, result := session.empty(array.shape, dtype), array)
    return result
