"""Lazy element-wise calls. NumPy decides the dtype, by making the call on empty arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import is_lazy, to_expression, to_operand
from slabwise.geometry.metadata.aligning import aligned
from slabwise.geometry.metadata.space import Meta
from slabwise.graph.node import Values
from slabwise.graph.nodes.elementwise import elementwise
from slabwise.graph.programs.program import Operation
from slabwise.graph.reader import native

_DEFAULT_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
IMMUTABLE = "slabwise arrays are immutable"


def refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError(f"{IMMUTABLE}, so out= is not supported; use the returned array")


def apply(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    *,
    takes_out: bool = False,
    inner_bytes: int = 0,
    **keywords: Any,
) -> Expression:
    """`function(*arguments, **keywords)`, for a function that works value by value."""
    constants = {i: _frozen(value) for i, value in enumerate(arguments) if _is_constant(value)}
    operands = {i: to_operand(value) for i, value in enumerate(arguments) if i not in constants}
    shape = _common_shape([operand.shape for operand in operands.values()])
    probes = constants | {i: np.empty(0, operand.dtype) for i, operand in operands.items()}
    dtype = function(*(probes[i] for i in range(len(arguments))), **keywords).dtype
    errors = {kind: how for kind, how in np.geterr().items() if how != _DEFAULT_ERRORS[kind]}
    operation = Operation(
        name, function, native(dtype), constants, keywords, takes_out, errors, inner_bytes
    )
    broadcast = [operand.broadcast_to(shape) for operand in operands.values()]
    meta = _result_meta(broadcast, dtype)
    return Expression(elementwise(operation, [operand.node for operand in broadcast]), meta)


def _is_constant(value: Any) -> bool:
    """Scalars reach NumPy as they are, so that a Python number adapts to the array's dtype."""
    if is_lazy(value) or isinstance(value, list | tuple) or np.ma.isMaskedArray(value):
        return False
    return np.ndim(value) == 0


def _frozen(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _common_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """`np.broadcast_shapes`, which refuses shapes too large for an array in memory."""
    rank = max(map(len, shapes))
    common = []
    for lengths in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        others = set(lengths) - {1}
        if len(others) > 1:
            listing = " ".join(map(str, shapes))
            raise ValueError(f"operands could not be broadcast together with shapes {listing}")
        common.append(others.pop() if others else 1)
    return tuple(common)


def _result_meta(operands: Sequence[Expression], dtype: np.dtype[Any]) -> Meta:
    meta = aligned([operand.meta for operand in operands], operands[0].shape)
    return replace(meta, kind=_result_kind(operands, dtype)).with_new_values()


def _result_kind(operands: Sequence[Expression], dtype: np.dtype[Any]) -> str:
    """Whole numbers made only from labels, masks and plain NumPy arrays are labels."""
    stated = [operand for operand in operands if not operand.meta.is_plain]
    counted = [operand for operand in stated if operand.dtype != bool] or stated[:1]
    is_labels = {operand.meta.kind for operand in counted} == {"labels"} and dtype.kind in "iu"
    return "labels" if is_labels else "image"


def apply_ufunc(ufunc: np.ufunc, arguments: Sequence[Any], **keywords: Any) -> Any:
    refuse_out(keywords.pop("out", None))
    if keywords.pop("where", True) is not True:
        raise TypeError(f"where= needs out=, and {IMMUTABLE}; use np.where")
    if ufunc.nout == 1:
        return apply(ufunc.__name__, ufunc, arguments, takes_out=True, **keywords)
    outputs = [functools.partial(_one_output, ufunc, number) for number in range(ufunc.nout)]
    return tuple(apply(ufunc.__name__, output, arguments, **keywords) for output in outputs)


def call(ufunc: np.ufunc, *arguments: Any) -> Expression:
    """`ufunc(*arguments)`, for a ufunc that has one output."""
    return apply(ufunc.__name__, ufunc, arguments, takes_out=True)


def _one_output(ufunc: np.ufunc, number: int, *arguments: Any, **keywords: Any) -> Any:
    return ufunc(*arguments, **keywords)[number]


# These operators are more than their ufuncs: `**` has shortcuts with other dtypes and roundings,
# and `==` also compares what the ufunc refuses.
_OPERATORS = {np.power: operator.pow, np.equal: operator.eq, np.not_equal: operator.ne}


def _is_real(value: Any) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return type(value) in (bool, int, float) or kind in "biuf"


def apply_operator(ufunc: Any, arguments: Sequence[Any]) -> Any:
    if ufunc is np.power or (ufunc in _OPERATORS and not all(map(_is_real, arguments))):
        return apply(ufunc.__name__, _OPERATORS[ufunc], arguments)
    return apply_ufunc(ufunc, arguments)


def _cast(values: Values, dtype: np.dtype[Any], out: Values | None = None) -> Values:
    if out is None:
        return values.astype(dtype)
    np.copyto(out, values, casting="unsafe")
    return out


def astype(x: Any, dtype: Any, *, casting: Any = "unsafe", copy: bool = True) -> Expression:
    array, dtype = to_expression(x), native(np.dtype(dtype))
    if dtype == array.dtype:
        return array
    is_open = dtype.itemsize == 0 or (
        dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic"
    )
    if is_open and (array.dtype.hasobject or (dtype.kind in "mM" and array.dtype.kind in "SU")):
        raise TypeError(f"the size or unit of {dtype} would depend on the values; state it")
    if not np.can_cast(array.dtype, dtype, casting):
        raise TypeError(
            f"cannot cast from {array.dtype} to {dtype} according to the rule {casting!r}"
        )
    cast = apply("astype", _cast, [array], takes_out=True, dtype=dtype)
    if np.can_cast(array.dtype, dtype, "safe"):
        # The values are the same, so whatever described them still does.
        return replace(cast, meta=replace(cast.meta, attrs=array.meta.attrs))
    return cast


def view_as(x: Any, dtype: Any) -> Expression:
    array, dtype = to_expression(x), np.dtype(dtype)
    if dtype.itemsize != array.dtype.itemsize or not dtype.isnative:
        raise TypeError(
            f"a lazy {array.dtype} array can only be viewed as a native dtype of its size"
        )
    return apply("view", _reinterpreted, [array], dtype=dtype)


def _reinterpreted(values: Any, dtype: np.dtype[Any]) -> Any:
    return values.view(dtype)


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **keywords: Any
) -> Expression:
    refuse_out(out)
    bounds = [keywords.pop("min", a_min), keywords.pop("max", a_max)]
    return apply("clip", np.clip, [a, *bounds], takes_out=True, **keywords)


