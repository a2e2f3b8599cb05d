"""Chooses the files of a plain folder that are to be stacked into one array."""

from __future__ import annotations

import os
import re

from slabwise.formats import kinds
from slabwise.formats.stacks import listing
from slabwise.geometry.messages.warning import warn
from slabwise.storage.files import File

_FOLDERS_SHOWN = 5
_DICOM_PREAMBLE_BYTES = 132


def image_files(folder: str) -> list[str]:
    """The paths of the images. Notes, logs and other files that lie beside them are passed over."""
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries}
    names = listing.visible(list(is_folder))
    files = [name for name in names if not is_folder[name]]
    by_kind: dict[kinds.Kind | None, list[str]] = {}
    for name in files:
        by_kind.setdefault(kinds.kind_by_name(name), []).append(os.path.join(folder, name))
    others = by_kind.pop(None, [])
    by_kind.pop(kinds.ZIP, None)
    # Beside files of a common format, the others are previews, originals or notes.
    rarer = {kind: by_kind.pop(kind) for kind in list(by_kind) if kind and not kind.is_common}
    others += [path for paths in rarer.values() for path in paths]
    # Scanners give no suffix, or a number.
    bare = [path for path in others if not os.path.splitext(path)[1][1:].isalpha()]
    dicom = [path for path in (bare if by_kind else others) if _is_dicom(path)]
    if dicom := by_kind.get(kinds.DICOM, []) + dicom:
        by_kind[kinds.DICOM] = dicom + list(filter(_may_be_cut_dicom, bare))
        # A few other images beside a series are its previews or conversions.
        if 2 * len(dicom) > sum(map(len, by_kind.values())):
            by_kind = {kinds.DICOM: by_kind[kinds.DICOM]}
    most = max(map(len, by_kind.values()), default=0)
    for kind, paths in rarer.items():
        if kind.is_a_plane and len(paths) > most > 0:
            warn(
                f"{folder} also holds {len(paths):,} {kind.name} files, which are passed over; to "
                f"open those, give a glob such as '*{os.path.splitext(paths[0])[1]}'"
            )
    by_kind = by_kind or {
        k: v for k, v in rarer.items() if k is not kinds.BDV and not k.holds_fields
    }
    if len(by_kind) > 1:
        examples = " and ".join(repr(os.path.basename(paths[0])) for paths in by_kind.values())
        raise ValueError(
            f"{folder} holds images of several formats, such as {examples}; choose some with a "
            "glob, such as '*.tif'"
        )
    if not by_kind:
        folders = ", ".join([repr(name) for name in names if is_folder[name]][:_FOLDERS_SHOWN])
        hint = f"; it has the folders {folders}" if folders else ""
        raise ValueError(f"{folder} is not a Zarr store or an N5 store, and holds no images{hint}")
    (paths,) = by_kind.values()
    return paths


def _is_dicom(path: str) -> bool:
    return kinds.kind_by_content(File(path)) is kinds.DICOM


def _may_be_cut_dicom(path: str) -> bool:
    """A numbered file that ends before its signature must not be passed over."""
    file, is_numbered = File(path), re.search("[0-9]", os.path.basename(path))
    return bool(is_numbered) and file.size < _DICOM_PREAMBLE_BYTES and not any(file.head(128))
