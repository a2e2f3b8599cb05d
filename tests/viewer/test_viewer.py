"""Real napari on a virtual screen: its pixels, and the chunks that are read for them."""

import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from screens import colours_at, run_until, view
from support import CORPUS, Chunked, assert_same, noise, require_corpus, run_python, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.viewer import levels
from slabwise.viewer.layers.planes import prefetcher

pytestmark = pytest.mark.usefixtures("display")
SHAPE = (5, 12, 40, 60)
MOVIE = noise(SHAPE) // 64
SPACE = {"axes": "tzyx", "spacing": (30, 2, 0.5, 0.25), "units": ("s", "um", "um", "um")}


@pytest.fixture(autouse=True)
def _pauses_only_on_request(monkeypatch):
    """The planes that are prefetched after a pause wait for the test to flush the prefetcher."""
    monkeypatch.setattr(tuning, "prefetch_pause_s", 3600)


def movie():
    return stored(MOVIE, (1, 1, 20, 30)).with_meta(**SPACE, origin=(0, 10, -3, 7))


def assert_shows(viewer, layer, plane):
    """Every voxel of the plane, but for its last rows, where the scale bar may lie."""
    voxels = np.moveaxis(np.indices(plane.shape), 0, -1)[:-6]
    found = colours_at(viewer, voxels * layer.scale[-2:] + layer.translate[-2:])[..., 0]
    low, high = layer.contrast_limits
    assert np.abs(found - np.clip((plane[:-6] - low) / (high - low), 0, 1) * 255).max() < 2


def test_a_frame_of_a_function_is_computed_once_while_it_is_on_the_screen():
    seen = []

    def flipped(frame):
        seen.append(next(t for t, own in enumerate(MOVIE) if np.array_equal(own, frame)))
        return frame[::-1]

    viewer = view(sw.map_frames(flipped, movie(), dtype=MOVIE.dtype))
    for z in range(SHAPE[1]):
        viewer.dims.set_current_step(1, z)
        prefetcher.get().flush()
    assert_shows(viewer, viewer.layers[0], MOVIE[0, 0])
    assert 0 in seen
    assert len(seen) == len(set(seen))


def test_an_expression_is_shown_in_its_place_and_a_step_reads_only_what_is_near():
    shown = sw.window(movie(), 100, 900)
    expected = np.asarray(sw.window(MOVIE, 100, 900))
    with sw.counters() as first:
        viewer = view(shown)
        prefetcher.get().flush()
    (layer,) = viewer.layers
    assert (layer.name, viewer.dims.axis_labels) == ("source", tuple("tzyx"))
    assert (tuple(layer.scale), tuple(layer.translate)) == (SPACE["spacing"], (0, 10, -3, 7))
    assert list(map(str, layer.units)) == ["second", *["micrometer"] * 3]
    assert_shows(viewer, layer, expected[0, 6])
    assert first.chunks_read == 4 * (1 + 3)
    # The plane, two more in that direction, and the other neighbours that are not held yet.
    for axis, index, place, count in (1, 1, (0, 1), 1 + 1 + 2), (0, 2, (2, 1), 1 + 2 + 2):
        with sw.counters() as step:
            viewer.dims.set_current_step(axis, index)
            prefetcher.get().flush()
        assert_shows(viewer, layer, expected[place])
        assert step.chunks_read == 4 * count


