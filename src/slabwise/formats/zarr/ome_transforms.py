"""The coordinate systems and transformations of OME-Zarr 0.6, as a spacing or an affine."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.metadata.record import Json
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import affine_of, placed
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.metadata.units import millimetres_in

Matrix = NDArray[np.float64]
"""Homogeneous, from an array's indices to a coordinate system."""


class Placement(NamedTuple):
    axes: list[Json]
    """Those of the coordinate system."""
    matrix: Matrix
    names: list[Any]
    """Of the array's own axes, which a later turn does not change."""


class _Unapplied(Exception):
    """Its text describes a transformation that we cannot apply."""


def _name(end: Any) -> Any:
    """Drafts of the version named a transformation's input and output by plain text."""
    return end.get("name") if isinstance(end, dict) else end


def _stays_here(step: Json) -> bool:
    """One with a path at either end concerns another image, such as this one's labels."""
    return not any(
        isinstance(step[end], dict) and step[end].get("path") for end in ("input", "output")
    )


def _matrix(step: Json, rank: int) -> Matrix:
    kind, matrix = step["type"], np.eye(rank + 1)
    said = f"the {kind} transformation" + (f" {step['name']!r}" if step.get("name") else "")
    if kind == "sequence":
        for inner in step["transformations"]:
            matrix = _matrix(inner, rank) @ matrix
    elif kind in ("scale", "translation", "affine", "rotation"):
        if kind not in step:
            raise _Unapplied(f"{said}, whose numbers are in the array {step['path']!r}")
        values = np.array(step[kind], float)
        if not np.isfinite(values).all() or (values.ndim == 1 and len(values) != rank):
            raise ValueError(f"the {kind} {step[kind]} does not fit {rank} axes")
        if kind == "scale":
            matrix[:rank, :rank] = np.diag(np.where(values, values, 1))
        elif kind == "translation":
            matrix[:rank, rank] = values
        elif values.shape == (rank, rank + (1 if kind == "affine" else 0)):
            matrix[:rank, : values.shape[1]] = values
        else:
            raise _Unapplied(f"{said}, which changes the number of axes")
    elif kind != "identity":
        raise _Unapplied(said)
    return matrix


def _space(axes: list[Json]) -> list[int]:
    return [i for i, axis in enumerate(axes) if axis.get("type") == "space"]


def _followed(start: Matrix, steps: list[Json], systems: Json) -> Placement:
    axes = systems[_name(steps[-1]["output"])]
    matrix = _matrix({"type": "sequence", "transformations": steps}, len(start) - 1) @ start
    linear, space = matrix[:-1, :-1].copy(), _space(axes)
    if np.linalg.matrix_rank(linear) == len(linear) == len(axes):
        np.fill_diagonal(linear, 0)
        if len(space) in (2, 3):
            linear[np.ix_(space, space)] = 0
        if not linear.any():
            return Placement(axes, matrix, [axis.get("name") for axis in axes])
    raise _Unapplied(f"the {steps[-1]['type']} transformation, which does not keep space apart")


def placement(path: str, dataset: Json, multiscale: Json, rank: int) -> Placement | None:
    """Follows a level's own transformation, and then the image's, if that has exactly one."""
    systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    steps, found = dataset["coordinateTransformations"], None
    try:
        found = _followed(np.eye(rank + 1), steps, systems)
        further = list(filter(_stays_here, multiscale.get("coordinateTransformations") or ()))
        own = _name(steps[-1]["output"])
        leads_on = len(further) == 1 and _name(further[0]["input"]) == own
        if leads_on and _name(further[0]["output"]) in systems:
            return _followed(found.matrix, further, systems)._replace(names=found.names)
        if further:
            ends = (f"{step['type']} to {_name(step['output'])!r}" for step in further)
            raise _Unapplied(f"the transformations beyond {own!r}: {', '.join(ends)}")
    except _Unapplied as error:
        remedy = ".with_meta(affine=) places it" if found else "give axes=, spacing= and units="
        warn(
            f"slabwise does not apply what {path} states: {error}; {remedy}", unless_given="spacing"
        )
    return found


def steps_and_origin(matrix: Matrix) -> tuple[list[float], list[float]]:
    linear = matrix[:-1, :-1]
    steps = np.linalg.norm(linear, axis=0) if is_turned(matrix) else np.diag(linear)
    return steps.tolist(), matrix[:-1, -1].tolist()


def is_turned(matrix: Matrix) -> bool:
    return bool(np.count_nonzero(matrix[:-1, :-1]) > np.count_nonzero(np.diag(matrix)[:-1]))


def with_affine(meta: Meta, found: Placement) -> Meta:
    """The world's x, y and z are the axes of those names, or else the last, the next and so on."""
    space = _space(found.axes)
    names = [str(found.axes[i].get("name")).lower() for i in space]
    letters = "xyz"[: len(space)]
    world = [space[names.index(n)] for n in letters] if set(names) == set(letters) else space[::-1]
    sizes = [millimetres_in(found.axes[i].get("unit")) or 1 for i in world]
    rows = found.matrix[world] * np.array(sizes)[:, None]
    return placed(meta, affine_of([rows[:, i] for i in space], rows[:, -1]))


def stated(multiscale: Json) -> Json:
    """A multiscale of version 0.5, as version 0.6 states it."""
    system, own = "physical", dict(multiscale)
    own["coordinateSystems"] = [{"name": system, "axes": own.pop("axes")}]
    own["datasets"] = [
        {
            "path": dataset["path"],
            "coordinateTransformations": [
                {
                    "type": "sequence",
                    "input": {"path": dataset["path"]},
                    "output": {"name": system},
                    "transformations": dataset["coordinateTransformations"],
                }
            ],
        }
        for dataset in own["datasets"]
    ]
    return own
