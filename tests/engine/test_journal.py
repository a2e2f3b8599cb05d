"""A save that resumes does not repeat what the passes of its barriers had finished."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, noise, spiral, stored

import slabwise as sw
from slabwise.engine.run.journal import Journal
from slabwise.geometry.tuning import tuning

VALUES = (noise((32, 128, 128)) % 1000).astype("f4")
FRAMES = {"chunks": (1, 128, 128), "shards": False}
JOBS = {
    "mean": (lambda a: a - a.mean(), FRAMES),
    "background": (lambda a: a - a.mean("t"), FRAMES),
    "percentiles": (lambda a: sw.window(a, percentiles=(1, 99), per="t"), FRAMES),
    "labels": (lambda a: sw.keep_labels(sw.label(a > 500, axes="tyx"), min_size=3), FRAMES),
    "cumsum": (lambda a: a.cumsum("t"), FRAMES),
    "propagation": (lambda a: sw.binary_propagation(a > 998, mask=a > 600, axes="tyx"), FRAMES),
    "spill": (lambda a: a + 1, {"chunks": (32, 16, 16), "shards": False}),
}


@pytest.fixture(autouse=True)
def _many_tasks(monkeypatch):
    monkeypatch.setattr(tuning, "smallest_task_bytes", 1)
    monkeypatch.setattr(tuning, "fold_tile_size", 2**12)
    stored(VALUES, (1, 128, 128))
    with sw.options(memory="1MB", workers=1):
        yield


@pytest.fixture
def journal(monkeypatch):
    """Counts the entries that are written, and fails once `journal.room` of them have been."""

    class State:
        written, room = 0, np.inf

    def write(self, name, value, write=Journal.write):
        if State.written >= State.room:
            raise OSError("the disk went away")
        State.written += 1
        write(self, name, value)

    monkeypatch.setattr(Journal, "write", write)
    return State


def save(name, target="a.zarr", resume=True):
    sw.clear_cache()
    build, layout = JOBS[name]
    with sw.counters() as work:
        saved = build(sw.open("source.zarr", axes="tyx")).save(target, resume=resume, **layout)
    return saved.compute(), work.chunks_read


def interrupt(journal, after, work):
    journal.written, journal.room = 0, after
    with pytest.raises(OSError, match="went away"):
        work()
    journal.written, journal.room = 0, np.inf


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_finished_tasks_are_replayed(name, journal):
    expected, reads = save(name, "whole.zarr")
    assert_same(save(name, "plain.zarr", resume=False)[0], expected)
    entries = journal.written
    for done in (entries // 2, entries * 9 // 10):
        interrupt(journal, done, lambda: save(name))
        found, rest = save(name)
        assert_same(found, expected)
        # A pass that goes on writes its grid again.
        assert journal.written <= entries - done + 1
        assert rest < reads
        assert sorted(os.listdir("a.zarr")) == ["c", "zarr.json"]
        shutil.rmtree("a.zarr")


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_it_resumes_with_other_workers_or_another_budget(name, journal):
    expected, _ = save(name, "whole.zarr")
    interrupt(journal, journal.written * 2 // 3, lambda: save(name))
    # A draft names its target, so each trial begins with a copy in the same place.
    (draft,) = Path().glob(".a.zarr*.partial")
    shutil.copytree(draft, "kept")
    for settings in [{"workers": 16}, {"memory": "1GB"}, {"memory": "900kB"}]:
        with sw.options(**settings):
            assert_same(save(name)[0], expected)
        assert not draft.exists()
        shutil.rmtree("a.zarr")
        shutil.copytree("kept", draft)


def test_a_spiral_resumes_in_a_late_round(journal, monkeypatch):
    monkeypatch.setattr(tuning, "region_bytes", 1)
    seed, path = spiral(64)
    stored(path, (8, 8), "path.zarr")

    def spread(target):
        sw.clear_cache()
        return sw.binary_propagation(seed, mask=sw.open("path.zarr")).save(target, resume=True)

    spread("whole.zarr")
    entries = journal.written
    interrupt(journal, entries - 50, lambda: spread("a.zarr"))
    with sw.counters() as work:
        saved = spread("a.zarr")
    assert (entries > 500, journal.written <= 51, work.chunks_read) == (True, True, 0)
    assert_same(saved, path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def remove_the_arrays(path):
    for other in path.parent.glob("*/*"):
        other.unlink()


DAMAGE = {
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 9),
    "a flipped bit": flip_a_bit,
    "noise": lambda path: path.write_bytes(noise(5000).tobytes()),
    "arrays removed": remove_the_arrays,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["background", "cumsum", "spill"])
@pytest.mark.slow
def test_a_damaged_journal_costs_only_time(name, damage, journal):
    expected, _ = save(name, "whole.zarr")
    interrupt(journal, journal.written - 1, lambda: save(name))
    DAMAGE[damage](*Path().rglob("journal"))
    assert_same(save(name)[0], expected)


def test_the_totals_of_a_changed_source_are_not_replayed(journal):
    save("mean", "whole.zarr")
    interrupt(journal, journal.written - 1, lambda: save("mean"))
    stored(VALUES + 64, (1, 128, 128), overwrite=True)
    assert_same(save("mean", resume="anyway")[0], save("mean", "fresh.zarr")[0])


def test_an_entry_cannot_run_code(journal, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    expected, _ = save("mean", "whole.zarr")
    with monkeypatch.context() as patch:

        def dumps(value, protocol, dumps=pickle.dumps):
            return dumps(Trap() if isinstance(value, tuple) else value, protocol)

        patch.setattr(pickle, "dumps", dumps)
        interrupt(journal, journal.written - 1, lambda: save("mean"))
    assert_same(save("mean")[0], expected)
    assert not os.path.exists("sprung")


def test_after_a_memory_error_a_larger_budget_counts():
    def save():
        a = sw.open("source.zarr", axes="tyx")
        return sw.map_frames(np.sort, a / a.max(), per=()).save("out.zarr", resume=True)

    with sw.options(memory="1MB"), pytest.raises(MemoryError):
        save()
    with sw.options(memory="1GB"):
        assert_same(save(), np.sort(VALUES / VALUES.max()))
