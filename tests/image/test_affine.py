"""SciPy's geometric functions, on whole arrays and on parts of them."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import Chunked, Untouchable, assert_close, assert_same, noise, reads_of, stored

import slabwise as sw
from slabwise.geometry.interpolation.sampling import MODES

TURN = Rotation.from_euler("zyx", [20, 30, 40], degrees=True).as_matrix()


def about_centre(matrix, shape):
    centre = (np.array(shape) - 1) / 2
    return matrix, centre - matrix @ centre


def random_call(rng, name, rank):
    """Numbers are often halves or whole, where ties and borders decide."""
    steps = rng.choice([0, 1, 2])

    def numbers(shape, spread):
        values = rng.normal(0, spread, shape)
        return np.round(values * steps) / steps if steps else values

    return {
        "full": ("affine_transform", numbers((rank, rank), 1), numbers(rank, 15)),
        "diagonal": ("affine_transform", np.diag(numbers(rank, 2)), numbers(rank, 15)),
        "shift": ("shift", numbers(rank, 15)),
        "points": ("map_coordinates", numbers((rank, 30, 21), 25)),
        "rotate": ("rotate", rng.choice([90, 30, 45, 180, -77]), (*rng.permutation(rank)[:2],)),
    }[name]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["full", "diagonal", "shift", "points", "rotate"])
def test_all_orders_and_modes_give_scipy_s_values_and_any_region_the_whole_s_bits(name, mode):
    rng = np.random.default_rng([*name.encode(), *mode.encode()])
    for order in range(6):
        rank = rng.integers(1 + (name == "rotate"), 4)
        values = rng.random(rng.integers(1, [0, 60, 40, 18][rank], rank))
        function, *arguments = random_call(rng, name, rank)
        settings = {"order": order, "mode": mode, "cval": 0.7, "prefilter": rng.random() < 0.8}
        expected = getattr(ndimage, function)(values, *arguments, **settings)
        lazy = getattr(sw, function)(Chunked(values, (6,) * rank), *arguments, **settings)
        # SciPy pads by 12 voxels for these, and is not quite constant beyond.
        is_padded = mode in ("nearest", "grid-constant") and order > 1 and settings["prefilter"]
        np.testing.assert_allclose(
            found := lazy.compute(), expected, 0, 1e-4 if is_padded else 2e-12
        )
        part = tuple(slice(rng.integers(n), None, rng.integers(1, 3)) for n in found.shape)
        assert_same(lazy[part], found[part])


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "f2", "f4", "c8"])
def test_dtypes(dtype, order):
    values = (noise((12, 13, 14), "u1") // 2).astype(dtype)
    values = values + 1j * values[::-1] if dtype == "c8" else values
    wide = values.astype("c16" if dtype == "c8" else "f8")
    exact = ndimage.affine_transform(wide, *about_centre(TURN, (12, 13, 14)), order=order, cval=3)
    found = sw.affine_transform(values, *about_centre(TURN, (12, 13, 14)), order=order, cval=3)
    assert found.dtype == dtype
    assert_close(found.compute().real, exact.real, 255)
    assert_close(found.compute().imag, exact.imag, 255)
    as_floats = sw.affine_transform(
        values, *about_centre(TURN, (12, 13, 14)), None, exact.dtype, order, cval=3
    )
    np.testing.assert_allclose(as_floats, exact, 0, 1e-10)


def test_labels_stay_labels_whatever_their_size():
    numbers = noise((20, 21), "u1") % 5
    labels = sw.asarray(numbers + np.uint64(2**63 + 1) * (numbers > 0), kind="labels")
    expected = ndimage.rotate(numbers, 25, order=0)
    assert_same(found := sw.rotate(labels, 25), expected + np.uint64(2**63 + 1) * (expected > 0))
    assert found.kind == sw.shift(labels, 0.5).kind == "labels"
    with pytest.raises(ValueError, match="never interpolated"):
        sw.rotate(labels, 25, order=1)


@pytest.mark.parametrize("order", [0, 1, 3, 5])
@pytest.mark.parametrize(
    ("axes", "length"), [((0, 1), 150), ((0, 1), 3), ((0, 2), 140), ((1, 2), 9)]
)
def test_any_plane_of_a_volume_turns(axes, length, order):
    values = noise((11, 12, length), "f8")
    found = sw.rotate(values, 33, axes, order=order, cval=2)
    assert_close(found, ndimage.rotate(values, 33, axes, order=order, cval=2), 1)
    assert_same(found[..., 1:3], found.compute()[..., 1:3])


@pytest.mark.parametrize("order", range(6))
def test_quarter_and_half_turns_are_exact(order):
    values = noise((34, 47))
    assert_same(sw.rotate(np.full((34, 47), 7.0), 180, order=order), np.full((34, 47), 7.0))
    assert_same(sw.rotate(values, 90, order=order), np.rot90(values))


def test_frames_and_channels_never_mix_and_the_grid_stays():
    values = noise((3, 10, 11, 12, 2), "f8")
    movie = sw.asarray(Chunked(values, (1, 4, 4, 4, 2)), axes="tzyxc", spacing=2, origin=(1, 2, 3))
    matrix, offset = about_centre(TURN, (10, 11, 12))
    homogeneous = np.vstack([np.column_stack([matrix, offset]), [0, 0, 0, 1]])
    points = np.indices((10, 11, 12)) * 0.9

    def by_frames(function, *arguments):
        frames = [[function(frame[..., c], *arguments) for c in range(2)] for frame in values]
        return np.moveaxis(frames, 1, -1)

    for found, expected in [
        (
            sw.affine_transform(movie, matrix, offset),
            by_frames(ndimage.affine_transform, homogeneous),
        ),
        (sw.affine_transform(movie, homogeneous), by_frames(ndimage.affine_transform, homogeneous)),
        (sw.shift(movie, 1.5), by_frames(ndimage.shift, 1.5)),
        (sw.rotate(movie, 20, reshape=False), by_frames(ndimage.rotate, 20, (1, 0), False)),
        (sw.spline_filter(movie), by_frames(ndimage.spline_filter)),
        (
            np.moveaxis(sw.map_coordinates(movie, points), 1, -1),
            by_frames(ndimage.map_coordinates, points),
        ),
    ]:
        assert_close(found, expected, 1)
        assert (found.axes, found.spacing, found.origin) == (
            movie.axes,
            movie.spacing,
            movie.origin,
        )
    wide = sw.rotate(movie, 45, "yx")
    assert (wide.shape, wide.origin) == ((3, 10, 16, 16, 2), (0, 1, -3, -1, 0))


def test_a_matrix_that_fits_two_readings_is_homogeneous_and_says_so():
    movie, matrix = sw.asarray(noise((2, 5, 6)), axes="tyx"), [[1, 0, 0], [0, 1, 2], [0, 0, 1]]
    with pytest.warns(UserWarning, match="taken to be homogeneous"):
        assert_same(sw.affine_transform(movie, matrix), sw.shift(movie, (0, -2)))


@pytest.mark.parametrize("mode", MODES)
def test_the_prefilter_alone_and_zooms_of_float64(mode):
    for order, shape in zip(range(2, 6), [(70, 9), (3, 40), (25, 1), (50, 20)]):
        values = noise(shape, "f8")
        for name, arguments in [("spline_filter", [order]), ("spline_filter1d", [order, 0])]:
            expected = getattr(ndimage, name)(values, *arguments, mode=mode)
            found = getattr(sw, name)(Chunked(values, (8, 8)), *arguments, mode=mode)
            np.testing.assert_allclose(found, expected, 0, 1e-12 * np.abs(expected).max())
        expected = ndimage.zoom(values, 2, order=order, mode=mode)
        found = sw.zoom(values, 2, order=order, mode=mode)
        np.testing.assert_allclose(found, expected, 0, 1e-12 * np.abs(values).max())


@pytest.mark.parametrize("order", [0, 1, 3])
def test_many_regions_and_a_save_give_the_same_bits(order):
    values = noise((70, 80, 90), "f4")
    whole = sw.affine_transform(values, *about_centre(TURN, values.shape), order=order).compute()
    lazy = sw.affine_transform(
        stored(values, (16, 16, 16)), *about_centre(TURN, values.shape), order=order
    )
    assert_same(lazy[35], whole[35])
    with sw.options(memory="24MB", workers=2):
        assert_same(lazy.save("turned.zarr", chunks=(24, 24, 24), resume=True), whole)


@pytest.mark.parametrize("part", [np.s_[96], np.s_[64:128, 64:128, 64:128], np.s_[90, 100]])
def test_a_region_reads_the_chunks_that_it_touches_and_not_its_bounding_box(part):
    source, (matrix, offset) = (
        Chunked(noise((192,) * 3, "u1"), (16,) * 3),
        about_centre(TURN, (192,) * 3),
    )
    places = matrix @ np.indices((192,) * 3, "i2")[(slice(None), *np.index_exp[part])].reshape(
        3, -1
    )
    places = (places + offset[:, None]).T
    cells = places[((places >= 0) & (places <= 191)).all(axis=1)].astype(int) // 16
    touched, boxed = len(np.unique(cells @ [144, 12, 1])), np.prod(np.ptp(cells, axis=0) + 1)
    reads = reads_of(sw.affine_transform(source, matrix, offset, order=1)[part].compute)
    assert touched <= reads <= min(1.6 * touched, 0.7 * boxed)


def test_what_lies_outside_reads_nothing_and_a_huge_array_is_planned_without_reading():
    huge = sw.asarray(Untouchable((10**4,) * 3, chunks=(128,) * 3))
    turned = sw.affine_transform(huge, *about_centre(TURN, huge.shape), order=1, cval=5)
    assert_same(turned[:9, :9, :9], np.full((9, 9, 9), 5, "u2"))
    assert "read amplification" in str(turned.explain())


def test_coordinates_may_be_lazy_and_only_those_asked_for_are_read():
    values, field = (
        noise((150, 160), "f4"),
        np.indices((150, 160)) + noise((2, 150, 160), "u1") / 50,
    )
    field[:, 5, 5], field[0, 6, 6] = np.nan, np.inf
    source, lazy_field = Chunked(values, (16, 16)), Chunked(field, (2, 32, 32))
    found = sw.map_coordinates(source, lazy_field, order=1, cval=9)
    expected = ndimage.map_coordinates(values, field, order=1, cval=9)
    assert not lazy_field.asked
    assert "map_coordinates" in str(found.explain())
    assert_close(found[40:50, 40:50], expected[40:50, 40:50], 100)
    assert len(source.asked) <= 9
    assert len(lazy_field.asked) <= 2
    with sw.options(memory="4MB", workers=2):
        assert_close(found.save("warped.zarr", chunks=(40, 40)), expected, 100)


@pytest.mark.parametrize("count", [6, 3000])
def test_scattered_points_read_each_chunk_that_they_need_once(count):
    values, points = (
        noise((2, 200, 200, 200), "u1"),
        np.random.default_rng(0).random((3, 2, count // 2)) * 199,
    )
    movie = sw.asarray(source := Chunked(values, (1, 20, 20, 20)), axes="tzyx")
    with sw.options(memory="6MB"):
        found = sw.map_coordinates(movie, points, "f8", order=1).compute()
    assert_close(
        found, np.array([ndimage.map_coordinates(v, points, "f8", 1) for v in values]), 255
    )
    assert len(source.asked) <= min(2 * 3 * count, 1.5 * 2000)


def test_coordinates_from_a_function_are_computed_once():
    calls = []
    field = sw.map_frames(
        lambda frame: calls.append(1) or frame + len(calls),
        sw.asarray(np.zeros((1, 4)), axes="tx"),
        dtype="f8",
    )
    assert_same(
        sw.map_coordinates(np.arange(9.0), field, order=1), np.full(4, float(len(calls) + 1))
    )


@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize(
    ("mode", "order"), [("constant", 3), ("wrap", 1), ("reflect", 0), ("nearest", 2)]
)
def test_a_shift_for_each_frame(mode, order, count):
    values, shifts = (
        noise((2, count, 30, 41), "f8"),
        np.random.default_rng(0).normal(0, 3, (count, 2)),
    )
    shifts[0], shifts[1] = 0, (2, -1)
    movie = sw.asarray(Chunked(values, (1, 2, 9, 9)), axes="ctyx")
    found = sw.shift(movie, shifts, order=order, mode=mode)
    expected = [
        [ndimage.shift(*own, order=order, mode=mode) for own in zip(c, shifts)] for c in values
    ]
    assert_close(found, np.array(expected), 1)
    assert_same(found[1, 1:, 20:24, ::7], found.compute()[1, 1:, 20:24, ::7])


@pytest.mark.parametrize(
    "matrix", [np.zeros((2, 2)), [[1, 1], [1, 1]], [0, 2], [0.3, -1.0], [1, 1]]
)
def test_singular_matrices_and_diagonals(matrix):
    values = noise((9, 10), "f8")
    full = np.diag(matrix) if np.ndim(matrix) == 1 else matrix
    expected = ndimage.affine_transform(values, full, (1.2, 6), (5, 7))
    assert_close(sw.affine_transform(values, matrix, (1.2, 6), (5, 7)), expected, 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: sw.affine_transform(a, [[1, np.nan], [0, 1]]), ValueError, "finite.*nan"),
        (lambda a: sw.affine_transform(a, np.eye(2), np.inf), ValueError, "offset must be finite"),
        (lambda a: sw.affine_transform(a, [[1e14, 1], [1, 1e14]]), ValueError, "coordinates"),
        (lambda a: sw.affine_transform(a, np.ones((3, 3))), ValueError, "last row"),
        (lambda a: sw.affine_transform(a, np.eye(2), [1, 2, 3]), ValueError, "one number or 2"),
        (lambda a: sw.affine_transform(a, np.eye(2), 0, (4,)), ValueError, "output_shape"),
        (lambda a: sw.affine_transform(a, np.eye(2), 0, (2**40,) * 2), ValueError, "limit"),
        (lambda a: sw.rotate(a, np.nan), ValueError, "angle"),
        (lambda a: sw.rotate(a[0], 3), ValueError, "two axes"),
        (lambda a: sw.rotate(a, 3, (0, 0)), ValueError, "repeated"),
        (lambda a: sw.rotate(a.astype("U2"), 3, order=0), TypeError, "numbers"),
        (lambda a: sw.shift(a, "up"), TypeError, "real numbers"),
        (lambda a: sw.shift(a, np.zeros((4, 2))), ValueError, r"\(50, 1\), not \(4, 2\)"),
        (lambda a: sw.map_coordinates(a, np.zeros((3, 4))), ValueError, "3 arrays"),
        (lambda a: sw.map_coordinates(a, [1, 2]), ValueError, "an array for each axis"),
        (lambda a: sw.map_coordinates(a, np.zeros((2, 4), complex)), TypeError, "real"),
        (lambda a: sw.spline_filter(a, 6), ValueError, "0 to 5"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(call, error, words):
    with pytest.raises(error, match=words):
        call(sw.asarray(Untouchable((50, 60))))
