"""Reads HDF5 datasets.

h5py has one lock for the whole process. So for common filters it only fetches a chunk's stored
bytes, and we decode them on our own threads.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.shared import Shared
from slabwise.formats.container import (
    Container,
    Contents,
    Opened,
    check_level,
    no_such_key,
    not_a_group,
    only_key,
)
from slabwise.formats.hdf5.attributes import (
    plain_attributes,
    read_log,
    read_meta,
    warn_of_groups_above,
)
from slabwise.formats.hdf5.filters import (
    H5PY_ERRORS,
    filter_names,
    load_filters,
    own_filters,
    read_failure,
    refuse_inflating,
    stored_chunk,
    undo_filters,
)
from slabwise.formats.hdf5.handles import opened, opened_dataset, unreadable
from slabwise.formats.hdf5.links import BrokenLink, follow
from slabwise.formats.hdf5.parts import Parts
from slabwise.formats.updating import RegionWatch, UpdateLog
from slabwise.geometry.coverage import whole_box
from slabwise.geometry.grids import cell_box, regular_grid
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Box, Shape, box_shape, check_shape, slab_shape
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.counters import count
from slabwise.storage import compressors
from slabwise.storage.files import Damaged, File, removed
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.stores import clean_key, join

T = TypeVar("T")

_MATLAB_COMPLEX: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype([("real", f"<f{size}"), ("imag", f"<f{size}")]): np.dtype(f"<c{2 * size}")
    for size in (4, 8)
}
_PIECE_BYTES = 2**22
_BIGDATAVIEWER_CELLS = re.compile(r"t\d+/(s\d+)/\d+/cells")
_SAMPLES = 4
_MOST_ATTEMPTS = 100


def open_file(file: File, key: str | int | None, level: int, in_group: bool = False) -> Opened:
    """`in_group` is for the members of an opened group, which shows its own attributes."""
    import h5py

    check_level(file.name, level)
    key = "" if key is None else clean_key(key)
    with reading(file) as root:
        if isinstance(item := _find(file, root, key), h5py.Group):
            name = join(file.name, key).rstrip("/")
            key = join(key, only_key(name, _contents(item, name).arrays))
        reader = Hdf5Reader(file, key, root[key])
        meta = read_meta(root[key], reader.shape, reader.name)
        _warn_if_unsigned(root, key, reader)
        if not in_group:
            warn_of_groups_above(root, key, meta, file.name)
    return reader, replace(meta, fill_value=reader.fill_value if reader.dtype.kind != "T" else None)


def _warn_if_unsigned(root: Any, key: str, reader: Reader) -> None:
    if reader.dtype != np.int16 or not (found := _BIGDATAVIEWER_CELLS.fullmatch(key)):
        return
    if f"{found[1]}/resolutions" in root and root[found[1]].attrs.get("dataType") != "int16":
        warn(
            f"{reader.name} is BigDataViewer's, which stores uint16 as int16; open the XML file "
            'beside it, or use .view("uint16")'
        )


@contextlib.contextmanager
def reading(file: File) -> Iterator[Any]:
    with file.holding_a_lock(), opened(file) as root:
        try:
            yield root
        except RuntimeError as error:
            raise unreadable(file.name, error) from None


def open_dataset(file: File, key: str) -> Reader:
    """For a format that is built on HDF5, and knows where its arrays lie and what they mean."""
    with reading(file) as root:
        if (dataset := follow(root, key, file.name)) is None:
            raise OSError(f"{file.name} is damaged: it lacks {key!r}")
        return Hdf5Reader(file, key, dataset)


def _find(file: File, root: Any, key: str) -> Any:
    import h5py

    if isinstance(item := follow(root, key, file.name), h5py.Group | h5py.Dataset):
        return item
    raise no_such_key(file.name, key, _contents(root, file.name).arrays)


def _contents(group: Any, shown: str) -> Contents:
    import h5py

    found, pending, seen = Contents([], {}), [("", group)], {group.id}
    unreachable: list[BrokenLink] = []
    while pending:
        key, parent = pending.pop()
        if key.count("/") >= MAX_GROUP_DEPTH:
            raise ValueError(f"groups nest more than {MAX_GROUP_DEPTH} deep in {shown}")
        found.groups[key] = plain_attributes(parent)
        for name in parent:
            try:
                item = follow(parent, name, join(shown, key).rstrip("/"))
            except BrokenLink as error:
                unreachable.append(error)
                continue
            if isinstance(item, h5py.Dataset) and item.shape is not None:
                found.arrays.append(join(key, name))
            elif isinstance(item, h5py.Group) and item.id not in seen:
                seen.add(item.id)
                pending.append((join(key, name), item))
    if unreachable and not found.arrays:
        raise unreachable[0]
    if unreachable:
        warn(f"leaving out {len(unreachable):,} of the keys, since {unreachable[0]}")
    found.arrays.sort()
    return found


class Hdf5Group(Container):
    """An HDF5 group, as a container of named arrays."""

    format = "HDF5"

    def __init__(self, file: File, key: str) -> None:
        import h5py

        self._file, self._key, self.name = file, key, join(file.name, key).rstrip("/")
        with reading(file) as root:
            if not isinstance(item := _find(file, root, key), h5py.Group):
                raise not_a_group(self.name)
            self._contents = _contents(item, self.name)

    def contents(self) -> Contents:
        return self._contents

    def open(self, key: str) -> Opened:
        return open_file(self._file, join(self._key, key), 0, in_group=True)


def open_container(file: File, key: str) -> Container:
    return Hdf5Group(file, key)


class Hdf5Reader(Reader):
    """Reads one dataset, and notices when it is changed or replaced in its file."""

    has_fixed_layout = True

    def __init__(self, file: File, key: str, dataset: Any) -> None:
        import h5py

        name = f"{file.name}/{key}"
        if dataset.shape is None:
            raise ValueError(f"{name} is an empty dataset, without a shape")
        # The values of an array type get axes of their own.
        self._stored_dtype, inner = dataset.dtype.base, dataset.dtype.shape
        check_shape(shape := (*dataset.shape, *inner))
        dtype = self._stored_dtype
        if dtype.hasobject and h5py.check_string_dtype(dtype):
            dtype = np.dtypes.StringDType()
        elif dtype in _MATLAB_COMPLEX and "MATLAB_class" in dataset.attrs:
            dtype = _MATLAB_COMPLEX[dtype]
        elif dtype.metadata:
            dtype = np.dtype(dtype.str)
        self.reads_parts = dataset.chunks is None and not inner
        piece = _PIECE_BYTES // item_bytes(dtype) // math.prod(inner)
        chunks = (*(dataset.chunks or slab_shape(dataset.shape, piece)), *inner)
        compressors.check_chunk(chunks, dtype, name)
        super().__init__(name, dtype, regular_grid(shape, chunks))
        self.part_order = tuple(range(len(shape))) if self.reads_parts else None
        self.chunks, self._rank = chunks, len(dataset.shape)
        self._file, self._shared = file, Shared(functools.partial(opened_dataset, file, key))
        self._stamp, self._identity = file.stamp, self._identity_of(dataset)
        self.key, self.log = key, read_log(dataset)
        self._regions = RegionWatch()
        self._regions.has_new_region(self.log)  # Later logs are compared with this one.
        self._parts = Parts(file.path, dataset, name)
        self.paths = (f"{file.guarded_path}/{key}", *self._parts.paths)
        self._samples: list[tuple[Shape, Box | None, int | None]] = []
        """The first reads, and their checksums."""
        self.filters = own_filters(dataset, name)
        names = ", ".join(filter_names(dataset)) or "uncompressed"
        self.format = f"HDF5, {'virtual' if dataset.is_virtual else names}"
        if dtype.kind in "biufc" and not inner:
            self.fill_value = self._in_own_type(np.asarray(dataset.fillvalue))

    def _identity_of(self, dataset: Any) -> Hashable:
        """Stays the same while other datasets of the file come and go, and while this one grows."""
        import h5py

        if not isinstance(dataset, h5py.Dataset):
            return None
        if any(now < own for now, own in zip(dataset.shape or (), self.shape)):
            return None
        inode = os.stat(self._file.path).st_ino if self._file.concurrency == 1 else self._file.stamp
        # `h5o.get_info` gives the address too, but first measures the whole index of chunks.
        address = h5py.h5g.get_objinfo(dataset.id).objno
        return inode, address, dataset.maxshape, dataset.chunks, str(dataset.dtype)

    @property
    def stored_identity(self) -> Hashable:
        """Tells the dataset from one that has taken its place."""
        return self._identity

    def settle(self, count: int) -> None:
        """Only the first `count` frames are going to be read, so later ones may be written."""
        if self._regions.settled is None:
            self._samples = []
        self._regions.settled = count

    def is_as_opened(self, dataset: Any) -> bool:
        return self._identity_of(dataset) == self._identity and dataset.shape == self.shape

    def with_dataset(self, function: Callable[[Any], T]) -> T:
        """Calls `function` with the dataset, and again if the file was edited meanwhile."""
        handle: Any = self._shared.using()
        for _ in range(_MOST_ATTEMPTS):
            with handle as own, self._file.holding_a_lock():
                try:
                    result = function(own.dataset)
                except (Damaged, *H5PY_ERRORS):
                    if not own.is_outdated():
                        raise
                else:
                    if not own.is_outdated():
                        return result
            handle = opened_dataset(self._file, self.key, is_private=True)
        raise OSError(f"{self.name} was changed while it was being read; try again")

    def has_changed(self) -> bool:
        if (stamp := self._file.current_stamp()) is None:
            raise removed(self._file.name)
        if self._file.concurrency > 1:
            self._file.check()
        has = self._parts.have_changed()
        if has or stamp != self._stamp:
            has |= self._regions.has_new_region(self.with_dataset(self._look_again))
            # The file also changes when another dataset is added, so only values can tell.
            differences = (_checksum(self._read(c, part)) != crc for c, part, crc in self._samples)
            if has := has or any(differences):
                self._samples = []
            self._stamp = stamp
            self.renew_identity()
        return has

    def _look_again(self, dataset: Any) -> UpdateLog | None:
        """Returns the dataset's log as it is now, or raises if another has taken its place."""
        if self._identity_of(dataset) != self._identity:
            raise OSError(f"{self.name} was replaced after it was opened; open it again")
        self._parts = Parts(self._file.path, dataset, self.name)
        return read_log(dataset)

    def reading(self) -> contextlib.AbstractContextManager[object]:
        return self._shared.using()

    def usage(self) -> tuple[int, int]:
        return 1, self.with_dataset(lambda dataset: dataset.id.get_storage_size())

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any] | None:
        values = self._read(chunk, part)
        if len(self._samples) < _SAMPLES and not (
            chunk and self._regions.is_unsettled((chunk[0] + 1) * self.chunks[0])
        ):
            self._samples.append((chunk, part, _checksum(values)))
        return values

    def _read(self, chunk: Shape, part: Box | None) -> NDArray[Any] | None:
        box = cell_box(self.grid, chunk, part)[: self._rank]
        corner = tuple(part.start for part in box)
        try:
            if self.filters is None:
                return self.with_dataset(lambda dataset: self._through_h5py(dataset, box))
            if (stored := self.with_dataset(lambda dataset: stored_chunk(dataset, corner))) is None:
                return None
            skipped, data = stored
            count(chunks_read=1, bytes_read=len(data))
            packed, itemsize = np.frombuffer(data, np.uint8), self.dtype.itemsize
            plain = undo_filters(self.filters, skipped, packed, self.chunk_bytes, itemsize)
            # An append may fill the rest of a chunk, which the samples must not notice.
            return np.ndarray(self.chunks, self._stored_dtype, plain)[whole_box(box_shape(box))]
        except Damaged as error:
            raise OSError(f"chunk {chunk} of {self.name} is damaged: {error}") from None

    def _in_own_type(self, values: Any) -> NDArray[Any]:
        is_in_fields = self.dtype.kind == "c" and self._stored_dtype.names
        return np.asarray(values.view(self.dtype) if is_in_fields else values, self.dtype)

    def _through_h5py(self, dataset: Any, box: Box) -> NDArray[Any]:
        load_filters(dataset, self.name)
        refuse_inflating(dataset, box)
        if self._parts.paths:
            self._parts.check(box)
        try:
            source = dataset.asstr(errors="replace") if self.dtype.kind == "T" else dataset
            values = self._in_own_type(source[(*box, ...)])
        except H5PY_ERRORS as error:
            raise read_failure(error) from None
        if self._parts.paths:
            self._parts.check(box, reopens=dataset.is_virtual and _has_fill(values, dataset))
        count(chunks_read=1, bytes_read=values.nbytes)
        return values


def _checksum(values: NDArray[Any] | None) -> int | None:
    if values is None:
        return None
    data = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    return int(compressors.isal().crc32(data))


def _has_fill(values: NDArray[Any], dataset: Any) -> bool:
    if values.dtype.kind not in "biufc":
        return True
    return bool(np.any(values == dataset.fillvalue) or np.any(values != values))
