"""ImageJ's TIFF, MRC, PNG and movies, each read by its format's own reader."""

import io
import os
from pathlib import Path

import imageio_ffmpeg
import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence
from support import Chunked, assert_same, noise, snapshot

import slabwise as sw
from slabwise.geometry.tuning import tuning

VALUES = noise((11, 2, 3, 21, 19))
UNITS = ("min", None, "um", "um", "um")
MOVIE = sw.asarray(
    VALUES, axes="tczyx", spacing=(2, 1, 3, 0.5, 0.25), origin=(0, 0, 6, 5, 4), units=UNITS
)


@pytest.fixture(autouse=True)
def _many_chunks(monkeypatch, small_regions):
    monkeypatch.setattr(tuning, "written_slab_bytes", 500)


@pytest.mark.parametrize("is_huge", [False, True])
def test_imagej_s_tiff(is_huge, monkeypatch):
    monkeypatch.setattr(tuning, "classic_tiff_bytes", 1 if is_huge else 2**30)
    saved = MOVIE.save("a.ij.tif")
    with tifffile.TiffFile("a.ij.tif") as file:
        assert (file.series[0].kind, file.series[0].axes, file.is_ome) == ("imagej", "TZCYX", False)
        assert (len(file.pages), file.imagej_metadata["finterval"]) == (1 if is_huge else 66, 120)
        assert_same(file.asarray(), VALUES.swapaxes(1, 2))
    assert (saved.spacing, saved.origin) == ((120, 3, 1, 0.5, 0.25), (0, 6, 0, 5, 4))


def test_colours_stay_colours():
    picture = noise((4, 21, 19, 3), "u1")
    a = sw.asarray(picture, axes="tyxc")
    assert_same(a.save("a.ij.tif"), picture)
    assert_same(a.save("frames/{t}.png"), picture)
    assert_same(a[0].save("one.png"), picture[0])


@pytest.mark.parametrize(
    ("dtype", "stored"), [("u1", "u2"), ("?", "i1"), ("i2", "i2"), ("f4", "f4")]
)
@pytest.mark.parametrize("part", [np.s_[0, 0], np.s_[0, 0, 1]])
def test_mrc_is_valid(dtype, stored, part):
    a = (MOVIE[part] % 200).astype(dtype)
    saved = a.T.save("a.mrc")
    assert mrcfile.validate("a.mrc", said := io.StringIO()), said.getvalue()
    with mrcfile.open("a.mrc") as file:
        assert_same(file.data, a.compute().astype(stored))
        assert (file.voxel_size.x, file.header.dmax) == (2500, file.data.max())
    np.testing.assert_allclose(
        [saved.spacing, saved.origin], np.multiply([a.spacing, a.origin], 1e4)
    )


def test_a_series_of_pngs_replaces_only_itself():
    assert_same(MOVIE[:, 0].save("frames/t{t}_z{z:03d}.png"), VALUES[:, 0])
    with Image.open("frames/t07_z002.png") as picture:
        assert_same(np.array(picture), VALUES[7, 0, 2])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        MOVIE[:2, 1].save("frames/t{t}_z{z}.png")
    assert_same(MOVIE[:2, 1].save("frames/t{t}_z{z}.png", overwrite=True), VALUES[:2, 1])
    assert len(os.listdir("frames")) == 6
    Path("frames/thesis.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"'thesis\.txt', so it is never replaced"):
        MOVIE[:2, 1].save("frames/t{t}_z{z}.png", overwrite=True)


@pytest.mark.parametrize("target", ["a.ij.tif", "a.mrc", "frames/{z}.png"])
def test_a_failed_save_leaves_the_old_target(target):
    MOVIE[0, 0].save(target)
    before = snapshot()
    failing = Chunked(VALUES[0, 0], (1, 21, 19), lambda box: 1 / (2 - box[0].start))
    with pytest.raises(ZeroDivisionError):
        sw.asarray(failing, axes="zyx").save(target, overwrite=True)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("array", "target", "message"),
    [
        (MOVIE, "a.mrc", "select one frame or channel"),
        (MOVIE[0, 0] / 2, "a.mrc", r'astype\("float32"\)'),
        (MOVIE / 2, "a.ij.tif", r'astype\("float32"\)'),
        (MOVIE, "frames/{t}.png", "name each other axis"),
        (MOVIE[0, 0], "frames/{t}.png", "no axis is named 't'"),
        (MOVIE[0, 0] / 2, "frames/{z}.png", r"sw\.window"),
    ],
)
def test_what_a_format_cannot_hold(array, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        array.save(target)
    assert not os.listdir()


def frames_of(path):
    if path.endswith(".gif"):
        with Image.open(path) as file:
            return np.stack([np.array(own.convert("RGB")) for own in ImageSequence.Iterator(file)])
    about, *frames = imageio_ffmpeg.read_frames(path)
    assert about["fps"] == 5
    return np.frombuffer(b"".join(frames), "u1").reshape(len(frames), *about["size"][::-1], 3)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("target", ["a.gif", "a.mp4"])
def test_a_movie_has_one_contrast_a_scale_bar_and_a_time_on_each_frame(target):
    levels = np.array([0.0, 100, 100, 400])
    values = np.zeros((4, 3, 40, 60)) + levels[:, None, None, None] * [[[0]], [[0]], [[1]]]
    a = sw.asarray(values, axes="tzyx", spacing=(30, 2, 1, 1), units=("s", "um", "um", "um"))
    frames = frames_of(sw.save_movie(a, target, fps=5, size=121, projection=True)).astype(int)
    np.testing.assert_allclose(frames[:, 40, 60, 1], levels / 400 * 255, atol=4)
    # Pixels are half a micrometre wide, and the bar stands for 20 micrometres.
    assert abs(np.argmin(frames[0, 104, 8:, 1] > 128) - 40) <= 1
    assert abs(frames[1, 115:] - frames[2, 115:]).max() > 100
    assert len(frames_of(sw.save_movie(a[::3], target, fps=5, size=20, projection=True))) == 2
    with pytest.raises(ValueError, match="cannot go along 'x'"):
        sw.save_movie(a, target, along="x", overwrite=True)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("target", ["a.gif", "a.mp4"])
def test_a_movie_replaces_another_file_only_if_told_to_or_if_that_is_empty(target):
    a, frame = MOVIE[:2, 0, 0], np.zeros((16, 16, 3), "u1")
    if target == "a.gif":
        Image.fromarray(frame).save(target)
    else:
        writer = imageio_ffmpeg.write_frames(target, (16, 16))
        writer.send(None)
        writer.send(frame)
        writer.close()
    for content in (Path(target).read_bytes(), b"x", b"my notes"):
        Path(target).write_bytes(content)
        with pytest.raises(FileExistsError, match="overwrite=True"):
            sw.save_movie(a, target, size=20)
        assert Path(target).read_bytes() == content
    assert len(frames_of(sw.save_movie(a, target, fps=5, size=20, overwrite=True))) == 2
    Path(target).write_bytes(b"")
    assert len(frames_of(sw.save_movie(a, target, fps=5, size=20))) == 2
