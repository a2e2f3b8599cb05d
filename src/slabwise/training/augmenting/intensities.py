"""Changes the intensities of one channel of a patch, in place and in nnU-Net's order."""

from __future__ import annotations

import numpy as np

from slabwise.geometry.interpolation.sampling import interpolation
from slabwise.geometry.interpolation.splines import Border, gaussian_kernel
from slabwise.geometry.regions import Shape, whole
from slabwise.graph.node import Run, Values
from slabwise.graph.nodes.sources import InMemory
from slabwise.image.transform.separable import Separable
from slabwise.kernels.cpu.filters import sliding
from slabwise.kernels.cpu.rescaling import Summary, rescale
from slabwise.runtime.buffers import allocate
from slabwise.training.augmenting.placing import Placement
from slabwise.training.augmenting.recipe import Augment

_TILE_SIZE = 2**17
_NOISE_AT_ONCE = 2**15
_ENDLESS = 2**62
"""The size of a job that repays compiling, as training does."""


def change_intensities(
    recipe: Augment, values: Values, placement: Placement, rng: np.random.Generator
) -> None:
    """`values` are contiguous floats. They are changed in place."""
    if spread := recipe._drawn("noise", rng):
        _add_noise(values.reshape(-1), spread, rng)
    if (sigmas := recipe._drawn("blur", rng, values.ndim)) is not None:
        sigmas[list(placement.apart)] = 0
        _blur(values, sigmas)
    known: Summary | None = None
    if (factor := recipe._drawn("brightness", rng)) is not None:
        known = rescale(values, factor=factor)
    if (factor := recipe._drawn("contrast", rng)) is not None:
        known = known or rescale(values)
        known = rescale(values, -known.mean, factor, known.mean, (known.low, known.high))
    if share := recipe._drawn("low_resolution", rng):
        known = None
        _lower_resolution(values, share, placement.still)
    for name in ("inverted_gamma", "gamma"):
        if power := recipe._drawn(name, rng):
            known = _gamma(values, known or rescale(values), power, name == "inverted_gamma")


def _add_noise(flat: Values, spread: float, rng: np.random.Generator) -> None:
    """By Box and Muller's method, which with NumPy's vector code is faster than its own."""
    for start in range(0, len(flat), _NOISE_AT_ONCE):
        part = flat[start : start + _NOISE_AT_ONCE]
        shares, turns = rng.random((2, -(-len(part) // 2)), np.float32)
        radii, angles = np.sqrt(-2 * np.log(1 - shares)) * spread, turns * (2 * np.pi)
        part += np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[: len(part)]


def _blur(values: Values, sigmas: Values) -> None:
    given, out = values, allocate(values.shape, values.dtype)
    for axis, sigma in enumerate(sigmas.tolist()):
        if int(4 * sigma + 0.5):
            radius, length = len(kernel := gaussian_kernel(sigma)) // 2, values.shape[axis]
            rows = Border(length, "reflect").fold(np.arange(-radius, length + radius))
            window = sliding.Window(len(kernel), kernel[radius:], 1.0)
            sliding.slide(window, given, axis, rows, 0, out, 8 * _TILE_SIZE)
            given, out = out, given
    if given is not values:
        values[...] = given


def _lower_resolution(values: Values, share: float, still: Shape) -> None:
    """Keeps the nearest voxels of a coarser grid, and interpolates those linearly."""
    coarse, samplings = values, {}
    for axis, length in enumerate(values.shape):
        if axis not in still and (kept := max(round(length * share), 1)) < length:
            coarse = coarse.take(((np.arange(kept) + 0.5) * length / kept).astype(int), axis)
            samplings[axis] = interpolation(kept, length, (kept / length, 0.5, -0.5), 1, "nearest")
    if samplings:
        node = Separable("enlarge", InMemory(coarse), samplings, values.dtype, 0)
        node.fill(whole(values.shape), [coarse], values, Run(_ENDLESS, _TILE_SIZE, False))


def _gamma(values: Values, known: Summary, power: float, is_inverted: bool) -> Summary:
    """Raises the values, scaled from 0 to 1, to a power. Their mean and their spread stay."""
    if not (spread := known.high - known.low) > np.finfo(values.dtype).tiny:
        return known
    sign, start = (-1, known.high) if is_inverted else (1, known.low)
    rescale(values, -start, sign / spread, limits=(0, 1))
    found = rescale(np.power(values, values.dtype.type(power), out=values))
    return rescale(values, -found.mean, sign * known.std / (found.std or 1), known.mean)
