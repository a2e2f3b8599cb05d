"""Checks the other files that hold a dataset's values, since HDF5 reads missing ones as zeros."""

from __future__ import annotations

import os
from typing import Any

from slabwise.formats.files import File


def files_behind(file: File, dataset: Any, name: str) -> list[str]:
    home = dataset.file.filename
    is_local = file.concurrency == 1
    paths = [home] if is_local and home != file.path else []
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    for source, key in {(s.file_name, s.dset_name) for s in sources}:
        if "%" not in source + key:
            paths.append(_virtual_part(dataset, home if is_local else None, source, key, name))
    left = dataset.nbytes
    for source, offset, size in dataset.external or ():
        if not (is_local and os.path.exists(source)):
            raise FileNotFoundError(f"{name} keeps its values in {source}, which is missing")
        if min(size, left) and os.path.getsize(source) < offset + min(size, left):
            raise OSError(f"{source}, which holds the values of {name}, is truncated")
        left -= min(size, left)
        paths.append(source)
    return [os.path.realpath(path) for path in paths]


def _virtual_part(dataset: Any, home: str | None, source: str, key: str, name: str) -> str:
    import h5py

    if source == "." and key in dataset.file:
        return f"{home}/{key.lstrip('/')}"
    folder = os.path.dirname(home or "")
    places = (os.path.join(folder, source), source, os.path.join(folder, os.path.basename(source)))
    for path in filter(os.path.isfile, places if home else ()):
        with h5py.File(path, "r") as part:
            if key in part:
                return path
        break
    raise FileNotFoundError(
        f"{name} is a virtual dataset, and its part {source} is missing or lacks {key!r}"
    )
