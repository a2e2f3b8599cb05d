"""Checks the path and the key of a save, before anything is written."""

from __future__ import annotations

import os
import re
import reprlib
import sys

from slabwise.geometry.messages.warning import warn

MAX_GROUP_DEPTH = 32
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3840
"""Linux allows 4,096, which must also hold the names of drafts and of chunks."""
_PLACEHOLDER = re.compile(r"\{([tczyx]?|\w*:[^{}]*)\}|%0\d+d|\{([a-z_]+|\d)\}(?=.*\.[a-z]\w*$)")
"""Braces around anything else are taken for a pattern only in a name that has a suffix."""
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_CONTROL = re.compile("[\x01-\x1f\x7f-\x9f]")
# Windows and macOS ignore the case of a name, and Windows also its last dots and spaces.
_RESERVED_IN_ZARR = re.compile(
    r"(zarr\.json|\.z(array|group|attrs|metadata)|\.slabwise-.*|\..+\.(partial|lock))?[. ]*",
    re.IGNORECASE,
)
# Windows takes these for devices, for a stream within a file, or for another name.
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[1-9¹²³]|con(in|out)\$) *(\..*)?", re.I)
_RESERVED_IN_WINDOWS = re.compile(
    rf'{WINDOWS_DEVICE.pattern}|.*[<>:"|?*\x01-\x1f].*|.*[. ]',
    re.IGNORECASE | re.DOTALL,
)


def check_path(path: str) -> None:
    """Checks the part of an absolute path that is still to be made."""
    if (length := len(os.fsencode(path))) > MAX_PATH_BYTES:
        raise ValueError(
            f"the path {reprlib.repr(path)} has {length:,} bytes, and the limit is "
            f"{MAX_PATH_BYTES:,}; choose a shorter name or key"
        )
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path, name = os.path.split(path)
        _check_length(name)
        refuse_pattern(name)
        check_local_names(name)
    if not os.path.lexists(path):
        raise FileNotFoundError(f"cannot save to {path}, since there is no such drive or share")


def refuse_pattern(name: str) -> None:
    if found := _PLACEHOLDER.search(name):
        raise ValueError(
            f"cannot save to the pattern {name!r}, because a save writes one target; fill in "
            f"{found[0]} yourself, and save each part in a loop"
        )


def check_local_names(*keys: str) -> None:
    """Checks keys whose names become files or folders on this machine."""
    for name in (name for key in keys for name in key.split("/")):
        if sys.platform == "win32" and _RESERVED_IN_WINDOWS.fullmatch(name):
            raise ValueError(
                f"Windows cannot store a file or a folder named {name!r}; choose a name that is no "
                'device such as NUL, has none of <>:"|?*, and does not end in a dot or a space'
            )


def _check_length(name: str) -> None:
    if (length := len(os.fsencode(name))) > MAX_NAME_BYTES:
        raise ValueError(
            f"the name {reprlib.repr(name)} has {length:,} bytes, and the limit is "
            f"{MAX_NAME_BYTES}; choose a shorter one"
        )


def check_key(key: str) -> None:
    """Checks a key by the rules that all formats share."""
    if found := _NOT_TEXT.search(key):
        raise ValueError(
            f"the key {key!r} holds the character {found[0]!r}, which is not text; leave it out"
        )
    if (depth := key.count("/") + 1) > MAX_GROUP_DEPTH:
        raise ValueError(
            f"the key {reprlib.repr(key)} is {depth} levels deep, and the limit is "
            f"{MAX_GROUP_DEPTH}; use fewer slashes"
        )
    if found := _CONTROL.search(key):
        warn(
            f"the key {key!r} holds the control character {found[0]!r}, which is hard to type, "
            "and which Windows refuses in a folder's name; leave it out"
        )


def check_zarr_key(key: str) -> None:
    """Checks a Zarr key, each of whose names becomes a folder beside its group's metadata."""
    check_key(key)
    names = key.split("/") if key else []
    for name in names:
        _check_length(name)
        if _RESERVED_IN_ZARR.fullmatch(name) or "\\" in name:
            raise ValueError(
                f"the key {key!r} cannot be stored, because {name!r} is a reserved name in a Zarr "
                "group; choose another key"
            )
    if any(name.startswith(".") for name in names):
        warn(
            f"the key {key!r} is hidden by its leading dot, so its group will not list it; "
            "leave the dot out, or open it by its key"
        )
