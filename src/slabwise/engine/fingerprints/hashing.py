"""Hashes the fields of nodes, and the values and functions in them."""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.engine.fingerprints import released_names
from slabwise.geometry.interpolation.sampling import EDGE_TOLERANCE
from slabwise.geometry.regions import crop, slab_shape, tiles

_HASHED_AT_ONCE = 2**20
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType)
_KNOWN_PACKAGES = ("slabwise", "numpy", "scipy", "builtins", "operator", "_operator", "math")
_NOT_VALUES = (
    "inputs",
    "results",
    "_natural",
    "_input_grid",
    "_is_touched",
    "_chunked_mask",
    "calls_user",
    "warned_of",
    "is_on_stage",
    "cropped",
    "_window_shape",
    "_whole_footprint",
)
"""Fields that are not hashed, such as caches. Inputs count by their own fingerprints."""
_ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "Axis": {"is_space": None, "is_chosen": False, "is_colour": False, "acquired": ()},
    "Unflattened": {"_axis": 0},
    "Sampling": {"tolerance": EDGE_TOLERANCE},
    "_Predicted": {"_choice": None},
    "_Model": {"_autocasts": (), "_mirrored": ()},
}
"""Fields that 0.1.0 lacked. With these values they are left out, so that its records still fit."""


class Hasher:
    """Hashes values by their content. `unknown` names those whose content it cannot see."""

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
        fields = {name: getattr(value, name) for name in names}
        for name, usual in _ADDED_FIELDS.get(kind.__qualname__, {}).items():
            if fields[name] == usual:
                del fields[name]
        fields = {released_names.FIELDS.get(name, name): own for name, own in fields.items()}
        fields |= released_names.DROPPED_FIELDS.get(kind.__qualname__, {})
        name = released_names.CLASSES.get(kind.__qualname__, kind.__qualname__)
        self.add([name, dict(sorted(fields.items()))])

    def _add_array(self, values: Any) -> None:
        self._text(type(values) is np.ndarray, values.dtype.descr, values.shape)
        values = np.asarray(values)
        if values.dtype.hasobject:
            self.add(values.tolist())
        elif values.size:
            for box in tiles(values.shape, slab_shape(values.shape, _HASHED_AT_ONCE)):
                self.state.update(crop(values, box).tobytes())


def _importable_name(value: Any) -> str | None:
    """The dotted name of a function or a type of ours, NumPy's or SciPy's. None for others."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    homes = ["numpy", "scipy.special", getattr(value, "__module__", None)]
    for home in homes if isinstance(name, str) else ():
        is_known = isinstance(home, str) and home.partition(".")[0] in _KNOWN_PACKAGES
        if is_known and getattr(sys.modules.get(str(home)), str(name), None) is value:
            return f"{released_names.module(str(home))}.{name}"
    return None
