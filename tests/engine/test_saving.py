"""What `save` writes, and what it never destroys."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from support import (
    Chunked,
    Untouchable,
    assert_same,
    noise,
    read_with_tensorstore,
    run_python,
    snapshot,
    stored,
)

import slabwise as sw
from slabwise.storage import staging

VALUES = noise((5, 33, 40))


@pytest.mark.parametrize("compression", ["auto", "lz4", "gzip", None])
@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "f2", "f4", "i8", "c8"])
@pytest.mark.parametrize("layout", [{"shards": (4, 32, 16)}, {"shards": False}, {"zarr_format": 2}])
def test_zarr_and_tensorstore_read_what_we_write(layout, dtype, compression):
    values = noise(VALUES.shape, dtype)
    values[:4, :16] = 0
    saved = sw.asarray(values).save("a.zarr", chunks=(2, 8, 16), compression=compression, **layout)
    assert_same(saved, values)
    assert_same(zarr.open_array("a.zarr")[...], values)
    assert_same(read_with_tensorstore("a.zarr"), values)


def test_the_default_is_small_compressed_checksummed_chunks_in_shards():
    values = noise((2, 6, 600, 600)) % 16
    sw.asarray(values).save("a.zarr")
    written = zarr.open_array("a.zarr")
    assert (written.chunks, written.shards) == ((1, 1, 300, 600), (2, 6, 600, 600))
    assert [codec.to_dict()["name"] for codec in written.compressors] == ["blosc", "crc32c"]
    assert os.path.getsize("a.zarr/c/0/0/0/0") < values.nbytes / 3


@pytest.mark.parametrize(
    ("access", "index"),
    [
        ("auto", np.s_[3, 500]),
        ("slices", np.s_[3, 500]),
        ("blocks", np.s_[3, 100:228, 100:228, 100:228]),
        ("series", np.s_[:, 5, :100, :100]),
    ],
)
def test_the_full_movie_saves_into_few_files_that_suit_the_access(access, index):
    shape = (10, 1100, 1000, 2000)
    movie = sw.asarray(Untouchable(shape, chunks=(1, 55, 50, 100)), axes="tzyx")
    plan = movie.explain("a.zarr", access=access)
    assert int(re.search(r"at most (\d+) files", plan)[1]) < 1000
    chunks = eval(re.search(r"v3, chunks of (\(.*?\))", plan)[1])
    reads = sw.asarray(Untouchable(shape, chunks=chunks))[index].explain()
    count = int(re.search(r"reads +(\d+) chunk", reads)[1])
    assert count * np.prod(chunks) <= 4 * movie[index].size
    assert not os.listdir()


def test_the_layout_does_not_depend_on_the_budget():
    a, documents = stored(noise((40, 300, 300)), (7, 50, 50)), set()
    for memory, workers in (("300kB", 1), ("4MB", 3), ("2GB", 2)):
        with sw.options(memory=memory, workers=workers):
            a.save("a.zarr", overwrite=True)
        assert_same(read_with_tensorstore("a.zarr"), a.compute())
        documents.add(Path("a.zarr/zarr.json").read_text())
    assert len(documents) == 1


@pytest.mark.parametrize("layout", [{"shards": (4, 4)}, {"zarr_format": 2}])
def test_empty_chunks_are_not_written(layout):
    values = np.zeros((8, 7), "f4")
    values[0, 0], values[7, 6] = 1, -0.0
    with sw.counters() as counted:
        sw.asarray(values).save("a.zarr", chunks=2, **layout)
    assert counted.chunks_written == 2
    assert len([p for p in Path("a.zarr").rglob("[0-9]") if p.is_file()]) == 2
    assert zarr.open_array("a.zarr")[...].tobytes() == values.tobytes()


def test_the_fill_value_is_kept_only_while_it_means_the_same():
    a = stored(np.array([-1, -1, 0, 0], "i1"), (2,), fill_value=-1)
    a[::-1].save("view.zarr")
    (a > 0).save("mask.zarr")
    assert (zarr.open("view.zarr").fill_value, zarr.open("mask.zarr").fill_value) == (-1, False)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_keys_make_groups_that_xarray_opens(zarr_format):
    a = sw.asarray(VALUES | 1, axes="zyx", spacing=2, kind="labels").with_meta(
        attrs={"n": np.int8(3)}
    )
    a.save("deep/er/g.zarr", "raw", zarr_format=zarr_format)
    (a + 2).save("deep/er/g.zarr/other")
    a.save("deep/er/g.zarr", "x/y/z")
    dataset = xr.open_zarr("deep/er/g.zarr", consolidated=False, mask_and_scale=False)
    assert (dataset["other"].dims, dataset["raw"].attrs["n"]) == (("z", "y", "x"), 3)
    assert_same(zarr.open_group("deep/er/g.zarr")["x/y/z"][...], VALUES | 1)
    again = sw.open("deep/er/g.zarr", "raw")
    assert (again.spacing, again.kind, again.attrs) == ((2, 2, 2), "labels", {"n": 3})


def test_the_stored_record_of_version_1():
    """Users' stores hold exactly this, so it must always open."""
    record = {
        "version": 1,
        "spacing": [1.0, 0.5],
        "origin": [0.0, 3.0],
        "units": [None, "mm"],
        "affine": np.diag([2.0, 3, 4, 1]).tolist(),
        "affine_axes": [1],
        "kind": "labels",
        "channel_names": ["a", "b"],
    }
    a = stored(noise((2, 3)), (2, 2), dimension_names=["c", "x"], attributes={"slabwise": record})
    assert (a.spacing, a.origin, a.units, a.attrs) == ((1, 0.5), (0, 3), (None, "mm"), {})
    assert (a.affine.tolist(), a.kind, a.channel_names) == (record["affine"], "labels", ("a", "b"))
    a.save("a.zarr")
    assert json.loads(Path("a.zarr/zarr.json").read_text())["attributes"] == {"slabwise": record}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_overwrite_replaces_only_its_key_and_other_readers_see_it(zarr_format):
    sw.asarray(VALUES).save("g.zarr", "keep", zarr_format=zarr_format)
    sw.open("g.zarr", "keep").save("g.zarr", "change")
    zarr.consolidate_metadata("g.zarr")
    sw.open("g.zarr", "keep")[0].save("g.zarr", "change", overwrite=True)
    group = zarr.open_group("g.zarr", use_consolidated=True)
    assert_same(group["keep"][...], VALUES)
    assert_same(group["change"][...], VALUES[0])


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwrite_leaves_nothing_of_the_old_array(can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda a, b: False)
    sw.asarray(VALUES).save("a.zarr", zarr_format=2)
    assert_same(sw.asarray(np.zeros(3)).save("a.zarr", overwrite=True), np.zeros(3))
    assert set(snapshot()) == {"a.zarr", "a.zarr/zarr.json"}


