"""The public `open_plate`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from slabwise.array import opening
from slabwise.array.core import Array
from slabwise.formats.paths import InStore, find
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.reading.opening import find_entry
from slabwise.geometry.messages.text import counted, printable
from slabwise.geometry.messages.warning import warn
from slabwise.storage.locations import PathLike, StorageOptions, as_text, is_url, named_path
from slabwise.storage.stores import join

_WELLS_SHOWN = 20


class Plate(Mapping[str, Array]):
    """The fields of an OME-Zarr plate, by keys such as "A/1/0". Each is opened when it is used."""

    def __init__(self, source: str, group: Entry, level: int, options: StorageOptions) -> None:
        self._source, self._group, self._level, self._options = source, group, level, options
        self._fields: dict[str, list[str]] = {}

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @functools.cached_property
    def wells(self) -> tuple[str, ...]:
        """Such as "A/1", in the plate's order."""
        return tuple(ome.member_names(self._group))

    def _fields_of(self, well: str) -> list[str]:
        if well not in self._fields:
            if (entry := read_entry(self._group.store, join(self._group.key, well))) is None:
                warn(f"{self._group.path} lists the well {well}, which is missing, and is left out")
            names = ome.member_names(entry) if entry else []
            self._fields[well] = [join(well, name) for name in names]
        return self._fields[well]

    def __iter__(self) -> Iterator[str]:
        return (key for well in self.wells for key in self._fields_of(well))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        well = str(key).rpartition("/")[0]
        return well in self.wells and key in self._fields_of(well)

    def __getitem__(self, key: str) -> Array:
        if key not in self:
            well = next((own for own in self.wells if f"{key}/".startswith(f"{own}/")), None)
            known = self._fields_of(well) if well else self.wells
            raise KeyError(
                f"{self._group.path} has no field {key!r}; its {'fields' if well else 'wells'} "
                f"{'there ' if well else ''}are {', '.join(known[:_WELLS_SHOWN])}"
            )
        return opening.open(self._source, key, level=self._level, storage_options=self._options)

    def __repr__(self) -> str:
        return printable(
            f"slabwise plate of {counted(len(self.wells), 'well')}, from {self._group.path}"
        )


def open_plate(
    source: PathLike, *, level: int = 0, storage_options: StorageOptions = None
) -> Plate:
    """A mapping from keys such as "A/1/0" to the fields of an OME-Zarr plate, as lazy arrays.

    Its `wells` lists the wells. `level` picks from each field's pyramid.
    """
    found = find(source, None, storage_options)
    if (
        isinstance(found, InStore)
        and not found.is_n5
        and ome.is_plate(group := find_entry(found.store, found.key))
    ):
        path = as_text(source) if is_url(source) else named_path(source)
        return Plate(path, group, level, storage_options)
    raise ValueError(f"{source} is not an OME-Zarr plate; open it with sw.open or sw.open_group")
