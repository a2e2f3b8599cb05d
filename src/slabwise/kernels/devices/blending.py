"""Blends the tiles under a box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Box
from slabwise.kernels.cpu.interpolation.blending import BLENDS
from slabwise.kernels.devices.copying import dense, fill
from slabwise.kernels.devices.device import type_name
from slabwise.kernels.devices.session import DeviceArray, Session


def blended(
    session: Session,
    blend: str,
    parts: Sequence[tuple[DeviceArray, Box]],
    faces: Floats,
    positions: Sequence[NDArray[Any]],
) -> DeviceArray:
    """Does what `cpu.blending.blend_into` does, in float64, and gives the tiles' dtype."""
    shape, dtype = tuple(map(len, positions)), parts[0][0].dtype
    program = session.program("blending.c", IN=type_name(dtype), RANK=len(shape))
    result, totals = session.empty(shape, float), session.empty(shape, float)
    fill(session, result, 0)
    fill(session, totals, 0)
    places, begins = session.upload(np.concatenate(positions), float), np.cumsum([0, *shape])
    for (tile, box), own in zip(parts, faces):
        target = result[box]
        axes = [*zip(target.shape, target.strides, begins[:-1] + [part.start for part in box])]
        arrays = dense(session, tile), result, totals, session.upload(axes, "i4"), places
        sizes = tile.size, target.start, len(own), BLENDS.index(blend)
        session.launch(program, "blend_tile", tile.size, *arrays, session.upload(own), *sizes)
    return dense(session, result, dtype)