def where(condition: Any, *choices: Any) -> Expression:
    if len(choices) != 2:
        raise TypeError("np.where on a slabwise array needs a condition and two choices")
    operands = [value if _is_constant(value) else to_operand(value) for value in choices]
    result = apply("where", np.where, [condition, *operands])
    if arrays := [operand for operand in operands if isinstance(operand, Expression)]:
        # The values come from the choices, so the condition has no say in their kind.
        return replace(result, meta=replace(result.meta, kind=_result_kind(arrays, result.dtype)))
    return result


def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Expression:
    if is_lazy(test_elements):
        raise TypeError("the test elements of np.isin must be in memory; call .compute() on them")
    array, wanted = to_operand(element), np.array(test_elements)
    if array.dtype.kind in "iu" and np.result_type(array.dtype, wanted.dtype).kind == "f":
        # NumPy would compare large ids as floats, and so take their neighbours for them.
        exact = as_integers(test_elements, array.dtype)
        wanted = wanted if exact is None else exact
    return apply("isin", np.isin, [array], test_elements=wanted, invert=invert)


def as_integers(values: Any, dtype: np.dtype[Any]) -> Values | None:
    """Those of the integers `values` that `dtype` can hold, exactly. None if some are no integers.

    >>> as_integers([2**53 + 1, 2**63 + 5, -1], np.dtype("uint64")).tolist()
    [9007199254740993, 9223372036854775813]
    """
    found = np.asarray(values)
    if found.dtype.kind not in "iu":
        # A list with numbers on both sides of 2**63 has become floats.
        found = np.array(values, object) if isinstance(values, list | tuple) else found
        if not all(isinstance(value, int | np.integer) for value in found.flat):
            return None
        found = np.array([int(value) for value in found.flat], object)
    limits = np.iinfo(dtype)
    return np.asarray(found[(found >= limits.min) & (found <= limits.max)].astype(dtype))


def round_(a: Any, decimals: int = 0, out: Any = None) -> Expression:
    refuse_out(out)
    return apply("round", np.round, [a], decimals=decimals)


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expression:
    if not copy:
        raise TypeError(f"{IMMUTABLE}, so copy=False is not supported")
    return apply("nan_to_num", np.nan_to_num, [x, True, nan, posinf, neginf])


def isclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Expression:
    return apply("isclose", np.isclose, [a, b, rtol, atol], equal_nan=equal_nan)


def real(val: Any) -> Expression:
    return apply("real", np.real, [val])


def imag(val: Any) -> Expression:
    return apply("imag", np.imag, [val])
