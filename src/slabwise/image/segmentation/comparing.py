"""How well two label images agree: their overlap, and the distances between their surfaces."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import from_node, to_expression
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.metadata.aligning import aligned
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Region
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.image import filter_arguments as read
from slabwise.image.filters.grey import maximum_filter, minimum_filter
from slabwise.image.objects.measure import frame_columns
from slabwise.image.objects.properties import voxel_edges
from slabwise.runtime.options import setting

if TYPE_CHECKING:
    import pandas as pd

_BYTES_PER_VALUE = 64


def _surface(labels: Array) -> Array:
    """The voxels with a face towards another value, or towards the array's edge."""
    faces = {"footprint": read.neighbours(labels.ndim, 1), "mode": "constant"}
    is_rim: Array = minimum_filter(labels, **faces) != maximum_filter(labels, **faces)
    return is_rim & (labels != 0)


def _whole(values: Values) -> Values:
    if values.dtype.kind == "f" and not (np.isfinite(values).all() and (values % 1 == 0).all()):
        raise ValueError("labels must be whole numbers; for probabilities, take the argmax first")
    return values if values.dtype == np.uint64 else values.astype(np.int64)


def _part(region: Region, values: Sequence[Values], run: Run) -> list[Any]:
    """For one region: each label's size in `a`, in `b` and in both, and the surface voxels."""
    a, b, *rims = values
    found = (a[a != 0], b[b != 0], a[(a == b) & (a != 0)])
    sizes = [np.unique(own, return_counts=True) for own in found]
    corner = np.array([part.first for part in region])
    surfaces = [(_whole(own[rim]), np.argwhere(rim) + corner) for own, rim in zip((a, b), rims)]
    return [([(_whole(ids), counts) for ids, counts in sizes], surfaces)]


def _parts(inputs: list[Node], context: Context) -> Passes[list[Any]]:
    limits = Constraints(bytes_per_value=_BYTES_PER_VALUE)
    parts: list[Any] = yield Fold(inputs, _part, operator.iadd, constraints=limits)
    return parts


def _by_label(surfaces: Sequence[tuple[Values, Values]]) -> dict[int, Values]:
    labels, places = map(np.concatenate, zip(*surfaces))
    order = np.argsort(labels, kind="stable")
    ids, firsts = np.unique(labels[order], return_index=True)
    return dict(zip(ids.tolist(), np.split(places[order], firsts[1:])))


def _distances(a: Floats, b: Floats) -> tuple[float, float]:
    """The Hausdorff distance between two sets of points, and its 95th-percentile form."""
    from scipy.spatial import KDTree

    trees = (KDTree(own, balanced_tree=False, compact_nodes=False) for own in (b, a))
    workers = setting("workers") if len(a) > 2**14 else 1
    both = [tree.query(own, workers=workers)[0] for tree, own in zip(trees, (a, b))]
    return max(own.max() for own in both), max(np.percentile(own, 95) for own in both)


def _rows(a: Array, b: Array, spacing: Floats) -> list[tuple[Any, ...]]:
    """For each label of one frame: the label, its Dice score, and its two distances."""
    nodes = [to_expression(own).node for own in (a, b, _surface(a), _surface(b))]
    sizes, surfaces = zip(*run_passes(nodes, _parts, "comparing"))
    totals: list[Counter[int]] = [Counter(), Counter(), Counter()]
    for part in sizes:
        for total, (ids, counts) in zip(totals, part):
            total.update(dict(zip(ids.tolist(), counts.tolist())))
    (in_a, in_b, in_both), (of_a, of_b) = totals, map(_by_label, zip(*surfaces))
    return [
        (label, 2 * in_both[label] / (in_a[label] + in_b[label]))
        + (
            _distances(of_a[label] * spacing, of_b[label] * spacing)
            if in_a[label] and in_b[label]
            else (np.inf, np.inf)
        )
        for label in sorted(in_a | in_b)
    ]


@explaining_keywords
def compare_labels(a: Any, b: Any) -> pd.DataFrame:
    """A row for each label of either array: its Dice score, and its Hausdorff distances.

    Those are between the two surfaces, by the spacing. `hausdorff95` is the larger of the two
    directions' 95th percentiles. A label that one side lacks has a Dice of 0 and infinite
    distances. Frames get rows of their own. The surface voxels of one frame are held in memory.

    >>> import slabwise as sw
    >>> sw.compare_labels([1, 1, 1, 0, 2], [0, 1, 0, 0, 0])
       label  dice  hausdorff  hausdorff95
    0      1   0.5        1.0          1.0
    1      2   0.0        inf          inf
    """
    import pandas as pd

    pair = [read.numbers("compare_labels", own) for own in (a, b)]
    if (shape := pair[0].shape) != pair[1].shape:
        raise ValueError(
            f"the labels have the shapes {shape} and {pair[1].shape}; put one on the other's grid "
            "with sw.resample(a, like=b)"
        )
    meta = aligned([own.meta for own in pair], shape)
    if not (spatial := meta.spatial_axes):
        raise ValueError(f"labels need a spatial axis, and the axes are {meta.names}")
    _check_spacings(*pair)
    frames = [axis for axis in range(len(shape)) if axis not in spatial]
    meta.warn_of_mixing(spatial)
    spacing = voxel_edges([meta.axes[axis] for axis in spatial])
    first, second = (
        Array(rearranging.transpose(from_node(own.node), [*frames, *spatial])) for own in pair
    )
    rows = [
        (*frame, *row)
        for frame in (np.ndindex(first.shape[: len(frames)]) if first.size else ())
        for row in _rows(first[frame], second[frame], spacing)
    ]
    names, scores = [*frame_columns(meta, frames), "label"], ["dice", "hausdorff", "hausdorff95"]
    table = pd.DataFrame(rows, columns=names + scores)
    return table if rows else table.astype(dict.fromkeys(names, int) | dict.fromkeys(scores, float))


def _check_spacings(a: Expression, b: Expression) -> None:
    for mine, theirs in zip(a.meta.axes, b.meta.axes):
        sizes = [abs(own.spacing) * (millimetres_in(own.unit) or 1) for own in (mine, theirs)]
        sizes = sizes if mine.unit and theirs.unit else [abs(mine.spacing), abs(theirs.spacing)]
        if mine.is_calibrated and theirs.is_calibrated and abs(sizes[0] / sizes[1] - 1) > 1e-3:
            raise ValueError(
                f"the labels have the spacings {mine.spacing:g} and {theirs.spacing:g} along one "
                "axis; put one on the other's grid with sw.resample(a, like=b)"
            )
