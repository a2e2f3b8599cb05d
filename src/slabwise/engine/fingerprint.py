"""Names an expression's values in a way that holds in other processes and on other days.

A node's name is a hash of all its fields and of its inputs' names, so a field that is added later
counts without anyone remembering to add it. Whatever cannot be vouched for, such as a user's
function, is reported and never guessed at.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.locations import is_url
from slabwise.formats.paths import Request
from slabwise.formats.states import Survey
from slabwise.geometry.regions import crop, slab_shape, tiles
from slabwise.graph.node import Node, walk
from slabwise.graph.reader import Reader
from slabwise.graph.sources import InMemory, Source

_DIGITS = 32
_HASHED_AT_ONCE = 2**20
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType)
_KNOWN_PACKAGES = ("slabwise", "numpy", "scipy", "builtins", "operator", "_operator", "math")
_NOT_VALUES = ("inputs", "memo", "latest")


class Fingerprint(NamedTuple):
    name: str
    """Of the operations, and of where they read from."""
    version: str
    """Of the state of the files that they read."""
    unknown: tuple[str, ...] = ()
    """What the name could not take into account."""


def digest(*values: Any) -> str:
    """Of plain values."""
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:_DIGITS]


def name_of(request: Request) -> str:
    return digest(request.source, request.key, request.level)


def fingerprint(
    root: Node, survey: Survey, renewed: Callable[[str, str], str] = lambda name, version: version
) -> Fingerprint:
    """`renewed(name, version)` can change the version of a source whose files look the same."""
    names: dict[Node, str] = {}
    versions, unknown = [], list[str]()
    for node in walk([root]):
        if isinstance(node, Source):
            names[node], version, more = _of_reader(node.reader, survey)
            is_final = hasattr(node.reader, "fingerprint")
            versions.append(version if is_final else renewed(names[node], version))
        else:
            hasher = _Hasher()
            hasher.add([sys.modules["slabwise"].__version__, [names[n] for n in node.inputs]])
            hasher.add_fields(node)
            names[node], more = hasher.state.hexdigest()[:_DIGITS], tuple(hasher.unknown)
        unknown += more
    version = versions[0] if len(versions) == 1 else digest(versions)
    return Fingerprint(names[root], version, tuple(dict.fromkeys(unknown)))


def memory_digest(root: Node) -> str:
    """Of the NumPy arrays that an expression refers to, which their owner may change."""
    hasher = _Hasher()
    hasher.add([node.values for node in walk([root]) if isinstance(node, InMemory)])
    return hasher.state.hexdigest()


def version_of(paths: Iterable[str], request: Request | None, survey: Survey) -> str:
    return digest([tuple(state) for state in survey.states(paths, request)])


def _of_reader(reader: Reader, survey: Survey) -> Fingerprint:
    if known := getattr(reader, "fingerprint", None):
        return Fingerprint(*known)
    request = reader.request
    origin = reader.name, reader.paths, getattr(reader, "origin", "")
    name = name_of(request) if request else digest(origin, reader.shape, str(reader.dtype))
    if not request and (not reader.format or any(map(is_url, reader.paths))):
        files = [path for path in reader.paths if not is_url(path)]
        with contextlib.suppress(FileNotFoundError):
            return Fingerprint(name, version_of(files, None, survey), (reader.name,))
        return Fingerprint(name, digest(), (reader.name,))
    version = version_of(reader.paths, request, survey)
    reader.has_changed()
    # Chunks that were decoded earlier may be older than this version.
    reader.renew_identity()
    return Fingerprint(name, version)


class _Hasher:
    def __init__(self) -> None:
        self.state, self.unknown = hashlib.sha256(), list[str]()

    def _text(self, *parts: Any) -> None:
        self.state.update(repr(parts).encode(errors="backslashreplace"))

    def add(self, value: Any) -> None:
        if type(value) in _LITERALS or isinstance(value, np.dtype | enum.Enum):
            self._text(value)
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
            self._text("unknown")
            name = getattr(value, "__name__", None)
            self.unknown.append(f"the function {name}" if name else f"a {type(value).__name__}")

    def add_fields(self, value: object) -> None:
        kind = type(value)
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
        names = sorted({*slots, *getattr(value, "__dict__", ())} - {*_NOT_VALUES})
        self.add([kind.__qualname__, {name: getattr(value, name) for name in names}])

    def _add_array(self, values: Any) -> None:
        self._text(type(values) is np.ndarray, values.dtype, values.shape)
        values = np.asarray(values)
        if values.dtype.hasobject:
            self.add(values.tolist())
        elif values.size:
            for box in tiles(values.shape, slab_shape(values.shape, _HASHED_AT_ONCE)):
                self.state.update(crop(values, box).tobytes())


def _importable_name(value: Any) -> str | None:
    """For a function or a type of ours, NumPy's or SciPy's, under which it can be found again."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    homes = ["numpy", "scipy.special", getattr(value, "__module__", None)]
    for home in homes if isinstance(name, str) else ():
        is_known = isinstance(home, str) and home.partition(".")[0] in _KNOWN_PACKAGES
        if is_known and getattr(sys.modules.get(str(home)), str(name), None) is value:
            return f"{home}.{name}"
    return None
