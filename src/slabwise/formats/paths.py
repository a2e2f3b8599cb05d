"""Tells from a path which format reads or writes it."""

from __future__ import annotations

import os
import re
from typing import Any

from slabwise.formats.container import Container
from slabwise.formats.stores import FolderStore, Store, clean_key, join
from slabwise.formats.writer import SaveRequest, Writer
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.documents import ARRAY_DOCUMENT, GROUP_DOCUMENT, split_at_root
from slabwise.formats.zarr.groups import GroupWriter, ZarrGroup
from slabwise.formats.zarr.opening import find_entry, open_zarr
from slabwise.formats.zarr.writer import ZarrWriter
from slabwise.formats.zips import ZipStore
from slabwise.geometry.space import Meta
from slabwise.graph.reader import Reader

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_ZARR_SUFFIXES = ("", ".zarr", ".zr", ".vcz")


def local_path(path: Any) -> str:
    """An absolute path without links, so that neither `chdir` nor an alias can confuse us."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, not {type(path).__name__}; wrap arrays with sw.asarray")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://"))
    elif _URL.match(text):
        raise ValueError(f"{text} is a URL, and slabwise reads and writes only local paths")
    return os.path.realpath(os.path.expanduser(text))


def find_store(source: PathLike, key: str | int | None) -> tuple[Store, str]:
    """The outermost store that a path is part of, and the key within it."""
    path = local_path(source)
    inner = "" if key is None else clean_key(key)
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path} does not exist")
    if os.path.basename(path) in {*ARRAY_DOCUMENT.values(), *GROUP_DOCUMENT.values()}:
        path = os.path.dirname(path)
    if os.path.isdir(path):
        root, outer = split_at_root(path)
        return FolderStore(root), join(outer, inner).rstrip("/")
    if path.lower().endswith((".zip", ".ozx")):
        return ZipStore(path), inner
    raise ValueError(f"{path} is not a Zarr store; slabwise opens Zarr folders and zip files")


def open_path(source: PathLike, key: str | int | None, level: int) -> tuple[Reader, Meta]:
    return open_zarr(*find_store(source, key), level)


def open_container(source: PathLike, key: str | None) -> Container:
    return ZarrGroup(*find_store(source, key))


def is_group(source: PathLike, key: str | None) -> bool:
    """Whether a path and a key name a group, and not an array or an image."""
    entry = find_entry(*find_store(source, key))
    return not entry.is_array and not ome.is_image(entry)


def writer_for(target: PathLike, key: str | None, request: SaveRequest) -> Writer:
    """A writer that has checked the request, and has not yet touched the disk."""
    if _name_of(target).endswith(".ome.zarr"):
        raise ValueError(
            f"cannot write {local_path(target)}: slabwise reads OME-Zarr but does not write it; "
            "end the name in plain .zarr"
        )
    return ZarrWriter(*_zarr_target(target, key, _ZARR_SUFFIXES), request)


def group_writer_for(
    target: PathLike, key: str | None, zarr_format: int | None, usual_format: int
) -> GroupWriter:
    root, inner = _zarr_target(target, key, (*_ZARR_SUFFIXES, ".zip"))
    return GroupWriter(root, inner, zarr_format, usual_format)


def _name_of(target: PathLike) -> str:
    local_path(target)
    return os.path.basename(os.fspath(target).rstrip("/\\")).lower()


def _zarr_target(target: PathLike, key: str | None, suffixes: tuple[str, ...]) -> tuple[str, str]:
    name = _name_of(target)
    suffix = os.path.splitext(name)[1]
    path = local_path(target)
    root, outer = (path, "") if suffix == ".zip" else split_at_root(path)
    # Within a group a name may be any key, such as "0.5", but not what looks like a file's.
    if suffix not in suffixes and (not outer or suffix[1:2].isalpha()):
        raise ValueError(
            f"cannot tell a format that slabwise writes from {name!r}; end it in .zarr"
        )
    return root, join(outer, "" if key is None else clean_key(key)).rstrip("/")
