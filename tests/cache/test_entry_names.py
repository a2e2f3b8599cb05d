"""Each source and expression has its own cache entry, which is replaced when its source changes."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import SimpleITK
import zarr
from cached import AFFINE, VALUES, assert_alike, blocks, nifti
from makers import MAKERS
from support import Chunked, assert_same, run_python, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning

EXPRESSIONS = [
    lambda a: a + 1,
    lambda a: a + 2,
    lambda a: a + 1.0,
    lambda a: a + np.float32(1),
    lambda a: a - 1,
    lambda a: 1 - a,
    lambda a: a + np.arange(45),
    lambda a: a + np.arange(45)[::-1],
    lambda a: a[1:3],
    lambda a: a[2:4],
    lambda a: a[[0, 2, 3]],
    lambda a: a[[3, 0, 2]],
    lambda a: a[[0, 1], [2, 3]],
    lambda a: a[[0, 1], [2, 4]],
    lambda a: a[VALUES > 99],
    lambda a: a[:, :5, :5].T,
    lambda a: a[:, :5, :5],
    lambda a: a - a.mean(),
    lambda a: a - a.std(),
    lambda a: a - a.std(ddof=1),
    lambda a: a.max(0),
    lambda a: a.min(0),
    lambda a: a.argmax(0),
    lambda a: np.nanmean(a / 2, 0),
    lambda a: np.where(a > 5, np.clip(a, 0, 9) ** 2, np.isin(a, [3])),
    lambda a: np.divmod(a, 7)[0],
    lambda a: np.divmod(a, 7)[1],
    lambda a: np.pad(a, 1),
    lambda a: np.pad(a, 1, "edge"),
    lambda a: sw.window(a, percentiles=(1, 99)),
    lambda a: sw.window(a, percentiles=(2, 99)),
    lambda a: sw.zoom(a, 1.5),
    lambda a: sw.zoom(a, 1.5, order=1),
    lambda a: sw.resample(a, spacing=1),
    lambda a: sw.resample(a, like=a.with_meta(affine=AFFINE + np.diag([0.1, 0.1, 0, 0]))),
    lambda a: sw.label(a > 3000),
    lambda a: sw.label(a > 3000, 2),
    lambda a: sw.keep_labels(sw.label(a > 3000), min_size=2),
    lambda a: sw.keep_labels(sw.label(a > 3000), min_size=3),
    lambda a: sw.balls([[2, 9, 9]], like=a, radius=3),
    lambda a: sw.balls([[2, 9, 9]], like=a, radius=4),
]


def test_each_expression_has_its_own_entry_which_another_process_finds():
    cache, source = sw.Cache("c"), sw.open(nifti("a.nii.gz"))
    for expression in EXPRESSIONS:
        assert_alike(cache(expression(source)), expression(source))
    assert cache.info().entries == len(EXPRESSIONS)
    before = {path: path.stat().st_ino for path in blocks()}
    code = """
        import slabwise as sw, test_entry_names
        for expression in test_entry_names.EXPRESSIONS:
            sw.Cache("c")(expression(sw.open("a.nii.gz")))
    """
    run_python(code, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
    assert {path: path.stat().st_ino for path in blocks()} == before


def test_what_cannot_be_vouched_for_needs_a_key():
    cache, source = sw.Cache("c"), Chunked(VALUES)
    with pytest.raises(ValueError, match=r"cannot tell when .*Chunked changes.*key="):
        cache(source)
    assert_same(cache(source, key="one"), VALUES)
    assert_same(cache(other := Chunked(VALUES + 1), key="one"), VALUES)
    assert not other.asked
    assert_same(cache(other, key="two"), VALUES + 1)
    assert_same(cache(other, key="one", refresh=True), VALUES + 1)
    assert_same(cache(sw.asarray(other) * 2, key="one"), 2 * (VALUES + 1))
    with pytest.raises(TypeError, match="fixed size"):
        cache(np.array(["a"], "T"))


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_a_rewritten_source_replaces_its_entry(name, as_array):
    cache = sw.Cache("c")
    for values in (VALUES, VALUES[::-1] + 1):
        os.mkdir("new"), os.chdir("new")
        path = MAKERS[name](values)
        os.chdir("..")
        shutil.rmtree("data", ignore_errors=True), os.rename("new", "data")
        assert_same(cache(sw.open(f"data/{path}") if as_array else f"data/{path}"), values)
    assert len(blocks()) == 1


def test_a_change_to_any_file_behind_a_source_is_seen():
    cache, opened = sw.Cache("c"), stored(VALUES, (1, 20, 20))
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES), "a.mhd")
    for path in "a.raw", *Path("source.zarr/c").rglob("*"):
        # The clock of a file system is coarse, and might not have moved on by the change.
        os.utime(path, (0, 0))
    for source in ("source.zarr", opened + 0, "a.mhd"):
        assert_same(cache(source), VALUES)
    assert_same(opened, VALUES)
    (changed := VALUES.copy())[4, 36, 44] = zarr.open("source.zarr")[4, 36, 44] = 7
    changed.tofile("a.raw")
    for source in ("source.zarr", opened + 0, "a.mhd"):
        assert_same(cache(source), changed)


def test_arrays_of_one_file_are_told_apart():
    sw.asarray(VALUES).save("a.h5", "x"), sw.asarray(VALUES + 1).save("a.h5", "y")
    cache, group = sw.Cache("c"), sw.open_group("a.h5")
    for key, values in (("x", VALUES), ("y", VALUES + 1)):
        for source in (f"a.h5/{key}", sw.open("a.h5", key), group[key]):
            assert_same(cache(source), values)


def test_one_key_does_not_confuse_other_libraries_arrays():
    cache = sw.Cache("c")
    with h5py.File("a.h5", "w") as file:
        file["a"], file["b"] = VALUES, VALUES + 1
    with h5py.File("a.h5") as file:
        arrays = [file["a"], file["b"], da.from_array(VALUES + 2), da.from_array(VALUES + 3)]
        for step, array in enumerate(arrays):
            assert_same(cache(array, key="k"), VALUES + step)
    # Dask names these at random, and the key is then all that finds them again.
    for _ in range(2):
        delayed = da.from_delayed(dask.delayed(np.copy)(VALUES), VALUES.shape, VALUES.dtype)
        assert_same(cache(delayed, key="delayed"), VALUES)
    assert cache.info().entries == 5


@pytest.mark.parametrize("way", ["path", "array", "cached"])
def test_refreshing_outdates_what_was_computed_from_an_entry(way):
    cache = sw.Cache("c")
    np.save("a.npy", VALUES)
    assert_same(cache((old := cache("a.npy")) + 1), VALUES + 1)
    before = os.stat("a.npy")
    np.save("a.npy", VALUES + 5)
    os.utime("a.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    source = {"path": "a.npy", "array": sw.open("a.npy"), "cached": old}[way]
    for array in (cache(source, refresh=True), cache("a.npy"), sw.open("a.npy")):
        assert_same(cache(array + 1), VALUES + 6)


def test_a_level_follows_its_image_s_spacing():
    cache = sw.Cache("c")
    sw.asarray(VALUES, axes="zyx", spacing=(7.5, 1, 1)).save("a.ome.zarr")
    assert cache("a.ome.zarr/0").spacing[0] == 7.5
    document = Path("a.ome.zarr/zarr.json")
    document.write_text(document.read_text().replace("7.5", "2.25"))
    assert cache("a.ome.zarr/0").spacing[0] == 2.25


def test_a_changed_numpy_array_is_not_stored_under_its_old_name():
    cache, values = sw.Cache("c"), VALUES.copy()
    cached = cache(values)
    cache.clear()
    values += 1
    with pytest.raises(ValueError, match="changed after it was cached"):
        cached.compute()
    assert_same(cache(VALUES), VALUES)


def test_pieces_fetched_later_have_the_operand_as_it_was_when_cached(monkeypatch):
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 0)
    source, dark = sw.asarray(VALUES).save("a.zarr"), VALUES[0].copy()
    cached = sw.Cache("c")(source - dark)
    dark += 1
    assert_same(cached, VALUES - VALUES[0])
    assert_same(sw.Cache("c")(source - VALUES[0].copy()), VALUES - VALUES[0])


def _linked_level(path):
    os.mkdir("real")
    os.rename(path, "real/level")
    zarr.create_group("group.zarr")
    os.symlink(os.path.abspath("real/level"), "group.zarr/0")
    return sw.open("group.zarr", "0"), "real/level"


@pytest.mark.parametrize("change", ["away", "rewritten", "added"])
@pytest.mark.parametrize("way", ["path", "array", "expression", "linked", "worker", "whole"])
def test_a_chunk_that_is_not_as_it_was_listed_is_never_cached(way, change, request):
    if way != "whole":
        request.getfixturevalue("small_pieces")
    values, cache, folder = VALUES.copy(), sw.Cache("c"), "source.zarr"
    values[3] = 0
    stored(values, (1, *values.shape[1:]))
    source = folder if way == "path" else sw.open(folder)
    if way == "linked":
        source, folder = _linked_level(folder)
    cached = cache(source + 0 if way == "expression" else source)
    if way == "whole":
        cache.clear()
    else:
        assert_same(cached[0], values[0])
    if way == "worker":
        cached = pickle.loads(pickle.dumps(cached))
    changed = Path(folder, "c", "3" if change == "added" else "2")
    if change != "added":
        changed.rename("away")
    if change != "away":
        shutil.copytree(Path(folder, "c", "1"), changed, copy_function=shutil.copy)
    with pytest.raises(OSError, match="changed after it was"):
        cached[2:4].compute()
    shutil.rmtree(changed, ignore_errors=True)
    if change != "added":
        Path("away").rename(changed)
    assert_same(cache(source + 0 if way == "expression" else source), values)