def test_plain_napari_layers_stay_lazy():
    import napari

    viewer, array = napari.Viewer(), movie()
    with sw.counters() as work:
        layer = viewer.add_image(array + 1)
        viewer.dims.current_step = (3, 2, 0, 0)
        assert_shows(viewer, layer, MOVIE[3, 2] + 1)
        masks = viewer.add_labels(array > 500), viewer.add_labels(array // 100)
    assert [mask.get_value((3, 2, 5, 6)) for mask in masks] == [
        MOVIE[3, 2, 5, 6] > 500,
        MOVIE[3, 2, 5, 6] // 100,
    ]
    assert work.chunks_read <= 4 * 4


def test_points_keep_to_their_well_and_follow_axes_in_capitals():
    labels = np.zeros((3, 2, 9, 7), "i4")
    labels[2, 1, 6, 4] = labels[0, 0, 1, 3] = 1
    plate = sw.asarray(labels, axes=("Well", "Time", "X", "Y"), kind="labels")
    sw.measure(plate).to_csv("table.csv", index=False)
    viewer = view(plate, spots="table.csv")
    assert viewer.layers["spots"].data.tolist() == [[0, 0, 3, 1], [2, 1, 4, 6]]


def test_channels_labels_and_points_meet_by_axis_name():
    values = np.zeros((3, 8, 2, 30, 40), "u2")
    values[:, :, 0, 2:8, 2:8], values[:, :, 1, 2:8, 12:18] = 900, 300
    spacing, units = (1, 2, 1, 0.5, 0.5), ("s", "um", None, "um", "um")
    image = sw.asarray(values, axes="tzcyx", spacing=spacing, units=units)
    coarse = np.zeros((20, 15, 3), "i4")
    coarse[12:15, 1:4, 1] = 7
    labels = sw.asarray(coarse, axes="xyt", spacing=(1000, 1000, 1), units=("nm", "nm", "s"))
    mask = np.zeros((8, 30, 40), bool)
    mask[4, 14:20, 2:8] = True
    table = pd.DataFrame({"Frame": [1, 2], "z": 4, "y": 16, "x": [15, 25], "size": [3, 4]})
    viewer = view(
        cells=image.with_meta(channel_names=("DNA", "actin")),
        ids=labels.with_meta(kind="labels"),
        mask=mask,
        spots=table,
    )
    kinds = [(layer.name, type(layer).__name__) for layer in viewer.layers]
    assert kinds == [
        *[("cells DNA", "Image"), ("cells actin", "Image")],
        *[("ids", "Labels"), ("mask", "Labels"), ("spots", "Points")],
    ]
    viewer.layers["spots"].face_color, viewer.layers["spots"].size = "blue", 3
    places = np.array([(4, 4), (4, 14), (4, 26), (16, 4), (16, 15), (16, 25)]) * 0.5
    viewer.dims.set_point(0, 1)
    green, magenta, label, masked, spot, later = colours_at(viewer, places).tolist()
    assert (green, magenta, spot, later) == ([0, 255, 0], [255, 0, 255], [0, 0, 255], [0, 0, 0])
    assert np.allclose(label, viewer.layers["ids"].get_color(7)[:3] * 127.5, atol=2)
    assert any(masked)
    viewer.dims.set_point(1, 0)
    assert colours_at(viewer, places).any(1).tolist() == [True] * 3 + [False] * 3
    assert viewer.layers["spots"].features["size"].tolist() == [3, 4]


def test_stored_levels_limits_and_labels_are_used():
    values = noise((4, 64, 96)) // 64
    saved = sw.asarray(values, axes="zyx", spacing=(9, 1, 1)).save("a.ome.zarr", levels=3)
    (saved > 500).astype("u1").with_meta(kind="labels").save("a.ome.zarr", "labels/bright")
    viewer = view("a.ome.zarr", part=saved[:, 8:40, ::-1] * 2 - saved.min())
    image, part, bright = viewer.layers
    limits = np.percentile(values, (0.1, 99.9), method="nearest").tolist()
    assert (image.contrast_limits, bright.name, len(bright.data)) == (limits, "bright", 3)
    coarse = sw.open("a.ome.zarr", level=2).compute()
    assert_same(image.data[2], coarse)
    assert_same(part.data[2], coarse[:, 2:10, ::-1] * 2 - values.min())
    part.visible = bright.visible = False
    assert_shows(viewer, image, values[2])
    viewer.dims.ndisplay = 3
    assert viewer.screenshot(flash=False)[..., :3].any()
    assert image.data_level == 0


def test_lazy_levels_bound_a_zoomed_in_a_zoomed_out_and_a_3d_view(monkeypatch):
    monkeypatch.setattr(tuning, "prefetched_steps", 0)
    ramp = np.broadcast_to((np.arange(20_000) // 100).astype("u1"), (24, 5000, 20_000))
    source = Chunked(ramp, (1, 1000, 1000))
    with sw.options(memory="32MB"):
        viewer = view(sw.asarray(source, axes="zyx"))
        (layer,) = viewer.layers
        assert {box[0].start for box in source.asked} == {12}
        layer.contrast_limits = 0, 255
        found = colours_at(viewer, [(2500, 3050), (100, 15_050)])[:, 0]
        assert np.abs(found - (30, 150)).max() <= 1
        viewer.scene.camera.center, viewer.scene.camera.zoom = (2500, 10_500), 2
        viewer.screenshot(flash=False)
        source.asked.clear()
        viewer.dims.set_current_step(0, 3)
        assert source.asked == [np.s_[3:4, 2000:3000, 10_000:11_000]]
        viewer.dims.ndisplay = 3
        viewer.reset_view()
        assert viewer.screenshot(flash=False)[..., :3].any()
    volume = layer.data[layer.data_level]
    assert volume.size <= 4e6
    assert max(volume.shape) <= levels.TEXTURE_EDGE


def test_a_hand_on_the_slider_does_not_wait_and_stale_steps_are_skipped():
    from qtpy.QtCore import QEventLoop, QTimer

    gate, values = threading.Event(), noise((200, 20, 30), "u1")
    source = Chunked(values, (1, 20, 30))
    viewer = view(source)
    loop, readers = QEventLoop(), set()

    def hold(box):
        readers.add(threading.current_thread())
        gate.wait(20)

    def drag():
        # napari reads the first step before it tells us of it, and so on the main thread.
        viewer.dims.set_current_step(0, 5)
        prefetcher.get().flush()
        source.asked.clear()
        source.on_read = hold
        for index in range(10, 60):
            viewer.dims.set_current_step(0, index)
        loop.quit()

    QTimer.singleShot(0, drag)
    loop.exec()
    assert len(source.asked) <= 2
    assert threading.main_thread() not in readers
    gate.set()
    run_until(lambda: viewer.layers[0].loaded)
    prefetcher.get().flush()
    assert_shows(viewer, viewer.layers[0], values[59])
    assert len(source.asked) <= 10


def test_dropped_files_open_lazily_through_the_plugin():
    import napari

    from slabwise.formats import kinds

    manifest = (Path(sw.__file__).parent / "napari.yaml").read_text()
    assert all(f'"*{suffix}"' in manifest for kind in kinds.KINDS for suffix in kind.suffixes)
    movie().save("a.h5", chunks=(1, 1, 40, 60))
    Path("spots.csv").write_text("frame,z,y,x\n0,1,2,3\n")
    viewer = napari.Viewer()
    with sw.counters() as work:
        (layer,) = viewer.open("a.h5", plugin="slabwise")
        prefetcher.get().flush()
    assert work.chunks_read <= 7
    assert tuple(layer.scale) == SPACE["spacing"]
    assert_shows(viewer, layer, MOVIE[viewer.dims.current_step[:2]])
    (points,) = viewer.open("spots.csv", plugin="slabwise")
    assert (points.data.tolist(), tuple(points.scale)) == ([[0, 1, 2, 3]], SPACE["spacing"])


def test_an_instrument_s_files_open_by_drag_and_drop():
    import napari

    require_corpus()
    viewer = napari.Viewer()
    for name, count in {"czi/xyz__multiple_images.czi": 2, "bdv/Hela_full.xml": 1}.items():
        layers = viewer.open(CORPUS / name, plugin="slabwise")
        assert len(layers) == count
        assert layers[-1].scale[-1] == pytest.approx(sw.open(CORPUS / name, -1).spacing[-1])
        viewer.layers.clear()


@pytest.mark.parametrize("way", ["view", "slices", "plugin"])
@pytest.mark.parametrize("orientation", ["RAS", "ALS"])
@pytest.mark.slow
def test_scans_masks_and_centroids_meet_in_the_patient(way, orientation):
    import napari

    values = np.zeros((20, 30, 9), "u1")
    values[14:17, 22:25, 3:6] = 200
    scan = sw.asarray(values, axes="xyz").with_meta(affine=np.diag([1, 1, 2, 1]))
    sw.reorient(scan, orientation).save("scan.nii")
    sw.reorient(scan, "LPS").save("mask.nii")
    scan, mask = sw.open("scan.nii"), sw.open("mask.nii")
    if way == "plugin":
        viewer = napari.Viewer()
        viewer.open("scan.nii", plugin="slabwise"), viewer.open("mask.nii", plugin="slabwise")
    elif way == "slices":
        viewer = view(scan[..., 4], mask[..., 4])
    else:
        table = sw.measure(sw.label(scan), physical=orientation == "RAS")
        viewer = view(scan, mask, table)
        viewer.layers[2].face_color, viewer.layers[2].size = "white", 3
    viewer.canvas.overlays.scale_bar.visible, centres = False, []
    viewer.reset_view()
    for shown in viewer.layers:
        for layer in viewer.layers:
            layer.visible = layer is shown
        is_lit = viewer.screenshot(flash=False)[..., 0] > 100
        middle = np.argwhere(is_lit).mean(0) - np.divide(is_lit.shape, 2)
        centres.append(middle / viewer.scene.camera.zoom)
    # In front and on the patient's right, which is up and on the left.
    np.testing.assert_allclose(centres, [(-8.5, -5.5)] * len(centres), atol=0.2)


def test_a_coarse_level_shows_the_block_that_holds_the_plane():
    values = np.broadcast_to(np.arange(11, dtype="u1")[:, None, None] // 4 * 100, (11, 64, 64))
    viewer = view(sw.asarray(values, axes="zyx").save("a.ome.zarr", levels=3))
    viewer.layers[0].locked_data_level, viewer.layers[0].contrast_limits = 2, (0, 255)
    for z in range(11):
        viewer.dims.set_current_step(0, z)
        assert colours_at(viewer, [(30, 30)])[0, 0] == values[z, 0, 0]


def test_the_widget_follows_a_layer_s_data_axes_and_range():
    import napari

    viewer, values = napari.Viewer(), np.ones((5, 20, 20), "u2")
    layer = viewer.add_image(
        values * 2, axis_labels=tuple("tyx"), rotate=30, contrast_limits=(0, 9)
    )
    widget = viewer.window.add_plugin_dock_widget("slabwise")[1]
    values[0, :5] = 4000
    layer.data = values
    viewer.dims.set_current_step(0, 0)
    run_until(lambda: widget.threshold_slider.maximum() >= 4000)
    widget.threshold_slider.setValue(2000)
    run_until(lambda: widget.preview)
    assert np.allclose(widget.preview.data_to_world((1, 2, 3)), layer.data_to_world((1, 2, 3)))
    widget.save("mask.tif")
    run_until(lambda: widget.button.text() != "Stop")
    assert_same(sw.open("mask.tif"), (values > 2000).astype("u1"))
    assert sw.open("mask.tif").axes == tuple("tyx")


@pytest.mark.parametrize("is_ours", [True, False])
def test_the_widget_previews_lazily_and_saves_on_another_thread(is_ours):
    import napari

    threads = set()
    source = Chunked(MOVIE, (1, 1, 40, 60), lambda box: threads.add(threading.current_thread()))
    viewer = view(sw.asarray(source, **SPACE)) if is_ours else napari.Viewer()
    if not is_ours:
        viewer.add_image(sw.asarray(source), scale=SPACE["spacing"])
    widget = viewer.window.add_plugin_dock_widget("slabwise")[1]
    plane = MOVIE[viewer.dims.current_step[:2]]
    assert widget.histogram.counts.sum() == plane.size
    widget.threshold_slider.setValue(400)
    run_until(lambda: widget.preview)
    viewer.layers[0].visible = False
    viewer.reset_view()
    assert_shows(viewer, widget.preview, plane > 400)
    widget.window_slider.setValue((200, 600))
    run_until(lambda: widget.preview.colormap.name == "gray")
    assert_shows(viewer, widget.preview, np.asarray(sw.window(plane, 200, 600)))
    prefetcher.get().flush()
    assert len(source.asked) <= 7
    threads.clear()
    for said in ("Saved", "Not saved"):
        widget.save("out.zarr")
        run_until(lambda: widget.button.text() != "Stop")
        assert widget.status.text().startswith(said)
    assert threading.main_thread() not in threads
    assert_same(sw.open("out.zarr"), sw.window(MOVIE, 200, 600))
    assert sw.open("out.zarr").spacing == SPACE["spacing"]


def test_a_save_shows_progress_and_can_be_stopped():
    reads, holders, was_stopped = itertools.count(), set(), threading.Event()

    def hold_halfway(box):
        if next(reads) > 4000 and not was_stopped.is_set():
            holders.add(threading.current_thread())
            was_stopped.wait(30)

    source = Chunked(np.broadcast_to(MOVIE[0, 0], (400, 400, 40, 60)), (1, 20, 40, 60))
    widget = view(source).window.add_plugin_dock_widget("slabwise")[1]
    widget.threshold_slider.setValue(400)
    source.on_read = hold_halfway
    widget.save("out.zarr")
    run_until(lambda: widget.progress.value() > 0)
    widget.button.click()
    run_until(lambda: widget.button.text() != "Stop")
    was_stopped.set()
    for thread in list(holders):
        thread.join()
    assert (widget.status.text(), os.listdir()) == ("Stopped; nothing was saved", [])


@pytest.mark.parametrize("name", ["tiff/xyzct-mitosis.tif", "nifti/CT_pitch.nii.gz"])
def test_real_files_keep_their_proportions_in_3d(name):
    require_corpus()
    array = sw.open(CORPUS / name)
    viewer = view(array >= array.min())
    viewer.canvas.overlays.scale_bar.visible = False
    viewer.dims.ndisplay = 3
    viewer.scene.camera.set_view_direction((0, 1, 0), (1, 0, 0))
    is_lit = viewer.screenshot(flash=False)[..., :3].any(-1)
    extent = {n: k * step for n, k, step in zip(array.axes, array.shape, array.spacing)}
    ratio = is_lit.any(1).sum() / is_lit.any(0).sum()
    assert ratio == pytest.approx(extent["z"] / extent["x"], rel=0.03)


def test_a_script_waits_for_the_window_and_a_notebook_does_not():
    code = """
        import numpy as np, slabwise as sw, napari
        from napari.qt import get_qapp
        from qtpy.QtCore import QTimer
        app = get_qapp()
        told = set()
        def close():
            if app.thread().loopLevel():
                # The timer may fire again before the window has closed.
                told.add("closing")
                app.closeAllWindows()
        timer = QTimer(timeout=close, interval=50)
        timer.start()
        sw.view(np.eye(9))
        timer.stop()
        print(*told, "closed")
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.enable_gui = lambda self, gui: None
        InteractiveShell.instance().run_cell("import slabwise as sw; v = sw.view([[1, 2], [3, 4]])")
        print(len(napari.current_viewer().layers))
    """
    assert run_python(code).stdout.split() == ["closing", "closed", "1"]
