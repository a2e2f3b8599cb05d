"""Reshaping, products, quantiles, searching and gufuncs. The chain tests cover more of them."""

import numpy as np
import pytest
from support import Chunked, Untouchable, assert_same, noise

import slabwise as sw
from slabwise.array.routines import sorting
from slabwise.geometry.tuning import tuning
from slabwise.graph.nodes import reshaping


def lazy(values, edge=4):
    return sw.asarray(Chunked(values, (edge,) * values.ndim))


@pytest.mark.parametrize("most_listed", [3, 2**20])
@pytest.mark.parametrize(
    "shape", [(-1,), (6, 70), (42, 10), (2, 3, 7, 2, 5), (1, 10, 6, 7, 1), (4, 105)]
)
def test_any_part_of_a_reshaped_array(shape, most_listed, monkeypatch):
    monkeypatch.setattr(reshaping, "MOST_LISTED", most_listed)
    values = noise((6, 7, 10))
    found, expected = lazy(values).reshape(shape), values.reshape(shape)
    for part in [
        np.s_[...],
        np.s_[..., ::3],
        np.s_[1:, ...],
        np.s_[..., -1],
        np.s_[[0, 0, -1], ...],
    ]:
        assert_same(found[part], expected[part])


def test_a_selection_of_a_reshaped_array_reads_only_its_chunks_and_whole_axes_keep_their_names():
    source = Chunked(noise((1000, 40, 2), "i1"), (100, 10, 2))
    haplotypes = sw.asarray(source, axes=["variants", "samples", "ploidy"]).reshape(1000, -1)
    assert haplotypes.axes == ("variants", None)
    assert_same(haplotypes[150:160][:, [3, 70]], source.values.reshape(1000, -1)[150:160, [3, 70]])
    assert len(source.asked) == 2
    assert (
        "reshape"
        in sw.asarray(Untouchable((10**8, 200, 2), chunks=(10**4, 100, 2)))
        .reshape(-1, 16)[:, 3]
        .explain()
    )


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 50), (50, 7)],
        [(50,), (2, 50, 3)],
        [(2, 1, 5, 50), (3, 50, 1)],
        [(50,), (50,)],
        [(4, 0), (0, 3)],
    ],
)
def test_products(shapes, dtype, monkeypatch):
    monkeypatch.setattr(tuning, "product_block_size", 1)
    monkeypatch.setattr(tuning, "shortest_product_block", 9)
    a, b = (noise(shape, dtype if dtype[0] in "iu" else "u1", n) for n, shape in enumerate(shapes))
    a, b = (
        own if dtype[0] in "iu" else (own > 230 if dtype == "?" else own % 5).astype(dtype)
        for own in (a, b)
    )
    with np.errstate(over="ignore"), sw.options(memory="200kB", workers=2):
        assert_same(lazy(a) @ lazy(b), a @ b)
        assert_same(a @ lazy(b), a @ b)
        assert_same(lazy(a).dot(b), a.dot(b))


def test_a_gram_matrix_streams_and_reads_each_chunk_once(monkeypatch):
    monkeypatch.setattr(tuning, "product_block_size", 2**15)
    source = Chunked(noise((40_000, 30), "u1") % 3, (500, 15))
    centred, expected = sw.asarray(source) - 1.5, source.values - 1.5
    with sw.options(memory="4MB"):
        assert_same(centred.T @ centred, expected.T @ expected)
    assert len(source.asked) == 160
    assert_same((centred.T @ centred)[3:9, 1], (expected.T @ expected)[3:9, 1])


@pytest.mark.parametrize("axes", [0, 1, 2, ([0, 2], [2, 1]), (1, 0)])
def test_tensordot(axes):
    a, b = noise((3, 5, 5), "i2"), noise((5, 5, 3), "i2")
    assert_same(np.tensordot(lazy(a), lazy(b), axes), np.tensordot(a, b, axes))


