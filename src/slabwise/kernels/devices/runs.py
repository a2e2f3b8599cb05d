"""Finds the components of a block's runs.

A block that is on the device already has its runs found there. Otherwise its runs cross to the
device instead of its voxels, since for most masks they are far fewer.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.objects.runs import NO_VALUES, Ints, Runs
from slabwise.kernels.devices.device import type_name
from slabwise.kernels.devices.session import DeviceArray, Session

LONGEST_ROW = 2**16
"""One work item finds all the runs of a row, which for a longer one the CPU does sooner."""


class DeviceRuns(NamedTuple):
    """The arrays of `Runs`, on a device."""

    starts: DeviceArray
    firsts: DeviceArray
    lasts: DeviceArray
    values: DeviceArray


def bytes_per_value(by_value: bool, is_joined: bool, width: int) -> int:
    """The most device memory that labelling takes per voxel, for rows of this width."""
    return (24 if by_value else 8 if is_joined else 16) + -(-12 // width)


def find_runs(session: Session, block: DeviceArray, is_joined: bool) -> tuple[Runs, DeviceRuns]:
    """The runs of a dense block's non-zero values, on the host and on the device."""
    program, width = session.program("runs.c", IN=type_name(block.dtype)), block.shape[-1]
    rows = block.size // width
    counts, starts = session.empty((rows,), np.int32), np.zeros(rows + 1, np.int32)
    session.launch(program, "count_runs", rows, block, counts, rows, width, is_joined)
    np.cumsum(session.download(counts), out=starts[1:])
    ends = [session.empty((int(starts[-1]),), np.int32) for _ in range(2)]
    there = DeviceRuns._make([session.upload(starts), *ends, session.upload(NO_VALUES)])
    if not starts[-1]:
        return Runs(starts, starts[:0], starts[:0], NO_VALUES), there
    session.launch(program, "list_runs", rows, block, *there[:3], rows, width, is_joined)
    firsts, lasts = map(session.download, there[1:3])
    return Runs(starts, firsts, lasts, NO_VALUES), there


def connect(
    session: Session,
    runs: Runs,
    row_shape: tuple[int, ...],
    offsets: NDArray[np.int64],
    there: DeviceRuns | None = None,
) -> tuple[Ints, Ints]:
    """Does what `cpu.runs.connect` does. The runs are uploaded unless they are `there` already."""
    program, count = session.program("runs.c"), len(runs.firsts)
    there = there or DeviceRuns._make(map(session.upload, runs))
    tables = (session.upload(table, "i4") for table in (row_shape, offsets))
    parents, result = session.empty((count,), np.int32), session.empty((count,), np.int32)
    sizes = count, len(runs.starts) - 1, len(row_shape), len(offsets), len(runs.values) > 0
    session.launch(program, "begin", count, parents, count)
    session.launch(program, "unite", count, *there, *tables, parents, *sizes)
    session.launch(program, "finish", count, parents, result, count)
    roots, earlier = session.download(result), np.zeros(count + 1, np.int32)
    np.cumsum(roots == np.arange(count, dtype=np.int32), out=earlier[1:])
    return earlier.take(roots), earlier.take(runs.starts)
