"""Runs passes along one axis after another, keeping what lies between them on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.moving import limits_of
from slabwise.kernels.devices.device import GROUP_SIZE, Device, groups_for, type_name


class Line(NamedTuple):
    """One pass along one axis: the arguments of the kernel in `lines.c`."""

    operation: str
    axis: int
    rows: NDArray[np.int64]
    """A row for each output, or one sequence along which a window of `taps` slides."""
    taps: int
    result: np.dtype[Any]
    weights: Any = ()
    sign: float = 1.0
    rounds: bool = False
    """Whether an integer result is rounded and saturated, rather than truncated."""

    @property
    def length(self) -> int:
        return len(self.rows) - (self.taps - 1) * (self.rows.ndim == 1)


def real_type(device: Device) -> np.dtype[Any]:
    return np.dtype(np.float64 if device.has_float64 else np.float32)


def can_compute_with(device: Device, dtype: np.dtype[Any]) -> bool:
    """Whether a device can compute with `dtype`. Without float64, float32 must hold it exactly."""
    is_number = dtype.kind in "biuf" and dtype.char not in "eg"
    return is_number and (device.has_float64 or np.can_cast(dtype, np.float32))


def run_passes(
    device: Device,
    passes: Sequence[Line],
    block: NDArray[Any],
    constant: NDArray[Any],
    out: NDArray[Any],
) -> None:
    """Runs `passes` on `block` into `out`, which must both be contiguous.

    `constant` is the border's value, and its dtype is the one to compute in.
    """
    shape, dtype, work = list(block.shape), block.dtype, constant.dtype
    with device.session() as session:
        values = session.upload(block)
        for own in passes:
            size, outer = shape[own.axis], math.prod(shape[: own.axis])
            inner, shape[own.axis] = math.prod(shape[own.axis + 1 :]), own.length
            converts, is_narrow = work.kind == "f" != own.result.kind, inner < GROUP_SIZE
            program = device.program(
                "lines.c",
                IN=type_name(dtype),
                OUT=type_name(own.result),
                WORK=type_name(work),
                OPERATION=own.operation,
                ROUNDS=converts and own.rounds,
                TRUNCATES=converts and not own.rounds,
            )
            more = [own.sign, *np.floor(limits_of(own.result)[1:])] if work.kind == "f" else []
            tables = [session.upload(own.rows, np.int32)]
            tables += [session.upload(table, work) for table in (own.weights, [constant, *more])]
            result = session.empty(math.prod(shape) * own.result.itemsize)
            per_line = groups_for(inner * own.length if is_narrow else inner)
            groups = per_line * outer * (1 if is_narrow else own.length)
            sizes = size, own.length, inner, own.taps, own.taps if own.rows.ndim > 1 else 1
            arguments = values, result, *tables, *sizes, per_line, is_narrow
            session.launch(program, "along", groups, *arguments)
            values, dtype = result, own.result
        session.download(values, out)
