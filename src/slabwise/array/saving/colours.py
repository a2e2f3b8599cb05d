"""NIfTI packs a colour into one structured value, where other formats give it an axis."""

from __future__ import annotations

import operator
from dataclasses import replace

from slabwise.array.elementwise import apply
from slabwise.array.expression import Expression
from slabwise.array.routines.joining import stack
from slabwise.geometry.metadata.space import Axis


def with_colour_axis(array: Expression) -> Expression:
    """The fields R, G, B and perhaps A along a last axis. Any other array stays as it is."""
    fields = array.dtype.names
    if fields not in (tuple("RGB"), tuple("RGBA")) or array.meta.find("c") is not None:
        return array
    samples = stack([apply("colour", operator.getitem, [array, field]) for field in fields], -1)
    axes = (*array.meta.axes, Axis("c", is_colour=True))
    return Expression(samples.node, replace(array.meta, axes=axes, fill_value=None))
