"""Filters over a footprint of any shape: weighted sums, minima, maxima and other ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.regions import Shape
from slabwise.kernels.cpu.filters import networks
from slabwise.kernels.devices.copying import dense
from slabwise.kernels.devices.device import storing, type_name
from slabwise.kernels.devices.lines import Line, run_passes
from slabwise.kernels.devices.session import DeviceArray, Session, c_strides

MOST_RANKED = 125
"""A work item holds a whole window, and a larger one would not fit in a GPU's registers."""
MOST_WEIGHED = 2**12
"""A card that drives a screen is reset if one kernel runs for more than about two seconds."""


def padded(
    session: Session, block: DeviceArray, rows: Sequence[NDArray[np.int64]], constant: NDArray[Any]
) -> DeviceArray:
    """The block's values at `rows` along each axis, where -1 stands for `constant`.

    The result has the constant's dtype.
    """
    lines = [
        Line("COPY", axis, own, 1, constant.dtype)
        for axis, own in enumerate(rows)
        if not np.array_equal(own, np.arange(block.shape[axis]))
    ]
    return dense(session, run_passes(session, lines, block, constant), constant.dtype)


def weigh(
    session: Session, block: DeviceArray, weights: NDArray[Any], dtype: np.dtype[Any]
) -> DeviceArray:
    """Correlates wherever all of `weights` lie in the dense block. Weights of 0 are left out."""
    settings = {"OPERATION": "WEIGHTED", **storing(session.real, dtype)}
    given = session.upload(weights[weights != 0], session.real)
    return _over(session, block, weights != 0, dtype, settings, given)[0]


def extreme(
    session: Session, block: DeviceArray, footprint: NDArray[Any], pick: np.ufunc
) -> DeviceArray:
    settings = {"OPERATION": pick.__name__.upper(), **storing(block.dtype, block.dtype)}
    return _over(session, block, footprint, block.dtype, settings, block)[0]


def ranked(
    session: Session, block: DeviceArray, footprint: NDArray[Any], rank: int
) -> DeviceArray | None:
    """None if a window holds NaN, which has no place in an order."""
    settings = _network(int(footprint.sum()), rank) | storing(block.dtype, block.dtype)
    result, has_nan = _over(session, block, footprint, block.dtype, settings, block)
    return None if block.dtype.kind == "f" and session.download(has_nan) else result


@functools.lru_cache(maxsize=16)
def _network(count: int, rank: int) -> dict[str, Any]:
    network = networks.network(((True,),) * count, rank)
    steps = (
        f"{'HIGHER' if kind == networks.MAXIMUM else 'LOWER'}({to}, {a}, {b})"
        for kind, to, a, _, b, _ in network.steps.tolist()
    )
    sizes = {"COUNT": count, "WIRES": network.rows, "RESULT": network.result[0]}
    return {"OPERATION": "RANK", "NETWORK": " ".join(steps), **sizes}


def _over(
    session: Session,
    block: DeviceArray,
    footprint: NDArray[Any],
    dtype: np.dtype[Any],
    settings: dict[str, Any],
    weights: DeviceArray,
) -> tuple[DeviceArray, DeviceArray]:
    program = session.program("footprints.c", IN=type_name(block.dtype), **settings)
    shape: Shape = tuple(n - edge + 1 for n, edge in zip(block.shape, footprint.shape))
    strides, size = c_strides(block.shape), math.prod(shape)
    offsets = np.argwhere(footprint) @ np.array(strides, np.int64)
    tables = (session.upload(own, "i4") for own in ([*zip(shape, strides)], offsets))
    result, flag = session.empty(shape, dtype), session.upload(0, "i4")
    sizes = len(shape), size, len(offsets)
    session.launch(program, "over_footprint", size, block, result, *tables, weights, flag, *sizes)
    return result, flag
