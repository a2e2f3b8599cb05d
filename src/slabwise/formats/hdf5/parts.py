"""Checks the other files that hold a dataset's values, since HDF5 reads missing ones as zeros."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.formats.hdf5.handles import open_local
from slabwise.formats.hdf5.links import BrokenLink, follow
from slabwise.geometry.regions import Box, Shape
from slabwise.storage.files import changed, removed
from slabwise.storage.stamps import Stamp, differ, local_stamp

MAX_NESTING = 16
_BLOCK_NUMBER = re.compile("%[b%]")

Rows = tuple[int, int]
"""A start and a stop along the dataset's first axis."""
_ALL_ROWS = (0, 2**62)


class Parts:
    """The files behind a dataset, as they were when all its values could be reached."""

    def __init__(self, path: str, dataset: Any, name: str) -> None:
        """`path` is that of the file in which `dataset` was looked up."""
        self._name = name
        self.paths: list[str] = []
        """As `Reader.paths`. They include the parts that lie in the dataset's own file."""
        self._stamps: dict[str, Stamp | None] = {}
        self._hdf5_files: set[str] = set()
        self._behind: dict[tuple[str, str], dict[str, None]] = {}
        self._shapes: dict[tuple[str, str], Shape] = {}
        self._own_path = os.path.realpath(path)
        found = dict.fromkeys(self._files_of(dataset, ()))
        self._files = [file for file, _ in found]
        self._rows = np.array([rows for _, rows in found], np.int64).reshape(-1, 2)
        self.paths = list(dict.fromkeys(self.paths))
        del self._behind, self._shapes

    def have_changed(self) -> bool:
        return any(differ(local_stamp(path), stamp) for path, stamp in self._stamps.items())

    def check(self, box: Box, reopens: bool = False) -> None:
        """Raises unless the files that hold `box` are as they were.

        If it `reopens` them, it also notices one that another program has locked.
        """
        rows = box[0] if box else slice(0, 1)
        is_needed = (self._rows[:, 0] < rows.stop) & (self._rows[:, 1] > rows.start)
        for path in {self._files[i] for i in np.flatnonzero(is_needed)}:
            name = f"{path}, which holds values of {self._name},"
            if (stamp := local_stamp(path)) is None:
                raise removed(name)
            if differ(stamp, self._stamps[path]):
                raise changed(name)
            if reopens and path in self._hdf5_files:
                self._opened(path).close()

    def _opened(self, path: str) -> Any:
        try:
            return open_local(path)
        except OSError as error:
            raise OSError(f"cannot read {path}, a part of {self._name}: {error}") from None

    def _noted(self, path: str) -> str:
        if path not in self._stamps:
            self._stamps[path] = local_stamp(path)
            self.paths.append(os.path.realpath(path))
        return path

    def _files_of(self, dataset: Any, route: tuple[Any, ...]) -> Iterator[tuple[str, Rows]]:
        """`route` has the virtual datasets that led here."""
        if dataset.id in route or len(route) > MAX_NESTING:
            raise ValueError(
                f"{self._name} is a virtual dataset whose parts form a loop, or nest more than "
                f"{MAX_NESTING} deep"
            )
        home = None if dataset.file.driver == "fileobj" else dataset.file.filename
        if home and os.path.realpath(home) != self._own_path:
            self._hdf5_files.add(home)
            yield self._noted(home), _ALL_ROWS
        for path in self._raw_files(dataset, is_local=bool(home)):
            yield self._noted(path), _ALL_ROWS
        for source in dataset.virtual_sources() if dataset.is_virtual else ():
            for file_name, key, rows in self._blocks(dataset, home, source):
                for path in self._files_of_part(dataset, home, file_name, key, route):
                    yield path, rows
                if _reaches_beyond(source, shape := self._shapes[f"{home}:{file_name}", key]):
                    raise OSError(
                        f"{self._name} is a virtual dataset, and takes more values from {key!r} in "
                        f"{file_name} than its shape {shape} holds; complete that part, or open it "
                        "by itself"
                    )

    def _raw_files(self, dataset: Any, is_local: bool) -> Iterator[str]:
        """HDF5 looks for a relative name in the working folder, at each read."""
        left = dataset.nbytes if dataset.external else 0
        for path, offset, size in dataset.external or ():
            if not (is_local and os.path.exists(path)):
                raise FileNotFoundError(
                    f"{self._name} keeps its values in {path}, which is missing"
                )
            if min(size, left) and os.path.getsize(path) < offset + min(size, left):
                raise OSError(f"{path}, which holds the values of {self._name}, is truncated")
            left -= min(size, left)
            yield path

    def _blocks(
        self, dataset: Any, home: str | None, source: Any
    ) -> Iterator[tuple[str, str, Rows]]:
        """A name with %b stands for numbered parts, of which HDF5 reads those before a gap."""
        names = source.file_name, source.dset_name
        if "%b" not in _BLOCK_NUMBER.findall("".join(names)):
            yield _numbered(names[0], ""), _numbered(names[1], ""), _rows_of(source.vspace)
            return
        starts, strides, counts, edges = source.vspace.get_regular_hyperslab()
        axis = counts.index(max(counts))
        # No part at all is a missing first one.
        present = max(len(range(starts[axis], dataset.shape[axis], strides[axis])), 1)
        later = self._numbers_of(dataset, home, *names)
        for number in range(max(present, max(later, default=0) + 1)):
            first = starts[0] + number * strides[0]
            rows = (first, first + edges[0]) if axis == 0 else _ALL_ROWS
            yield _numbered(names[0], number), _numbered(names[1], number), rows

    def _numbers_of(self, dataset: Any, home: str | None, file_name: str, key: str) -> list[int]:
        """The numbers of the parts that exist, for a name with %b."""
        if "%b" in file_name:
            patterns = map(glob.escape, _places(home, file_name))
            paths = (path for p in patterns for path in glob.glob(_numbered(p, "[0-9]*")))
            names, pattern = [path.replace(os.sep, "/") for path in paths], file_name
        else:
            names, pattern = [], key
            with self._part_file(dataset, home, _numbered(file_name, ""), key) as file:
                file.visit_links(names.append)
        # Only its end is the same wherever the part was found.
        end = pattern[pattern.rfind("/", 0, pattern.index("%b")) + 1 :]
        regex = re.compile("(?:.*/)?" + _numbered(re.escape(end), "(0|[1-9][0-9]*)"))
        return [int(match[1]) for name in names if (match := regex.fullmatch(name))]

    def _part_file(self, dataset: Any, home: str | None, file_name: str, key: str) -> Any:
        if file_name == ".":
            return contextlib.nullcontext(dataset.file)
        for path in filter(os.path.isfile, _places(home, file_name)):
            return self._opened(path)
        raise self._missing(file_name, key)

    def _files_of_part(
        self, dataset: Any, home: str | None, file_name: str, key: str, route: tuple[Any, ...]
    ) -> dict[str, None]:
        import h5py

        if (place := (f"{home}:{file_name}", key)) not in self._behind:
            with self._part_file(dataset, home, file_name, key) as file:
                try:
                    part = follow(file, key, file_name)
                except BrokenLink:
                    part = None
                if not isinstance(part, h5py.Dataset):
                    raise self._missing(file_name, key)
                self._shapes[place] = part.shape
                found = dict.fromkeys(
                    path for path, _ in self._files_of(part, (*route, dataset.id))
                )
                if file_name == ".":
                    self.paths.append(os.path.realpath(f"{home}/{key.lstrip('/')}"))
                else:
                    # It may only have held a link to the part.
                    found[self._noted(file.filename)] = None
            self._behind[place] = found
        return self._behind[place]

    def _missing(self, file_name: str, key: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self._name} is a virtual dataset, and its part {file_name} is missing or lacks "
            f"{key!r}"
        )


