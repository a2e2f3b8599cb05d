"""Tells whether another machine sees the same files under the same paths.

A store that is not there would read as empty, and another store there would give other values.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from slabwise.formats.states import DOCUMENTS
from slabwise.graph.node import Node
from slabwise.graph.nodes.sources import readers_of
from slabwise.storage.locations import existing_part, is_url

_CHECKED_PATHS = 20
"""How many of each source's paths are checked."""


class ExpectedPath(NamedTuple):
    """A path that a worker must see, with the size and time of its file or its metadata files."""

    path: str
    marks: list[tuple[int, int]] | None


def expected_paths(nodes: Sequence[Node], target: str | None) -> list[ExpectedPath]:
    """The paths of the nodes' local sources, and of the folder that the workers will write to."""
    paths = [path for reader in readers_of(nodes) for path in reader.paths[:_CHECKED_PATHS]]
    # What does not exist of a path is a key in its file.
    found = [(existing_part(path), path) for path in paths if not is_url(path)]
    outer = dict.fromkeys(own for own, path in found if own == path or os.path.isfile(own))
    expected = [ExpectedPath(path, _marks(path)) for path in outer]
    return [*expected, ExpectedPath(existing_part(target), None)] if target else expected


def _marks(path: str) -> list[tuple[int, int]]:
    marks = []
    for file in filter(os.path.isfile, [path, *(os.path.join(path, own) for own in DOCUMENTS)]):
        # Unlike `stat`, opening a file makes a network file system ask its server.
        with open(file, "rb") as opened:
            status = os.fstat(opened.fileno())
        marks.append((status.st_size, status.st_mtime_ns))
    return marks


def first_problem(expected: Sequence[ExpectedPath]) -> str | None:
    """The first difference on this machine, as the end of a sentence such as "cannot see /a"."""
    for path, marks in expected:
        if not os.path.exists(path):
            return f"cannot see {path}"
        if marks is not None and _marks(path) != marks:
            return f"sees another {path}, whose size or time differs"
    return None
