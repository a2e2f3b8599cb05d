"""The cache on disk: right values, one fetch, and every way in which an entry can go bad."""

import os
import pickle
import resource
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import dask
import dask.array as da
import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK
import torchio
import zarr
from command import slabwise
from makers import MAKERS
from servers import Handler
from support import Chunked, assert_same, noise, reads_of, run_python, snapshot, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning

VALUES = noise((5, 37, 45)) // 16
AFFINE = np.array([[0, -2, 0, 5], [1.5, 0, 0, -3], [0, 0, 3, 9], [0, 0, 0, 1]])
FIELDS = ("axes", "spacing", "origin", "units", "kind", "channel_names", "attrs")


def nifti(path, values=VALUES):
    nibabel.Nifti1Image(values, AFFINE).to_filename(path)
    return path


def blocks(folder="c"):
    return [p for p in Path(folder).glob("*/entries/*/*") if p.suffix != ".json"]


def bytes_in(folder="c"):
    return sum(
        p.stat().st_size for p in Path(folder).rglob("*") if p.is_file() and p.name != "usage"
    )


def assert_alike(cached, direct):
    assert_same(cached, direct.compute())
    assert [getattr(cached, f) for f in FIELDS] == [getattr(direct, f) for f in FIELDS]
    assert np.array_equal(cached.affine, direct.affine)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 1000)
    monkeypatch.setattr(tuning, "smallest_cached_piece_bytes", 1)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_each_format_is_read_once_and_keeps_its_metadata(name, compress):
    path = MAKERS[name](VALUES)
    assert_alike(sw.Cache("c", compress=compress)(path), direct := sw.open(path))
    for source in (path, sw.open(path)):
        with sw.counters() as counted:
            again = pickle.loads(pickle.dumps(sw.Cache("c")(source)))
            assert_same(again[::-2, 3:, [7, 1]], VALUES[::-2, 3:, [7, 1]])
        assert counted.chunks_read == 0
        assert_alike(again, direct)
    assert sw.Cache("c").info().entries == 1


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (70, 90, 110)])
@pytest.mark.parametrize("dtype", ["?", ">i2", "f2", "c16", "M8[s]", "S3", "u1,f4"])
def test_any_dtype_and_shape(dtype, shape, compress):
    np.save("a.npy", values := (noise(shape, "u1") % 100).astype(dtype))
    for _ in range(2):
        assert_same(sw.Cache("c", compress=compress)("a.npy"), values)


def test_compression_saves_room_and_notices_a_flipped_bit():
    values = np.repeat(noise((40, 50, 3)), 30, axis=2)
    cached = sw.Cache("c", compress=True)(nifti("a.nii", values))
    (block,) = blocks()
    assert block.stat().st_size < values.nbytes / 3
    with open(block, "r+b") as file:
        file.seek(100), file.write(b"flip")
    assert_same(cached, values)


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
        import slabwise as sw, test_cache
        for expression in test_cache.EXPRESSIONS:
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
        subprocess.run("rm -rf data; mv new data", shell=True, check=True)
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


@pytest.mark.parametrize("keep", [0, 5, 1000, -1, -30])
@pytest.mark.parametrize("compress", [False, True])
def test_truncated_files_are_rebuilt_even_under_a_reader(keep, compress):
    cached = sw.Cache("c", compress=compress)(nifti("a.nii.gz"))
    assert_same(cached, VALUES)
    for path in Path("c").glob("*/entries/*/*"):
        os.truncate(path, keep % path.stat().st_size)
    assert_same(cached, VALUES)
    assert_same(sw.Cache("c")("a.nii.gz"), VALUES)
    assert reads_of(sw.Cache("c")("a.nii.gz").compute) == 0


@pytest.mark.parametrize("compress", [False, True])
def test_a_large_source_is_cached_chunk_by_chunk(small_pieces, compress):
    stored(VALUES, (2, 10, 20))
    cache = sw.Cache("c", compress=compress)
    assert reads_of(lambda: cache("source.zarr")) == 0
    for reads in (2, 0):
        part = cache("source.zarr")[1, 5:15, :20]
        assert reads_of(lambda part=part: assert_same(part, VALUES[1, 5:15, :20])) == reads
    assert reads_of(lambda: cache.warm("source.zarr")) > 0
    assert reads_of(lambda: assert_same(cache("source.zarr"), VALUES)) == 0


def test_a_source_larger_than_the_cache_and_the_budget():
    values = noise((64, 256, 256))
    stored(values, (16, 64, 64))
    with sw.options(memory="4MB"):
        cached = sw.Cache("c", max_size="2MB")("source.zarr")
        assert_same(cached.sum(0), values.sum(0))
    assert 1e6 < bytes_in() <= 2e6


