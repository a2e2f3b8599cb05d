"""Saves an array as .nii or .nii.gz."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np

from slabwise.formats.bases.file_writer import FileWriter, bytes_of
from slabwise.formats.container import Opened
from slabwise.formats.nifti.new_header import ROLES, new_header, roles_in_nifti
from slabwise.formats.nifti.reader import open_file
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.grids import cell_count
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.runtime.counters import count
from slabwise.storage.compressors import DEFLATE_LEVEL, isal
from slabwise.storage.inflate import GZIP_MAGIC

_GZIP_HEADER = GZIP_MAGIC + b"\x08\0\0\0\0\0\0\xff"
_LAST_DEFLATE_BLOCK = b"\x03\0"


class NiftiWriter(FileWriter):
    """With gzip, chunks are deflated apart, on all threads, and then joined into one stream."""

    def __init__(self, path: str, request: SaveRequest) -> None:
        is_gzip = path.lower().endswith(".gz")
        request.refuse("NIfTI", "chunks", "shards", "access", "zarr_format")
        if request.compression != "auto" and request.compresses("NIfTI") != is_gzip:
            raise ValueError("for NIfTI the name decides the compression: .nii.gz or .nii")
        if 0 in request.shape or not request.shape:
            raise ValueError(f"NIfTI cannot store an array of shape {request.shape}")
        try:
            roles = roles_in_nifti(request.meta)
        except ValueError as error:
            raise ValueError(f"NIfTI cannot store this array: {error}") from None
        order = sorted(range(len(roles)), key=lambda axis: -ROLES.index(roles[axis]))
        (self._header, self._notes), self._is_gzip = new_header(request, roles), is_gzip
        self.copies, self.size_depends_on_values = 2 if is_gzip else 1, is_gzip
        super().__init__(path, request, order)

    def describe(self) -> str:
        return f"NIfTI, {'gzip' if self._is_gzip else 'uncompressed'}, with x first"

    def begin(self) -> None:
        for note in self._notes:
            warn(f"{self.path}: {note}", topic=note)
        super().begin()
        if self._is_gzip:
            self._pieces = self._new_pieces()
            self._sums = np.zeros((cell_count(self._grid), 2), np.int64)

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        if not self._is_gzip:
            self._write_run(len(self._header), cell, chunk)
            return
        self._sums[number] = isal().crc32(data := bytes_of(chunk)), len(data)
        self._pieces.put(number, _deflated_part(data))

    def _finish(self) -> None:
        if not self._is_gzip:
            self._write_at(0, self._header)
            return
        crc, size = zlib.crc32(self._header), len(self._header)
        for more, length in self._sums.tolist():
            crc, size = isal().crc32_combine(crc, more, length), size + length
        with open(self._draft, "r+b") as file:
            file.seek(len(_GZIP_HEADER))
            file.write(_deflated_part(self._header))
            file.writelines(self._pieces)
            file.write(_LAST_DEFLATE_BLOCK + struct.pack("<II", crc, size % 2**32))
            count(bytes_written=file.tell() - len(_GZIP_HEADER))
        self._write_at(0, _GZIP_HEADER)

    def reopen(self) -> Opened:
        return open_file(self._saved_file(), None, 0)


def _deflated_part(data: Any) -> bytes:
    """Ends on a whole byte and is not the last block, so that parts can be put end to end."""
    deflater = isal().compressobj(DEFLATE_LEVEL, wbits=-zlib.MAX_WBITS)
    return bytes(deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH))
