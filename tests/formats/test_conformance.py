"""What every reader and every writer must do."""

import errno
import multiprocessing
import os
import pickle
import re
import signal
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from makers import MAKERS
from support import Chunked, assert_same, noise, run_python, snapshot, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning

VALUES = noise((5, 37, 45)) // 16
KEYS = [
    np.s_[3],
    np.s_[:, 20],
    np.s_[..., 44],
    np.s_[1:4, 5:33, 7:41],
    np.s_[::-2, 3::5, ::-7],
    np.s_[[4, 0, 0], :, 9:],
    np.s_[2, 36, 44],
    np.s_[:, :0],
]


def on_both_paths(names):
    """Zarr is read and written chunk by chunk, and also in bulk."""
    zarrs = (name for name in names if "zarr" in name.lower())
    return [*names, *(pytest.param(name, id=f"{name} in bulk") for name in zarrs)]


@pytest.fixture(autouse=True)
def _path(request):
    if "in bulk" in request.node.name:
        request.getfixturevalue("in_bulk")


each_format = pytest.mark.parametrize("name", on_both_paths(MAKERS))


@pytest.fixture
def small_chunks(monkeypatch, small_regions):
    monkeypatch.setattr(tuning, "raw_chunk_bytes", 1000)
    monkeypatch.setattr(tuning, "local_gap_bytes", 20)
    monkeypatch.setattr(tuning, "tiff_chunk_bytes", 1000)
    monkeypatch.setattr(tuning, "written_slab_bytes", 1000)


def assert_reads(a):
    assert_same(a, VALUES)
    for key in KEYS:
        sw.clear_cache()
        assert_same(a[key], VALUES[key])
    assert_same(a.T.sum(1), VALUES.T.sum(1))


@each_format
def test_any_part_has_the_right_values(name):
    assert_reads(sw.open(MAKERS[name](VALUES)))


@each_format
def test_so_it_has_in_many_chunks_and_regions(name, small_chunks):
    with sw.options(workers=3, memory="2MB"):
        assert_reads(sw.open(MAKERS[name](VALUES)))


# The files of that folder differ in their strips, and `explain` opens only the first.
@pytest.mark.parametrize("name", on_both_paths([name for name in MAKERS if name != "folder tif"]))
@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:4, 5:33, 7:41], np.s_[::2, 20]], ids=str)
def test_explain_says_exactly_what_a_cold_read_counts(name, key, small_chunks):
    part = sw.open(MAKERS[name](VALUES))[key]
    sw.clear_cache()
    planned = re.search(r"reads +([\d,]+) chunk", part.explain())[1]
    with sw.counters() as counted:
        part.compute()
    assert planned == f"{counted.chunks_read:,}"


@each_format
def test_opening_reads_no_values_and_leaves_no_file_open(name):
    import psutil

    path = MAKERS[name](VALUES)
    with sw.counters() as counted:
        a = sw.open(path)
    assert counted.chunks_read == 0
    a.compute()
    assert not [file for file in psutil.Process().open_files() if os.getcwd() in file.path]


def test_every_array_works_in_forked_and_spawned_children():
    arrays = []
    for number, make in enumerate(MAKERS.values()):
        os.mkdir(folder := f"{number} [é] (x)")
        os.chdir(folder)
        arrays.append(sw.open(make(VALUES)))
        arrays[-1][0].compute()
        os.chdir("..")
    Path("arrays.pickle").write_bytes(pickle.dumps(arrays))
    np.save("values.npy", VALUES)
    run_python("""
        import multiprocessing, pickle, numpy as np, slabwise as sw
        arrays, values = pickle.load(open("arrays.pickle", "rb")), np.load("values.npy")
        def check():
            sw.clear_cache()
            for a in arrays:
                assert np.array_equal(a.compute(), values), a
        check()
        if "fork" in multiprocessing.get_all_start_methods():
            child = multiprocessing.get_context("fork").Process(target=check)
            child.start(), check(), child.join()
            assert child.exitcode == 0
    """)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for values in pool.apply(sw.compute, arrays):
            assert_same(values, VALUES)


def largest_file():
    files = [path for path in Path().rglob("*") if path.is_file() and "companion" not in path.name]
    return max(sorted(files), key=lambda path: (path.suffix != ".json", path.stat().st_size))


@each_format
@pytest.mark.parametrize("part", [0, 0.01, 0.5, 0.9])
def test_a_truncated_file_says_so(name, part):
    path = MAKERS[name](VALUES)
    file = largest_file()
    os.truncate(file, int(file.stat().st_size * part))
    with pytest.raises((OSError, ValueError), match=r"truncated|damaged") as raised:
        sw.open(path).compute()
    assert file.name in str(raised.value)


@each_format
def test_opening_again_sees_new_values_and_the_old_array_never_mixes_them(name):
    old = sw.open(MAKERS[name](VALUES))
    old[0].compute()
    for path in Path().iterdir():
        path.rename(f"old {path}")
    assert_same(sw.open(MAKERS[name](VALUES + 1)), VALUES + 1)
    try:
        assert_same(old, VALUES + 1)
    except OSError as error:
        assert "after it was opened" in str(error)  # noqa: PT017