@pytest.mark.parametrize(
    ("target", "settings", "error", "message"),
    [
        ("old.zarr", {"overwrite": False}, FileExistsError, "pass overwrite=True"),
        ("photos", {}, FileExistsError, "not a Zarr array, so it is never replaced"),
        ("photos", {"key": "a"}, FileExistsError, "not a Zarr group"),
        (".", {}, ValueError, "the expression reads"),
        ("file.zarr", {}, FileExistsError, "is a file"),
        ("group.zarr", {}, FileExistsError, "is a Zarr group"),
        ("noted.zarr", {}, FileExistsError, "holds 'notes.txt'"),
        ("old.zarr", {"key": "a"}, ValueError, "is an array, not a group"),
        ("old.zarr/c", {}, ValueError, "is an array, not a group"),
        ("group.zarr", {"key": "b", "zarr_format": 2}, ValueError, "version 3 group"),
        ("group.zarr", {"key": "../old.zarr"}, ValueError, "leads out"),
        ("source.zarr", {}, ValueError, "the expression reads"),
        ("link.zarr", {}, ValueError, "the expression reads"),
        ("new.webp", {}, ValueError, r"end it in \.zarr"),
        ("new.zarr", {"access": "fast"}, ValueError, "auto, slices, blocks, series"),
        ("new.zarr", {"compression": "rar"}, ValueError, "compression must be"),
        ("new.zarr", {"zarr_format": 4}, ValueError, "2 or 3"),
        ("new.zarr", {"chunks": (2, 2)}, ValueError, "each axis"),
        ("new.zarr", {"chunks": 0}, ValueError, "positive"),
        ("new.zarr", {"chunks": 2.5}, TypeError, "whole numbers"),
        ("new.zarr", {"chunks": 10**4}, ValueError, "limit"),
        ("new.zarr", {"chunks": 2, "shards": 3}, ValueError, "whole number of chunks"),
        ("new.zarr", {"shards": 4, "zarr_format": 2}, ValueError, "has no shards"),
    ],
)
def test_a_refused_save_changes_nothing(target, settings, error, message):
    a = stored(VALUES, (2, 20, 20))
    a.save("old.zarr")
    a.save("group.zarr", "a")
    a.save("noted.zarr")
    os.mkdir("photos")
    os.symlink("source.zarr", "link.zarr")
    for name in ("photos/0", "file.zarr", "noted.zarr/notes.txt"):
        Path(name).write_text("precious")
    before = snapshot()
    with pytest.raises(error, match=message):
        (a + 1).save(target, **{"overwrite": True, **settings})
    assert snapshot() == before


def test_what_zarr_cannot_hold_is_refused_before_any_read():
    with pytest.raises(TypeError, match="cannot store the dtype object"):
        sw.asarray(Untouchable((3,), object)).save("a.zarr")
    with pytest.raises(TypeError, match="attribute 'when'"):
        sw.asarray(Untouchable((3,))).with_meta(attrs={"when": object()}).save("a.zarr")


