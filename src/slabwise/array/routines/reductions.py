"""NumPy's reductions, lazily.

They are built from a few reducers and element-wise steps: a value that `where` or a `nan` form
leaves out is replaced by one that changes nothing, and a mean is a sum over a count.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines.joining import constant
from slabwise.array.routines.rearranging import expand_dims, squeeze
from slabwise.array.wrapping import to_expression, to_operand
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape
from slabwise.graph.barriers.reducers import ArgExtreme, ByUfunc, Reducer, Variance
from slabwise.graph.barriers.reduction import Reduction, reduced_shape
from slabwise.graph.node import Values
from slabwise.graph.nodes.gather import in_any_order
from slabwise.graph.programs.table import CHECKING

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


def reduced_meta(array: Expression, axes: Shape) -> Meta:
    """The metadata of a reduction's result, in which the reduced axes are kept with length one."""
    first = {axis: Selection.of_range(range(1)) for axis in axes}
    padded = tuple(max(n, 1) if axis in axes else n for axis, n in enumerate(array.shape))
    meta = array.meta.viewed(IndexMap.along(padded, first))
    for axis in axes:
        meta = meta.with_other_positions(axis)
    return replace(meta, kind="image").with_new_values()


class _Reducing:
    """One call of a reduction: its array, its axes and the values that count."""

    def __init__(self, a: Any, axis: Any, out: Any, where: Any, skips_nan: bool = False) -> None:
        elementwise.refuse_out(out)
        self.array = array = to_expression(a)
        self.axes = tuple(sorted(array.axis_numbers(axis)))
        self.shape = reduced_shape(array.shape, self.axes)
        self.count = math.prod(array.shape[axis] for axis in self.axes)
        self.mask = None
        if where is not True:
            self.mask = elementwise.astype(to_operand(where), bool, casting="safe").broadcast_to(
                array.shape
            )
        if skips_nan and array.dtype.kind in "fc":
            is_number = elementwise.call(np.equal, array, array)
            self.mask = (
                is_number
                if self.mask is None
                else elementwise.call(np.logical_and, self.mask, is_number)
            )

    def dtype_of(self, function: Callable[..., Any], **keywords: Any) -> np.dtype[Any]:
        """NumPy's result dtype, or its error."""
        probe = np.zeros((2, 1), self.array.dtype)
        result: Values = function(probe, axis=0, **keywords)
        return result.dtype

    def reduce(self, reducer: Reducer, *inputs: Expression, empty: Any = None) -> Expression:
        meta = reduced_meta(self.array, self.axes)
        if not self.count or not math.prod(self.shape):
            if not self.count and empty is None:
                raise ValueError(
                    f"zero-size array to reduction {reducer.name}, which has no identity"
                )
            value = np.full((), 0 if empty is None else empty, reducer.dtype)
            return Expression(constant(value, self.shape), meta)
        nodes = [x.node for x in inputs]
        # The order matters to a position, and to objects: a sum of strings joins them.
        if not isinstance(reducer, ArgExtreme) and not reducer.dtype.hasobject:
            nodes = in_any_order(nodes, self.axes)
        return Expression(Reduction(reducer, nodes, self.axes), meta)

    def fold(
        self, name: str, ufunc: np.ufunc, identity: Any, dtype: Any, wide: Any, values: Any = None
    ) -> Expression:
        values = self.array if values is None else values
        if self.mask is not None:
            values = elementwise.where(self.mask, values, np.array(identity).astype(values.dtype))
        return self.reduce(ByUfunc(name, ufunc, dtype, wide), values, empty=identity)

    def counted(self) -> Any:
        if self.mask is None:
            return self.count
        return self.reduce(ByUfunc("count", np.add, _INT64, _INT64), self.mask, empty=0)

    def result(self, kept: Expression, keepdims: bool) -> Expression:
        return kept if keepdims else squeeze(kept, self.axes)


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def _accumulation(ufunc: np.ufunc, name: str, skips_nan: bool) -> Callable[..., Expression]:
    def reduction(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Expression:
        call = _Reducing(a, axis, out, where, skips_nan)
        result = call.dtype_of(ufunc.reduce, dtype=dtype)
        values = call.array if dtype is None else elementwise.astype(call.array, result)
        total = call.fold(name, ufunc, ufunc.identity, result, _wide(result), values)
        if initial is not None:
            total = elementwise.call(ufunc, total, np.array(initial, result))
        return call.result(total, keepdims)

    return reduction


def _mean(skips_nan: bool) -> Callable[..., Expression]:
    def reduction(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Expression:
        call = _Reducing(a, axis, out, where, skips_nan)
        result = call.dtype_of(np.nanmean if skips_nan else np.mean, dtype=dtype)
        values, wide = call.array, _wide(result)
        if dtype is not None:
            values = elementwise.astype(values, result)
        elif values.dtype.kind in "biu" and call.count << (8 * values.dtype.itemsize) < 2**63:
            wide = _INT64
        total = call.fold("mean", np.add, 0, wide, wide, values)
        mean = elementwise.astype(elementwise.call(np.true_divide, total, call.counted()), result)
        return call.result(mean, keepdims)

    return reduction


def _spread(takes_root: bool, skips_nan: bool) -> Callable[..., Expression]:
    def reduction(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        correction: float | None = None,
    ) -> Expression:
        call = _Reducing(a, axis, out, where, skips_nan)
        result = call.dtype_of(np.var, dtype=dtype)
        if result.kind not in "fc" or call.array.dtype.kind not in "biufc":
            raise TypeError(f"a variance needs numbers and a float dtype, not {result}")
        ddof = ddof if correction is None else correction
        inputs = [call.array] if call.mask is None else [call.array, call.mask]
        spread = call.reduce(Variance(call.array.dtype, ddof), *inputs, empty=np.nan)
        if skips_nan and call.array.dtype.kind in "fc":
            # Too few values give NaN here, where `var` gives infinity.
            spread = elementwise.where(
                elementwise.call(np.isinf, spread), _nan_if_few(call, spread, ddof), spread
            )
        spread = elementwise.astype(
            elementwise.call(np.sqrt, spread) if takes_root else spread, result
        )
        return call.result(spread, keepdims)

    return reduction


def _nan_if_few(call: _Reducing, spread: Expression, ddof: float) -> Expression:
    return (
        elementwise.where(elementwise.call(np.greater, call.counted(), ddof), spread, np.nan)
        if ddof
        else spread
    )


def _extreme(ufunc: np.ufunc, name: str) -> Callable[..., Expression]:
    def reduction(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Expression:
        call = _Reducing(a, axis, out, where)
        dtype = call.dtype_of(ufunc.reduce)
        if initial is None and call.mask is not None:
            raise ValueError(f"{name} has no identity, so to use where= one has to give initial=")
        start = None if initial is None else np.array(initial, dtype)
        extreme = call.fold(name, ufunc, start, dtype, dtype)
        if start is not None:
            extreme = elementwise.call(ufunc, extreme, start)
        if ufunc in (np.fmin, np.fmax) and dtype.kind in "fc":
            extreme = elementwise.apply(CHECKING, _warn_of_nan, [extreme])
        # A projection of labels holds the same labels.
        extreme = replace(extreme, meta=replace(extreme.meta, kind=call.array.meta.kind))
        return call.result(extreme, keepdims)

    return reduction


def _warn_of_nan(values: Values) -> Values:
    if np.isnan(values).any():
        warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=1)
    return values


def _truth(ufunc: np.ufunc, name: str) -> Callable[..., Expression]:
    def reduction(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Expression:
        call = _Reducing(a, axis, out, where)
        truth = call.fold(name, ufunc, ufunc.identity, _BOOL, _BOOL, _nonzero(call.array))
        return call.result(truth, keepdims)

    return reduction


def _nonzero(array: Expression) -> Expression:
    return elementwise.astype(array, bool)


def count_nonzero(
    a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True
) -> Expression:
    call = _Reducing(a, axis, None, where)
    count = call.fold("count", np.add, 0, np.dtype(np.intp), _INT64, _nonzero(call.array))
    return call.result(count, keepdims)


def _position(name: str, skips_nan: bool) -> Callable[..., Expression]:
    def reduction(
        a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False
    ) -> Expression:
        array = to_expression(a)
        if not array.ndim:
            return squeeze(reduction(expand_dims(array, 0), axis, out, keepdims=True))
        call = _Reducing(
            array, None if axis is None else array.axis_number(axis), out, True, skips_nan
        )
        call.dtype_of(np.argmax)
        if call.mask is not None:
            worst = np.array(-np.inf if name == "argmax" else np.inf, array.dtype)
            array = elementwise.where(call.mask, array, worst)
        found = call.reduce(ArgExtreme(name, array.dtype, array.shape), array)
        if call.mask is not None:
            found = elementwise.apply(CHECKING, _refuse_all_nan, [found, call.counted()])
        return call.result(found, keepdims)

    return reduction


def _refuse_all_nan(positions: Values, counts: Values) -> Values:
    if not counts.all():
        raise ValueError("All-NaN slice encountered")
    return positions


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Expression:
    low, high = (REDUCTIONS[name](a, axis, out, keepdims) for name in ("min", "max"))
    return elementwise.call(np.subtract, high, low)


def _with_nan_form(name: str, make: Callable[[bool], Any]) -> dict[str, Any]:
    return {name: make(False), f"nan{name}": make(True)}


REDUCTIONS: dict[str, Callable[..., Expression]] = {
    "min": _extreme(np.minimum, "min"),
    "max": _extreme(np.maximum, "max"),
    "nanmin": _extreme(np.fmin, "nanmin"),
    "nanmax": _extreme(np.fmax, "nanmax"),
    "any": _truth(np.logical_or, "any"),
    "all": _truth(np.logical_and, "all"),
    "count_nonzero": count_nonzero,
    "ptp": ptp,
    **_with_nan_form("sum", functools.partial(_accumulation, np.add, "sum")),
    **_with_nan_form("prod", functools.partial(_accumulation, np.multiply, "product")),
    **_with_nan_form("mean", _mean),
    **_with_nan_form("var", functools.partial(_spread, False)),
    **_with_nan_form("std", functools.partial(_spread, True)),
    **_with_nan_form("argmin", functools.partial(_position, "argmin")),
    **_with_nan_form("argmax", functools.partial(_position, "argmax")),
}
UFUNC_REDUCTIONS = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
    np.logical_or: "any",
    np.logical_and: "all",
}
