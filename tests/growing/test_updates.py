"""Appending to stored arrays, and replacing regions of them."""

import errno
import itertools
import json
import os
import pkgutil
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest
import zarr
from command import slabwise
from support import assert_same, noise, only_posix, read_with_tensorstore, snapshot, write_zarr

import slabwise as sw

MOVIE = noise((11, 9, 14))
LAYOUTS = [
    ("a.zarr", {}),
    ("a.zarr", {"chunks": (4, 4, 5), "shards": False}),
    ("a.zarr", {"chunks": (2, 4, 5), "shards": (4, 8, 10)}),
    ("a.zarr", {"chunks": (4, 4, 5), "zarr_format": 2, "compression": "gzip"}),
    ("a.ome.zarr", {"chunks": (4, 3, 5), "shards": (8, 3, 10), "levels": 3}),
    ("a.ome.zarr", {"chunks": (3, 3, 3), "zarr_format": 2, "levels": 3}),
    ("a.h5", {}),
    ("a.h5", {"chunks": (4, 4, 5)}),
    ("a.h5", {"chunks": (4, 4, 5), "compression": None}),
]
TARGETS = ["a.zarr", "a.ome.zarr", "a.h5"]


def movie(values=MOVIE, **meta):
    return sw.asarray(values, axes="tyx", **meta)


def read_by_others(target, level=0):
    if target.endswith(".h5"):
        with h5py.File(target) as file:
            return file["data"][...]
    return zarr.open_array(f"{target}/{level}" if ".ome" in target else target, mode="r")[...]


def assert_like_a_plain_save(target, values, settings, **meta):
    levels = settings.get("levels")
    sw.asarray(values, **meta).save(f"plain.{target[2:]}", overwrite=True, levels=levels)
    assert_same(sw.open(target), values)
    for level in range(levels or 1):
        assert_same(read_by_others(target, level), read_by_others(f"plain.{target[2:]}", level))


@pytest.mark.parametrize(("target", "settings"), LAYOUTS)
@pytest.mark.parametrize("axis", [0, 2])
def test_appends_add_up_to_a_plain_save(target, settings, axis):
    values = MOVIE.copy()
    values[4:8, :, 3:] = 0
    cuts = [0, 3, 6, 6, 7, values.shape[axis]]
    for start, stop in itertools.pairwise(cuts):
        part = movie(values)[(slice(None),) * axis + (slice(start, stop),)]
        whole = part.save(target, append="tyx"[axis], **settings)
        assert_same(whole, values.take(range(stop), axis))
    assert_like_a_plain_save(target, values, settings, axes="tyx")
    assert [name for name in os.listdir() if name.startswith(".")] == []


@pytest.mark.parametrize(("target", "settings"), LAYOUTS)
def test_random_regions_give_what_numpy_gives(target, settings):
    rng, values = np.random.default_rng(3), np.zeros_like(MOVIE)
    sw.zeros(MOVIE.shape, "u2", axes="tyx").save(target, **settings)
    for number in range(6):
        box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in MOVIE.shape)
        box = box if number != 2 else np.s_[:, :, :]
        values[box] = noise(values[box].shape, seed=number) * (number != 4)
        with sw.options(workers=1 + number % 3):
            assert_same(sw.asarray(values[box]).save(target, region=box), values)
    assert_like_a_plain_save(target, values, settings, axes="tyx")


@pytest.mark.parametrize("target", TARGETS)
def test_a_region_may_have_integers_names_and_an_ellipsis(target):
    values = np.zeros_like(MOVIE)
    sw.zeros(MOVIE.shape, "u2", axes="tyx", spacing=0.5).save(target)
    for region, index in [(3, 3), (np.s_[..., -2:], np.s_[..., -2:]), ({"y": 1}, np.s_[:, 1])]:
        values[index] = MOVIE[index]
        saved = sw.asarray(MOVIE[index]).save(target, region=region)
    assert_same(saved, values)
    assert saved.spacing == (1, 0.5, 0.5)


FOREIGN = [
    {},
    {"shards": (4, 8, 10)},
    {"shards": {"shape": (4, 8, 10), "index_location": "start"}},
    {"chunk_key_encoding": {"name": "v2", "separator": "."}, "fill_value": 7},
    {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))], "compressors": None},
    {"serializer": zarr.codecs.BytesCodec(endian="big")},
    {"zarr_format": 2, "order": "F"},
    {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
]


