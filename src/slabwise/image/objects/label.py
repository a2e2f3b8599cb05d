"""`scipy.ndimage.label`, for arrays of any size."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import to_expression
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.indices import IntArray, Stride
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Region, whole
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Context, Passes
from slabwise.graph.node import Node, natural_grid
from slabwise.graph.nodes.concatenate import concatenate
from slabwise.graph.nodes.view import region_view
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import as_dtype, mixed_axes
from slabwise.image.objects.label_blocks import LABEL, Painted
from slabwise.image.objects.label_joining import label_runs
from slabwise.kernels.devices.device import Device

MAX_JOINED_AXES = 8
_NOT_A_PAIR = (
    "sw.label returns the labels alone, where SciPy returns a pair; write labels = sw.label(...), "
    "and their number is labels.count"
)


class _Label(Barrier):
    """Labels are numbered across frames, so a frame needs the earlier ones, but no later one."""

    name = "label"
    holds_values = True
    joins_chains = False

    def __init__(
        self, source: Node, joined: list[int], connectivity: int | IntArray, by_value: bool
    ) -> None:
        super().__init__(source.shape, LABEL, [source])
        self._settings = joined, connectivity, by_value

    def runs_on(self, device: Device) -> bool:
        return True

    def scope(self, region: Region) -> Region:
        stop, cuts = self.shape[0], natural_grid(self.inputs)[0]
        if 0 not in self._settings[0] and len(self.shape) > 1:
            stop = region[0].last + 1
            # The rest of a chunk is read anyway.
            stop = stop if cuts is None else cuts.bounds(cuts.cuts.count_below(stop))[1]
        return Stride(0, stop), *whole(self.shape[1:])

    def input_regions(self, scope: Region) -> list[Region]:
        return [scope]

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        earlier = context.take_earlier()
        # Another thread may have got further since this job looked.
        pieces = _pieces(earlier) if earlier and earlier.shape[0] < len(scope[0]) else []
        start, first = sum(p.shape[0] for p in pieces), pieces[-1].count if pieces else 0
        source = region_view(self.inputs[0], (Stride(start, len(scope[0])), *scope[1:]))
        pieces.append((yield from label_runs(source, *self._settings, first, context)))
        return concatenate(pieces, 0)


def _pieces(replacement: Any) -> list[Painted]:
    """Of some frames each."""
    return list(replacement.inputs or [replacement])


def _count(inputs: list[Node], context: Context) -> Passes[int]:
    yield from ()
    return _pieces(inputs[0])[-1].count


class Labels(Array):
    """What `label` returns: an `Array` that also knows how many labels it has."""

    __slots__ = ()

    @property
    def count(self) -> int:
        """The number of labels. Finding it reads the input, unless that was done before."""
        if not self.ndim:
            return int(self)
        return int(run_passes([self._expression.node], _count, "labelling")) if self.size else 0

    def __iter__(self) -> Iterator[Array]:
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        # Only the caller's instruction tells `labels, n = ...` from a loop over the planes.
        if (dis.opname[operation], count) == ("UNPACK_SEQUENCE", 2):
            if len(self) != 2:
                raise ValueError(_NOT_A_PAIR)
            warn(f"{_NOT_A_PAIR}. This unpacked the two planes; for those, index the result")
        return super().__iter__()

    def _wrap(self, result: Any) -> Any:
        return Array(self._expression)._wrap(result)


@explaining_keywords
def label(
    a: Any,
    connectivity: int | None = 1,
    *,
    structure: Any = None,
    output: Any = None,
    axes: Any = None,
    by_value: bool = False,
) -> Labels:
    """Numbers the connected groups of non-zero values, exactly as `scipy.ndimage.label` does.

    `connectivity` is along how many axes a neighbour may differ: 1 joins faces, 2 also edges, and
    None everything. Only the spatial axes, or `axes`, join; so frames never share a label. With
    `by_value` only equal values join, as in `skimage.measure.label`. Any of SciPy's symmetric
    structures may stand for `connectivity`, as `structure`. `output` can only be int32.

    The input is read once, when its labels or `.count` are first needed; a frame needs only the
    frames before it. Any part of the result is then drawn from its runs, without reading again.

    >>> import slabwise as sw
    >>> labels = sw.label([[1, 0, 1], [0, 1, 1], [0, 0, 0]])
    >>> labels.compute(), labels.count
    (array([[1, 0, 2],
           [0, 2, 2],
           [0, 0, 0]], dtype=int32), 2)
    """
    array = to_expression(a)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"labelling needs a mask or real numbers, not {array.dtype}")
    if as_dtype(output, LABEL) != LABEL:
        raise TypeError(f"labels are {LABEL}; for another dtype, use sw.label(...).astype(dtype)")
    neighbours: int | IntArray
    if structure is None:
        joined = list(mixed_axes(array, axes))
        neighbours = _checked(connectivity, array, axes, max(len(joined), 1))
    elif not isinstance(connectivity, int) or connectivity != 1:
        raise TypeError("give a connectivity or a structure, but not both")
    else:
        steps = _symmetric_steps(array, structure, axes)
        joined, connectivity = read.connections(steps)
        neighbours = connectivity or steps
    joined = [axis for axis in joined if array.shape[axis] > 1]
    if len(joined) > MAX_JOINED_AXES:
        raise ValueError(f"labelling joins {len(joined)} axes, and the limit is {MAX_JOINED_AXES}")
    if array.ndim:
        node: Node = _Label(array.node, joined, neighbours, by_value and array.dtype != bool)
    else:
        node = elementwise.astype(elementwise.astype(array, bool), LABEL).node
    return Labels(Expression(node, replace(array.meta, kind="labels", fill_value=None, attrs={})))


def _symmetric_steps(array: Expression, structure: Any, axes: Any) -> IntArray:
    kernel, origins = read.expanded(array, "structure", structure, 0, axes)
    steps = read.steps_of(kernel, origins)
    if np.abs(steps).max(initial=0) > 1:
        raise ValueError(
            f"the structure has the shape {np.shape(structure)}, and may only join voxels that "
            "share faces, edges or corners; give it a length of 3 along each axis"
        )
    if not np.array_equal(steps, -steps[::-1]):
        raise ValueError(
            "the structure must be symmetric about its centre, so that it joins faces, edges or "
            "corners both ways; use structure | np.flip(structure)"
        )
    return steps


def _checked(connectivity: Any, array: Expression, axes: Any, most: int) -> int:
    if connectivity is None:
        return most
    if np.ndim(connectivity):
        raise ValueError(
            f"connectivity must be from 1 (faces) to {most} (corners); give an array as structure="
        )
    # A program may count the wells or the stage positions too, and then means corners.
    others = sum(axis.name not in ("t", "c") for axis in array.meta.axes) if axes is None else 0
    if not 1 <= operator.index(connectivity) <= max(most, others):
        raise ValueError(
            f"connectivity must be from 1 (faces) to {most} (corners), not {connectivity!r}"
        )
    return min(operator.index(connectivity), most)
