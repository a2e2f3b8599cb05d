"""Keeps kernels' object code on disk, and loads it. That takes llvmlite, but not numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import marshal
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

ArrayType = tuple[str, int, str, bool]
"""An array argument: dtype name, rank, layout ("C", or "A" for any), and if it is written."""

ENTRY = "slabwise_entry"
FAILED = -(2**63)
"""What the entry returns if its kernel raised an exception."""
_FORMAT = 1
"""Raise it when the entry, an intrinsic, or the compiler's settings change."""
_CODE_SETTINGS = ("NUMBA_CPU_", "NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_ENABLE_AVX")
_LOCK_WAIT_S = 60
_DIGEST_BYTES = 32
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400


def target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(opt=0, jit=True)


@functools.cache
def _platform() -> str:
    """What object code depends on, beside its kernel. Machines may share one home folder."""
    import llvmlite
    import llvmlite.binding as llvm

    features = ""
    with contextlib.suppress(RuntimeError):
        features = llvm.get_host_cpu_features().flatten()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_CODE_SETTINGS))
    versions = _FORMAT, sys.version, object.__basicsize__, llvmlite.__version__
    return repr((versions, llvm.get_process_triple(), llvm.get_host_cpu_name(), features, settings))


def _described(value: Any, names: Mapping[str, Any]) -> Any:
    """A kernel's code or one of its constants, in a form whose `repr` is alike in any process."""
    if isinstance(value, CodeType):
        inner = (*value.co_consts, *map(names.get, value.co_names))
        return value.co_code, value.co_names, [_described(each, names) for each in inner]
    if isinstance(value, FunctionType):
        return _described(value.__code__, value.__globals__)
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    return value if isinstance(value, type) or not callable(value) else None


def _path_of(function: Callable[..., Any], types: Sequence[ArrayType | str]) -> Path:
    """A kernel's file. The name changes with its code, its helpers' code and their constants."""
    parts = function.__code__, *(cell.cell_contents for cell in function.__closure__ or ())
    facts = _platform(), [_described(part, function.__globals__) for part in parts], types
    cache = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = f"{function.__name__.strip('_')}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    return Path(os.path.expanduser(cache), "slabwise", "kernels", name)


def _stored(path: Path) -> list[bytes] | None:
    """The stored object code, or None if it is missing or damaged. Damaged code would crash."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if data[:_DIGEST_BYTES] == hashlib.sha256(data[_DIGEST_BYTES:]).digest():
            return list(marshal.loads(data[_DIGEST_BYTES:]))
    return None


def _made_once(path: Path, make: Callable[[], list[bytes]]) -> list[bytes]:
    """Of many processes that start together, one compiles. Without a writable folder, each does."""
    import filelock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(filelock.FileLock(f"{path}.lock", _LOCK_WAIT_S))
        if (objects := _stored(path)) is None:
            data = marshal.dumps(objects := make())
            with contextlib.suppress(OSError):
                path.write_bytes(hashlib.sha256(data).digest() + data)
    return objects


def _required_flags(array_type: ArrayType) -> int:
    _, _, layout, is_written = array_type
    return (_C_CONTIGUOUS if layout == "C" else 0) | (_WRITEABLE if is_written else 0)


class Kernel:
    """Compiled code that runs without the GIL. It checks its arrays' types, but no index."""

    def __init__(
        self,
        function: Callable[..., Any],
        types: Sequence[ArrayType | str],
        make: Callable[[], list[bytes]],
    ) -> None:
        """`make` compiles it, and is called only if the code is not on disk."""
        import llvmlite.binding as llvm

        path = _path_of(function, types)
        objects = _stored(path) or _made_once(path, make)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        for data in objects:
            engine.add_object_file(llvm.ObjectFileRef.from_data(data))
        engine.finalize_object()
        parameters = (
            np.ctypeslib.as_ctypes_type(np.dtype(t))
            if isinstance(t, str) and t != "none"
            else ctypes.py_object
            for t in types
        )
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)
        self.address: int = engine.get_function_address(ENTRY)
        """Another kernel can `call` this address, if this one takes only integers."""
        self._call = prototype(self.address)
        # The code is never freed, since a thread may still run it when the process ends.
        engine.detach()
        self._name = function.__name__
        self._arrays = [
            (place, np.dtype(t[0]), t[1], _required_flags(t))
            for place, t in enumerate(types)
            if not isinstance(t, str)
        ]

    def __call__(self, *arguments: Any) -> int:
        for place, dtype, rank, flags in self._arrays:
            given = arguments[place]
            if not (
                isinstance(given, np.ndarray)
                and given.dtype == dtype
                and given.ndim == rank
                and given.flags.num & flags == flags
            ):
                raise TypeError(f"argument {place} of the kernel {self._name} has another type")
        result: int = self._call(*arguments)
        if result == FAILED:
            raise RuntimeError(f"the kernel {self._name} raised an exception")
        return result