@pytest.mark.parametrize("settings", FOREIGN, ids=str)
def test_an_array_that_zarr_made_keeps_its_codecs(settings):
    before = write_zarr("a.zarr", MOVIE[:3], (2, 4, 5), attributes={"a": 1}, **settings).metadata
    values = MOVIE.copy()
    sw.asarray(MOVIE[3:]).save("a.zarr", append=0)
    values[1:6, 2:7] = 0
    sw.asarray(values[1:6, 2:7]).save("a.zarr", region=np.s_[1:6, 2:7])
    after = zarr.open_array("a.zarr", mode="r")
    assert_same(after[...], values)
    assert_same(read_with_tensorstore("a.zarr").astype("u2"), values)
    assert after.metadata == before.update_shape(MOVIE.shape)


@pytest.mark.parametrize("settings", [{"compression": "lzf"}, {"fletcher32": True}, {}], ids=str)
def test_a_dataset_that_h5py_made_keeps_its_filters_and_neighbours(settings):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset(
            "scan/raw", data=MOVIE[:3], chunks=(2, 4, 5), maxshape=(None, 9, 14), **settings
        )
        file["plain"] = MOVIE
    sw.asarray(MOVIE[3:]).save("a.h5/scan/raw", append=0)
    sw.zeros((2, 9, 14), "u2").save("a.h5", "plain", region=np.s_[:2])
    with h5py.File("a.h5") as file:
        assert_same(file["scan/raw"][...], MOVIE)
        assert_same(file["plain"][...], MOVIE * (np.arange(11) > 1)[:, None, None])
    with pytest.raises(ValueError, match="maxshape"):
        sw.asarray(MOVIE).save("a.h5", "plain", append=0)


@pytest.mark.parametrize("dtype", ["c8", "c16", "M8[s]"])
def test_matlab_s_complex_numbers_and_h5py_s_dates_can_be_updated(dtype):
    if dtype.startswith("c"):
        values = (MOVIE + 1j * MOVIE[::-1]).astype(dtype)
        stored = values.view([("real", values.real.dtype), ("imag", values.real.dtype)])
    else:
        values = MOVIE.astype(dtype)
        stored = values.astype(h5py.opaque_dtype(values.dtype))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=stored[3:6], chunks=(2, 4, 5), maxshape=(None, 9, 14))
        file["data"].attrs["MATLAB_class"] = "double"
    sw.asarray(values[:3]).save("a.h5", region=np.s_[:3])
    assert_same(sw.asarray(values[3:]).save("a.h5", append=0), values)
    assert read_by_others("a.h5").tobytes() == stored.tobytes()


@pytest.mark.parametrize("dtype", ["?", "f2", "c8", "U3", "T", "M8[s]", [("a", "i2"), ("b", "f4")]])
@pytest.mark.filterwarnings("ignore::Warning:zarr")
def test_every_dtype_can_be_appended(dtype):
    values = np.arange(7).astype(dtype)
    for part in values[:3], values[3:]:
        saved = sw.asarray(part).save("a.zarr", append=0, chunks=2)
    assert_same(saved, values)


@pytest.mark.parametrize("target", TARGETS)
def test_single_frames_and_other_orders_of_axes(target):
    values = noise((3, 8, 9, 3), "u1")
    sw.asarray(values[0], axes="yxc").save(target, append="t")
    sw.asarray(values[1], axes="yxc").transpose("cxy").save(target, append="t")
    saved = sw.asarray(values[2:], axes="tyxc").save(target, append=0)
    assert_same(saved.transpose("tyxc"), values)


def test_labels_grow_with_their_image():
    for part in movie()[:4], movie()[4:]:
        part.save("a.ome.zarr", append="t", levels=2)
        (part > 30000).save("a.ome.zarr", "labels/bright", append="t")
    movie().save("b.ome.zarr", levels=2)
    (movie() > 30000).save("b.ome.zarr", "labels/bright")
    for level in 0, 1:
        found, plain = (sw.open(f"{n}.ome.zarr", "labels/bright", level=level) for n in "ab")
        assert_same(found, plain.compute())


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_consolidated_metadata_shows_the_new_length(zarr_format):
    movie()[:3].save("g.zarr", "deep/raw", zarr_format=zarr_format)
    zarr.consolidate_metadata("g.zarr")
    movie()[3:].save("g.zarr", "deep/raw", append="t")
    assert_same(zarr.open_consolidated("g.zarr", mode="r")["deep/raw"][...], MOVIE)


