"""Writes an OME-Zarr image with its pyramid: 0.5 or 0.6 in Zarr 3, and 0.4 in Zarr 2.

Only the first level comes from the expression. Each other one is made from the one below it, as
that was just written.
"""

from __future__ import annotations

import functools
import operator
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from slabwise.formats.container import Opened
from slabwise.formats.metadata.record import Json
from slabwise.formats.writer import (
    BatchWriter,
    ManifestEntry,
    PyramidLevel,
    SaveRequest,
    Writer,
    edges,
)
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.documents import Entry, check_documents, group_documents, write_group
from slabwise.formats.zarr.reading.opening import open_zarr
from slabwise.formats.zarr.writing import labels, ome_fitting, ome_metadata
from slabwise.formats.zarr.writing.display import DisplayLimits
from slabwise.formats.zarr.writing.transactions import MemberTransaction, Transaction
from slabwise.formats.zarr.writing.writer import ZarrWriter
from slabwise.geometry.messages.text import counted
from slabwise.geometry.metadata.pyramids import MAX_LEVELS, Level, pyramid
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Box
from slabwise.graph.node import Run, Values
from slabwise.graph.nodes.binning import Binned
from slabwise.graph.nodes.sources import Source
from slabwise.storage.staging import MARKER, naming_failures, naming_late_failures
from slabwise.storage.stores import Store


