"""The registry of the formats that live in files: how to tell them, and who reads and writes them.

A format's module gives either `open_image`, as `bases/images.py` describes and as other packages
do, or `open_file(file, key, level)` if it has keys of its own kind, such as paths in a group.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from typing import Any, NamedTuple

from slabwise.formats.bases import images
from slabwise.formats.container import Container, Opened, not_a_group
from slabwise.geometry.messages.warning import warn
from slabwise.storage.files import Damaged, File
from slabwise.storage.inflate import GZIP_MAGIC, head_of
from slabwise.storage.locations import as_text, is_url

ENTRY_POINTS = "slabwise.formats"
BIOFORMATS2RAW = "convert it to OME-Zarr with Bio-Formats, as in `bioformats2raw FILE out.ome.zarr`"

_APPLE_DOUBLE = b"\0\5\26\7"
_HEAD_BYTES = 2**10 + 8
_OTHER_SUFFIXES = (".zarr", ".n5", ".img", ".img.gz")
_IMAGEJ_SUFFIXES = (".ij.tif", ".ij.tiff")
_TIFF_SIGNATURE = rb"II[*+]\0|MM\0[*+]"
_HDF5_SIGNATURE = rb"(.{512}){0,2}\x89HDF\r\n\x1a\n"
_REMEDIES = {
    (".pgen", ".bgen", ".ped"): "convert it with `plink2 --make-bed` or `plink2 --export vcf`",
    (".bim", ".fam"): "open the .bed file beside it",
    (".mp4", ".avi", ".mov"): "make pictures of it with `ffmpeg -i FILE frames/%06d.png`",
    (".xlef", ".xlif", ".lof"): "save it as a .lif file in LAS X",
}


class Kind(NamedTuple):
    """A file format: how to recognise its files, and which module reads them."""

    name: str
    module: str
    suffixes: tuple[str, ...] = ()
    signature: bytes = b"(?!)"
    """A regular expression for the file's first bytes."""
    is_common: bool = False
    """Whether its suffix alone makes a file an image: in a subject, or among others in a folder."""
    needs_suffix: bool = False
    """Whether other files have its signature too."""
    may_lack_signature: bool = False
    may_be_gzipped: bool = False
    is_a_plane: bool = False
    """Whether a folder of such files is usually one image."""
    holds_fields: bool = False
    """Whether a file is a group of fields, although `open` picks one of them without a key."""

    def load(self) -> Any:
        module, _, member = self.module.partition(":")
        loaded = importlib.import_module(module, "slabwise.formats")
        return functools.reduce(getattr, member.split("."), loaded) if member else loaded

    def open(self, file: File, key: str | int | None, level: int, **settings: Any) -> Opened:
        if not hasattr(reader := self.load(), "open_file"):
            return images.open_scene(self.name, reader, file, key, level)
        opened: Opened = reader.open_file(file, key, level, **settings)
        return opened

    def open_container(self, file: File, key: str) -> Container:
        if hasattr(reader := self.load(), "open_container"):
            container: Container = reader.open_container(file, key)
            return container
        if key or not hasattr(reader, "scenes"):
            raise not_a_group(file.name)
        return images.Scenes(self.name, reader, file)


