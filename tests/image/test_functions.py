"""The user's own functions and networks."""

import os
import threading
import traceback

import monai
import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage
from support import Chunked, Untouchable, assert_same, noise, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning

VALUES = noise((4, 2, 30, 41), "f4")


@pytest.fixture(autouse=True)
def _many_regions(small_regions, monkeypatch):
    monkeypatch.setattr(tuning, "smallest_shared_work", 1)
    monkeypatch.setattr(tuning, "least_regions", 16)


def movie():
    return sw.asarray(Chunked(VALUES, (3, 1, 7, 9)), axes="tcyx", spacing=(9, 1, 2, 2))


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap", "none"])
@pytest.mark.parametrize("halo", [2, 50])
def test_a_function_of_two_arrays_with_a_halo(mode, halo):
    def function(a, b, mode="reflect"):
        a += b
        return ndimage.maximum_filter(a, 2 * halo + 1, mode=mode, cval=400) > 150

    a, b = VALUES[0, 0], VALUES[1, 1]
    expected = function(a.copy(), b, mode.replace("none", "reflect"))
    result = sw.map_overlap(function, stored(a, (7, 9)), b, halo=halo, mode=mode, cval=200)
    assert_same(result, expected)
    assert_same(result[::6, 3::11], expected[::6, 3::11])
    assert_same(a, noise(VALUES.shape, "f4")[0, 0])


def test_a_block_has_one_frame_and_all_channels():
    result = sw.map_overlap(lambda a: ndimage.gaussian_filter(a, 1), movie(), halo=4)
    expected = np.concatenate([ndimage.gaussian_filter(frame[None], 1) for frame in VALUES])
    assert_same(result, expected)
    assert_same(result[:, 1], expected[:, 1])
    assert (result.axes, result.spacing) == (movie().axes, movie().spacing)
    change = sw.map_overlap(lambda a: a - np.roll(a, 1, 0), movie(), halo={"t": 1}, mode="nearest")
    assert_same(change, np.diff(VALUES, axis=0, prepend=VALUES[:1]))


def test_a_dtype_that_was_not_foreseen_is_never_cast_in_silence():
    def fussy(a):
        assert a.max() > 999
        return a / 3

    values = noise((9, 9)) + 10
    with pytest.raises(TypeError, match="float64 where uint16 was expected; pass dtype="):
        sw.map_overlap(fussy, values, halo=3).compute()
    assert_same(sw.map_overlap(fussy, values, halo=3, dtype="f4"), (values / 3).astype("f4"))


@pytest.mark.parametrize("per", ["t", ("t", "c"), "c"])
def test_each_frame_is_given_whole_and_once(per):
    axes, seen = movie()._expression.axis_numbers(per), []
    others = tuple(set(range(4)) - set(axes))

    def function(frame, mask):
        seen.append(frame.shape)
        frame -= frame.max()
        return frame * mask

    result = sw.map_frames(function, movie(), VALUES > 0, per=per, dtype="f4")
    expected = (VALUES - VALUES.max(others, keepdims=True)) * (VALUES > 0)
    assert_same(sw.maximum_filter(result, 3), ndimage.maximum_filter(expected, 3, axes=(2, 3)))
    assert seen == [tuple(np.take(VALUES.shape, others))] * np.take(VALUES.shape, axes).prod()
    seen.clear()
    assert_same(result[2, 1, 5], expected[2, 1, 5])
    assert len(seen) == 1


def test_frames_may_come_with_other_shapes():
    result = sw.map_frames(lambda one, both: both.argmax(0), movie()[:, 0], movie())
    assert_same(result, VALUES.argmax(1))


def mapped(function, array):
    yield lambda: sw.map_overlap(function, array, halo=1, dtype="f4")
    yield lambda: sw.map_frames(function, array, dtype="f4")
    yield lambda: sw.predict(array, function, 8, channels=2)