@each_format
def test_a_wrong_key_or_level_raises(name):
    path = MAKERS[name](VALUES)
    with pytest.raises(KeyError, match="no key 'nothing'"):
        sw.open(path, "nothing")
    with pytest.raises(IndexError, match="level 1 is out of range"):
        sw.open(path, level=1)


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["data"][...]


READERS = {
    "out.zarr": lambda path: zarr.open_array(path)[...],
    "out.zarr.zip": lambda path: zarr.open_array(zarr.storage.ZipStore(path), mode="r")[...],
    "out.h5": read_hdf5,
    "out.ome.tif": tifffile.imread,
    "out.nii": lambda path: np.asarray(nibabel.load(path, mmap=False).dataobj),
    "out.nii.gz": lambda path: np.asarray(nibabel.load(path).dataobj),
    "out.npy": np.load,
}
each_target = pytest.mark.parametrize("target", on_both_paths(READERS))


@each_target
@pytest.mark.parametrize("dtype", ["u1", "i1", ">i2", "u4", "f4", "f8", "c8"])
def test_the_usual_library_reads_what_is_saved(target, dtype, small_chunks):
    values = noise((5, 37, 45), dtype)
    values[1:3] = 0
    with sw.options(workers=3, memory="4MB"):
        saved = stored(values, (3, 10, 45)).save(target)
    assert_same(saved, values)
    assert_same(READERS[target](target), values)
    assert sorted(os.listdir()) == sorted([target, "source.zarr"])


@each_target
@pytest.mark.filterwarnings("ignore:an npy file holds only values")
def test_a_voxel_keeps_its_place(target):
    turn = np.array([[0, -0.6, 0.8], [0, 0.8, 0.6], [-1, 0, 0]])
    affine = np.vstack([np.c_[turn * (0.002, 0.0005, 0.00025), (1, 2, 3)], (0, 0, 0, 1)])
    values = noise((2, 5, 2, 12, 14))
    a = sw.asarray(values, axes="tzcyx", spacing=(1.5, 2, 1, 0.5, 0.25), kind="labels")
    a = a.with_meta(units=("second", "micrometer", None, "micrometer", "micrometer"), affine=affine)
    a = a[:, 1:, :, ::-2]
    saved = a.save(target)
    if target == "out.npy":
        assert (saved.axes, saved.affine) == (None, None)
        return
    saved = saved.transpose(a.axes)
    assert_same(saved, values[:, 1:, :, ::-2])
    np.testing.assert_allclose(np.abs(saved.spacing), np.abs(a.spacing), rtol=1e-6)
    np.testing.assert_allclose(saved.affine, a.affine, rtol=1e-6, atol=1e-9)
    assert (saved.units, saved.kind) == (a.units, "labels")


@each_target
def test_a_target_is_only_replaced_when_asked_and_never_while_it_is_read(target):
    saved = sw.asarray(VALUES).save(target)
    before = snapshot()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        sw.asarray(VALUES + 1).save(target)
    with pytest.raises(ValueError, match="the expression reads"):
        (saved + 1).save(target, overwrite=True)
    assert snapshot() == before
    assert_same(sw.asarray(VALUES + 1).save(target, overwrite=True), VALUES + 1)


@each_target
def test_a_folder_of_other_files_is_never_replaced(target):
    Path(target).mkdir(), Path(target, "thesis.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="never replaced"):
        sw.asarray(VALUES).save(target, overwrite=True)
    assert os.listdir(target) == ["thesis.txt"]


@each_target
def test_a_failed_save_leaves_the_old_target_and_no_draft_opens(target, small_chunks):
    sw.asarray(VALUES).save(target)
    before, drafts = snapshot(), []

    def fail_late(box):
        if box[0].stop == 64:
            drafts.extend(Path().glob(".*.partial"))
            for draft in drafts:
                with pytest.raises((OSError, ValueError)):
                    sw.open(draft)
            raise ZeroDivisionError

    source = sw.asarray(Chunked(noise((64, 200, 200)), (1, 200, 200), fail_late))
    with sw.options(workers=1, memory="8MB"), pytest.raises(ZeroDivisionError):
        source.save(target, overwrite=True)
    assert drafts
    assert snapshot() == before


@each_target
@pytest.mark.parametrize("limit", [100, 300_000])
def test_a_full_disk_is_named_and_loses_nothing(target, limit):
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    sw.asarray(VALUES).save(target)
    before, limits = snapshot(), resource.getrlimit(resource.RLIMIT_FSIZE)
    values, handler = noise((8, 300, 300)), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot save .*{target}") as raised:
            sw.asarray(values).save(target, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG
    assert snapshot() == before


@each_target
@pytest.mark.slow
def test_a_save_streams_within_the_budget(target):
    result = run_python(
        """
        import sys, numpy as np, slabwise as sw
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        row = np.random.default_rng(0).integers(0, 4, 1000 * 1000, "u2").reshape(1000, 1000)
        planes = sw.asarray(np.broadcast_to(row, (120, 1000, 1000)), axes="zyx") + 1
        sw.options(memory="32MB")
        planes[:2].save("warm" + sys.argv[1])
        before = peak()
        assert planes.save(sys.argv[1]).sum().compute() == 120 * (row + 1).sum()
        print(peak() - before)
        """,
        target,
    )
    assert int(result.stdout) < 60e6
