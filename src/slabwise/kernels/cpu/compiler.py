"""Turns a kernel into object code that runs without numba.

Only this module and `intrinsics` import numba. This one uses these private parts of it: the
compiler's lock, the option `_nrt`, which turns reference counting off, a compiled function's object
code, and the convention by which such a function is called.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from slabwise.kernels.cpu import pointers
from slabwise.kernels.cpu.intrinsics import INTRINSICS
from slabwise.kernels.cpu.machine_code import ENTRY, FAILED, ArrayType, target_machine

lock: Any = global_compiler_lock
_RUNTIME = ("NRT_", "numba", "Py", "_Py", "__svml")
"""Functions with these names are numba's helpers, or need the GIL."""
_SETTINGS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(inner)]


def _resolved(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function`, in which each plain function that it calls is compiled too."""
    names, code = dict(function.__globals__), function.__code__
    for name in _names_in(code):
        if isinstance(names.get(name), FunctionType):
            names[name] = _helper(names[name])
    return FunctionType(code, names, closure=function.__closure__)


@functools.cache
def _helper(function: Callable[..., Any]) -> Any:
    return INTRINSICS.get(function) or numba.njit(**_SETTINGS)(_resolved(function))


def object_code(function: Callable[..., Any], types: Sequence[ArrayType | str]) -> list[bytes]:
    """Two object files: the kernel, and the entry through which Python calls it."""
    signature = tuple(
        getattr(numba.types, each)
        if isinstance(each, str)
        else numba.types.Array(getattr(numba.types, each[0]), each[1], each[2], not each[3])
        for each in types
    )
    kernel = numba.njit(signature, **_SETTINGS)(_resolved(function))
    (result,) = kernel.overloads.values()
    if result.signature.return_type not in (numba.types.none, numba.types.int64):
        raise TypeError(f"the kernel {function.__name__} must return an int64 or nothing")
    declared = re.findall(r"^declare [^@]*@([\w.]+)", result.library.get_llvm_str(), re.MULTILINE)
    if calls := [name for name in declared if name.startswith(_RUNTIME)]:
        raise TypeError(f"the kernel {function.__name__} must stand alone, but calls {calls}")
    entry = llvm.parse_assembly(_entry(result.fndesc.llvm_func_name, types))
    entry.triple = llvm.get_process_triple()
    return [result.library._get_compiled_object(), target_machine().emit_object(entry)]


def _entry(name: str, types: Sequence[ArrayType | str]) -> str:
    """LLVM code that takes NumPy's array objects, and passes their fields as numba expects them."""
    parameters, arguments, lines = [], ["ptr %result", "ptr %error"], list[str]()

    def load(kind: str, base: str, offset: int) -> str:
        value = f"%v{len(lines)}"
        lines.append(f"{value}.at = getelementptr i8, ptr {base}, i64 {offset}")
        lines.append(f"{value} = load {kind}, ptr {value}.at")
        return value

    for number, each in enumerate(types):
        given = f"%a{number}"
        if isinstance(each, str):
            parameters.append(f"{_scalar_type(each)} {given}")
            arguments.append(parameters[-1])
            continue
        parameters.append(f"ptr {given}")
        # After Python's own header come the data, the rank, the shape and the strides.
        data, *lists = (load("ptr", given, pointers.DATA_OFFSET + at) for at in (0, 16, 24))
        shape, strides = ([load("i64", own, 8 * i) for i in range(each[1])] for own in lists)
        size = "1"
        for length in shape:
            lines.append(f"{length}.size = mul i64 {size}, {length}")
            size = f"{length}.size"
        itemsize = np.dtype(each[0]).itemsize
        arguments += ["ptr null", "ptr null", f"i64 {size}", f"i64 {itemsize}", f"ptr {data}"]
        arguments += (f"i64 {value}" for value in (*shape, *strides))
    kinds, body = ", ".join(each.split()[0] for each in arguments), "\n".join(lines)
    return f"""
        declare i32 @"{name}"({kinds})
        define i64 @{ENTRY}({", ".join(parameters)}) {{
            %result = alloca i64
            %error = alloca ptr
            store i64 0, ptr %result
            {body}
            %status = call i32 @"{name}"({", ".join(arguments)})
            %failed = icmp sgt i32 %status, 0
            %value = load i64, ptr %result
            %answer = select i1 %failed, i64 {FAILED}, i64 %value
            ret i64 %answer
        }}
    """


def _scalar_type(name: str) -> str:
    others = {"float32": "float", "float64": "double", "none": "ptr"}
    return others.get(name) or f"i{8 * np.dtype(name).itemsize}"
