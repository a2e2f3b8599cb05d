"""Writes a chain of NumPy's element-wise calls as one kernel.

Only calls whose results have the same bits on every device are taken. Where NumPy would warn, as of
a division by zero or of a float that no integer holds, the kernel says so and NumPy does the work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.devices.copying import dense
from slabwise.kernels.devices.device import Device, type_name
from slabwise.kernels.devices.session import DeviceArray, Session

_BOOL = np.dtype(bool)
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_ANY_NUMBER = {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()} | {
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) ^ ({1} != 0)",
    "logical_not": "{0} == 0",
    "isnan": "{0} != {0}",
    "isfinite": "IS_FINITE({0})",
}
_BITWISE = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
# Signed overflow is undefined in C, so integers are added and multiplied without their signs.
_INTEGERS = {
    "add": "({wide}){0} + ({wide}){1}",
    "subtract": "({wide}){0} - ({wide}){1}",
    "multiply": "({wide}){0} * ({wide}){1}",
    "square": "({wide}){0} * ({wide}){0}",
    "negative": "0 - ({wide}){0}",
    "invert": "~{0}",
}
_ARITHMETIC = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "square": "{0} * {0}",
    # OpenCL rounds these two exactly only in float64, from which float32 is then exact too.
    "divide": "(f64){0} / (f64){1}",
    "sqrt": "sqrt((f64){0})",
}
_FLOATS = {"negative": "-{0}", "absolute": "fabs({0})"}
_FLOATS |= {name: f"{name}({{0}})" for name in ("floor", "ceil", "trunc", "rint")}
_TEMPLATES = {
    "b": _ANY_NUMBER | _BITWISE | {"invert": "{0} == 0"},
    "i": _ANY_NUMBER | _BITWISE | _INTEGERS | {"absolute": "abs((i64){0})"},
    "u": _ANY_NUMBER | _BITWISE | _INTEGERS | {"absolute": "{0}"},
    "f": _ANY_NUMBER | _ARITHMETIC | _FLOATS,
}


class Unsupported(Exception):
    """A call has no exact form on the device."""


class Variable(NamedTuple):
    """A value in a kernel."""

    name: str
    dtype: np.dtype[Any]


class Formula:
    """A kernel's body, built call by call. Another constant needs no other kernel."""

    def __init__(self, device: Device, dtypes: Sequence[np.dtype[Any]]) -> None:
        self._device, self._lines, self._constants = device, list[str](), list[bytes]()
        self._may_warn = False
        self._parameters = [f"GLOBAL const {type_name(d)} *in{i}" for i, d in enumerate(dtypes)]
        self.inputs = [self._define(f"in{i}[i]", dtype) for i, dtype in enumerate(dtypes)]

    def _define(self, text: str, dtype: np.dtype[Any]) -> Variable:
        if not self._device.can_hold(dtype) or ("f64" in text and not self._device.has_float64):
            raise Unsupported
        name, kind = f"v{len(self._lines)}", type_name(dtype)
        self._lines.append(f"const {kind} {name} = ({kind})({text});")
        return Variable(name, dtype)

    def _warns_if(self, condition: str) -> None:
        self._may_warn = True
        self._lines.append(f"would_warn |= {condition};")

    def cast(self, value: Any, dtype: np.dtype[Any]) -> Variable:
        """Converts a variable, or a scalar that NumPy can convert without a complaint."""
        if not isinstance(value, Variable):
            try:
                with np.errstate(all="raise"):
                    data = np.array(value, dtype).tobytes()
            except (ArithmeticError, TypeError, ValueError):
                raise Unsupported from None
            self._constants.append(data.ljust(8, b"\0"))
            return self._define(f"CONSTANT({type_name(dtype)}, {len(self._constants) - 1})", dtype)
        name = value.name
        if dtype == value.dtype:
            return value
        if dtype == _BOOL:
            return self._define(f"{name} != 0", dtype)
        if value.dtype.kind == "f" and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            above_low = f"{name} >= {limits.min}.0f" if limits.min else f"{name} > -1.0f"
            fits = self._define(f"{above_low} && {name} < {limits.max + 1}.0f", _BOOL).name
            self._warns_if(f"!{fits}")
            return self._define(f"{fits} ? {name} : 0", dtype)
        result = self._define(name, dtype)
        if value.dtype.kind == "f" and dtype.itemsize < value.dtype.itemsize:
            self._warns_if(f"IS_FINITE({name}) && !IS_FINITE({result.name})")
        return result

    def call(self, ufunc: np.ufunc, operands: Sequence[Any], warns: bool = True) -> Variable:
        """Adds a ufunc's call. Unless it `warns`, new infinities and NaN are not reported."""
        try:
            *loop, dtype = ufunc.resolve_dtypes((*map(_type_of, operands), None))
        except (TypeError, ValueError):
            raise Unsupported from None
        name, kind = ufunc.__name__, loop[0].kind
        is_numpy_s = getattr(np, name, None) is ufunc
        if not is_numpy_s or len(set(loop)) > 1 or name not in _TEMPLATES.get(kind, ()):
            raise Unsupported
        names = [self.cast(operand, loop[0]).name for operand in operands]
        wide = "u64" if dtype.itemsize == 8 else "u32"
        result = self._define(_TEMPLATES[kind][name].format(*names, wide=wide), dtype)
        if warns and kind == "f" and name in _ARITHMETIC:
            finite = " && ".join(f"IS_FINITE({own})" for own in names)
            ordered = " && ".join(f"{own} == {own}" for own in names)
            made = result.name
            self._warns_if(f"({finite} && !IS_FINITE({made})) || ({ordered} && {made} != {made})")
        return result

    def where(self, condition: Any, choices: Sequence[Any], dtype: np.dtype[Any]) -> Variable:
        first, second = (self.cast(choice, dtype).name for choice in choices)
        return self._define(f"{self.cast(condition, _BOOL).name} ? {first} : {second}", dtype)

    def run(
        self, session: Session, inputs: Sequence[DeviceArray], result: Variable
    ) -> DeviceArray | None:
        """Runs the kernel, and returns the values of `result`, or None if NumPy would warn."""
        program = session.program(
            "elementwise.c",
            INPUTS=", ".join(self._parameters),
            BODY=" ".join([*self._lines, f"const OUT result = {result.name};"]),
            OUT=type_name(result.dtype),
        )
        inputs = [dense(session, own) for own in inputs]
        out = session.empty(inputs[0].shape, result.dtype)
        constants = session.upload(np.frombuffer(b"".join(self._constants), np.uint8))
        flag = session.upload(0, np.int32)
        session.launch(program, "evaluate", out.size, *inputs, constants, out, flag, out.size)
        return None if self._may_warn and session.download(flag) else out


def _type_of(operand: Any) -> Any:
    """A Python number stays its type, so that it adapts to the arrays as it does in NumPy."""
    if isinstance(operand, Variable):
        return operand.dtype
    return type(operand) if type(operand) in (int, float) else np.asarray(operand).dtype


def look_up(session: Session, table: Any, codes: DeviceArray) -> DeviceArray:
    """`table[codes]`, where the codes count as unsigned."""
    kind, code = (f"u{8 * dtype.itemsize}" for dtype in (table.dtype, codes.dtype))
    program = session.program(
        "elementwise.c",
        INPUTS=f"GLOBAL const {code} *codes",
        BODY="const OUT result = ((GLOBAL const OUT *)constants)[codes[i]];",
        OUT=kind,
    )
    codes, out = dense(session, codes), session.empty(codes.shape, table.dtype)
    arrays = codes, session.upload(table), out, session.empty((), np.int32)
    session.launch(program, "evaluate", out.size, *arrays, out.size)
    return out
