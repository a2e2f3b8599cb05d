"""NumPy's functions that are a few calls of the others, and so need no node of their own."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines import indexing, joining
from slabwise.array.routines.cumulative import accumulate
from slabwise.array.routines.products import matmul
from slabwise.array.routines.rearranging import expand_dims, moveaxis, squeeze, swapaxes, transpose
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.routines.reshaping import flat_if_none, ravel, reshape
from slabwise.array.wrapping import from_node, to_expression, to_operand
from slabwise.geometry.regions import resized


def _plain(a: Any) -> Expression:
    """An operand without its metadata, for where its axes meet others of different names."""
    return from_node(to_operand(a).node)


def concatenate(arrays: Iterable[Any], axis: Any = 0, *rest: Any, **more: Any) -> Expression:
    if axis is None:
        arrays, axis = [ravel(to_operand(array)) for array in arrays], 0
    return joining.concatenate(arrays, axis, *rest, **more)


def append(arr: Any, values: Any, axis: Any = None) -> Expression:
    return concatenate([arr, values], axis)


def roll(a: Any, shift: Any, axis: Any = None) -> Expression:
    array = to_expression(a)
    if axis is None and array.ndim != 1:
        return reshape(joining.roll(ravel(array), shift, 0), array.shape)
    return joining.roll(array, shift, 0 if axis is None else axis)


def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Expression:
    return indexing.compress(condition, *flat_if_none(a, axis), out)


def column_stack(tup: Iterable[Any]) -> Expression:
    pieces = (expand_dims(own, tuple(range(own.ndim, 2))) for own in map(to_operand, tup))
    return joining.concatenate(pieces, 1)


def dstack(tup: Iterable[Any]) -> Expression:
    added = {0: (0, 1, 2), 1: (0, 2), 2: (2,)}
    pieces = (expand_dims(own, added.get(own.ndim, ())) for own in map(to_operand, tup))
    return joining.concatenate(pieces, 2)


def unstack(x: Any, *, axis: Any = 0) -> tuple[Expression, ...]:
    number = (array := to_expression(x)).axis_number(axis)
    return tuple(indexing.index_along(array, number, i) for i in range(array.shape[number]))


def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Expression]:
    number, cuts = (array := to_expression(ary)).axis_number(axis), indices_or_sections
    if not np.ndim(cuts):
        parts = np.array_split(np.broadcast_to(False, array.shape[number]), cuts)
        cuts = np.cumsum(list(map(len, parts)))[:-1]
    ends = itertools.pairwise([None, *np.asarray(cuts).tolist(), None])
    return [indexing.index_along(array, number, slice(*pair)) for pair in ends]


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Expression]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError("array split does not result in an equal division")
    return parts


def matrix_transpose(x: Any) -> Expression:
    if (array := to_expression(x)).ndim < 2:
        raise ValueError(f"a matrix needs two axes, and this array has {array.ndim}")
    return swapaxes(array, -1, -2)


def diagonal(a: Any, offset: int = 0, axis1: Any = 0, axis2: Any = 1) -> Expression:
    array, offset = moveaxis(a, (axis1, axis2), (-2, -1)), operator.index(offset)
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(array.shape[-2] - row, array.shape[-1] - column))
    return indexing.getitem(array, (..., steps + row, steps + column))


def trace(a: Any, offset: int = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Expression:
    return REDUCTIONS["sum"](diagonal(a, offset, axis1, axis2), -1, dtype)


def triangle(compare: np.ufunc, m: Any, k: int = 0) -> Expression:
    """Keeps the values whose row and column, less `k`, pass the comparison."""
    array = to_expression(m)
    rows, columns = np.arange(array.shape[-min(array.ndim, 2)]), np.arange(array.shape[-1])
    is_kept = elementwise.call(compare, rows[:, None], columns - k)
    return elementwise.where(is_kept, array, np.zeros((), array.dtype))


def cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, include_initial: bool = False, **more: Any
) -> Expression:
    if axis is None and to_expression(x).ndim > 1:
        raise ValueError("for an array of more than one axis, give `axis`")
    array, number = flat_if_none(x, axis)
    found = accumulate(ufunc, array, number, **more)
    if not include_initial:
        return found
    first = joining.constant(np.array(ufunc.identity, found.dtype), resized(found.shape, number, 1))
    return joining.concatenate([from_node(first), found], number)


def _selected(count: int, *values: Any) -> Any:
    return np.select(values[:count], values[count:-1], values[-1])


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Expression:
    choose = functools.partial(_selected, len(condlist))
    return elementwise.apply("select", choose, [*condlist, *choicelist, default])


def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Expression:
    """Where the weights add up to zero it gives NaN, and NumPy raises."""
    array = to_operand(a)
    if weights is None:
        return REDUCTIONS["mean"](array, axis, keepdims=keepdims)
    given, axes = to_operand(weights), array.axis_numbers(axis)
    if given.shape != array.shape:
        if axis is None or given.shape != tuple(array.shape[i] for i in axes):
            raise ValueError(f"weights of {given.shape} do not fit {array.shape} along axis {axis}")
        given = moveaxis(expand_dims(given, range(len(axes), array.ndim)), range(len(axes)), axes)
    at_least = ["f8"] if array.dtype.kind in "biu" else []
    dtype = np.result_type(array.dtype, given.dtype, *at_least)
    given = elementwise.astype(given, dtype)
    total, scale = (
        REDUCTIONS["sum"](own, axes, keepdims=keepdims)
        for own in (elementwise.call(np.multiply, array, given), given)
    )
    return elementwise.call(np.true_divide, total, scale)


def outer(a: Any, b: Any) -> Expression:
    return elementwise.call(np.multiply, expand_dims(ravel(_plain(a)), 1), ravel(_plain(b)))


def vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Expression:
    a, b = (moveaxis(to_operand(own), axis, -1) for own in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: vectors of {a.shape[-1]:,} and {b.shape[-1]:,} do not match")
    terms = elementwise.call(np.multiply, _conjugate(a), b)
    return REDUCTIONS["sum"](terms, -1, terms.dtype)


def _conjugate(array: Expression) -> Expression:
    return elementwise.call(np.conjugate, array) if array.dtype.kind == "c" else array


def _centred(m: Any, y: Any, rowvar: bool, dtype: Any) -> Expression:
    """A row for each variable, less its mean."""
    given = [_plain(own) for own in (m, y) if own is not None]
    if any(own.ndim > 2 for own in given):
        raise ValueError("a covariance needs arrays of one or two axes")
    dtype = dtype or np.result_type(*(own.dtype for own in given), np.float64)
    if not rowvar:
        # NumPy takes a single row in `y` for one variable, even then.
        given = [
            transpose(given[0]),
            *(y if y.shape[:1] == (1,) else transpose(y) for y in given[1:]),
        ]
    rows = joining.vstack(elementwise.astype(own, dtype) for own in given)
    return elementwise.call(np.subtract, rows, REDUCTIONS["mean"](rows, 1, keepdims=True))


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    *,
    dtype: Any = None,
) -> Expression:
    rows = _centred(m, y, rowvar, dtype)
    degrees = max(rows.shape[1] - ((0 if bias else 1) if ddof is None else ddof), 0)
    sums = matmul(rows, _conjugate(transpose(rows)))
    return squeeze(elementwise.call(np.multiply, sums, 1 / degrees if degrees else math.inf))


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Expression:
    rows = _centred(x, y, rowvar, dtype)
    if rows.dtype.kind == "c":
        raise TypeError("np.corrcoef of a slabwise array needs real numbers")
    norms = elementwise.call(np.sqrt, vecdot(rows, rows))
    ratios = elementwise.call(np.true_divide, matmul(rows, transpose(rows)), outer(norms, norms))
    return squeeze(elementwise.clip(ratios, -1, 1))