def test_results_keep_their_place_and_lose_what_described_the_old_values():
    scaled = movie().with_meta(attrs={"scale_factor": 0.5, "note": "kept"})
    for make in mapped(np.negative, scaled):
        assert (make().attrs, make().spacing) == ({"note": "kept"}, scaled.spacing)
    for result in (
        sw.map_frames(np.add, VALUES, scaled),
        sw.map_overlap(np.add, VALUES, scaled, halo=0),
    ):
        assert_same(result, 2 * VALUES)
        assert (result.axes, result.spacing) == (scaled.axes, scaled.spacing)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda a: sw.map_overlap(abs, a, depth=1), "use halo="),
        (lambda a: sw.map_overlap(abs, a, halo=1, boundary="none"), "use mode="),
        (lambda a: sw.map_frames(abs, a, axis=0), "use per="),
        (lambda a: sw.map_frames(abs, a, chunks=4), "chunks are chosen"),
        (lambda a: sw.predict(input=a, model=abs, roi_size=8), "use size="),
        (lambda a: sw.predict(a, abs, 8, mode="constant"), "use blend="),
    ],
)
def test_dask_s_and_monai_s_keywords_are_answered_with_ours(call, advice):
    with pytest.raises(TypeError, match=advice):
        call(movie())


def test_another_shape_is_refused_with_both_shapes():
    for make in mapped(lambda a: a[..., ::2], movie()):
        with pytest.raises(ValueError, match=r"given the shape \(.*\) and returned \(.*sw\.zoom"):
            make().compute()


def test_an_error_keeps_its_traceback_names_its_region_and_stops_the_work():
    calls = []

    def broken(block):
        calls.append(1)
        return {}["missing"]

    for make in mapped(broken, sw.asarray(noise((500, 2, 9, 9)), axes="tcyx")):
        calls.clear()
        with pytest.raises(
            KeyError, match=r"on the region \[\d+:\d+, 0:2, 0:[89], 0:[89]\]"
        ) as caught:
            make().save("out.zarr")
        assert traceback.extract_tb(caught.tb)[-1].name == "broken"
        assert 1 <= len(calls) <= sw.options().workers
        assert not os.listdir()


def network(rank, channels):
    torch.manual_seed(0)
    convolution = getattr(torch.nn, f"Conv{rank}d")
    layers = convolution(channels, 4, 3, padding=1), torch.nn.ReLU(), torch.nn.Dropout()
    return torch.nn.Sequential(*layers, convolution(4, 3, 3, padding=1))


@pytest.mark.parametrize(
    ("shape", "size", "settings"),
    [
        ((2, 30, 41, 25), (16, 16, 8), {}),
        ((1, 9, 40, 16), (16, 16, 16), {"overlap": 0.6, "batch_size": 3}),
        ((3, 50, 33), (12, 20), {"overlap": 0, "blend": "constant", "batch_size": 64}),
    ],
)
def test_a_network_gives_what_monai_gives(shape, size, settings):
    values, model = noise(shape, "f4") / 50, network(len(size), shape[0])
    result = sw.predict(stored(values, (7,) * len(shape)), model, size, **settings)
    found, part = result.compute(), result[1, ::13, 5:].compute()
    assert model.training
    with torch.no_grad():
        expected = monai.inferers.sliding_window_inference(
            *(torch.from_numpy(values)[None], size, settings.get("batch_size", 1), model.eval()),
            *(settings.get("overlap", 0.25), settings.get("blend", "gaussian")),
        )[0].numpy()
    assert (found.dtype, result.axes[0]) == (expected.dtype, "c")
    np.testing.assert_allclose(found, expected, 0, 1e-5)
    np.testing.assert_allclose(part, expected[1, ::13, 5:], 0, 1e-5)


@pytest.mark.parametrize("memory", ["3MB", "1GB"])
def test_a_save_runs_each_window_once_on_one_thread(memory):
    windows, threads = [], set()

    def model(batch):
        windows.extend(window.tobytes() for window in batch)
        threads.add(threading.current_thread())
        return batch - batch.mean((1, 2, 3, 4), keepdims=True)

    result = sw.predict(
        stored(noise((88, 100, 112)), (32, 32, 32)), model, 16, batch_size=4, channels=1
    )
    with sw.options(memory=memory), sw.counters() as work:
        saved = result.save("out.zarr", chunks=(1, 16, 16, 16))
    assert len(windows) == len(set(windows)) == 7 * 8 * 9
    assert (len(threads), work.bytes_spilled > 0) == (1, memory == "3MB")
    assert not os.listdir(sw.options().scratch)
    with sw.options(workers=1):
        assert_same(saved, result.compute())
    windows.clear()
    result[0, 5, 5, 13].compute()
    assert len(windows) == 2


