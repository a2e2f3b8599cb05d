"""Runs a chain of element-wise calls on a device, as one kernel or as a lookup table."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.graph.programs.program import Operation, Program
from slabwise.graph.programs.table import whole_table
from slabwise.kernels.devices.copying import can_copy
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.formulas import Formula, Unsupported, Variable, look_up
from slabwise.kernels.devices.session import DeviceArray, Session

Dtypes = tuple[np.dtype[Any], ...]
_ALWAYS = 2**16
"""A number of uses that repays any table."""


def runs_on(device: Device, program: Program, dtypes: Dtypes) -> bool:
    return _translated(device, program, dtypes) is not None or _table(program, dtypes) is not None


def run_on(
    device: Device, session: Session, program: Program, inputs: Sequence[DeviceArray]
) -> DeviceArray | None:
    """None if NumPy must do it, to give its warning."""
    dtypes = tuple(values.dtype for values in inputs)
    if translated := _translated(device, program, dtypes):
        return translated[0].run(session, inputs, translated[1])
    table = _table(program, dtypes)
    return None if table is None else look_up(session, table, inputs[0])


def _table(program: Program, dtypes: Dtypes) -> Any:
    is_possible = len(dtypes) == 1 and can_copy(program.dtype)
    return whole_table(program, dtypes[0], _ALWAYS) if is_possible else None


@functools.lru_cache(maxsize=64)
def _translated(
    device: Device, program: Program, dtypes: Dtypes
) -> tuple[Formula, Variable] | None:
    try:
        formula, made = Formula(device, dtypes), list[Variable]()
        for operation, slots in program.instructions:
            arguments: list[Any] = [made[i] if i >= 0 else formula.inputs[~i] for i in slots]
            for position, constant in operation.constants.items():
                arguments.insert(position, constant)
            made.append(_call(formula, operation, arguments))
            if made[-1].dtype != operation.dtype:
                return None
    except Unsupported:
        return None
    return formula, made[-1]


def _call(formula: Formula, operation: Operation, arguments: list[Any]) -> Variable:
    function, dtype, errors = operation.function, operation.dtype, operation.errors
    if "under" in errors:
        raise Unsupported
    warns = any(errors.get(kind) != "ignore" for kind in ("divide", "over", "invalid"))
    if operation.name == "astype" and [*operation.keywords] == ["dtype"]:
        return formula.cast(arguments[0], dtype)
    if operation.keywords:
        raise Unsupported
    if isinstance(function, np.ufunc):
        return formula.call(function, arguments, warns)
    if function is np.where:
        return formula.where(arguments[0], arguments[1:], dtype)
    if function is np.clip:
        value = formula.cast(arguments[0], dtype)
        for pick, bound in zip((np.maximum, np.minimum), arguments[1:]):
            if bound is not None:
                value = formula.call(pick, [value, formula.cast(bound, dtype)])
        return value
    if function is operator.pow and type(arguments[1]) is int and arguments[1] == 2:
        return formula.call(np.square, arguments[:1], warns)
    raise Unsupported
