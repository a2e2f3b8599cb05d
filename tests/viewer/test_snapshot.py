"""Pictures without a display, and what the viewer does without napari."""

import os
import sys
import threading

import numpy as np
import pytest
from command import slabwise
from PIL import Image
from support import Chunked, Untouchable, assert_same, noise, reads_of, run_python, stored

import slabwise as sw
from slabwise.viewer import levels
from slabwise.viewer.layers.planes import Planes, prefetcher
from slabwise.viewer.pictures import drawing

VALUES = noise((3, 10, 30, 40), "u1")
GAP = drawing.GAP


def picture(array, **settings):
    with Image.open(sw.snapshot(array, "a.png", **settings)) as drawn:
        return np.asarray(drawn)


def panels(pixels, depth, height, width):
    top, below = pixels[GAP : GAP + height], pixels[2 * GAP + height :][:depth]
    return top[:, GAP:][:, :width], top[:, 2 * GAP + width :][:, :depth], below[:, GAP:][:, :width]


def test_slices_keep_their_values_and_proportions_and_only_they_are_read():
    array = stored(VALUES, (1, 2, 10, 10)).with_meta(axes="tzyx", spacing=(1, 1.5, 0.5, 0.5))
    with sw.counters() as work:
        pixels = picture(array, at={"t": -1, "z": 3, "x": 7}, size=80)
    frame = VALUES[2].repeat(6, 0).repeat(2, 1).repeat(2, 2)
    for found, expected in zip(
        panels(pixels, 60, 60, 80), (frame[18], frame[..., 14].T, frame[:, 30])
    ):
        assert_same(found, np.stack([expected] * 3, -1))
    assert work.chunks_read == 12 + 4 * (4 + 3 - 1)


def test_the_scale_bar_has_the_length_that_it_says(monkeypatch):
    texts = []
    monkeypatch.setattr(
        "PIL.ImageDraw.ImageDraw.text", lambda _, at, text, *rest: texts.append(text)
    )
    pixels = picture(sw.asarray(np.zeros((50, 200)), spacing=0.4, units="um"), size=400)
    assert "20 um" in texts
    assert (pixels == 255).all(-1).sum(1).max() == 100


