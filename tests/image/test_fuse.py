"""Fusing tiles, from arrays and from the files that microscopes write."""

import contextlib
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from instruments import write_micro_manager
from scipy import ndimage
from support import Chunked, Untouchable, assert_same, noise

import slabwise as sw

BLENDS = ["linear", "mean", "max", "first"]


def scene(shape, sigma=1.5, dtype="u2"):
    values = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), sigma)
    return (2000 + 300 * values / values.std()).astype(dtype)


def crops(image, edge, step):
    """Along the last two axes."""
    starts = itertools.product(*(range(0, n - edge + 1, step) for n in image.shape[-2:]))
    return [image[..., y : y + edge, x : x + edge] for y, x in starts]


def moved(tile, by):
    return tile.with_meta(origin=np.add(tile.origin, np.multiply(by, tile.spacing)))


@pytest.mark.parametrize("blend", BLENDS)
@pytest.mark.parametrize(
    ("dtype", "step"), [("u2", 20), ("f8", 12), ("i8", 20), ("?", 30), ("f2", 30)]
)
def test_crops_fuse_back_exactly(dtype, step, blend):
    values = noise((2, 3, 90, 90), dtype)
    image = sw.asarray(Chunked(values, (1, 2, 16, 16)), axes="czyx", spacing=0.3, origin=(1, 2, 3))
    tiles = crops(image.with_meta(channel_names=["DAPI", "GFP"]), 30, step)[::-1]
    fused = sw.fuse(tiles, blend=blend)
    assert_same(fused[1, :, 5::3, [80, 2, 40]], values[1, :, 5::3, [80, 2, 40]])
    with sw.options(memory="1MB", workers=2):
        assert_same(fused, values)
    assert (fused.axes, fused.spacing, fused.channel_names) == (
        image.axes,
        image.spacing,
        ("DAPI", "GFP"),
    )
    assert fused.origin == pytest.approx(image.origin)


@pytest.mark.parametrize("blend", BLENDS)
def test_each_blend_is_decided_per_voxel_and_gaps_are_zero(blend):
    rng, layers, weights, tiles = (
        np.random.default_rng(0),
        np.zeros((5, 50, 60)),
        np.zeros((5, 50, 60)),
        [],
    )
    for i, (y, x) in enumerate([(0, 0), (5, 12), (14, 3), (30, 35), (10, 10)]):
        layers[i, y : y + 20, x : x + 25] = values = rng.integers(-99, 99, (20, 25), "i2")
        weights[i, y : y + 20, x : x + 25] = ndimage.distance_transform_cdt(
            np.pad(np.ones((20, 25)), 1)
        )[1:-1, 1:-1]
        tiles.append(sw.asarray(Chunked(values, (7, 7)), origin=(y, x)))
    covers = weights > 0
    expected = {
        "linear": (layers * weights).sum(0) / np.maximum(weights.sum(0), 1),
        "mean": layers.sum(0) / np.maximum(covers.sum(0), 1),
        "max": np.where(covers, layers, -999).max(0) * covers.any(0),
        "first": np.take_along_axis(layers, covers.argmax(0)[None], 0)[0],
    }[blend]
    assert (fused := sw.fuse(tiles, blend=blend)).dtype == "i2"
    assert np.abs(fused.compute() - expected).max() <= 0.5 + 1e-9
    np.testing.assert_allclose(
        sw.fuse([t.astype("f8") for t in tiles], blend=blend), expected, atol=1e-12
    )


@pytest.mark.parametrize("offset", [0, 0.3, 0.5, -0.5])
def test_tiles_that_abut_leave_no_dark_line(offset):
    tiles = [
        sw.asarray(np.full((4, 10), 9, "u1"), origin=(0, x + offset * (x > 0)))
        for x in (10, 20, 30)
    ]
    first = sw.asarray(np.full((4, 11), 9, "u1"))
    assert (sw.fuse([first, *tiles]).compute() == 9).all()


