"""`scipy.ndimage.label`, for arrays of any size."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import to_expression
from slabwise.geometry.warning import warn
from slabwise.graph.node import Node
from slabwise.graph.prepared import Findings, Prepared
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import as_dtype, mixed_axes
from slabwise.image.objects.label_blocks import LABEL, Painted
from slabwise.image.objects.label_joining import Labelling
from slabwise.kernels.devices.device import Device

MAX_JOINED_AXES = 8
_NOT_A_PAIR = (
    "sw.label returns the labels alone, where SciPy returns a pair; write labels = sw.label(...), "
    "and their number is labels.count"
)


class _Label(Prepared):
    name = "label"
    reads_input_again = False

    def __init__(self, source: Node, joined: list[int], connectivity: int, by_value: bool) -> None:
        super().__init__(source, LABEL)
        self._settings = joined, connectivity, by_value

    def runs_on(self, device: Device) -> bool:
        return True

    def room_bytes(self, allowed_bytes: int) -> int:
        return min(allowed_bytes, 64 * self.size + 2**12)

    def prepare(self, findings: Findings, room_bytes: int) -> None:
        findings.value = Labelling(self.inputs[0], *self._settings, room_bytes).run()
        findings.held_bytes = findings.value.shelf.held_bytes

    def stand_in(self, findings: Findings) -> Node:
        return Painted(self.inputs[0], findings)


class Labels(Array):
    """What `label` returns: an `Array` that also knows how many labels it has."""

    __slots__ = ()

    @property
    def count(self) -> int:
        """The number of labels. Finding it reads the input, unless that was done before."""
        node = self._expression.node
        if not self.size:
            return 0
        assert isinstance(node, Prepared)
        self[(0,) * self.ndim].compute()
        *_, findings = node.latest.values()
        return int(findings.value.count)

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
    `by_value` only equal values join, as in `skimage.measure.label`. SciPy's `structure` may
    stand for `connectivity`, if `generate_binary_structure` gives it. `output` can only be int32.

    The input is read once, when the first label or `.count` is needed. Any part of the result is
    then drawn from its runs, without reading it again.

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
    if not array.ndim:
        raise ValueError("labelling needs an array that has axes")
    if as_dtype(output, LABEL) != LABEL:
        raise TypeError(f"labels are {LABEL}; for another dtype, use sw.label(...).astype(dtype)")
    if structure is None:
        joined = list(mixed_axes(array, axes))
        connectivity = _checked(connectivity, array, axes, max(len(joined), 1))
    elif not isinstance(connectivity, int) or connectivity != 1:
        raise TypeError("give a connectivity or a structure, but not both")
    else:
        kernel, origins = read.expanded(array, "structure", structure, 0, axes)
        joined, connectivity = read.connections(kernel.astype(bool), origins)
    joined = [axis for axis in joined if array.shape[axis] > 1]
    if len(joined) > MAX_JOINED_AXES:
        raise ValueError(f"labelling joins {len(joined)} axes, and the limit is {MAX_JOINED_AXES}")
    node = _Label(array.node, joined, connectivity, by_value and array.dtype != bool)
    return Labels(Expression(node, replace(array.meta, kind="labels", fill_value=None, attrs={})))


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
