"""`map_overlap`, which calls the user's own function on blocks with a halo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.geometry.regions import Box, Shape, crop, tiles
from slabwise.graph.node import Run, Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import channel_axes, per_axis
from slabwise.image.filters.neighbourhood import Neighbourhood, Stencil, extended, with_halos
from slabwise.image.filters.passes import holding
from slabwise.image.tiled.functions import (
    LARGER_PROBE_EDGE,
    PROBE_EDGE,
    Checked,
    of_one_shape,
    operands_of,
    result_of,
)

_TEMPORARY_BYTES = 24
"""A guess at the temporary memory that the user's function takes for each voxel."""


class _Mapped(Stencil):
    """The stencil that calls the user's function, for one position at a time along `singly`."""

    name = "map_overlap"
    calls_user = True

    def __init__(
        self, function: Checked, halos: Shape, modes: tuple[str, ...], cval: Any, singly: Shape
    ) -> None:
        self._function, self.halos, self.modes, self._cval = function, halos, modes, cval
        self._singly = singly

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        one = tuple(1 if axis in self._singly else n for axis, n in enumerate(block))
        return (itemsize + _TEMPORARY_BYTES) * self.padded_size(one)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        edges = tuple(1 if axis in self._singly else n for axis, n in enumerate(out.shape))
        for place in tiles(out.shape, edges):
            run.check()
            part = tuple(slice(b.start + p.start, b.start + p.stop) for b, p in zip(box, place))
            wide = tuple(
                slice(max(w.start, 0), min(w.stop, n)) if mode == "none" else w
                for w, n, mode in zip(with_halos(part, self.halos), blocks[0].shape, self.modes)
            )
            result = self._function([extended(b, wide, self.modes, self._cval) for b in blocks])
            inner = (slice(p.start - w.start, p.stop - w.start) for p, w in zip(part, wide))
            np.copyto(crop(out, place), crop(result, tuple(inner)), "unsafe")


def _check_cval(operands: Sequence[Expression], cval: Any, modes: tuple[str, ...]) -> None:
    constant = read.constant_of(cval)
    for array in operands:
        if array.dtype.kind in "biu" and holding(array.dtype, constant, modes) != array.dtype:
            raise ValueError(f"cval is {cval}, which {array.dtype} cannot hold")


@explaining_keywords
def map_overlap(
    function: Callable[..., Any],
    *arrays: Any,
    halo: Any,
    mode: Any = "reflect",
    cval: Any = 0,
    dtype: DTypeLike | None = None,
    kind: str | None = None,
) -> Array:
    """`function(*blocks)` on blocks that are `halo` wider on each side, lazily.

    Each value of its result must depend only on the blocks' values within `halo` of it. A block has
    all the axes: all channels, and one position on any other axis that is not space and has no
    halo, such as one frame of one well. Beyond the array it is filled in SciPy's `mode`, or with
    "none" it ends there. The function gets copies, on several threads at once. Without `dtype` it
    is first tried on a small made-up block. `kind` says whether the result is "image" or "labels".

    >>> import numpy as np, slabwise as sw
    >>> sw.map_overlap(lambda a: np.roll(a, -1) - a, [1, 4, 9, 16], halo=1).compute()
    array([3, 5, 7, 0])
    """
    operands = operands_of("map_overlap", function, arrays)
    first, shape = of_one_shape(operands), operands[0].shape
    given = per_axis(first, "halo", halo)
    chosen = read.spread(first, "mode", mode, list(given))
    halos = [read.whole_number("halo", given.get(axis, 0)) for axis in range(first.ndim)]
    own = (chosen.get(axis) for axis in range(first.ndim))
    modes = tuple("none" if m in (None, "none") else read.border_mode(m) for m in own)
    channels = channel_axes(first.meta)
    together = {*first.meta.spatial_axes, *channels}
    singly = tuple(axis for axis in range(first.ndim) if axis not in together and not halos[axis])
    probe = [min(n, PROBE_EDGE) + 2 * h for n, h in zip(shape, halos)]
    for axis in singly:
        probe[axis] = 1
    for axis in channels:
        probe[axis] = shape[axis]
        if not halos[axis]:
            halos[axis] = shape[axis] - 1
            modes = (*modes[:axis], "none", *modes[axis + 1 :])
    if "constant" in modes:
        _check_cval(operands, cval, modes)
    larger = tuple(
        max(own, 0 if i in singly else min(n, LARGER_PROBE_EDGE))
        for i, (own, n) in enumerate(zip(probe, shape))
    )
    probes = [(tuple(probe), array.dtype) for array in operands]
    checked = Checked(function, dtype, probes, [larger] * len(probes))
    stencil = _Mapped(checked, tuple(halos), modes, cval, singly)
    node = Neighbourhood(stencil, [array.node for array in operands], checked.dtype)
    return result_of(first, node, kind)
