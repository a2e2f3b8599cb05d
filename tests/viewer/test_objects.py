"""Labels that are painted on and saved, the rows of objects, and tracks, in real napari."""

import copy

import numpy as np
import pandas as pd
import pytest
from screens import colours_at, view
from support import Chunked, assert_same, noise, stored

import slabwise as sw
from slabwise.viewer import levels
from slabwise.viewer.layers.planes import prefetcher

pytestmark = pytest.mark.usefixtures("display")
LABELS = np.kron(noise((2, 3, 7, 9)) % 5, np.ones((1, 2, 20, 16), "u2")).astype("u2")
SPACE = {"axes": "tzyx", "spacing": (30, 2, 0.5, 0.5), "units": ("s", "um", "um", "um")}


@pytest.fixture(params=["one level", "stored levels", "lazy levels"])
def labels(request, monkeypatch):
    array = sw.asarray(LABELS, **SPACE, kind="labels")
    if request.param == "stored levels":
        return array.save("labels.ome.zarr", levels=3)
    if request.param == "lazy levels":
        monkeypatch.setattr(levels, "TEXTURE_EDGE", 100)
        monkeypatch.setattr(levels, "_COARSEST_EDGE", 50)
    return stored(LABELS, (1, 2, 50, 50)).with_meta(**SPACE, kind="labels")


def random_stroke(rng):
    """A function that does one of napari's edits to a layer."""
    place = [int(rng.integers(length)) for length in LABELS.shape]
    label, size, rank = int(rng.integers(9)), int(rng.integers(1, 90)), int(rng.choice([2, 2, 3]))
    voxels = tuple(rng.integers(length, size=20) for length in LABELS.shape)
    corners = [[*place[:2], *rng.integers(140, size=2)] for _ in range(4)]
    tool = rng.choice(["paint", "paint", "fill", "polygon", "voxels", "undo", "undo", "redo"])

    def stroke(layer):
        layer.brush_size, layer.n_edit_dimensions = size, 2 if tool == "polygon" else rank
        if tool == "polygon":
            layer.paint_polygon(corners, label)
        elif tool == "voxels":
            # These are all changes, so that both layers count them as a step to undo.
            layer.data_setitem(voxels, 100 + size)
        elif tool in ("undo", "redo"):
            getattr(layer, tool)()
        else:
            getattr(layer, tool)(place, label)

    return stroke


def test_every_tool_gives_what_it_gives_on_a_numpy_array(labels):
    from napari.layers import Labels

    (layer,), plain = view(labels).layers, Labels(LABELS.copy(), scale=SPACE["spacing"])
    rng, earlier = np.random.default_rng(0), []
    assert layer.editable
    for _ in range(40):
        stroke = random_stroke(rng)
        stroke(layer), stroke(plain)
        earlier.append((sw.asarray(layer), plain.data.copy()))
    for array, expected in earlier:
        assert_same(array, expected)
    assert_same(
        sw.asarray(layer)[::-1, [4, 0, 1], 3::7, ::-3], plain.data[::-1, [4, 0, 1], 3::7, ::-3]
    )
    finest = layer.data[0] if layer.multiscale else layer.data
    assert_same(np.asarray(finest[1, ::-2, 100:3:-3]), plain.data[1, ::-2, 100:3:-3])
    assert (plain.data != LABELS).mean() > 0.01
    assert_same(labels, LABELS)
    for _ in range(40):
        layer.undo()
    assert "painted" not in str(sw.asarray(layer).explain())
    assert_same(sw.asarray(layer), LABELS)


def test_a_stroke_is_on_the_screen_at_once_at_every_level_and_after_scrolling(labels):
    viewer = view(labels)
    (layer,) = viewer.layers
    layer.opacity, layer.brush_size = 1, 21
    here, places = viewer.dims.current_step[:2], np.array([(50, 56), (10, 8)]) * 0.5

    def assert_shown(*numbers):
        expected = [layer.get_color(n)[:3] * 255 if n else (0, 0, 0) for n in numbers]
        assert np.abs(colours_at(viewer, places) - expected).max() < 2

    for level in range(len(layer.data)) if layer.multiscale else [None]:
        if layer.multiscale:
            layer.locked_data_level = level
        if (layer.data[level] if layer.multiscale else layer.data).shape[1] < LABELS.shape[1]:
            continue
        layer.paint((*here, 50, 56), 77)
        assert_shown(77, LABELS[here][10, 8])
        viewer.dims.set_current_step(0, 1)
        assert_shown(*LABELS[1, here[1]][[50, 10], [56, 8]])
        viewer.dims.set_current_step(0, 0)
        assert_shown(77, LABELS[here][10, 8])
        layer.undo()
        assert_shown(*LABELS[here][[50, 10], [56, 8]])


