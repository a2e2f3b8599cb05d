"""Following a movie while it is being written."""

import os
import subprocess
import sys
import textwrap
import threading

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from support import assert_same, noise

import slabwise as sw
from slabwise.formats.following.arrivals import Arrivals
from slabwise.geometry.tuning import tuning

MOVIE = noise((10, 4, 24, 32)) | 1
MOVIE[[0, 3, 4]] = 0
MOVIE[6, :2] = 0


def followed(source, key=None):
    return np.array([frame.compute() for frame in sw.follow(source, key, timeout=0)], "u2")


WRITERS = {
    "record.zarr": """
        with sw.record(target, axes="tzyx", chunks=(3, 2, 8, 32), shards=(3, 4, 24, 32)) as r:
            for frame in movie:
                r.append(frame), pause()
    """,
    "record.h5": """
        with sw.record(target, axes="tzyx", chunks=(3, 2, 8, 32)) as r:
            for frame in movie:
                r.append(frame), pause()
    """,
    "resized.zarr": """
        import zarr
        z = zarr.create_array(target, shape=(0, 4, 24, 32), chunks=(4, 2, 24, 32), dtype="u2")
        for t, frame in enumerate(movie):
            z.resize((t + 1, 4, 24, 32)), pause()
            for plane in range(4):
                z[t, plane] = frame[plane]
                pause()
    """,
    "swmr.h5": """
        import h5py
        with h5py.File(target, "w", libver="latest") as file:
            layout = {"maxshape": (None, 4, 24, 32), "chunks": (1, 2, 24, 32)}
            d = file.create_dataset("raw", (0, 4, 24, 32), "u2", **layout)
            file.swmr_mode = True
            for t, frame in enumerate(movie):
                d.resize(t + 1, 0), d.flush(), pause()
                for plane in range(4):
                    d[t, plane] = frame[plane]
                    d.flush(), pause()
    """,
    "tiffs": """
        import os, tifffile
        os.mkdir(target)
        for t, frame in enumerate(movie):
            with tifffile.TiffWriter(f"{target}/t{t}.tif") as tiff:
                for plane in frame:
                    tiff.write(plane, compression="zlib", metadata=None)
                    tiff.filehandle.flush(), pause()
    """,
}
START = """
import sys, time, numpy as np, slabwise as sw
target, movie, pause = sys.argv[1], np.load("movie.npy"), lambda: time.sleep(0.02)
"""


@pytest.mark.parametrize("target", WRITERS)
def test_a_follower_sees_each_frame_whole_while_another_process_writes(target, monkeypatch):
    if (sys.platform, target) == ("win32", "resized.zarr"):
        pytest.skip("zarr fails there if it replaces a file that is being read")
    # However busy the machine is, the writer must not seem to have finished a frame.
    monkeypatch.setattr(tuning, "follow_settling_s", 3)
    np.save("movie.npy", MOVIE)
    code = START + textwrap.dedent(WRITERS[target]) + "input()"
    with subprocess.Popen([sys.executable, "-c", code, target], stdin=subprocess.PIPE) as writer:
        frames = sw.follow(target, timeout=120)
        for expected in MOVIE:
            assert_same(next(frames), expected)
        writer.communicate(b"\n")
    assert writer.returncode == 0


@pytest.mark.parametrize("target", ["a.zarr", "a.ome.zarr", "a.h5"])
def test_our_own_dark_frames_arrive_even_at_the_end(target):
    dark = sw.zeros((1, *MOVIE.shape[1:]), "u2", axes="tzyx")
    dark.save(target, append="t")
    assert_same(followed(target), MOVIE[:1])
    sw.asarray(MOVIE[1:5]).save(target, append="t")
    assert_same(followed(target), MOVIE[:5])
    sw.asarray(MOVIE[:5], axes="tzyx").save(target, overwrite=True)
    assert_same(followed(target), MOVIE[:5])


@pytest.mark.parametrize("target", ["a.zarr", "a.h5"])
def test_regions_arrive_in_order_however_they_are_written(target):
    sw.zeros(MOVIE.shape, "u2", axes="tzyx").save(target)
    arrivals = Arrivals(target, None)
    for region, count in [(np.s_[7:], 0), (np.s_[:5, :1], 0), (np.s_[:5, 1:], 5), (np.s_[5:7], 10)]:
        sw.asarray(MOVIE[region]).save(target, region=region)
        arrivals.look(is_last=True)
        assert arrivals.count == count


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("depth", [1, 4])
def test_frames_that_were_made_room_for_arrive_only_once_written(zarr_format, depth):
    settings = {"chunks": (depth, 2, 24, 32), "dtype": "u2", "zarr_format": zarr_format}
    theirs = zarr.create_array("a.zarr", shape=(1000, *MOVIE.shape[1:]), **settings)
    assert len(followed("a.zarr")) == 0
    theirs[:6] = MOVIE[:6]
    assert_same(followed("a.zarr"), MOVIE[:6])
    theirs[6] = MOVIE[6]
    with pytest.warns(UserWarning, match="left out from frame 6 on"):
        assert_same(followed("a.zarr"), MOVIE[:6])
    theirs[7] = MOVIE[7]
    assert_same(followed("a.zarr"), MOVIE[:8])


