"""Runs passes along one axis after another: filters, resampling, and picking by lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.regions import resized
from slabwise.kernels.devices.copying import bits_of, dense
from slabwise.kernels.devices.device import storing, type_name
from slabwise.kernels.devices.session import GROUP_SIZE, DeviceArray, Session, groups_for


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
        return len(self.rows) - self.taps + 1 if self.rows.ndim == 1 else len(self.rows)


def run_passes(
    session: Session, passes: Sequence[Line], values: DeviceArray, constant: NDArray[Any]
) -> DeviceArray:
    """Runs the passes in turn. `constant` is the border's value, and they compute in its dtype."""
    values, work = dense(session, values), constant.dtype
    for own in passes:
        shape, settings = values.shape, storing(work, own.result, own.rounds)
        outer, inner = math.prod(shape[: own.axis]), math.prod(shape[own.axis + 1 :])
        program = session.program(
            "lines.c", IN=type_name(values.dtype), OPERATION=own.operation, **settings
        )
        constants = [constant, own.sign] if work.kind == "f" else [constant]
        tables = [session.upload(own.rows, np.int32)]
        tables += [session.upload(table, work) for table in (own.weights, constants)]
        result = session.empty(resized(shape, own.axis, own.length), own.result)
        is_narrow = inner < GROUP_SIZE
        per_line = groups_for(inner * own.length if is_narrow else inner)
        items = GROUP_SIZE * per_line * outer * (1 if is_narrow else own.length)
        sizes = shape[own.axis], own.length, inner, own.taps, own.taps if own.rows.ndim > 1 else 1
        session.launch(
            program, "along", items, values, result, *tables, *sizes, per_line, is_narrow
        )
        values = result
    return values


def select(
    session: Session, values: DeviceArray, index: Sequence[slice | NDArray[np.int64]]
) -> DeviceArray:
    """Outer indexing: a view if `index` holds only slices, else a copy."""
    values = values[tuple(own if isinstance(own, slice) else slice(None) for own in index)]
    bits = bits_of(values.dtype)
    lists = [
        Line("COPY", i, own, 1, bits) for i, own in enumerate(index) if not isinstance(own, slice)
    ]
    if not lists:
        return values
    return run_passes(session, lists, values.view(bits), np.zeros((), bits)).view(values.dtype)
