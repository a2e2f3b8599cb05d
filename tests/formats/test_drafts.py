"""What a Zarr writer keeps in its draft beside the array."""

import os
from pathlib import Path

import numpy as np
import pytest

import slabwise as sw
from slabwise.formats.targets import writer_for
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.space import Axis, Meta

TARGETS = ["a.zarr", "a.ome.zarr"]


def begun(target, **options):
    meta = Meta((Axis("y"), Axis("x")))
    request = SaveRequest((4, 4), np.dtype("u1"), meta, (None, None), **options)
    writer = writer_for(target, None, request, None, ".")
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