@pytest.mark.parametrize("overlap", [(0.5, 0.25, 0), {0: 0.5, 1: 0.25}, {"x": 0.25, "y": 0.5}])
def test_an_overlap_counts_the_axes_of_the_array_and_not_of_the_result(overlap):
    def centred(batch):
        return batch - batch.mean(axis=(2, 3), keepdims=True)

    photo = sw.asarray(noise((40, 40, 3), "f4"), axes="yxc")
    expected = sw.predict(photo, centred, 16, overlap=(0.5, 0.25)).compute()
    assert_same(sw.predict(photo, centred, 16, overlap=overlap), expected)


def test_frames_planes_and_channels_find_their_places():
    result = sw.predict(movie().transpose("y", "x", "c", "t"), lambda b: b[:, ::-1] * 2, 16)
    assert (result.axes, result.spacing) == (tuple("tcyx"), (9, 1, 2, 2))
    np.testing.assert_allclose(result, VALUES[:, ::-1] * 2, 1e-6)
    planes = sw.predict(
        sw.asarray(VALUES[:, 0], axes="zyx"),
        lambda b: b.max((2, 3), keepdims=True) + 0 * b,
        (30, 41),
    )
    assert planes.axes == tuple("zcyx")
    np.testing.assert_allclose(planes[:, 0, 3, 3], VALUES[:, 0].max((1, 2)), 1e-6)
    assert sw.predict(Untouchable((10**6,) * 3), lambda b: b, 8).shape == (1, *(10**6,) * 3)


@pytest.mark.parametrize(
    "meta",
    [
        {"axes": ("well", "c", "y", "x")},
        {"axes": ("Time", "Channel", "Y", "X")},
        {"axes": "zcyx", "spatial": "yx"},
    ],
)
def test_functions_and_models_get_all_channels_of_one_well_or_frame(meta):
    plate = sw.asarray(Chunked(VALUES, (3, 1, 7, 9)), **meta)
    blurred = sw.map_overlap(lambda a: ndimage.gaussian_filter(a, 1), plate, halo=4)
    assert_same(blurred, np.concatenate([ndimage.gaussian_filter(w[None], 1) for w in VALUES]))
    shapes = set()
    swapped = sw.predict(plate, lambda batch: shapes.add(batch.shape) or batch[:, ::-1], 16)
    np.testing.assert_allclose(swapped, VALUES[:, ::-1], 1e-6)
    assert shapes == {(1, 2, 16, 16)}
    assert (swapped.axes[:2], swapped.spatial_axes) == ((plate.axes[0], "c"), (2, 3))


def test_a_model_s_channels_may_be_colours_or_an_unnamed_axis_beside_a_volume():
    tifffile.imwrite("rgb.tif", colours := noise((20, 30, 3), "u1"), photometric="rgb")
    picture = sw.open("rgb.tif").with_meta(axes="yxs")
    found = sw.predict(picture, lambda batch: batch[:, ::-1], 8)
    np.testing.assert_allclose(found, np.moveaxis(colours, -1, 0)[::-1], 1e-6)
    volumes = sw.asarray(VALUES[:, 0], axes="zyx")[None]
    assert sw.predict(volumes, lambda batch: batch, 8).axes == tuple("czyx")


def test_a_window_along_a_doubtful_axis_warns_and_along_wells_must_be_asked_for():
    with pytest.warns(UserWarning, match="'angle' is taken for space"):
        sw.predict(sw.asarray(VALUES[:, 0], axes=("angle", "y", "x")), abs, 4)
    plate = sw.asarray(VALUES[:, 0], axes=("well", "y", "x"))
    assert sw.predict(plate, abs, (4, 8, 8)).axes == ("c", "well", "y", "x")


def test_results_lose_the_attributes_that_described_the_values():
    for make in mapped(abs, movie().with_meta(attrs={"scale_factor": 0.5, "note": "kept"})):
        assert make().attrs == {"note": "kept"}


@pytest.mark.parametrize(
    "statistic",
    [
        lambda a: a.max(),
        lambda a: a - a.min("t"),
        lambda a: sw.window(a, percentiles=(1, 99)),
        lambda a: sw.keep_labels((a > 60).astype("u1"), min_size=380),
    ],
)
def test_a_held_statistic_follows_a_function_that_has_changed(statistic):
    offset = [0]
    for make in mapped(lambda a: abs(a + offset[0]), movie()):
        offset[0] = 0
        held = statistic(make())
        before = np.asarray(held)
        offset[0] = 40
        after = np.asarray(statistic(make()))
        assert not np.array_equal(after, before)
        assert_same(np.asarray(held), after)


