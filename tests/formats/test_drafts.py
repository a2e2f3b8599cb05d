"""How files get into a Zarr draft, and what lies there beside the array."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, noise

import slabwise as sw
from slabwise.formats.targets import writer_for
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.storage.remote.store import RemoteStore

TARGETS = ["a.zarr", "a.ome.zarr"]


def begun(target, **options):
    meta = Meta((Axis("y"), Axis("x")))
    request = SaveRequest((4, 4), np.dtype("u1"), meta, (None, None), **options)
    writer = writer_for(target, None, request, None)
    writer.begin()
    return writer


def with_journal(writer):
    os.makedirs(folder := Path(writer.state_folder()))
    (journal := folder / "journal").write_text("kept")
    return journal


def interrupt(writer):
    store, key, _ = writer.record()
    store.put(key, b"{}")
    writer.abort()


@pytest.mark.parametrize("target", TARGETS)
def test_the_state_folder_outlasts_an_interruption_and_goes_at_the_commit(target):
    journal = with_journal(first := begun(target, resume=True))
    interrupt(first)
    second = begun(target, resume=True)
    assert second.in_batches().keep_only([]) == []
    assert Path(second.state_folder()) == journal.parent
    assert journal.read_text() == "kept"
    second.commit(), second.abort()
    assert os.listdir() == [target]
    assert not list(Path(target).rglob(".slabwise-*"))


@pytest.mark.parametrize("target", TARGETS)
def test_the_state_folder_goes_with_its_draft(target):
    with_journal(writer := begun(target))
    writer.abort()
    assert not os.listdir()
    with_journal(writer := begun(target, resume=True))
    interrupt(writer)
    sw.clean(target, resumable=True)
    assert not os.listdir()


@pytest.mark.parametrize("target", ["a.zarr.zip", "a.npy", "a.h5"])
def test_a_single_file_has_no_state_folder(target):
    writer = begun(target)
    assert writer.state_folder() is None
    writer.abort()


@pytest.mark.parametrize("resume", [False, True])
def test_uploads_overlap_the_work_and_few_run_at_once(resume, bucket, monkeypatch):
    values, upload, most = noise((20, 4)), RemoteStore.upload, RemoteStore.concurrency
    all_running, running, counts = threading.Event(), set(), []

    def held(store, path, key):
        running.add(key), counts.append(len(running))
        if len(running) == most:
            all_running.set()
        assert all_running.wait(60)
        upload(store, path, key), running.remove(key)

    monkeypatch.setattr(RemoteStore, "upload", held)
    url, settings = f"{bucket.url}/a.zarr", {"chunks": (1, 4), "shards": False, "resume": resume}
    with sw.options(workers=1):
        saved = sw.asarray(values).save(url, storage_options=bucket.options, **settings)
    assert_same(saved, values)
    assert max(counts) == most
    assert not os.listdir(os.environ["SLABWISE_SCRATCH"])


def test_a_batch_whose_upload_fails_is_not_finished(bucket, monkeypatch):
    def refuse(store, path, key):
        raise PermissionError("no more")

    url, values, upload = f"{bucket.url}/a.zarr", noise((4, 4)), RemoteStore.upload
    monkeypatch.setattr(RemoteStore, "upload", refuse)
    with pytest.raises(PermissionError, match="no more"):
        sw.asarray(values).save(url, resume=True, storage_options=bucket.options)
    monkeypatch.setattr(RemoteStore, "upload", upload)
    assert_same(sw.asarray(values).save(url, resume=True, storage_options=bucket.options), values)


def test_a_plain_local_save_renames_only_its_draft_and_flushes_nothing(monkeypatch):
    renamed, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: renamed.append(b) or replace(a, b))
    monkeypatch.delattr(os, "fsync")
    sw.asarray(noise((8, 4))).save("a.zarr", chunks=(1, 4), shards=False)
    assert renamed == [os.path.realpath("a.zarr")]
