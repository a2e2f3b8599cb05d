"""Recording a movie frame by frame."""

import errno
import random
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
import zarr
from support import assert_same, noise, only_posix, snapshot

import slabwise as sw
from slabwise.formats.zarr.writing import updates

MOVIE = noise((40, 30, 50))
TARGETS = ["a.zarr", "a.ome.zarr", "a.h5"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("memory", ["1GB", "100kB"])
def test_a_recording_holds_each_frame_as_it_was_given(target, memory):
    reused, meta = np.empty_like(MOVIE[0]), {"spacing": (2, 0.5, 0.5), "attrs": {"who": "a"}}
    with sw.options(memory=memory), sw.record(target, axes="tyx", chunks=(4, 16, 16), **meta) as r:
        for number, frame in enumerate(MOVIE):
            reused[...] = frame
            r.append(sw.asarray(frame.T, axes="xy") if number % 9 == 8 else reused)
            if number == 20:
                r.flush()
                assert_same(sw.open(target), MOVIE[:21])
    saved = sw.open(target)
    assert_same(saved, MOVIE)
    assert (saved.axes, saved.spacing, saved.attrs) == (tuple("tyx"), (2, 0.5, 0.5), {"who": "a"})
    with pytest.raises(ValueError, match="is closed"):
        r.append(reused)


def test_frames_larger_than_the_buffers_keep_their_own_spacing():
    movie = sw.asarray(noise((3, 8, 200, 200)), axes="tzyx", spacing=(2, 0.5, 0.5), units="um")
    with sw.options(memory="2MB"), sw.record("a.ome.zarr", axes="tzyx", levels=2) as recording:
        for frame in movie:
            recording.append(frame)
    assert sw.open("a.ome.zarr").spacing == movie.spacing
    movie.save("plain.ome.zarr", levels=2)
    assert_same(sw.open("a.ome.zarr", level=1), zarr.open_array("plain.ome.zarr/1")[...])


@pytest.mark.parametrize("target", TARGETS)
def test_an_existing_store_needs_resume_or_overwrite(target):
    sw.asarray(MOVIE[:3], axes="tyx").save(target)
    with pytest.raises(FileExistsError, match=r"resume=True.*overwrite=True"):
        sw.record(target, axes="tyx")
    with sw.record(target, axes="tyx", resume=True) as recording:
        with pytest.raises(TypeError, match="dtype"):
            recording.append(MOVIE[3].astype("f4"))
        while len(recording) < 6:
            recording.append(MOVIE[len(recording)])
    assert_same(sw.open(target), MOVIE[:6])
    with sw.record(target, axes="tyx", overwrite=True) as recording:
        recording.append(MOVIE[7])
        recording.append(MOVIE[8])
    assert_same(sw.open(target), MOVIE[7:9])


@pytest.mark.parametrize("target", TARGETS)
def test_a_second_writer_and_a_wrong_frame_are_refused_and_the_recording_goes_on(target):
    with sw.record(target, axes="tyx") as recording:
        recording.append(MOVIE[0])
        before = snapshot() if sys.platform != "win32" else None
        with pytest.raises(OSError, match="another save is writing"):
            sw.record(target, axes="tyx", resume=True)
        for how in {"append": "t"}, {"region": ...}:
            with pytest.raises(OSError, match="another save is writing"):
                sw.asarray(MOVIE[:1]).save(target, **how)
        for frame, message in [
            (MOVIE[1].astype("i4"), "dtype int32"),
            (MOVIE[1, 1:], r"shape \(29, 50\)"),
            (MOVIE[:2], "must have the axes"),
            (sw.asarray(MOVIE[1], spacing=3), "spacing is 3"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                recording.append(frame)
        assert before is None or snapshot() == before
        recording.append(MOVIE[1])
    assert_same(sw.open(target), MOVIE[:2])


def test_a_frame_is_not_given_another_spacing_in_silence():
    with sw.record("a.zarr", axes="tyx", spacing=0.5) as recording:
        recording.append(MOVIE[0])
        with pytest.raises(ValueError, match="spacing is 3"):
            recording.append(sw.asarray(MOVIE[1], spacing=3))


def test_wrong_settings_are_refused_before_the_first_frame():
    with pytest.raises(TypeError, match="not chunk"):
        sw.record("a.zarr", axes="tyx", chunk=3)
    with pytest.raises(ValueError, match="only a local"):
        sw.record("a.tif", axes="tyx")


def test_a_slow_disk_makes_the_camera_wait(monkeypatch):
    may_write, commit, taken = threading.Event(), updates._ZarrUpdate.commit, []
    monkeypatch.setattr(updates._ZarrUpdate, "commit", lambda s: may_write.wait() and commit(s))

    def camera():
        with sw.record("a.zarr", axes="tyx") as recording:
            for frame in MOVIE:
                recording.append(frame)
                taken.append(frame)

    with sw.options(memory=4 * 4 * MOVIE[0].nbytes):
        (thread := threading.Thread(target=camera)).start()
        while len(taken) < 5:
            time.sleep(0.01)
        thread.join(0.3)
        # The first is written at once, and each of two buffers holds four.
        assert len(taken) <= 9
        may_write.set()
        thread.join()
    assert_same(sw.open("a.zarr"), MOVIE)


def test_after_a_failed_write_no_frame_is_taken_and_the_store_can_be_continued(monkeypatch):
    def full(update, appends):
        raise OSError(errno.ENOSPC, "No space left on device")

    recording = sw.record("a.zarr", axes="tyx")
    recording.append(MOVIE[0])
    with monkeypatch.context() as patch:
        patch.setattr(updates._LevelUpdate, "stage_documents", full)
        recording.append(MOVIE[1])
        for call in recording.flush, lambda: recording.append(MOVIE[2]), recording.close:
            with pytest.raises(OSError, match="No space left"):
                call()
    with sw.record("a.zarr", axes="tyx", resume=True) as recording:
        recording.append(MOVIE[len(recording)])
    assert_same(sw.open("a.zarr"), MOVIE[:2])


RECORDER = """
import os, sys, numpy as np, slabwise as sw
from slabwise.formats.zarr.writing import ome_writer
from slabwise.formats.zarr.writing import updates
from slabwise.formats.hdf5 import updates
import h5py
sw.record, sw.open
for _ in sys.stdin:
    if pid := os.fork():
        os.waitpid(pid, 0)
        print("ended", flush=True)
        continue
    print(os.getpid(), flush=True)
    settings = {"levels": 2} if ".ome" in sys.argv[1] else {}
    with sw.record(sys.argv[1], axes="tyx", resume=True, chunks=(4, 16, 16), **settings) as r:
        while True:
            r.append(np.full((30, 20), len(r) + 1, "u4") * np.arange(1, 21, dtype="u4"))
            if len(r) % 3 == 0:
                r.flush()
                print(len(r), flush=True)
"""


@only_posix("it forks the recorders, which spares each its imports")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_a_recording_that_is_killed_at_random_moments_loses_no_confirmed_frame(target):
    import psutil

    def expected(count):
        return np.arange(1, count + 1, dtype="u4")[:, None, None] * np.ones((30, 1), "u4") * row

    draw, row = random.Random(0), np.arange(1, 21, dtype="u4")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", RECORDER, target], **pipes) as parent:
        for _ in range(30):
            parent.stdin.write("go\n")
            pid, confirmed = int(parent.stdout.readline()), int(parent.stdout.readline())
            time.sleep(draw.uniform(0, 0.06))
            psutil.Process(pid).suspend()
            helpers = psutil.Process(pid).children()
            psutil.Process(pid).kill()
            psutil.wait_procs(helpers, 0.2)
            for line in iter(parent.stdout.readline, "ended\n"):
                confirmed = int(line)
            found = sw.open(target).compute()
            assert len(found) >= confirmed
            assert_same(found, expected(len(found)))
    if target.endswith(".h5"):
        with h5py.File(target) as file:
            assert_same(file["data"][...], found)
    whole = sw.asarray(expected(len(found) + 1)[-1]).save(target, append="t")
    assert_same(whole, expected(len(found) + 1))
    if ".ome" in target:
        assert_same(zarr.open_array(f"{target}/1")[...], sw.downscale(whole, 2).compute())
    sw.clean(".")
    assert {name.split("/")[0] for name in snapshot()} == {target}


UNCLOSED = """
import shutil, sys, numpy as np, slabwise as sw
recording = sw.record(sys.argv[1], axes="tyx")
for frame in np.load("movie.npy"):
    recording.append(frame)
failing = sw.record("gone.zarr", axes="tyx")
failing.append(frame)
shutil.rmtree("gone.zarr")
failing.append(frame)
"""


@pytest.mark.parametrize("target", ["a.ome.zarr", "a.h5"])
def test_a_recording_that_is_never_closed_is_written_or_else_reported(target):
    np.save("movie.npy", MOVIE)
    ended = subprocess.run([sys.executable, "-c", UNCLOSED, target], capture_output=True, text=True)
    assert_same(sw.open(target), MOVIE)
    assert "gone.zarr lacks its last frames" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_channels_of_an_ome_zarr_are_refused_at_the_first_frame():
    with sw.record("a.ome.zarr", axes="cyx") as r, pytest.raises(ValueError, match="cannot grow"):
        r.append(MOVIE[0])
    assert not snapshot()
