"""The LLVM code behind the functions of `pointers` and `lanes`. Only the compiler imports this."""

from __future__ import annotations

import operator
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from slabwise.kernels.cpu import lanes, pointers

_INT64 = ir.IntType(64)
_VECTOR = ir.VectorType(ir.DoubleType(), lanes.LANES)
_BYTES = ir.VectorType(ir.IntType(8), 64)


def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    kind = numba.types.CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(numba.types.int64, dtype), lower


def _call(_: Any, *given: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, *numbers = (
            context.cast(builder, builder.extract_value(arguments[0], i), kind, numba.types.int64)
            for i, kind in enumerate(given)
        )
        function = ir.FunctionType(_INT64, [_INT64] * len(numbers))
        return builder.call(builder.inttoptr(address, function.as_pointer()), numbers)

    return numba.types.int64(numba.types.StarArgTuple.from_types(given)), lower


class _Lanes(numba.types.Type):  # type: ignore[misc]
    """numba's type for `LANES` float64 values."""


_LANES = _Lanes("slabwise_lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _load_lanes(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=8)

    return _LANES(numba.types.int64), lower


def _zero_lanes(_: Any) -> Any:
    return _LANES(), lambda *_: ir.Constant(_VECTOR, None)


def _store_lanes(_: Any, address: Any, values: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=8)

    return numba.types.none(numba.types.int64, _LANES), lower


def _define_operator(function: Any, instruction: str, second: Any) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, other = arguments
        if second != _LANES:
            first = builder.insert_element(ir.Constant(_VECTOR, None), other, _INT64(0))
            zeros = ir.Constant(ir.VectorType(ir.IntType(32), lanes.LANES), None)
            other = builder.shuffle_vector(first, first, zeros)
        return getattr(builder, instruction)(values, other)

    def typing(context: Any) -> Any:
        return lambda a, b: _LANES if (a, b) == (_LANES, second) else None

    type_callable(function)(typing)
    lower_builtin(function, _LANES, second)(lower)


_define_operator(operator.add, "fadd", _LANES)
_define_operator(operator.sub, "fsub", _LANES)
_define_operator(operator.mul, "fmul", numba.types.float64)


def _nonzero_bits(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(builder.inttoptr(arguments[0], _BYTES.as_pointer()), align=1)
        flags = builder.icmp_unsigned("!=", values, ir.Constant(_BYTES, None))
        return builder.bitcast(flags, _INT64)

    return numba.types.uint64(numba.types.int64), lower


def _use_wide_vectors(_: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # llvmlite's own `add` refuses the attributes that it does not know.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return numba.types.none(), lower


INTRINSICS: dict[Any, Any] = {
    pointers.pointer: intrinsic(_pointer),
    pointers.call: intrinsic(_call),
    lanes.load_lanes: intrinsic(_load_lanes),
    lanes.zero_lanes: intrinsic(_zero_lanes),
    lanes.store_lanes: intrinsic(_store_lanes),
    lanes.nonzero_bits: intrinsic(_nonzero_bits),
    lanes.use_wide_vectors: intrinsic(_use_wide_vectors),
}
