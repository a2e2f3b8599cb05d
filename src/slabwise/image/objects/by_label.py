"""SciPy's measurements of labelled objects, with its arguments and its types of result.

They are computed at once. As in SciPy every axis counts, so a label that appears in several frames
is one object, and a position has an entry for each axis. `measure` keeps frames apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.applying import compute
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.rearranging import expand_dims
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.wrapping import to_expression
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.messages.text import format_bytes
from slabwise.graph.node import Values
from slabwise.image import filter_arguments as read
from slabwise.image.objects import label_sums
from slabwise.runtime import machine

_POINTER_BYTES = 8


def _sums(arrays: list[Expression], has_deviations: bool = False) -> label_sums.Sums:
    """Of labels and then any images, over all axes. Negative labels count as background."""
    labels, *images = (array if array.ndim else expand_dims(array, 0) for array in arrays)
    if labels.dtype.kind == "i":
        labels = elementwise.apply_ufunc(np.maximum, [labels, 0])
    nodes = [array.node for array in (labels, *images)]
    extras = label_sums.Extras(has_deviations=has_deviations)
    sums: label_sums.Sums = run_passes(
        nodes, lambda ready, _: label_sums.sum_labels(ready, 0, extras), "measuring"
    )
    return sums


def _numbered(labels: Values, keys: Values) -> Values:
    """One more than each label's place in the sorted `keys`, or 0 if it is not among them."""
    places = np.searchsorted(keys[:-1], labels)
    return np.where(keys[places] == labels, places + 1, 0)


class _Totals(NamedTuple):
    """Each has the shape of the index. An absent label has zeros."""

    counts: Values
    sums: Values
    moments: Values
    """With a first axis more: the sums of each value times its position."""
    deviations: Values


class _Request(NamedTuple):
    """The arguments that the measurements share, with both arrays in one shape."""

    image: Expression
    labels: Expression | None
    wanted: Values | None

    @classmethod
    def of(cls, name: str, input: Any, labels: Any, index: Any) -> _Request:
        image = read.filterable(name, input, "biufc")
        if labels is None:
            return cls(image, None, None)
        wanted = None if index is None else np.asarray(index)
        if wanted is not None and wanted.dtype.kind not in "biuf":
            raise TypeError(f"index must be a label or a sequence of labels, not {index!r}")
        is_sequence = wanted is not None and wanted.ndim
        if is_sequence and (image.dtype.kind == "c" or image.dtype.itemsize > 8):
            raise TypeError(
                f"with a sequence as index, {name} needs real numbers of up to 64 bits, not "
                f"{image.dtype}"
            )
        given = read.filterable(name, labels)
        # Nothing is multiplied. This checks that the shapes, the axes and the places agree.
        shape = elementwise.apply_ufunc(np.multiply, [image, given]).shape
        return cls(image.broadcast_to(shape), given.broadcast_to(shape), wanted)

    @property
    def is_one_group(self) -> bool:
        return self.wanted is None or not self.wanted.ndim

    def members(self) -> Any:
        """A mask of the one group of voxels, or True for all of them."""
        if self.labels is None:
            return True
        if self.wanted is None:
            return elementwise.apply_ufunc(np.greater, [self.labels, 0])
        return elementwise.apply_ufunc(np.equal, [self.labels, self.wanted])

    def totals(self, has_deviations: bool = False) -> _Totals:
        """Those of each label in a sequence, from one pass."""
        assert self.labels is not None
        assert self.wanted is not None
        labels = self.labels
        with np.errstate(all="ignore"):
            ids = self.wanted.astype(labels.dtype)
        can_occur = ids == self.wanted
        if not ids.size:
            labels = elementwise.astype(elementwise.astype(labels, bool), np.uint8)
        elif labels.dtype.kind not in "iu" or ids.min() < 1:
            # The pass takes only positive integers, and leaves out the background.
            keys = np.unique(ids)
            labels = elementwise.apply("number", _numbered, [labels], inner_bytes=32, keys=keys)
            ids = _numbered(ids, keys)
        sums = _sums([labels, self.image], has_deviations)
        rows = np.where(
            can_occur & np.isin(ids, sums.labels), np.searchsorted(sums.labels, ids), -1
        )
        (table,) = sums.intensities
        deviations = sums.deviations[0] if has_deviations else np.zeros(len(table))
        columns = np.column_stack([sums.extents[:, 0], deviations, table[:, 2:]])
        # An absent label gets the row of zeros that is added at the end.
        counts, deviations, total, *moments = np.pad(columns, [(0, 1), (0, 0)]).T[:, rows]
        return _Totals(counts, total, np.array(moments), deviations)


