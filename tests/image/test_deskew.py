"""Deskewing, binning, and finding the drift of a movie."""

import numpy as np
import pytest
from scipy import ndimage, stats
from skimage.measure import block_reduce
from support import Chunked, Untouchable, assert_same, noise

import slabwise as sw
from slabwise.image.registration import shifts as shifts_module


def scanned(function, shape, spacing, angle, origin=(0, 0, 0)):
    """What a stage scan sees of a function of z, y and x."""
    k, j, i = (np.indices(shape).T * spacing).T
    sin, cos = np.sin(np.radians(angle)), np.cos(np.radians(angle))
    values = function(origin[0] - j * sin, origin[1] + k + j * cos, origin[2] + i)
    return sw.asarray(values, axes="zyx", spacing=spacing, origin=origin, units="um")


def places_of(a):
    return (np.indices(a.shape).T * a.spacing + a.origin).T


def ramp(z, y, x):
    return 1000 + 3 * z + 5 * y + 7 * x


@pytest.mark.parametrize("angle", [30, 31.8, 90, 150])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[25:, 20:, 3:], np.s_[::-2, ::-1]])
def test_each_voxel_lies_where_it_was_taken_also_in_a_crop(angle, part):
    raw = scanned(ramp, (40, 30, 20), (0.7, 0.3, 0.4), angle, (5, -6, 7))[part]
    upright = sw.deskew(raw, angle)
    assert (upright.spacing, upright.units) == ((0.3, 0.3, 0.4), raw.units)
    found = upright.compute()
    np.testing.assert_allclose(found[found != 0], ramp(*places_of(upright))[found != 0])
    acquired = np.prod(np.abs(raw.spacing)) * raw.size * np.sin(np.radians(angle))
    assert np.count_nonzero(found) * np.prod(upright.spacing) == pytest.approx(acquired, rel=0.2)
    assert_same(upright[3:, -25:-5], found[3:, -25:-5])
    swapped = sw.asarray(raw.compute().swapaxes(1, 2), spacing=np.take(raw.spacing, [0, 2, 1]))
    assert_same(sw.deskew(swapped, angle, along="x"), found.swapaxes(1, 2))
    np.testing.assert_allclose(sw.deskew(raw.transpose(), angle), found.T, 1e-12)


def test_a_ball_is_round_at_any_stage_step():
    def ball(z, y, x):
        return ((z + 15) ** 2 + (y - 55) ** 2 + (x - 12) ** 2 < 100).astype("f4")

    fine, coarse = (
        sw.deskew(scanned(ball, (n, 60, 25), (dz, 1, 1), 30), 30)
        for n, dz in [(121, 0.5), (41, 1.5)]
    )
    assert (fine.shape, fine.origin) == (coarse.shape, coarse.origin)
    for found in (fine, coarse):
        inside = places_of(found)[:, found.compute() > 0.5]
        np.testing.assert_allclose(inside.mean(axis=1), (-15, 55, 12), atol=0.1)
        np.testing.assert_allclose(np.cov(inside), 20 * np.eye(3), atol=0.7)


def test_frames_units_and_labels():
    labels = noise((2, 9, 10, 20), "u1")
    movie = sw.asarray(
        labels, axes="tzyx", spacing=(400, 0.2, 0.2), units=("nm", "um", "um"), kind="labels"
    )
    one = sw.deskew(sw.asarray(labels[1], spacing=(0.4, 0.2, 0.2)), 30, order=0)
    assert_same((found := sw.deskew(movie, 30))[1], one)
    assert (found.kind, found.units[1]) == ("labels", "um")


@pytest.mark.parametrize("factors", [2, (1, 3, 2), (4, 5, 4)])
def test_binning(factors):
    values, labels = noise((9, 14, 11), "f8"), noise((9, 14, 11), "u1") % 4
    block = tuple(np.broadcast_to(factors, 3).tolist())
    widths = [(0, -n % factor) for n, factor in zip(values.shape, block)]
    lazy, padded = sw.asarray(Chunked(values, (4, 4, 4)), spacing=2), np.pad(values, widths, "edge")
    for method in ("max", "min"):
        assert_same(
            sw.downscale(lazy, factors, method=method),
            block_reduce(padded, block, getattr(np, method)),
        )
    np.testing.assert_allclose(
        found := sw.downscale(lazy, factors), block_reduce(padded, block, np.mean)
    )
    assert (found.spacing, found.origin) == (
        tuple(2 * n for n in block),
        tuple(n - 1 for n in block),
    )
    assert_same(sw.downscale(labels * 80, factors, method="sum"), block_reduce(labels * 80, block))
    modes = block_reduce(
        np.pad(labels, widths, "edge"), block, lambda a, axis: stats.mode(a, axis).mode
    )
    assert_same(sw.downscale(sw.asarray(labels, kind="labels"), factors), modes.astype("u1"))


