"""Balls equal their definition."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Untouchable, assert_same

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.kernels.cpu import jit


def brute_force(points, shape, radii, steps=1):
    """Row number + 1 of the nearest centre whose ball holds each voxel."""
    voxels = np.moveaxis(np.indices(shape), 0, -1)
    labels, best = np.zeros(shape, "i4"), np.full(shape, np.inf)
    for number, (point, radius) in enumerate(zip(points, radii), 1):
        away = (voxels - point) * steps
        distances = (away**2).sum(-1)
        is_round = np.ptp(radius) == 0
        inside = (
            distances <= np.max(radius) ** 2 if is_round else ((away / radius) ** 2).sum(-1) <= 1
        )
        wins = inside & (distances < best)
        labels[wins], best[wins] = number, distances[wins]
    return labels


@settings(max_examples=settings().max_examples // 2)
@pytest.mark.filterwarnings("ignore:.*balls lie outside")
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.booleans(), st.data())
def test_any_region_equals_the_definition(small_regions, monkeypatch, shape, compiles, data):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: compiles)
    monkeypatch.setattr(tuning, "smallest_ball_bin_edge", 4)
    monkeypatch.setattr(tuning, "balls_at_once", 5)
    rng, rank = np.random.default_rng(data.draw(st.integers(0, 999))), len(shape)
    points = rng.uniform(-6, np.add(shape, 6), (data.draw(st.integers(0, 25)), rank))
    points = points.round(data.draw(st.sampled_from([0, 0, 1, 9])))
    radius = data.draw(st.sampled_from([0, 1, 2.5, 5, 60, (2, 5, 3)[:rank]]))
    spacing = data.draw(st.sampled_from([None, 0.1, (2, 0.5, 1)[:rank]]))
    expected = brute_force(points, shape, [radius] * len(points), spacing or 1)
    key = tuple(data.draw(st.slices(n)) for n in shape)
    assert_same(sw.balls(points, shape, radius, spacing=spacing), expected > 0)
    assert_same(sw.balls(points, shape, radius, spacing=spacing, ids=True)[key], expected[key])


TABLE = pd.DataFrame(
    {
        "ID": [10, 20, 30, 20],
        "Frame": [0, 0, 2, 7],
        "z": [2, 2, 1.5, 0],
        "y": [5, 5, 9, 0],
        "x": [4, 8, 0.25, 0],
        "size": [3, 3, 1.5, 9],
    }
)


def expected_frame(frame, shape, radii=None):
    rows = TABLE[TABLE.Frame == frame]
    numbers = brute_force(rows[list("zyx"[-len(shape) :])].to_numpy(), shape, radii or rows["size"])
    return np.r_[0, rows.ID].astype("i4")[numbers]


@pytest.mark.parametrize("rank", [2, 3])
def test_frames_ids_and_radii_from_a_table(rank, small_regions):
    table, shape = TABLE if rank == 3 else TABLE.assign(z=0), (5, 12, 13)[-rank:]
    movie = sw.balls(table, (3, *shape), "SIZE", ids="id")
    assert_same(movie, [expected_frame(t, shape) for t in range(3)])
    assert_same(movie[::2], [expected_frame(t, shape) for t in (0, 2)])
    assert (movie.axes, movie.kind) == (("t", *"zyx"[-rank:]), "labels")
    assert_same(sw.balls(TABLE, shape, 2, frame=2), expected_frame(2, shape, [2]) > 0)


def test_like_gives_the_grid_and_world_units_are_converted():
    like = sw.asarray(
        Untouchable((13, 12, 5, 2, 3)), axes="xyzct", spacing=(0.5, 0.5, 2), units="µm"
    )
    like = like.with_meta(origin=(10, 20, 30))
    in_voxels = sw.balls(TABLE, like=like, radius=3, spacing=like.spacing[:3], ids="ID")
    assert (in_voxels.axes, in_voxels.origin) == (tuple("xyzt"), (10, 20, 30, 0))
    points = TABLE[["x", "y", "z"]][:2].to_numpy()
    assert_same(in_voxels[..., 0], 10 * brute_force(points, (13, 12, 5), [3, 3], (0.5, 0.5, 2)))
    world = pd.DataFrame(
        {
            f"{n} [mm]": (TABLE[n] * s + o) / 1000
            for n, s, o in zip("xyz", like.spacing, like.origin)
        }
    )
    world = world.assign(frame=TABLE.Frame)
    expected = sw.balls(TABLE, like=like, radius=2.9, spacing=like.spacing[:3]).compute()
    assert_same(sw.balls(world, like=like, radius=2.9, coords="world"), expected)
    assert_same(
        sw.balls(world, like=like[::-1], radius=2.9, coords="world", frame=0),
        expected[::-1, ..., 0],
    )
    with pytest.raises(ValueError, match='in millimeter, not in voxels; pass coords="world"'):
        sw.balls(world, like=like)


def test_a_million_points_in_a_huge_image():
    points = np.random.default_rng(0).uniform(0, 4000, (10**6, 3))
    points[123] = 2000
    near = np.flatnonzero((np.abs(points - 2000) < 40).all(axis=1))
    expected = np.r_[0, near + 1].astype("i4")[
        brute_force(points[near] - 1970, (60,) * 3, [5] * len(near))
    ]
    assert_same(sw.balls(points, (10**5,) * 3, ids=True)[1970:2030, 1970:2030, 1970:2030], expected)


@pytest.mark.parametrize(
    ("points", "arguments", "message"),
    [
        (TABLE, {"shape": (5, 5, 5)}, "frames 0 to 7; choose one with frame="),
        (TABLE.assign(ID=[0, 1, 2, 3]), {"shape": (5,) * 4, "ids": "ID"}, "id_offset=1"),
        (TABLE, {"shape": (5,) * 4, "ids": "size"}, "whole numbers"),
        (TABLE, {"shape": (5,) * 4, "radius": "r"}, "no column 'r'; its columns are"),
        (TABLE.assign(y=[1, 2, "a", 4]), {"shape": (5,) * 4}, "row 2 of the table has 'a' for y"),
        (TABLE[["y", "x"]], {"shape": (5, 5, 5)}, "no column for z"),
        (TABLE.assign(X=1), {"shape": (5,) * 4}, "could be x: 'x', 'X'; choose with columns="),
        ([[1, np.nan]], {"shape": (5, 5)}, "row 0"),
        ([[1, 2, 3]], {"shape": (5, 5)}, r"shape \(n, 2\)"),
        ([[1, 2]], {"shape": (5, 5), "radius": -1}, "positive"),
        ([[1, 2]], {"shape": (5, 5), "coords": "world"}, "needs a spacing"),
        ([[1, 2]], {}, "one of shape and like"),
    ],
)
def test_bad_input(points, arguments, message):
    with pytest.raises((ValueError, KeyError), match=message):
        sw.balls(points, **arguments)


def test_a_spacing_of_one_that_was_given_is_a_spacing():
    like = sw.asarray(Untouchable((20, 20)), spacing=1)
    drawn = sw.balls([[10, 10]], like=like, radius=3.2, coords="world")
    assert_same(drawn, brute_force([(10, 10)], (20, 20), [3.2]) > 0)


def test_a_radius_is_converted_and_a_ball_stays_round_in_mixed_units():
    like = sw.asarray(Untouchable((20, 20)), axes="yx", spacing=(0.125, 125), units=("um", "nm"))
    table = {"x [nm]": [1250], "y [nm]": [1250], "r [um]": [0.4]}
    expected = brute_force([(10, 10)], (20, 20), [3.2]) > 0
    assert_same(sw.balls(table, like=like, radius="r [um]", coords="world"), expected)
    with pytest.raises(ValueError, match="not in voxels"):
        sw.balls({"x": [1], "y": [1], "r [um]": [1]}, (9, 9), "r [um]")


def test_frames_count_also_in_the_index_and_when_there_is_only_one():
    with pytest.raises(ValueError, match="frames 0 to 7"):
        sw.balls(TABLE.set_index("Frame"), (9, 9))
    assert sw.balls(TABLE[3:], (9, 9, 9)).axes == tuple("tyx")


def test_measured_centroids_come_back_to_their_place_in_any_axis_order():
    like = sw.asarray(np.zeros((20, 14, 9), bool), axes="xyz", spacing=2, units="mm")
    ball = sw.balls([[15, 4, 3]], like=like, radius=2)
    table = sw.measure(labels := sw.label(ball))
    table.to_csv("centroids.csv")
    for points in (table, "centroids.csv"):
        assert_same(sw.balls(points, like=like, radius=2), ball)
    physical = sw.measure(labels, physical=True)
    assert_same(sw.balls(physical, like=like, radius=4, coords="world"), ball)
    with pytest.raises(ValueError, match="not in voxels"):
        sw.balls(physical, like=like)


TWO = {"y": [2, 2], "x": [2, 6]}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("first", [2**53 + 1, 2**62 + 1, 2**63 + 1])
def test_long_ids_are_exact(first, compiles, monkeypatch):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: compiles)
    numbers, dtype = [first, 5], "u8" if first > 2**63 else "i8"
    expected = np.array([0, *numbers], dtype)[brute_force([(2, 2), (2, 6)], (5, 9), [1, 1])]
    for ids in (numbers, np.array(numbers, dtype), pd.array(numbers, "UInt64"), map(str, numbers)):
        ids = list(ids) if isinstance(ids, map) else ids
        assert_same(sw.balls(TWO, (5, 9), 1, ids=ids), expected)
        assert_same(sw.balls(TWO | {"id": ids}, (5, 9), 1, ids="id"), expected)
    for offset in (first, 4, -(2**62)):
        ids = [number - offset for number in numbers]
        assert_same(sw.balls(TWO, (5, 9), 1, ids=ids, id_offset=offset), expected)


@pytest.mark.parametrize(
    ("ids", "offset", "message"),
    [
        ([2.0**53, 1], 0, "may have been rounded"),
        (np.array([2**24, 1], "f4"), 0, "may have been rounded"),
        (pd.array([2**53 + 1, None], "Int64"), 0, "index 1 has '<NA>'"),
        ([1, 2], 2**64 - 2, r"the limit is 2\*\*64 - 1"),
        ([True, False], 0, "whole numbers"),
    ],
)
def test_ids_that_are_not_exact_are_refused(ids, offset, message):
    with pytest.raises(ValueError, match=message):
        sw.balls(TWO, (5, 9), 1, ids=ids, id_offset=offset)


@pytest.mark.parametrize(("time", "channel"), [("T", "C"), ("time", "channel")])
def test_frames_and_channels_in_any_spelling(time, channel):
    like = sw.asarray(Untouchable((3, 2, 5, 12, 13)), axes=(time, channel, "Z", "Y", "X"))
    movie = sw.balls(TABLE, like=like, radius="size", ids="ID")
    assert movie.axes == (time, "Z", "Y", "X")
    assert_same(movie, [expected_frame(t, (5, 12, 13)) for t in range(3)])
    assert_same(sw.balls(TABLE, like=like, radius="size", ids="ID", frame=2), movie[2].compute())


def test_no_ball_spans_wells_or_frames(small_regions):
    like = sw.asarray(Untouchable((3, 7, 2, 9)), axes=("well", "y", "t", "x"))
    points = [[0, 3, 1, 4], [2, 2, 0, 2], [1, 4, 1, 7], [1, 3, 0, 3], [0, 3, 2, 4]]
    expected = np.zeros(like.shape, bool)
    for well, y, t, x in points[:-1]:
        expected[well, :, t] = brute_force([(y, x)], (7, 9), [2]) > 0
    table = pd.DataFrame(points, columns=["Well", "y", "frame", "x"])
    assert_same(sw.balls(points, like=like, radius=2), expected)
    assert_same(sw.balls(table, like=like, radius=2), expected)
    assert_same(sw.balls(table[:4], like=like, radius=2, frame=1), expected[:, :, 1])
    with pytest.raises(ValueError, match=r"no column for well.* choose a position along 'well'"):
        sw.balls(table.drop(columns="Well"), like=like)
    with pytest.warns(UserWarning, match="points of every 'Well' are drawn into one image"):
        sw.balls(table, like=like[0])
    assert_same(sw.balls(table[2:4], like=like[1], radius=2), expected[1])


@pytest.mark.parametrize(("axes", "spatial", "column"), [("zyx", "yx", "z"), (None, (1, 2), "t")])
def test_spatial_makes_discs(axes, spatial, column):
    like = sw.asarray(Untouchable((3, 7, 9)), axes=axes, spatial=spatial)
    expected = np.zeros(like.shape, bool)
    expected[1] = brute_force([(3, 4)], (7, 9), [2]) > 0
    for points in ([[1, 3, 4]], {column: [1], "y": [3], "x": [4]}):
        assert_same(sw.balls(points, like=like, radius=2), expected)


def test_napari_s_first_axis_is_a_movie_s_time():
    like = sw.asarray(Untouchable((3, 7, 9)), axes="tyx")
    drawn = sw.balls({"axis-0": [1.0], "axis-1": [3], "axis-2": [4]}, like=like, radius=0)
    assert np.argwhere(drawn.compute()).tolist() == [[1, 3, 4]]
