"""Finds the components of a block's runs.

Runs cross to the device instead of voxels, since for most masks they are far fewer.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.runs import Ints, Runs
from slabwise.kernels.devices.device import Device, groups_for


def bytes_per_value(by_value: bool, is_joined: bool, width: int) -> int:
    return (24 if by_value else 8 if is_joined else 16) + -(-12 // width)


def connect(
    device: Device, runs: Runs, row_shape: tuple[int, ...], offsets: NDArray[np.int64]
) -> tuple[Ints, Ints]:
    """Does what `cpu.runs.connect` does, on a device."""
    program, roots = device.program("runs.c"), np.empty_like(runs.firsts)
    count, groups = len(roots), groups_for(len(roots))
    with device.session() as session:
        tables = (
            *map(session.upload, runs),
            *(session.upload(t, "i4") for t in (row_shape, offsets)),
        )
        parents, result = session.empty(roots.nbytes), session.empty(roots.nbytes)
        sizes = count, len(runs.starts) - 1, len(row_shape), len(offsets), len(runs.values) > 0
        session.launch(program, "begin", groups, parents, count)
        session.launch(program, "unite", groups, *tables, parents, *sizes)
        session.launch(program, "finish", groups, parents, result, count)
        session.download(result, roots)
    earlier = np.zeros(count + 1, np.int32)
    np.cumsum(roots == np.arange(count, dtype=np.int32), out=earlier[1:])
    return earlier.take(roots), earlier.take(runs.starts)
