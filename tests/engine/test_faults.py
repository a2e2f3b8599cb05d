"""Kills and full disks. With `KILLS=100` in the environment, this is the long form."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from killer import await_writers
from support import assert_same, noise, run_python

import slabwise as sw

KILLS = int(os.environ.get("KILLS", "8"))
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and file limits")


@pytest.mark.parametrize("kind", ["zarr", "zarr-resumed", "ome", "ome-resumed", "hdf5", "cache"])
@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(kind):
    command = [sys.executable, Path(__file__).parents[1] / "helpers/killer.py", kind, str(KILLS)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120 + 10 * KILLS)
    assert result.returncode == 0, result.stderr
    print(result.stdout)


def test_a_kill_among_the_last_writes_to_an_hdf5_file_harms_nothing():
    with h5py.File("a.h5", "w") as file:
        for number in range(20):
            file[f"other{number}"] = np.full(3000, number)
    run_python("""
        import h5py, os, subprocess, slabwise as sw
        from slabwise.formats.hdf5.overlay import Overlay

        def dying(helper, go):
            helper.stdin.write(go), helper.stdin.flush(), os._exit(0)

        def dying_midway(self, start, data, write=Overlay._write_at):
            write(self, start, data)
            if len(data) and start < self.protected_bytes:
                os._exit(0)

        subprocess.Popen.communicate, Overlay._write_at = dying, dying_midway
        sw.asarray([1, 2]).save("a.h5", "new")
        raise SystemExit("it was to die")
    """)
    await_writers("a.h5")
    with h5py.File("a.h5") as file:
        assert [file[f"other{number}"][0] for number in range(20)] == list(range(20))
        assert file["new"][...].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr"])
def test_a_save_resumes_after_the_disk_was_full(name):
    values = noise((6, 600, 600), "u4")
    values[:4] %= 2
    sw.asarray(values[:1], axes="zyx").save(name)
    np.save("source.npy", values)
    script = """
        import resource, sys, slabwise as sw
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        try:
            movie = sw.open("source.npy", axes="zyx")
            movie.save(sys.argv[1], overwrite=True, resume=True, shards=(1, 600, 600))
        except OSError as error:
            print(error.errno, error)
    """
    assert run_python(script, name).stdout.startswith(f"{errno.EFBIG} ")
    assert_same(sw.open(name), values[:1])
    movie = sw.open("source.npy", axes="zyx")
    with sw.counters() as work:
        saved = movie.save(name, overwrite=True, resume=True, shards=(1, 600, 600))
    assert_same(saved, values)
    assert name != "a.zarr" or work.bytes_read == values[4:].nbytes
