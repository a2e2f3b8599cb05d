"""What is served: sorts the user's arguments into arrays, groups and tables, and describes them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from slabwise.array import display
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.following import LiveMovie
from slabwise.array.groups.group import Group, open_group
from slabwise.array.wrapping import to_expression
from slabwise.engine.explain import steps_of
from slabwise.formats.metadata.record import Json
from slabwise.formats.paths import is_group
from slabwise.formats.zarr.missing import for_version
from slabwise.geometry.messages.text import counted, format_bytes
from slabwise.geometry.metadata.units import symbol
from slabwise.server import images
from slabwise.server.genotypes import CALLS, Genotypes
from slabwise.server.stores import ServedArray, ServedStore, strict_json
from slabwise.server.tables import Table
from slabwise.server.work import Refusal
from slabwise.tables.columns import has_points
from slabwise.tables.tables import read_table
from slabwise.viewer.inputs import is_table_path, name_of, sort_out, stem

_LONGEST_SLUG = 60
_FIELDS_LISTED = 200
_BY_KEY = "To look at one, serve it by its key: sw.open(path, key), or --key"


class Item:
    """One served thing. `slug` stands for its name in URLs."""

    kind: str
    path: str
    """The URL of its Zarr 3 store or its CSV file, relative to the page."""

    def __init__(self, name: str, slug: str, title: str) -> None:
        """An item that is named only by a number gets a `title` too, such as its file's name."""
        self.name, self.slug, self._title = name, slug, title

    def listing(self) -> Json:
        """What the page shows of it. The page puts its URL into the line of Python."""
        own = {"name": self.name, "slug": self.slug, "title": self._title}
        return own | {"kind": self.kind, "path": self.path}


class Stored(Item):
    """An item that is served as a Zarr store, in both Zarr 2 and Zarr 3."""

    suffix = ".zarr"

    def __init__(self, name: str, slug: str, title: str) -> None:
        super().__init__(name, slug, title)
        self.folder = slug + self.suffix
        self.path, self.zarr2_path = f"zarr3/{self.folder}", f"zarr2/{self.folder}"
        self.store = functools.cache(self._store)

    def _store(self, zarr_format: int) -> ServedStore:
        raise NotImplementedError

    def listing(self) -> Json:
        return super().listing() | {"zarr2_path": self.zarr2_path}


class ArrayItem(Stored):
    """An array. It is served as an OME-Zarr image if its axes and dtype allow that."""

    def __init__(self, name: str, slug: str, title: str, array: Expression) -> None:
        self.array, self._image = array, images.as_image(array)
        self.is_image = self._image is not None
        self.kind = array.meta.kind if self.is_image else "array"
        self.suffix = ".ome.zarr" if self.is_image else ".zarr"
        super().__init__(name, slug, title)
        # What Zarr cannot hold is refused now, and not at the first request.
        self.store(3)

    def _store(self, zarr_format: int) -> ServedStore:
        if self._image is None:
            return images.plain_store(self.array, zarr_format)
        return images.image_store(self.name, self._image, zarr_format)

    def listing(self) -> Json:
        array, served = self.array, self._image or self.array
        summary = dict(display.summary(array, Array(array).chunks))
        axes = summary.get("axes", "not named")
        if served.meta.names != array.meta.names:
            axes += f"; served as {', '.join(map(str, served.meta.names or ()))}"
        steps = (
            f"{axis.name} {axis.spacing:.6g} {symbol(axis.unit) or axis.unit or ''}".strip()
            for axis in served.meta.axes
            if axis.is_calibrated and axis.name != "c"
        )
        facts = {
            "Shape": f"{array.shape}, {array.dtype}, {format_bytes(array.node.nbytes)}",
            "Axes": axes,
            "Voxel size": ", ".join(steps) or "not stated",
            "Channels": summary.get("channels"),
            "Attributes": summary.get("attrs"),
            "Made by": " \N{RIGHTWARDS ARROW} ".join(steps_of(array.node)),
        }
        python = 'slabwise.open("{}")' if self.is_image else 'slabwise.open("{}", "0")'
        return super().listing() | {"facts": _stated(facts), "python": python}


class LiveItem(ArrayItem):
    """A movie that is being recorded. Its stores get longer as frames arrive."""

    def __init__(self, name: str, slug: str, title: str, movie: LiveMovie) -> None:
        super().__init__(name, slug, title, to_expression(movie.array))
        self.movie = movie

    def grow(self) -> None:
        array = to_expression(self.movie.array)
        self._image = images.as_image(array)
        self.store = functools.cache(self._store)
        self.array = array


