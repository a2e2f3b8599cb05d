"""Stores and files on a real HTTP server and a real S3 server. A failure is never zeros."""

import email.utils
import gzip
import itertools
import math
import os
import pickle
import shutil
import types
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from makers import MAKERS
from servers import Handler
from support import CORPUS, Chunked, assert_same, noise, require_corpus, run_python, write_zarr

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.storage.remote import http
from slabwise.storage.remote.store import RemoteStore

VALUES = noise((5, 37, 45)) // 16
IN_ONE_PLACE = [
    n for n in MAKERS if not n.startswith(("folder", "DICOM", "OME-TIFF in files", "CZI"))
]


@pytest.fixture(autouse=True)
def _independent_of_the_clock(monkeypatch):
    monkeypatch.setattr(tuning, "first_retry_pause_s", 0.001)
    monkeypatch.setattr(tuning, "remote_stamp_life_s", math.inf)


@pytest.mark.parametrize("name", IN_ONE_PLACE)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_every_format_over_http(name, has_ranges, web):
    web.has_ranges = has_ranges
    path = MAKERS[name](VALUES).replace(".img", ".hdr")
    a = pickle.loads(pickle.dumps(sw.open(f"{web.url}/{path}")))
    assert_same(a[1:, 30], VALUES[1:, 30])
    assert_same(a, VALUES)


def test_a_list_of_urls(web):
    MAKERS["DICOM rle"](VALUES), MAKERS["folder png"](VALUES)
    assert_same(sw.open([f"{web.url}/planes/z{z}.png" for z in (3, 1)]), VALUES[[3, 1]])
    assert_same(sw.open([f"{web.url}/series/1IM{n}" for n in (0, 7)]), VALUES[:2])


def test_a_chunk_of_a_shard_costs_its_own_bytes_and_requests_overlap(web):
    values = noise((64, 64, 64))
    write_zarr("a b.zarr", values, (4, 32, 32), shards=(64, 64, 64), name="x é")
    a = sw.open(f"{web.url}/a%20b.zarr?token=secret", "x é")
    web.bytes_sent = 0
    assert_same(a[0, :9, :9], values[0, :9, :9])
    assert web.bytes_sent < 1.2 * 4 * 32 * 32 * 2
    web.crowd = 8
    with sw.options(workers=1):
        assert_same(a, values)
    assert web.most_at_once >= 8
    assert all(path.endswith("?token=secret") for path in web.requests)
    assert "secret" not in repr(a)


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize(
    ("fault", "message", "attempts"),
    [
        (403, "403 Forbidden", 1),
        (410, "410 Gone", 1),
        (500, "500 Internal Server Error", 4),
        ("silence", "timed out", 4),
        ("cut", "payload", 4),
    ],
)
def test_only_not_found_is_an_empty_chunk(fault, message, attempts, shards, web):
    values = np.arange(32).reshape(8, 4) // 16
    write_zarr("a.zarr", values, (4, 4), shards=shards)
    assert not Path("a.zarr/c/0/0").exists()
    a = sw.open(f"{web.url}/a.zarr", storage_options={"timeout": 9})
    impatient = sw.open(f"{web.url}/a.zarr", storage_options={"timeout": 0.3})
    web.fault = lambda path: fault if path.endswith("c/1/0") else None
    assert_same(a[:4], values[:4])
    with pytest.raises(OSError, match=rf"cannot read {web.url}/a\.zarr/c/1/0: .*{message}"):
        (impatient[4:] if fault == "silence" else a).compute()
    with web.lock:
        web.lock.wait_for(lambda: web.requests.count("/a.zarr/c/1/0") >= attempts, 9)
    assert web.requests.count("/a.zarr/c/1/0") == attempts
    faults = iter([503, "cut"])
    web.fault = lambda path: next(faults, None) if path.endswith("c/1/0") else None
    assert_same(a, values)


