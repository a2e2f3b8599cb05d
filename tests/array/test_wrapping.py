"""`sw.asarray` on other libraries' arrays."""

import itertools
import os
import threading
import time

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from support import Chunked, assert_same, noise, write_zarr

import slabwise as sw

VALUES = noise((9, 10, 11), ">i2")


def _memory_zarr():
    return zarr.create_array({}, data=VALUES, chunks=(4, 4, 4))


def _memory_map():
    np.save("values.npy", VALUES)
    return np.load("values.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "make",
    [
        lambda: VALUES,
        lambda: np.asfortranarray(VALUES),
        _memory_map,
        _memory_zarr,
        lambda: write_zarr("a.zarr", VALUES, (4, 4, 4), name="deep/inside"),
        lambda: da.from_array(VALUES, ((2, 0, 7), (3, 3, 4), (11,))),
        lambda: xr.DataArray(VALUES),
        lambda: xr.DataArray(da.from_array(VALUES, 4)),
        lambda: sw.asarray(VALUES),
    ],
)
def test_wrapped_arrays_give_their_values(make):
    a = sw.asarray(make())
    assert_same(a, VALUES)
    assert_same(a[::-2, 3, 1:] * 2, VALUES[::-2, 3, 1:] * 2)


@pytest.mark.parametrize("chunks", [None, (4, 4, 4)])
def test_h5py(chunks):
    with h5py.File("a.h5", "w") as file:
        assert_same(sw.asarray(file.create_dataset("d", data=VALUES, chunks=chunks)).T, VALUES.T)


def test_xarray_gives_its_names_and_even_coordinates():
    coords = {"t": np.arange(9) ** 2, "y": ("y", 5 + 0.5 * np.arange(10), {"units": "mm"})}
    a = sw.asarray(xr.DataArray(VALUES, coords, ("t", "y", "x"), attrs={"who": "fly"}))
    assert (a.axes, a.spacing, a.origin) == (("t", "y", "x"), (1, 0.5, 1), (0, 5, 0))
    assert (a.units, a.attrs) == ((None, "mm", None), {"who": "fly"})


def test_an_object_without_chunks_is_asked_only_for_what_is_needed():
    source = Chunked(VALUES)
    assert_same(sw.asarray(source)[3, 2:5], VALUES[3, 2:5])
    assert source.asked == [(slice(3, 4), slice(2, 5), slice(0, 11))]


def test_an_unknown_object_is_sliced_by_one_thread_at_a_time():
    inside, overlaps = [], []

    def linger(box):
        inside.append(box)
        time.sleep(0.002)
        overlaps.append(len(inside) > 1)
        inside.pop()

    values = noise((40, 500, 500), "u1")
    with sw.options(workers=4):
        assert_same(sw.asarray(Chunked(values, (1, 500, 500), linger)), values)
        assert not any(overlaps)
        reads, both = itertools.count(), threading.Barrier(2, timeout=20)
        meeting = Chunked(values, (1, 500, 500), lambda box: next(reads) < 2 and both.wait())
        assert_same(sw.asarray(meeting, concurrent=True), values)


@pytest.mark.parametrize(("lie", "value"), [("shape", (9, 10, 12)), ("dtype", np.dtype("u1"))])
def test_an_object_that_breaks_its_promise_raises(lie, value):
    source = Chunked(VALUES)
    setattr(source, lie, value)
    with pytest.raises(ValueError, match="promise"):
        sw.asarray(source).compute()


def test_dask_with_an_unknown_shape_is_refused():
    x = da.arange(9, chunks=3)
    with pytest.raises(ValueError, match="not known"):
        sw.asarray(x[x > 2])


def test_a_tensorstore_whose_indices_do_not_start_at_zero():
    import tensorstore

    whole = tensorstore.array(values := VALUES.astype("i2"))
    assert_same(sw.asarray(whole[4:, :, 2:9])[:3], values[4:7, :, 2:9])
    assert_same(sw.asarray(whole.translate_by[-3])[1:], values[1:])


@pytest.mark.parametrize("kind", ["local", "memory", "zip", "open zip", "fsspec", "wrapper"])
@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3, "shards": (8, 8, 8)}])
def test_zarr_s_stores_open_as_their_paths_do(kind, layout):
    store = {
        "memory": zarr.storage.MemoryStore,
        "fsspec": lambda: zarr.storage.FsspecStore.from_url(
            f"file://{os.getcwd()}/a.zarr", {"auto_mkdir": True}
        ),
        "local": lambda: zarr.storage.LocalStore("a.zarr"),
        "wrapper": lambda: zarr.storage.WrapperStore(zarr.storage.LocalStore("a.zarr")),
    }.get(kind, lambda: zarr.storage.ZipStore("a.zip", mode="w"))()
    zarr.create_array(store, name="g/x", data=VALUES, chunks=(4, 4, 4), **layout)
    if kind == "zip":
        store.close()
        store = zarr.storage.ZipStore("a.zip", mode="r")
    assert_same(sw.open(store), VALUES)
    assert_same(sw.open(store, "g/x").save("copy.zarr"), VALUES)
    assert list(sw.open_group(store)) == ["g/x"]
    group = zarr.open_group(store, path="g", mode="r" if store.read_only else "r+")
    assert_same(sw.open_group(group)["x"], VALUES)
    with pytest.raises(KeyError, match="no key 'y'"):
        sw.open(store, "y")
    store.close()
