"""NumPy's own files: .npy, and .npz, which is a zip file of them."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
from typing import Any

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter
from slabwise.formats.bases.raw import RawReader, StreamReader
from slabwise.formats.container import (
    Container,
    Contents,
    Opened,
    check_level,
    no_such_key,
    not_a_group,
    only_key,
    refuse_key,
)
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.messages.warning import ignoring_warnings, warn
from slabwise.geometry.metadata import attributes
from slabwise.geometry.metadata.space import STATED, Meta
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.graph.reader import Reader
from slabwise.storage import zips
from slabwise.storage.files import Damaged, File, naming_damage
from slabwise.storage.inflate import head_of

MAX_NPY_HEADER_BYTES = 2**16
_PREAMBLE_BYTES = 12


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    check_level(file.name, level)
    if file.head(2) == b"PK":
        archive = NpzFile(file)
        return archive.open(only_key(file.name, archive.keys) if key is None else str(key))
    refuse_key(file.name, key)
    with naming_damage(file.name):
        head = file.head(_header_bytes(file.head(_PREAMBLE_BYTES)))
        reader = RawReader([file], "npy", len(head), *_parse_header(head, file.name))
    return reader, Meta.blank(len(reader.shape))


def _header_bytes(preamble: bytes) -> int:
    if len(preamble) < _PREAMBLE_BYTES or not preamble.startswith(b"\x93NUMPY"):
        raise Damaged("it is truncated, or its header is not that of an npy file")
    end = 10 if preamble[6] == 1 else 12
    if (length := end + int.from_bytes(preamble[8:end], "little")) > MAX_NPY_HEADER_BYTES:
        raise Damaged(f"its header has {length:,} bytes, and the limit is {MAX_NPY_HEADER_BYTES:,}")
    return length


def _parse_header(head: bytes, name: str) -> tuple[Shape, np.dtype[Any], bool]:
    if head[6] == 3:
        # It differs from version 2 only in being UTF-8, and NumPy has no public reader for it.
        text = head[12:].decode(errors="replace").encode("ascii", "backslashreplace")
        head = b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text
    npy = np.lib.format
    read: Any = npy.read_array_header_1_0 if head[6] == 1 else npy.read_array_header_2_0
    try:
        # NumPy warns of a header that Python 2 wrote.
        with ignoring_warnings():
            shape, is_fortran, dtype = read(io.BytesIO(head[8:]), 6 * MAX_NPY_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, RecursionError) as error:
        raise Damaged(f"its header is truncated or corrupt ({error})") from None
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled Python objects, which would run code from the file")
    return shape, dtype, is_fortran


class NpzFile(Container):
    """An .npz file, as a container of named arrays."""

    format = "npz"

    def __init__(self, file: File) -> None:
        self._file, self.name = file, file.name
        self.keys = [n.removesuffix(".npy") for n in zips.members(file) if n.endswith(".npy")]

    def contents(self) -> Contents:
        return Contents(self.keys, {"": {}})

    def open(self, key: str) -> Opened:
        if (key := key.strip("/")) not in self.keys:
            raise no_such_key(self.name, key, self.keys)
        with naming_damage(self.name):
            reader = self._member(zips.members(self._file)[f"{key}.npy"])
        reader.name = f"{self.name}/{key}"
        return reader, Meta.blank(len(reader.shape))

    def _member(self, info: zipfile.ZipInfo) -> Reader:
        file, offset = self._file, zips.data_offset(self._file, info)
        is_plain = info.compress_type == zipfile.ZIP_STORED
        if not (is_plain or info.compress_type == zipfile.ZIP_DEFLATED):
            raise ValueError(f"{file.name} uses a compression that NumPy does not; unpack it first")

        def head(length: int) -> bytes:
            if is_plain:
                return file.read(offset, length).tobytes()
            return head_of(file, offset, "raw", length)

        start = _header_bytes(head(_PREAMBLE_BYTES))
        shape, dtype, is_fortran = _parse_header(head(start), file.name)
        if start + math.prod(shape) * dtype.itemsize > info.file_size:
            raise Damaged(f"its member {info.filename!r} is truncated")
        if is_plain:
            return RawReader([file], "npz", offset + start, shape, dtype, is_fortran)
        stream: dict[str, Any] = {"codec": "raw", "offset": offset, "crc": info.CRC}
        return StreamReader([file], "npz, deflate", start, shape, dtype, is_fortran, **stream)


def open_container(file: File, key: str) -> Container:
    if file.head(2) != b"PK":
        raise not_a_group(file.name)
    if key:
        raise ValueError(f"{file.name} has no groups, so it takes no key here")
    return NpzFile(file)


def _lost_in_npy(meta: Meta) -> list[str]:
    """The metadata whose loss changes later results. A spacing from slicing does not count."""
    stated = [axis for axis in meta.axes if axis.unit or axis.authority == STATED]
    is_lost = {
        "the voxel size": any(a.unit or a.spacing != 1 for a in stated),
        "the affine": meta.affine is not None,
        "which axes are not space": len(meta.spatial_axes) < len(meta.axes),
        'kind="labels"': meta.kind == "labels",
        "the scale in attrs": any(attributes.scales(*item) for item in meta.attrs.items()),
    }
    return [what for what in is_lost if is_lost[what]]


class NpyWriter(FileWriter):
    """Saves an array as an .npy file."""

    def __init__(self, path: str, request: SaveRequest) -> None:
        request.refuse("npy", "chunks", "shards", "access", "zarr_format")
        if request.compression not in ("auto", "none", None):
            raise ValueError("npy files are not compressed; leave compression out")
        if request.dtype.hasobject:
            raise request.unstorable("npy")
        super().__init__(path, request, range(len(request.shape)))
        descr = np.lib.format.dtype_to_descr(self._dtype)
        fields = {"descr": descr, "fortran_order": False, "shape": request.shape}
        try:
            np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
        except ValueError:
            raise request.unstorable("npy") from None
        self._header = header.getvalue()
        if lost := _lost_in_npy(request.meta):
            warn(
                f"an npy file holds only values, so {path} will lack {', '.join(lost)}; save "
                "it as .zarr or .h5, or give sw.open the metadata again"
            )

    def describe(self) -> str:
        return "npy, uncompressed"

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        self._write_run(len(self._header), cell, chunk)

    def _finish(self) -> None:
        self._write_at(0, self._header)

    def reopen(self) -> Opened:
        return open_file(self._saved_file(), None, 0)
