"""Reads stretches of local files, and tells when a file was replaced."""

from __future__ import annotations

import io
import os
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from slabwise.graph.buffers import allocate

Bytes = NDArray[np.uint8]


class Damaged(Exception):
    """Stored bytes are not what they must be. Whoever catches this knows what they belong to."""


def stamp_of(path: str) -> Hashable:
    """Changes when the file is rewritten or replaced. None if there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def read_exactly(file: io.FileIO, start: int, length: int) -> Bytes:
    file.seek(start)
    data, filled = allocate((length,)), 0
    while filled < length:
        got = file.readinto(data[filled:].data)
        if not got:
            raise Damaged(f"it is cut short at {os.fstat(file.fileno()).st_size:,} bytes")
        filled += got
    return data
