"""Chooses the node for a matrix: one that goes axis by axis if it can, and else the sampler."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from slabwise.array.routines import rearranging
from slabwise.array.routines.joining import constant
from slabwise.array.wrapping import from_node
from slabwise.geometry.interpolation.sampling import Sampling, interpolation
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Shape, check_shape
from slabwise.graph.node import Node
from slabwise.image.transform.interpolating import by_parts, interpolated, refuse_extended
from slabwise.image.transform.places import Affine
from slabwise.image.transform.sampled import Sampled, Spline

_MOST_PERMUTED = 4


class Steps(NamedTuple):
    """Output `i` of `length` lies at `(i + before) * scale + after` on the input's axis."""

    length: int
    scale: float
    before: float
    after: float

    def sampling(self, size: int, spline: Spline, dtype: np.dtype[Any]) -> Sampling | None:
        """How to sample an axis of `size` voxels, or None if the axis stays as it is.

        Points that fall on the input's own voxels are copied, so that they stay exact.
        """
        mapping, start = self[1:], self.before * self.scale + self.after
        own = spline.sampling(max(size, 1), self.length, mapping, dtype)
        is_on_grid = self.scale % 1 == start % 1 == 0 and not own.changes_samples
        if not is_on_grid:
            return own
        if (self.length, self.scale, start) == (size, 1, 0):
            return None
        return interpolation(max(size, 1), self.length, (self.scale, 0, start), 0, spline.mode)


def along_axes(
    name: str, source: Node, steps: Mapping[int, Steps], spline: Spline, dtype: np.dtype[Any]
) -> Node:
    """The node that resamples each axis of `steps` on its own."""
    check_shape(tuple(own.length for own in steps.values()))
    samplings = {
        axis: own.sampling(source.shape[axis], spline, dtype) for axis, own in steps.items()
    }
    used = {axis: own for axis, own in samplings.items() if own}
    return interpolated(name, source, used, dtype, spline.cval)


def transformed(
    name: str,
    source: Node,
    axes: Shape,
    matrix: Floats,
    lengths: Shape,
    spline: Spline,
    dtype: np.dtype[Any],
) -> Node:
    """The node whose voxel `v` is the source's value at `matrix @ (*v, 1)`.

    The matrix acts on `axes`, which must ascend, and the result has `lengths` along them.
    """
    rank, by_axis = len(axes), dict(zip(axes, lengths))
    shape = tuple(by_axis.get(axis, n) for axis, n in enumerate(source.shape))
    # An axis of length 1 takes no step, in whatever direction it points.
    moves = (matrix[:, :rank] != 0) & (np.array(lengths) > 1)
    # A matrix that only scales, shifts and swaps axes is a transpose and then a pass per axis.
    for rows in itertools.islice(
        itertools.permutations(range(rank)), None if rank <= _MOST_PERMUTED else 1
    ):
        if moves[rows, range(rank)].sum() == moves.sum():
            taken = dict(zip(axes, (axes[row] for row in rows)))
            order = [taken.get(axis, axis) for axis in range(len(shape))]
            steps = {
                axes[i]: Steps(n, matrix[row, i] if n > 1 else 1.0, 0, matrix[row, rank])
                for i, (row, n) in enumerate(zip(rows, lengths))
            }
            turned = rearranging.transpose(from_node(source), order).node
            return along_axes(name, turned, steps, spline, dtype)
    # The sampler leaves out the axes that the matrix neither changes nor mixes with others.
    is_alone = (moves.sum(axis=0) == 1) & (moves.sum(axis=1) == 1) & moves.diagonal()
    used = [
        i
        for i, axis in enumerate(axes)
        if not is_alone[i]
        or Steps(lengths[i], matrix[i, i], 0, matrix[i, rank]).sampling(
            source.shape[axis], spline, dtype
        )
    ]
    places, acted = Affine(matrix[np.ix_(used, [*used, rank])]), tuple(axes[i] for i in used)

    def make(part: Node, own: Spline, real: np.dtype[Any]) -> Node:
        return Sampled(name, [part], acted, places, shape, acted, own, real)

    return sampled_by_parts(name, source, shape, spline, dtype, make)


def sampled_by_parts(
    name: str,
    source: Node,
    shape: Shape,
    spline: Spline,
    dtype: np.dtype[Any],
    make: Callable[[Node, Spline, np.dtype[Any]], Node],
) -> Node:
    """Checks that the sampler can take the source, and calls `make` for each real part of it."""
    check_shape(shape)
    for own in (source.dtype, dtype):
        if own.kind not in "biufc":
            raise TypeError(f"{name} needs numbers here, not {own}")
        refuse_extended(name, own)
    if 0 in shape:
        return constant(np.zeros((), dtype), shape)
    if not source.size:
        raise ValueError(f"{name} cannot fill {shape} from the empty shape {source.shape}")
    return by_parts(
        source, dtype, spline.cval, lambda part, real, c: make(part, spline._replace(cval=c), real)
    )
