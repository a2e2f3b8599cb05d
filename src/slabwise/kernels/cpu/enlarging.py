"""Linear and cubic interpolation along three axes at once. It equals `lines` bit for bit.

Each plane of the input is enlarged once, into a ring of planes that stays in the processor's cache.
The output is then the only large array that is written.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.sampling import Table
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lines import limits_of
from slabwise.kernels.cpu.strides import aligned_empty, flat_rows

_DTYPES = "bBhHifd"


@functools.cache
def _kernel(taps: int, half: float, low: float, high: float) -> Callable[..., None]:
    """Makes a kernel with these arguments as constants, so that its loops have no branches."""

    def enlarge(
        block: Any, zs: Any, z_weights: Any, needed: Any, ys: Any, y_weights: Any, xs: Any,
        x_weights: Any, lines: Any, planes: Any, held: Any, out: Any, starts: Any,
    ) -> None:  # fmt: skip
        def total(a: Any, b: Any, c: Any, d: Any, s: Any, t: Any, u: Any, v: Any) -> Any:
            return s * a + t * b if taps == 2 else s * a + t * b + u * c + v * d

        def slot_of(z: int) -> int:
            slot = 0
            while slot < taps and held[slot] != z:
                slot += 1
            return slot

        width = np.uint64(len(xs))
        for i in range(len(zs)):
            for z in zs[i]:
                if slot_of(z) < taps:
                    continue
                # Two lines share each look into the table.
                for row in range(0, len(needed), 2):
                    one, two = block[z, needed[row]], block[z, needed[row + 1]]
                    first, second = lines[row], lines[row + 1]
                    for j in range(width):
                        p, q, r, e = xs[j, 0], xs[j, 1], xs[j, -2], xs[j, -1]
                        s, t = x_weights[j, 0], x_weights[j, 1]
                        u, v = x_weights[j, -2], x_weights[j, -1]
                        first[j] = total(one[p], one[q], one[r], one[e], s, t, u, v)
                        second[j] = total(two[p], two[q], two[r], two[e], s, t, u, v)
                free = 0
                while (
                    held[free] == zs[i, 0] or held[free] == zs[i, 1]
                    or held[free] == zs[i, -2] or held[free] == zs[i, -1]
                ):  # fmt: skip
                    free += 1
                held[free] = z
                for row in range(len(ys)):
                    at, w, place = ys[row], y_weights[row], planes[free, row]
                    a, b, c, d = lines[at[0]], lines[at[1]], lines[at[-2]], lines[at[-1]]
                    s, t, u, v = w[0], w[1], w[-2], w[-1]
                    for j in range(width):
                        place[j] = total(a[j], b[j], c[j], d[j], s, t, u, v)

            s, t, u, v = z_weights[i, 0], z_weights[i, 1], z_weights[i, -2], z_weights[i, -1]
            k, m = slot_of(zs[i, 0]), slot_of(zs[i, 1])
            n, o = slot_of(zs[i, -2]), slot_of(zs[i, -1])
            for row in range(len(ys)):
                a, b, c, d = planes[k, row], planes[m, row], planes[n, row], planes[o, row]
                target = out[starts[i, row] :]
                for j in range(width):
                    value = total(a[j], b[j], c[j], d[j], s, t, u, v)
                    if high == np.inf:
                        target[j] = value
                        continue
                    if low == 0:
                        value += half
                    else:
                        value = value + np.copysign(half, value) if value == value else 0.0
                    value = value if value > low else low
                    target[j] = np.int32(value if value < high else high)

    return enlarge


def takes(block: NDArray[Any], tables: Sequence[Table], out: NDArray[Any]) -> bool:
    """Whether `enlarge` supports these arrays. Other orders and dtypes are too rare to compile."""
    return (
        {table.rows.shape[1] for table in tables} in ({2}, {4})
        and all(a.dtype.char in _DTYPES and a.flags.aligned for a in (block, out))
        and min(out.strides) >= 0
        and out.strides[-1] == out.itemsize
    )


def enlarge(block: NDArray[Any], z: Table, y: Table, x: Table, out: NDArray[Any]) -> None:
    """Applies the tables along x, y and z. A few planes of `out` should fit the CPU's cache."""
    taps, width = x.rows.shape[1], -(-out.shape[2] // 8) * 8
    needed, places = np.unique(y.rows, return_inverse=True)
    needed = np.append(needed, needed[: len(needed) % 2])
    found = flat_rows(out, 2)
    assert found is not None
    rows, weights = ("int64", 2, "C", False), ("float64", 2, "C", False)
    kernel = compiled(
        _kernel(taps, *limits_of(out.dtype)),
        *((block.dtype.name, 3, "A", False), rows, weights, ("int64", 1, "C", False)),
        # Unsigned, so that no code is made for negative indices.
        *(rows, weights, ("uint64", 2, "C", False), weights),
        *(("float64", 2, "C", True), ("float64", 3, "C", True), ("int64", 1, "C", True)),
        *((out.dtype.name, 1, "C", True), rows),
    )
    kernel(
        *(block, *z, needed, places.reshape(y.rows.shape), y.weights),
        *(x.rows.view(np.uint64), x.weights, aligned_empty((len(needed), width))),
        *(aligned_empty((taps, out.shape[1], width)), np.full(taps, -1)),
        *(found[0], found[1].reshape(out.shape[:2])),
    )
