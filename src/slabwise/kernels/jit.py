"""Compiles loops with numba, safely across threads, forks and processes.

Kernels are plain functions that call no other kernel, because numba's disk cache does not notice
when a callee in another file changes.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

_compiled: dict[tuple[Callable[..., Any], tuple[Any, ...]], Callable[..., Any]] = {}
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
    if key not in _compiled:
        from numba.core.compiler_lock import global_compiler_lock

        with global_compiler_lock:
            _guard_forks(global_compiler_lock)
            if key not in _compiled:
                _compiled[key] = _compile(function, arguments, allocates)
    return _compiled[key]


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
