"""Random cases that compare a filter with SciPy's, on the whole array and on a part of it."""

import functools

import numpy as np
from scipy import ndimage
from support import Chunked, assert_same, noise

import slabwise as sw

MODES = (
    "reflect",
    "constant",
    "nearest",
    "mirror",
    "wrap",
    "grid-wrap",
    "grid-mirror",
    "grid-constant",
)
DTYPES = ("u1", "u2", "i2", "i4", "f4", "f8")


def gradient_magnitude(values, sigma, axes=None, **settings):
    """With `axes`, SciPy's smooths along the other axes too."""
    sigmas = np.zeros(values.ndim, object)
    sigmas[list(axes or range(values.ndim))] = sigma if np.ndim(sigma) else [sigma]
    return ndimage.gaussian_gradient_magnitude(values, list(sigmas), axes=axes, **settings)


def ranked(name, values, *arguments, axes=None, **settings):
    """SciPy's path for one axis misplaces a window that is longer than the axis."""
    axes = axes or range(values.ndim)
    function = getattr(ndimage, name)
    return function(values[..., None], *arguments, axes=tuple(axes), **settings)[..., 0]


SCIPY = {"gaussian_gradient_magnitude": gradient_magnitude} | {
    name: functools.partial(ranked, name)
    for name in ("median_filter", "rank_filter", "percentile_filter")
}
median = SCIPY["median_filter"]


class Case:
    """A small array in small chunks, with halos that are often wider than they and the axis are."""

    def __init__(self, seed, dtypes=DTYPES):
        self.rng = rng = np.random.default_rng(seed)
        self.shape = tuple(self.pick([1, 2, 5, 9, 14, 23]) for _ in range(rng.integers(1, 4)))
        self.values = noise(self.shape, self.pick(dtypes), seed)
        self.axes = tuple(range(len(self.shape)))
        self.settings = {}
        if rng.random() < 0.3:
            chosen = rng.permutation(self.axes)[: rng.integers(1, len(self.axes) + 1)]
            self.axes = tuple(sorted(chosen.tolist()))
            self.settings["axes"] = self.axes

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def each(self, choices):
        return (
            self.pick(choices)
            if self.rng.random() < 0.4
            else [self.pick(choices) for _ in self.axes]
        )

    def border(self, per_axis=False):
        return {
            "mode": (self.each if per_axis else self.pick)(MODES),
            "cval": self.pick([0, 3, 7.5]),
        }

    def kernel(self):
        """A footprint, and an origin that is valid for it."""
        shape = [self.pick([1, 2, 3, 4, 7]) for _ in self.axes]
        mask = self.rng.random(shape) < self.pick([0.3, 0.8, 1])
        mask.flat[self.rng.integers(mask.size)] = True
        return mask, [int(self.rng.integers(-(n // 2), (n + 1) // 2)) for n in shape]

    def part(self):
        def index(n):
            first, last = sorted(self.rng.integers(0, n, 2).tolist())
            listed = np.flatnonzero(self.rng.random(n) < 0.2)
            return self.pick(
                [np.arange(first, last + 1), np.arange(first, n, 4), np.arange(n), listed]
            )

        return tuple(map(index, self.shape))

    def check(self, name, *arguments, compare=assert_same, **settings):
        settings |= self.settings
        with np.errstate(all="ignore"):
            expected = SCIPY.get(name, getattr(ndimage, name))(self.values, *arguments, **settings)
        chunks = tuple(self.rng.integers(1, 8, len(self.shape)).tolist())
        result = getattr(sw, name)(Chunked(self.values, chunks), *arguments, **settings)
        compare(result, expected)
        self.check_part(result)

    def check_part(self, result):
        part = self.part()
        assert_same(result.oindex[part], result.compute()[np.ix_(*part)])


class WholeCase(Case):
    """Checks no part, which saves two thirds of the time, for stencils that others check so."""

    def check_part(self, result):
        pass