def test_faults_in_finding_a_store(web):
    write_zarr("a.zarr", VALUES, VALUES.shape, zarr_format=2)
    for name in ("b.zarr", "b.tif"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            sw.open(f"{web.url}/{name}")
    web.fault = lambda path: 403 if path.endswith("zarr.json") else None
    assert_same(sw.open(f"{web.url}/a.zarr/"), VALUES)
    web.fault = lambda path: 403
    with pytest.raises(PermissionError, match="403"):
        sw.open(f"{web.url}/a.zarr")
    with pytest.raises(ValueError, match="cannot save to"):
        sw.asarray(VALUES).save(f"{web.url}/c.zarr")
    with pytest.raises(ValueError, match="are for URLs"):
        sw.open("a.zarr", storage_options={"anon": True})


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_group_is_listed_by_the_server_or_by_its_summary(zarr_format, web):
    for key in ("a", "b/c"):
        sw.asarray(VALUES).save("g.zarr", key, zarr_format=zarr_format)
    assert list(sw.open_group(f"{web.url}/g.zarr")) == ["a", "b/c"]
    web.lists = False
    for open_ in (sw.open, sw.open_group):
        with pytest.raises(ValueError, match="does not list"):
            open_(f"{web.url}/g.zarr")
    zarr.consolidate_metadata("g.zarr")
    assert_same(sw.open_group(f"{web.url}/g.zarr")["b/c"], VALUES)


def test_ome_zarr_needs_no_listing(web):
    require_corpus()
    os.symlink(CORPUS / "ome_zarr", "all")
    web.lists = False
    for path, key in [("zarr_java_v0.4.ome.zarr/1", None), ("zarr_java_v0.5.ome.zarr", "labels")]:
        remote, local = sw.open(f"{web.url}/all/{path}", key), sw.open(f"all/{path}", key)
        assert_same(remote, local.compute())
        assert (remote.spacing, remote.kind) == (local.spacing, local.kind)
    with pytest.raises(KeyError, match="its keys are 'A/1/0'"):
        sw.open(f"{web.url}/all/zarr_java_v0.5_hcs.ome.zarr", "B")


def read_with_zarr(bucket, path):
    return zarr.open(f"{bucket.url}/{path}", mode="r", storage_options=bucket.options)


@pytest.mark.parametrize("layout", [{"shards": (2, 40, 48)}, {"shards": False}, {"zarr_format": 2}])
@pytest.mark.slow
def test_saving_to_s3_and_replacing(layout, bucket):
    url, settings = (
        f"{bucket.url}/a.zarr",
        {"storage_options": bucket.options, "chunks": (1, 20, 24)},
    )
    saved = sw.asarray(VALUES, axes="zyx", spacing=2).save(url, **settings, **layout)
    assert_same(saved, VALUES)
    assert saved.spacing == (2, 2, 2)
    assert_same(read_with_zarr(bucket, "a.zarr")[...], VALUES)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        sw.asarray(VALUES).save(url, **settings)
    with pytest.raises(ValueError, match="the expression reads"):
        (saved + 1).save(url, overwrite=True, **settings)
    sparse = VALUES * (np.arange(5) == 4)[:, None, None].astype("u2")
    assert_same(sw.asarray(sparse).save(url, overwrite=True, **settings, **layout), sparse)
    assert_same(read_with_zarr(bucket, "a.zarr")[...], sparse)
    assert all(key.startswith("a.zarr/") and "slabwise" not in key for key in bucket.objects())
    assert not os.listdir(os.environ["SLABWISE_SCRATCH"])


def test_groups_and_files_on_s3(bucket):
    options = {"storage_options": bucket.options}
    sw.asarray(VALUES, axes="zyx").save(f"{bucket.url}/g.zarr", "a/b", **options)
    group = sw.open_group(f"{bucket.url}/g.zarr", **options).isel(z=[4, 0])
    group.save(f"{bucket.url}/h.zarr", **options)
    assert_same(read_with_zarr(bucket, "h.zarr")["a/b"][...], VALUES[[4, 0]])
    for name in ("NIfTI gzip", "TIFF tiles", "HDF5 gzip", "zipped Zarr"):
        bucket.put(path := MAKERS[name](VALUES), Path(path).read_bytes())
        assert_same(sw.open(f"{bucket.url}/{path}", **options), VALUES)


def test_what_is_never_replaced_on_s3(bucket):
    settings = {"storage_options": bucket.options, "overwrite": True}
    for name in ("a.zarr", "a.zarr2.zarr"):
        sw.asarray(VALUES).save(f"{bucket.url}/{name}", **settings)
    bucket.put("a.zarr/c/notes.txt", b"mine"), bucket.put("b.zarr/thesis.txt", b"mine")
    before = bucket.objects()
    for name, key in [("a.zarr", None), ("b.zarr", None), ("b.zarr", "inner")]:
        with pytest.raises(FileExistsError, match="choose another name"):
            sw.asarray(VALUES).save(f"{bucket.url}/{name}", key, **settings)
    with pytest.raises(OSError, match="bucket does not exist"):
        sw.asarray(VALUES).save("s3://no-such-bucket/a.zarr", **settings)
    assert bucket.objects() == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("failing", ["source", "upload"])
def test_a_failed_save_to_s3_leaves_what_was_there(exists, failing, bucket, monkeypatch):
    url, settings = f"{bucket.url}/a.zarr", {"storage_options": bucket.options, "overwrite": True}
    if exists:
        sw.asarray(VALUES).save(url, **settings)
    before, upload = bucket.objects(), RemoteStore.upload

    def fail(where):
        if where == failing:
            raise OSError("no more")

    monkeypatch.setattr(
        RemoteStore, "upload", lambda s, p, k: fail("upload" * ("/9/" in k)) or upload(s, p, k)
    )
    source = Chunked(
        noise((12, 500, 500)), (1, 500, 500), lambda b: fail("source" * (b[0].stop == 12))
    )
    with sw.options(workers=1), pytest.raises(OSError, match="no more"):
        sw.asarray(source).save(url, chunks=(1, 500, 500), shards=False, **settings)
    assert bucket.objects() == before


def test_a_killed_save_s_leftovers_are_no_array_and_never_show_through(bucket):
    url, options = f"{bucket.url}/a.zarr", {"storage_options": bucket.options}
    bucket.put("a.zarr/.slabwise-unfinished", b""), bucket.put("a.zarr/c/0", b"stale")
    with pytest.raises(FileNotFoundError):
        sw.open(url, **options)
    assert_same(sw.asarray(np.zeros(4)).save(url, **options), np.zeros(4))


@pytest.mark.parametrize("fault", [403, 500])
def test_a_refusal_from_s3_is_an_error(fault, web, credentials):
    write_zarr("bucket/a.zarr", VALUES, VALUES.shape)
    web.fault = lambda path: fault if "/c/" in path else None
    retries = {"retries": {"mode": "standard", "total_max_attempts": 1}}
    options = {"endpoint_url": web.url, "config_kwargs": retries}
    a = sw.open("s3://bucket/a.zarr", storage_options=options)
    with pytest.raises(OSError, match=r"cannot read s3://bucket/a\.zarr/c/0/0/0"):
        a.compute()


def test_remote_arrays_work_after_a_fork_and_from_the_command_line(web, bucket):
    write_zarr("a.zarr", VALUES, (1, 20, 20))
    run_python(
        """
        import multiprocessing, subprocess, sys, slabwise as sw
        web, url, endpoint = sys.argv[1:]
        convert = ["convert", web, url, "--storage-option", f"endpoint_url={endpoint}"]
        subprocess.run([sys.executable, "-m", "slabwise", *convert], check=True)
        arrays = [sw.open(web), sw.open(url, storage_options={"endpoint_url": endpoint})]
        def check():
            sw.clear_cache()
            assert all((a == sw.open("a.zarr")).all() for a in arrays)
        check()
        if sys.platform != "win32":
            child = multiprocessing.get_context("fork").Process(target=check)
            child.start(), check(), child.join()
            assert child.exitcode == 0
        """,
        *(f"{web.url}/a.zarr", f"{bucket.url}/a.zarr", bucket.options["endpoint_url"]),
    )


@pytest.mark.parametrize("failing", range(8))
def test_a_failed_request_for_hdf5_is_never_zeros_and_garbage_never_hangs_it(failing, web):
    values = noise((8, 300, 300))
    sw.asarray(values).save("a.h5", chunks=(1, 300, 300))
    a, numbers = sw.open(f"{web.url}/a.h5"), itertools.count()
    garbage = [h5py.File("a.h5")]
    garbage.append(garbage)
    del garbage
    web.fault = lambda path: 403 if next(numbers) == failing else None
    with pytest.raises(OSError, match="403"):
        a.compute()
    assert_same(a, values)


@pytest.mark.parametrize("name", ["npy c", "TIFF tiles", "HDF5 gzip", "NIfTI gzip", "zipped Zarr"])
@pytest.mark.parametrize("where", ["ranges", "no ranges", "S3"])
def test_a_file_that_was_replaced_is_refused_at_once(name, where, web, bucket):
    def publish(values):
        path = MAKERS[name](values)
        bucket.put(path, Path(path).read_bytes())
        return path

    web.has_ranges, path = where == "ranges", publish(VALUES)
    os.utime(path, (0, 1e9))
    options = {"storage_options": bucket.options} if where == "S3" else {}
    a = sw.open(f"{bucket.url if options else web.url}/{path}", **options)
    for old in Path().iterdir():
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    # Without ranges this server sends no ETag with a file, so only its size can tell.
    publish(VALUES[:-1] if where == "no ranges" else VALUES[::-1])
    with pytest.raises(OSError, match=r"was (changed|replaced)"):
        a.compute()


@pytest.mark.parametrize("is_s3", [False, True])
def test_an_old_index_is_not_used_on_a_new_shard(is_s3, web, bucket):
    def publish(values):
        shutil.rmtree("a.zarr/c", ignore_errors=True)
        written[...] = values
        for key in ("a.zarr/c/0", "a.zarr/c/1"):
            bucket.put(key, Path(key).read_bytes())

    written = write_zarr("a.zarr", np.arange(16), (2,), shards=(8,), compressors=None)
    bucket.put("a.zarr/zarr.json", Path("a.zarr/zarr.json").read_bytes())
    publish(values := np.arange(16))
    options = {"storage_options": bucket.options} if is_s3 else {}
    a = sw.open(f"{bucket.url if is_s3 else web.url}/a.zarr", **options)
    a[0].compute(), a[8].compute()
    # Only the second shard changes. Without its first chunk, the others lie elsewhere in it.
    written[8:10] = values[8:10] = 0
    bucket.put("a.zarr/c/1", Path("a.zarr/c/1").read_bytes())
    with pytest.raises(OSError, match="was changed while it was being read"):
        a[10:12].compute()
    assert_same(a, values)


@pytest.mark.parametrize("as_date", [False, True])
def test_a_server_that_asks_us_to_wait_is_obeyed_up_to_a_limit(as_date, web, monkeypatch):
    def ask_to_wait(seconds):
        date = email.utils.formatdate(1e9 + seconds, usegmt=True)
        web.extra_headers = {"Retry-After": date if as_date else seconds}

    np.save("a.npy", VALUES)
    a, pauses, faults = sw.open(f"{web.url}/a.npy"), [], iter([429, 503] * 3)
    clock = types.SimpleNamespace(sleep=pauses.append)
    monkeypatch.setattr(http, "time", clock)
    monkeypatch.setattr(Handler, "date_time_string", lambda *_: email.utils.formatdate(1e9))
    ask_to_wait(7)
    web.fault = lambda path: next(faults, None)
    assert_same(a, VALUES)
    assert pauses == [7] * 6
    ask_to_wait(3600)
    web.fault = lambda path: 429
    with pytest.raises(OSError, match=r"429.*wait 3,600 s in all, where the limit is 60 s"):
        a.compute()
    assert len(pauses) == 6


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_gzip_file_whose_server_calls_that_its_encoding(has_ranges, web):
    web.has_ranges, web.extra_headers = has_ranges, {"Content-Encoding": "gzip"}
    assert_same(sw.open(f"{web.url}/{MAKERS['NIfTI gzip'](VALUES)}"), VALUES)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_files_that_are_stored_in_a_content_encoding(has_ranges, web):
    write_zarr("a.zarr", VALUES, (1, 20, 20), compressors=None)
    np.save("a.npy", VALUES)
    for path in filter(Path.is_file, list(Path().rglob("*"))):
        path.write_bytes(gzip.compress(path.read_bytes()))
    web.has_ranges, web.extra_headers = has_ranges, {"Content-Encoding": "gzip"}
    assert_same(sw.open(f"{web.url}/a.zarr"), VALUES)
    if has_ranges:
        with pytest.raises(OSError, match="cannot be decoded alone; download the file"):
            sw.open(f"{web.url}/a.npy")
    else:
        assert_same(sw.open(f"{web.url}/a.npy"), VALUES)


@pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
def test_a_member_that_is_listed_and_missing_is_said(web):
    for name in "xy":
        write_zarr("a.zarr", VALUES, VALUES.shape, name=name)
    zarr.consolidate_metadata("a.zarr")
    shutil.rmtree("a.zarr/y")
    with pytest.warns(UserWarning, match="lists 'y', which is missing"):
        assert list(sw.open_group(f"{web.url}/a.zarr")) == ["x"]


def test_n5_on_a_server_that_refuses_absent_keys(web):
    path = MAKERS["N5 gzip"](VALUES)
    web.fault = lambda path: None if os.path.isfile(path[1:]) else 403
    os.remove(f"{path}/attributes.json")
    assert_same(sw.open(f"{web.url}/{path}", "raw"), VALUES)


def test_attributes_that_are_forbidden_are_not_taken_for_absent(web):
    write_zarr("a.zarr", VALUES, VALUES.shape, zarr_format=2, attributes={"k": 1})
    web.fault = lambda path: 403 if path.endswith(".zattrs") else None
    with pytest.raises(PermissionError, match=r"\.zattrs"):
        sw.open(f"{web.url}/a.zarr")


@pytest.mark.parametrize("names", [None, ["a/b", "c"]])
def test_bioformats2raw_s_series_need_no_listing(names, web):
    root = zarr.create_group("a.zarr", attributes={"ome": {"bioformats2raw.layout": 3}})
    root.create_group("OME", attributes={"ome": {"series": names} if names else {}})
    for name in names or "01":
        sw.asarray(VALUES, axes="zyx").save("image.ome.zarr")
        os.renames("image.ome.zarr", f"a.zarr/{name}")
    web.lists = False
    with pytest.raises(ValueError, match="its keys are {!r}, {!r}".format(*names or "01")):
        sw.open(f"{web.url}/a.zarr")


def test_zarr_s_own_remote_stores(web, bucket):
    write_zarr("a.zarr", VALUES, (1, 20, 20))
    sw.asarray(VALUES).save(f"{bucket.url}/a.zarr", storage_options=bucket.options)
    for url, options in [(web.url, {}), (bucket.url, bucket.options)]:
        made = zarr.storage.FsspecStore.from_url(f"{url}/a.zarr", options, read_only=True)
        assert_same(pickle.loads(pickle.dumps(sw.open(made))), VALUES)
