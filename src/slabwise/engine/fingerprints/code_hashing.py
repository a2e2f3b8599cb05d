"""Hashes a user's function or network by its code, and by all that the code refers to."""

from __future__ import annotations

import collections
import dis
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from slabwise.engine.fingerprints.hashing import Hasher
from slabwise.graph.node import Node
from slabwise.graph.reader import Reader

_MAX_VISITS = 100
"""A function is hashed once for each route to it, and a large package has countless routes."""
_LOOKUPS = {"getattr", "vars", "attrgetter", "methodcaller", "__dict__"}
"""With these, a function can reach a module's attributes without naming them."""
_LOADERS = {"import_module", "__import__", "exec_module", "run_path", "run_module"}
"""With these, a function can run a module that no import statement names."""


class CodeHasher(Hasher):
    """A `Hasher` that also looks into functions, classes, modules and PyTorch networks.

    An installed library counts only by its name. A file that a function reads does not count.
    """

    def __init__(self) -> None:
        super().__init__()
        self._inside: set[Hashable] = set()
        self._visits = collections.Counter[Hashable]()
        self._attributes: list[str] = []
        """The names that the function being hashed uses."""

    def add(self, value: Any) -> None:
        if value is os.environ:
            Hasher._add_other(self, value)
            return
        # One function may use a module for one attribute, and call another that uses it for others.
        key = (id(value), *self._attributes) if isinstance(value, types.ModuleType) else id(value)
        if key in self._inside:
            return
        if isinstance(value, types.FunctionType | types.ModuleType):
            self._visits[value, key] += 1
            if self._visits[value, key] > _MAX_VISITS:
                return
        self._inside.add(key)
        super().add(value)
        self._inside.remove(key)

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
                self._add_if_any({k: v for k, v in vars(value).items() if not k.startswith("__")})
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
            self.add([repr(value), saved := value.state_dict()])
            self._add_if_any({k: v for k, v in value.named_buffers() if k not in saved})
            for part in value.modules():
                own = {k: v for k, v in vars(part).items() if k[0] != "_" and k != "training"}
                self.add([type(part), own])
        elif torch and isinstance(value, torch.Tensor):
            tensor = value.detach().cpu().resolve_conj()
            self.add((tensor.cdouble() if tensor.is_complex() else tensor.double()).numpy())
        else:
            super()._add_other(value)

    def _add_if_any(self, values: dict[str, Any]) -> None:
        """Adds nothing for an empty dict, so that the records of release 0.1.0 still fit."""
        if values:
            self.add(values)

    def _add_array(self, values: Any) -> None:
        super()._add_array(values)
        if "numpy.ma" in sys.modules and np.ma.isMaskedArray(values) and any(values.mask.tobytes()):
            super()._add_array(values.mask)

    def _add_namespace(self, value: Any) -> None:
        """A user's class counts whole, and a module by the attributes that the function names."""
        self._text(value.__name__)
        if isinstance(value, type):
            for base in (base for base in value.__mro__ if _is_the_user_s(base.__module__)):
                own = vars(base).items()
                self.add({k: v for k, v in own if callable(v) or not k.startswith(("__", "_abc_"))})
            return
        self.add(self._used_of(value))

    def _used_of(self, module: types.ModuleType) -> dict[str, Any]:
        """The attributes that count: all, if the function does not show which ones it uses."""
        own = dict(vars(module))
        named = {name: own[name] for name in self._attributes if name in own}
        if not _is_the_user_s(module.__name__):
            return {k: v for k, v in named.items() if v is sys.argv or v is os.environ}
        if named and _LOOKUPS.isdisjoint(self._attributes):
            return named
        return {name: own[name] for name in sorted(own) if not name.startswith("__")}

    def _add_import(self, name: str, wanted: tuple[str, ...] | None, package: str | None) -> None:
        """A module of the user's is imported now, as the function would, to see its code."""
        try:
            name = importlib.util.resolve_name(name, package)
            if _has_to_be_imported(name):
                __import__(name, fromlist=wanted or ())
        except Exception:
            self.unknown.append(f"the module {name}")
            return
        # `import a.b` gives the function `a`.
        for used in dict.fromkeys([name] if wanted else [name, name.partition(".")[0]]):
            module = sys.modules.get(used)
            if module and (_is_the_user_s(used) or self._used_of(module)):
                self.add(module)

    def _add_code(self, code: types.CodeType, names: Mapping[str, Any]) -> None:
        used = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
        self.add([code.co_code, code.co_names, [names.get(name) for name in dict.fromkeys(used)]])
        for name, wanted in _imports_in(code):
            self._add_import(name, wanted, names.get("__package__"))
        if not _LOADERS.isdisjoint(code.co_names):
            self.unknown.append(f"the module that {code.co_name} loads")
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._add_code(constant, names)
            else:
                self.add(constant)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return sorted(set(code.co_names).union(*inner))


def _imports_in(code: types.CodeType) -> Iterator[tuple[str, tuple[str, ...] | None]]:
    """Each import statement's module, with its leading dots, and the names that follow `from`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, wanted, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            yield "." * level.argval + step.argval, wanted.argval


def _has_to_be_imported(module: str) -> bool:
    """False for a module of an installed library, which counts only by its name."""
    top = module.partition(".")[0]
    if top in sys.modules:
        places = getattr(sys.modules[top], "__path__", [])
        return _is_the_user_s(top) and not any(map(_is_installed, places))
    if (spec := importlib.util.find_spec(top)) is None:
        return True
    places = spec.submodule_search_locations or [spec.origin or ""]
    return top not in sys.stdlib_module_names and not any(map(_is_installed, places))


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
    folders = (*homes, *sys.modules["slabwise"].__path__)
    return os.path.join(path, "").startswith(tuple(os.path.join(own, "") for own in folders))
