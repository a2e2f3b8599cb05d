"""Lets a kernel reach memory and C functions by their addresses.

`pointer`, `call` and `prefetch_line` exist only in compiled code, where the compiler puts them in
place.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import platform
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

DATA_OFFSET = object.__basicsize__
"""A NumPy array keeps the address of its data this many bytes after its `id`."""


def pointer(address: Any, dtype: Any) -> Any:
    """The values of a dtype that begin at `address`. They are indexed without any check."""
    raise NotImplementedError


def call(address: Any, *arguments: Any) -> Any:
    """Calls a C function of integers and pointers. Pass a result of type `int` to `np.int32`."""
    raise NotImplementedError


def prefetch_line(address: Any) -> None:
    """Starts to bring one cache line from memory, without waiting. Any address is safe."""
    raise NotImplementedError


def prefetch(address: int, count: int) -> None:
    """The same for `count` bytes. A processor does not foresee short rows that lie far apart."""
    for at in range(address & -64, address + count, 64):
        prefetch_line(at)


def address_of(values: NDArray[Any]) -> int:
    """As `values.ctypes.data`, in a tenth of its time."""
    return ctypes.c_size_t.from_address(id(values) + DATA_OFFSET).value


@functools.cache
def c_function(module: str, name: str) -> int:
    """The address of a function in an extension module, or for "" in the C library; else 0.

    `call` passes every argument in a 64-bit register, also to `open`, which has a variable number
    of them. That is right for Linux on x86-64 and on 64-bit ARM.
    """
    is_known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    if not is_known or np.dtype(np.intp).itemsize != 8:
        return 0
    try:
        if module:
            # Importing the extension first would take the two import locks in the opposite order
            # to a thread that imports its package, and one of them would get half a module.
            importlib.import_module(module.partition(".")[0])
        library = ctypes.CDLL(importlib.import_module(module).__file__ if module else None)
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except (ImportError, AttributeError):
        return 0
