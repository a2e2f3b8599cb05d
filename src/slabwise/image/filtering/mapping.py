"""The user's own function, on blocks with a halo or on whole frames."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.rearranging import transpose
from slabwise.array.wrapping import from_node
from slabwise.engine.keeping import Keeper, room_bytes
from slabwise.geometry.grids import NaturalGrid, Partition, coarsest
from slabwise.geometry.regions import Box, Region, Shape, box_of, crop, shape_of, tiles, whole
from slabwise.geometry.space import aligned
from slabwise.graph.buffers import allocate
from slabwise.graph.neighbourhood import Neighbourhood, Stencil, extended, noting_region, with_halos
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.reader import native
from slabwise.image.arguments import per_axis
from slabwise.image.filtering import settings as read
from slabwise.image.filtering.passes import holding

_PROBE_EDGE = 16
_LARGEST_PROBE_SIZE = 2**20
_TEMPORARY_BYTES = 24
"""Per value: a guess at what the function holds, which cannot be known."""


class _Function:
    """The user's function, with its results checked."""

    def __init__(
        self,
        function: Callable[..., Any],
        dtype: DTypeLike | None,
        probes: Sequence[tuple[Shape, np.dtype[Any]]],
    ) -> None:
        self._function, self._casts = function, dtype is not None
        found = self._tried(probes) if dtype is None else dtype
        self._is_guess = found is None
        self.dtype = native(np.dtype(probes[0][1] if found is None else found))
        self.name = getattr(function, "__name__", type(function).__name__)

    def _tried(self, probes: Sequence[tuple[Shape, np.dtype[Any]]]) -> np.dtype[Any] | None:
        """The dtype that it gives for small made-up blocks, if it accepts those."""
        rng = np.random.default_rng(0)
        if math.prod(probes[0][0]) <= _LARGEST_PROBE_SIZE:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                blocks = (rng.integers(0, 3, shape).astype(dtype) for shape, dtype in probes)
                if (found := np.asarray(self._function(*blocks)).dtype).kind in "biufc":
                    return found
        return None

    def __call__(self, blocks: Sequence[Values]) -> Values:
        shape, returned = blocks[0].shape, self._function(*blocks)
        if returned is None or isinstance(returned, tuple):
            raise TypeError(f"{self.name} must return one array, not {type(returned).__name__}")
        result = np.asarray(returned)
        if result.shape != shape:
            raise ValueError(
                f"{self.name} was given the shape {shape} and returned {result.shape}; it must "
                "keep the shape. To change the size of an array, use sw.zoom"
            )
        is_harmless = not self._is_guess and _loses_nothing(result, self.dtype)
        if not (self._casts or is_harmless or native(result.dtype) == self.dtype):
            raise TypeError(
                f"{self.name} returned {result.dtype} where {self.dtype} was expected; pass dtype="
            )
        return result


def _loses_nothing(values: Values, dtype: np.dtype[Any]) -> bool:
    # NumPy deems it safe to turn any integer into float64.
    is_wide = values.dtype.kind in "iu" and values.itemsize == 8 and dtype.kind in "fc"
    # A mask as numbers would have another inverse.
    return bool(np.can_cast(values.dtype, dtype)) and not is_wide and values.dtype != bool


def _operands(name: str, function: Any, arrays: Sequence[Any]) -> list[Expression]:
    if not callable(function) or not arrays:
        raise TypeError(f"{name} takes a function, and then at least one array")
    return [read.numbers(name, array, "biufc") for array in arrays]