class OmeWriter(Writer):
    """Writes a group with one array for each level, with the axes in OME-Zarr's order."""

    def __init__(self, transaction: Transaction, request: SaveRequest, image: Entry | None) -> None:
        """`image` is the one that these are labels of."""
        self._transaction, self._image, self.path = transaction, image, transaction.path
        self._name = posixpath.basename(self.path.replace("\\", "/"))
        usual = ome.version_beside(image) if transaction.zarr_format == 3 else "0.4"
        self._version = request.ome_version or usual
        if self._version != usual and (image or transaction.zarr_format == 2):
            raise ValueError(
                f"what {self.path} lies in needs OME-Zarr {usual}, not {self._version}"
            )
        parent = labels.levels_of(image) if image else None
        meta = labels.named_like(request.meta, parent[0].meta) if parent else request.meta
        dtype = ome_fitting.stored_dtype(request, is_labels=bool(image) or meta.kind == "labels")
        order, meta = ome_fitting.for_saving(meta, request)
        self._order, shape = order, tuple(request.shape[i] for i in order)
        self._attrs, level_attrs = ome_metadata.split_attributes(meta, transaction.zarr_format)
        meta = replace(meta, attrs=level_attrs, kind="labels" if image else meta.kind)
        self._levels = self._choose_levels(shape, meta, request.levels, parent)
        self._is_discrete = meta.kind == "labels" or dtype.kind == "b"
        self._new_limits = functools.partial(DisplayLimits, shape, meta, dtype)
        self._limits = None if meta.kind == "labels" else self._new_limits()
        self._writers: list[ZarrWriter] = []
        grid = tuple(request.source_grid[i] for i in order)
        if request.growing_axis is not None:
            request = replace(request, growing_axis=order.index(request.growing_axis))
            if request.growing_axis == meta.find("c"):
                raise ValueError(
                    f"the channels of {self.path} would get names and colours, and cannot grow; "
                    "use a plain .zarr"
                )
        for number, level in enumerate(self._levels):
            layout: Json = {
                n: _permuted(n, getattr(request, n), request, order) for n in ("chunks", "shards")
            }
            own = replace(
                request, shape=level.shape, dtype=dtype, meta=level.meta, source_grid=grid, **layout
            )
            self._writers.append(ZarrWriter(MemberTransaction(transaction, str(number)), own))
            grid = (None,) * len(shape)
        first = self._writers[0]
        self.chunks = tuple(first.chunks[order.index(axis)] for axis in range(len(order)))
        file_shape = first.shards or first.chunks
        self.file_shape = tuple(file_shape[order.index(axis)] for axis in range(len(order)))
        self.encoding_bytes = first.encoding_bytes
        check_documents(group_documents(transaction.zarr_format, self._attributes()), self.path)
        if not image:
            ome_fitting.warn_of_other_readers(meta, dtype)

    def _choose_levels(
        self, shape: tuple[int, ...], meta: Meta, count: int | None, parent: list[Level] | None
    ) -> list[Level]:
        if count is not None and not 1 <= operator.index(count) <= MAX_LEVELS:
            raise ValueError(f"levels must be from 1 to {MAX_LEVELS}, not {count}")
        if not (parent and self._image):
            return pyramid(shape, meta, count)
        if count not in (None, len(parent)):
            raise ValueError(f"labels have as many levels as their image, which has {len(parent)}")
        return labels.fitted(shape, meta, parent, self._image.path)

    @property
    def bytes_per_value(self) -> int:
        return 1

    @property
    def leaves_out_zeros(self) -> bool:
        return self._writers[0].leaves_out_zeros

    def stored_bytes(self, chunk: Values) -> int:
        return self._writers[0].stored_bytes(chunk.transpose(self._order))

    def describe(self) -> str:
        return (
            f"OME-Zarr {self._version}, {counted(len(self._levels), 'level')} down to "
            f"{self._levels[-1].shape}; the first in {self._writers[0].describe()}"
        )

    def begin(self) -> None:
        self._transaction.begin()
        self._writers[0].begin()

    def write(self, box: Box, values: Values, run: Run) -> None:
        box, values = tuple(box[axis] for axis in self._order), values.transpose(self._order)
        if self._limits:
            self._limits.see(box, values)
        self._writers[0].write(box, values, run)

    def in_batches(self) -> BatchWriter | None:
        found, new_limits = (
            self._writers[0].in_batches(),
            self._new_limits if self._limits else None,
        )
        return found and replace(found, order=self._order, new_limits=new_limits)

    def receive(self, entry: ManifestEntry) -> None:
        if self._limits:
            self._limits.add(tuple(entry.box[axis] for axis in self._order), entry.note)

    def state_folder(self) -> str | None:
        return self._transaction.state_folder()

    def record(self) -> tuple[Store, str, Any]:
        levels = [(w.bare_document(), v.factors) for w, v in zip(self._writers, self._levels)]
        layout = [self._order, self._levels[0].meta.names, self._is_discrete, levels]
        return self._transaction.staged.draft, MARKER, layout

    @property
    def _method(self) -> str:
        return "mode" if self._is_discrete else "mean"

    def pyramid_levels(self) -> Iterator[PyramidLevel]:
        self._writers[0].commit()
        for number, level in enumerate(self._levels[1:], 1):
            below = Source(self._writers[number - 1].written())
            node = Binned(below, level.factors, level.shape, self._method)
            yield PyramidLevel(
                node, self._writers[number], f"level {number} of {len(self._levels) - 1}"
            )

    def _attributes(self) -> Json:
        name = self._name.removesuffix(".ome.zarr").removesuffix(".ozx")
        metas, method = [level.meta for level in self._levels], self._method
        described = f"each level is the {method} of blocks of the one before"
        pyramid = ome_metadata.multiscale(name, metas, method, described)
        if self._limits:
            display = {"omero": self._limits.omero()}
        else:
            display = ome_metadata.of_labels(is_in_image=bool(self._image))
        return self._attrs | ome_metadata.attributes(self._version, pyramid, display)

    def commit(self) -> None:
        folder = self._transaction.documents()
        with naming_failures(self.path):
            write_group(folder, "", self._transaction.zarr_format, self._attributes())
        self._transaction.commit()
        if self._image:
            with naming_late_failures(self.path):
                labels.register(self._image, self._name)

    def abort(self) -> None:
        self._transaction.abort()

    def reopen(self) -> Opened:
        return open_zarr(*self._transaction.saved(), 0)


def _permuted(name: str, value: object, request: SaveRequest, order: list[int]) -> object:
    """Chunks or shards in the stored order of axes. The user gave them in the array's order."""
    if value is None or isinstance(value, bool):
        return value
    return tuple(edges(name, value, request.shape)[axis] for axis in order)
