"""Hashes the fields of nodes, and the values and functions in them."""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.geometry.regions import crop, slab_shape, tiles
from slabwise.graph.node import Node
from slabwise.graph.reader import Reader

_HASHED_AT_ONCE = 2**20
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType)
_KNOWN_PACKAGES = ("slabwise", "numpy", "scipy", "builtins", "operator", "_operator", "math")
_NOT_VALUES = ("inputs", "memo", "latest", "_is_touched")


class Hasher:
    def __init__(self) -> None:
        self.state, self.unknown = hashlib.sha256(), list[str]()

    def _text(self, *parts: Any) -> None:
        self.state.update(repr(parts).encode(errors="backslashreplace"))

    def add(self, value: Any) -> None:
        if type(value) in _LITERALS or isinstance(value, enum.Enum):
            self._text(value)
        elif isinstance(value, np.dtype):
            # Its repr says whether the byte order was spelled out.
            self._text(value.descr)
        elif isinstance(value, np.ndarray | np.generic):
            self._add_array(value)
        elif isinstance(value, list | tuple):
            self._text(len(value))
            for item in value:
                self.add(item)
        elif isinstance(value, Mapping):
            self._text("mapping")
            self.add(list(value.items()))
        elif isinstance(value, functools.partial):
            self.add(["partial", value.func, value.args, value.keywords])
        elif name := _importable_name(value):
            self._text("function", name)
        elif type(value).__module__.startswith("slabwise."):
            self.add_fields(value)
        else:
            self._add_other(value)

    def _add_other(self, value: Any) -> None:
        self._text("unknown")
        name = getattr(value, "__name__", None)
        self.unknown.append(f"the function {name}" if name else f"a {type(value).__name__}")

    def add_fields(self, value: object) -> None:
        kind = type(value)
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
        names = sorted({*slots, *getattr(value, "__dict__", ())} - {*_NOT_VALUES})
        self.add([kind.__qualname__, {name: getattr(value, name) for name in names}])

    def _add_array(self, values: Any) -> None:
        self._text(type(values) is np.ndarray, values.dtype.descr, values.shape)
        values = np.asarray(values)
        if values.dtype.hasobject:
            self.add(values.tolist())
        elif values.size:
            for box in tiles(values.shape, slab_shape(values.shape, _HASHED_AT_ONCE)):
                self.state.update(crop(values, box).tobytes())


class CodeHasher(Hasher):
    """An installed library counts only by name, and a file that a function reads not at all."""

    def __init__(self) -> None:
        super().__init__()
        self._inside: set[int] = set()
        self._attributes: list[str] = []
        """The names that the function being hashed uses."""

    def add(self, value: Any) -> None:
        if value is os.environ:
            Hasher._add_other(self, value)
        elif id(value) not in self._inside:
            self._inside.add(id(value))
            super().add(value)
            self._inside.remove(id(value))

    def add_fields(self, value: object) -> None:
        if isinstance(value, Reader):
            super()._add_other(value)
            return
        if isinstance(value, Node) and self._inside:
            self.add(value.inputs)
        super().add_fields(value)

    def _add_other(self, value: Any) -> None:
        torch = sys.modules.get("torch")
        if isinstance(value, types.FunctionType):
            outer, self._attributes = self._attributes, _names_in(value.__code__)
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
            self.add([value.__qualname__, value.__defaults__, value.__kwdefaults__, cells])
            if not _is_installed(value.__code__.co_filename):
                self._add_code(value.__code__, value.__globals__)
            self._attributes = outer
        elif isinstance(value, types.MethodType):
            self.add([value.__func__, value.__self__])
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, types.BuiltinFunctionType):
            self.add([value.__name__, value.__self__])
        elif isinstance(value, types.ModuleType | type):
            self._add_namespace(value)
        elif isinstance(value, set | frozenset | os.PathLike):
            self._text(
                os.fspath(value) if isinstance(value, os.PathLike) else sorted(map(repr, value))
            )
        elif torch and isinstance(value, torch.nn.Module):
            self.add([repr(value), value.state_dict()])
            for part in value.modules():
                own = {k: v for k, v in vars(part).items() if k[0] != "_" and k != "training"}
                self.add([type(part), own])
        elif torch and isinstance(value, torch.Tensor):
            self.add(value.detach().cpu().double().numpy())
        else:
            super()._add_other(value)

    def _add_namespace(self, value: Any) -> None:
        """A user's class counts whole, and a module by the attributes that the function names."""
        self._text(value.__name__)
        if isinstance(value, type):
            for base in (base for base in value.__mro__ if _is_the_user_s(base.__module__)):
                own = vars(base).items()
                self.add({k: v for k, v in own if callable(v) or not k.startswith(("__", "_abc_"))})
            return
        named = {name: vars(value)[name] for name in self._attributes if name in vars(value)}
        if not _is_the_user_s(value.__name__):
            named = {k: v for k, v in named.items() if v is sys.argv or v is os.environ}
        self.add(named)

    def _add_code(self, code: types.CodeType, names: Mapping[str, Any]) -> None:
        used = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
        self.add([code.co_code, code.co_names, [names.get(name) for name in dict.fromkeys(used)]])
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._add_code(constant, names)
            else:
                self.add(constant)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return sorted(set(code.co_names).union(*inner))


def _is_the_user_s(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    return module not in sys.builtin_module_names and not (path and _is_installed(path))


def _is_set(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _is_installed(path: str) -> bool:
    homes = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    return path.startswith((*homes, os.path.dirname(os.path.dirname(__file__))))


def _importable_name(value: Any) -> str | None:
    """For a function or a type of ours, NumPy's or SciPy's, under which it can be found again."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    homes = ["numpy", "scipy.special", getattr(value, "__module__", None)]
    for home in homes if isinstance(name, str) else ():
        is_known = isinstance(home, str) and home.partition(".")[0] in _KNOWN_PACKAGES
        if is_known and getattr(sys.modules.get(str(home)), str(name), None) is value:
            return f"{home}.{name}"
    return None