class _Mapped(Stencil):
    name = "map_overlap"

    def __init__(
        self, function: _Function, halos: Shape, modes: tuple[str, ...], cval: Any, singly: Shape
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


def map_overlap(
    function: Callable[..., Any],
    *arrays: Any,
    halo: Any,
    mode: Any = "reflect",
    cval: Any = 0,
    dtype: DTypeLike | None = None,
) -> Array:
    """`function(*blocks)` on blocks that are `halo` wider on each side, lazily.

    Each value of its result must depend only on the blocks' values within `halo` of it. A block has
    all the axes: one frame at a time, unless `t` has a halo, and all channels. Beyond the array it
    is filled in SciPy's `mode`, or with "none" it ends there. The function gets copies, on several
    threads at once. Without `dtype` it is first tried on a small made-up block.

    >>> import numpy as np, slabwise as sw
    >>> sw.map_overlap(lambda a: np.roll(a, -1) - a, [1, 4, 9, 16], halo=1).compute()
    array([3, 5, 7, 0])
    """
    operands = _operands("map_overlap", function, arrays)
    shape = operands[0].shape
    if odd := [array.shape for array in operands if array.shape != shape]:
        raise ValueError(f"the arrays have the shapes {shape} and {odd[0]}; use np.broadcast_to")
    first = Expression(operands[0].node, aligned([array.meta for array in operands]))
    given = per_axis(first, "halo", halo)
    chosen = read.spread(first, "mode", mode, list(given))
    halos = [read.whole_number("halo", given.get(axis, 0)) for axis in range(first.ndim)]
    own = (chosen.get(axis) for axis in range(first.ndim))
    modes = tuple("none" if m in (None, "none") else read.border_mode(m) for m in own)
    names = first.meta.names or ()
    singly = tuple(axis for axis, name in enumerate(names) if name == "t" and not halos[axis])
    probe = [min(n, _PROBE_EDGE) + 2 * h for n, h in zip(shape, halos)]
    for axis, name in enumerate(names):
        probe[axis] = 1 if axis in singly else shape[axis] if name == "c" else probe[axis]
        if name == "c" and not halos[axis]:
            halos[axis] = shape[axis] - 1
            modes = (*modes[:axis], "none", *modes[axis + 1 :])
    for array in operands if "constant" in modes else ():
        if (
            holding(array.dtype, read.constant_of(cval), modes) != array.dtype
            and array.dtype.kind in "biu"
        ):
            raise ValueError(f"cval is {cval}, which {array.dtype} cannot hold")
    checked = _Function(function, dtype, [(tuple(probe), array.dtype) for array in operands])
    stencil = _Mapped(checked, tuple(halos), modes, cval, singly)
    node = Neighbourhood(stencil, [array.node for array in operands], checked.dtype)
    return _result(first, node)


def _result(array: Expression, node: Node) -> Array:
    return Array(read.in_place_of(array, node, None if node.dtype.kind in "iu" else "image"))


class _Frames(Node):
    """Its inputs have the axes that count frames first."""

    has_own_halo = True

    def __init__(
        self, function: _Function, inputs: Sequence[Node], rank: int, order: Shape
    ) -> None:
        super().__init__(inputs[0].shape, function.dtype, inputs)
        self._function, self._rank, self._order = function, rank, order

    def describe(self) -> str:
        return f"{self._function.name} on frames of {self.shape[self._rank :]}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        counted = coarsest([grid[: self._rank] for grid in input_grids])
        return (*counted, *map(Partition, self.shape[self._rank :]))

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        rank = self._rank
        return [(n, (*region[:rank], *whole(n.shape[rank:]))) for n in self.inputs]

    def working_bytes(self, region: Region, run: Run) -> int:
        sizes = [math.prod(node.shape[self._rank :]) for node in self.inputs]
        copies = sum(size * node.dtype.itemsize for size, node in zip(sizes, self.inputs))
        return copies + 2 * sizes[0] * self.dtype.itemsize + min(room_bytes(), self.nbytes)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        rank = self._rank
        places = list(np.ndindex(out.shape[:rank]))
        frames = list(itertools.product(*(part.to_array().tolist() for part in region[:rank])))

        def make(numbers: list[int]) -> list[Values]:
            (number,) = numbers
            box = [*(slice(i, i + 1) for i in frames[number]), *box_of(whole(self.shape[rank:]))]
            with noting_region("map_frames", tuple(box[i] for i in np.argsort(self._order))):
                result = self._function([values[places[number]].copy() for values in inputs])
            # The function may write its next result into the same array.
            return [result.astype(self.dtype)]

        keeper = run.shared(self, lambda: contextlib.closing(Keeper(self.shape[rank:])))
        wanted = [(frame, region[rank:]) for frame in frames]
        for place, part in zip(places, keeper.parts(wanted, make, 1, run)):
            out[place] = part
        return out


def map_frames(
    function: Callable[..., Any], *arrays: Any, per: Any = "t", dtype: DTypeLike | None = None
) -> Array:
    """`function(*frames)` for each position on the axes `per`, lazily.

    A frame lacks those axes, and must fit in the budget. The result has the shape of the first
    array; the others need only have as many frames. The function gets copies, on several threads at
    once. Without `dtype` it is first tried on a small made-up frame.

    >>> import slabwise as sw
    >>> movie = sw.asarray([[3, 1, 2], [9, 8, 7]], axes="tx")
    >>> sw.map_frames(lambda frame: frame - frame.min(), movie).compute()
    array([[2, 0, 1],
           [2, 1, 0]])
    """
    operands, orders = _operands("map_frames", function, arrays), []
    first = operands[0]
    for number, array in enumerate(operands):
        if array.meta.names is None and array.ndim == first.ndim:
            operands[number] = array = Expression(array.node, first.meta)
        counted = array.axis_numbers(() if per is None else per)
        orders.append((*counted, *(axis for axis in range(array.ndim) if axis not in counted)))
    rank = len(counted)
    moved = list(map(transpose, operands, orders))
    if odd := [a.shape[:rank] for a in moved if a.shape[:rank] != moved[0].shape[:rank]]:
        raise ValueError(f"the arrays have {moved[0].shape[:rank]} and {odd[0]} frames")
    if any(array.ndim == rank for array in moved):
        raise ValueError(f"per={per!r} leaves a frame no axes")
    probes = [(tuple(min(n, _PROBE_EDGE) for n in a.shape[rank:]), a.dtype) for a in moved]
    node = _Frames(_Function(function, dtype, probes), [a.node for a in moved], rank, orders[0])
    return _result(first, transpose(from_node(node), np.argsort(orders[0]).tolist()).node)