def _places(home: str | None, name: str) -> list[str]:
    """Where HDF5 looks for a part, in its order. From a remote file it finds none."""
    if home is None:
        return []
    absolute, name = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    folders = os.path.dirname(home), "", os.path.dirname(os.path.realpath(home))
    return absolute + [os.path.join(folder, name) for folder in folders]


def _numbered(name: str, number: int | str) -> str:
    return _BLOCK_NUMBER.sub(lambda match: "%" if match[0] == "%%" else str(number), name)


def _reaches_beyond(source: Any, shape: Shape) -> bool:
    """Whether a mapping wants more than its part has, as after an acquisition that was stopped."""
    import h5py

    # A mapping without a limit has no bounds, and takes as much as there is.
    with contextlib.suppress(TypeError, RuntimeError, ValueError, OverflowError):
        if source.src_space.get_select_type() == h5py.h5s.SEL_ALL:
            return bool(math.prod(shape) < source.vspace.get_select_npoints() < _ALL_ROWS[1])
        last = source.src_space.get_select_bounds()[1]
        return any(length <= index < _ALL_ROWS[1] for index, length in zip(last, shape))
    return False


def _rows_of(space: Any) -> Rows:
    try:
        first, last = space.get_select_bounds()
        return first[0], min(last[0] + 1, _ALL_ROWS[1])
    except (TypeError, IndexError, RuntimeError, ValueError, OverflowError):
        # The selection is empty, unlimited or without axes.
        return _ALL_ROWS
