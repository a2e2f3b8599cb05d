"""What a format must provide to be written.

A save builds a *draft*: the result under a hidden name, which becomes the target in one step. The
engine calls a `Writer` in this order: `begin`, `write` for each box, `pyramid_levels`, `commit`,
and in any case `abort`. A save that resumes or runs on a cluster writes through `in_batches`.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.layouts import choose_chunks, growing_chunks
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Box, Shape
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import item_bytes
from slabwise.storage.stores import Store

ANYWAY = "anyway"
"""For `resume`: go on although the job or its sources have changed."""


def check_flag(name: str, value: Any) -> None:
    """Refuses text for a flag, since "False" would count as true."""
    if isinstance(value, str):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


class OtherLayout(ValueError):
    """A draft cannot be resumed, because its files are not laid out as the writer's."""


@dataclass(frozen=True)
class SaveRequest:
    """An array, and the options of `Array.save` as the user gave them."""

    shape: Shape
    dtype: np.dtype[Any]
    meta: Meta
    source_grid: NaturalGrid
    overwrite: bool = False
    chunks: Any = None
    shards: Any = None
    access: str = "auto"
    compression: str | None = "auto"
    zarr_format: int | None = None
    levels: int | None = None
    ome_version: str | None = None
    resume: bool | str = False
    has_first_layout: bool = False
    """Whether to choose chunks as release 0.1.0 did, to finish a draft that it began."""
    growing_axis: int | None = None
    """The axis along which the array is going to be appended to."""
    quality: int | None = None

    def __post_init__(self) -> None:
        check_flag("overwrite", self.overwrite)
        for name in ("chunks", "shards"):
            # That is how h5py, zarr and Dask ask for the automatic choice.
            if (value := getattr(self, name)) is True or _is_auto(value):
                object.__setattr__(self, name, None)
        if self.ome_version not in (None, "0.5", "0.6"):
            raise ValueError(
                f"{spelled('ome_version')} must be '0.5' or '0.6', not {self.ome_version!r}; "
                f"for 0.4, set {spelled('zarr_format')} to 2"
            )
        if self.resume not in (True, False, ANYWAY):
            raise ValueError(f"resume must be True, False or 'anyway', not {self.resume!r}")

    @property
    def colour_axis(self) -> int | None:
        """The axis to store as RGB samples. Three or four bytes at the end count as such too."""
        meta, last = self.meta, len(self.shape) - 1
        stated = [i for i, axis in enumerate(meta.axes) if axis.is_colour]
        if stated and self.shape[stated[0]] in (3, 4) and self.dtype.kind in "iuf":
            return stated[0]
        may_be_colour = last > 1 and (not meta.names or meta.find("c") == last)
        is_picture = self.dtype == np.uint8 and meta.kind == "image" and not meta.channel_names
        return last if may_be_colour and is_picture and self.shape[last] in (3, 4) else None

    def usual_chunks(self, chunk_bytes: int, meta: Meta | None = None) -> Shape:
        """Our choice of chunks, for when the user makes none."""
        settings = item_bytes(self.dtype), meta or self.meta, self.access, chunk_bytes
        if self.growing_axis is None:
            return choose_chunks(self.shape, *settings, self.source_grid)
        return growing_chunks(self.shape, *settings, self.growing_axis)

    def refuse(self, format: str, *names: str) -> None:
        """Raises if the user gave any of these options, which mean nothing to `format`."""
        for name in names:
            value = getattr(self, name)
            if not (value is None or value is False or _is_auto(value)):
                raise ValueError(f"{spelled(name)} does not apply to {format}; leave it out")

    def compresses(self, format: str, *others: str) -> bool:
        """Whether to deflate. `others` are the format's further choices, for the error's text."""
        if self.compression not in ("auto", "gzip", "none", None):
            known = ", ".join(["auto", "gzip", *others])
            raise ValueError(
                f"for {format}, compression must be {known} or none, not {self.compression!r}"
            )
        return self.compression in ("auto", "gzip")

    def unstorable(self, format: str, remedy: str = "...") -> TypeError:
        return TypeError(
            f"{format} cannot store the dtype {self.dtype}; convert it with .astype({remedy}), "
            "or save as .zarr"
        )


class PyramidLevel(NamedTuple):
    """An array that must be saved too, and that is made from what was written before it."""

    node: Node
    writer: Writer
    name: str


class ManifestEntry(NamedTuple):
    """Describes a batch whose files are all in the draft. A checkpoint stores it as JSON."""

    bounds: Sequence[Sequence[int]]
    """The start and the stop of the batch's box along each axis."""
    files: int
    """How many files it wrote. Chunks that hold only the fill value need none."""
    size_bytes: int
    note: Any = None
    """What the writer learned from the values, such as their range for display."""

    @property
    def box(self) -> Box:
        return tuple(slice(*pair) for pair in self.bounds)


