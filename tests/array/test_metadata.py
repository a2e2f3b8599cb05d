"""A voxel keeps its place in space, and names and kinds follow the values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import slabwise as sw

SHAPE = (2, 5, 6, 7)
AFFINE = np.array([[0, 0.4, 1.5, 10], [2, 0, 0.1, -20], [0.3, 3, 0, 5], [0, 0, 0, 1]])


def scan():
    """Each voxel holds its own flat position."""
    values = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    a = sw.asarray(values, axes="tzyx", spacing=(30, 2, 3, 1.5), units=("s", "mm", "mm", "mm"))
    return a.with_meta(origin=(7, 1, 2, 3), affine=AFFINE)


def assert_in_place(a):
    original, values = scan(), a.compute()
    for index in list(np.ndindex(a.shape))[::7]:
        if values[index] < 0:
            continue
        was = dict(zip("tzyx", np.unravel_index(values[index], SHAPE)))
        for axis, name in enumerate(a.axes or ()):
            if name:
                old = "tzyx".index(name)
                place = original.origin[old] + was[name] * original.spacing[old]
                assert a.origin[axis] + index[axis] * a.spacing[axis] == pytest.approx(place)
                assert a.units[axis] == original.units[old]
        names = a.axes or [None] * a.ndim
        spatial = [(i, name) for i, name in zip(index, names) if name != "t"]
        position = [i for i, name in spatial if name or len(spatial) <= 3]
        world = a.affine @ [*position, *[0] * (3 - len(position)), 1]
        np.testing.assert_allclose(world, AFFINE @ [was["z"], was["y"], was["x"], 1], atol=1e-9)


@given(st.data())
def test_voxels_stay_in_place_through_views_and_saving(tmp_path, data):
    a = scan()
    for _ in range(2):
        a = a[data.draw(hnp.basic_indices(a.shape, allow_newaxis=True))]
        a = a.transpose(data.draw(st.permutations(range(a.ndim)))) + 0
    assert_in_place(a)
    zarr_format = data.draw(st.sampled_from([2, 3]))
    saved = a.save(tmp_path / "a.zarr", overwrite=True, zarr_format=zarr_format)
    assert saved.axes == a.axes
    assert_in_place(saved)


def test_voxels_stay_in_place_through_joining():
    a = scan()
    assert_in_place(np.pad(a[:, 1:, ::-1], [(0, 0), (2, 1), (3, 0), (1, 1)], constant_values=-1))
    assert_in_place(np.concatenate([a[:, :2], a[:, 2:]], "z"))
    assert_in_place(np.concatenate([a[:1], a[1:]]))
    assert_in_place(np.stack([a[0], a[1]]))
    assert_in_place(np.ones(7, int) * a)
    assert_in_place(a + 0 * a[0, 3])


def test_unknown_metadata_has_plain_defaults():
    a = sw.asarray(np.zeros((2, 3)))
    assert (a.axes, a.spacing, a.origin, a.units) == (None, (1, 1), (0, 0), (None, None))
    assert (a.affine, a.kind, a.attrs, a.channel_names) == (None, "image", {}, None)


def test_conflicting_operands_raise_and_say_what_to_do():
    a = sw.asarray(np.zeros((3, 3)), axes="yx")
    with pytest.raises(ValueError, match=r"axis 0 is both 'y' and 'x'.*transpose"):
        a + a.T
    with pytest.raises(ValueError, match="both"):
        np.stack([a, a.T])
    assert (a + a.T.with_meta(axes=None)).axes == ("y", "x")
    for other in (scan()[:, :-1], scan()[:, :0:-1]):
        with pytest.raises(ValueError, match=r"with_meta\(affine=None\)"):
            scan()[:, 1:] - other
    assert_in_place(scan()[:, 1:] + 0 * scan()[:, :-1].with_meta(affine=None))
    with pytest.raises(ValueError, match="different places"):
        np.stack([scan()[0, 1:], scan()[1, :-1]])


def test_labels_stay_labels_only_while_they_are():
    labels, image = sw.asarray([1, 2], kind="labels"), sw.asarray([5, 6])
    keeps = [labels[::-1], labels.astype("u2"), np.where(image > 5, labels, 0), np.pad(labels, 1)]
    loses = [labels / 2, labels > 0, image * (labels > 0), image + labels, sw.window(labels, 0, 2)]
    assert {a.kind for a in keeps} == {"labels"}
    assert {a.kind for a in loses} == {"image"}


def test_channel_names_follow_their_channels():
    a = sw.asarray(np.zeros((3, 2, 2)), axes="cyx").with_meta(channel_names=["r", "g", "b"])
    assert (a[::-2] * 2).T.channel_names == ("b", "r")
    assert np.concatenate([a[2:], a]).channel_names == ("b", "r", "g", "b")
    assert a[0].channel_names is None
    assert np.pad(a, 1).channel_names is None
    assert a.save("a.zarr").channel_names == ("r", "g", "b")


def test_ways_to_give_spacing():
    a = sw.asarray(np.zeros((2, 2, 2)), axes="tyx")
    for spacing in (0.5, (0.5, 0.5), (1, 0.5, 0.5), {"y": 0.5, "x": 0.5}):
        assert a.with_meta(spacing=spacing).spacing == (1, 0.5, 0.5)
    assert a.with_meta(axes="time, row, column").transpose("row", "time", "column").axes[0] == "row"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"axes": "yx"}, ValueError, r"names 2 axes, but the shape is \(2, 2, 2\)"),
        ({"axes": "xyx"}, ValueError, "twice"),
        ({"spacing": (1, 2)}, ValueError, "2 entries, but there are 3 axes"),
        ({"spacing": 0}, ValueError, "cannot be 0"),
        ({"origin": np.nan}, ValueError, "cannot be nan"),
        ({"spacing": "fine"}, TypeError, "numbers"),
        ({"units": 3}, TypeError, "strings"),
        ({"kind": "mask"}, ValueError, "'image' or 'labels'"),
        ({"affine": np.eye(3)}, ValueError, "4x4"),
        ({"channel_names": ["a", "b"]}, ValueError, "no axis is named 'c'"),
        ({"colour": "red"}, TypeError, "unknown metadata 'colour'"),
    ],
)
def test_bad_metadata_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        sw.asarray(np.zeros((2, 2, 2))).with_meta(**change)


def test_the_first_operand_that_has_a_place_decides_it():
    a = sw.asarray(np.zeros((6, 3)))
    assert (a[:-1] - a[1:]).origin == (0, 0)
    assert (a + a[::-1]).spacing == (1, 1)
    assert (np.ones((5, 3)) + a[1:]).origin == (a[0] + a[1:]).origin == (1, 0)
    assert (a + a.with_meta(spacing=2)).spacing == (2, 2)


def test_rolling_keeps_channel_names_with_their_channels():
    a = sw.asarray(np.zeros((3, 4)), axes="cx").with_meta(channel_names=["r", "g", "b"])
    assert np.roll(a, 1, "x").channel_names == ("r", "g", "b")
    assert np.roll(a, 1, "c").channel_names == ("b", "r", "g")
