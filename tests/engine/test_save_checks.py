"""A save checks all that it can before it begins, and its finished work outlives a refusal."""

import errno
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from support import Chunked, assert_same, noise, only_posix, snapshot

import slabwise as sw
from slabwise.formats.metadata import documents
from slabwise.storage import staging
from slabwise.tables.csv_writer import write_csv

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
OLD, NEW = noise((12, 12), seed=1), noise((12, 12), seed=2)
TARGETS = ["a.zarr", "a.ome.zarr", "a.zip", "a.h5", "a.tif", "a.nii", "a.nii.gz", "a.npy"]


def image(values, target):
    """With the axes in the order of that format."""
    return sw.asarray(values, axes="xy" if ".nii" in target else "yx")


@pytest.fixture
def refusals(monkeypatch):
    """Refuses the next `left` renames whose source and destination `match`."""
    state, replace = SimpleNamespace(left=0, match=lambda source, destination: True), os.replace

    def guarded(source, destination):
        if state.left and state.match(source, destination):
            state.left -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", guarded)
    monkeypatch.setattr(staging, "_exchange", lambda a, b: False)
    monkeypatch.setattr(staging, "_RENAME_PAUSES_S", (0,) * 5)
    return state


def named_in(failure, words):
    return re.search(rf"{words} in (\S+?)[,;]", str(failure.value))[1]


@pytest.mark.parametrize(
    ("target", "settings"),
    [*((name, {}) for name in TARGETS), ("a.zarr", {"key": "x/y"}), ("a.zarr", {"resume": True})],
)
def test_each_rename_may_be_refused_once(refusals, target, settings):
    seen = set()

    def is_new(*pair):
        is_first = pair not in seen
        seen.add(pair)
        return is_first

    refusals.left, refusals.match = 10**6, is_new
    for values in (OLD, NEW):
        assert_same(image(values, target).save(target, overwrite=True, **settings), values)
    assert len(seen) >= 2
    assert os.listdir() == [target]


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_a_finished_save_is_kept_if_no_rename_is_allowed(refusals, target, replaces):
    if replaces:
        image(OLD, target).save(target)
    refusals.left = 10**6
    with pytest.raises(PermissionError, match=f"cannot save .*{target}: Access is") as failure:
        image(NEW, target).save(target, overwrite=True)
    refusals.left, draft = 0, named_in(failure, "is whole")
    if replaces:
        assert_same(sw.open(target), OLD)
    image(OLD, target).save(target, overwrite=True)
    (found,) = sw.clean(".", resumable=True)
    assert found.path == draft
    assert "finished save" in found.kept
    os.rename(draft, f"kept_{target}")
    assert_same(sw.open(f"kept_{target}"), NEW)
    sw.clean(".")
    assert sorted(os.listdir()) == [target, f"kept_{target}"]


def test_both_arrays_are_named_if_the_old_one_cannot_be_put_back(refusals):
    sw.asarray(OLD).save("a.zarr")
    refusals.left, refusals.match = 10**6, lambda _, destination: destination.endswith("a.zarr")
    with pytest.raises(PermissionError) as failure:
        sw.asarray(NEW).save("a.zarr", overwrite=True)
    assert all(found.kept for found in sw.clean("."))
    assert_same(sw.open(named_in(failure, "the old one is")), OLD)
    assert_same(sw.open(named_in(failure, "is whole")), NEW)


def test_a_save_whose_last_rename_was_refused_resumes_without_reading(refusals):
    source = Chunked(NEW)
    refusals.left, refusals.match = 10**6, lambda _, destination: destination.endswith("a.zarr")
    with pytest.raises(PermissionError, match=r"resume\.partial"):
        sw.asarray(source).save("a.zarr", resume=True)
    refusals.left, reads = 0, len(source.asked)
    assert_same(sw.asarray(source).save("a.zarr", resume="anyway"), NEW)
    assert (len(source.asked), os.listdir()) == (reads, ["a.zarr"])


def test_a_table_is_kept_too(refusals):
    refusals.left = 10**6
    with pytest.raises(PermissionError) as failure:
        write_csv(pd.DataFrame({"label": [1, 2]}), "a.csv")
    assert Path(named_in(failure, "is whole")).read_text().split() == ["label", "1", "2"]


