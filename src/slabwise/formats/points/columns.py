"""Tells which of a table's columns are the coordinates, and in what unit."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from slabwise.geometry.units import millimetres_in, unit_name

ROLES = ("z", "y", "x", "frame")
_COORDINATES = (
    ("{}", "position{}", "{}position", "pos{}", "{}pos", "{}coordinate", "{}coord", "location{}"),
    ("centroid{}", "{}centroid", "center{}", "{}center", "centre{}", "locationcenter{}"),
    ("{}m",),
)
"""In order of preference. ImageJ's X is the centroid, and its XM the centre of mass."""
_FRAMES = (("frame",), ("framenumber", "frameindex", "timepoint"), ("t",))
_NUMBERED = ("axis", "centroid", "centroidweighted", "weightedcentroid")
_WITH_UNIT = re.compile(
    r"(.+?)(?:\s*[(\[]\s*([^()\[\]]*?)\s*[)\]]|[ _/]+(nm|[uµμ]m|microns?|mm|px|pixels?))", re.I
)


def _split(name: Any) -> tuple[str, str | None]:
    """A name without case and separators, and the unit that it states."""
    text, unit = str(name).strip(), None
    if match := _WITH_UNIT.fullmatch(text):
        stated = match[2] if match[3] is None else match[3]
        if not length_unit(stated) or millimetres_in(length_unit(stated)):
            text, unit = match[1], length_unit(stated)
    return plain_name(text), unit


def unit_of(name: Any) -> str | None:
    return _split(name)[1]


def length_unit(text: Any) -> str | None:
    """None for pixels."""
    text = str(text).strip().strip("()[]").strip()
    return (
        None
        if text.lower() in ("voxel", "voxels", "pix")
        else unit_name(text.lower() if text.isupper() and text.isascii() else text)
    )


def plain_name(name: Any) -> str:
    return re.sub(r"[\s_.\-]+", "", str(name)).casefold()


def column_named(names: Sequence[Any], wanted: Any, table: str) -> int:
    """The place of a column, by its exact name or else whatever its case and spaces."""
    for matches in (
        lambda name: name == wanted,
        lambda name: plain_name(name) == plain_name(wanted),
    ):
        if len(found := [i for i, name in enumerate(names) if matches(name)]) == 1:
            return found[0]
    problem = "several columns like" if found else "no column"
    raise KeyError(f"{table} has {problem} {wanted!r}; its columns are {listed(names)}")


def listed(names: Sequence[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names[:50]) + " and more" * (len(names) > 50)


def candidates(names: Sequence[Any], axes: Sequence[Any] = ()) -> dict[str, list[int]]:
    """For each role, the places of the columns that have the best name for it.

    Numbered centroids count the `axes` of the array that was measured.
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
            own = tuple(axis for axis in axes if axis in ("z", "y", "x"))
            roles = own if stem != "axis" and len(own) == rank else roles
            return found | {
                r: [i for i, n in enumerate(plain) if n == f"{stem}{k}"]
                for k, r in enumerate(roles)
            }
    return found


def roles_in(
    names: Sequence[Any], chosen: Mapping[str, Any] | None, table: str, axes: Sequence[Any] = ()
) -> dict[str, int]:
    """The place of each role that the table has. `chosen` overrides, and None there drops one."""
    found = candidates(names, axes)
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
                f"choose with columns={{{role!r}: {str(names[places[0]])!r}}}"
            )
    if not {"y", "x"} <= found.keys():
        raise ValueError(
            f"{table} has no columns for y and x among {listed(names)}; name them with "
            "columns={'y': ..., 'x': ...}"
        )
    return {role: found[role][0] for role in ROLES if role in found}


def units_in(names: Sequence[Any], roles: Mapping[str, int]) -> dict[str, str]:
    units = {role: _split(names[place])[1] for role, place in roles.items() if role != "frame"}
    return {role: unit for role, unit in units.items() if unit}