@explaining_keywords
def sum_labels(input: Any, labels: Any = None, index: Any = None) -> Any:
    """`scipy.ndimage.sum_labels`, computed now: the sum of `input` over each label in `index`.

    One label as `index` gives a number, and a sequence gives an array of float64. Without `index`
    all positive labels count as one, and without `labels` the whole array does.

    >>> import slabwise as sw
    >>> sw.sum_labels([1, 2, 3, 4], [1, 1, 0, 2], [1, 2, 3])
    array([3., 4., 0.])
    """
    request = _Request.of("sum_labels", input, labels, index)
    if request.is_one_group:
        return compute(REDUCTIONS["sum"](request.image, where=request.members()))[0][()]
    return request.totals().sums


def _variance(name: str, input: Any, labels: Any, index: Any) -> Any:
    request = _Request.of(name, input, labels, index)
    if request.is_one_group:
        wide = np.promote_types(request.image.dtype, np.float64)
        spread = REDUCTIONS["var"](elementwise.astype(request.image, wide), where=request.members())
        return compute(spread)[0].astype(wide)[()]
    totals = request.totals(has_deviations=True)
    return totals.deviations / totals.counts


@explaining_keywords
def variance(input: Any, labels: Any = None, index: Any = None) -> Any:
    """`scipy.ndimage.variance`, computed now. The arguments are those of `sum_labels`.

    >>> import slabwise as sw
    >>> sw.variance([1, 5, 3, 4], [1, 1, 0, 2], [1, 2])
    array([4., 0.])
    """
    return _variance("variance", input, labels, index)


@explaining_keywords
def standard_deviation(input: Any, labels: Any = None, index: Any = None) -> Any:
    """`scipy.ndimage.standard_deviation`, computed now: the root of `variance`."""
    return np.sqrt(_variance("standard_deviation", input, labels, index))


@explaining_keywords
def center_of_mass(input: Any, labels: Any = None, index: Any = None) -> Any:
    """`scipy.ndimage.center_of_mass`, computed now. The arguments are those of `sum_labels`.

    A centre is a tuple with a position in voxels for each axis, frames included. A sequence as
    `index` gives a list of them.

    >>> import slabwise as sw
    >>> [float(at) for at in sw.center_of_mass([[0, 1, 3], [0, 0, 0]])]
    [0.0, 1.75]
    """
    request = _Request.of("center_of_mass", input, labels, index)
    if not request.image.ndim:
        raise ValueError("center_of_mass needs an array that has axes")
    if not request.is_one_group:
        totals = request.totals()
        return [tuple(centre) for centre in (totals.moments / totals.sums).T]
    image = request.image
    group = elementwise.astype(request.members(), np.uint8).broadcast_to(image.shape)
    is_complex = image.dtype.kind == "c"
    parts = [elementwise.real(image), elementwise.imag(image)] if is_complex else [image]
    parts = [elementwise.astype(part, float) if part.dtype.itemsize > 8 else part for part in parts]
    real, *imaginary = (table[:, 2:].sum(axis=0) for table in _sums([group, *parts]).intensities)
    total, *moments = real + 1j * imaginary[0] if is_complex else real
    return tuple(moment / total for moment in moments)


@explaining_keywords
def find_objects(input: Any, max_label: int = 0) -> list[tuple[slice, ...] | None]:
    """`scipy.ndimage.find_objects`, computed now: the bounding box of each label, as slices.

    The list has an entry for each label from 1 to the highest, or to `max_label`, which is None
    where the label is absent. For a few large ids, use `sw.measure`.

    >>> import slabwise as sw
    >>> sw.find_objects([0, 3, 3, 1])
    [(slice(3, 4, None),), None, (slice(1, 3, None),)]
    """
    labels = to_expression(input)
    if labels.dtype.kind not in "biu":
        raise TypeError(f"labels must be integers, not {labels.dtype}; use .astype(...)")
    max_label = read.integer("max_label", max_label)
    sums = _sums([elementwise.astype(labels, np.uint8) if labels.dtype == bool else labels])
    count = int(max_label if max_label > 0 else sums.labels.max(initial=0))
    if count * _POINTER_BYTES > (free := machine.free_memory_bytes()):
        raise MemoryError(
            f"a list with an entry for each label up to {count:,} does not fit in the "
            f'{format_bytes(free)} that is free; use sw.measure(labels, properties=["bbox"])'
        )
    boxes: list[tuple[slice, ...] | None] = [None] * count
    _, starts, stops = (part.tolist() for part in np.split(sums.extents[:, 1:], 3, axis=1))
    for label, start, stop in zip(sums.labels.tolist(), starts, stops):
        if label <= count:
            boxes[label - 1] = tuple(map(slice, start, stop))[: labels.ndim]
    return boxes
