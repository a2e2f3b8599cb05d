"""`slabwise select`: saves a part of an array, or of every array in a group."""

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import slabwise as sw
from slabwise.array.routines.index_items import warn_if_mask_like
from slabwise.array.routines.names import positions_of
from slabwise.cli import parameters as p
from slabwise.cli.saving import saving_command
from slabwise.geometry.messages.warning import warn
from slabwise.storage.text import decoded

_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::(-?\d+)?)?")
_LIST_SUFFIXES = (".txt", ".list", ".csv", ".tsv", ".samples")
_NUMBERS = re.compile(r"-?\d+(,-?\d+)*,?")


@saving_command
def select(
    data: sw.Array | sw.Group,
    open_key: Callable[[str], sw.Array],
    *,
    take: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS=WHAT",
            help="An axis by name or number, and what to keep: 5, 0,4,7, 10:20, a .npy file, "
            "or the key of an array in the source, which holds a mask or indices. In a group also "
            "names, such as HG00096,HG00097, or a .txt file with one on each line. Repeat it.",
        ),
    ] = None,
    region: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONTIG:FIRST-LAST",
            help="In a VCF Zarr, keep the variants that overlap it. Repeat it for more. "
            "--take then selects among those.",
        ),
    ] = None,
    samples: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="The samples to keep, such as HG00096,HG00097, or a file with one on each line.",
        ),
    ] = None,
    as_labels: p.AsLabels = False,
) -> sw.Array | sw.Group:
    """Save a part of an array, or of every array in a group.

    Example: slabwise select cohort.zarr subset.zarr --take variants=passed --take samples=0:100
    """
    wanted: dict[Any, Any] = {}
    if not take and not region and samples is None:
        raise ValueError("say what to keep, with --take, --region or --samples")
    if region or samples is not None:
        if not isinstance(data, sw.Group):
            raise ValueError("--region and --samples are for a whole VCF Zarr, and not one array")
        data = data.region(region) if region else data
        wanted |= {} if samples is None else {"samples": _sample_names(samples)}
    for text in take or ():
        name, separator, what = text.partition("=")
        if not (separator and name and what):
            raise ValueError(f"--take needs AXIS=WHAT, such as samples=0:100, not {text!r}")
        axis = name.strip() if isinstance(data, sw.Group) else _axis_number(data, name)
        if axis in wanted:
            raise ValueError(f"--take names the axis {name!r} twice")
        wanted[axis] = _numeric_names(what, data, axis) or _selection(what.strip(), open_key, data)
    if isinstance(data, sw.Group):
        if as_labels:
            raise ValueError("--as-labels is for one array, and the source is a group; give --key")
        # Other programs expect a group to keep its dimensions, even of length 1.
        group = data.isel({k: [v] if isinstance(v, int) else v for k, v in wanted.items()})
        if region and not data.sizes.get("variants"):
            warn("no variant overlaps the region")
        else:
            _warn_if_empty([group.sizes.get(name) for name in wanted])
        return group
    for axis, item in wanted.items():
        if getattr(item, "ndim", 0) == 1 and item.dtype.kind in "iu":
            warn_if_mask_like(np.asarray(item), data.shape[axis], f"axis {axis}")
    array = data.oindex[tuple(wanted.get(axis, slice(None)) for axis in range(data.ndim))]
    _warn_if_empty(array.shape)
    return array


def _warn_if_empty(lengths: Any) -> None:
    if 0 in lengths:
        warn("nothing is selected; a range such as 10:20 counts positions from 0")


def _axis_number(array: sw.Array, name: str) -> int:
    return array._expression.axis_number(p.parse_axis(name))


def _numeric_names(what: str, data: sw.Array | sw.Group, axis: Any) -> list[str] | None:
    """Numbers are positions, but contig 2 and sample 007 are names, where there are such."""
    names = what.replace(",", " ").split()
    if not (isinstance(data, sw.Group) and _NUMBERS.fullmatch(",".join(names))):
        return None
    padded = [name for name in names if re.fullmatch(r"0\d+", name)]
    try:
        places = positions_of(padded[:1] or names, axis, data._names_along(axis))
    except (LookupError, ValueError):
        return None
    if padded or axis == "contigs":
        return names
    if places != list(map(int, names)):
        warn(
            f"{axis}={what} is taken as positions, though other {axis} have those names; to "
            "choose by name, list them in a .txt file"
        )
    return None


def _selection(what: str, open_key: Callable[[str], sw.Array], data: sw.Array | sw.Group) -> Any:
    compact = what.replace(" ", "")
    if match := _SLICE.fullmatch(compact):
        return slice(*(part and int(part) for part in match.groups()))
    if _NUMBERS.fullmatch(compact):
        return [int(part) for part in compact.split(",") if part] if "," in what else int(compact)
    if what.lower().endswith(".npy"):
        return np.load(what, mmap_mode="r")
    if isinstance(data, sw.Group) and what in data:
        return data[what]
    try:
        return open_key(what)
    except (KeyError, ValueError):
        if not isinstance(data, sw.Group):
            raise
    if what.lower().endswith(".txt"):
        return _lines_of(what)
    return [name.strip() for name in what.split(",") if name.strip()]


def _sample_names(given: str) -> list[str]:
    is_file = os.path.isfile(given) or given.lower().endswith(_LIST_SUFFIXES)
    names = _lines_of(given) if is_file else [name.strip() for name in given.split(",")]
    if not any(names):
        raise ValueError(f"--samples {given} names no sample")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"--samples names {repeated[0]!r} more than once")
    return [name for name in names if name]


def _lines_of(path: str) -> list[str]:
    text = decoded(Path(path).read_bytes(), path)
    return [line.strip() for line in text.splitlines() if line.strip()]
