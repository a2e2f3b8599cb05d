"""A file for HDF5 to write to, whose existing bytes stay as they are until `apply`.

HDF5 adds a dataset by appending its chunks and rewriting a few old blocks. Appended bytes go
straight to the file, where no reader looks at them. Rewritten blocks are held in memory. Until
`apply`, a failure or a kill leaves the old content untouched, and readers keep seeing it.
"""

from __future__ import annotations

import io
import marshal
import os
import subprocess
import sys
from typing import Any

from slabwise.storage.files import read_into

PAGE_BYTES = 2**12
_HELPER = """
import marshal, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
runs, file = marshal.load(sys.stdin.buffer), int(sys.argv[1])
os.write(1, b"?")
if sys.stdin.buffer.read(1) and all([os.pwrite(file, data, at) == len(data) for at, data in runs]):
    os.write(1, b".")
"""


class Overlay(io.RawIOBase):
    """A file object that holds changes to the first `protected_bytes` in memory until `apply`."""

    def __init__(self, file: io.FileIO, protected_bytes: int) -> None:
        self._file, self.protected_bytes = file, protected_bytes
        self.size = file.seek(0, os.SEEK_END)
        self._position = 0
        self._pages: dict[int, bytearray] = {}
        self._error: OSError | None = None

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None, /) -> int:
        self.size = self._position if size is None else size
        return self.size

    @property
    def held_bytes(self) -> int:
        return len(self._pages) * PAGE_BYTES

    def check(self) -> None:
        """Raises what went wrong in a write. HDF5 cannot close a file after hearing of it."""
        if self._error:
            raise self._error

    def _stored(self, start: int, length: int) -> bytearray:
        data = bytearray(length)
        held = max(min(length, self._file.seek(0, os.SEEK_END) - start), 0)
        read_into(self._file, start, memoryview(data)[:held])
        return data

    def _held_parts(self, start: int, length: int) -> list[tuple[int, slice, slice]]:
        """Each protected page of a stretch, with their overlap in the stretch and in the page."""
        stop, parts = min(start + length, self.protected_bytes), []
        for page in range(start // PAGE_BYTES, -(-stop // PAGE_BYTES)) if start < stop else ():
            base = page * PAGE_BYTES
            low, high = max(start, base), min(stop, base + PAGE_BYTES)
            parts.append((page, slice(low - start, high - start), slice(low - base, high - base)))
        return parts

    def readinto(self, place: Any, /) -> int:
        place = memoryview(place).cast("B")
        place[:] = self._stored(self._position, len(place))
        for page, in_place, in_page in self._held_parts(self._position, len(place)):
            if page in self._pages:
                place[in_place] = self._pages[page][in_page]
        self._position += len(place)
        return len(place)

    def write(self, data: Any, /) -> int:
        data, start = memoryview(data).cast("B"), self._position
        held = 0
        for page, in_data, in_page in self._held_parts(start, len(data)):
            if page not in self._pages:
                self._pages[page] = self._stored(page * PAGE_BYTES, PAGE_BYTES)
            self._pages[page][in_page], held = data[in_data], in_data.stop
        try:
            if not self._error:
                self._write_at(start + held, data[held:])
        except OSError as error:
            self._error = error
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def _write_at(self, start: int, data: memoryview) -> None:
        self._file.seek(start)
        while len(data):
            data = data[self._file.write(data) :]

    def prepare(self, has_old_content: bool) -> list[tuple[int, bytearray]]:
        """Completes the appended bytes, and returns the runs of old bytes that must change."""
        self.check()
        self._file.truncate(max(self.size, self.protected_bytes) if has_old_content else self.size)
        if has_old_content:
            os.fsync(self._file.fileno())
        runs: list[tuple[int, bytearray]] = []
        for page, data in sorted(self._pages.items()):
            start = page * PAGE_BYTES
            data = data[: max(min(self.protected_bytes, self.size) - start, 0)]
            if runs and runs[-1][0] + len(runs[-1][1]) == start:
                runs[-1][1].extend(data)
            elif data != self._stored(start, len(data)):
                runs.append((start, data))
        return runs

    def apply(self, runs: list[tuple[int, bytearray]]) -> None:
        """The first run holds the superblock, whose new size makes the appended bytes valid."""
        if len(runs) > 1 and _written_by_a_helper(self._file.fileno(), runs):
            return
        try:
            for start, data in runs:
                self._write_at(start, memoryview(data))
        except KeyboardInterrupt:
            self.apply(runs)
            raise


def _written_by_a_helper(descriptor: int, runs: list[tuple[int, bytearray]]) -> bool:
    """Between two of the writes the file is damaged, so a process that outlives us makes them.

    It is told to begin only once it is ready, so that it cannot write long after our death.
    """
    if os.name != "posix" or getattr(sys, "frozen", False):
        return False
    command = [sys.executable, "-I", "-S", "-c", _HELPER, str(descriptor)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    try:
        with subprocess.Popen(
            command,
            **pipes,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,
        ) as helper:
            assert helper.stdin
            assert helper.stdout
            helper.stdin.write(marshal.dumps([(start, bytes(data)) for start, data in runs]))
            helper.stdin.flush()
            return bool(helper.stdout.read(1) and helper.communicate(b"!")[0])
    except OSError:
        return False
