"""Compiles loops with numba, safely across threads, forks and processes.

Kernels are plain functions that call no other kernel, because numba's disk cache does not notice
when a callee in another file changes.

The compiler survives neither an interruption nor the end of the process. So it never runs on the
main thread, which receives Ctrl-C, and the process waits for it before it ends.

This is the only module that imports numba. It uses two private parts of it: the compiler's lock,
and the option `_nrt`, which turns reference counting off.
"""

from __future__ import annotations

import atexit
import contextlib
import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from slabwise.runtime.process_local import ProcessLocal
from slabwise.runtime.threads import for_each

_compiled: dict[tuple[Callable[..., Any], tuple[Any, ...]], Callable[..., Any]] = {}
_compiling = ProcessLocal(threading.RLock)
_left_behind: set[threading.Thread] = set()
"""The threads that were still running when the process began to end."""
_fork_is_guarded = False
_LOCK_WAIT_S = 60
COMPILE_ABOVE_SIZE = 2**28

ArrayType = tuple[str, int, str, bool]
"""An array argument: dtype name, rank, layout ("C", or "A" for any), and if it is written."""


def is_worth_starting(size: int) -> bool:
    """Whether a job on `size` values repays the half second that numba takes to start, once."""
    return size > COMPILE_ABOVE_SIZE or bool(_compiled)


def compiled(
    function: Callable[..., Any], *arguments: ArrayType | str, allocates: bool = False
) -> Callable[..., Any]:
    """`function` compiled without the GIL for one signature; scalars go by dtype name.

    Only a kernel that `allocates` arrays counts references. That takes an atomic operation for
    every view that it makes, and was measured at a fifth of the time of one that works on rows.
    """
    key = (function, arguments)

    def compile_once() -> None:
        with _compiling.get():
            if threading.current_thread() in _left_behind:
                raise SystemExit
            from numba.core.compiler_lock import global_compiler_lock

            with global_compiler_lock:
                _guard_forks(global_compiler_lock)
                if key not in _compiled:
                    _compiled[key] = _compile(function, arguments, allocates)

    if key not in _compiled:
        _away_from_signals(compile_once)
    return _compiled[key]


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
        with contextlib.suppress(KeyboardInterrupt), _compiling.get():
            break
    # After an uncaught KeyboardInterrupt, Python ends by SIGINT, which stops a shell's loop. Any
    # `exec` of text, as the compiler makes, resets that note, and one that raises sets it again.
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _guard_forks(lock: Any) -> None:
    """A fork while another thread compiles would hang the child, so forks wait for the compiler."""
    global _fork_is_guarded
    if not _fork_is_guarded and hasattr(os, "register_at_fork"):
        _fork_is_guarded = True
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def _compile(
    function: Callable[..., Any], arguments: tuple[ArrayType | str, ...], allocates: bool
) -> Any:
    import filelock
    import numba

    signature = tuple(
        getattr(numba.types, argument)
        if isinstance(argument, str)
        else numba.types.Array(
            getattr(numba.types, argument[0]), argument[1], argument[2], readonly=not argument[3]
        )
        for argument in arguments
    )
    settings = {"nogil": True, "_nrt": allocates}
    try:
        kernel = numba.njit(cache=True, **settings)(function)
        # Processes that compile at the same moment can poison the disk cache.
        with filelock.FileLock(os.path.join(kernel.stats.cache_path, "lock"), _LOCK_WAIT_S):
            kernel.compile(signature)
    except Exception:
        # No writable cache folder, or a damaged cache. A real fault is raised again below.
        kernel = numba.njit(**settings)(function)
        kernel.compile(signature)
    kernel.disable_compile()
    return kernel
