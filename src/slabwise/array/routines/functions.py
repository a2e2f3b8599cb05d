"""The NumPy functions that work on an `Array`. Any other raises, and never loads the array."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.routines import (
    compositions,
    indexing,
    joining,
    products,
    rearranging,
    reshaping,
    searching,
    sorting,
)
from slabwise.array.routines.cumulative import accumulate
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.statistics import counting
from slabwise.array.statistics.percentiles import whole_percentile
from slabwise.array.wrapping import from_node, is_lazy, to_expression, to_operand
from slabwise.engine.computing import compute_nodes


def _size(a: Any, axis: Any = None) -> int:
    array = to_expression(a)
    return math.prod(array.shape[i] for i in array.axis_numbers(axis))


def _result_type(*arguments: Any) -> np.dtype[Any]:
    return np.result_type(*(a.dtype if is_lazy(a) else a for a in arguments))


def _everywhere(flags: Any) -> bool:
    return bool(compute_nodes([REDUCTIONS["all"](flags).node])[0])


def _array_equal(a1: Any, a2: Any) -> bool:
    """Compares values by position, whatever the axes are called."""
    a, b = (from_node(to_expression(x).node) for x in (a1, a2))
    return a.shape == b.shape and _everywhere(elementwise.call(np.equal, a, b))


def _allclose(a: Any, b: Any, *tolerances: Any, **more: Any) -> bool:
    a, b = (from_node(x._expression.node) if hasattr(x, "_expression") else x for x in (a, b))
    return _everywhere(elementwise.isclose(a, b, *tolerances, **more))


def _quantile(
    function: Any, a: Any, q: Any, axis: Any = None, out: Any = None, **keywords: Any
) -> Any:
    return sorting.quantiles(function, a, q, axis=axis, out=out, **keywords)


def _median(function: Any, a: Any, axis: Any = None, out: Any = None, **keywords: Any) -> Any:
    return sorting.quantiles(function, a, axis=axis, out=out, **keywords)


def _percentile(
    function: Any, a: Any, q: Any, axis: Any = None, *rest: Any, **keywords: Any
) -> Any:
    """A percentile over all axes is computed at once, and one along some axes stays lazy."""
    if axis is None and not rest and keywords in ({}, {"method": "linear"}):
        return whole_percentile(a, q, None, "nan" if function is np.nanpercentile else None)
    return _quantile(function, a, q, axis, *rest, **keywords)


def _skipping_nan(ufunc: np.ufunc, a: Any, *arguments: Any, **keywords: Any) -> Any:
    if (array := to_expression(a)).dtype.kind in "fc":
        array = elementwise.where(elementwise.call(np.isnan, array), ufunc.identity, array)
    return accumulate(ufunc, array, *arguments, **keywords)


def _broadcast_arrays(*arrays: Any) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(to_operand(array).broadcast_to(shape) for array in arrays)


def _of_values(function: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """Applies `function` to each value of `x`, with the same other arguments for all of them."""
    named = inspect.signature(function).bind(x, *arguments, **keywords).arguments
    elementwise.refuse_out(named.get("out"))
    if not is_lazy(x):
        raise TypeError(
            f"np.{function.__name__} is lazy only in its first argument, and needs the others "
            "in memory; call .compute() on those"
        )
    _, *others = ((name, np.array(v) if np.ndim(v) else v) for name, v in named.items())
    found = elementwise.apply(function.__name__, function, [x], **dict[str, Any](others))
    return replace(found, meta=replace(found.meta, kind="image"))


def _unique_counts(x: Any) -> Any:
    """As in `np.unique_counts`, each NaN counts as a value of its own."""
    values, counts = counting.unique(x, return_counts=True)
    repeats = np.where(values != values, counts, 1)
    named = type(np.unique_counts([]))
    return named(values.repeat(repeats), (counts // repeats).repeat(repeats))


def _same_names(module: Any, names: str) -> dict[Any, Callable[..., Any]]:
    return {getattr(np, name): getattr(module, name) for name in names.split()}


_OF_VALUES = np.digitize, np.interp, np.angle, np.sinc, np.isposinf, np.isneginf
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.astype: elementwise.astype,
    np.clip: elementwise.clip,
    np.where: lambda mask, *choices: (
        elementwise.where(mask, *choices) if choices else searching.nonzero(mask)
    ),
    np.isin: elementwise.isin,
    np.isclose: elementwise.isclose,
    np.array_equal: _array_equal,
    np.allclose: _allclose,
    np.round: elementwise.round_,
    np.around: elementwise.round_,
    np.nan_to_num: elementwise.nan_to_num,
    np.real: elementwise.real,
    np.imag: elementwise.imag,
    np.transpose: rearranging.transpose,
    np.swapaxes: rearranging.swapaxes,
    np.moveaxis: rearranging.moveaxis,
    np.flip: rearranging.flip,
    np.flipud: lambda m: rearranging.flip(m, 0),
    np.fliplr: lambda m: rearranging.flip(m, 1),
    np.rot90: rearranging.rot90,
    np.squeeze: rearranging.squeeze,
    np.expand_dims: rearranging.expand_dims,
    np.broadcast_to: rearranging.broadcast_to,
    np.stack: joining.stack,
    np.hstack: joining.hstack,
    np.vstack: joining.vstack,
    np.pad: joining.pad,
    np.full_like: joining.full_like,
    np.zeros_like: joining.zeros_like,
    np.empty_like: joining.zeros_like,
    np.ones_like: joining.ones_like,
    np.take: indexing.take,
    **{getattr(np, name): reduction for name, reduction in REDUCTIONS.items()},
    np.amin: REDUCTIONS["min"],
    np.amax: REDUCTIONS["max"],
    np.cumsum: functools.partial(accumulate, np.add),
    np.cumprod: functools.partial(accumulate, np.multiply),
    np.histogram: counting.histogram,
    np.bincount: counting.bincount,
    np.unique: counting.unique,
    **{own: functools.partial(_percentile, own) for own in (np.percentile, np.nanpercentile)},
    **{own: functools.partial(_quantile, own) for own in (np.quantile, np.nanquantile)},
    **{own: functools.partial(_median, own) for own in (np.median, np.nanmedian)},
    **_same_names(reshaping, "reshape ravel repeat tile block diff"),
    **_same_names(sorting, "sort argsort take_along_axis"),
    **_same_names(products, "dot tensordot"),
    **_same_names(searching, "nonzero argwhere flatnonzero searchsorted"),
    **_same_names(compositions, "concatenate append roll compress column_stack dstack unstack"),
    **_same_names(compositions, "split array_split matrix_transpose diagonal trace select"),
    **_same_names(compositions, "average outer cov corrcoef"),
    np.tril: functools.partial(compositions.triangle, np.greater_equal),
    np.triu: functools.partial(compositions.triangle, np.less_equal),
    np.cumulative_sum: functools.partial(compositions.cumulative, np.add),
    np.cumulative_prod: functools.partial(compositions.cumulative, np.multiply),
    **{own: functools.partial(_of_values, own) for own in _OF_VALUES},
    np.unique_values: lambda x: _unique_counts(x).values,
    np.unique_counts: _unique_counts,
    np.can_cast: lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting),
    np.nancumsum: functools.partial(_skipping_nan, np.add),
    np.nancumprod: functools.partial(_skipping_nan, np.multiply),
    np.broadcast_arrays: _broadcast_arrays,
    np.copy: to_expression,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: _size,
    np.result_type: _result_type,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
}


def unsupported(name: str) -> TypeError:
    return TypeError(
        f"{name} is not supported on slabwise arrays; if the array fits in memory, "
        "call .compute() on it first, and otherwise see sw.apply_gufunc"
    )