def test_a_writer_in_swmr_mode_may_be_in_the_same_process():
    with h5py.File("a.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("a/b", data=MOVIE[:3], maxshape=(None, *MOVIE.shape[1:]))
        file.swmr_mode = True
        dataset.resize(5, 0)
        dataset.flush()
        assert_same(followed("a.h5", "a/b"), MOVIE[:3])


def test_a_half_written_tiff_is_left_out_and_a_late_one_is_an_error(monkeypatch):
    monkeypatch.setattr(tuning, "follow_settling_s", 0.01)
    os.mkdir("frames")
    for name, frame in ("t2", MOVIE[1]), ("t10", MOVIE[2]), ("t11", MOVIE[5, :2]):
        tifffile.imwrite(f"frames/{name}.tif", frame, photometric="minisblack")
    with pytest.warns(UserWarning, match=r"half written.*t11\.tif"):
        assert_same(followed("frames"), MOVIE[1:3])
    frames = sw.follow("frames/t*.tif")
    next(frames), next(frames)
    tifffile.imwrite("frames/t3.tif", MOVIE[7], photometric="minisblack")
    monkeypatch.setattr(tuning, "follow_patience_s", 0)
    with pytest.raises(OSError, match="out of order"):
        next(frames)


def test_the_source_may_appear_later_and_frames_keep_their_metadata():
    movie = sw.asarray(MOVIE, axes="tzyx", spacing=(2, 0.5, 0.5))
    (later := threading.Timer(0.1, movie.save, ["deep/a.ome.zarr"])).start()
    frame = next(sw.follow("deep/a.ome.zarr"))
    later.join()
    assert (frame.axes, frame.spacing) == (tuple("zyx"), (2, 0.5, 0.5))


def test_what_cannot_be_followed_says_so():
    np.save("a.npy", MOVIE)
    with pytest.raises(TypeError, match="cannot be followed"):
        followed("a.npy")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        followed("missing.zarr")
    with pytest.raises(ValueError, match="each frame must be one file"):
        sw.follow("t{t}_c{c}.tif")
    with pytest.raises(ValueError, match="timeout"):
        sw.follow("a.zarr", timeout=-1)
    sw.asarray(MOVIE).save("a.zarr")
    frames = sw.follow("a.zarr", timeout=0)
    next(frames)
    sw.asarray(MOVIE[:2]).save("a.zarr", overwrite=True)
    with pytest.raises(OSError, match="replaced while"):
        list(frames)


@pytest.mark.parametrize("target", ["a.zarr", "a.h5"])
def test_a_part_of_a_frame_that_looks_like_all_of_it_does_not_arrive(target):
    sw.zeros((3, 24, 32), "u2").save(target, chunks=(1, 24, 32))
    sw.asarray(MOVIE[1, 0, 12:]).save(target, region=np.s_[0, 12:])
    with pytest.warns(UserWarning, match="left out from frame 0 on"):
        assert len(followed(target)) == 0


def test_room_that_h5py_has_made_is_not_taken_for_dark_frames():
    with h5py.File("theirs.h5", "w") as file:
        file.create_dataset("data", data=MOVIE[:3], maxshape=(None,) * 4, chunks=(4, 4, 24, 32))
    sw.asarray(MOVIE[:3]).save("ours.h5")
    for path in "theirs.h5", "ours.h5":
        with h5py.File(path, "r+") as file:
            file["data"].resize(4, 0)
        assert_same(followed(path), MOVIE[:3])


@pytest.mark.parametrize("target", ["a.zarr", "a.ome.zarr", "a.h5"])
@pytest.mark.parametrize("how", [{}, {"append": "t"}])
def test_two_recordings_are_never_joined(target, how):
    sw.asarray(MOVIE[1:3], axes="tzyx").save(target, **how)
    frames = sw.follow(target, timeout=0)
    next(frames), next(frames)
    with sw.record(target, axes="tzyx", overwrite=True) as recording:
        for frame in MOVIE[5:9]:
            recording.append(frame)
    with pytest.raises(OSError, match="replaced while"):
        next(frames)


@pytest.mark.parametrize("writer", ["a.zarr", "a.h5", "zarr"])
def test_later_frames_of_the_same_chunk_may_be_filled_in_the_middle_of_a_job(writer):
    target, movie = writer.replace("zarr", "b.zarr"), MOVIE[[1, 2, 5, 7]]
    sw.zeros(movie.shape, "u2", axes="tzyx").save(target, chunks=(4, 1, 24, 32))

    def fill(number):
        if writer == "zarr":
            zarr.open_array(target, mode="r+")[number] = movie[number]
        else:
            sw.asarray(movie[number]).save(target, region=number)

    def filling(number, frame):
        return sw.map_overlap(
            lambda block: fill(number) or block, frame, halo=0, dtype="u2"
        ).compute()

    fill(0)
    frames = sw.follow(target, timeout=0)
    with sw.options(workers=1):
        for number in range(3):
            assert_same(filling(number + 1, frame := next(frames)), movie[number])
        if writer != "zarr":
            with pytest.raises(OSError, match="changed while"):
                filling(2, frame)


@pytest.mark.parametrize("target", ["a.ome.zarr", "a.h5"])
def test_a_store_that_grows_along_another_axis_is_refused(target):
    for _ in range(2):
        sw.asarray(MOVIE[1:3], axes="czyx").save(target, append="z")
        with pytest.raises(TypeError, match="grows along z, which is not its first"):
            followed(target)
