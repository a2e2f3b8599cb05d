"""NumPy's functions that need whole lines of an array: sorting, quantiles, and picking."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.elementwise import astype, refuse_out
from slabwise.array.expression import Expression
from slabwise.array.routines.gufuncs import OverCores, over_cores
from slabwise.array.routines.rearranging import expand_dims, moveaxis, squeeze
from slabwise.array.routines.reductions import reduced_meta
from slabwise.array.routines.reshaping import flat_if_none, without_positions
from slabwise.array.statistics.percentiles import check_percentiles, percentiles_along
from slabwise.array.wrapping import from_node, to_expression, to_operand
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Region, Shape, resized
from slabwise.graph.barriers.barrier import PerFrame
from slabwise.graph.barriers.passes import Context, Passes
from slabwise.graph.barriers.reduction import reduced_shape
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.sources import InMemory, blank

LONGEST_SORTED = 2**22
"""The quantiles of more values than this are found by counting, in a few passes."""


def _along_lines(
    name: str,
    function: Callable[..., Any],
    arrays: list[Expression],
    axis: int,
    dtype: np.dtype[Any],
) -> Expression:
    """`function` works along the last axis, and its result has the shape of the last array."""
    nodes, first = [moveaxis(array, axis, -1).node for array in arrays], arrays[0]
    node = OverCores(name, function, nodes, first.ndim - 1, nodes[-1].shape[-1:], dtype)
    moved = moveaxis(over_cores(node, from_node(node).meta), -1, axis)
    return Expression(moved.node, without_positions(first.meta, axis))


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Expression:
    array, number = flat_if_none(a, axis)
    return _along_lines(
        "sort", functools.partial(np.sort, kind=kind, stable=stable), [array], number, array.dtype
    )


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Expression:
    """Equal values always keep their order, which any `kind` allows."""
    array, number = flat_if_none(a, axis)
    found = _along_lines(
        "argsort", functools.partial(np.argsort, stable=True), [array], number, np.dtype(np.intp)
    )
    return replace(found, meta=replace(found.meta, kind="image").with_new_values())


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Expression:
    (array, number), positions = flat_if_none(arr, axis), to_operand(indices)
    if positions.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if positions.ndim != array.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    pair = [array, positions]
    try:
        loop = np.broadcast_shapes(*(resized(own.shape, number, 1) for own in pair))
    except ValueError:
        raise IndexError(f"the shapes {array.shape} and {positions.shape} do not match") from None
    pair = [own.broadcast_to(resized(loop, number, own.shape[number])) for own in pair]
    pick = functools.partial(np.take_along_axis, axis=-1)
    found = _along_lines("take_along_axis", pick, pair, number, array.dtype)
    axes = list(found.meta.axes)
    for i, theirs in enumerate(positions.meta.axes):
        is_theirs = theirs.name and (i == number or not axes[i].name)
        if is_theirs and theirs.name not in (own.name for own in axes):
            axes[i] = theirs.without_place()
    return replace(found, meta=replace(found.meta, axes=tuple(axes)))


def _called(
    function: Callable[..., Any], count: int, arguments: Any, keywords: Any, values: Values
) -> Any:
    """Calls a quantile function on the last `count` axes, and moves the axes of `q` to the end."""
    found = function(values, *arguments, axis=tuple(range(-count, 0)), **keywords)
    added = np.ndim(found) - (values.ndim - count)
    return np.moveaxis(found, range(added), range(-added, 0))


class _Counted(PerFrame):
    """Percentiles along long axes, which it keeps with length one. The axes of `q` come last."""

    name = "percentiles"

    def __init__(self, source: Node, axes: Shape, q: Any, skip: str | None) -> None:
        shape = reduced_shape(source.shape, axes)
        dtype = np.asarray(np.percentile(np.zeros(1, source.dtype), q)).dtype
        super().__init__(shape + np.shape(q), dtype, [source], axes)
        self._q, self._skip = q, skip

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        found = yield from percentiles_along(
            self.parts(scope), context, self.axes, self._q, self._skip
        )
        return blank(tuple(map(len, scope)), self.dtype) if context.is_outline else InMemory(found)


def quantiles(
    function: Callable[..., Any],
    a: Any,
    *q: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **method: Any,
) -> Expression:
    """`function` is NumPy's median, percentile or quantile, or its form that skips NaN."""
    refuse_out(out)
    method.pop("overwrite_input", None)
    if method.pop("weights", None) is not None:
        raise TypeError(f"{function.__name__} of a slabwise array does not take 'weights'")
    array, name, q = to_expression(a), function.__name__, tuple(map(_fixed, q))
    axes = tuple(sorted(array.axis_numbers(axis)))
    probe = np.asarray(function(np.zeros((1, 2), array.dtype), *q, axis=1, **method))
    core, rank = probe.shape[:-1], array.ndim - len(axes)
    if math.prod(array.shape[i] for i in axes) <= LONGEST_SORTED:
        lines = moveaxis(array, axes, range(rank, array.ndim)).node
        call = functools.partial(_called, function, len(axes), q, method)
        node = OverCores(name, call, [lines], rank, core, probe.dtype)
        found = over_cores(node, from_node(node).meta)
        found = expand_dims(found, axes) if axes else found
    else:
        if method.get("method", "linear") != "linear" or {*method} - {"method"}:
            raise TypeError(f"{name} of over {LONGEST_SORTED:,} values takes only method='linear'")
        percents = 50 if not q else q[0] * (100 if "quantile" in name else 1)
        check_percentiles(array, percents)
        counted = _Counted(array.node, axes, percents, "nan" if "nan" in name else None)
        found = astype(from_node(counted), probe.dtype)
    meta = reduced_meta(array, axes)
    found = Expression(
        found.node, replace(meta, axes=(*meta.axes, *[Axis(is_space=False)] * len(core)))
    )
    found = found if keepdims else squeeze(found, axes)
    return moveaxis(found, range(-len(core), 0), range(len(core))) if core else found


def _fixed(q: Any) -> Any:
    """A copy of `q`. A Python number stays one, since it then takes on the values' precision."""
    return q if type(q) in (int, float) else np.array(q)
