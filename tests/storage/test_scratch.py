"""Scratch space goes with what needs it, or after its process is killed, and never before."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same, snapshot

import slabwise as sw

HOLDER = """
import numpy as np, slabwise as sw
kept = sw.asarray(np.arange(1000)).persist()
print(flush=True)
input()
print(kept.sum().compute())
"""


@pytest.fixture
def holder():
    """Another process, which holds a persisted array."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


SWEEPS = {
    "the next job": lambda: sw.asarray(np.ones(9)).persist().compute(),
    "clean": lambda: sw.clean(sw.options().scratch),
}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_killed_process_is_cleaned_up_after(holder, sweep):
    holder.kill(), holder.wait()
    assert os.listdir(sw.options().scratch)
    SWEEPS[sweep]()
    assert not os.listdir(sw.options().scratch)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_living_process_keeps_its_files(holder, sweep):
    own = sw.asarray(np.arange(5)).persist()
    before = snapshot(sw.options().scratch)
    SWEEPS[sweep]()
    assert snapshot(sw.options().scratch) == before
    assert holder.communicate("\n")[0] == "499500\n"
    sw.clear_cache()
    assert_same(own, np.arange(5))


def test_a_lock_counts_even_if_its_process_cannot_be_seen(holder):
    """As when that process runs in another container."""
    scratch = sw.options().scratch
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    (name,) = os.listdir(scratch)
    renamed = name.replace(f"-{holder.pid}-", f"-{gone.pid}-")
    os.rename(os.path.join(scratch, name), os.path.join(scratch, renamed))
    sw.clean(scratch)
    assert os.listdir(scratch) == [renamed] != [name]
