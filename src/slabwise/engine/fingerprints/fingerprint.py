"""Names an expression's values in a way that holds in other processes and on other days.

A node's name is a hash of all its fields and of its inputs' names, so a field that is added later
counts without anyone remembering to add it. Whatever cannot be vouched for, such as a user's
function, is reported and never guessed at.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from slabwise.engine.fingerprints.code_hashing import CodeHasher
from slabwise.engine.fingerprints.hashing import Hasher
from slabwise.formats.paths import Request
from slabwise.formats.states import Survey
from slabwise.graph.node import Node, walk
from slabwise.graph.reader import Reader
from slabwise.storage.locations import is_url
from slabwise.storage.stamps import DIGITS, digest


class Fingerprint(NamedTuple):
    """Identifies an expression's values. Equal fingerprints mean that a result can be reused."""

    name: str
    """A hash of the operations, and of where they read from."""
    version: str
    """A hash of the state of the files that they read."""
    unknown: tuple[str, ...] = ()
    """What the name could not take into account."""


def name_of(request: Request) -> str:
    return digest(request.source, request.key, request.level)


def fingerprint(
    root: Node,
    survey: Survey,
    renewed: Callable[[str, str], str] = lambda name, version: version,
    reads_code: bool = False,
) -> Fingerprint:
    """`renewed(name, version)` can change the version of a source whose files look the same.

    With `reads_code`, a user's function counts by its code and the values that it refers to.
    """
    names: dict[Node, str] = {}
    versions, unknown = [], list[str]()
    for node in walk([root]):
        if node.reader:
            names[node], version, more = _of_reader(node.reader, survey)
            is_final = hasattr(node.reader, "fingerprint")
            versions.append(version if is_final else renewed(names[node], version))
        else:
            hasher = CodeHasher() if reads_code else Hasher()
            hasher.add([sys.modules["slabwise"].__version__, [names[n] for n in node.inputs]])
            hasher.add_fields(node)
            names[node], more = hasher.state.hexdigest()[:DIGITS], tuple(hasher.unknown)
        unknown += more
    version = versions[0] if len(versions) == 1 else digest(versions)
    return Fingerprint(names[root], version, tuple(dict.fromkeys(unknown)))


def memory_digest(root: Node) -> str:
    """A hash of the NumPy arrays that an expression refers to, which their owner may change."""
    hasher = Hasher()
    arrays = (node.values_in_memory() for node in walk([root]))
    hasher.add([values for values in arrays if values is not None])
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
    reader.replacements()
    # Chunks that were decoded earlier may be older than this version.
    reader.renew_identity()
    return Fingerprint(name, version)