def test_the_mouse_paints_an_unused_label_and_reads_nothing_more(labels):
    from napari.utils._test_utils import read_only_mouse_event
    from napari.utils.interactions import (
        mouse_move_callbacks,
        mouse_press_callbacks,
        mouse_release_callbacks,
    )
    from napari.utils.key_bindings import KeymapHandler

    viewer = view(labels)
    (layer,), keys = viewer.layers, KeymapHandler()
    keys.keymap_providers = [layer]
    keys.press_key("M")
    layer.mode, layer.brush_size = "paint", 1
    prefetcher.get().flush()
    steps = ("press", mouse_press_callbacks, 60), ("move", mouse_move_callbacks, 70)
    with sw.counters() as work:
        for kind, send, x in (*steps, ("release", mouse_release_callbacks, 70)):
            position = layer.data_to_world((0, 3, 64, x))
            send(
                layer,
                read_only_mouse_event(
                    type=f"mouse_{kind}",
                    position=position,
                    button=1,
                    is_dragging=True,
                    dims_displayed=[2, 3],
                ),
            )
    expected = LABELS.copy()
    expected[0, 3, 64, 60:71] = 5
    assert_same(sw.asarray(layer), expected)
    assert layer.multiscale or work.chunks_read == 0


def test_a_stroke_in_a_huge_array_reads_only_what_is_under_it():
    source = Chunked(np.broadcast_to(np.uint32(3), (500, 40_000, 40_000)), (1, 500, 500))
    with sw.options(memory="64MB"):
        from slabwise.viewer.inputs import sort_out
        from slabwise.viewer.layers.making import make_layers

        ((layer, _),) = make_layers(sort_out([("labels", sw.asarray(source, axes="zyx"))]))[1]
        layer.brush_size = 1
        layer.paint((7, 30_100, 200), 9)
        assert_same(sw.asarray(layer)[7, 30_100, 199:202], np.array([3, 9, 3], "u4"))
    assert {(box[1].start // 500, box[2].start // 500) for box in source.asked} == {(60, 0)}


@pytest.mark.parametrize("path", ["fixed.nii.gz", "fixed.zarr", "fixed.h5"])
def test_a_painted_scan_is_saved_with_its_own_axes_and_affine(path):
    values = (noise((20, 30, 9)) % 3).astype("u1")
    affine = [[0, -1, 0, 5], [2, 0, 0, -7], [0, 0, 3, 1], [0, 0, 0, 1]]
    sw.asarray(values, axes="xyz").with_meta(affine=affine).save("mask.nii")
    mask = sw.open("mask.nii")
    layer = view(labels=mask).layers[0]
    layer.brush_size = 1
    layer.paint((4, 25, 11), 8)
    values[11, 25, 4] = 8
    assert layer.save(path, plugin="slabwise") == [path]
    saved = sw.open(path)
    values = values.transpose(["xyz".index(name) for name in saved.axes])
    assert_same(saved, values)
    np.testing.assert_allclose(saved.transpose([saved.axes.index(n) for n in "xyz"]).affine, affine)
    with pytest.raises(OSError, match="the expression reads"):
        layer.save("mask.nii", plugin="slabwise")
    assert_same(sw.open("mask.nii"), (noise((20, 30, 9)) % 3).astype("u1"))


def test_a_mask_that_lacks_an_axis_comes_back_without_it_and_a_copy_keeps_its_own_edits():
    from napari.layers import Layer

    mask = sw.asarray(LABELS[:, 0] > 2, axes="tyx")
    layer = view(sw.asarray(LABELS, **SPACE), mask).layers[1]
    layer.brush_size = 1
    layer.paint((1, 0, 5, 6), 2)
    data, state, kind = layer.as_layer_data_tuple()
    twin = Layer.create(copy.deepcopy(data), state, kind)
    twin.data[0, 0, 7, 7] = 3
    expected = (LABELS[:, 0] > 2).astype("u1")
    expected[1, 5, 6] = 2
    assert_same(sw.asarray(layer), expected)
    assert (sw.asarray(layer).axes, sw.asarray(layer).kind) == (tuple("tyx"), "labels")
    twin.save("twin.zarr")
    expected[0, 7, 7] = 3
    assert_same(sw.open("twin.zarr"), expected)


def test_labels_that_napari_made_are_saved_in_their_place():
    from napari.layers import Labels

    Labels(LABELS[0], scale=(2, 1, 1), axis_labels=tuple("zyx"), units=["um"] * 3).save(
        "a.ome.zarr"
    )
    saved = sw.open("a.ome.zarr")
    assert_same(saved, LABELS[0])
    assert (saved.spacing, saved.kind) == ((2, 1, 1), "labels")


def test_what_cannot_be_painted_is_refused():
    data = view(labels=LABELS).layers[0].data
    for key in (np.s_[0, 0, ::2], np.s_[[0, 1]], (np.array([2]),) * 4):
        with pytest.raises(IndexError, match=r"paint|outside"):
            data[key] = 1
    with pytest.raises(OverflowError):
        data[0, 0, 0, 0] = 2**16
    assert_same(sw.asarray(data), LABELS)


def hovering(viewer, layer, voxel):
    viewer.dims.current_step = voxel
    position = layer.data_to_world(voxel)
    return layer.get_status(position, dims_displayed=list(viewer.dims.displayed), world=True)[
        "value"
    ]


def test_an_object_shows_the_row_of_its_frame(labels):
    table = sw.measure(labels, properties=["area"]).assign(id=lambda t: t.index + 2**60 + 1)
    table = table[(table.label != 4) | (table.frame == 0)]
    viewer = view(LABELS, LABELS > 0, labels, table)
    assert len(viewer.layers) == 3
    for frame, label in np.ndindex(2, 5):
        voxel = (
            frame,
            *(np.argwhere(LABELS[frame, ::2, ::20, ::16] == label)[0] * (2, 20, 16) + (0, 10, 8)),
        )
        said = hovering(viewer, viewer.layers[2], voxel).partition("; ")[2]
        rows = table[(table.label == label) & (table.frame == frame)]
        if len(rows):
            area = (LABELS[frame] == label).sum()
            assert said == f"frame: {frame}, area: {area}, id: {rows.id.iloc[0]}"
        else:
            assert said == ("no rows in the table" if label else "")


def test_tables_go_with_labels_in_their_order_and_not_in_doubt():
    import napari

    first, second = (sw.asarray(LABELS[t, 0] + 1, axes="yx", kind="labels") for t in (0, 1))
    tables = [sw.measure(own).assign(of=name) for own, name in ((first, "A"), (second, "B"))]
    viewer = view(first, second, *tables)
    assert [hovering(viewer, layer, (5, 5))[-5:] for layer in viewer.layers[:2]] == [
        "of: A",
        "of: B",
    ]
    viewer.close()
    viewer = view(first, second, tables[1])
    assert not any("of:" in hovering(viewer, layer, (5, 5)) for layer in viewer.layers[:2])
    first.save("first.ome.zarr"), tables[0].to_csv("first.csv", index=False)
    viewer.close()
    viewer = napari.Viewer()
    viewer.open("first.ome.zarr", plugin="slabwise"), viewer.open("first.csv", plugin="slabwise")
    assert hovering(viewer, viewer.layers[0], (5, 5)).endswith("of: A")


@pytest.mark.parametrize(
    ("ids", "shown"),
    [
        ([7, 0, 7, 0, -1], [7, 0, 7, 0]),
        ([7, 0, 7, 0, ""], [7, 0, 7, 0]),
        (["b", "a", "b", "a", "None"], [0, 1, 0, 1]),
        ([2**60 + 1, 2**60, 2**60 + 1, 2**60, -1], [0, 1, 0, 1]),
    ],
)
def test_a_table_with_track_ids_has_its_tracks_drawn(ids, shown):
    places = {"FRAME": [1, 0, 0, 1, 1], "y": [10, 30, 10, 30, 20], "x": [50, 10, 10, 50, 30]}
    table = pd.DataFrame({**places, "TRACK_ID": ids, "mass": [1, 2, 3, 4, 5], "note": "text"})
    table.to_csv("spots.csv", index=False)
    image = sw.asarray(np.zeros((2, 40, 60), "u1"), axes="tyx", spacing=(30, 0.5, 0.25))
    viewer = view(image, "spots.csv")
    _, points, tracks = viewer.layers
    assert (type(tracks).__name__, tracks.name, len(points.data)) == ("Tracks", "spots tracks", 5)
    rows = sorted(zip(shown, *places.values(), table.mass))
    assert np.column_stack([tracks.data, tracks.features.mass]).tolist() == list(map(list, rows))
    points.visible, tracks.tail_width, tracks.colormap = False, 5, "hsv"
    viewer.dims.set_current_step(0, 1)
    is_lit = colours_at(viewer, np.array([(10, 40), (30, 40), (20, 30)]) * (0.5, 0.25)).any(1)
    assert is_lit.tolist() == [True, True, False]


def kinds_of(*given):
    viewer = view(*given)
    kinds = [type(layer).__name__ for layer in viewer.layers]
    viewer.close()
    return kinds


def test_tracks_that_napari_cannot_draw_leave_the_points_and_a_warning():
    plate = sw.asarray(LABELS, axes=("well", "t", "y", "x"))
    table = pd.DataFrame({"well": 1, "frame": [0, 1], "y": 3, "x": 4, "track_id": 1})
    with pytest.warns(UserWarning, match="without its tracks"):
        assert kinds_of(plate, table) == ["Image", "Points"]
    assert kinds_of(LABELS[0, 0], table.drop(columns=["frame", "well"])) == ["Image", "Points"]
    assert kinds_of(table.assign(z=2)) == ["Points", "Tracks"]
