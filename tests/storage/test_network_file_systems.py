"""What network file systems do that local ones do not: no locks, other inodes, coarse times."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import assert_same, noise, reads_of, require_program, run_python

import slabwise as sw
from slabwise.formats.zarr.writing.staged_writes import RenamingWrite
from slabwise.storage.stamps import Stamp, Watch

VALUES = noise((6, 20, 30))
WITHOUT_LOCKS = """
import h5py, numpy as np, slabwise as sw
with sw.options(scratch="scratch"):
    try:
        h5py.File("a.h5").close()
    except OSError as error:
        print("refused", "lock" in str(error))
    a = sw.open("a.h5", "data")
    (a + 1).persist().save("a.h5", "more")
    a.save("b.zarr")
    cache = sw.Cache("cache")
    found = cache("b.zarr"), sw.open("a.h5", "more") - 1, sw.open("virtual.h5", "data")
    print([np.array_equal(own, np.load("a.npy")) for own in found], cache.info().entries)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it replaces a function of the C library")
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_everything_works_without_locks(number, monkeypatch):
    require_program("gcc")
    source = f"#include <errno.h>\nint flock(int file, int how) {{ errno = {number}; return -1; }}"
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "unlocked.so"]
    subprocess.run(build, input=source.encode(), check=True)
    np.save("a.npy", VALUES)
    with h5py.File("a.h5", "w") as file, h5py.File("part.h5", "w") as part:
        file["data"] = part["data"] = VALUES
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[...] = h5py.VirtualSource(part["data"])
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    monkeypatch.setenv("LD_PRELOAD", os.path.abspath("unlocked.so"))
    printed = run_python(WITHOUT_LOCKS).stdout
    assert printed == "refused True\n" * (number == errno.ENOLCK) + "[True, True, True] 1\n"


@pytest.fixture
def renumber(monkeypatch):
    """A function after whose call all files have other inodes, as on another machine."""
    offset = 0

    def changed(function):
        def stat(*arguments, **keywords):
            kind, (fields, named) = function(*arguments, **keywords).__reduce__()
            return kind((fields[0], fields[1] + offset, *fields[2:]), named)

        return stat

    def shift():
        nonlocal offset
        offset += 1000

    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, changed(getattr(os, name)))
    return shift


@pytest.mark.parametrize("name", ["a.npy", "a.tif", "a.h5", "a.zarr", "a.zarr.zip"])
@pytest.mark.skipif(sys.platform == "win32", reason="it has no time of a file's last change")
def test_other_inodes_change_nothing(name, renumber):
    fresh = pickle.dumps(sw.asarray(VALUES).save(name))
    time.sleep(0.05)
    opened, cache = sw.open(name), sw.Cache("cache")
    assert_same(opened, VALUES)
    assert_same(cache(name), VALUES)
    renumber()
    assert_same(opened + 1, VALUES + 1)
    assert_same(pickle.loads(fresh), VALUES)
    assert cache.info().entries == 1
    with sw.counters() as counted:
        cache(name)
    assert counted.chunks_read == 0
    if name == "a.zarr":
        assert_same(opened, VALUES)
        renumber()
        assert reads_of(opened.compute) == 0


def test_a_copy_with_the_same_size_and_time_is_still_another_file():
    np.save("a.npy", VALUES)
    np.save("b.npy", ~VALUES)
    shutil.copystat("a.npy", "b.npy")
    time.sleep(0.05)
    opened = sw.open("a.npy")
    os.chmod("a.npy", 0o600)
    assert_same(opened, VALUES)
    os.replace("b.npy", "a.npy")
    with pytest.raises(OSError, match="was changed after it was opened"):
        opened.compute()


def test_coarse_times_leave_no_entry_stale():
    cache = sw.Cache("cache")
    for values in (VALUES, ~VALUES):
        np.save("a.npy", values)
        os.utime("a.npy", (int(time.time()),) * 2)
        assert_same(cache("a.npy"), values)


def test_a_chunk_whose_coarse_time_lies_before_the_job_may_still_be_new(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 1001 * 10**9 + 500)
    stamps = {key: Stamp(1, "old", 10**9) for key in "abc"}
    watch = Watch(lambda key, since: stamps[key])
    for key in "ab":
        watch.note(key, stamps[key])
    stamps["b"] = stamps["c"] = Stamp(1, "new", 1001 * 10**9)
    watch.note("c", stamps["c"])
    assert watch.has_changed()


def test_a_late_task_leaves_the_file_that_another_has_finished():
    os.makedirs("draft/run")
    first, late = (RenamingWrite("a.zarr", "draft", "draft/run", False) for _ in range(2))
    for staged, text in (first, "first"), (late, "late"):
        Path(staged.path_of("0")).write_text(text)
        staged.put("0")
    assert Path("draft/0").read_text() == "first"