def test_a_summary_that_cannot_be_renewed_is_said_and_leaves_no_litter(refusals):
    sw.asarray(OLD).save("g.zarr", "a")
    zarr.consolidate_metadata("g.zarr")
    refusals.left, refusals.match = 10**6, lambda _, destination: destination.endswith(".json")
    with pytest.raises(PermissionError, match="is saved, but the group above it"):
        sw.asarray(NEW).save("g.zarr", "b")
    assert_same(sw.open("g.zarr", "b"), NEW)
    assert sorted(os.listdir("g.zarr")) == ["a", "b", "zarr.json"]


@pytest.mark.parametrize(
    ("target", "key", "message"),
    [
        ("g.zarr", ".zattrs", "reserved"),
        ("g.zarr", "new/.ZGROUP/a", "reserved"),
        ("g.zarr", "Zarr.json.", "reserved"),
        ("g.zarr/.zmetadata", None, "reserved"),
        ("g.zarr", ".slabwise-unfinished", "reserved"),
        ("new.zarr", "a/zarr.json", "reserved"),
        ("new.zarr", "...", "reserved"),
        ("new.zarr", "a\0b", "not text"),
        ("new.zarr", "é" * 128, "256 bytes, and the limit is 255"),
        ("new.zarr", "/".join(["k" * 250] * 17), "the limit is 3,840"),
        ("g.zarr", "a/" * 33, "33 levels deep, and the limit is 32"),
        ("g.h5", "a/" * 33, "33 levels deep"),
        ("g.h5", "raw\0b", "not text"),
        ("new.h5", "\udcff", "not text"),
        *((f"new/{'n' * 255}{name}", None, "the limit is 255") for name in TARGETS),
        *((f"t{{t:03d}}/{name}", None, "pattern") for name in TARGETS),
        ("plane_%04d.tif", None, "pattern"),
        *((f"plane_{{{field}}}.tif", None, "pattern") for field in ("", "0", "well")),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_a_bad_name_is_refused_before_any_read(target, key, message):
    sw.asarray(OLD).save("g.zarr", "raw", zarr_format=2)
    sw.asarray(OLD).save("g.h5", "raw")
    before, source = snapshot(), Chunked(NEW)
    with pytest.raises(ValueError, match=message):
        image(source, target).save(target, key, overwrite=True)
    assert (snapshot(), source.asked) == (before, [])


@only_posix("Windows refuses some of them")
def test_unusual_names_that_work_are_allowed():
    os.mkdir("{run}")
    for key in (
        "50%dose",
        "HLA-A*01:01",
        "µ m",
        "set{a}",
        "{3F2504E0}",
        "zarr.json.gz",
        "k" * 255,
        "a/" * 32,
    ):
        assert_same(sw.asarray(NEW).save("{run}/g.zarr", key), NEW)
    assert len(sw.open_group("{run}/g.zarr")) == 8
    with pytest.warns(UserWarning, match="hidden by its leading dot"):
        assert_same(sw.asarray(NEW).save("{run}/g.zarr", ".mine"), NEW)
    for target in ("g.zarr", "g.h5"):
        with pytest.warns(UserWarning, match="control character"):
            assert_same(sw.asarray(NEW).save(target, "raw\n"), NEW)


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["zarr.json"], "reserved"), (["../up"], "reserved"), (["a", "a/b"], "both an array and")],
)
def test_a_group_s_keys_are_checked_too(keys, message):
    np.savez("a.npz", **dict.fromkeys(keys, NEW))
    with pytest.raises(ValueError, match=message):
        sw.open_group("a.npz").save("g.zarr")
    assert os.listdir() == ["a.npz"]


def test_keys_with_slashes_get_their_groups():
    np.savez("a.npz", **{"x/y/z": NEW})
    assert_same(sw.open_group("a.npz").save("g.zarr")["x/y/z"], NEW)


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("target", ["a.zarr", "a.ome.zarr", "a.zip"])
def test_attributes_that_could_not_be_read_again_are_refused(target, zarr_format, monkeypatch):
    monkeypatch.setattr(documents, "MAX_HEADER_BYTES", 10**5)
    image(OLD, target).with_meta(attrs=nested(95)).save(target, zarr_format=zarr_format)
    before, source = snapshot(), Chunked(NEW)
    for attrs, message in [(nested(100), "100 levels deep"), ({"a": "x" * 10**5}, "is 100,000")]:
        array = image(source, target).with_meta(attrs=attrs)
        with pytest.raises(ValueError, match=message):
            array.save(target, overwrite=True, zarr_format=zarr_format)
    assert (snapshot(), source.asked) == (before, [])


