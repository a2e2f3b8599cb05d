"""A save that the release 8d0ac98 left unfinished is completed, and never into a mixture."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, snapshot

import slabwise as sw
from slabwise.geometry.tuning import tuning

FOLDER = Path(__file__).parents[1] / "released" / "resume"
SCRIPT = runpy.run_path(str(FOLDER / "make.py"))
VALUES, save = SCRIPT["VALUES"], SCRIPT["save"]


@pytest.fixture(autouse=True)
def _a_batch_for_each_frame(monkeypatch):
    monkeypatch.setattr(tuning, "smallest_task_bytes", 1)


def take_draft(name):
    (draft,) = FOLDER.glob(f".{name}.*.partial")
    shutil.copytree(draft, draft.name)


def labels():
    smooth = ndimage.gaussian_filter(VALUES[:, ::-1] * 2, (0, 1, 1))
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    return ndimage.label(smooth > smooth.mean(), in_plane)[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("labels.zarr", labels()), ("functions.zarr", -np.square(np.sort(VALUES)).astype("f4"))],
)
def test_only_the_three_unfinished_frames_are_written(name, expected):
    take_draft(name)
    with sw.counters() as work:
        saved = save(name)
    assert_same(saved, expected)
    assert (work.chunks_written, saved.axes, saved.spacing[0]) == (3, tuple("tyx"), 30)
    assert [path.name for path in Path().iterdir()] == [name]


def test_a_pyramid_is_the_uninterrupted_one():
    name = "windowed.ome.zarr"
    with sw.counters() as whole:
        save(name)
    Path(name).rename("whole.ome.zarr")
    take_draft(name)
    with sw.counters() as rest:
        save(name)
    assert rest.chunks_written == whole.chunks_written - 2
    for level in range(2):
        assert_same(sw.open(name, level=level), sw.open("whole.ome.zarr", level=level))
    assert Path(name, "zarr.json").read_text() == Path("whole.ome.zarr/zarr.json").read_text()


def test_wells_that_were_mixed_resume_only_if_they_are_space_again():
    take_draft("wells.zarr")
    before = snapshot()
    with pytest.raises(ValueError, match="the expression has changed"):
        save("wells.zarr")
    assert snapshot() == before
    with sw.counters() as work:
        saved = save("wells.zarr", spatial=[0, 1, 2])
    assert_same(saved, ndimage.maximum_filter(VALUES, 3))
    assert work.chunks_written == 3


def test_a_draft_keeps_the_chunks_that_the_release_chose():
    take_draft("capitals.zarr")
    with sw.counters() as rest:
        resumed = save("capitals.zarr")
    assert_same(resumed, np.broadcast_to(np.arange(1, 49, dtype="u1"), (512, 512, 48)).T)
    chunks = np.prod(-(-np.array(resumed.shape) // resumed.chunks))
    assert 0 < rest.chunks_written < chunks
    shutil.rmtree("capitals.zarr")
    assert save("capitals.zarr").chunks != resumed.chunks
