"""The public `reorient`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from slabwise.array.core import Array
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import to_expression
from slabwise.geometry.metadata.anatomy import nearest_columns
from slabwise.geometry.metadata.placing import placed
from slabwise.geometry.metadata.space import STATED, Meta

_DIRECTIONS = {"R": (0, 1), "L": (0, -1), "A": (1, 1), "P": (1, -1), "S": (2, 1), "I": (2, -1)}


@explaining_keywords
def reorient(a: Any, to: str = "RAS") -> Array:
    """Flips and transposes the spatial axes, so that they point as nearly as can be towards `to`.

    Its letters are the directions of the first, second and third axis: right or left, anterior or
    posterior, superior or inferior. No value is interpolated, and each keeps its place in space.

    >>> import numpy as np, slabwise as sw
    >>> lps = sw.asarray(np.arange(8).reshape(2, 2, 2)).with_meta(affine=np.diag([-1, -1, 1, 1]))
    >>> sw.reorient(lps)[..., 0].compute()
    array([[6, 4],
           [2, 0]])
    """
    array = to_expression(a)
    wanted = [_DIRECTIONS.get(letter, (-1, 0)) for letter in str(to).upper()]
    if sorted(world for world, _ in wanted) != [0, 1, 2]:
        raise ValueError(f"to must have one each of R or L, A or P, and S or I, not {to!r}")
    spatial, affine = list(array.meta.affine_axes), array.meta.affine
    if affine is None or len(spatial) != 3:
        raise ValueError(
            "reorienting needs three spatial axes and an affine; use .with_meta(affine=...)"
        )
    nearest, order, flipped = nearest_columns(affine), list(range(array.ndim)), []
    for place, (world, sign) in zip(spatial, wanted):
        order[place] = spatial[nearest[world]]
        if sign * affine[world, nearest[world]] < 0:
            flipped.append(place)
    result = rearranging.flip(rearranging.transpose(array, order), tuple(flipped))
    meta = result.meta
    for axis in (axis for axis in flipped if result.shape[axis] == 1):
        # Flipping a single slice changes no value, and so would not turn its direction either.
        meta = meta.resampled(axis, -1, 0)
    return Array(replace(result, meta=_renamed(meta, [world for world, _ in wanted])))


def _renamed(meta: Meta, worlds: list[int]) -> Meta:
    """Names the spatial axes for their new order, since writers transpose arrays by name."""
    spatial, axes, affine = list(meta.affine_axes), list(meta.axes), meta.affine
    assert affine is not None
    has_names = {axes[i].usual_name for i in spatial} == set("xyz")
    for i, name in zip(spatial, "zyx" if worlds == [2, 1, 0] else "xyz"):
        name_now = name if has_names else axes[i].name
        axes[i] = replace(axes[i], name=name_now, spacing=abs(axes[i].spacing), authority=STATED)
    return placed(replace(meta, axes=tuple(axes)), affine)
