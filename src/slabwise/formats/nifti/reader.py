"""Opens a NIfTI file or pair, a CIFTI file, or an Analyze pair."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.formats.bases.raw import RawReader, StreamReader, content_head
from slabwise.formats.bases.scaled import ScaledReader
from slabwise.formats.container import Opened, check_level, refuse_key
from slabwise.formats.metadata.record import broken
from slabwise.formats.nifti.header import XFORM_CODES, meta_of
from slabwise.formats.nifti.relatives import CIFTI_INTENTS, analyze_meta, cifti_meta
from slabwise.geometry.messages.warning import warn
from slabwise.storage.files import Damaged, File, naming_damage
from slabwise.storage.inflate import GZIP_MAGIC

_HEADER_BYTES = {1: 348, 2: 540}


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    refuse_key(file.name, key)
    check_level(file.name, level)
    files = [_partner(file, ".img", ".hdr")]
    with naming_damage(files[0].name):
        header = _read_header(files[0])
    is_analyze = "magic" not in header.keys()  # noqa: SIM118
    is_cifti = not is_analyze and header.sizeof_hdr == _HEADER_BYTES[2]
    is_cifti = is_cifti and int(header["intent_code"]) in CIFTI_INTENTS and header["dim"][0] > 4
    if is_analyze or header["magic"] in (b"ni1", b"ni2"):
        files.append(_partner(files[0], ".hdr", ".img"))
    try:
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        start, (slope, intercept) = header.get_data_offset(), header.get_slope_inter()
        if is_analyze:
            meta, note = analyze_meta(files[0], header, shape), None
        else:
            meta, note = meta_of(header, shape)
    except Exception as error:
        raise broken(file.name, error) from None
    if is_cifti and file.head(2) != GZIP_MAGIC:
        with naming_damage(file.name):
            meta, note = cifti_meta(file, header, shape := shape[4:]), None
    if not dtype.itemsize:
        raise ValueError(f"{file.name} has a NIfTI data type that NumPy lacks")
    if len(files) == 1:
        start = max(start, header.single_vox_offset)
    name = f"NIfTI-{1 if header.sizeof_hdr == _HEADER_BYTES[1] else 2}"
    name = "Analyze 7.5" if is_analyze else "CIFTI" if is_cifti else name
    # The values of a pair have no header, and may begin with any bytes.
    is_gzip = (
        files[-1].name.lower().endswith(".gz") if len(files) > 1 else file.head(2) == GZIP_MAGIC
    )
    make, name = (StreamReader, f"{name}, gzip") if is_gzip else (RawReader, name)
    reader = make(files, name, start, shape, dtype, True)
    if note:
        warn(f"{file.name}: {note.text}", unless_given=note.unless_given)
    if slope is None or (slope, intercept or 0) == (1, 0) or dtype.names:
        return reader, meta
    return ScaledReader(reader, slope, intercept or 0), meta


def _partner(file: File, suffix: str, other: str) -> File:
    """The other half of a pair, if `file` has `suffix`."""
    name = file.name.replace("\\", "/").rpartition("/")[2]
    stem, found, rest = name.lower().rpartition(suffix)
    if not found or rest not in ("", ".gz"):
        return file
    other = other.upper() if name[len(stem) + 1].isupper() else other
    return file.sibling(name[: len(stem)] + other + name[len(stem) + len(suffix) :])


def _read_header(file: File) -> Any:
    import nibabel

    is_gzip = file.head(2) == GZIP_MAGIC
    head = content_head(file, _HEADER_BYTES[2], is_gzip)
    sizes = {int.from_bytes(head[:4], order) for order in ("little", "big")}
    version = next((v for v, size in _HEADER_BYTES.items() if size in sizes), None)
    if len(head) < _HEADER_BYTES[version or 1]:
        raise Damaged(f"it is truncated at {len(head):,} bytes, within its header")
    magic = head[344:348] if version == 1 else head[4:8]
    if version is None or magic not in (b"n+%d\0" % version, b"ni%d\0" % version):
        if version == 1 and file.name.lower().endswith((".hdr", ".hdr.gz")):
            make: Any = nibabel.Spm2AnalyzeHeader
            return make(head[: _HEADER_BYTES[1]], check=False)
        raise ValueError(f"{file.name} is not a NIfTI file: its header lacks the signature")
    make = nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header
    header = make(head[: _HEADER_BYTES[version]], check=False)
    # nibabel makes the same repairs when it loads an image.
    for name in ("sform_code", "qform_code"):
        if int(header[name]) not in XFORM_CODES:
            header[name] = 0
    steps = header["pixdim"]
    steps[0] = -1 if steps[0] == -1 else 1
    steps[1:4] = np.where(steps[1:4] == 0, 1, np.abs(steps[1:4]))
    return header
