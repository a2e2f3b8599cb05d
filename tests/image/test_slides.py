"""Tiles of a slide: their grid, a score for each, and masks that are coarser than the slide."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
from support import Chunked, Untouchable, assert_same, noise

import slabwise as sw

SLIDE = noise((203, 250, 3), "u1")
THUMBNAIL = np.random.default_rng(1).random((13, 16)) < 0.45
THUMBNAIL[:5, :7], THUMBNAIL[-3:, -3:] = False, True


def slide(values=SLIDE):
    return sw.asarray(values, axes="yxc", spacing=0.5, origin=(10, -4, 0), units="um")


def stretched(mask, shape):
    """Each voxel takes the value at its centre."""
    pairs = zip(mask.shape, shape)
    return mask[np.ix_(*((2 * np.arange(n) + 1) * m // (2 * n) for m, n in pairs))]


def corners(shape, size, stride, mask=None, coverage=0.5):
    every = itertools.product(*(range(0, n - m + 1, s) for n, m, s in zip(shape, size, stride)))
    return [c for c in every if mask is None or mask[box(c, size)].mean() >= coverage]


def box(corner, size):
    return tuple(slice(i, i + n) for i, n in zip(corner, size))


def means(batch):
    return batch.mean(axis=tuple(range(2, batch.ndim)), dtype="f8")


CASES = [
    ((32, 32), (32, 32), 0.5),
    ((20, 30), (7, 45), 0.3),
    ((50, 9), (64, 4), 1),
    ((1, 1), (9, 9), 1),
]


@pytest.mark.parametrize(("size", "stride", "coverage"), CASES)
@pytest.mark.parametrize("memory", ["1GB", "300kB"])
def test_the_grid_and_the_scores_are_those_of_a_loop(size, stride, coverage, memory):
    fine, calls = stretched(THUMBNAIL, SLIDE.shape[:2]), []
    expected = corners(fine.shape, size, stride, fine, coverage)
    wanted = np.zeros((3, *np.add(corners(fine.shape, size, stride)[-1], stride) // stride))
    for corner in expected:
        wanted[:, *np.floor_divide(corner, stride)] = SLIDE[box(corner, size)].mean((0, 1))
    for mask in THUMBNAIL, sw.asarray(Chunked(fine * np.float32(3), (50, 60))):
        how = {"stride": stride, "mask": mask, "coverage": coverage}
        with sw.options(memory=memory):
            grid = sw.tile_grid(slide(Untouchable(SLIDE.shape)), size, **how)
            scores = sw.map_tiles(
                lambda b: calls.append(len(b)) or means(b), slide(), size, batch_size=5, **how
            )
            calls.clear()
            assert_same(scores, wanted)
        assert (list(grid), [*map(tuple, grid.to_numpy())]) == (["y", "x"], expected)
        assert (sum(calls), max(calls) <= 5) == (len(expected), True)
        assert_same(scores[::-2, [2, 0], 1::3], wanted[::-2, [2, 0], 1::3])


def test_a_score_lies_at_the_centre_of_its_tile():
    scores = sw.map_tiles(lambda b: (b[:, 0] > 9).sum((1, 2)), slide(), 20, stride=(10, 40))
    assert (scores.axes, scores.dtype, scores.units) == (("y", "x"), "i8", ("um", "um"))
    assert (scores.spacing, scores.origin) == ((5, 20), (10 + 4.75, -4 + 4.75))
    assert_same(scores.save("scores.zarr")[1, 2], (SLIDE[10:30, 80:100, 0] > 9).sum())


def test_chunks_without_a_chosen_tile_are_never_read():
    fine, source = stretched(THUMBNAIL, SLIDE.shape[:2]), Chunked(SLIDE, (10, 10, 3))
    for size, stride in (20, 20), (20, 15):
        touched = np.zeros(fine.shape, bool)
        for corner in corners(fine.shape, (size,) * 2, (stride,) * 2, fine):
            touched[box(corner, (size,) * 2)] = True
        source.asked.clear()
        sw.map_tiles(means, slide(source), size, stride=stride, mask=THUMBNAIL).compute()
        assert source.asked
        assert all(touched[asked[:2]].any() for asked in source.asked)


def test_a_mask_lies_where_its_metadata_says():
    fine = stretched(THUMBNAIL, SLIDE.shape[:2])
    mask = sw.asarray(THUMBNAIL, like=slide())
    in_mm = mask.with_meta(
        spacing=np.divide(mask.spacing, 1000), origin=np.divide(mask.origin, 1000), units="mm"
    )

    def found(a, mask):
        return [*map(tuple, sw.tile_grid(a, 8, mask=mask, coverage=0.6).to_numpy())]

    def expected(fine):
        return corners(fine.shape, (8, 8), (8, 8), fine, 0.6)

    for same in mask, in_mm, mask.T, mask[::-1]:
        assert found(slide(), same) == expected(fine)
    assert found(slide()[90:, 33:200], mask) == expected(fine[90:, 33:200])
    assert found(slide(), mask[:, 8:]) == expected(fine & (np.arange(250) >= 125))
    with pytest.warns(UserWarning, match="covers nothing"):
        assert found(slide()[:, :100], mask[:, 8:]) == []
    with pytest.warns(UserWarning, match="better transposed"):
        found(slide()[:100], THUMBNAIL.T[:, :6])
    with pytest.warns(UserWarning, match="cropped or resized"):
        found(slide(), sw.asarray(THUMBNAIL)[2:])


def test_a_mask_of_a_scan_is_placed_by_its_affine():
    affine = np.array([[0, -2, 0, 9], [1, 0, 0, 3], [0, 0, 3, -7], [0, 0, 0, 1]])
    scan = sw.asarray(np.zeros((8, 12, 16)), axes="xyz").with_meta(affine=affine)
    coarse = sw.asarray(noise((2, 3, 4), bool), like=scan)
    grid = sw.tile_grid(scan[4:], 4, mask=coarse[:, ::-1])
    assert grid.to_numpy().tolist() == (4 * np.argwhere(coarse[1:].compute())).tolist()


def test_a_mask_from_a_level_that_is_no_exact_quarter_is_right_at_the_far_corner():
    values = np.zeros((1003, 1299), "u1")
    values[-80:, -80:] = 1
    with tifffile.TiffWriter("slide.tif") as tiff:
        tiff.write(values, tile=(64, 64), subifds=1)
        tiff.write(stretched(values, (250, 324)), tile=(64, 64), subfiletype=1)
    grid = sw.tile_grid(
        sw.open("slide.tif"), 40, stride=1, mask=sw.open("slide.tif", level=1), coverage=1
    )
    assert grid.to_numpy()[[0, -1]].tolist() == [[923, 1219], [963, 1259]]


def test_frames_and_planes_get_their_own_tiles_and_masks():
    values, mask = noise((3, 2, 24, 30), "f4"), noise((3, 4, 5), bool)
    movie = sw.asarray(values, axes="tcyx")
    scores = sw.map_tiles(means, movie, 6, mask=mask)
    expected = values.reshape(3, 2, 4, 6, 5, 6).mean((3, 5), dtype="f8").swapaxes(0, 1) * mask
    assert scores.axes == tuple("ctyx")
    np.testing.assert_allclose(scores, expected)
    with pytest.raises(ValueError, match="differs from frame to frame"):
        sw.tile_grid(movie, 6, mask=mask)
    grid = sw.tile_grid(movie.with_meta(axes="zcyx"), (6, 6), mask=sw.asarray(mask[0], axes="yx"))
    assert (list(grid), len(grid)) == (["z", "y", "x"], 3 * mask[0].sum())


def blur(batch):
    return (batch + np.roll(batch, 3, -1) - batch.mean((2, 3), keepdims=True))[:, :2] / 99


@pytest.mark.parametrize("memory", ["1GB", "500kB"])
@pytest.mark.parametrize("how", [{}, {"overlap": 0.5, "activation": "softmax", "batch_size": 3}])
def test_a_masked_prediction_is_the_same_inside_and_zero_outside(memory, how):
    source, calls = Chunked(SLIDE, (8, 8, 3)), []
    mask = THUMBNAIL & (np.arange(16) % 5 == 0)
    fine = stretched(mask, SLIDE.shape[:2])
    expected = sw.predict(slide(), blur, 16, **how).compute() * fine
    with sw.options(memory=memory):
        found = sw.predict(
            slide(source),
            lambda b: calls.append(len(b)) or blur(b),
            16,
            mask=mask,
            channels=2,
            **how,
        )
        assert not source.asked
        assert_same(found, expected)
    step = 8 if how else 12
    starts = [sorted({*range(0, n - 16, step), n - 16}) for n in fine.shape]
    windows = [box(c, (16, 16)) for c in itertools.product(*starts) if fine[box(c, (16, 16))].any()]
    touched = np.zeros_like(fine)
    for window in windows:
        touched[window] = True
    assert sum(calls) == len(windows)
    assert all(touched[asked[:2]].any() for asked in source.asked)
    assert_same(found[1, 5::7, [9, 200, 3]], expected[1, 5::7, [9, 200, 3]])


def test_a_window_may_be_longer_than_a_masked_array():
    mask = noise((5, 40), bool)
    expected = sw.predict(slide()[:5, :40], blur, 16).compute() * mask
    assert_same(sw.predict(slide()[:5, :40], blur, 16, mask=mask), expected)


def test_masked_results_can_be_pickled_explained_and_resumed():
    stored = slide().save("slide.zarr")
    for result in (
        sw.map_tiles(means, stored, 16, mask=THUMBNAIL),
        sw.predict(stored, blur, 16, mask=THUMBNAIL),
    ):
        assert "choosing tiles" in result.explain()
        saved = result.save("a.zarr", resume=True, overwrite=True)
        assert_same(pickle.loads(pickle.dumps(result)), saved.compute())


@pytest.mark.torch
def test_a_network_gets_tensors_in_evaluation_mode():
    import torch

    net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten())
    expected = SLIDE[:200].reshape(4, 50, 5, 50, 3).max((1, 3)).transpose(2, 0, 1)
    assert_same(sw.map_tiles(net, slide(), 50, batch_size=4), expected.astype("f4"))
    assert net.training


def test_mistakes_are_named():
    for call, message in [
        (lambda: sw.map_tiles(lambda b: b, slide(), 8), "use sw.predict"),
        (lambda: sw.map_tiles(lambda b: b.mean(), slide(), 8), "a number or a vector for each"),
        (lambda: sw.map_tiles(slide(), means, 8), "a function and then an array"),
        (lambda: sw.tile_grid(slide(), 8, coverage=50), "from 0 to 1"),
        (lambda: sw.tile_grid(slide(), 8, stride=0), "stride"),
        (lambda: sw.tile_grid(slide(), 8, mask=slide() > 9), "no channels"),
        (
            lambda: sw.map_tiles(lambda b: [b.max().item() or 0], slide(), 8).compute(),
            "same for all",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.warns(UserWarning, match="no whole tile"):
        assert len(sw.tile_grid(SLIDE, 8)) == 0
    with pytest.warns(UserWarning, match="no whole tile"):
        assert sw.map_tiles(means, slide(), 220, mask=THUMBNAIL).compute().shape == (3, 0, 1)


@pytest.mark.parametrize(
    "sampler", [sw.LabelSampler("tissue", foreground=1), sw.WeightedSampler("tissue")]
)
def test_patches_are_drawn_by_a_thumbnail_and_read_in_place(sampler):
    values = np.tile(SLIDE, (5, 5, 1))
    tifffile.imwrite("slide.tif", values, tile=(32, 32), compression="zlib")
    fine = stretched(THUMBNAIL, values.shape[:2])
    subject = {"image": "slide.tif", "tissue": THUMBNAIL}
    patches = sw.Patches([subject], 9, per_subject=40, sampler=sampler, seed=0)
    with sw.counters() as counted:
        items = list(patches)
    assert counted.chunks_read <= 4 * len(items)
    for item in items:
        place = box(item["corner"], (9, 9))
        assert_same(item["image"], values[place].transpose(2, 0, 1))
        assert_same(item["tissue"][0].astype(bool), fine[place])
        assert fine[place].any()
    assert len({tuple(np.remainder(item["corner"], 78)) for item in items}) > 35
    assert (
        sum(path.stat().st_size for path in Path(patches.cache.folder).rglob("*"))
        < values.nbytes / 20
    )
    for wrong in fine[1:], THUMBNAIL[:6]:
        with pytest.raises(ValueError, match="on another grid"):
            sw.Patches([subject | {"tissue": wrong}], 9, sampler=sampler)[0]


@pytest.mark.parametrize("name", ["m.ome.zarr", "m.ij.tif", "m.h5"])
def test_a_spacing_of_one_that_a_format_demands_does_not_shrink_a_thumbnail(name):
    saved = sw.asarray(THUMBNAIL.astype("u1"), axes="yx").save(name)
    assert sw.tile_grid(slide(), 8, mask=saved).equals(sw.tile_grid(slide(), 8, mask=THUMBNAIL))


@pytest.mark.parametrize("spacing", [1, 1000])
def test_a_thumbnail_with_a_made_up_resolution_gets_a_warning(spacing):
    image = sw.asarray(SLIDE, axes="yxc", spacing=0.5, units="um")
    with pytest.warns(UserWarning, match="times as wide as the array"):
        sw.tile_grid(image, 8, mask=sw.asarray(THUMBNAIL, axes="yx", spacing=spacing, units="um"))


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-1], np.s_[:, ::2], np.s_[..., ::-1]])
def test_each_tile_of_a_tiled_tiff_reaches_the_function_with_its_colours_apart(part):
    tifffile.imwrite("a.tif", SLIDE, tile=(32, 48), compression="zlib")
    weights = noise((3, 20, 20), "u1").astype("f8")
    for image in sw.open("a.tif"), slide():
        found = sw.map_tiles(lambda batch: (batch * weights).sum((1, 2, 3)), image[part], 20)
        values = SLIDE[part][:200, : 20 * found.shape[1]].reshape(10, 20, -1, 20, 3)
        assert_same(found, np.einsum("aybxc,cyx->ab", values, weights))
