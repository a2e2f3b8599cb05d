"""Tells paths from URLs, and normalises them."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from slabwise.storage.names import WINDOWS_DEVICE, check_local_names

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_EXTENDED = "\\\\?\\"
_LONGEST_PLAIN_PATH = 247
"""Of a folder on Windows."""
_ROOM_BELOW = 120
"""For what slabwise adds to a user's path: a draft's name, a key, and a chunk's folders."""


def as_text(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, not {type(path).__name__}; wrap arrays with sw.asarray")
    if not (text := os.fsdecode(path)):
        raise ValueError("the path is empty")
    return text


def is_url(path: Any) -> bool:
    text = as_text(path)
    return bool(_URL.match(text)) and not text.startswith("file://")


def named_path(path: Any) -> str:
    """An absolute path that keeps the last name as given, even if that is a link.

    Tools such as git-annex keep a file behind a link, and its siblings lie beside the link.
    """
    text = as_text(path)
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://"))
    folder, name = os.path.split(os.path.expanduser(text).rstrip("/" + os.sep) or text)
    if WINDOWS_DEVICE.fullmatch(name):
        # Windows would resolve it to the device.
        check_local_names(name)
    path = os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return extended(path, _ROOM_BELOW)


def extended(path: str, room: int = 0) -> str:
    """An absolute path as Windows needs it if it is long, or will be with `room` more characters.

    Without the prefix, Windows reports that a file of over 259 characters does not exist.
    """
    if sys.platform != "win32" or len(path) + room <= _LONGEST_PLAIN_PATH or "?" in path[:3]:
        return path
    path = os.path.normpath(path)
    return f"{_EXTENDED}UNC{path[1:]}" if path.startswith("\\\\") else _EXTENDED + path


def plain(path: str) -> str:
    """The same path without the prefix that `extended` adds, for comparing it with others."""
    return path.replace(f"{_EXTENDED}UNC", "\\", 1).removeprefix(_EXTENDED)


def local_path(path: Any) -> str:
    """An absolute path without links, so that neither `chdir` nor an alias can confuse us."""
    return os.path.realpath(named_path(path))


def existing_part(path: str) -> str:
    """The longest start of `path` that exists, or else its root, such as an unmapped drive."""
    while not os.path.lexists(path) and (parent := os.path.dirname(path)) != path:
        path = parent
    return path


def quoted_for_shell(path: str) -> str:
    """The path as it must be typed in a command. The shell of Windows knows no single quotes."""
    return f'"{plain(path)}"' if sys.platform == "win32" else shlex.quote(path)


def is_from_macos(name: str) -> bool:
    """Whether macOS has added this file or folder, to hold what its Finder knows."""
    return name.startswith("._") or name in ("__MACOSX", ".DS_Store")


def base_name(path: Any) -> str:
    """The last name in a path or a URL, in lower case, whose suffix tells the format."""
    text = as_text(path).partition("?")[0] if is_url(path) else as_text(path)
    return os.path.basename(text.rstrip("/\\")).lower()


def refuse_options(path: Any, storage_options: StorageOptions) -> None:
    if storage_options:
        raise ValueError(f"storage_options are for URLs, and {as_text(path)} is a local path")