class Batch(ABC):
    """A box of whole files that is being written. A file enters the draft once it is complete."""

    @abstractmethod
    def write(self, box: Box, values: Values, run: Run) -> None:
        """Like `Writer.write`. The box lies within the batch, in the whole array's coordinates."""

    @abstractmethod
    def commit(self) -> ManifestEntry:
        """Waits until all files are in the draft. Call it after each chunk was written once."""

    @abstractmethod
    def close(self) -> None:
        """Removes the batch's temporary folder. Call it in any case, also after `commit`."""


class BatchWriter(ABC):
    """Opens batches of one array. It can be pickled, so that any process can write them."""

    @property
    @abstractmethod
    def file_shape(self) -> Shape:
        """The shape that one file holds: a shard's, or else a chunk's."""

    @abstractmethod
    def open(self, box: Box) -> Batch:
        """Starts a batch, whose box must end on the boundaries of files or of the array.

        Several may be open at once, even for one box, as when a cluster retries a task.
        """

    @abstractmethod
    def keep_only(self, entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
        """Returns the entries whose files are still there, and removes the array's other files.

        A save that resumes calls it before it opens a batch.
        """


class Writer(ABC):
    """Saves one array. The target is untouched until `commit` puts the complete array there."""

    path: str
    """The real path of what will be created or replaced."""
    chunks: Shape
    """The shape of the units that `write` takes, in the array's own order of axes."""
    encoding_bytes: int
    """The most that one call of `write` holds beside its values."""
    file_shape: Shape | None = None
    """The shape that one file holds, if the format can be written `in_batches`."""
    copies = 1
    """How many times the stored array lies on the disk, just before the save ends."""
    size_depends_on_values = True
    """False if the format neither compresses nor leaves out empty chunks."""

    @property
    def bytes_per_value(self) -> int:
        """What `write` holds in addition, for each value that it is given."""
        return 0

    @property
    def leaves_out_zeros(self) -> bool:
        """Whether an array of zeros is saved whole without any call of `write`."""
        return False

    @abstractmethod
    def stored_bytes(self, chunk: Values) -> int:
        """About the room on the disk that one contiguous chunk would take."""

    @abstractmethod
    def describe(self) -> str:
        """The layout, for `explain`."""

    @abstractmethod
    def begin(self) -> None:
        """Takes the write lock, checks that the target may be written, and makes the draft."""

    @abstractmethod
    def write(self, box: Box, values: Values, run: Run) -> None:
        """Stores a box of whole chunks. Several threads may call it at once, in any order."""

    def in_batches(self) -> BatchWriter | None:
        """What to use instead of `write`, if the format allows. It is asked after `begin`."""
        return None

    def receive(self, entry: ManifestEntry) -> None:  # noqa: B027
        """Takes the entry of each finished batch, including those of earlier runs."""

    def record(self) -> tuple[Store, str, Any]:
        """The store and key of the checkpoint, and the layout as JSON. It is asked after `begin`.

        A save resumes only if the layout is the same as in the run that wrote the checkpoint.
        """
        raise AssertionError("the format has refused to resume")

    def state_folder(self) -> str | None:
        """A local path in the draft for the engine's own files, if the format has room for one.

        It is asked after `begin`, and the caller makes the folder, with `os.makedirs`. It lasts as
        long as the draft does, so a save that resumes finds it again. `commit` removes it.
        """
        return None

    def pyramid_levels(self) -> Iterator[PyramidLevel]:
        """The coarser levels, asked after the last `write`. Save each before taking the next."""
        return iter(())

    @abstractmethod
    def commit(self) -> None:
        """Completes the draft, and puts it at the target."""

    @abstractmethod
    def abort(self) -> None:
        """Releases the write lock, and removes a draft that is unfinished and cannot be resumed."""

    @abstractmethod
    def reopen(self) -> tuple[Reader, Meta]:
        """Opens the saved array, after `commit`."""


def edges(name: str, value: Any, shape: Shape) -> Shape:
    """One edge for all axes or one for each, where -1 and None mean the whole axis."""
    try:
        given = [value] * len(shape) if np.ndim(value) == 0 else list(value)
        found = [-1 if edge is None else operator.index(edge) for edge in given]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be whole numbers, one per axis, not {value!r}") from None
    if len(found) != len(shape) or any(edge < 1 and edge != -1 for edge in found):
        raise ValueError(f"{name}={value!r} must give a positive edge for each axis of {shape}")
    return tuple(max(length, 1) if edge == -1 else edge for edge, length in zip(found, shape))