DICOM = Kind(
    "DICOM",
    ".dicom.series",
    (".dcm", ".dicom", ".ima"),
    rb".{128}DICM",
    is_common=True,
    may_lack_signature=True,
    is_a_plane=True,
)
TIFF = Kind(
    "TIFF",
    ".tiff.opening",
    (".tif", ".tiff", ".btf", ".tf8"),
    _TIFF_SIGNATURE,
    is_common=True,
    is_a_plane=True,
)
HDF5 = Kind(
    "HDF5",
    ".hdf5.reader",
    (".h5", ".hdf5", ".hdf", ".he5"),
    _HDF5_SIGNATURE,
    is_common=True,
    may_lack_signature=True,
)
NIFTI = Kind(
    "NIfTI",
    ".nifti.reader",
    (".nii", ".nii.gz", ".hdr", ".hdr.gz"),
    rb"(\x5c\x01\0\0|\0\0\x01\x5c).{340}n[+i]1\0|.{4}n[+i]2\0\r\n",
    is_common=True,
    may_lack_signature=True,
    may_be_gzipped=True,
)
PNG = Kind("PNG", ".png.reader", (".png",), rb"\x89PNG\r\n\x1a\n", is_common=True, is_a_plane=True)
ZIP = Kind("zip", ".npy", (".zip", ".ozx"), rb"PK(\x03\x04|\x05\x06)", is_common=True)
BDV = Kind("BigDataViewer", ".microscopes.bdv", (".xml",), may_lack_signature=True)
SLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".qptiff", ".lsm", ".stk")
KINDS = (
    # A DICOM file's first bytes are free, and some are TIFF files too.
    DICOM,
    TIFF,
    TIFF._replace(suffixes=SLIDE_SUFFIXES, is_common=False, is_a_plane=False),
    Kind("Imaris", ".microscopes.imaris", (".ims",), _HDF5_SIGNATURE, needs_suffix=True),
    HDF5,
    NIFTI,
    Kind("npy", ".npy", (".npy", ".npz"), rb"\x93NUMPY", is_common=True),
    ZIP,
    PNG,
    Kind("NRRD", ".nrrd", (".nrrd", ".nhdr"), rb"(\xef\xbb\xbf)?NRRD000", is_common=True),
    Kind(
        "MetaImage",
        ".metaimage",
        (".mha", ".mhd"),
        rb"(\xef\xbb\xbf)?(ObjectType|NDims)\s*=",
        is_common=True,
        may_lack_signature=True,
    ),
    Kind("CZI", ".microscopes.czi", (".czi",), rb"ZISRAWFILE"),
    Kind("ND2", ".microscopes.nd2", (".nd2",), rb"\xda\xce\xbe\n", may_lack_signature=True),
    Kind("LIF", ".microscopes.lif", (".lif",), rb"p\0\0\0.{4}\*.{4}<\0"),
    Kind(
        "MRC",
        ".microscopes.mrc",
        (".mrc", ".mrcs", ".map", ".ccp4", ".rec", ".st", ".ali", ".mrc.gz", ".map.gz"),
        rb".{208}MAP[ \0](DD|DA|\x11\x11)\0\0",
        may_lack_signature=True,
        may_be_gzipped=True,
    ),
    Kind("MGH", ".nifti.mgh", (".mgh", ".mgz", ".mgh.gz"), may_lack_signature=True),
    Kind("JPEG", ".pictures", (".jpg", ".jpeg"), rb"\xff\xd8\xff", is_a_plane=True),
    Kind("BMP", ".pictures", (".bmp",), rb"BM", needs_suffix=True, is_a_plane=True),
    BDV,
    Kind(
        "PLINK", ".genetics.plink", (".bed",), rb"l\x1b[\0\1]", needs_suffix=True, holds_fields=True
    ),
    Kind(
        "VCF",
        ".genetics.vcf",
        (".vcf", ".vcf.gz", ".vcf.bgz", ".bcf"),
        rb"##fileformat=VCF|BCF\x02",
        may_be_gzipped=True,
        holds_fields=True,
    ),
)
WRITERS = {
    HDF5.suffixes: ".hdf5.writer:Hdf5Writer",
    _IMAGEJ_SUFFIXES: ".tiff.imagej_writer:ImageJWriter",
    TIFF.suffixes: ".tiff.writer:TiffWriter",
    (".nii", ".nii.gz"): ".nifti.writer:NiftiWriter",
    (".npy",): ".npy:NpyWriter",
    (".mrc",): ".microscopes.mrc_writer:MrcWriter",
    (".png",): ".png.writer:png_writer",
}
"""For a target's suffixes, what makes its writer from a path and a request. Others are Zarr."""


