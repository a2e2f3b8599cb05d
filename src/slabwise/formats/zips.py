"""A zip file as a store. A stretch of a member costs only its own bytes, or little more."""

from __future__ import annotations

import functools
import lzma
import os
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Hashable

import numpy as np

from slabwise.formats.compressors import isal
from slabwise.formats.files import Bytes, Damaged, File
from slabwise.formats.inflate import Stream
from slabwise.formats.stores import Store, join, span

_LOCAL_HEADER = struct.Struct("<4s22x2H")
_ENCRYPTED = 1


class _Archive:
    def __init__(self, file: File) -> None:
        with file.buffered() as handle, zipfile.ZipFile(handle) as archive:
            infos = archive.infolist()
        self.members = self.entries = {
            info.filename.lstrip("/"): info
            for info in infos
            if not info.is_dir() and not info.filename.startswith("__MACOSX/")
        }
        # Zipping a folder puts its path before every key.
        parents = {name.rpartition("/")[0] for name in self.entries}
        common = posixpath.commonpath(list(parents)) if parents else ""
        skipped = len(common) + bool(common)
        self.entries = {name[skipped:]: info for name, info in self.entries.items()}
        self.folders: dict[str, set[str]] = {}
        for folder in {name.rpartition("/")[0] for name in self.entries}:
            while folder:
                folder, _, name = folder.rpartition("/")
                self.folders.setdefault(folder, set()).add(name)


@functools.lru_cache(maxsize=8)
def _archive(file: File) -> _Archive:
    try:
        return _Archive(file)
    except zipfile.BadZipFile as error:
        raise OSError(
            f"{file.name} is damaged: it is truncated, or no zip file ({error})"
        ) from None


def members(file: File) -> dict[str, zipfile.ZipInfo]:
    return _archive(file).members


class ZipStore(Store):
    def __init__(self, file: File) -> None:
        super().__init__(file.name)
        self._file, self.concurrency = file, file.concurrency

    def _archive(self) -> _Archive:
        return _archive(self._file)

    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        info = self._archive().entries.get(key)
        if info is None:
            return None
        start, length = span(info.file_size, limit, start)
        offset = data_offset(self._file, info)
        if info.compress_type == zipfile.ZIP_STORED:
            data = self._file.read(offset + start, length)
            if length == info.file_size and isal().crc32(data.data) != info.CRC:
                raise Damaged("its checksum does not match")
            return data
        if info.compress_type == zipfile.ZIP_DEFLATED:
            stream = Stream(self._file, offset, info.file_size, "raw", info.CRC, is_counted=False)
            return stream.read(start, length)
        return self._through_zipfile(info, start, length)

    def _through_zipfile(self, info: zipfile.ZipInfo, start: int, length: int) -> Bytes:
        try:
            with self._file.buffered() as handle, zipfile.ZipFile(handle).open(info) as member:
                member.seek(start)
                data = member.read(length)
        except NotImplementedError:
            raise ValueError(
                f"{self.path} uses a zip compression that Python cannot read; unpack it first"
            ) from None
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
            raise Damaged(str(error) or "it is truncated") from None
        if len(data) != length:
            raise Damaged("it is truncated")
        return np.frombuffer(data, np.uint8)

    def folders(self, key: str) -> list[str]:
        return sorted(self._archive().folders.get(key, ()))

    def stamp(self, key: str) -> Hashable:
        stamp = self._file.current_stamp()
        if stamp is not None and stamp != self._file.stamp:
            self._file = self._file.sibling(os.path.basename(self._file.name))
        return stamp if stamp is None or key in self._archive().entries else None

    def usage(self, key: str) -> tuple[int, int]:
        entries = self._archive().entries.items()
        sizes = [info.compress_size for name, info in entries if name.startswith(join(key, ""))]
        return len(sizes), sum(sizes)

    def guarded_path(self, key: str) -> str:
        return self._file.guarded_path


def data_offset(file: File, info: zipfile.ZipInfo) -> int:
    if info.flag_bits & _ENCRYPTED:
        raise ValueError(f"{file.name} is encrypted; unpack it first")
    header = file.read(info.header_offset, _LOCAL_HEADER.size)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(header.data)
    if signature != b"PK\x03\x04":
        raise Damaged("its header in the zip file is corrupt")
    return int(info.header_offset + _LOCAL_HEADER.size + name_length + extra_length)
