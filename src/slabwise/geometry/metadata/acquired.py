"""Which voxels of a deskewed array were acquired, and how a saved array remembers that.

In a file it is an attribute in the axes' own units, so that it holds for each level of a pyramid.
"""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace

import numpy as np

from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.metadata.space import ALONE, Meta

KEY = "slabwise_acquired"


def slabs_of(meta: Meta) -> Floats:
    """Voxel `v` was acquired if `row @ (*v, 1)` is between 0 and 1 for each row."""
    axes = [i for i, axis in enumerate(meta.axes) if axis.acquired]
    if len(axes) != 2 and not (len(axes) == 1 and meta.axes[axes[0]].acquired[-1] == ALONE):
        return np.empty((0, len(meta.axes) + 1))
    starts, steps = np.transpose([meta.axes[i].acquired for i in axes])
    rows = np.zeros((len(starts), len(meta.axes) + 1))
    rows[:, axes], rows[:, -1] = steps, starts.sum(axis=1)
    return rows


def to_attrs(meta: Meta) -> Meta:
    """`meta` with an attribute that says which voxels were acquired, for saving.

    It refers to axes by name, since a format may reorder them. Unnamed ones count from the last.
    """
    if not len(slabs_of(meta)):
        return meta
    stored = [
        [
            axis.usual_name or i - len(meta.axes),
            [
                [at - axis.origin * step / axis.spacing, step / axis.spacing]
                for at, step in axis.acquired
            ],
        ]
        for i, axis in enumerate(meta.axes)
        if axis.acquired
    ]
    return replace(meta, attrs={**meta.attrs, KEY: json.dumps(stored)})


def from_attrs(meta: Meta) -> Meta:
    """Undoes `to_attrs`. An attribute that does not fit the axes is left among the attributes."""
    if KEY not in meta.attrs:
        return meta
    axes = list(meta.axes)
    with contextlib.suppress(TypeError, ValueError, IndexError):
        for name, pairs in json.loads(meta.attrs[KEY]):
            own = axes[number := meta.axis_number(name)]
            acquired = ((at + own.origin * step, step * own.spacing) for at, step in pairs)
            axes[number] = replace(own, acquired=tuple(acquired))
        attrs = {name: value for name, value in meta.attrs.items() if name != KEY}
        return replace(meta, axes=tuple(axes), attrs=attrs)
    return meta