@pytest.mark.parametrize("kind", ["image", "labels"])
def test_binning_equals_the_pyramid(kind):
    movie = sw.asarray(noise((2, 31, 33), "u1") % 7, axes="tyx", spacing=0.5, kind=kind)
    movie.save("a.ome.zarr", levels=2)
    found, level = sw.downscale(movie, 2), sw.open("a.ome.zarr", level=1)
    assert_same(found, level)
    assert (found.spacing, found.origin, found.kind) == (level.spacing, level.origin, kind)


def drifting(shape, shifts, sigma=2, spread=0.0):
    """Crops of one larger scene, so that nothing wraps around."""
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(rng.normal(size=np.add(shape, 30)), sigma)
    crop = tuple(slice(15, -15) for _ in shape)
    frames = np.array([ndimage.shift(scene / scene.std(), -np.array(own))[crop] for own in shifts])
    return frames + 10 + rng.normal(0, spread, frames.shape)


@pytest.mark.parametrize(
    ("shape", "sigma", "spread", "error"),
    [
        ((90, 101), 1, 0, 0.03),
        ((90, 101), 4, 0, 0.1),
        ((90, 101), 2, 0.5, 0.25),
        ((30, 40, 41), 1.5, 0, 0.1),
    ],
)
def test_drift_is_found_between_voxels_and_corrected(shape, sigma, spread, error):
    shifts = np.random.default_rng(1).uniform(-6, 6, (5, len(shape)))
    movie = drifting(shape, shifts, sigma, spread)
    lit = movie + 20 * np.cos(np.linspace(-1, 1, shape[-1]))
    np.testing.assert_allclose(sw.find_shifts(lit), shifts - shifts[0], atol=2 * error + 0.1)
    found = sw.find_shifts(Chunked(movie, (2, *[32] * len(shape))), reference=-2)
    np.testing.assert_allclose(found, shifts - shifts[-2], atol=error)
    assert not found[-2].any()
    inner = sw.shift(movie, found).compute()[(slice(None), *[slice(13, -13)] * len(shape))]
    assert (inner - inner[-2]).std() < 0.03 + 1.5 * spread


def test_channels_share_their_shifts_and_large_frames_are_binned(monkeypatch):
    monkeypatch.setattr(shifts_module, "LARGEST_FRAME_SIZE", 5000)
    frames = drifting((128, 128), shifts := [(0, 0), (3.3, -5), (-8, 1.6)], 3)
    movie = sw.asarray(np.stack([frames, 0 * frames]), axes="ctyx")
    np.testing.assert_allclose(sw.find_shifts(movie), shifts, atol=0.2)


def test_a_blank_frame_stays_with_a_warning():
    frames = drifting((40, 40), [(0, 0), (2, 1), (0, 0)])
    frames += 1000
    frames[2] = frames[:, 20:22, 20:22] = np.nan
    with pytest.warns(UserWarning, match="frame 2 is blank"):
        np.testing.assert_allclose(sw.find_shifts(frames), [(0, 0), (2, 1), (0, 0)], atol=0.1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: sw.deskew(a, 30), ValueError, "stage's step"),
        (lambda a: sw.deskew(a[0].with_meta(spacing=1), 30), ValueError, "three spatial axes"),
        (lambda a: sw.deskew(a.with_meta(spacing=1), 180), ValueError, "between 0 and 180"),
        (lambda a: sw.deskew(a.with_meta(spacing=1), 30, along="z"), ValueError, '"y" or "x"'),
        (lambda a: sw.downscale(a, 1.5), ValueError, "whole numbers"),
        (lambda a: sw.downscale(a, 1000), ValueError, "limit"),
        (lambda a: sw.downscale(a, 2, method="median"), ValueError, "mean, mode"),
        (
            lambda a: sw.downscale(a.with_meta(kind="labels"), 2, method="mean"),
            ValueError,
            "labels",
        ),
        (lambda a: sw.find_shifts(a, 9), IndexError, "has 9 frames"),
        (lambda a: sw.find_shifts(a[0, 0]), ValueError, "frames and a spatial axis"),
        (lambda a: sw.find_shifts(a.with_meta(axes="t,well,x")), ValueError, "'well' may drift"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(call, error, words):
    with pytest.raises(error, match=words):
        call(sw.asarray(Untouchable((9, 50, 60))))
