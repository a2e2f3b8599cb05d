"""Samples a patch once, straight from its subject."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from slabwise.geometry.interpolation.folding import folding
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Shape, box_of, whole
from slabwise.graph.node import Values
from slabwise.image.transform.places import Affine
from slabwise.kernels.cpu.interpolation.sampling import Rows, Sampler
from slabwise.kernels.cpu.lanes import LANES
from slabwise.runtime.buffers import allocate
from slabwise.training.augmenting.placing import Placement
from slabwise.training.images import Image, Pad

_SLACK = 1e-6


class Warp:
    """The places of a patch's voxels, margin included, which all of a subject's images share."""

    def __init__(self, placement: Placement, size: Shape, margin: Shape) -> None:
        self._size = tuple(n + 2 * more for n, more in zip(size, margin))
        self._only_mirrors, matrix = placement.only_mirrors, placement.matrix[:-1].copy()
        matrix[:, -1] -= matrix[:, :-1] @ margin
        corners = [(*own, 1) for own in itertools.product(*((0, n - 1) for n in self._size))]
        places: Floats = matrix @ np.transpose(corners)
        self._signs, everything = np.sign(np.diag(matrix)).astype(int).tolist(), whole(self._size)
        self._rows = Rows(np.empty(0), None)
        if not self._only_mirrors:
            self._rows = Affine(matrix).rows(everything, box_of(everything), [])
        if placement.displacements is not None:
            starts, steps, positions = self._rows
            assert steps is not None
            assert positions is not None
            room = allocate((placement.displacements.size + LANES,), np.dtype(float))
            places = room[:-LANES].reshape(placement.displacements.shape)
            np.add(placement.displacements, starts[..., None], out=places)
            places += np.outer(steps, positions).reshape(len(steps), *[1] * (len(size) - 1), -1)
            self._rows = Rows(places, None)
        flat = places.reshape(len(size), -1)
        self._lows, self._highs = flat.min(axis=1), flat.max(axis=1)

    def patch(self, image: Image, pad: Pad, dtype: np.dtype[Any]) -> Values:
        """Channel first. Labels and masks take the nearest voxel, and others are interpolated."""
        out = allocate((image.channels, *self._size), dtype)
        if self._only_mirrors:
            corner = tuple(self._lows.astype(int).tolist())
            image.cut(corner, out[(slice(None), *(slice(None, None, s) for s in self._signs))], pad)
            return out
        firsts = np.floor(self._lows - _SLACK).astype(int)
        stops, is_constant = (
            np.floor(self._highs + _SLACK).astype(int) + 2,
            not isinstance(pad, str),
        )
        if is_constant:
            firsts = np.clip(firsts, 0, np.maximum(np.subtract(image.shape, 2), 0))
            stops = np.clip(stops, np.minimum(firsts + 2, image.shape), image.shape)
        block = image.block(tuple(map(slice, firsts.tolist(), stops.tolist())), pad)
        lead, order = block.ndim - len(self._size), 0 if image.is_discrete else 1
        # A single plane is its own next neighbour.
        block = np.broadcast_to(
            block, block.shape[:lead] + tuple(np.maximum(block.shape[lead:], 2))
        )
        axes = [(*folding(n, order, "constant", 0, 0), at) for n, at in zip(image.shape, firsts)]
        if not is_constant:
            axes = [(*own[:2], -np.inf, np.inf, -np.inf, np.inf, own[-1]) for own in axes]
        if order:
            block, constant = block.astype("f4") if block.dtype == "f2" else block, np.dtype(float)
        else:
            block, constant = block.astype(dtype, copy=False), dtype
        value = np.array(pad if is_constant else 0, constant)
        value = value if order else value.view(f"u{value.itemsize}")
        sampler = Sampler(block, np.array(axes, float), order, value, "gather")
        sampler.sample(self._rows, (), out.reshape(*block.shape[:lead], *self._size))
        return out
