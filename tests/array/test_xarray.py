"""xarray on slabwise arrays gives what it gives on NumPy's."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import xarray as xr
import zarr
from support import Chunked, assert_same, noise

import slabwise as sw

VALUES = noise((12, 10), "f8")
VALUES[3, 4] = np.nan
KINDS = xr.DataArray(np.arange(12) % 3, dims="variants", name="kind")


def stored():
    plain = xr.Dataset({"depth": (("variants", "samples"), VALUES, {"long_name": "Depth"})})
    plain["rank"], plain.attrs = ("variants", np.arange(12)), {"source": "made up"}
    sw.asarray(VALUES, axes=["variants", "samples"]).save("a.zarr", "depth", chunks=(5, 4))
    sw.asarray(np.arange(12), axes=["variants"]).save("a.zarr", "rank", chunks=5)
    root = zarr.open_group("a.zarr")
    root.attrs.update(plain.attrs)
    root["depth"].attrs.update(plain.depth.attrs)
    return plain


OPENERS = {
    "array": lambda: xr.DataArray(sw.open("a.zarr", "depth"), dims=["variants", "samples"]),
    "group": lambda: sw.open_group("a.zarr").to_xarray().depth,
    "backend": lambda: xr.open_dataset("a.zarr", engine="slabwise").depth,
}


def spread(a, **more):
    settings = {"input_core_dims": [["samples"]], "dask": "parallelized", "output_dtypes": [float]}
    return xr.apply_ufunc(np.ptp, a, dask_gufunc_kwargs={"allow_rechunk": True}, **settings, **more)


CALLS = {
    "itself": lambda a: a,
    "arithmetic": lambda a: a - a.mean("samples") * a.T,
    "reductions": lambda a: a.sum("variants") + a.std("variants") + a.max() + a.count(),
    "median": lambda a: a.median("samples"),
    "where": lambda a: a.where(a > 0.5).fillna(-1),
    "isel": lambda a: a.isel(variants=[7, 2], samples=slice(1, None, 2)),
    "coarsen": lambda a: a.coarsen(variants=4).mean(),
    "coarsen with a rest": lambda a: a.coarsen(variants=5, boundary="pad").sum(),
    "groupby": lambda a: a.groupby(KINDS).mean(),
    "groupby arithmetic": lambda a: a.groupby(KINDS) - a.groupby(KINDS).max(),
    "apply_ufunc": lambda a: spread(a, kwargs={"axis": -1}),
    "vectorize": lambda a: spread(a, vectorize=True),
    "cumsum": lambda a: a.cumsum("variants").diff("samples"),
    "concat": lambda a: xr.concat([a, a[:3]], "variants").shift(variants=1),
    "stack": lambda a: a.stack(both=["samples", "variants"]),
    "constants": lambda a: xr.full_like(a, 3) + xr.zeros_like(a, "u1"),
}


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("call", CALLS)
def test_xarray_computes_on_the_engine(opener, call):
    expected, found = CALLS[call](stored().depth), CALLS[call](OPENERS[opener]())
    assert isinstance(found.data, sw.Array)
    assert type(found.compute().data) is np.ndarray
    xr.testing.assert_allclose(found.load(), expected, rtol=1e-12)


@pytest.mark.parametrize("opener", ["group", "backend"])
def test_to_zarr(opener):
    plain, opened = stored(), OPENERS[opener]().to_dataset()
    result = opened.assign(mean=opened.depth.mean("samples"), top=opened.depth.max())
    result.to_zarr("b.zarr", consolidated=False)
    found = xr.open_zarr("b.zarr", consolidated=False)
    assert found.depth.encoding["chunks"] == (5, 4)
    xr.testing.assert_identical(found.depth, plain.depth)
    xr.testing.assert_allclose(found["mean"], plain.depth.mean("samples"))
    assert found.top == plain.depth.max()
    opened = opened.chunk(variants=6, chunked_array_type="slabwise")
    opened.to_zarr("c.zarr", consolidated=False)
    opened.to_zarr("c.zarr", append_dim="variants", consolidated=False)
    assert_same(zarr.open_array("c.zarr/depth")[...], np.concatenate([VALUES] * 2))


def test_the_backend_gives_the_whole_dataset():
    plain = stored()
    xr.testing.assert_identical(xr.open_dataset("a.zarr", engine="slabwise").compute(), plain)
    found = xr.open_dataset("a.zarr", engine="slabwise", drop_variables="rank")
    assert list(found) == ["depth"]


def test_dask_can_still_be_asked_for():
    plain = stored()
    found = xr.open_dataset("a.zarr", engine="slabwise", chunks={"variants": 6})
    xr.testing.assert_allclose((found * 2).sum("samples").compute(), (plain * 2).sum("samples"))
    xr.testing.assert_identical(found.compute(), plain)


def test_scales_and_masks_are_decoded_lazily():
    plain = xr.Dataset({"depth": (("variants", "samples"), VALUES)})
    packing = {"dtype": "i4", "scale_factor": 0.25, "_FillValue": -9}
    plain.to_zarr("a.zarr", encoding={"depth": packing}, consolidated=False)
    found = xr.decode_cf(sw.open_group("a.zarr").to_xarray())
    assert isinstance(found.depth.data, sw.Array)
    xr.testing.assert_identical(found.compute(), xr.open_zarr("a.zarr", consolidated=False))


def test_nothing_is_read_before_it_is_computed():
    source = Chunked(VALUES, (5, 4))
    result = (
        xr.DataArray(sw.asarray(source), dims=["variants", "samples"]).coarsen(variants=4).sum()
    )
    repr(result)
    assert not source.asked


def test_opening_a_huge_store_allocates_little():
    stored()
    xr.open_dataset("a.zarr", engine="slabwise")
    layout = {"shape": (10**9, 10**5), "chunks": (10**4, 10**3), "dimension_names": ["v", "s"]}
    zarr.open_group("huge.zarr").create_array("calls", dtype="i1", **layout)
    tracemalloc.start()
    found = xr.open_dataset("huge.zarr", engine="slabwise")
    repr(found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
    assert_same(found.calls[-2:, 5].values, np.zeros(2, "i1"))


def test_users_of_dask_get_dask_and_do_not_start_the_engine():
    stored()
    program = """
import sys, xarray as xr
found = xr.open_dataset("a.zarr", chunks={}, consolidated=False).chunk(variants=2)
assert type(found.depth.data).__module__.startswith("dask")
found.depth.mean().compute()
assert "slabwise.xarray.manager" in sys.modules and "slabwise.array" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("rows", [np.s_[2:6], np.s_[4:], np.s_[-4:], np.s_[-6:-2], np.s_[:-4]])
def test_a_region_is_written_where_its_slice_points(rows):
    expected, values = np.zeros((8, 3)), noise((4, 3), "f8")
    blank = xr.Dataset({"v": (("y", "x"), expected)})
    blank.to_zarr("b.zarr", encoding={"v": {"chunks": (2, 3)}}, consolidated=False)
    part = xr.Dataset({"v": (("y", "x"), values)}).chunk(y=2, chunked_array_type="slabwise")
    part.to_zarr("b.zarr", region={"y": rows}, consolidated=False)
    expected[rows] = values
    assert_same(zarr.open_group("b.zarr")["v"][:], expected)
