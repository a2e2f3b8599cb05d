"""Interpolates a block at the places that an affine matrix gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.interpolation.splines import Floats, spline_polynomials
from slabwise.geometry.regions import Shape
from slabwise.kernels.devices.copying import dense
from slabwise.kernels.devices.device import storing, type_name
from slabwise.kernels.devices.session import DeviceArray, Session


class Points(NamedTuple):
    """Where the voxels of a result lie in a block."""

    matrix: Floats
    positions: Mapping[int, NDArray[Any]]
    """What the matrix acts on, by the result's axis. The result's other axes are frames."""
    source_axes: Shape
    """The block's axes that are interpolated. Its others are the frames, in their order."""
    folds: Floats
    """For each of those axes: a `Folding`, and its first position."""


def sample(
    session: Session,
    block: DeviceArray,
    points: Points,
    order: int,
    constant: NDArray[Any],
    by_quads: bool,
    out: DeviceArray,
) -> None:
    """Does what `cpu.sampling.Sampler` does. An unsigned `constant` means that bits are copied."""
    block, rank = dense(session, block), len(points.source_axes)
    if constant.dtype.kind == "u":
        block, out = block.view(constant.dtype), out.view(constant.dtype)
    program = session.program(
        "sampling.c",
        IN=type_name(block.dtype),
        RANK=rank,
        TAPS=order + 1,
        COUNT=(order + 1) ** rank,
        BY_QUADS=by_quads,
        **storing(constant.dtype, out.dtype, rounds=True),
    )
    frames = (step for axis, step in enumerate(block.strides) if axis not in points.source_axes)
    columns, terms, axes = iter(points.matrix.T), [points.matrix[:, -1]], []
    for axis, (length, stride) in enumerate(zip(out.shape, out.strides)):
        if axis in points.positions:
            axes.append((length, stride, 0, sum(map(len, terms))))
            terms.append(np.outer(points.positions[axis], next(columns)).reshape(-1))
        else:
            axes.append((length, stride, next(frames), -1))
    extents = [(block.shape[axis], block.strides[axis]) for axis in points.source_axes]
    tables = np.concatenate(terms), np.hstack([points.folds, extents]), spline_polynomials(order)
    arrays = session.upload(axes, "i4"), *map(session.upload, (*tables, constant))
    session.launch(program, "sample", out.size, block, out, *arrays, len(axes), out.size, out.start)