def test_tiles_between_voxels_with_other_spacings_and_units_or_turned_keep_their_place():
    def ramp(shape, spacing, origin):
        y, x = (np.indices(shape).T * spacing + origin).T
        return 100 + 3 * y + 5 * x

    tiles = [
        sw.asarray(ramp((20, 20), 1, (0, 0)), spacing=1, units="um"),
        sw.asarray(ramp((20, 20), 1, (-0.25, 15.5)), spacing=1, origin=(-0.25, 15.5), units="um"),
        sw.asarray(ramp((10, 20), 2, (16, -1)), spacing=2000, origin=(16000, -1000), units="nm"),
    ]
    fused = sw.fuse(tiles, blend="first")
    np.testing.assert_allclose(
        fused.compute()[1:18, 3:35], ramp(fused.shape, 1, fused.origin)[1:18, 3:35]
    )
    np.testing.assert_allclose(
        fused.compute()[20:34, 3:35], ramp(fused.shape, 1, fused.origin)[20:34, 3:35]
    )
    turn = np.array([[0.8, -0.6, 0, 9], [0.6, 0.8, 0, 3], [0, 0, 1, 0], [0, 0, 0, 1]])
    first, turned = (
        sw.asarray(np.ones((4, 4))).with_meta(affine=np.eye(4)),
        sw.asarray(np.full((30, 30), 2.0)),
    )
    counts = np.bincount(
        sw.fuse([first, turned.with_meta(affine=turn)], blend="first").compute().astype(int).ravel()
    )
    assert counts[1] == 16
    assert counts[2] == pytest.approx(900, abs=20)


def test_labels_and_colours():
    labels = [
        sw.asarray(np.full((9, 8), n, "u8"), origin=(0, x), kind="labels")
        for n, x in [(2**60 + 1, 0), (4, 4)]
    ]
    assert_same(sw.fuse(labels)[4], np.repeat(np.array([2**60 + 1, 4], "u8"), 6))
    image = sw.asarray(noise((20, 30, 3), "u1"), axes="yxc")
    assert_same(sw.fuse([image[:, :18], image[:, 12:]]), image)


def test_a_region_of_thousands_of_tiles_reads_only_those_under_it():
    source = Chunked(noise((10, 10)), (10, 10))
    tiles = [sw.asarray(source, origin=(8 * y, 8 * x)) for y, x in np.ndindex(45, 45)]
    assert_same(sw.fuse(tiles, blend="first")[162:170, 82:98], np.tile(source.values[2:, 2:], 2))
    assert len(source.asked) <= 6


def test_a_pyramid_of_frames():
    image = sw.asarray(scene((2, 2, 70, 70)), axes="tcyx", spacing=0.5, units="micrometer")
    sw.fuse(crops(image, 40, 30)).save("whole.ome.zarr", levels=2, resume=True)
    assert_same(sw.open("whole.ome.zarr", level=1), sw.downscale(image, 2))


@pytest.mark.parametrize(
    ("shape", "sigma"), [((136, 136), 0.01), ((136, 136), 3), ((12, 104, 104), 1.5)]
)
@pytest.mark.parametrize("blend", ["linear", "first"])
def test_registering_undoes_the_stage_s_errors(shape, sigma, blend):
    image, rng = sw.asarray(scene(shape, sigma), spacing=0.5), np.random.default_rng(0)
    first, *others = crops(image, 40, 32)
    errors = rng.uniform(-3, 3, (len(others), len(shape))) * np.minimum(np.divide(shape, 24), 1)
    fused = sw.fuse([first, *map(moved, others, errors)], register=True, blend=blend)
    assert_same(fused, image)
    assert fused.origin == image.origin


def test_registering_ignores_overlaps_without_content_and_bears_noise():
    values, rng = scene((104, 104), dtype="f8"), np.random.default_rng(0)
    values[:40, 26:46] = 2000
    first, *others = (t + rng.normal(0, 60, t.shape) for t in crops(sw.asarray(values), 40, 32))
    fused = sw.fuse([first, *map(moved, others, rng.integers(-3, 4, (8, 2)))], register=True)
    assert (fused.compute() - values).std() < 60
    with pytest.warns(UserWarning, match="no overlap of the tiles has content"):
        assert sw.fuse(crops(sw.asarray(np.ones((70, 70))), 40, 30), register=True).shape == (
            70,
            70,
        )


@pytest.mark.parametrize(
    ("flip", "swap_xy"), [("y", False), ("xy", False), ("", True), ("x", True)]
)
def test_a_stage_that_runs_another_way_is_noticed_and_corrected(flip, swap_xy):
    image = sw.asarray(scene((136, 136)), axes="yx", spacing=0.5)
    signs = [-1 if name in flip else 1 for name in "yx"]
    tiles = [
        tile.with_meta(origin=np.multiply(tile.origin, signs)[:: -1 if swap_xy else 1] + 7)
        for tile in crops(image, 40, 32)
    ]
    assert_same(sw.fuse(tiles, flip=flip, swap_xy=swap_xy), image)
    with pytest.warns(UserWarning, match="overlaps do not agree.*flip="):
        sw.fuse(tiles).compute()
    with pytest.warns(UserWarning, match="overlaps do not agree.*flip="):
        sw.fuse(tiles, register=True)


