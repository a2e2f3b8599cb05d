"""What a table's own columns say about its coordinates: their unit and their coordinate system."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from slabwise.geometry.metadata.units import UNKNOWN_UNIT, millimetres_in
from slabwise.tables.columns import ANATOMICAL, length_unit, plain_name

UNIT = "unit"
"""A column that repeats the unit in each row. Imaris and `slabwise measure` write one."""
CENTROID_UNIT = "centroid_unit"
COORDINATE_SYSTEM = "coordinate_system"
"""The name of a column, and of an entry in a DataFrame's attrs: "RAS" or "LPS"."""


def units_in_a_column(
    names: Sequence[Any], first_row: Sequence[Any], roles: Mapping[str, int]
) -> dict[str, str]:
    """Each coordinate's unit, if a column states it.

    Its cell holds one unit for all, or one for each in the order of their columns: "um, nm, nm".
    """
    coordinates = sorted(roles.keys() - {"frame"}, key=roles.__getitem__)
    known = {UNIT, f"{UNIT}s"}
    if plain_name(names[roles["x"]]).startswith("centroid"):
        known.add(plain_name(CENTROID_UNIT))
    for name, cell in zip(names, first_row):
        if plain_name(name) in known:
            units = [length_unit(text) or "" for text in str(cell).split(",")]
            units = units * len(coordinates) if len(units) == 1 else units
            if all(unit == UNKNOWN_UNIT or millimetres_in(unit) for unit in units):
                return dict(zip(coordinates, units))
    return {}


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
