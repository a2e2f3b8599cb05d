"""Local copies of files and folders, for tools that want a path."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from slabwise.formats.paths import Request, file_at, open_path
from slabwise.formats.states import Survey
from slabwise.storage.cache_folder import Folder, Unstorable, mark_used, new_file, storing
from slabwise.storage.locations import is_url
from slabwise.storage.searching import below
from slabwise.storage.stamps import digest

_COPIED_AT_ONCE = 2**24
_WITH_COMPANIONS = (".hdr", ".img", ".hdr.gz", ".img.gz", ".mhd", ".nhdr")


class _Member(NamedTuple):
    source: str
    relative: str
    size: int
    version: int | str


def local_copy(folder: Folder, request: Request) -> str:
    source = request.sources[0]
    members, own = _members(request)
    name, size = digest("copy", source), sum(member.size for member in members)
    path = folder.path(name, version := digest([member[1:] for member in members]))
    if not _is_whole(path, members):
        with folder.making(path):
            try:
                if not _is_whole(path, members):
                    folder.discard(name, but=(version,))
                    with folder.adding(path, size) as draft:
                        for member in members:
                            _copy(member, os.path.join(draft, member.relative))
            except Unstorable as problem:
                if is_url(source):
                    raise OSError(f"cannot copy {request.name} into the cache: {problem}") from None
                folder.warn_once(source, problem)
                return source
    mark_used(path)
    return os.path.join(path, own)


def _members(request: Request) -> tuple[list[_Member], str]:
    """The files to copy, and where the named file or folder comes to lie."""
    source = request.sources[0]
    if not is_url(source) and os.path.isdir(source):
        parent, own = os.path.split(source)
        found = sorted(below(source))
        if not found:
            raise ValueError(f"{source} holds no files")
        return [_Member(s.path, os.path.relpath(s.path, parent), *s[1:]) for s in found], own
    files = [file_at(source, None)]
    if request.name.lower().endswith(_WITH_COMPANIONS):
        # A header that we cannot read may still suit the tool that asked for it.
        with contextlib.suppress(ValueError):
            files = list(dict.fromkeys([*files, *getattr(open_path(*request)[0], "files", ())]))
    names = [os.path.normpath(file.name) for file in files]
    parent = os.path.commonpath(list(map(os.path.dirname, names)))
    members = [
        _Member(file.path, os.path.relpath(name, parent), *Survey().states([file.path])[0][1:])
        for file, name in zip(files, names)
    ]
    return members, members[0].relative


def _is_whole(path: str, members: Sequence[_Member]) -> bool:
    try:
        return all(os.path.getsize(os.path.join(path, m.relative)) == m.size for m in members)
    except OSError:
        return False


def _copy(member: _Member, target: str) -> None:
    source = file_at(member.source, None)
    with storing():
        os.makedirs(os.path.dirname(target), exist_ok=True)
    with new_file(target) as file:
        for start in range(0, source.size, _COPIED_AT_ONCE):
            data = source.read(start, min(_COPIED_AT_ONCE, source.size - start))
            with storing():
                file.write(data.data)
        source.check()