@pytest.mark.parametrize("longest", [4, 2**22])
@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_medians_and_quantiles_along_axes(dtype, axis, longest, monkeypatch):
    monkeypatch.setattr(sorting, "LONGEST_SORTED", longest)
    values = (noise((6, 3, 9), "u1") // 2).astype(dtype)
    gappy = np.where(values > 120, np.nan, values)
    for function, given, q in [
        (np.median, values, ()),
        (np.quantile, values, (0.25,)),
        (np.percentile, values, ([25, 50],)),
        (np.nanmedian, gappy, ()),
    ]:
        for keepdims in (False, True):
            expected = function(given, *q, axis=axis, keepdims=keepdims)
            assert_same(function(lazy(given), *q, axis=axis, keepdims=keepdims), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.sort(a, 0),
        lambda a: np.sort(a, None),
        lambda a: np.digitize(a, [9, 99, 200], right=True),
        lambda a: np.block([[a, np.ones((9, 2))], [a[:3], a[:3, :2]]]),
        lambda a: np.add.reduceat(a, [0, 4, 2, 2, 10], 1)[:, 1:],
        lambda a: np.add.reduceat(a / 7, [8, 0, 5]),
        lambda a: np.quantile(a, 0.3, 1, method="nearest"),
        np.argwhere,
        lambda a: np.flatnonzero(a > 200),
        lambda a: np.nonzero(a > 255)[1],
    ],
)
def test_other_functions_equal_numpy_s(call):
    assert_same(call(lazy(values := noise((9, 11), "u1") // 2 * 2)), call(values))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searching_bisects_over_the_chunks(side):
    source = Chunked(np.sort(noise((4096,), "u1")).astype("f4"), (8,))
    wanted = [[-1, 0, 17], [17.5, 255, np.nan]]
    assert_same(
        np.searchsorted(sw.asarray(source), wanted, side),
        np.searchsorted(source.values, wanted, side),
    )
    source.asked.clear()
    assert sw.asarray(source).searchsorted(99, side) == source.values.searchsorted(99, side)
    assert len(source.asked) <= 10
    with pytest.raises(ValueError, match="sorted"):
        np.searchsorted(sw.asarray(source)[::-1], 99)


def test_a_gufunc_broadcasts_and_may_have_several_results_of_new_shapes():
    a, b = noise((6, 5, 9), "f8"), noise((5, 9), "f8")

    def function(x, y, scale):
        return (x * y).max(-1) * scale, np.stack([x.argmin(-1), y.argmax(-1)], -1)

    named = lazy(a).with_meta(axes=["variants", "samples", "ploidy"])
    results = sw.apply_gufunc(
        function, "(i), (i) -> (), (k)", named, b, output_sizes={"k": 2}, scale=3
    )
    for found, expected in zip(results, function(a, np.broadcast_to(b, a.shape), 3), strict=True):
        assert_same(found[1:, ..., 1], expected[1:, ..., 1])
    assert results[1].axes == ("variants", "samples", None)
    with pytest.raises(ValueError, match="signature says"):
        sw.apply_gufunc(np.abs, "(i)->()", a).compute()
    with pytest.raises(TypeError, match="returned float64"):
        sw.apply_gufunc(np.abs, "()->()", a, output_dtypes=int).compute()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: a.reshape(7, -1), ValueError, "cannot reshape"),
        (lambda a: a.reshape(-1, -1), ValueError, "one unknown"),
        (lambda a: a @ a, ValueError, "do not align"),
        (lambda a: np.tensordot(a, a, 1), ValueError, "mismatch"),
        (lambda a: np.add.reduceat(a, [4]), IndexError, "out of bounds"),
        (lambda a: np.quantile(a, 50, 0), ValueError, "range"),
        (lambda a: np.searchsorted(a, 1), ValueError, "one axis"),
        (lambda a: np.block([a, [a]]), ValueError, "nested"),
        (lambda a: sw.apply_gufunc(abs, "i->i", a), ValueError, "no signature"),
        (lambda a: sw.apply_gufunc(abs, "(i)->(k)", a), ValueError, "output_sizes"),
        (lambda a: sw.apply_gufunc(abs, "(i,i)->()", a), ValueError, "lengths 4 and 5"),
    ],
)
def test_mistakes_are_refused_before_anything_is_read(call, error, words):
    with pytest.raises(error, match=words):
        call(sw.asarray(Untouchable((4, 5))))


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.nancumsum(a, 1),
        lambda a: np.nancumprod(a),
        lambda a: np.broadcast_arrays(a[:1], np.zeros((4, 1, 1)))[0],
        lambda a: np.zeros_like(a, order="C", shape=3),
        lambda a: np.full_like(a, 7, "u1", shape=(2, 5)),
    ],
)
def test_what_xarray_and_dask_ask_for(call):
    values = np.array([[1, np.nan, 3], [np.nan, 5, 6]], "f4")
    found = call(sw.asarray(values))
    assert isinstance(found, sw.Array)
    assert_same(found, call(values))