def writer_by_name(name: str) -> Any:
    places = (place for suffixes, place in WRITERS.items() if name.lower().endswith(suffixes))
    return next((Kind(name, place).load() for place in places), None)


def is_ome_tiff(name: str) -> bool:
    """Whether a target of this name is written as OME-TIFF."""
    return name.lower().endswith(TIFF.suffixes) and not name.lower().endswith(_IMAGEJ_SUFFIXES)


def kind_by_name(name: str) -> Kind | None:
    return next((kind for kind in KINDS if name.lower().endswith(kind.suffixes)), None)


def has_common_suffix(name: str) -> bool:
    return (kind := kind_by_name(name)) is not None and kind.is_common


def is_image_path(value: Any) -> bool:
    """Whether a value is a path or a URL with a common image's suffix, and perhaps then a key."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        return False
    text = as_text(value).partition("?")[0] if is_url(value) else as_text(value)
    return any(
        has_common_suffix(name) or name.endswith(_OTHER_SUFFIXES)
        for name in re.split(r"[/\\]", text.lower())
    )


def kind_by_content(file: File) -> Kind | None:
    head, named = file.head(_HEAD_BYTES), kind_by_name(file.name)
    if is_gzipped := head.startswith(GZIP_MAGIC):
        try:
            head = head_of(file, 0, "gzip", _HEAD_BYTES)
        except Damaged:
            return None
    for kind in KINDS:
        if (kind.needs_suffix and kind is not named) or (is_gzipped and not kind.may_be_gzipped):
            continue
        if re.match(kind.signature, head, re.DOTALL):
            return kind
    return None


@functools.cache
def _installed() -> tuple[Kind, ...]:
    from importlib.metadata import entry_points

    return tuple(Kind(point.name, point.value) for point in entry_points(group=ENTRY_POINTS))


def installed_kind(file: File) -> Kind | None:
    """The first reader of another package that says that the file is its own."""
    for kind in _installed():
        try:
            if kind.load().is_mine(file):
                return kind
        except Exception as error:
            warn(f"the installed reader {kind.name!r} fails, and is passed over: {error!r}")
    return None


def kind_of(file: File) -> Kind:
    """A file's format, by its content before its suffix, since names can lie.

    The readers of other packages are asked first, unless the content and the suffix agree.
    """
    if os.path.basename(file.name).startswith("._") and file.head(4) == _APPLE_DOUBLE:
        raise ValueError(f"{file.name} holds only macOS's notes on the file named without '._'")
    found, named = kind_by_content(file), kind_by_name(file.name)
    if found and found is named:
        return found
    if theirs := installed_kind(file):
        return theirs
    if file.name.lower().endswith((".img", ".img.gz")) and found is not DICOM:
        return NIFTI
    if found and file.name.lower().endswith(".vsi"):
        warn(f"{file.name} holds only previews of its slides; {BIOFORMATS2RAW}")
    if found:
        return found
    if not file.size:
        raise OSError(f"{file.name} is damaged: it is empty, so perhaps it was truncated")
    if file.head(40).startswith(b"version https://git-lfs"):
        raise ValueError(f"{file.name} is only a Git LFS pointer; fetch it with `git lfs pull`")
    if named and named.may_lack_signature:
        return named
    if named:
        raise ValueError(f"{file.name} is not a {named.name} file, or is truncated or corrupt")
    names = ", ".join(
        dict.fromkeys(kind.name for kind in (*KINDS, *_installed()) if kind is not ZIP)
    )
    remedies = (text for ends, text in _REMEDIES.items() if file.name.lower().endswith(ends))
    raise ValueError(
        f"{file.name} has an unknown format; slabwise reads Zarr, N5, npz, {names}; "
        f"{next(remedies, BIOFORMATS2RAW)}"
    )
