"""Footprints, the affine sampler, blending and distances, on every device that is present."""

import numpy as np
import pytest
from scipy import ndimage
from support import Chunked, assert_same, noise

import slabwise as sw

MODES = ("constant", "nearest", "mirror", "reflect", "wrap")
SAMPLED_MODES = (*MODES, "grid-wrap", "grid-constant")


def case(seed, dtype, lengths=(1, 4, 13)):
    """Values of one to three axes, and a footprint with its border and its origin."""
    rng = np.random.default_rng(seed)
    values = noise(tuple(rng.choice(lengths, 1 + seed % 3).tolist()), dtype, seed)
    footprint = rng.random(rng.integers(1, 5, values.ndim)) < 0.7
    footprint.flat[[0, -1]] = True
    origin = [int(rng.integers(-(n // 2), (n - 1) // 2 + 1)) for n in footprint.shape]
    return values, footprint, {"mode": MODES[seed % 5], "cval": 3, "origin": origin}


def chunked(values):
    return sw.asarray(Chunked(values, (5,) * values.ndim))


@pytest.mark.parametrize("name", ["correlate", "convolve"])
@pytest.mark.slow
def test_correlation(on, name, many_filter_tiles):
    for seed in on.seeds(30):
        values, footprint, border = case(seed, "u1" if seed % 2 and on.device.has_float64 else "f4")
        weights = footprint * noise(footprint.shape, "f8", seed) / 50
        if values.dtype == "f4" and values.size > 100:
            values.flat[seed] = np.nan
        lazy = getattr(sw, name)(chunked(values), weights, **border | {"cval": seed % 4 / 2})
        on.check(lazy, kernel="over_footprint")
        on.check(lazy[::3], kernel="over_footprint")


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.slow
def test_medians_and_ranks(on, dtype, many_filter_tiles):
    for seed in on.seeds(15):
        values, _, border = case(seed, dtype, (5, 6, 13))
        size, border["origin"] = (3,) * values.ndim, seed % 3 - 1
        found = on(sw.median_filter(chunked(values), size, **border), "over_footprint")
        assert_same(found, ndimage.median_filter(values, size, **border))
    values, footprint, _ = case(5, dtype, (9, 12))
    found = on(sw.rank_filter(values, 2, footprint=footprint)[[7, 1, 1]], "over_footprint")
    assert_same(found, ndimage.rank_filter(values, 2, footprint=footprint)[[7, 1, 1]])
    assert not on.declined


def test_a_median_leaves_nan_to_scipy(first):
    values = noise((9, 12), "f4")
    values[4, 5] = np.nan
    first.check(sw.median_filter(values, 3) > 0)
    assert len(first.declined) == 1


@pytest.mark.slow
def test_morphology_with_any_footprint(on, many_filter_tiles):
    for seed in on.seeds(10):
        values, footprint, border = case(seed, "f4", (4, 7))
        footprint = np.pad(footprint, [(1, 0)] * footprint.ndim)
        for name in ("grey_erosion", "grey_dilation"):
            on.check(getattr(sw, name)(chunked(values), footprint=footprint, **border), True)
        settings = {"iterations": 1 + seed % 3, "border_value": seed % 2}
        found = on(sw.binary_closing(chunked(values > 0), footprint, **settings), "over_footprint")
        # SciPy's faster way writes beyond its buffers if the structure is larger than the array.
        expected = ndimage.binary_closing(values > 0, footprint, brute_force=True, **settings)
        assert_same(found, expected)


@pytest.mark.parametrize(("order", "rank", "dtype"), [(0, 2, "i8"), (1, 3, "u2"), (3, 3, "f8")])
def test_affine_transforms(on_float64, order, rank, dtype, small_regions):
    for seed in range(len(SAMPLED_MODES)):
        rng = np.random.default_rng(seed)
        lengths = [2, 5] if on_float64.is_simulated else [2, 9, 30]
        values = noise(tuple(rng.choice(lengths, rank).tolist()), dtype, seed)
        matrix, offset = rng.normal(0, 0.8, (rank, rank)).round(1), rng.integers(-4, 9, rank) / 2
        lazy = sw.affine_transform(
            chunked(values), matrix, offset, order=order, mode=SAMPLED_MODES[seed], cval=7.5
        )
        on_float64.check(lazy)
        on_float64.check(lazy[::-2])


@pytest.mark.parametrize(("order", "axes"), [(1, (1, 2)), (2, (0, 1)), (5, (0, 2))])
def test_frames_are_turned_alike(on_float64, order, axes):
    values = noise((6, 7, 17), "f4")
    on_float64.check(sw.rotate(values, 33, axes, order=order), kernel="sample")


@pytest.mark.large
def test_a_slanting_plane_is_sampled_from_its_chunks_alone(on_float64):
    source = Chunked(noise((96, 96, 96), "u2"), (8, 8, 8))
    turn = [[0.6, 0.8, 0], [-0.64, 0.48, 0.6], [0.48, -0.36, 0.8]]
    on_float64.check(sw.affine_transform(source, turn, (-9, 60, 20), order=1)[40], kernel="sample")
    assert "copy" in on_float64.kernels
    assert on_float64.counted.bytes_to_device < source.values.nbytes / 2


@pytest.mark.filterwarnings("ignore:.*overlaps")
@pytest.mark.parametrize("blend", ["linear", "mean", "max", "first"])
def test_deskewed_tiles_are_fused_without_leaving_the_device(on_float64, blend):
    place = {"axes": "czyx", "spacing": (1, 0.4, 0.2, 0.2)}
    tiles = [
        sw.deskew(sw.asarray(noise((2, 5, 6, 8), "u2", n), origin=(0, 0, y, x), **place), 30)
        for n, (y, x) in enumerate([(0, 0), (0.6, 1.0), (1.3, 0.5)])
    ]
    fused = sw.fuse(tiles, blend=blend)
    on_float64.check(fused, kernel="blend_tile", workers=1)
    assert "sample" in on_float64.kernels
    assert not on_float64.declined


@pytest.mark.parametrize("memory", ["1GB", "300kB"])
def test_distances(on_float64, memory):
    for seed in on_float64.seeds(24):
        rng = np.random.default_rng(seed)
        lengths = [1, 6, 11] if on_float64.is_simulated else [1, 7, 23]
        shape = tuple(rng.choice(lengths, 1 + seed % 3).tolist())
        mask = rng.random(shape) > rng.choice([0, 0.003, 0.05, 0.5])
        sampling = rng.choice([0.3, 1, 2.1], mask.ndim) if seed % 2 else None
        lazy = sw.distance_transform_edt(chunked(mask), sampling)
        found = on_float64(lazy, "transform", memory=memory)
        assert_same(found, sw.distance_transform_edt(mask, sampling).compute())
        if not mask.all():
            np.testing.assert_allclose(found, ndimage.distance_transform_edt(mask, sampling), 1e-14)


def test_distances_within_frames_in_float32(on_float64):
    mask = sw.asarray(noise((3, 260, 4), "f4") > -130, axes="tyx")
    found = on_float64(sw.distance_transform_edt(mask, dtype="f4")[::2], "transform")
    assert_same(found, sw.distance_transform_edt(mask, dtype="f4")[::2].compute())
