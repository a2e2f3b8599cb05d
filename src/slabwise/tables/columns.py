"""Tells which of a table's columns are the coordinates, and in what unit."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.axis_names import SPACE, usual_name
from slabwise.geometry.metadata.units import millimetres_in, unit_name

ROLES = ("z", "y", "x", "frame")
_COORDINATES = (
    ("{}", "position{}", "{}position", "pos{}", "{}pos", "{}coordinate", "{}coord", "location{}"),
    ("centroid{}", "{}centroid", "center{}", "{}center", "centre{}", "locationcenter{}"),
    ("{}m",),
)
"""Patterns for a coordinate's name, the best first.

ImageJ's X is the centroid, and is preferred to its XM, the centre of mass.
"""
_FRAMES = (("frame",), ("framenumber", "frameindex", "timepoint"), ("t",))
_NUMBERED = ("axis", "centroid", "centroidweighted", "weightedcentroid")
_ILASTIK = ("centeroftheobject", "objectcenter", "regioncenter")
"""ilastik numbers these columns from x, whatever the order of the image's axes."""
ANATOMICAL = ("RAS", "LPS")
_WITH_UNIT = re.compile(
    r"(.+?)(?:\s*[(\[]\s*([^()\[\]]*?)\s*[)\]]|[ _/]+(nm|[uµμ]m|microns?|mm|px|pixels?))", re.I
)


def _split(name: Any) -> tuple[str, str | None]:
    """Splits a column's name into its plain form and its unit: "X (um)" is "x" in micrometres."""
    text, unit = str(name).strip(), None
    if match := _WITH_UNIT.fullmatch(text):
        stated = match[2] if match[3] is None else match[3]
        if not length_unit(stated) or millimetres_in(length_unit(stated)):
            text, unit = match[1], length_unit(stated)
    return plain_name(text), unit


def unit_of(name: Any) -> str | None:
    return _split(name)[1]


def length_unit(text: Any) -> str | None:
    """The unit that `text` names, or None if it means pixels."""
    text = str(text).strip().strip("()[]").strip()
    if text.lower() in ("voxel", "voxels", "pix"):
        return None
    # A header may be all in capitals. The angstrom's symbol is a capital in any header.
    return unit_name(text.lower() if text.isupper() and text not in "Å\u212b" else text)


def plain_name(name: Any) -> str:
    return re.sub(r"[\s_.\-]+", "", str(name)).casefold()


def column_named(names: Sequence[Any], wanted: Any, table: str) -> int:
    """The position of a column, found by its exact name, or else ignoring case and separators."""
    for matches in (
        lambda name: name == wanted,
        lambda name: plain_name(name) == plain_name(wanted),
    ):
        if len(found := [i for i, name in enumerate(names) if matches(name)]) == 1:
            return found[0]
    problem = "several columns like" if found else "no column"
    raise KeyError(f"{table} has {problem} {wanted!r}; its columns are {listed(names)}")


def column_for_axis(names: Sequence[Any], axis: str | None) -> Any:
    """The column that holds positions along `axis`, such as "frame" for "t", or None."""
    usual = usual_name(axis)
    if usual in ("t", *SPACE):
        role = "frame" if usual == "t" else usual
        return role if role in names else None
    return axis if axis in names else next((n for n in names if usual_name(str(n)) == usual), None)


def listed(names: Sequence[Any]) -> str:
    shown = ", ".join(repr(str(name)[:40]) for name in names[:50])
    return f"{shown} and more" if len(names) > 50 else shown


def unused_name(name: str, taken: Container[str]) -> str:
    """The name, or if that is taken or is a role, the first free one of name.1, name.2, ..."""
    choices = (f"{name}.{number}" if number else name for number in itertools.count())
    return next(choice for choice in choices if choice not in taken and choice not in ROLES)


def candidates(names: Sequence[Any], axes: Sequence[Any] = ()) -> dict[str, list[int]]:
    """For each of z, y, x and frame, the positions of the columns whose names fit it best.

    Names such as "centroid-0" count the spatial axes among `axes`, those of the measured array.
    """
    plain, found = [_split(name)[0] for name in names], {}
    for role in ROLES:
        for patterns in _FRAMES if role == "frame" else _COORDINATES:
            known = {pattern.format(role) for pattern in patterns}
            if places := [i for i, name in enumerate(plain) if name in known]:
                found[role] = places
                break
    for stem in _NUMBERED if "x" not in found else ():
        rank = next(n for n in range(6) if f"{stem}{n}" not in plain or n == 5)
        if 2 <= rank <= 4 and not (rank == 4 and "frame" in found):
            roles = ("frame", "z", "y", "x")[-rank:]
            usual = [usual_name(axis) for axis in axes]
            # An axis that has its own column was not measured as space.
            own = tuple(str(axis) for axis in usual if axis in SPACE and axis not in found)
            roles = own if stem != "axis" and len(own) == rank else roles
            if stem == "axis" and rank == 3 and len(own) == 2 and "t" in usual:
                roles = ("frame", "y", "x")
            return found | _places(plain, {r: f"{stem}{k}" for k, r in enumerate(roles)})
    return found


def _places(plain: Sequence[str], wanted: Mapping[str, str]) -> dict[str, list[int]]:
    places = {role: [i for i, n in enumerate(plain) if n == name] for role, name in wanted.items()}
    return {role: found for role, found in places.items() if found}


def makers_candidates(names: Sequence[Any]) -> dict[str, list[int]]:
    """As `candidates`, for the names that only ilastik or 3D Slicer give their coordinates."""
    plain = list(map(plain_name, names))
    for stem in _ILASTIK:
        found = _places(plain, {role: f"{stem}{k}" for k, role in enumerate("xyz")})
        if {"y", "x"} <= found.keys():
            return found | _places(plain, {"frame": "timestep"})
    for system in ANATOMICAL:
        if len(found := _places(plain, dict(zip("xyz", system.lower())))) == 3:
            return found
    return {}


def has_points(names: Sequence[Any]) -> bool:
    return {"y", "x"} <= {*candidates(names), *makers_candidates(names)}


def roles_in(
    names: Sequence[Any], chosen: Mapping[str, Any] | None, table: str, axes: Sequence[Any] = ()
) -> dict[str, int]:
    """The position of the column for each of z, y, x and frame that the table has.

    `chosen` holds the user's own choices. None there means that the table has no such column.
    """
    found = candidates(names, axes)
    if not {"y", "x"} & {*found, *(chosen or ())}:
        found = makers_candidates(names) | found
    for role, name in (chosen or {}).items():
        if role not in ROLES:
            raise ValueError(f"columns= takes the keys z, y, x and frame, not {role!r}")
        places = [] if name is None else [column_named(names, name, table)]
        found = {
            r: rest
            for r, p in found.items()
            if r != role and (rest := [i for i in p if i not in places])
        }
        found |= {role: places} if places else {}
    for role, places in found.items():
        if len(places) > 1:
            raise ValueError(
                f"{table} has several columns that could be {role}: "
                f"{listed([names[i] for i in places])}; "
                f"choose with {spelled('column', role, str(names[places[0]]))}"
            )
    if not {"y", "x"} <= found.keys():
        raise ValueError(
            f"{table} has no columns for y and x among {listed(names)}; name them with "
            f"{spelled('columns')}"
        )
    return {role: found[role][0] for role in ROLES if role in found}


def units_in(names: Sequence[Any], roles: Mapping[str, int]) -> dict[str, str]:
    units = {role: _split(names[place])[1] for role, place in roles.items() if role != "frame"}
    return {role: unit for role, unit in units.items() if unit}
