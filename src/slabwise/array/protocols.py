"""Python's operators, and NumPy's dispatch and reductions, for `Array`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from slabwise.array.elementwise import IMMUTABLE, apply_operator, apply_ufunc
from slabwise.array.expression import Expression
from slabwise.array.routines.compositions import vecdot
from slabwise.array.routines.cumulative import accumulate
from slabwise.array.routines.functions import FUNCTIONS, unsupported
from slabwise.array.routines.products import matmul
from slabwise.array.routines.reductions import REDUCTIONS, UFUNC_REDUCTIONS
from slabwise.array.routines.reshaping import reshape
from slabwise.array.routines.segments import reduceat

_Self = TypeVar("_Self", bound="Protocols")
_PRODUCTS: dict[Any, Callable[..., Expression]] = {np.matmul: matmul, np.vecdot: vecdot}


def _unary(ufunc: Any) -> Callable[[_Self], _Self]:
    return lambda self: self._wrap(apply_operator(ufunc, [self]))


def _defers(other: Any) -> bool:
    return getattr(other, "__array_ufunc__", True) is None


def _binary(ufunc: Any, reflected: bool = False) -> Callable[[_Self, Any], _Self]:
    def method(self: _Self, other: Any) -> Any:
        if _defers(other):
            return NotImplemented
        return self._wrap(apply_operator(ufunc, [other, self] if reflected else [self, other]))

    return method


def _call(function: Callable[..., Any], name: str, arguments: Any, keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except TypeError as error:
        _, found, keyword = str(error).partition("got an unexpected keyword argument ")
        if not found:
            raise
        raise TypeError(f"{name} of a slabwise array does not take {keyword}") from None


def _method(name: str) -> Callable[..., Any]:
    def method(self: Protocols, *arguments: Any, **keywords: Any) -> Any:
        return self._wrap(_call(FUNCTIONS[getattr(np, name)], name, (self, *arguments), keywords))

    method.__name__ = name
    method.__doc__ = f"`np.{name}` of this array."
    return method


def _reduction(name: str) -> Callable[..., Any]:
    method = _method(name)
    method.__doc__ = f"`np.{name}`, lazily. `axis` takes numbers or names."
    return method


class Protocols:
    """The base of `Array`, with its operators and the methods that only call NumPy's functions.

    There are no in-place operators, so `a += 1` makes a new array, as it does for a tuple.
    """

    __slots__ = ("__weakref__", "_expression")
    __array_priority__ = 20

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def _wrap(self, result: Any) -> Any:
        if isinstance(result, tuple | list) and result and isinstance(result[0], Expression):
            return type(result)(map(type(self), result))
        return type(self)(result) if isinstance(result, Expression) else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "reduce" and ufunc in UFUNC_REDUCTIONS:
            reduction = REDUCTIONS[UFUNC_REDUCTIONS[ufunc]]
            return self._wrap(reduction(*inputs, **{"axis": 0, **keywords}))
        if method == "accumulate" and ufunc in (np.add, np.multiply, np.minimum, np.maximum):
            return self._wrap(accumulate(ufunc, *inputs, **{"axis": 0, **keywords}))
        if method == "reduceat":
            return self._wrap(reduceat(ufunc, *inputs, **keywords))
        if method == "__call__" and ufunc in _PRODUCTS:
            return self._wrap(_call(_PRODUCTS[ufunc], ufunc.__name__, inputs, keywords))
        if method != "__call__" or ufunc.signature is not None:
            raise unsupported(f"np.{ufunc.__name__}.{method}".removesuffix(".__call__"))
        return self._wrap(apply_ufunc(ufunc, inputs, **keywords))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return self._wrap(_call(FUNCTIONS[function], function.__name__, args, kwargs))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(f"{IMMUTABLE}; make a new one, for instance with np.where(mask, value, a)")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._expression,)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __matmul__(self, other: Any) -> Any:
        return NotImplemented if _defers(other) else self._wrap(matmul(self, other))

    def __rmatmul__(self, other: Any) -> Any:
        return self._wrap(matmul(other, self))

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """`np.reshape`, lazily. An axis that stays whole keeps its name and its spacing."""
        return self._wrap(reshape(self, shape[0] if len(shape) == 1 else shape, order))

    ravel = flatten = _method("ravel")
    repeat, dot, argsort = _method("repeat"), _method("dot"), _method("argsort")
    diagonal, trace = _method("diagonal"), _method("trace")
    conj = conjugate = _unary(np.conjugate)
    nonzero, searchsorted = _method("nonzero"), _method("searchsorted")
    sum = _reduction("sum")
    cumsum, cumprod = _reduction("cumsum"), _reduction("cumprod")
    prod = _reduction("prod")
    mean = _reduction("mean")
    std = _reduction("std")
    var = _reduction("var")
    min = _reduction("min")
    max = _reduction("max")
    argmin = _reduction("argmin")
    argmax = _reduction("argmax")
    any = _reduction("any")
    all = _reduction("all")

    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)
    __lt__ = _binary(np.less)
    __le__ = _binary(np.less_equal)
    __gt__ = _binary(np.greater)
    __ge__ = _binary(np.greater_equal)
    __eq__ = _binary(np.equal)  # type: ignore[assignment]
    __ne__ = _binary(np.not_equal)  # type: ignore[assignment]
    __add__ = _binary(np.add)
    __radd__ = _binary(np.add, reflected=True)
    __sub__ = _binary(np.subtract)
    __rsub__ = _binary(np.subtract, reflected=True)
    __mul__ = _binary(np.multiply)
    __rmul__ = _binary(np.multiply, reflected=True)
    __truediv__ = _binary(np.true_divide)
    __rtruediv__ = _binary(np.true_divide, reflected=True)
    __floordiv__ = _binary(np.floor_divide)
    __rfloordiv__ = _binary(np.floor_divide, reflected=True)
    __mod__ = _binary(np.remainder)
    __rmod__ = _binary(np.remainder, reflected=True)
    __divmod__ = _binary(np.divmod)
    __rdivmod__ = _binary(np.divmod, reflected=True)
    __pow__ = _binary(np.power)
    __rpow__ = _binary(np.power, reflected=True)
    __lshift__ = _binary(np.left_shift)
    __rlshift__ = _binary(np.left_shift, reflected=True)
    __rshift__ = _binary(np.right_shift)
    __rrshift__ = _binary(np.right_shift, reflected=True)
    __and__ = _binary(np.bitwise_and)
    __rand__ = _binary(np.bitwise_and, reflected=True)
    __or__ = _binary(np.bitwise_or)
    __ror__ = _binary(np.bitwise_or, reflected=True)
    __xor__ = _binary(np.bitwise_xor)
    __rxor__ = _binary(np.bitwise_xor, reflected=True)
