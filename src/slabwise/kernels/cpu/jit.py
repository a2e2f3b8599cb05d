"""Compiles loops with numba, safely across threads, forks and processes.

Kernels are plain functions that allocate nothing. Any plain function that one calls is compiled
into it. Their object code therefore stands alone, and a later process loads it from disk without
starting numba.

The compiler survives neither an interruption nor the end of the process. So it never runs on the
main thread, which receives Ctrl-C, and the process waits for it before it ends.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from slabwise.kernels.cpu.machine_code import ArrayType, Kernel
from slabwise.runtime.threads import for_each

_compiled: dict[tuple[Callable[..., Any], tuple[Any, ...]], Kernel] = {}
_compiling = threading.RLock()
_locks: list[Any] = [_compiling]
"""Ours, and numba's once it has been started."""
_left_behind: set[threading.Thread] = set()
"""The threads that were still running when the process began to end."""
COMPILE_ABOVE_SIZE = 2**28


def is_worth_starting(size: int) -> bool:
    """Whether a job on `size` values repays the time that its kernels may take to compile."""
    return size > COMPILE_ABOVE_SIZE or bool(_compiled)


def compiled(function: Callable[..., Any], *types: ArrayType | str) -> Kernel:
    """`function` compiled for one signature, in which scalars go by the name of their dtype."""
    key = (function, types)

    def make() -> list[bytes]:
        from slabwise.kernels.cpu import compiler

        _locks[1:] = [compiler.lock]
        return compiler.object_code(function, types)

    def load_once() -> None:
        with _compiling:
            if threading.current_thread() in _left_behind:
                raise SystemExit
            if key not in _compiled:
                _compiled[key] = Kernel(function, types, make)

    if key not in _compiled:
        _away_from_signals(load_once)
    return _compiled[key]


@functools.cache
def _name_of(dtype: Any) -> str:
    """NumPy works the name out anew each time, which takes longer than a small kernel."""
    return str(dtype.name)


def on_arrays(function: Callable[..., Any], given: Sequence[Any], written: Sequence[Any]) -> int:
    """Runs a kernel whose arguments are contiguous arrays, of which the last are written."""
    arrays = [*given, *written]
    types = ((_name_of(a.dtype), a.ndim, "C", n >= len(given)) for n, a in enumerate(arrays))
    return compiled(function, *types)(*arrays)


def _away_from_signals(work: Callable[[], None]) -> None:
    """Runs `work` off the main thread. Ctrl-C ends the wait for it, but not the work itself."""
    if threading.current_thread() is threading.main_thread():
        for_each(operator.call, [work], 1, waiting=lambda: None)
    else:
        work()


@atexit.register
def _await_compiler() -> None:
    """Lets a compilation under way finish, and keeps an interrupted job from starting another."""
    _left_behind.update(threading.enumerate())
    while True:
        with contextlib.suppress(KeyboardInterrupt), _compiling:
            break
    # After an uncaught KeyboardInterrupt, Python ends by SIGINT, which stops a shell's loop. Any
    # `exec` of text, as the compiler makes, resets that note, and one that raises sets it again.
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _before_fork() -> None:
    """A fork while another thread compiles would hang the child, so forks wait for the compiler."""
    for lock in _locks:
        lock.acquire()


def _after_fork() -> None:
    for lock in reversed(_locks):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