def test_eviction_keeps_to_the_size_takes_the_oldest_and_breaks_no_reader():
    cache = sw.Cache("c", max_size=4.5 * VALUES.nbytes)
    arrays = []
    for number in range(9):
        arrays.append(cache(nifti(f"{number}.nii.gz", VALUES + number)))
        assert reads_of(arrays[0].compute) == 0
        assert bytes_in() <= cache.max_size
    assert [reads_of(arrays[n].compute) for n in (8, 7, 6, 5)] == [0, 0, 0, 1]
    cache.clear()
    for number, array in enumerate(arrays):
        assert_same(array, VALUES + number)


def test_what_is_larger_than_the_cache_comes_from_the_source_with_one_warning():
    cache = sw.Cache("c", max_size=5000)
    with pytest.warns(UserWarning, match=r"a\.nii\.gz.*max_size is 5.0 kB") as caught:
        arrays = [cache(nifti("a.nii.gz")), cache(nifti("b.nii.gz"))]
    assert len(caught) == 1
    for array in arrays:
        assert_same(array, VALUES)
    assert cache.file("a.nii.gz") == os.path.abspath("a.nii.gz")


@pytest.mark.parametrize("room", [0, 3000])
@pytest.mark.parametrize("compress", [False, True])
def test_a_disk_that_refuses_writes_costs_one_warning(room, compress):
    cache, paths = sw.Cache("c", compress=compress), [nifti("a.nii.gz"), nifti("b.nii")]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot take .*File too large") as caught:  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            results = [cache(path).compute() for path in paths * 2]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1
    for result in results:
        assert_same(result, VALUES)
    assert not blocks()
    assert not list(Path("c").rglob("*.partial"))


