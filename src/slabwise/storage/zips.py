"""A zip file as a store. Reading part of a member does not unpack all of it."""

from __future__ import annotations

import functools
import os
import posixpath
import struct
import zipfile

from slabwise.storage.compressors import isal
from slabwise.storage.files import Bytes, Damaged, File
from slabwise.storage.inflate import Stream
from slabwise.storage.locations import is_from_macos
from slabwise.storage.stamps import Stamp
from slabwise.storage.stores import Store, join, span

_LOCAL_HEADER = struct.Struct("<4s22x2H")
_LZMA_HEADER = struct.Struct("<4xBI")
_ENCRYPTED = 1
_HAS_END_MARK = 2
_CODECS = {zipfile.ZIP_DEFLATED: "raw", zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "lzma"}


class _Archive:
    def __init__(self, file: File) -> None:
        with file.buffered() as handle, zipfile.ZipFile(handle) as archive:
            infos = archive.infolist()
        # Older versions of PowerShell separate names with backslashes.
        named = {info.filename.replace("\\", "/").lstrip("/"): info for info in infos}
        self.members = {
            name: info
            for name, info in named.items()
            if name and not name.endswith("/") and not any(map(is_from_macos, name.split("/")))
        }
        # Zipping a folder puts its path before every key.
        parents = {name.rpartition("/")[0] for name in self.members}
        common = posixpath.commonpath(list(parents)) if parents else ""
        skipped = len(common) + 1 if common else 0
        self.entries = {name[skipped:]: info for name, info in self.members.items()}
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
    """A read-only store whose keys are the members of a zip file, local or remote."""

    def __init__(self, file: File) -> None:
        super().__init__(file.name)
        self._file, self.concurrency = file, file.concurrency
        self.has_cheap_stamps = file.concurrency == 1

    def _archive(self) -> _Archive:
        return _archive(self._file)

    def read_stamped(self, key: str, limit: int, start: int | None) -> tuple[Bytes, Stamp] | None:
        info = self._archive().entries.get(key)
        if info is None:
            return None
        return self._read(info, *span(info.file_size, limit, start)), Stamp(tag=self._file.stamp)

    def _read(self, info: zipfile.ZipInfo, start: int, length: int) -> Bytes:
        offset = data_offset(self._file, info)
        if info.compress_type == zipfile.ZIP_STORED:
            data = self._file.read(offset + start, length)
            if length == info.file_size and isal().crc32(data.data) != info.CRC:
                raise Damaged("its checksum does not match")
            return data
        return self._stream(info, offset).read(start, length)

    def _stream(self, info: zipfile.ZipInfo, offset: int) -> Stream:
        """A member as a stream. `zipfile` would inflate all of it, whatever size it states."""
        if info.compress_type not in _CODECS:
            raise ValueError(
                f"{self.path} uses a zip compression that slabwise cannot read; unpack it first"
            )
        codec, preamble = _CODECS[info.compress_type], b""
        if codec == "lzma":
            # This makes the header of an .lzma file, with no larger a dictionary than is needed.
            settings, dictionary = _LZMA_HEADER.unpack(
                self._file.read(offset, _LZMA_HEADER.size).data
            )
            size = -1 if info.flag_bits & _HAS_END_MARK else info.file_size
            preamble = struct.pack("<BIq", settings, min(dictionary, info.file_size), size)
            offset += _LZMA_HEADER.size
        return Stream(self._file, offset, info.file_size, codec, info.CRC, False, preamble)

    def folders(self, key: str) -> list[str]:
        return sorted(self._archive().folders.get(key, ()))

    def stamp(self, key: str, since: float = 0) -> Stamp | None:
        stamp = self._file.current_stamp()
        if stamp is not None and stamp != self._file.stamp:
            self._file = self._file.sibling(os.path.basename(self._file.name))
        return Stamp(tag=self._file.stamp) if stamp and key in self._archive().entries else None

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
