"""NumPy's functions that find positions. They compute at once."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.array.routines.rearranging import expand_dims
from slabwise.array.wrapping import to_expression
from slabwise.engine.computing import compute_nodes
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.grids import bounded_grid, subdivided
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Region
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints, Fold, Passes
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.graph.nodes.view import part_of


class Unsorted(ValueError):
    """Values that bisection has read are out of order."""


def _listed(region: Region, values: Sequence[Values], run: Run) -> list[tuple[Values, ...]]:
    flags, *others = values
    index = np.unravel_index(np.flatnonzero(flags), flags.shape)
    places = np.stack([own + part.first for own, part in zip(index, region)], axis=1)
    return [(places, *(own[index] for own in others))] if len(places) else []


def listed_voxels(nodes: Sequence[Node]) -> Passes[list[Values]]:
    """The places where the first node is true, in no fixed order, and the others' values there."""
    parts = yield Fold(nodes, _listed, operator.iadd, constraints=Constraints(bytes_per_value=2))
    empty = np.empty((0, len(nodes[0].shape)), np.int64), *(np.empty(0, n.dtype) for n in nodes[1:])
    return [np.concatenate(columns) for columns in zip(empty, *(parts or ()))]


def flatnonzero(a: Any) -> IntArray:
    array = to_expression(a)
    array = array if array.ndim else expand_dims(array, 0)
    if not array.node.size:
        return np.empty(0, np.intp)
    (places,) = run_passes([array.node], lambda nodes, _: listed_voxels(nodes), "searching")
    return np.sort(np.ravel_multi_index(tuple(places.T), array.shape), kind="stable")


def nonzero(a: Any) -> tuple[IntArray, ...]:
    if not (array := to_expression(a)).ndim:
        raise ValueError("nonzero needs an array that has axes; use np.flatnonzero")
    flat = flatnonzero(array)
    return np.unravel_index(flat, array.shape) if array.node.size else (flat,) * array.ndim


def argwhere(a: Any) -> IntArray:
    array = to_expression(a)
    return (
        np.stack(nonzero(array), 1) if array.ndim else np.empty((len(flatnonzero(a)), 0), np.intp)
    )


def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    """Bisects over the chunks, and raises if one that it reads is out of order."""
    array, wanted = to_expression(a), np.asarray(v)
    if array.ndim != 1:
        raise ValueError(f"searchsorted needs an array of one axis, not the shape {array.shape}")
    if (in_memory := array.node.values_in_memory()) is not None or not array.node.size:
        return np.searchsorted(
            np.empty(0, array.dtype) if in_memory is None else in_memory, wanted, side
        )
    size, flat = tuning.gather_cell_size, wanted.reshape(-1)
    (cuts,) = subdivided(bounded_grid(natural_grid([array.node]), array.shape, size), size)
    found = np.full(len(flat), array.shape[0], np.intp)
    pending = [
        (0, len(cuts), np.arange(len(flat)), np.empty(0, array.dtype), np.empty(0, array.dtype))
    ]
    while pending:
        low, high, asked, below, above = pending.pop()
        if low == high or not len(asked):
            continue
        start, stop = cuts.bounds(middle := (low + high) // 2)
        (values,) = compute_nodes([part_of(array.node, (slice(start, stop),))])
        line = np.concatenate([below, values, above])
        if (line[1:] < line[:-1]).any():
            raise Unsorted(f"searchsorted needs sorted values, and those from {start:,} are not")
        places = np.searchsorted(values, flat[asked], side)
        is_later = places == len(values)
        found[asked[~is_later]] = start + places[~is_later]
        pending.append((low, middle, asked[places == 0], below, values[:1].copy()))
        pending.append((middle + 1, high, asked[is_later], values[-1:].copy(), above))
    return found.reshape(wanted.shape)[()]