def start(code, *arguments):
    """A process that says when it is about to take its first lock, and then waits for a line."""
    announce = """
        import sys, numpy as np, slabwise as sw
        from slabwise.cache.folder import Folder
        def announced(folder, path, making=Folder.making):
            Folder.making = making
            print("locking", flush=True), input()
            return making(folder, path)
        Folder.making = announced
    """
    command = [sys.executable, "-c", textwrap.dedent(announce) + textwrap.dedent(code), *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def let_lock(*processes):
    assert {process.stdout.readline() for process in processes} == {"locking\n"}
    for process in processes:
        print(file=process.stdin, flush=True)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_processes_wait_for_one_fetch(web, has_ranges):
    web.has_ranges, url = has_ranges, f"{web.url}/{nifti('a.nii.gz')}"
    processes = [start("print(sw.Cache('c')(sys.argv[1]).sum().compute())", url) for _ in range(3)]
    let_lock(*processes)
    assert [int(process.communicate()[0]) for process in processes] == [VALUES.sum()] * 3
    assert web.requests == ["/a.nii.gz"]


def test_a_killed_filler_blocks_nobody_and_leaves_nothing():
    code = """
        class Stuck:
            shape, dtype = (300, 300), np.dtype("u2")
            def __getitem__(self, box):
                print("filling", flush=True), input()
                return np.ones(self.shape, "u2")[box]
        print(sw.Cache("c")(Stuck(), key="k").sum().compute())
    """
    with start(code) as victim, start(code) as waiter:
        let_lock(victim)
        assert victim.stdout.readline() == "filling\n"
        assert list(Path("c").rglob("*.partial"))
        let_lock(waiter)
        victim.send_signal(signal.SIGKILL)
        assert waiter.communicate("\n" * 9)[0].split()[-1] == "90000"
    assert not list(Path("c").rglob("*.partial"))


def test_remote_stores_and_pairs(web, bucket):
    cache = sw.Cache("c")
    for values in (VALUES, VALUES + 1):
        sw.asarray(values).save("a.zarr", overwrite=True)
        sw.asarray(values).save("a.h5", "x", overwrite=True)
        nibabel.Nifti1Pair(values, AFFINE).to_filename("a.img")
        for name in ("a.zarr", "a.hdr"):
            assert_same(cache(f"{web.url}/{name}"), values)
        assert_same(cache(sw.open(f"{web.url}/a.h5", "x")), values)
        options = {"storage_options": bucket.options}
        sw.asarray(values).save(url := f"{bucket.url}/a.zarr", overwrite=True, **options)
        assert_same(cache(sw.open(url, **options)), values)
        assert reads_of(lambda url=url, options=options: cache(sw.open(url, **options))) == 0
    with pytest.raises(FileNotFoundError, match=r"b\.nii does not exist"):
        cache(f"{web.url}/b.nii")


def test_warming_is_concurrent_and_goes_on_after_a_failure(web, monkeypatch):
    all_six = threading.Barrier(6, timeout=60)

    def answer_together(handler, *request, answer=Handler.answer):
        all_six.wait()
        answer(handler, *request)

    monkeypatch.setattr(Handler, "answer", answer_together)
    urls = [f"{web.url}/{nifti(f'{n}.nii.gz', VALUES + n)}" for n in range(6)]
    Path("bad.nii.gz").write_bytes(Path("0.nii.gz").read_bytes()[:5000])
    cache = sw.Cache("c")
    with pytest.raises(OSError, match=r"bad\.nii\.gz is damaged"):
        cache.warm("bad.nii.gz", urls[:3], [{"t1": url, "age": 3} for url in urls[3:]])
    for number, url in enumerate(urls):
        assert_same(cache(url), VALUES + number)
    assert len(web.requests) == 6
    with pytest.warns(UserWarning, match="only some of them"):
        sw.Cache("small", max_size="40kB").warm(Path().glob("?.nii.gz"))


def test_the_default_folder_is_private():
    folder = sw.Cache().folder
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    os.rename(folder, "elsewhere"), os.symlink(os.path.abspath("elsewhere"), folder)
    with pytest.raises(PermissionError, match="is a link, or belongs to another user"):
        sw.Cache()


def test_copies_of_files_pairs_folders_and_urls(web):
    cache = sw.Cache("c")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES), "a.mhd")
    stored(VALUES, (2, 20, 20))
    for source in (nifti("a.nii.gz"), "a.mhd", "source.zarr", f"{web.url}/a.mhd"):
        copy = cache.file(source)
        assert copy.startswith(cache.folder)
        assert os.path.basename(copy) == os.path.basename(source)
        assert_same(sw.open(copy), VALUES)
        inode = os.stat(copy).st_ino
        assert os.stat(cache.file(source)).st_ino == inode
    os.truncate(cache.file("a.nii.gz"), 9)
    assert Path(cache.file("a.nii.gz")).read_bytes() == Path("a.nii.gz").read_bytes()
    assert_same(sw.open(cache.file(nifti("a.nii.gz", VALUES[1:]))), VALUES[1:])
    assert cache.info().entries == 4


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha", "png"])
@pytest.mark.parametrize("channels", [0, 3])
def test_the_reader_for_torchio_gives_what_its_own_does(suffix, channels):
    values = VALUES[0].astype("u1") if suffix == "png" else VALUES
    values = np.stack([values // n for n in (1, 2, 3)], -1) if channels else values
    image = SimpleITK.GetImageFromArray(values, isVector=bool(channels))
    if suffix != "png":
        image.SetSpacing((1, 2, 3)), image.SetOrigin((4, 5, 6))
        image.SetDirection((0, 1, 0, -1, 0, 0, 0, 0, 1))
    SimpleITK.WriteImage(image, path := f"a.{suffix}")
    theirs = torchio.ScalarImage(path)
    ours = pickle.loads(
        pickle.dumps(torchio.ScalarImage(path, reader=sw.Cache("c").torchio_reader))
    )
    assert_same(ours.numpy(), theirs.numpy())
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-6)


def test_the_command():
    nifti("a.nii.gz"), nifti("b.nii.gz")
    os.mkdir("c"), Path("c/mine.txt").write_text("keep")
    assert slabwise("cache", "warm", "*.nii.gz", "--folder", "c").startswith("2 entries, 3")
    assert reads_of(sw.Cache("c")("b.nii.gz").compute) == 0
    assert slabwise("cache", "info", "--folder", "c").startswith("2 entries")
    assert "does not exist" in slabwise("cache", "warm", "c.nii", "--folder", "c", status=1)
    assert "no folder" in slabwise("cache", "clear", "--folder", "d", status=1)
    assert slabwise("cache", "clear", "--folder", "c").startswith("Removed 2 entries")
    assert [path for path, data in snapshot("c").items() if data] == ["c/mine.txt"]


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


def test_warming_passes_a_missing_file_and_takes_a_folder_of_volumes_one_by_one():
    os.mkdir("scans")
    paths = [nifti(f"scans/{n}.nii.gz", VALUES[n:]) for n in range(3)]
    with pytest.raises(FileNotFoundError, match="gone"):
        sw.Cache("c").warm("gone.nii", paths[0])
    assert sw.Cache("c").info().entries == 1
    slabwise("cache", "warm", "scans", "--folder", "c")
    assert sw.Cache("c").info().entries == 3
    with pytest.raises(ValueError, match="max_size"):
        sw.Cache("200GB")


def test_the_reader_for_torchio_takes_colours():
    colours = noise((4, 5, 6, 3)).astype("uint8")
    path = nifti("rgb.nii", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    assert_same(sw.Cache("c").torchio_reader(path)[0], torchio.ScalarImage(path).numpy())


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