def test_the_labels_of_a_function_are_found_once():
    calls = []
    mask = sw.map_frames(lambda frame: calls.append(1) or frame > 60, movie(), dtype=bool)
    labels = sw.label(mask)
    assert labels.count == int(labels.max()) == int(sw.keep_labels(labels, min_size=1).max())
    assert len(calls) == len(VALUES)


def test_what_is_refused():
    for call, error, message in [
        (lambda a: sw.map_overlap(a, abs, halo=1), TypeError, "takes a function"),
        (lambda a: sw.map_overlap(max, a, a[0], halo=1), ValueError, "shapes"),
        (lambda a: sw.map_overlap(abs, a, halo=-1), ValueError, "halo must be from 0"),
        (
            lambda a: sw.map_overlap(abs, a > 0, halo=1, mode="constant", cval=-1),
            ValueError,
            "hold",
        ),
        (lambda a: sw.map_overlap(lambda b: None, a, halo=1).compute(), TypeError, "NoneType"),
        (lambda a: sw.map_frames(abs, VALUES), ValueError, "'t'"),
        (lambda a: sw.map_frames(max, a, a[:2]), ValueError, "frames"),
        (lambda a: sw.predict(a, abs, 8, overlap=1), ValueError, "less than 1"),
        (lambda a: sw.predict(a, abs, 8, blend="mean"), ValueError, "gaussian, constant"),
        (lambda a: sw.predict(a, abs, (8, 8, 8)), ValueError, "3 entries"),
        (lambda a: sw.predict(a, lambda b: [b, b], 8), TypeError, "one array"),
    ]:
        with pytest.raises(error, match=message):
            call(movie())


def test_a_mask_never_becomes_numbers_because_the_trial_failed():
    movie, background = sw.asarray(noise((2, 30, 30)), axes="tyx"), np.full((30, 30), 500)
    assert sw.map_frames(lambda frame: frame > background, movie).dtype == bool
    with pytest.raises(TypeError, match="returned bool where uint16 was expected; pass dtype="):
        sw.map_frames(lambda frame: frame > frame[frame > 999].min(), movie).compute()


def test_a_statistic_that_is_computed_again_and_again_is_said():
    values = noise((8, 6, 6), "f4")
    result = sw.map_frames(np.abs, sw.asarray(values, axes="tyx"))
    with pytest.warns(UserWarning, match="persist") as said:
        frames = [frame.compute() for frame in result / result.max()]
    assert_same(np.stack(frames), np.abs(values) / np.abs(values).max())
    assert len(said) == 1


def test_frames_that_hold_several_positions_are_said():
    values = noise((2, 3, 6, 6), "f4")
    run = sw.asarray(values, axes=["position", "t", "y", "x"])
    with pytest.warns(UserWarning, match=r"per=\['position', 't'\]"):
        sw.map_frames(np.flipud, run)
    assert_same(sw.map_frames(np.flipud, run, per=["position", "t"]), values[:, :, ::-1])
    assert_same(sw.map_frames(np.flipud, run, per=["t"]), values[::-1])


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_functions_that_fail_on_a_tiny_frame_need_no_dtype(dtype):
    from skimage import filters, util

    values = np.random.default_rng(0).random((2, 40, 50)) * (200 if dtype == "u2" else 1)
    movie = sw.asarray(values := values.astype(dtype), axes="tyx")
    for function in (
        lambda frame: np.digitize(frame, filters.threshold_multiotsu(frame, 4, nbins=32)),
        lambda frame: frame / (1.0 + values[0].astype(float)),
        lambda frame: util.img_as_ubyte(frame / frame.dtype.type(200 if dtype == "u2" else 1)),
    ):
        assert_same(sw.map_frames(function, movie), np.array([*map(function, values)]))


def test_the_kind_of_a_function_s_result_can_be_stated():
    movie = sw.asarray(np.ones((2, 4, 5), "u2"), axes="tyx")
    labels = sw.map_frames(np.copy, movie, kind="labels")
    assert labels.kind == "labels"
    assert sw.map_overlap(np.copy, labels, halo=1).kind == "labels"
    assert sw.map_overlap(np.copy, labels, halo=1, kind="image").kind == "image"
    with pytest.raises(ValueError, match="kind"):
        sw.map_frames(np.copy, movie, kind="mask")