@pytest.mark.parametrize("target", ["a.h5", "a.tif"])
def test_single_files_hold_attributes_beyond_those_limits(target):
    attrs = {"deep": nested(150), "n" * 70_000: 1, "long": list(range(20_000))}
    assert image(NEW, target).with_meta(attrs=attrs).save(target).attrs == attrs


def test_a_group_s_attributes_are_checked_too(monkeypatch):
    with h5py.File("a.h5", "w") as file:
        file["inner/a"] = NEW
        file["inner"].attrs["note"] = "x" * 10**4
    monkeypatch.setattr(documents, "MAX_HEADER_BYTES", 10**4)
    with sw.counters() as counted, pytest.raises(ValueError, match="the limit is 10,000"):
        sw.open_group("a.h5").save("g.zarr")
    assert (os.listdir(), counted.chunks_read) == (["a.h5"], 0)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_summary_past_the_limits_does_not_break_its_group(zarr_format):
    sw.asarray(OLD).save("g.zarr", "a", zarr_format=zarr_format)
    zarr.consolidate_metadata("g.zarr")
    with pytest.warns(UserWarning, match="consolidated metadata is left out"):
        sw.asarray(NEW).with_meta(attrs=nested(98)).save("g.zarr", "b")
    assert list(sw.open_group("g.zarr")) == sorted(zarr.open_group("g.zarr")) == ["a", "b"]


@pytest.mark.parametrize(("name", "value"), [("a.zarr", {"version": 9}), ("a.h5", '{"version":9}')])
def test_an_attribute_cannot_pass_for_our_record(name, value):
    with pytest.raises(ValueError, match="'slabwise' is reserved"):
        sw.asarray(NEW).with_meta(attrs={"slabwise": value}).save(name)
    assert not os.listdir()


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=10**6))


@pytest.mark.parametrize("target", TARGETS)
def test_what_cannot_fit_the_disk_is_refused_first(small_disk, target):
    with sw.counters() as counted, pytest.raises(OSError, match=r"has 1\.0 MB free") as failure:
        image(noise((1500, 1500)), target).save(target)
    assert (failure.value.errno, counted.bytes_written, os.listdir()) == (errno.ENOSPC, 0, [])


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in ("a.nii", "a.npy")])
def test_what_fits_once_compressed_is_saved(small_disk, target):
    values = np.ones((1500, 1500), "u2")
    values[:100] = noise((100, 1500))
    assert_same(image(values, target).save(target), values)
    assert sum(len(content or b"") for content in snapshot().values()) < 10**6 / 2


def test_a_group_must_fit_as_a_whole(small_disk):
    np.savez("a.npz", *(noise((500, 700)) + n for n in range(4)))
    with sw.counters() as counted, pytest.raises(OSError, match=r"has 1\.0 MB free"):
        sw.open_group("a.npz").save("a.zarr")
    assert (counted.bytes_written, os.listdir()) == (0, ["a.npz"])


def test_attributes_that_nest_without_end_are_named():
    nested = []
    for _ in range(3000):
        nested = [nested]
    with pytest.raises(ValueError, match="attributes nest"):
        sw.asarray(NEW).with_meta(attrs={"a": nested})


@pytest.mark.parametrize("target", ["a.zarr", "a.h5"])
def test_empty_chunks_need_no_room(small_disk, target):
    values = np.zeros((1500, 1500), "u2")
    assert_same(sw.asarray(values).save(target, compression=None), values)


@pytest.mark.parametrize("target", TARGETS)
def test_a_slip_of_a_zoom_factor_is_refused_in_every_format(target):
    huge = sw.zoom(sw.asarray(np.ones((8, 8, 8), "f4"), axes="zyx"), 10**5, order=0)
    with pytest.raises(OSError, match="it needs about"):
        huge.save(target)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("meta", "lost"),
    [
        ({"spacing": 0.5}, "the voxel size"),
        ({"affine": np.eye(4)}, "the affine"),
        ({"kind": "labels"}, 'kind="labels"'),
        ({"axes": "tx"}, "which axes are not space"),
    ],
)
def test_npy_says_what_it_loses(meta, lost):
    sw.asarray(NEW, axes="yx")[2::2].save("plain.npy")
    with pytest.warns(UserWarning, match=f"will lack .*{lost}; save it as .zarr") as told:
        assert_same(sw.asarray(NEW).with_meta(**meta).save("a.npy"), NEW)
    assert len(told) == 1
