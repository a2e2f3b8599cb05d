"""A zip file as a store. A stretch of a member costs only its own bytes, or little more."""

from __future__ import annotations

import functools
import io
import lzma
import os
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Hashable

import numpy as np

from slabwise.formats.files import Bytes, Damaged, read_exactly, stamp_of
from slabwise.formats.inflate import RAW, Stream
from slabwise.formats.stores import Store, join, span

_LOCAL_HEADER = struct.Struct("<4s22x2H")
_ENCRYPTED = 1


class _Archive:
    def __init__(self, path: str) -> None:
        self.file = zipfile.ZipFile(path)
        self.entries = {
            info.filename.lstrip("/"): info
            for info in self.file.infolist()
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
def _archive(path: str, stamp: Hashable, process_id: int) -> _Archive:
    """One handle per process, because a forked child would share its parent's file position."""
    try:
        return _Archive(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole zip file: {error}") from None


class ZipStore(Store):
    def _archive(self) -> _Archive:
        return _archive(self.path, stamp_of(self.path), os.getpid())

    def sizes(self) -> dict[str, int]:
        """Every key, with the size of its value."""
        return {key: info.file_size for key, info in self._archive().entries.items()}

    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        info = self._archive().entries.get(key)
        if info is None:
            return None
        start, length = span(info.file_size, limit, start)
        if info.flag_bits & _ENCRYPTED:
            raise ValueError(f"{self.path} is encrypted; unpack it first")
        if info.compress_type == zipfile.ZIP_STORED:
            with open(self.path, "rb", buffering=0) as file:
                data = read_exactly(file, _data_offset(file, info) + start, length)
            if length == info.file_size and zlib.crc32(data.data) != info.CRC:
                raise Damaged("its checksum does not match")
            return data
        if info.compress_type == zipfile.ZIP_DEFLATED and length < info.file_size:
            with open(self.path, "rb", buffering=0) as file:
                offset = _data_offset(file, info)
            stream = Stream(self.path, offset, info.file_size, RAW, info.CRC, is_counted=False)
            return stream.read(start, length)
        return self._through_zipfile(info, start, length)

    def _through_zipfile(self, info: zipfile.ZipInfo, start: int, length: int) -> Bytes:
        try:
            with self._archive().file.open(info) as member:
                member.seek(start)
                data = member.read(length)
        except NotImplementedError:
            raise ValueError(
                f"{self.path} uses a zip compression that Python cannot read; unpack it first"
            ) from None
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
            raise Damaged(str(error) or "it is cut short") from None
        if len(data) != length:
            raise Damaged("it is cut short")
        return np.frombuffer(data, np.uint8)

    def folders(self, key: str) -> list[str]:
        return sorted(self._archive().folders.get(key, ()))

    def stamp(self, key: str) -> Hashable:
        return stamp_of(self.path)

    def usage(self, key: str) -> tuple[int, int]:
        entries = self._archive().entries.items()
        sizes = [info.compress_size for name, info in entries if name.startswith(join(key, ""))]
        return len(sizes), sum(sizes)

    def guarded_path(self, key: str) -> str:
        return os.path.realpath(self.path)


def _data_offset(file: io.FileIO, info: zipfile.ZipInfo) -> int:
    header = read_exactly(file, info.header_offset, _LOCAL_HEADER.size)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(header.data)
    if signature != b"PK\x03\x04":
        raise Damaged("its header in the zip file is corrupt")
    return int(info.header_offset + _LOCAL_HEADER.size + name_length + extra_length)