@pytest.mark.parametrize("target", ["old.zarr", "new/group.zarr"])
def test_a_save_that_fails_midway_leaves_all_as_it_was(target):
    def fail_late(box):
        if box[0].start == 30:
            for unfinished in Path().glob(".*partial"):
                with pytest.raises(ValueError, match="not a Zarr store"):
                    sw.open(unfinished)
                raise RuntimeError("the microscope's disk went away")

    sw.asarray(VALUES).save("old.zarr")
    before = snapshot()
    source = sw.asarray(Chunked(noise((40, 400, 400)), (1, 400, 400), fail_late))
    with pytest.raises(RuntimeError, match="went away"):
        source.save(
            target, None if target == "old.zarr" else "a/b", overwrite=True, access="slices"
        )
    assert snapshot() == before


def test_a_target_that_appears_during_the_save_is_kept():
    def intrude(box):
        os.makedirs("a.zarr/theirs", exist_ok=True)

    with pytest.raises(FileExistsError):
        sw.asarray(Chunked(VALUES, on_read=intrude)).save("a.zarr", overwrite=True)
    assert set(snapshot()) == {"a.zarr", "a.zarr/theirs"}


def test_a_full_disk_is_one_clear_error_and_nothing_is_lost(monkeypatch):
    """Every write goes to the device that is always full."""
    sw.asarray(VALUES).save("a.zarr")
    before, real_open = snapshot(), os.open
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")

    def open_full(path, flags, *rest, **more):
        if flags & os.O_CREAT:
            return real_open("/dev/full", os.O_WRONLY)
        return real_open(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", open_full)
    with pytest.raises(OSError, match=r"cannot save .*a\.zarr: No space left") as raised:
        sw.asarray(noise((9, 500, 500))).save("a.zarr", overwrite=True)
    assert raised.value.errno == errno.ENOSPC
    assert snapshot() == before


def test_a_killed_save_leaves_the_old_array():
    sw.asarray(VALUES).save("a.zarr")
    with pytest.raises(AssertionError):
        run_python("""
            import os, numpy as np, slabwise as sw
            class Dying:
                shape, dtype, chunks = (40, 500, 500), np.dtype("u2"), (1, 500, 500)
                def __getitem__(self, box):
                    return os._exit(9) if box[0].start == 35 else np.ones((1, 500, 500), "u2")
            sw.asarray(Dying()).save("a.zarr", overwrite=True, chunks=(1, 500, 500))
        """)
    (unfinished,) = Path().glob(".a.zarr.*.partial")
    assert list(unfinished.rglob("c/*/0/0"))
    with pytest.raises((FileNotFoundError, ValueError)):
        zarr.open_array(unfinished, mode="r")
    assert_same(sw.open("a.zarr"), VALUES)
    shutil.rmtree(unfinished)


def test_a_level_of_an_image_is_never_replaced():
    group = zarr.create_group("image.zarr")
    group.create_array("0", data=noise((4, 4)))
    group.attrs["ome"] = {"multiscales": [{"datasets": [{"path": "0"}]}]}
    before = snapshot()
    with pytest.raises(ValueError, match="a level of the image"):
        sw.asarray(noise(3)).save("image.zarr", "0", overwrite=True)
    assert snapshot() == before


def test_a_users_file_among_the_chunks_is_never_deleted():
    sw.asarray(noise((4, 4))).save("a.zarr", chunks=2, shards=False)
    Path("a.zarr/c/0/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        sw.asarray(noise(3)).save("a.zarr", overwrite=True)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidating_ignores_unfinished_and_broken_siblings(zarr_format):
    values = noise(5)
    sw.asarray(values).save("g.zarr", "inner/a", zarr_format=zarr_format)
    zarr.consolidate_metadata("g.zarr")
    shutil.copytree("g.zarr/inner/a", "g.zarr/.other.1234.partial")
    os.mkdir("g.zarr/broken")
    Path("g.zarr/broken", ".zarray" if zarr_format == 2 else "zarr.json").write_text("{")
    sw.asarray(values).with_meta(attrs={"n": 1}).save("g.zarr", "inner/b")
    group = zarr.open_consolidated("g.zarr")
    assert sorted(key for key, _ in group.members(None)) == ["inner", "inner/a", "inner/b"]
    assert group["inner/b"].attrs["n"] == 1
    assert_same(group["inner/b"][...], values)


def test_an_attribute_that_is_not_json_survives_with_a_warning():
    with pytest.warns(UserWarning, match="'missing' holds NaN"):
        sw.asarray([1]).with_meta(attrs={"missing": np.nan}).save("a.zarr")
    assert np.isnan(zarr.open_array("a.zarr").attrs["missing"])