@pytest.mark.parametrize("size", [40, 10])
def test_projections_lose_no_bright_voxel_and_read_once(size):
    values = np.random.default_rng(0).integers(0, 20, (8, 24, 40)).astype("f4")
    values[3, 5, 6], values[0, 23, 0], values[7, 0, 39], values[3, 5, 7] = 255, 200, 100, np.nan
    with sw.counters() as work:
        pixels = picture(stored(values, (4, 12, 20)), projection=True, limits=(0, 255), size=size)
    step = 40 // size
    blocks = (
        np.nan_to_num(values).reshape(8 // step, step, 24 // step, step, size, step).max((1, 3, 5))
    )
    expected = blocks.max(0), blocks.max(2).T, blocks.max(1)
    for found, plane in zip(panels(pixels[..., 0], *blocks.shape), expected):
        assert_same(found, plane.astype("u1"))
    assert work.chunks_read == 8


def test_channels_are_coloured_and_labels_outlined_on_their_own_grid():
    values = np.zeros((2, 40, 40), "u2")
    values[0, :10], values[1, 30:] = 500, 9
    labels = np.zeros((10, 10), "i8")
    labels[5:8, 4:7] = 2**40
    labels = sw.asarray(labels, axes="xy", spacing=4).with_meta(origin=1.5)
    pixels = picture(sw.asarray(values, axes="cyx"), labels=labels, size=40)[GAP:, GAP:][:40, :40]
    assert (pixels[0, 0].tolist(), pixels[39, 0].tolist()) == ([0, 255, 0], [255, 0, 255])
    light = pixels[10:30].max(-1)
    expected = np.zeros((20, 40), "u1")
    expected[6:18, 20:32], expected[7:17, 21:31] = 255, 76
    assert_same(light, expected)


def test_a_patient_looks_the_same_however_the_file_is_oriented():
    ras = sw.asarray(noise((20, 24, 16), "u1"), axes="xyz").with_meta(
        affine=np.diag([1, 1, 1.5, 1])
    )
    mask = sw.balls([[4, 18, 8]], like=ras, radius=3)
    expected = picture(ras, labels=mask, size=240, at={"x": 4, "y": 18, "z": 8})
    axial = np.asarray(ras)[::-1, ::-1, 8].T
    assert_same(expected[GAP + 205, GAP + 5 :: 10, 0][:20], axial[20])
    turned = sw.reorient(ras, "IPL")
    found = picture(turned, labels=mask, size=240, at={"x": 15, "y": 5, "z": 7})
    assert_same(found[:250], expected[:250])


def test_a_large_image_is_drawn_from_its_pyramid():
    saved = sw.asarray(noise((512, 512), "u1"), axes="yx").save("a.ome.zarr", chunks=64, levels=4)
    assert reads_of(lambda: picture(saved + 1, size=64)) == 1


def test_a_projection_of_a_pyramid_is_of_its_full_resolution():
    values = np.zeros((4, 128, 128), "u1")
    values[1, ::40, ::40] = 255
    saved = sw.asarray(values, axes="zyx").save("a.ome.zarr", levels=3)
    found = picture(saved, projection=True, size=32, limits=(0, 255))
    assert (panels(found[..., 0], 1, 32, 32)[0] == 255).sum() == 16


@pytest.mark.parametrize("units", [None, "um"])
@pytest.mark.parametrize("part", [np.s_[10:, 20:], np.s_[::2, ::2], np.s_[::-1]])
def test_labels_of_the_same_shape_lie_on_a_crop(part, units):
    values = VALUES[0, 0] // 128
    image = sw.asarray(values, axes="yx", units=units, spacing=2 if units else None)[part]
    expected = picture(values[part], labels=values[part], size=60)[:40]
    for labels in (values[part].astype(float), sw.asarray(values)[part]):
        assert_same(picture(image, labels=labels, size=60)[:40], expected)


def test_colours_keep_their_hues_and_one_channel_can_be_chosen():
    values = np.zeros((8, 8, 3), "u1")
    values[:4] = 200, 100, 20
    packed = values.view([(name, "u1") for name in "RGB"])[..., 0]
    for image in (values, packed):
        assert_same(picture(image, size=8)[GAP:, GAP:][:8, :8], values)
    wide = sw.asarray(values * np.uint16(9), axes="yxc")
    assert picture(wide)[GAP, GAP].tolist() == [255, 128, 26]
    assert picture(values, at={"c": 1})[GAP, GAP].tolist() == [100] * 3


def test_a_position_is_chosen_by_any_spelling_of_its_axis():
    values = np.arange(128, dtype="u1").reshape(2, 8, 8)[:, ::-1] * np.uint8([[[0]], [[1]]])
    plate = sw.asarray(values, axes=["Well", "y", "x"])
    assert_same(picture(plate, at={"well": 1}), picture(plate, at={"Well": 1}))
    assert not np.array_equal(picture(plate, at={"well": 1}), picture(plate, at={"well": 0}))


def test_no_other_file_is_replaced():
    Image.fromarray(VALUES[0, 0]).save("a.png")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        picture(VALUES)
    with pytest.raises(ValueError, match="what the snapshot shows"):
        picture("a.png", overwrite=True)
    assert_same(sw.open("a.png"), VALUES[0, 0])
    picture(VALUES, overwrite=True)
    picture(VALUES)
    assert os.listdir() == ["a.png"]


@pytest.mark.parametrize(
    ("array", "settings", "error", "message"),
    [
        (np.ones(5), {}, ValueError, "two axes"),
        (np.ones((0, 5)), {}, ValueError, "two axes"),
        (np.ones((5, 5), complex), {}, TypeError, "real numbers"),
        (np.ones((5, 5)), {"labels": np.ones((5, 4))}, ValueError, "labels have the shape"),
        (sw.asarray(Untouchable((99, 5, 5)), axes="cyx"), {}, ValueError, "99 channels"),
        (VALUES, {"at": {"q": 1}}, ValueError, "the axes are t, z, y, x"),
        (VALUES, {"at": {"t": 3}}, IndexError, "t=3"),
        (VALUES, {"limits": (5, 5)}, ValueError, "rising"),
        (VALUES, {"size": 10**6}, ValueError, "4096"),
    ],
)
def test_what_is_refused(array, settings, error, message):
    with pytest.raises(error, match=message):
        picture(array, **settings)


def test_the_command_and_no_qt():
    sw.asarray(VALUES, axes="tzyx").save("a.zarr")
    slabwise("snapshot", "a.zarr", "b.png", "--at", "t=1,z=2", "--size", "80", "--limits", "0,99")
    expected = picture("a.zarr", at={"t": 1, "z": 2}, size=80, limits=(0, 99))
    assert_same(sw.open("b.png"), expected)
    run_python("""
        import sys, slabwise as sw
        sw.snapshot("a.zarr", "c.png")
        assert not {"qtpy", "napari", "PyQt6"} & set(sys.modules)
    """)


def test_without_napari_or_a_display_one_sentence_points_to_snapshot(monkeypatch):
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.delenv("QT_QPA_PLATFORM", raising=False)
    for name in ("", "no display") if sys.platform == "linux" else ():
        monkeypatch.setenv("DISPLAY", name)
        with pytest.raises(OSError, match=r"no display.*sw\.snapshot"):
            sw.view(VALUES)
    monkeypatch.setitem(sys.modules, "napari", None)
    with pytest.raises(ImportError, match=r"slabwise\[view\].*sw\.snapshot"):
        sw.view(VALUES)


@pytest.mark.parametrize("axes", ["zyx", "tyx"])
@pytest.mark.parametrize(
    "shape", [(9000, 300, 300), (3, 10**5, 7), (4000, 5000, 6000), (9, 99, 99)]
)
def test_the_last_level_fits_a_texture_and_the_budget(shape, axes):
    array = sw.asarray(Untouchable(shape), axes=axes)._expression
    with sw.options(memory="256MB"):
        found = [array, *levels.lazy_levels(array)]
    assert max(found[-1].shape) <= 2048
    assert min(array.node.nbytes, 10**3) < found[-1].node.nbytes <= 32e6
    assert all(level.shape[0] == shape[0] for level in found[:-1])
    assert axes == "zyx" or found[-1].shape[0] == shape[0] or max(found[-1].shape[1:]) <= 128


def test_planes_index_as_numpy_does_and_see_a_replaced_store():
    (data,) = Planes.of([stored(VALUES, (1, 5, 30, 40))._expression])
    for key in np.s_[1], np.s_[-1, 2:, ::-3], np.s_[..., 4], np.s_[[2, 0], 1], np.s_[0, 1, 2, 3]:
        assert_same(np.asarray(data[key]), VALUES[key])
        assert_same(sw.asarray(data[key]), VALUES[key])
    assert_same(np.asarray(data[:, 1::2][1][::-1]), VALUES[1, 1::2][::-1])
    prefetcher.get().flush()
    sw.asarray(VALUES + 1).save("source.zarr", chunks=(1, 5, 30, 40), overwrite=True)
    with pytest.raises(OSError, match="replaced"):
        np.asarray(data[1])


def test_a_fetch_ahead_that_went_stale_is_stopped():
    values = np.broadcast_to(np.uint8(1), (50, 2000, 2000))
    fetchers, has_begun, may_go_on = set(), threading.Event(), threading.Event()

    def hold_the_second_plane(box):
        if box[0].start == 1:
            fetchers.add(threading.current_thread())
            has_begun.set()
            may_go_on.wait(20)

    source = Chunked(values, (1, 100, 200), hold_the_second_plane)
    (data,) = Planes.of([sw.asarray(source, concurrent=True)._expression])
    with sw.options(workers=2):
        np.asarray(data[0])
        assert has_begun.wait(20)
        np.asarray(data[40])
        prefetcher.get().flush()
    may_go_on.set()
    for thread in list(fetchers):
        thread.join()
    assert sum(box[0].start == 1 for box in source.asked) < 100


def test_bits_viewed_as_another_dtype():
    assert_same(sw.asarray(VALUES)[:, ::2].view("i1"), VALUES[:, ::2].view("i1"))
    with pytest.raises(TypeError, match="of its size"):
        sw.asarray(VALUES).view("u2")