@pytest.mark.parametrize("swaps", [(0, 1), (1, 0), (1, 1)])
def test_products_of_transposed_chains(swaps, small_regions):
    pair = [noise(shape, "i1", seed) // 16 for seed, shape in enumerate([(2, 9, 30), (30, 7)])]
    a, b = (
        lazy(values.mT.copy()).mT.astype("f4") if swap else lazy(values).astype("f4")
        for values, swap in zip(pair, swaps)
    )
    first, second = (values.astype("f4") for values in pair)
    assert_same((a @ b)[:, 2:, ::2], (first @ second)[:, 2:, ::2])
    assert_same(a @ a.mT, first @ first.mT)


def test_blas_has_one_thread_beside_the_workers_and_gets_its_own_back(monkeypatch):
    import threadpoolctl

    def threads():
        return min(own["num_threads"] for own in libraries.info())

    seen, libraries = [], threadpoolctl.ThreadpoolController().select(user_api="blas")
    a = lazy(np.full((8, 4000), 1e300), 500)
    monkeypatch.setattr(tuning, "product_block_size", 1)
    # NumPy reports the overflow from within each product.
    watching = np.errstate(over="call", call=lambda *_: seen.append(threads()))
    with libraries.limit(limits=2), sw.options(workers=2, memory="500kB"), watching:
        assert np.isinf((a @ a.T).compute()).all()
        assert (min(seen), threads()) == (1, 2)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
@pytest.mark.parametrize(("variants", "samples"), [(100_000, 400), (20_000_000, 20)])
def test_a_gram_matrix_streams_and_is_not_cut_into_tiles(variants, samples, dtype):
    a = sw.asarray(Untouchable((variants, samples), "i1", (10_000, samples))).astype(dtype)
    with sw.options(workers=2, memory="500MB"):
        assert f", {samples}, {samples}), on 2 workers" in (a.T @ a).explain()


def test_a_gufunc_s_text_is_never_cut():
    def spell(x):
        return np.char.mod("%d", x)

    for dtype in (None, str):
        found = sw.apply_gufunc(spell, "()->()", lazy(np.array([5, 1234])), output_dtypes=dtype)
        assert found.tolist() == ["5", "1234"]
    with pytest.raises(ValueError, match="too long for <U2"):
        sw.apply_gufunc(spell, "()->()", [5, 1234], output_dtypes="U2").compute()


def test_names_follow_short_axes_and_picked_ones():
    calls = sw.asarray(noise((3, 4, 2)) % 2, axes=["variants", "samples", "ploidy"])
    assert calls[:1].reshape(1, -1).axes == calls[:0].reshape(0, 8).axes == ("variants", None)
    counts = sw.count_alleles(calls, 2)
    assert np.take_along_axis(counts, calls[..., 0], 1).axes == ("variants", "samples")
    assert np.take_along_axis(counts[:, None], calls, 2).axes == calls.axes


def test_lazy_scalars_and_arguments_that_change_nothing():
    a = lazy(values := noise((9, 5), "i4"))
    assert_same(np.diff(a[0], prepend=a[0, 0]), np.diff(values[0], prepend=values[0, 0]))
    assert_same(np.median(a, 1, overwrite_input=True), np.median(values, 1))
    assert_same(np.stack(np.where(a > 0)), np.stack(np.where(values > 0)))


@pytest.mark.parametrize("function", [np.diagonal, np.trace])
@pytest.mark.parametrize("offset", [np.uint8(1), np.int8(-128), np.uint64(2)])
def test_a_diagonal_s_offset_may_be_a_narrow_or_unsigned_integer(function, offset):
    values = noise((260, 200), "i4")
    assert_same(function(lazy(values, 100), offset).compute(), function(values, int(offset)))