@pytest.mark.parametrize(
    "way", ["as they are", "changed", "a.zarr", "a.ome.zarr", "a.h5", "a.ome.tif"]
)
def test_the_empty_wedges_of_deskewed_tiles_darken_no_overlap(way):
    raw = sw.asarray(
        np.full((30, 24, 20), 500, "u2"), axes="zyx", spacing=(0.9, 0.5, 0.5), units="micrometer"
    )
    tiles = [sw.deskew(raw.with_meta(origin=at), 30) for at in [(0, 0, 0), (0, 20.2, 0), (3, 4, 5)]]
    if way == "changed":
        tiles = [moved((tile * 1.0)[1:, ::-1][:, ::-1], (0, 1, 0)) for tile in tiles]
    elif "." in way:
        tiles = [tile.save(f"{number}{way}") for number, tile in enumerate(tiles)]
        assert not sw.open(f"0{way}").attrs
    found = sw.fuse(tiles).compute()
    assert set(np.unique(found)) == {0, 500}
    assert (found[5, 22:80, 3] == 500).all()


def test_a_deskewed_tile_between_voxels_loses_none_and_a_plane_knows_its_wedges():
    raw = sw.asarray(np.full((30, 20, 8), 100, "u2"), axes="zyx", spacing=(0.4, 0.2, 0.2))
    first, far, near = (
        sw.deskew(raw.with_meta(origin=at), 30) for at in [0, (0.001, 40.07, 0), (0, 8, 0)]
    )
    found = sw.fuse([first, far]).compute()[:, 150:]
    assert set(np.unique(found)) == {0, 100}
    assert 1 <= np.count_nonzero(found) / np.count_nonzero(first.compute()) <= 1.1 + 1e-9
    assert_same(sw.fuse([first[5], near[5]]), sw.fuse([first, near])[5])
    assert set(np.unique(sw.fuse([first[:, 50], moved(first[:, 56], (0, 3))]).compute())) == {
        0,
        100,
    }


@pytest.mark.parametrize("content", ["fibre", "slope", "vignette", "slope with details"])
def test_registering_moves_no_tile_in_a_direction_that_its_overlap_does_not_tell(content):
    rng, (y, x) = np.random.default_rng(0), np.indices((100, 180))
    values = 100.0 * (abs(y - 50) < 10) if content == "fibre" else 3.0 * x + 2 * y
    values = values + (content == "slope with details") * (scene((100, 180)) - 2000.0) / 30
    tiles = [values[:, at : at + 100] for at in (0, 80)]
    if content == "vignette":
        tiles = [500 - ((x[:, :100] - 50) ** 2 + (y[:, :100] - 50) ** 2) / 50] * 2
    error = {"fibre": (4, 0), "slope with details": (4, -3)}.get(content, (0, 0))
    tiles = [sw.asarray(own + rng.normal(0, 3, own.shape)) for own in tiles]
    is_blank = content == "slope"
    with pytest.warns(UserWarning, match="has content") if is_blank else contextlib.nullcontext():
        fused = sw.fuse([tiles[0], moved(tiles[1], np.add(error, (0, 80)))], register=True)
    assert fused.shape == (100, 180)


def test_registering_rounds_the_position_of_a_flipped_tile():
    image = sw.asarray(scene((50, 70)))
    assert_same(
        sw.fuse([image[:, :45], moved(image[::-1, 25:], (0.3, 2.25))], register=True), image
    )


