"""What a format must provide to be opened as a group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from slabwise.geometry.space import Meta
from slabwise.graph.reader import Reader


class Contents(NamedTuple):
    """Keys are relative to the container and separated by slashes. Its own key is empty."""

    arrays: list[str]
    groups: dict[str, dict[str, Any]]
    """Each group's attributes."""


class Container(ABC):
    """Like a reader, it holds paths and never open handles."""

    name: str
    zarr_format: int | None = None
    is_consolidated = False

    @abstractmethod
    def contents(self) -> Contents: ...

    @abstractmethod
    def open(self, key: str) -> tuple[Reader, Meta]: ...
