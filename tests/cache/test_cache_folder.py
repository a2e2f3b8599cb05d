"""The cache's folder: its size, damaged files, a full disk, and processes that share it."""

import os
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from cached import VALUES, blocks, bytes_in, nifti
from support import assert_same, noise, only_posix, reads_of, stored

import slabwise as sw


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
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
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
        from slabwise.storage.cache_folder import Folder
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
        victim.kill()
        assert waiter.communicate("\n" * 9)[0].split()[-1] == "90000"
    assert not list(Path("c").rglob("*.partial"))


@only_posix("Windows has no such modes")
def test_the_default_folder_is_private():
    folder = sw.Cache().folder
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    os.rename(folder, "elsewhere"), os.symlink(os.path.abspath("elsewhere"), folder)
    with pytest.raises(PermissionError, match="is a link, or belongs to another user"):
        sw.Cache()