@pytest.mark.parametrize("target", TARGETS)
def test_saving_zeros_writes_no_chunk_and_takes_no_time(target):
    with sw.counters() as counted:
        saved = sw.zeros((1000, 20000, 20000), "u2", axes="tyx").save(target)
    assert (counted.chunks_written, counted.chunks_read) == (0, 0)
    assert_same(saved[-1, -2:, -2:], np.zeros((2, 2), "u2"))
    assert sum(len(data) for data in snapshot().values() if data) < 50_000


def test_an_image_that_began_dark_gets_display_limits_from_its_first_values():
    sw.zeros(MOVIE.shape, "u2", axes="tyx").save("a.ome.zarr")
    movie()[2:5].save("a.ome.zarr", region=np.s_[2:5])
    window = zarr.open_group("a.ome.zarr").attrs["ome"]["omero"]["channels"][0]["window"]
    assert (window["min"], window["max"]) == (MOVIE[2:5].min(), MOVIE[2:5].max())


@pytest.mark.parametrize("target", TARGETS)
def test_the_cost_of_an_append_does_not_grow(target):
    frame, costs = sw.asarray(noise((1, 200, 200)), axes="tyx"), []
    for _ in range(12):
        with sw.counters() as counted:
            frame.save(target, append="t")
        costs.append((counted.chunks_read, counted.bytes_written))
    assert set(costs[1:]) == {costs[1]}
    assert costs[1][0] == 0


@pytest.mark.parametrize(("target", "settings"), LAYOUTS)
def test_an_open_array_keeps_its_length_and_sees_new_regions(target, settings):
    early = movie()[:3].save(target, append="t", **settings)
    assert int(early.sum()) == MOVIE[:3].sum()
    movie()[3:].save(target, append="t")
    assert_same(early, MOVIE[:3])
    sw.zeros((9, 14), "u2").save(target, region=2)
    assert int(early.sum()) == MOVIE[:2].sum()
    movie().save(target, overwrite=True, **settings)
    with pytest.raises(OSError, match="replaced"):
        early.compute()


def test_an_open_array_bears_with_zarr_s_appends_and_not_with_its_overwrites():
    theirs = write_zarr("a.zarr", MOVIE[:3], (2, 4, 5))
    early = sw.open("a.zarr")
    theirs.append(MOVIE[3:5])
    assert_same(early, MOVIE[:3])
    write_zarr("a.zarr", MOVIE[::-1], (2, 4, 5), overwrite=True)
    with pytest.raises(OSError, match="replaced"):
        early.compute()


@pytest.mark.parametrize(("target", "settings"), [LAYOUTS[i] for i in (1, 2, 7)])
def test_appends_in_the_middle_of_a_job_do_not_disturb_it(target, settings):
    early, lock = movie()[:3].save(target, append="t", **settings), threading.Lock()

    def append_meanwhile(frame):
        with lock:
            movie()[:1].save(target, append="t")
        return frame

    with sw.options(workers=1, memory="1MB"):
        assert_same(sw.map_frames(append_meanwhile, early, dtype="u2"), MOVIE[:3])
    assert len(sw.open(target)) == 6


FILL = """
import sys, numpy as np, slabwise as sw
values, row = np.load("values.npy"), int(sys.argv[2])
for t in range(len(values)):
    box = np.s_[t : t + 1, row : row + 3]
    sw.asarray(values[box]).save(sys.argv[1], region=box)
"""


