"""`scipy.ndimage.generic_filter`, which calls the user's own function on each voxel's window."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.migration_hints import explaining_keywords
from slabwise.geometry.regions import Box, Shape, box_shape, crop
from slabwise.graph.node import Run, Values
from slabwise.image import filter_arguments as read
from slabwise.image.filters.footprints import BySciPy
from slabwise.image.filters.grey import Element
from slabwise.image.filters.neighbourhood import Neighbourhood
from slabwise.image.filters.passes import FLOAT, store

_CALLS_PER_TILE = 2**12


class _CompiledFunction(BySciPy):
    """Leaves a `scipy.LowLevelCallable` to SciPy, which also calls it in each tile's halo."""

    calls_user = True


class _PythonFunction(BySciPy):
    """Takes SciPy's arguments, but makes the calls itself, and none for the voxels of a halo."""

    calls_user = True

    def _size(self, run: Run) -> int:
        return min(run.tile_size, _CALLS_PER_TILE)

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        tile = self.padded_size(self.edges(block, self._size(run), run))
        return FLOAT.itemsize * (4 * tile + self._terms * (3 + 2 * len(block)))

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        function, footprint, more, keywords = (
            self._arguments[name]
            for name in ("function", "footprint", "extra_arguments", "extra_keywords")
        )
        places = np.argwhere(footprint) - self.befores + self.halos
        for place, part, tile, offsets, _ in self.flat_tiles(
            blocks[0], box, self._size(run), FLOAT, places, run
        ):
            shape, line = box_shape(part), tile.reshape(-1)
            starts = np.ravel_multi_index(np.indices(shape, sparse=True), tile.shape)
            results = np.empty(math.prod(shape))
            for number, start in enumerate(np.ravel(starts)):
                run.check()
                results[number] = _as_float(function(line[start:][offsets], *more, **keywords))
            with np.errstate(all="ignore"):
                store(results.reshape(shape), crop(out, place))


def _as_float(result: Any) -> float:
    if isinstance(result, float):
        return result
    if np.ndim(result) or np.asarray(result).dtype.kind not in "biuf":
        raise TypeError(f"the function must return one real number, not {result!r}")
    return float(result)


@explaining_keywords
def generic_filter(
    input: Any,
    function: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.generic_filter`, lazily: `function` of the values around each voxel.

    It gets them as a flat float64 array, and returns one number. It is called on several threads
    and in no fixed order, so it must not count its calls. It may be a `scipy.LowLevelCallable`.

    >>> import numpy as np, slabwise as sw
    >>> sw.generic_filter([1, 1, 4, 9, 9], np.ptp, 3).compute()
    array([0, 3, 8, 5, 0])
    """
    array = read.filterable("generic_filter", input)
    if not callable(function) and type(function).__name__ not in ("LowLevelCallable", "PyCapsule"):
        raise TypeError(f"generic_filter takes an array and then a function, not {function!r}")
    mask, origins = Element.of(size, footprint, None, mode, cval, origin, axes).mask(array)
    arguments = {
        "function": function,
        "footprint": mask,
        "origin": origins,
        "extra_arguments": tuple(extra_arguments),
        "extra_keywords": dict(extra_keywords or {}),
    }
    border = read.border_mode(mode), read.constant_of(cval)
    kind = _PythonFunction if callable(function) and array.ndim else _CompiledFunction
    dtype = read.output_dtype(output, array.dtype)
    stencil = kind("generic_filter", mask.shape, origins, *border, arguments)
    node = Neighbourhood(stencil, [array.node], dtype)
    return Array(read.in_place_of(array, node, None if dtype.kind in "iu" else "image"))
