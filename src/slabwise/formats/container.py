"""What a format must provide to be opened as a group, and finding an array in one."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import Reader

MAX_KEYS_SHOWN = 100

Opened = tuple[Reader, Meta]


class Contents(NamedTuple):
    """What a container holds, by keys such as "a/b". The container itself has the empty key."""

    arrays: list[str]
    groups: dict[str, dict[str, Any]]
    """Each group's attributes."""


class Container(ABC):
    """A group of named arrays in a file or a store. It holds paths, and never open handles."""

    name: str
    format: str
    zarr_format: int | None = None
    is_consolidated = False

    @abstractmethod
    def contents(self) -> Contents: ...

    @abstractmethod
    def open(self, key: str) -> Opened: ...

    def saved_chunks(self, reader: Reader, meta: Meta) -> Shape | None:
        """The chunks that a member gets when the group is saved, or None to have them chosen."""
        return reader.chunks if self.zarr_format else None


class KeyNeeded(ValueError):
    """A container holds several arrays, and the user named none."""

    keys: Sequence[str] = ()


def listing(keys: Sequence[str]) -> str:
    more = " and more" if len(keys) > MAX_KEYS_SHOWN else ""
    shown = ", ".join(map(repr, keys[:MAX_KEYS_SHOWN]))
    return f"its keys are {shown}{more}" if keys else "it holds no array"


def several_arrays(name: str, keys: Sequence[str]) -> KeyNeeded:
    error = KeyNeeded(f"{name} holds several arrays, so give {spelled('key')}; {listing(keys)}")
    error.keys = keys
    return error


def no_such_key(name: str, key: object, keys: Sequence[str]) -> KeyError:
    return KeyError(f"{name} has no key {key!r}; {listing(keys)}")


def not_a_group(name: str) -> ValueError:
    return ValueError(f"{name} is an array, not a group; open it with sw.open")


def only_key(name: str, keys: Sequence[str]) -> str:
    if not keys:
        raise ValueError(f"{name} holds no array")
    if len(keys) > 1:
        raise several_arrays(name, keys)
    return keys[0]


def refuse_key(name: str, key: object) -> None:
    if key not in (None, ""):
        raise KeyError(f"{name} is a single array, and has no key {key!r}")


def check_level(name: str, level: int, levels: int = 1) -> None:
    if not -levels <= operator.index(level) < levels:
        remedy = "; for a coarser view, slice with a step, as in a[::8, ::8]" if level > 0 else ""
        raise IndexError(
            f"pyramid level {level} is out of range: {name} has levels 0 to {levels - 1}{remedy}"
        )
