"""Draws balls into a 3D block, each within its bounding box."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled

Floats = NDArray[np.float64]


class Shapes(NamedTuple):
    """The balls to draw, with one row for each in every field.

    A voxel is in a ball if `sum(((position - centre) * step / radius) ** 2) <= limit`. A round ball
    has radii of 1 and its squared radius as the limit, so that whole numbers stay exact.
    """

    boxes: NDArray[np.int64]
    """For each ball and axis, where its box starts and stops in the block."""
    centres: Floats
    radii: Floats
    limits: Floats
    ids: NDArray[np.int64]


def _draw(
    zs: Any, ys: Any, xs: Any, steps: Any, boxes: Any, centres: Any, radii: Any, limits: Any,
    ids: Any, nearest: Any, out: Any, work: Any,
) -> None:  # fmt: skip
    competes = nearest.size > 0
    plain, scaled, plain_y, scaled_y = work[0], work[1], work[2], work[3]
    for n in range(len(boxes)):
        begin, end = np.uint64(boxes[n, 2, 0]), np.uint64(boxes[n, 2, 1])
        for x in range(begin, end):
            dx = (xs[x] - centres[n, 2]) * steps[2]
            plain[x], scaled[x] = dx * dx, (dx / radii[n, 2]) * (dx / radii[n, 2])
        for y in range(boxes[n, 1, 0], boxes[n, 1, 1]):
            dy = (ys[y] - centres[n, 1]) * steps[1]
            plain_y[y], scaled_y[y] = dy * dy, (dy / radii[n, 1]) * (dy / radii[n, 1])
        limit, number = limits[n], ids[n]
        for z in range(boxes[n, 0, 0], boxes[n, 0, 1]):
            dz = (zs[z] - centres[n, 0]) * steps[0]
            scaled_z = (dz / radii[n, 0]) * (dz / radii[n, 0])
            for y in range(np.uint64(boxes[n, 1, 0]), np.uint64(boxes[n, 1, 1])):
                used = scaled_z + scaled_y[y]
                if used > limit:
                    continue
                line = out[z, y]
                if not competes:
                    for x in range(begin, end):
                        line[x] |= used + scaled[x] <= limit
                    continue
                best, away = nearest[z, y], dz * dz + plain_y[y]
                for x in range(begin, end):
                    if used + scaled[x] <= limit and (not line[x] or away + plain[x] < best[x]):
                        line[x], best[x] = number, away + plain[x]


def draw(
    positions: list[Floats],
    steps: Floats,
    shapes: Shapes,
    nearest: Floats,
    out: NDArray[Any],
    compiles: bool,
) -> None:
    """Draws the balls into `out`, which starts as zeros.

    Where balls overlap, the nearest centre wins, and on a tie the earlier ball. `nearest` holds
    each voxel's squared distance to its winner, and is empty when drawing a mask.
    """
    if compiles:
        place = out.view(np.uint8) if out.dtype == bool else out
        if out.dtype == np.uint64:
            # Ids are only copied and compared with 0, so the kernel for int64 serves.
            place, shapes = out.view(np.int64), shapes._replace(ids=shapes.ids.view(np.int64))
        line, table = ("float64", 1, "C", False), ("float64", 2, "C", False)
        kernel = compiled(
            _draw,
            *(line, line, line, line, ("int64", 3, "C", False), table, table, line),
            *(
                ("int64", 1, "C", False),
                ("float64", 3, "C", True),
                (place.dtype.name, 3, "A", True),
            ),
            ("float64", 2, "C", True),
        )
        kernel(*positions, steps, *shapes, nearest, place, np.empty((4, max(out.shape[1:]))))
        return
    for box, centre, radii, limit, number in zip(*shapes):
        index = tuple(slice(*ends) for ends in box)
        dz, dy, dx = np.ix_(
            *((p[i] - c) * s for p, i, c, s in zip(positions, index, centre, steps))
        )
        wins = (dz / radii[0]) ** 2 + (dy / radii[1]) ** 2 + (dx / radii[2]) ** 2 <= limit
        if nearest.size:
            away = dz * dz + dy * dy + dx * dx
            wins &= (out[index] == 0) | (away < nearest[index])
            nearest[index][wins] = away[wins]
        out[index][wins] = number
