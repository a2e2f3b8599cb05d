"""Kills writers at random moments, and checks what is left. `python killer.py KIND KILLS`.

Each writer is a fork of this process, which has imported and compiled everything.
"""

import contextlib
import os
import random
import shutil
import signal
import sys
import time
import traceback
import warnings

import h5py
import numpy as np
import zarr

import slabwise as sw
from slabwise.geometry.tuning import tuning

VALUES = np.random.default_rng(0).integers(0, 999, (24, 128, 128), "u2")
OLD, NEW = VALUES[:3] // 2, VALUES + 1
LAYOUT = {"chunks": (1, 64, 64), "shards": (2, 128, 128)}
OTHERS = range(20)


def expression():
    return sw.open("source.zarr", axes="zyx") + 1


def which(values):
    assert any(np.array_equal(values, known) for known in (OLD, NEW)), "a partial result opened"
    return "new" if np.array_equal(values, NEW) else "old"


def await_writers(path):
    """The last writes to an HDF5 file are made by a process of their own."""
    import fcntl

    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)


class Stores:
    def __init__(self, name, **settings):
        self.name, self.settings, self.replaces = name, LAYOUT | settings, False
        expression().save(f"whole/{name}", **self.settings)

    def reset(self):
        shutil.rmtree(self.name, ignore_errors=True)
        self.replaces = not self.replaces
        if self.replaces:
            sw.asarray(OLD, axes="zyx").save(self.name)

    def write(self):
        expression().save(self.name, overwrite=True, **self.settings)

    def levels(self, path):
        opened = zarr.open(path, mode="r")
        arrays = (
            [opened]
            if hasattr(opened, "shape")
            else [opened[k] for k in sorted(opened.array_keys())]
        )
        return dict(opened.attrs), [array[...] for array in arrays]

    def state(self):
        for draft in (n for n in os.listdir() if n.endswith(".partial")):
            with contextlib.suppress(FileNotFoundError, ValueError):
                for values in self.levels(draft)[1][:1]:
                    which(values)
        if not (self.replaces or os.path.exists(self.name)):
            return "old"
        attrs, levels = self.levels(self.name)
        if (state := which(levels[0])) == "new":
            np.testing.assert_equal((attrs, levels), self.levels(f"whole/{self.name}"))
        return state


class Datasets:
    def reset(self):
        with h5py.File("a.h5", "w", libver=random.choice(["earliest", "latest"])) as file:
            file["data"] = OLD
            for number in OTHERS:
                file[f"other{number}"] = np.full(3000, number)

    def write(self):
        expression().save("a.h5", "data", overwrite=True)

    def state(self):
        await_writers("a.h5")
        with h5py.File("a.h5") as file:
            assert len(file) == 1 + len(OTHERS)
            assert all((file[f"other{number}"][...] == number).all() for number in OTHERS)
            return which(file["data"][...])


class Entries:
    def reset(self):
        shutil.rmtree("cache", ignore_errors=True)

    def write(self):
        sw.Cache("cache")(expression()).compute()

    def state(self):
        sw.clear_cache()
        assert which(sw.Cache("cache")(expression()).compute()) == "new"
        return "new"


def run(kind, seconds):
    """Returns how long it ran, and whether the kill was what ended it."""
    started = time.perf_counter()
    if not (child := os.fork()):
        try:
            kind.write()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    assert os.WIFSIGNALED(status) or not status, "the writer failed"
    return time.perf_counter() - started, os.WIFSIGNALED(status)


def main(name, kills):
    warnings.filterwarnings("ignore", "an unfinished save left|Object at|.*fork")
    random.seed(0)
    tuning.smallest_task_bytes = 1
    sw.asarray(VALUES).save("source.zarr", chunks=(1, 128, 128))
    kind = {
        "zarr": lambda: Stores("a.zarr"),
        "zarr-resumed": lambda: Stores("a.zarr", resume=True),
        "ome": lambda: Stores("a.ome.zarr", levels=3),
        "ome-resumed": lambda: Stores("a.ome.zarr", levels=3, resume=True),
        "hdf5": Datasets,
        "cache": Entries,
    }[name]()
    kind.reset(), kind.write(), kind.reset()
    longest, outcomes = run(kind, None)[0], {"old": 0, "new": 0}
    while sum(outcomes.values()) < kills:
        if kind.state() == "new":
            sw.clean(".", resumable=True)
            assert not [name for name in os.listdir() if name.startswith(".")]
            kind.reset()
        if run(kind, random.uniform(0, 1.1 * longest))[1]:
            outcomes[kind.state()] += 1
    run(kind, None)
    assert kind.state() == "new"
    print(outcomes)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
