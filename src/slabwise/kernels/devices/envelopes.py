"""One pass of the exact Euclidean distance transform."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabwise.kernels.cpu.objects.envelopes import COUNTS
from slabwise.kernels.devices.copying import dense
from slabwise.kernels.devices.device import type_name
from slabwise.kernels.devices.session import DeviceArray, Session

LONGEST_LINE = 2**16
"""One work item takes a whole line, which for a longer one the CPU does sooner."""


def transform(
    session: Session,
    block: DeviceArray,
    axis: int,
    kinds: tuple[int, int],
    steps: tuple[float, float],
    dtype: np.dtype[Any],
) -> DeviceArray:
    """Does what `cpu.envelopes.transform` does, along one axis, but finds no sites."""
    types = {"IN": type_name(block.dtype), "OUT": type_name(dtype)}
    program = session.program("envelopes.c", GIVEN=kinds[0], WANTED=kinds[1], **types)
    block, result = dense(session, block), session.empty(block.shape, dtype)
    vertices = session.empty((0,) if kinds[1] == COUNTS else block.shape, np.int32)
    length, inner = block.shape[axis], math.prod(block.shape[axis + 1 :])
    arrays, lines = (block, result, vertices, session.upload(steps, float)), block.size // length
    session.launch(program, "transform", lines, *arrays, lines, length, inner)
    return result
