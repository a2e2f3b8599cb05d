"""The formats that live in single files, and how to tell which one a file has."""

from __future__ import annotations

import importlib
import os
import re
from typing import Any, NamedTuple

from slabwise.storage.files import Damaged, File
from slabwise.storage.inflate import GZIP_MAGIC, head_of
from slabwise.storage.locations import as_text, is_url

CONVERT_WITH_NIBABEL = 'convert it with nibabel.save(nibabel.load(path), "copy.nii.gz")'

_APPLE_DOUBLE = b"\0\5\26\7"
_HEAD_BYTES = 2**10 + 8
_OTHER_SUFFIXES = (".zarr", ".n5", ".img", ".img.gz")


class Kind(NamedTuple):
    """A file format: how to recognise its files, and which module reads them."""

    name: str
    module: str
    """It has `open_file(file, key, level)`, and if it holds several arrays `open_container`."""
    suffixes: tuple[str, ...]
    signature: bytes
    """A regular expression for the file's first bytes."""

    def load(self) -> Any:
        return importlib.import_module(f"slabwise.formats.{self.module}")


DICOM = Kind("DICOM", "dicom.series", (".dcm", ".dicom", ".ima"), rb".{128}DICM")
TIFF = Kind("TIFF", "tiff.opening", (".tif", ".tiff", ".btf", ".tf8"), rb"II[*+]\0|MM\0[*+]")
HDF5 = Kind(
    "HDF5", "hdf5.reader", (".h5", ".hdf5", ".hdf", ".he5"), rb"(.{512}){0,2}\x89HDF\r\n\x1a\n"
)
NIFTI = Kind(
    "NIfTI",
    "nifti.reader",
    (".nii", ".nii.gz", ".hdr", ".hdr.gz"),
    rb"(\x5c\x01\0\0|\0\0\x01\x5c).{340}n[+i]1\0|.{4}n[+i]2\0\r\n",
)
PNG = Kind("PNG", "png", (".png",), rb"\x89PNG\r\n\x1a\n")
NPY = Kind("npy", "npy", (".npy", ".npz"), rb"\x93NUMPY")
ZIP = Kind("zip", "npy", (".zip", ".ozx"), rb"PK(\x03\x04|\x05\x06)")
KINDS = (
    # A DICOM file's first bytes are free, and some are TIFF files too.
    DICOM,
    TIFF,
    HDF5,
    NIFTI,
    NPY,
    ZIP,
    PNG,
    Kind("NRRD", "nrrd", (".nrrd", ".nhdr"), rb"(\xef\xbb\xbf)?NRRD000"),
    Kind("MetaImage", "metaimage", (".mha", ".mhd"), rb"(\xef\xbb\xbf)?(ObjectType|NDims)\s*="),
)
_WITHOUT_SIGNATURE = ("DICOM", "HDF5", "MetaImage")
"""Valid files of these can begin with anything."""


def kind_by_name(name: str) -> Kind | None:
    return next((kind for kind in KINDS if name.lower().endswith(kind.suffixes)), None)


def is_image_path(value: Any) -> bool:
    """Whether a value is a path or a URL with an image's suffix, perhaps followed by a key."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        return False
    text = as_text(value).partition("?")[0] if is_url(value) else as_text(value)
    return any(
        kind_by_name(name) or name.endswith(_OTHER_SUFFIXES)
        for name in re.split(r"[/\\]", text.lower())
    )


def kind_by_content(file: File) -> Kind | None:
    head = file.head(_HEAD_BYTES)
    if head.startswith(GZIP_MAGIC):
        try:
            head = head_of(file, 0, "gzip", _HEAD_BYTES)
        except Damaged:
            return None
        return NIFTI if re.match(NIFTI.signature, head, re.DOTALL) else None
    return next((kind for kind in KINDS if re.match(kind.signature, head, re.DOTALL)), None)


def kind_of(file: File) -> Kind:
    """By content first, since names lie."""
    if os.path.basename(file.name).startswith("._") and file.head(4) == _APPLE_DOUBLE:
        raise ValueError(f"{file.name} holds only macOS's notes on the file named without '._'")
    if file.name.lower().endswith((".img", ".img.gz")) and kind_by_content(file) is not DICOM:
        return NIFTI
    if found := kind_by_content(file):
        return found
    named = kind_by_name(file.name)
    if not file.size:
        raise OSError(f"{file.name} is damaged: it is empty, so perhaps it was truncated")
    if file.head(40).startswith(b"version https://git-lfs"):
        raise ValueError(f"{file.name} is only a Git LFS pointer; fetch it with `git lfs pull`")
    if named and (named.name in _WITHOUT_SIGNATURE or named is NIFTI):
        return named
    if named:
        raise ValueError(f"{file.name} is not a {named.name} file, or is truncated or corrupt")
    if file.name.lower().endswith((".mgh", ".mgz")):
        raise ValueError(f"slabwise does not read FreeSurfer's {file.name}; {CONVERT_WITH_NIBABEL}")
    names = ", ".join(kind.name for kind in KINDS if kind is not ZIP)
    raise ValueError(f"{file.name} has an unknown format; slabwise reads Zarr, N5, npz, {names}")