def test_stage_positions_come_from_files():
    image = sw.asarray(
        scene((2, 70, 70)), axes="cyx", spacing=0.5, origin=(-10, 5), units="micrometer"
    )
    tiles = crops(image, 40, 30)
    os.mkdir("tiles")
    with tifffile.TiffWriter("all.ome.tif") as everything:
        for number, tile in enumerate(tiles):
            plane = {f"Position{name}": [at] * 2 for name, at in zip("YX", tile.origin[1:])}
            metadata = {"axes": "CYX", "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5, "Plane": plane}
            everything.write(tile.compute(), metadata=metadata)
            tifffile.imwrite(f"tiles/{number}.ome.tif", tile.compute(), metadata=metadata)
            tile.save(f"{number}.ome.zarr")
    for source in (
        "all.ome.tif",
        Path("tiles"),
        "*.ome.zarr",
        ".",
        [f"{n}.ome.zarr" for n in range(4)],
    ):
        assert_same(fused := sw.fuse(source), image)
        assert fused.origin == image.origin


def test_micro_manager_s_positions():
    image, summary = (
        scene((2, 40, 100)),
        {"Channels": 2, "Positions": 3, "Prefix": "run", "Frames": 1, "Slices": 1},
    )
    for p in range(3):
        planes = {(c, 0, 0, p): image[c, :, 30 * p : 30 * p + 40] for c in range(2)}
        fields = {"PixelSizeUm": 0.5, "XPositionUm": 15 * p, "YPositionUm": -4}
        write_micro_manager(f"run_MMStack_Pos{p}.ome.tif", planes, summary, fields)
    for source in (".", "run_MMStack_Pos1.ome.tif"):
        assert_same(fused := sw.fuse(source), image)
        assert fused.origin == (0, -4, 0)


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_fiji_s_tile_configuration(encoding, end):
    image, lines = scene((3, 70, 70)), ["# Define the number of dimensions", "dim = 3", ""]
    os.mkdir("scan")
    for y, x in itertools.product((0, 30), repeat=2):
        name, settings = (
            f"5 µm; {y} {x}.tif",
            {"resolution": (2, 2), "metadata": {"axes": "ZYX", "unit": "um"}},
        )
        tifffile.imwrite(f"scan/{name}", image[:, y : y + 40, x : x + 40], imagej=True, **settings)
        lines.append(f"{name}; ; ({x - 5:.1f}, {y:.1E}, 0.0) ")
    Path("scan/TileConfiguration.txt").write_bytes(end.join(lines).encode(encoding))
    assert_same(fused := sw.fuse("scan/TileConfiguration.txt"), image)
    assert fused.origin == (0, 0, -2.5)


@pytest.mark.parametrize(
    "line", ["a.tif (0, 0)", "a.tif; ; (0,5, 1,5)", "a.tif; ; (NaN, 0)", "a.tif; ; (1)"]
)
def test_a_broken_line_of_a_configuration_is_named(line):
    Path("tiles.txt").write_text(f"dim = 2\n{line}\n")
    with pytest.raises(ValueError, match=r"line 2 of tiles\.txt"):
        sw.fuse("tiles.txt")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a, b: sw.fuse([]), ValueError, "no tiles"),
        (lambda a, b: sw.fuse(a), TypeError, "list of tiles"),
        (lambda a, b: sw.fuse([a, a, a]), ValueError, "all 3 tiles lie at one place"),
        (lambda a, b: sw.fuse([a, b, moved(b, (0, 1e7, 1e8))]), ValueError, "span .* PB.*tile 2"),
        (lambda a, b: sw.fuse([a, moved(b, (0, 1e300, 1e300))]), ValueError, "span .*tile 1"),
        (lambda a, b: sw.fuse([a, b[:1]]), ValueError, r"channels \[1\], and the first tile \[2\]"),
        (
            lambda a, b: sw.fuse([a, b.with_meta(channel_names=["a", "b"])]),
            ValueError,
            "channel names",
        ),
        (lambda a, b: sw.fuse([a, b.transpose()]), ValueError, "axes"),
        (lambda a, b: sw.fuse([a, b.with_meta(units=None)]), ValueError, "without a unit"),
        (lambda a, b: sw.fuse([a, b.with_meta(units="s")]), ValueError, "cannot convert"),
        (lambda a, b: sw.fuse([a, b.with_meta(affine=np.eye(4))]), ValueError, "only one has"),
        (lambda a, b: sw.fuse([a, b[:, :0]]), ValueError, "tile 1 .* empty"),
        (lambda a, b: sw.fuse([a, b], blend="soft"), ValueError, "linear, mean"),
        (lambda a, b: sw.fuse([a, b], flip="z"), ValueError, "no direction 'z'"),
        (lambda a, b: sw.fuse([a, b * 1j]), TypeError, "real numbers"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(call, error, words):
    tile = sw.asarray(Untouchable((2, 50, 60)), axes="cyx", spacing=0.5, units="um")
    with pytest.raises(error, match=words):
        call(tile, moved(tile, (0, 0, 40)))