@pytest.mark.parametrize(("target", "settings"), [LAYOUTS[i] for i in (4, 7)])
def test_jobs_fill_their_regions_of_shared_files_side_by_side(target, settings):
    np.save("values.npy", MOVIE)
    settings = (
        settings | {"chunks": (4, 4, 5)} | ({"shards": (8, 12, 15)} if ".ome" in target else {})
    )
    sw.zeros(MOVIE.shape, "u2", axes="tyx").save(target, **settings)
    jobs = [subprocess.Popen([sys.executable, "-c", FILL, target, str(row)]) for row in (0, 3, 6)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert_like_a_plain_save(target, MOVIE, settings, axes="tyx")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("how", [{"append": "t"}, {"region": np.s_[1:3]}], ids=str)
def test_an_update_that_stops_at_any_rename_can_be_repeated(how, monkeypatch):
    settings, replace = {"chunks": (2, 5, 7), "shards": (4, 5, 14), "levels": 2}, os.replace
    new = np.concatenate([MOVIE[:3], MOVIE[5:7]] if "append" in how else [MOVIE[:1], MOVIE[5:7]])
    for allowed in range(100):
        movie()[:3].save("a.ome.zarr", overwrite=True, **settings)
        left = iter(range(allowed))

        def stopping(source, destination, left=left):
            if "slabwise-scratch" not in destination and next(left, None) is None:
                raise Killed
            replace(source, destination)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", stopping)
            try:
                movie()[5:7].save("a.ome.zarr", **how)
                break
            except Killed:
                pass
        if "append" in how:
            assert_same(sw.open("a.ome.zarr"), MOVIE[:3])
        movie()[5:7].save("a.ome.zarr", **how)
        assert_like_a_plain_save("a.ome.zarr", new, settings, axes="tyx")
    assert 4 < allowed < 99


def test_a_region_writes_an_earlier_log_only_if_the_array_has_none(monkeypatch):
    replace, destinations = os.replace, []

    def noting(source, destination):
        if "slabwise-scratch" not in destination:
            destinations.append(os.path.basename(destination))
        replace(source, destination)

    movie().save("a.zarr")
    monkeypatch.setattr(os, "replace", noting)
    for expected in 2, 1:
        destinations.clear()
        movie()[:2].save("a.zarr", region=np.s_[2:4])
        assert destinations.count(".slabwise-updates") == expected


SPACED = {"spacing": 0.5, "units": "um"}
MISTAKES = [
    (lambda: movie(MOVIE.astype("f4")), {"append": "t"}, TypeError, "dtype float32"),
    (lambda: movie(MOVIE.astype("u1")), {"region": ...}, TypeError, "dtype uint8"),
    (lambda: movie()[:, 1:], {"append": "t"}, ValueError, r"shape \(8, 14\).*\(9, 14\)"),
    (lambda: movie()[0, 0], {"append": "t"}, ValueError, "does not fit"),
    (lambda: movie(spacing=0.25), {"append": "t"}, ValueError, "spacing is 0.25"),
    (lambda: movie(spacing=0.5, units="mm"), {"region": ...}, ValueError, "spacing is 0.5 mm"),
    (lambda: movie().with_meta(axes="zyx"), {"append": "t"}, ValueError, "has the axes"),
    (movie, {"append": "w"}, ValueError, "no axis is named 'w'"),
    (movie, {"append": True}, TypeError, "names the axis"),
    (lambda: movie()[:4], {"region": np.s_[9:13]}, IndexError, "9:13 lies beyond"),
    (lambda: movie()[0], {"region": 11}, IndexError, "lies beyond"),
    (lambda: movie()[:4], {"region": np.s_[:3]}, ValueError, r"shape \(3, 9, 14\)"),
    (lambda: movie()[:4], {"region": np.s_[:8:2]}, ValueError, "without a step"),
    (lambda: movie()[:2], {"region": [0, 1]}, ValueError, "without a step"),
    (movie, {"region": np.s_[:, :, :, :]}, IndexError, "more axes"),
    (movie, {"region": ..., "append": "t"}, ValueError, "not both"),
    (movie, {"append": "t", "overwrite": True}, ValueError, "overwrite=True does not apply"),
    (movie, {"region": ..., "chunks": 3}, ValueError, "chunks does not apply"),
]


@pytest.mark.parametrize("target", TARGETS)
def test_a_mistake_is_named_and_changes_nothing(target):
    movie(**SPACED).save(target)
    before = snapshot()
    for array, how, kind, message in MISTAKES:
        with pytest.raises(kind, match=message):
            array().save(target, **how)
    with pytest.raises(ValueError, match="the expression reads"):
        (sw.open(target) + 1).save(target, region=...)
    assert snapshot() == before
    assert len(movie(spacing=500, units="nm").save(target, append="t")) == 22


def test_other_channels_are_refused():
    image = sw.asarray(noise((1, 2, 4, 4)), axes="tcyx").with_meta(channel_names=["a", "b"])
    image.save("a.zarr")
    with pytest.raises(ValueError, match="has the channels"):
        image.sel(c=["b", "a"]).save("a.zarr", append="t")
    with pytest.raises(ValueError, match="cannot grow"):
        image.save("a.zarr", append="c")


def test_what_cannot_be_changed_in_place_says_so():
    for target in "a.tif", "a.zarr.zip", "a.npy", "s3://bucket/a.zarr":
        with pytest.raises(ValueError, match="only a local"):
            movie().save(target, append="t")
    with pytest.raises(FileNotFoundError, match=r"sw\.zeros"):
        movie().save("a.zarr", region=...)
    assert os.listdir() == []


@only_posix("it limits the size of files")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("how", [{"append": "t"}, {"region": np.s_[1:4]}], ids=str)
def test_a_full_disk_leaves_the_store_as_it_was(target, how):
    import resource

    values = noise((5, 300, 300))
    movie(values).save(target)
    before, limits = snapshot(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="nothing was changed there") as caught:
            movie(values[:3]).save(target, **how)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert snapshot() == before


def test_explain_shows_an_update_and_writes_nothing():
    assert "Zarr v3" in movie().explain("a.zarr", append="t")
    movie().save("a.zarr", chunks=(4, 4, 5))
    before = snapshot()
    for how in {"append": "t"}, {"region": ...}:
        assert "which has chunks of (4, 4, 5)" in movie().explain("a.zarr", **how)
    assert snapshot() == before
    assert json.loads(before["a.zarr/zarr.json"])["shape"] == [11, 9, 14]


@pytest.mark.parametrize(("target", "settings"), LAYOUTS)
def test_an_open_array_sees_each_region_of_a_store_that_has_not_grown(target, settings):
    expected = MOVIE.copy()
    early = movie().save(target, **settings)
    for number in 9, 5, 10:
        assert_same(early, expected)
        expected[number] = 7
        sw.asarray(expected[number]).save(target, region=number)
    assert_same(early, expected)


@pytest.mark.parametrize("target", ["a.zarr", "a.h5"])
def test_a_store_without_any_frame_can_grow(target):
    movie()[:0].save(target)
    assert_same(movie().save(target, append="t"), MOVIE)


def test_a_variable_that_outgrows_its_coordinate_gets_a_warning():
    times = sw.asarray(np.arange(11.0), axes="t")
    movie()[:3].save("a.zarr", "v"), times[:3].save("a.zarr", "t")
    times[3:5].save("a.zarr", "t", append="t")
    movie()[3:5].save("a.zarr", "v", append="t")
    with pytest.warns(UserWarning, match="longer than its coordinate"):
        movie()[5:].save("a.zarr", "v", append="t")


def test_a_batch_changes_the_stores_that_exist():
    movie()[:2].save("a.tif")
    for option in ("--append", "t"), ("--append", "t"), ("--into-region", "1:3"):
        slabwise("convert", "*.tif", "{name}.zarr", *option)
    assert_same(sw.open("a.zarr"), MOVIE[[0, 0, 1, 1]])


@pytest.mark.parametrize("moment", ["slabwise.formats.kinds.kind_of", "h5py.is_hdf5"])
def test_a_file_that_is_updated_while_it_is_being_opened_is_opened_again(moment, monkeypatch):
    movie()[:3].save("a.h5")
    plain, is_update = pkgutil.resolve_name(moment), moment.startswith("h5py")

    def interrupted(file):
        monkeypatch.setattr(moment, plain)
        movie()[3:].save("a.h5", append="t")
        if is_update:
            raise OSError("a half-written block was read")
        return plain(file)

    monkeypatch.setattr(moment, interrupted)
    assert_same(movie()[:1].save("a.h5", region=np.s_[:1]) if is_update else sw.open("a.h5"), MOVIE)