class GroupItem(Stored):
    """A group of arrays. The page shows the calls of one that is a VCF Zarr."""

    def __init__(self, name: str, slug: str, title: str, group: Group) -> None:
        super().__init__(name, slug, title)
        self._group = group
        self.genotypes = Genotypes(group) if CALLS in group else None
        self.kind = "genotypes" if self.genotypes else "group"

    def _store(self, zarr_format: int) -> ServedStore:
        """Each array keeps its chunks, by which a VCF Zarr's index counts."""
        group, arrays = self._group, {}
        source_format = group._source.zarr_format
        if zarr_format != (source_format or 3):
            try:
                group._refuse_images("change the version of")
            except ValueError as error:
                raise Refusal(404, str(error)) from None
        for key, lazy in group._members.items():
            array = lazy.member.array
            meta = for_version(array.meta, array.dtype, source_format, zarr_format)
            chunks = lazy.member.chunks or images.usual_chunks(array)
            arrays[key] = ServedArray(replace(array, meta=meta), chunks, zarr_format)
        groups = {key: strict_json(attrs) for key, attrs in group._groups.items()}
        return ServedStore(arrays, lambda: groups, zarr_format)

    def listing(self) -> Json:
        keys = list(self._group)
        more = " and more" if len(keys) > _FIELDS_LISTED else ""
        facts = {
            "Size": ", ".join(f"{n:,} {name}" for name, n in self._group.sizes.items()),
            "Arrays": ", ".join(keys[:_FIELDS_LISTED]) + more,
            "From": self._group._source.name,
            "Images": None if self.genotypes else _BY_KEY,
        }
        return super().listing() | {"facts": _stated(facts), "python": 'slabwise.open_group("{}")'}


class TableItem(Item):
    """A table, which is served as a CSV file and in pages."""

    kind = "table"

    def __init__(self, name: str, slug: str, title: str, table: Any) -> None:
        super().__init__(name, slug, title)
        self.path = f"tables/{slug}.csv"
        self.table = Table(read_table(table) if isinstance(table, str | os.PathLike) else table)
        self.has_objects = has_points(self.table.names)
        """Whether its rows can be found in a view."""

    def listing(self) -> Json:
        table = self.table
        facts = {"Size": counted(len(table.frame), "row"), "Columns": ", ".join(table.names)}
        own = {"facts": _stated(facts), "python": 'pandas.read_csv("{}")'}
        return super().listing() | own | {"has_objects": self.has_objects}


def _stated(facts: Mapping[str, str | None]) -> list[tuple[str, str]]:
    return [(label, text) for label, text in facts.items() if text]


def items_of(unnamed: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Item]:
    """The items that the arguments of `serve` give, by their slugs."""
    items: dict[str, Item] = {}
    given = [(str(number), value, False) for number, value in enumerate(unnamed)]
    for outer, value, is_named in [*given, *((n, value, True) for n, value in named.items())]:
        for name, title, make, content in _sorted_out(outer, value):
            if any(item.name == name for item in items.values()):
                raise ValueError(f"two things would be served as {name!r}; rename one")
            # All other characters would have to be quoted in a URL, which clients do differently.
            slug = re.sub(r"[^A-Za-z0-9_-]", "_", name[:_LONGEST_SLUG]) or "_"
            while slug in items:
                slug += "_"
            items[slug] = make(name, slug, "" if is_named else title, content)
    has_labels = sum(item.kind == "labels" for item in items.values()) == 1
    for item in items.values():
        if isinstance(item, TableItem) and has_labels and "label" in item.table.names:
            item.has_objects = True
    return items


def _sorted_out(name: str, value: Any) -> Iterator[tuple[str, str, Any, Any]]:
    """The name, the title, the class and the content of each item that one argument gives."""
    is_path = isinstance(value, str | os.PathLike)
    if is_path and not is_table_path(value) and is_group(value, None):
        value = open_group(value)
    if isinstance(value, Group):
        yield name, stem(value._source.name), GroupItem, value
        return
    if isinstance(value, LiveMovie):
        yield name, "", LiveItem, value
        return
    if isinstance(value, Mapping):
        raise TypeError(f"{name} is a mapping; to serve each of its values, pass it with **")
    found = sort_out([(name, value)])
    for _, table in found.tables:
        yield name, stem(value) if is_path else "", TableItem, table
    for number, (own, array) in enumerate(found.arrays):
        title = "" if number or name_of(array) in ("image", "labels") else name_of(array)
        # After an OME-Zarr image come the labels that it holds.
        yield f"{name}/{own}" if number else name, title, ArrayItem, array
