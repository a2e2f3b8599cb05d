"""The LLVM code behind the functions of `pointers` and `lanes`. Only the compiler imports this."""

from __future__ import annotations

import operator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from slabwise.kernels.cpu import lanes, pointers

_INT32, _INT64, _FLOAT = ir.IntType(32), ir.IntType(64), numba.types.float64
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


def _prefetch_line(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # The numbers ask for data, to be read, in every level of the cache.
        builder.call(function, [place, _INT32(0), _INT32(3), _INT32(1)])

    return numba.types.none(numba.types.int64), lower


class _Lanes(numba.types.Type):  # type: ignore[misc]
    """numba's type for some float64 values side by side."""

    def __init__(self, count: int) -> None:
        super().__init__(f"slabwise_lanes{count}")
        self.vector = ir.VectorType(ir.DoubleType(), count)


_LANES, _QUAD = _Lanes(lanes.LANES), _Lanes(lanes.QUAD)
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def _loader(kind: _Lanes) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], kind.vector.as_pointer()), align=8)

    def _load(_: Any, address: Any) -> Any:
        return kind(numba.types.int64), lower

    return _load


def _zero_lanes(_: Any) -> Any:
    return _LANES(), lambda *_: ir.Constant(_LANES.vector, None)


def _store_lanes(_: Any, address: Any, values: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = builder.inttoptr(arguments[0], values.vector.as_pointer())
        builder.store(arguments[1], place, align=8)

    return numba.types.none(numba.types.int64, values), lower


def _repeated(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, None), value, _INT64(0))
    zeros = ir.Constant(ir.VectorType(_INT32, vector.count), None)
    return builder.shuffle_vector(first, first, zeros)


def _define_operator(function: Any, instruction: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, other = arguments
        if other.type != values.type:
            other = _repeated(builder, other, values.type)
        return getattr(builder, instruction)(values, other)

    def typing(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, _Lanes) and b in (a, _FLOAT) else None

    type_callable(function)(typing)
    for second in (_Lanes, _FLOAT):
        lower_builtin(function, _Lanes, second)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _splat(_: Any, value: Any) -> Any:
    return _LANES(_FLOAT), lambda _, builder, __, given: _repeated(builder, given[0], _LANES.vector)


def _called(builder: Any, name: str, *arguments: Any) -> Any:
    """One of LLVM's functions whose arguments and result are vectors of one type."""
    vector = arguments[0].type
    kind, name = ir.FunctionType(vector, [vector] * len(arguments)), f"{name}.v{vector.count}f64"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _floor_lanes(_: Any, values: Any) -> Any:
    return _LANES(_LANES), lambda _, builder, __, given: _called(builder, "llvm.floor", *given)


def _weighed(_: Any, total: Any, values: Any, weights: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, given, factor = arguments
        factor = factor if weights == values else _repeated(builder, factor, values.vector)
        return _called(builder, "llvm.fmuladd", given, factor, start)

    return values(values, values, values if weights == values else _FLOAT), lower


def _load_every(_: Any, address: Any, step: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = ir.VectorType(ir.DoubleType(), step.literal_value * lanes.LANES)
        values = builder.load(builder.inttoptr(arguments[0], table.as_pointer()), align=8)
        firsts = [*range(0, table.count, step.literal_value)]
        return builder.shuffle_vector(values, values, ir.VectorType(_INT32, lanes.LANES)(firsts))

    return _LANES(numba.types.int64, step), lower


def _clamp_lanes(_: Any, values: Any, low: Any, high: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        for comparison, limit in zip("><", arguments[1:]):
            limit = _repeated(builder, limit, _LANES.vector)
            result = builder.select(builder.fcmp_ordered(comparison, result, limit), result, limit)
        return result

    return _LANES(_LANES, _FLOAT, _FLOAT), lower


def _at_most(_: Any, values: Any, others: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.fcmp_ordered("<=", *arguments)
        return builder.zext(builder.bitcast(flags, ir.IntType(lanes.LANES)), _INT64)

    return numba.types.int64(_LANES, _LANES), lower


def _chosen(_: Any, bits: Any, values: Any, others: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.trunc(arguments[0], ir.IntType(lanes.LANES))
        flags = builder.bitcast(flags, ir.VectorType(ir.IntType(1), lanes.LANES))
        return builder.select(flags, *arguments[1:])

    return _LANES(numba.types.int64, _LANES, _LANES), lower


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
    pointers.prefetch_line: intrinsic(_prefetch_line),
    lanes.load_lanes: intrinsic(_loader(_LANES)),
    lanes.load_quad: intrinsic(_loader(_QUAD)),
    lanes.zero_lanes: intrinsic(_zero_lanes),
    lanes.load_every: intrinsic(prefer_literal=True)(_load_every),
    lanes.weighed: intrinsic(_weighed),
    lanes.splat: intrinsic(_splat),
    lanes.floor_lanes: intrinsic(_floor_lanes),
    lanes.clamp_lanes: intrinsic(_clamp_lanes),
    lanes.at_most: intrinsic(_at_most),
    lanes.chosen: intrinsic(_chosen),
    lanes.store_lanes: intrinsic(_store_lanes),
    lanes.nonzero_bits: intrinsic(_nonzero_bits),
    lanes.use_wide_vectors: intrinsic(_use_wide_vectors),
}
