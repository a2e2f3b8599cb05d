"""Converts between our axes and the scale, offset, names and units of a napari layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from slabwise.array.expression import Expression
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.geometry.metadata.units import symbol, unit_name


def placement(axes: Sequence[Axis]) -> dict[str, Any]:
    return {
        "scale": [axis.spacing for axis in axes],
        "translate": [axis.origin for axis in axes],
        "axis_labels": [axis.name or str(i) for i, axis in enumerate(axes, -len(axes))],
        "units": [unit_name(axis.unit) if symbol(axis.unit) else None for axis in axes],
    }


def placed_as(array: Expression, state: Mapping[str, Any]) -> Expression:
    """Gives an array whose axes have no names the placement in a layer's `state`."""
    if array.meta.names:
        return array
    labels = [str(label) for label in state["axis_labels"]]
    names = [name if name.isalpha() and labels.count(name) == 1 else None for name in labels]
    units = [unit_name(str(unit)) if symbol(str(unit)) else None for unit in state["units"]]
    steps = zip(names, map(float, state["scale"]), map(float, state["translate"]), units)
    return replace(array, meta=Meta(tuple(Axis(*step, authority=STATED) for step in steps)))
