"""What a format must provide to be written."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.regions import Box, Shape
from slabwise.geometry.remedies import spelled
from slabwise.geometry.space import Meta
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.reader import Reader
from slabwise.storage.stores import Store

ANYWAY = "anyway"
"""For `resume`: go on although the job or its sources have changed."""


def check_flag(name: str, value: Any) -> None:
    """The text "False" would be true."""
    if isinstance(value, str):
        raise TypeError(f"{name} must be True or False, not {value!r}")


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
    resume: bool | str = False
    has_first_layout: bool = False
    """Whether to choose chunks as release 0.1.0 did, to finish a draft that it began."""

    def __post_init__(self) -> None:
        check_flag("overwrite", self.overwrite)
        for name in ("chunks", "shards"):
            # That is how h5py, zarr and Dask ask for the automatic choice.
            if (value := getattr(self, name)) is True or (
                isinstance(value, str) and value == "auto"
            ):
                object.__setattr__(self, name, None)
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

    def refuse(self, format: str, *names: str) -> None:
        """Raises if the user gave any of these options, which mean nothing to `format`."""
        for name in names:
            value = getattr(self, name)
            if not (
                value is None or value is False or (isinstance(value, str) and value == "auto")
            ):
                raise ValueError(f"{spelled(name)} does not apply to {format}; leave it out")

    def compresses(self, format: str) -> bool:
        """For the formats whose every reader knows deflate, and not much else."""
        if self.compression not in ("auto", "gzip", "none", None):
            raise ValueError(
                f"for {format}, compression must be auto, gzip or none, not {self.compression!r}"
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
    """Of a batch whose files all stand in the draft. It holds only what JSON can."""

    bounds: Sequence[Sequence[int]]
    files: int
    size_bytes: int
    note: Any = None

    @property
    def box(self) -> Box:
        return tuple(slice(*pair) for pair in self.bounds)


class Batch(ABC):
    """A box of whole files that is being written, from several threads and in any order."""

    @abstractmethod
    def write(self, box: Box, values: Values, run: Run) -> None: ...

    @abstractmethod
    def commit(self) -> ManifestEntry:
        """Called once all of the box has been written."""

    @abstractmethod
    def close(self) -> None:
        """Removes whatever is unfinished."""


class BatchWriter(ABC):
    """Writes boxes of whole files from any process. It pickles, and may repeat a box harmlessly."""

    @property
    @abstractmethod
    def file_shape(self) -> Shape: ...

    @abstractmethod
    def open(self, box: Box) -> Batch: ...

    @abstractmethod
    def keep_only(self, entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
        """Returns the entries whose files are still there, and removes all other files."""


class Writer(ABC):
    """Takes an array in boxes of whole chunks, from several threads and in any order.

    The target is untouched until `commit`, which puts the complete array in its place.
    """

    path: str
    """The real path of what will be created or replaced."""
    chunks: Shape
    encoding_bytes: int
    """The most that one call of `write` holds beside its values."""
    copies = 1
    """How many times the stored array lies on the disk, just before the save ends."""
    size_depends_on_values = True
    """False if the format neither compresses nor leaves out empty chunks."""

    @property
    def bytes_per_value(self) -> int:
        """What `write` holds in addition, for each value that it is given."""
        return 0

    @abstractmethod
    def stored_bytes(self, chunk: Values) -> int:
        """About the room on the disk that one contiguous chunk would take."""

    @abstractmethod
    def describe(self) -> str:
        """The layout, for `explain`."""

    @abstractmethod
    def begin(self) -> None:
        """Checks that the target may be written, and prepares a place beside it."""

    @abstractmethod
    def write(self, box: Box, values: Values, run: Run) -> None: ...

    def in_batches(self) -> BatchWriter | None:
        """Asked after `begin`, to be used instead of `write`, where the format allows."""
        return None

    def receive(self, entry: ManifestEntry) -> None:  # noqa: B027
        """Learns of each batch, whichever run wrote it."""

    def record(self) -> tuple[Store, str, Any]:
        """To resume: the store and key of the record, and all that shapes the files."""
        raise AssertionError("the format has refused to resume")

    def state_folder(self) -> str | None:
        """A local path in the draft for the engine's own files, if the format has room for one.

        It is asked after `begin`, and the caller makes the folder, with `os.makedirs`. It lasts as
        long as the draft does, so a save that resumes finds it again. `commit` removes it.
        """
        return None

    def pyramid_levels(self) -> Iterator[PyramidLevel]:
        """Asked after the last `write`. Each is saved before the next is asked for."""
        return iter(())

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Removes whatever is unfinished. Does nothing after `commit`."""

    @abstractmethod
    def reopen(self) -> tuple[Reader, Meta]: ...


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
