"""Sorts what a user wants to see into arrays and tables of points, and names them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.following import LiveMovie
from slabwise.array.groups.group import Group
from slabwise.array.wrapping import from_reader, to_expression
from slabwise.formats.kinds import BDV, is_image_path
from slabwise.formats.paths import InStore, find, open_path
from slabwise.formats.wrapped import library_of
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.documents import read_entry
from slabwise.formats.zarr.writing import labels
from slabwise.graph.nodes.sources import readers_of
from slabwise.storage.files import File
from slabwise.storage.locations import as_text
from slabwise.storage.stores import join

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xml")
_NAPARI_KEYWORDS = (
    *("axes", "spacing", "key", "level", "name", "title", "colormap", "contrast_limits"),
    *("scale", "translate", "channel_axis", "opacity", "blending", "gamma", "rgb", "ndisplay"),
)


class Inputs(NamedTuple):
    """The arrays and the tables of points to show, each with the name for its layer."""

    arrays: list[tuple[str, Expression]]
    tables: list[tuple[str, Any]]
    live: dict[int, LiveMovie]
    """The arrays that grow, by their place among `arrays`."""


def is_table_path(value: Any) -> bool:
    if not (
        isinstance(value, str | os.PathLike) and as_text(value).lower().endswith(TABLE_SUFFIXES)
    ):
        return False
    is_xml = as_text(value).lower().endswith(".xml") and os.path.isfile(value)
    return not (is_xml and BDV.load().is_mine(File(as_text(value))))


def setting_among(keywords: Mapping[str, Any]) -> str | None:
    """A keyword that the user must have meant as a setting, and not as a name for an array."""
    for name, value in keywords.items():
        is_data = isinstance(value, Group) or is_image_path(value)
        if name in _NAPARI_KEYWORDS and not is_data and np.ndim(value) < 2:
            return name
    return None


def sort_out(items: Iterable[tuple[str | None, Any]]) -> Inputs:
    found = Inputs([], [], {})
    for name, value in items:
        if isinstance(value, LiveMovie):
            found.live[len(found.arrays)], value = value, value.array
        if is_table_path(value):
            found.tables.append((name or stem(value), value))
        elif library_of(value) == "pandas" and hasattr(value, "columns"):
            found.tables.append((name or "points", value))
        else:
            is_path = isinstance(value, str | os.PathLike) or (
                isinstance(value, list | tuple)
                and value
                and isinstance(value[0], str | os.PathLike)
            )
            array = from_reader(*open_path(value, None, 0)) if is_path else to_expression(value)
            if name == "labels" and array.dtype.kind in "biu":
                array = replace(array, meta=replace(array.meta, kind="labels"))
            found.arrays.append((name or name_of(array), array))
            found.arrays.extend(stored_labels(array) if is_path else ())
    return found


def stem(path: Any) -> str:
    name = re.split(r"[/\\]", as_text(path).partition("?")[0].rstrip("/\\"))[-1]
    return name.removesuffix(".gz").rpartition(".")[0].removesuffix(".ome") or name


def name_of(array: Expression) -> str:
    request = next((r.request for r in readers_of([array.node]) if r.request), None)
    if array.meta.kind == "labels" and array.node.inputs:
        return "labels"
    return "image" if request is None else str(request.key or stem(request.sources[0]))


def stored_labels(array: Expression) -> Iterator[tuple[str, Expression]]:
    """The label images that an opened OME-Zarr image holds."""
    reader = readers_of([array.node])[0]
    request = reader.request
    if not reader.format.startswith("Zarr") or not isinstance(request.source, str):
        return
    place = find(request.source, request.key, request.options)
    if isinstance(place, InStore):
        group = read_entry(place.store, join(place.key, labels.FOLDER))
        for name in ome.member_names(group) if group else ():
            key = join(join(request.key or "", labels.FOLDER), name)
            yield name, from_reader(*open_path(request.source, key, 0, request.options))
