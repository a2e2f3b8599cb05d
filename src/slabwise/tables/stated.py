"""What a table's own columns say about its coordinates: their unit and their coordinate system."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from slabwise.geometry.metadata.units import UNKNOWN_UNIT, millimetres_in
from slabwise.tables.columns import ANATOMICAL, candidates, length_unit, plain_name

UNIT = "unit"
"""A column that repeats the unit in each row. Imaris and `slabwise measure` write one."""
CENTROID_UNIT = "centroid_unit"
COORDINATE_SYSTEM = "coordinate_system"
"""The name of a column, and of an entry in a DataFrame's attrs: "RAS" or "LPS"."""
_NUMBERED_CENTROID = re.compile(r"centroid(?:weighted)?(\d)")


def units_in_a_column(
    names: Sequence[Any], first_row: Sequence[Any], roles: Mapping[str, int]
) -> dict[str, str]:
    """Each coordinate's unit, if a column states it.

    Its cell holds one unit for all, or one for each in the order of their columns: "um, nm, nm".
    """
    coordinates = {role: place for role, place in roles.items() if role != "frame"}
    for name, cell in zip(names, first_row):
        if plain_name(name) not in (UNIT, f"{UNIT}s", plain_name(CENTROID_UNIT)):
            continue
        units = [length_unit(text) for text in str(cell).split(",")]
        if not all(unit in (None, UNKNOWN_UNIT) or millimetres_in(unit) for unit in units):
            continue
        by_place = _units_by_place(names, name, units, sorted(coordinates.values()))
        found = {role: unit for role, place in coordinates.items() if (unit := by_place.get(place))}
        if found:
            return found
    return {}


def _units_by_place(
    names: Sequence[Any], unit_column: Any, units: list[str | None], chosen: list[int]
) -> dict[int, str | None]:
    """The unit of each column that `unit_column` describes, by that column's position.

    The coordinates are at `chosen`. The user may have chosen others than those it was written for.
    """
    plain = list(map(plain_name, names))
    matches = {place: _NUMBERED_CENTROID.match(name) for place, name in enumerate(plain)}
    centroids = {place: int(match[1]) for place, match in matches.items() if match}
    usual = sorted(own[0] for role, own in candidates(names).items() if role != "frame")
    if plain_name(unit_column) == plain_name(CENTROID_UNIT):
        if centroids and len(units) > 1:
            return {place: units[axis] for place, axis in centroids.items() if axis < len(units)}
        chosen = [place for place in chosen if plain[place].startswith("centroid")]
    elif not centroids.keys() & usual:
        # `slabwise measure` wrote this column for the points, and not for the centroids.
        chosen = [place for place in chosen if place not in centroids]
    if len(units) == 1:
        return dict.fromkeys(chosen, units[0])
    places = next((own for own in (chosen, usual) if len(own) == len(units)), [])
    return dict(zip(places, units))


def coordinate_system_in(
    names: Sequence[Any], first_row: Sequence[Any], roles: Mapping[str, int]
) -> str | None:
    """Returns "RAS" or "LPS" if the table states it, and otherwise None.

    A column may state it, or the coordinates may be named l, p and s, as 3D Slicer exports them.
    """
    letters = "".join(str(names[roles[role]]) for role in "xyz" if role in roles)
    cells = (c for n, c in zip(names, first_row) if plain_name(n) == plain_name(COORDINATE_SYSTEM))
    texts = (str(text).strip().upper() for text in (letters, *cells))
    return next((text for text in texts if text in ANATOMICAL), None)
